"""Attack a model that is guarded by a detector: python examples/feature_squeezing.py"""

import torch
from torch import nn

import advgen
from advgen.detectors import FeatureSqueezing

torch.manual_seed(0)

# Stand-ins for your own model and images: three classes of noisy, smooth patterns.
patterns = nn.functional.interpolate(torch.rand(3, 3, 4, 4), 16, mode="bilinear")
y = torch.randint(3, (340,))
x = (0.35 + 0.3 * patterns[y] + 0.02 * torch.randn(340, 3, 16, 16)).clamp(0, 1)
model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
optimizer = torch.optim.Adam(model.parameters(), 0.003)
for _ in range(100):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[:200]), y[:200]).backward()
    optimizer.step()

# Any callable will do that gives a number or a boolean for each image, and fires above zero.
detector = FeatureSqueezing(model).calibrate(x[200:300], false_alarms=0.05)

spec = {"imperceptibility": {"lp": {"norm": "linf", "eps": "20/255"}}}
unaware = advgen.load(spec | {"attack": "pgd"}).attack
for name, attack in ("unaware of the detector", unaware), ("aware of it", None):
    result = advgen.evaluate(spec, model, x[300:], y[300:], attack, detectors=[detector])
    print(f"Accuracy under an attack that is {name}: {result.robust_accuracy:.0%}")
print(f"False alarms: {result.metrics['false_alarm']:.0%}")
