"""Models whose robustness is known in closed form, and measures that share no code with advgen."""

import copy
import math

import torch
from torch import nn

ORDERS = {"l0": 0, "l1": 1, "l2": 2, "linf": math.inf}
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def seeded(seed, build):
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        return build()


def linear(classes=10, shape=(3, 8, 8), count=64, seed=0):
    """A linear classifier, images, and its own predictions as their labels."""

    def build():
        model = nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes)).eval()
        x = torch.rand(count, *shape)
        return model, x, model(x).argmax(1)

    return seeded(seed, build)


def pixelwise(classes=4, shape=(3, 12, 16), count=8, seed=0):
    """A 1x1 convolution: a linear segmenter."""

    def build():
        model = nn.Conv2d(shape[0], classes, 1).eval()
        model.weight.data = 4 * torch.randn_like(model.weight)
        model.bias.data = -0.5 * model.weight.data.sum((1, 2, 3))
        coarse = torch.rand(count, shape[0], 3, 4)
        x = nn.functional.interpolate(coarse, shape[1:], mode="bilinear")
        return model, x, model(x).argmax(1)

    return seeded(seed, build)


def with_hidden_weights(model, x, scale=0.3):
    """A frailer twin of a `linear` model: the same scores for x, and more to attack."""
    twin, images = copy.deepcopy(model), x.flatten(1)
    unseen = torch.eye(images.shape[1]) - torch.linalg.pinv(images) @ images
    twin[1].weight.data += scale * seeded(1, lambda: torch.randn_like(twin[1].weight)) @ unseen
    return twin


def best_gain(direction, x, norm, eps):
    """The most that direction . delta can be within the ball and the box, along the last axis."""
    size, room = direction.abs(), torch.where(direction > 0, 1 - x, x)
    if norm == "linf":
        return (size * room.clamp(max=eps)).sum(-1)
    if norm == "l0":
        return (size * room).topk(int(eps)).values.sum(-1)
    if norm == "l1":
        size, order = size.sort(descending=True)
        room = room.gather(-1, order)
        return (size * (eps - room.cumsum(-1) + room).clamp(min=0).minimum(room)).sum(-1)
    low, high = torch.zeros_like(size[..., :1]), torch.full_like(size[..., :1], 1e6)
    for _ in range(70):
        middle = (low + high) / 2
        inside = (middle * size).minimum(room).norm(dim=-1, keepdim=True) <= eps
        low, high = middle.where(inside, low), high.where(inside, middle)
    return (size * (low * size).minimum(room)).sum(-1)


def robust(model, x, y, norm, eps):
    """Exactly which images of a `linear` model, or pixels of a `pixelwise` one, are robust."""
    layer = model if isinstance(model, nn.Conv2d) else model[1]
    weight, bias = layer.weight.detach().double().flatten(1), layer.bias.detach().double()
    inputs = (x.movedim(1, -1) if y.ndim > 1 else x).reshape(y.numel(), 1, -1).double()
    direction, offset = weight - weight[y.flatten(), None], bias - bias[y.flatten(), None]
    lead = (direction * inputs).sum(-1) + offset + best_gain(direction, inputs, norm, eps)
    return (lead.amax(1) <= 0).view(y.shape)


def size(adversarial, x, norm):
    change = (adversarial.double() - x.double()).flatten(1)
    return torch.linalg.vector_norm(change, ORDERS[norm], dim=1)


def lp(norm, eps, **more):
    """A spec."""
    rest = {key.replace("_", "-"): value for key, value in more.items()}
    return {"imperceptibility": {"lp": {"norm": norm, "eps": eps}}, **rest}


class Wrapped(nn.Module):
    """`function(model, x)` as a module."""

    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


class Counter:
    """Hooks that count the images which pass through a model."""

    def __init__(self, model):
        self.forward = self.backward = 0
        model.register_forward_hook(self._forward)

    def _forward(self, module, inputs, output):
        self.forward += len(output)
        if output.requires_grad:
            output.register_hook(self._backward)

    def _backward(self, gradient):
        self.backward += len(gradient)
