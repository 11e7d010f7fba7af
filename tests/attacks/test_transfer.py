"""Transfer attacks: what they may see, ensembles, and each block against its formula."""

import copy
import inspect
import math
from types import SimpleNamespace

import pytest
import torch
from oracles import Counter, Wrapped, linear, lp, pixelwise, robust, seeded, size
from scipy import ndimage
from torch import nn

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.templates.blocks import losses
from advgen.templates.blocks.constraints.norms import Linf
from advgen.templates.blocks.gradients import transfer
from advgen.templates.blocks.gradients.averaging import Momentum
from advgen.templates.blocks.gradients.backpropagation import backprop
from advgen.templates.blocks.model import Model
from advgen.templates.blocks.outputs import read_scores
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Ball, Outcome, Rows
from advgen.templates.blocks.spaces.additive import Additive

PRESETS = ["transfer", "mi-fgsm", "di-fgsm", "ti-fgsm", "si-ni-fgsm", "vmi-fgsm"]
EPS = 0.05


def blind(**more):
    return lp("linf", EPS, model_knowledge="full-black-box", **more)


def relative(model, noise, seed):
    """A copy whose weights are off by `noise` times their own spread."""
    other = copy.deepcopy(model)
    weight = other[1].weight.data
    weight += noise * weight.std() * seeded(seed, lambda: torch.randn_like(weight))
    return other


@pytest.mark.parametrize("name", PRESETS)
def test_the_victim_has_no_say_in_the_examples(name):
    victim, x, y = linear(count=8)
    surrogate, twin = relative(victim, 0.5, 1), relative(victim, 0.01, 2)
    spec, counter = blind(attack=name, passes=40), Counter(victim)
    parameters = inspect.signature(advgen.load(spec).attack).parameters
    assert [each for each in parameters if each in ("model", "surrogate", "victim")] == ["model"]
    first, second = (
        advgen.evaluate(spec, each, x, y, surrogate=surrogate, fast=False).adversarial
        for each in (victim, twin)
    )
    assert torch.equal(first, second)
    assert 0 < size(first, x, "linf").max() <= EPS + 1e-6
    assert counter.backward == 0


def test_without_a_surrogate_the_victim_does_not_stand_in():
    victim, x, y = linear(count=4)
    with pytest.raises(ValueError, match="surrogate"):
        advgen.evaluate(blind(), victim, x, y)


@pytest.mark.parametrize("name", PRESETS)
def test_the_attack_goes_on_after_the_surrogate_is_fooled(name):
    model, x, y = linear(classes=2, count=8)
    assert not robust(model, x, y, "linf", 0.2).any()
    result = advgen.load(blind(attack=name, passes=100)).attack(model, x, y, eps=0.2)
    assert result.passes.min() == result.passes.max() > 20


def test_an_ensemble_is_the_mean_of_its_scores_and_transfers_better():
    victim, x, y = linear(classes=2)
    members = [relative(victim, 2, seed) for seed in range(1, 9)]
    attack = advgen.load(blind(attack="mi-fgsm")).attack
    mean = Wrapped(nn.ModuleList(members), lambda each, x: sum(m(x) for m in each) / len(each))
    together, alone = (attack(each, x, y, eps=0.03).adversarial for each in (members, members[0]))
    assert torch.equal(together, attack(mean, x, y, eps=0.03).adversarial)
    assert (victim(together).argmax(1) != y).sum() > (victim(alone).argmax(1) != y).sum() + 5


def test_an_ensemble_that_cannot_be_averaged_is_refused():
    model, x, y = linear(count=2)
    attack = advgen.load(blind()).attack
    with pytest.raises(ValueError, match="one number of classes"):
        attack([model, linear(classes=3)[0]], x, y)
    with pytest.raises(ValueError, match="train mode"):
        attack([model, copy.deepcopy(model).train()], x, y)


def test_label_maps_follow_diverse_inputs():
    model, x, y = pixelwise(count=4)
    spec = blind(task="segmentation", passes=60)
    assert best_plan(spec).name == "transfer"
    broken = model(advgen.load(spec).attack(model, x, y).adversarial).argmax(1) != y
    assert broken.sum() >= 0.6 * (~robust(model, x, y, "linf", EPS)).sum()


@pytest.fixture
def bowl():
    """A problem whose loss is half the image's squared norm, so its gradient is the image."""
    x, shown = seeded(0, lambda: 0.3 + 0.4 * torch.rand(2, 3, 16, 20)), []

    def objective(problem, rows, images):
        shown.append(images.detach())
        return Outcome(loss=images.square().sum((1, 2, 3)) / 2, met=torch.ones(len(images)))

    problem = Problem(
        x=x,
        model=Model(None, x, reader=read_scores),
        objective=objective,
        space=Additive(),
        distance=Linf(),
        **dict.fromkeys(["y", "target", "loss", "criterion", "keeper"]),
    )
    ball = Ball(radius=torch.full((2, 1, 1, 1), EPS), low=-x, high=1 - x)
    rows = Rows(x=x, index=torch.arange(2), ball=ball, labels=torch.zeros(2, 1, 1))

    def estimate(block, delta=0.0, **parameters):
        return block(problem, rows, torch.full_like(x, delta), **parameters)

    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        yield SimpleNamespace(x=x, rows=rows, shown=shown, estimate=estimate)


