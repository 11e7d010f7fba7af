"""Multistart descent, and the softened gradients that it takes."""

import pytest
import torch
from oracles import linear, lp, seeded
from torch import nn

import advgen
from advgen.templates.blocks.gradients.softening import SoftBackward


def test_cost_does_not_grow_with_the_number_of_classes():
    costs = []
    for classes in 10, 1000:
        model, x, y = linear(classes, count=24)
        costs.append(advgen.load(lp("linf", 1e-4)).attack(model, x, y).passes.sum())
    assert costs[1] < 1.5 * costs[0]


def test_units_that_are_dead_near_the_image_are_found():
    """Each pixel counts only beyond a threshold, so near the image there is no gradient to them."""
    x, y = torch.zeros(8, 1, 8, 8), torch.zeros(8, dtype=torch.long)
    weights = torch.zeros(1, 8, 8)
    weights[0, 2] = 10

    def model(images):
        hidden = ((images - 0.5).relu() * weights).sum((1, 2, 3)) - 0.01 * images.sum((1, 2, 3))
        return torch.stack([torch.ones_like(hidden), hidden], 1)

    assert not advgen.load(lp("l2", 0.8, attack="apgd")).attack(model, x, y).success.any()
    assert advgen.load(lp("l2", 0.8, attack="multistart")).attack(model, x, y).success.sum() > 4


RELUS = [torch.relu, nn.ReLU(), nn.ReLU(inplace=True), nn.functional.relu, torch.Tensor.relu_]


@pytest.mark.parametrize("relu", RELUS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_softened_relu_has_exact_values_and_a_sigmoid_for_its_slope(relu, layout):
    scale = torch.tensor([0.1, 1, 30]).view(3, 1, 1, 1)
    values = seeded(0, lambda: scale * torch.randn(3, 4, 5, 5)).requires_grad_()
    with SoftBackward(0.3):
        output = relu(values.clone(memory_format=layout))
    (slope,) = torch.autograd.grad(output.sum(), values)
    deviation = values.std((1, 2, 3), correction=0, keepdim=True)
    assert torch.equal(output, values.clamp(min=0))
    torch.testing.assert_close(slope, (values / (0.3 * deviation)).sigmoid())


def test_a_layer_without_any_spread_has_a_finite_slope():
    values = torch.zeros(2, 6, requires_grad=True)
    with SoftBackward(0.3):
        output = values.relu()
    assert torch.autograd.grad(output.sum(), values)[0].isfinite().all()


@pytest.mark.parametrize("attack", ["bim", "apgd"])
def test_softening_finds_the_units_that_are_just_off(attack):
    """Each unit is on only near the edge of the ball, and the exact gradient points away."""
    x, y = torch.full((4, 1, 4, 4), 0.5), torch.zeros(4, dtype=torch.long)
    thresholds = torch.linspace(0.55, 0.9, 16)

    def model(images):
        pixels = images.flatten(1)
        hidden = 20 * (pixels - thresholds).relu().sum(1) - 0.01 * pixels.sum(1)
        return torch.stack([torch.ones_like(hidden), hidden], 1)

    spec = lp("linf", 0.1, attack=attack)
    softened = spec | {"blocks": {"estimator": "softened", "start": "clean-start"}}
    exact = spec | {"blocks": {"start": "clean-start"}}
    assert not advgen.load(exact).attack(model, x, y).success.any()
    assert advgen.load(softened).attack(model, x, y).success.all()
