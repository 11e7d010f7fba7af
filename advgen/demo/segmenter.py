"""A segmenter that is small enough to train in seconds."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.demo.scenes import CLASS_NAMES
from advgen.evaluation.progress import Progress

STEPS = 250
BATCH = 8


def _stage(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(nn.Module):
    class_names = CLASS_NAMES

    def __init__(self) -> None:
        super().__init__()
        self.fine = _stage(3, 8)
        self.coarse = nn.Sequential(_stage(8, 16, 2), _stage(16, 16, 1, 2), _stage(16, 16, 1, 2))
        self.head = nn.Conv2d(24, len(CLASS_NAMES), 1)

    def forward(self, images: Tensor) -> Tensor:
        fine = self.fine(images - 0.5)
        context = functional.interpolate(self.coarse(fine), fine.shape[2:], mode="bilinear")
        return self.head(torch.cat([fine, context], 1))


def train(x: Tensor, y: Tensor, progress: Progress) -> Segmenter:
    model = Segmenter().to(x.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    progress.stage("Training", STEPS * BATCH)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = 0.02 * (1 - step / STEPS)
        batch = torch.randint(len(x), (BATCH,))
        optimizer.zero_grad()
        functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        progress.finished(BATCH)
    return model.eval()
