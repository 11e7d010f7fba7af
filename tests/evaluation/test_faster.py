"""Searching on a tuned copy of the model."""

import threading

import pytest
import torch
from oracles import Counter, Wrapped, linear, lp, robust, seeded
from torch import nn

import advgen
from advgen.templates.blocks.acceleration.tuning import (
    Accelerated,
    Tuned,
    choose_tuning,
    trial_pass,
)
from advgen.templates.blocks.outputs import read_scores

SPEC = lp("linf", 0.01)


class Residual(nn.Module):
    """Its convolution feeds more than the BatchNorm, so folding the two would be wrong."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(8, 8, 1), nn.BatchNorm2d(8)

    def forward(self, x):
        x = self.conv(x)
        return x + self.norm(x)


def convnet(middle=nn.Identity):
    def build():
        model = nn.Sequential(
            *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.PReLU(8), nn.BatchNorm2d(8), middle()),
            *(nn.Flatten(), nn.Linear(288, 5)),
        )
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.data.normal_(), layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.5, 2)
        return model.eval(), torch.rand(32, 3, 8, 8)

    return seeded(0, build)


@pytest.mark.parametrize("tuning", ["folded", "channels-last", "folded+channels-last"])
def test_exact_tunings_keep_scores_and_gradients(tuning):
    model, x = convnet()
    plain = trial_pass(read_scores, model, x)
    tuned = trial_pass(read_scores, Tuned(model, x, tuning), x)
    assert torch.allclose(tuned.scores, plain.scores, atol=1e-5)
    assert torch.allclose(tuned.gradient, plain.gradient, atol=1e-5)


def test_a_change_that_alters_the_network_is_not_chosen():
    assert choose_tuning(read_scores, *convnet(), True) == "folded"
    assert choose_tuning(read_scores, *convnet(Residual), True) == "none"


def test_a_model_that_cannot_be_copied_is_used_as_it_is():
    model, x = convnet()
    expected = advgen.evaluate(SPEC, model, x, fast=False)
    model.lock = threading.Lock()
    result = advgen.evaluate(SPEC, model, x)
    assert result.setup["tunings"] == ["none"]
    assert torch.equal(result.adversarial, expected.adversarial)


def test_the_choice_is_recorded_and_repeats_the_run():
    model, x = convnet()
    result = advgen.evaluate(SPEC, model, x)
    assert result.setup["tunings"] == ["folded"]
    assert 'tuning: str = "folded"' in result.source
    assert torch.equal(
        advgen.evaluate(SPEC, model, x, fast="folded").adversarial, result.adversarial
    )
    assert torch.equal(advgen.evaluate(SPEC, model, x, fast=False).success, result.success)
    with pytest.raises(ValueError, match="a tuning is"):
        advgen.evaluate(SPEC, model, x, fast="turbo")


@pytest.mark.parametrize(
    ("fast", "knowledge"), [(False, "white-box"), (True, "output-transparent")]
)
def test_every_pass_goes_through_the_model_when_it_must(fast, knowledge):
    model, x = convnet()
    counter = Counter(model)
    result = advgen.evaluate(
        SPEC | {"model-knowledge": knowledge, "passes": 80}, model, x, fast=fast
    )
    assert counter.forward + counter.backward == result.total_passes > result.passes.sum()


def test_close_calls_get_the_models_own_scores_and_gradients():
    model, x, _ = linear(count=500)
    plain = trial_pass(read_scores, model, x)
    rough = trial_pass(Accelerated(reader=read_scores, tuning="bfloat16"), model, x)
    best = plain.scores.flatten(1).topk(2).values
    close = best[:, 0] - best[:, 1] < 0.002
    assert close.any()
    assert torch.allclose(rough.scores[close], plain.scores[close], atol=1e-6)
    assert torch.allclose(rough.gradient[close], plain.gradient[close], atol=1e-7)
    assert not torch.allclose(rough.scores, plain.scores, atol=1e-4)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.002), ("linf", 0.012), ("l2", 0.1)])
def test_reduced_precision_costs_no_strength(norm, eps):
    model, x, y = linear(count=300)
    result = advgen.evaluate(lp(norm, eps), model, x, y, fast="bfloat16")
    assert torch.equal(~result.success, robust(model, x, y, norm, eps))


def test_a_success_on_the_copy_alone_is_attacked_again():
    core, x, y = linear(2)
    model = Wrapped(core, lambda inner, x: inner(x) if inner is core else -inner(x))
    result = advgen.evaluate(SPEC, model, x, y, fast="folded")
    assert torch.equal(~result.success, robust(core, x, y, "linf", 0.01))
    assert any("redone with a margin" in note for note in result.notes)


def test_a_generated_module_tunes_by_itself():
    model, x = convnet()
    plain = advgen.load(SPEC | {"attack": "pgd"}).attack(model, x)
    tuned = advgen.load(SPEC | {"attack": "pgd", "blocks": {"reader": "accelerated"}})
    assert torch.equal(tuned.attack(model, x).success, plain.success)