def test_momentum_sums_normalised_gradients(bowl):
    momentum = Momentum(estimator=backprop, decay=0.5)
    bowl.estimate(momentum)
    first, second = (each / each.mean((1, 2, 3), keepdim=True) for each in (bowl.x, bowl.x + 0.1))
    assert torch.allclose(bowl.estimate(momentum, 0.1).gradient, first / 2 + second)


def test_nested_momentum_blocks_have_a_velocity_each(bowl):
    def scaled(values):
        return values / values.mean((1, 2, 3), keepdim=True)

    nested = Momentum(estimator=Momentum(estimator=backprop, decay=0.5), decay=0.25)
    bowl.estimate(nested)
    inner = scaled(bowl.x + 0.1) + 0.5 * scaled(bowl.x)
    expected = scaled(inner) + 0.25 * scaled(bowl.x)
    assert torch.allclose(bowl.estimate(nested, 0.1).gradient, expected)


def test_scale_copies_average_over_halvings(bowl):
    found = bowl.estimate(transfer.scale_copies, estimator=backprop, copies=3).gradient
    assert torch.allclose(found, bowl.x * (1 + 1 / 4 + 1 / 16) / 3)


def test_smoothing_is_a_gaussian_blur(bowl):
    found = bowl.estimate(transfer.smoothed, estimator=backprop, kernel_sigma=1.5).gradient
    blurred = ndimage.gaussian_filter(bowl.x, 1.5, mode="constant", radius=5, axes=(2, 3))
    assert torch.allclose(found, torch.from_numpy(blurred), atol=1e-6)


def test_looking_ahead_takes_the_gradient_one_step_on(bowl):
    look_ahead = transfer.LookAhead(estimator=backprop, step=0.25)
    assert torch.equal(bowl.estimate(look_ahead).gradient, bowl.x)
    outcome, velocity = bowl.estimate(look_ahead), bowl.x / bowl.x.mean((1, 2, 3), keepdim=True)
    assert torch.allclose(outcome.gradient, bowl.x - velocity * 0.25 * EPS)
    assert (outcome.met < 0).all(), "success at another point is none at this one"
    assert not outcome.delta.any()


def test_variance_tuning_adds_the_last_steps_difference(bowl):
    tuned = transfer.VarianceTuned(estimator=backprop, draws=4)
    assert torch.equal(bowl.estimate(tuned).gradient, bowl.x)
    offsets = torch.stack(bowl.shown[1:]) - bowl.x
    assert len(offsets) == 4
    assert 1.45 * EPS < offsets.abs().max() <= 1.5 * EPS + 1e-6
    found = bowl.estimate(tuned, 0.1).gradient
    assert torch.allclose(found, bowl.x + 0.1 + offsets.mean(0), atol=1e-6)


def test_diverse_inputs_shrink_and_pad_some_views(bowl):
    for _ in range(100):
        outcome = bowl.estimate(
            transfer.diverse_inputs, estimator=backprop, shrink_by=0.4, diversity=0.7
        )
    views = torch.stack(bowl.shown)
    unchanged = (views - bowl.x).abs().amax((2, 3, 4)) < 1e-5
    assert 0.2 < unchanged.float().mean() < 0.4
    brightness = views.sum((2, 3, 4)) / bowl.x.sum((1, 2, 3))
    assert 0.6**2 - 0.02 < brightness.min() < 0.4 < brightness.max() < 1.01
    assert (outcome.met < 0).all(), "success in a view is none on the image"


def test_the_centred_score_ignores_the_runner_up():
    scores = torch.tensor([[5.0, 4, 0], [5, 2, 2]]).view(2, 3, 1, 1)
    rows = Rows(labels=torch.zeros(2, 1, 1, dtype=torch.long), sign=torch.ones(2, 1, 1))
    assert losses.centred_score(scores, rows).flatten().tolist() == [2, 2]


@pytest.mark.parametrize(("classes", "lead"), [(10, 3 - math.log(9)), (100, 3 - 3 / 100)])
def test_the_default_loss_follows_the_number_of_classes(classes, lead):
    scores = 3 * torch.eye(classes)[:1, :, None, None]
    rows = Rows(labels=torch.zeros(1, 1, 1, dtype=torch.long), sign=torch.ones(1, 1, 1))
    assert losses.transferable_score(scores, rows).item() == pytest.approx(lead)
