"""Outputs that are easy to misread, and models that behave in a way that hides their weakness."""

import copy
import random
import warnings

import numpy
import pytest
import torch
from oracles import Wrapped, linear, lp, pixelwise, robust, seeded, size
from torch import nn
from torch.nn import functional

import advgen
from advgen.evaluation.errors import InputError

EPS = 3 / 255
SPEC = lp("linf", EPS)


def through_numpy(scores):
    return torch.from_numpy(scores.detach().numpy())


SINGLE = {
    "slice of a softmax": lambda z: z.softmax(1)[:, 1],
    "column": lambda z: z.softmax(1)[:, 1:],
    "written out": lambda z: 1 / (1 + (z[:, 0] - z[:, 1]).exp()),
    "from numpy": lambda z: through_numpy(z.softmax(1)[:, 1]),
    "log-sigmoid": lambda z: functional.logsigmoid(z[:, 1] - z[:, 0]),
    "squeezed": lambda z: z.softmax(1)[:, 1:].squeeze(),
}


@pytest.mark.parametrize("access", ["white-box", "query-limited"])
@pytest.mark.parametrize("head", SINGLE)
def test_a_single_probability_is_no_logit(head, access):
    model, x, y = linear(2, count=16)
    single = Wrapped(model, lambda model, z: SINGLE[head](model(z)))
    result = advgen.evaluate(lp("linf", 0.02, model_knowledge=access), single, x, y)
    assert result.clean_accuracy == 1
    assert torch.equal(~result.success, robust(model, x, y, "linf", 0.02))


def test_a_map_of_single_probabilities_is_a_mask():
    model, x, y = pixelwise(2)
    result = advgen.evaluate(SPEC, lambda z: model(z).softmax(1)[:, 1], x, y)
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == pytest.approx(robust(model, x, y, "linf", EPS).float().mean())


def test_a_logit_whose_first_values_look_like_probabilities_stays_a_logit():
    model, x, y = linear(2)
    order = y.argsort(descending=True)
    single = Wrapped(model, lambda model, z: model(z).diff())
    assert 0 < single(x[order][:2]).min() < single(x[order][:2]).max() < 1
    assert advgen.evaluate(SPEC, single, x[order], y[order]).clean_accuracy == 1


def test_labels_as_floats_are_labels():
    model, x, y = linear(count=8)
    spec = lp("linf", 0.3, model_knowledge={"label-only": {}, "query-limited": {"queries": 50}})
    result = advgen.evaluate(spec, lambda z: model(z).argmax(1).float(), x, y)
    assert result.clean_accuracy == 1
    assert torch.equal(result.success, model(result.adversarial).argmax(1) != y)
    assert result.success.any()


@pytest.mark.parametrize("shape", [(1, 10), (10, 1), (1, 1, 10), (1, 10, 1)], ids=str)
def test_scores_with_spare_axes_are_no_label_map(shape):
    model, x, y = linear()
    result = advgen.evaluate(SPEC, lambda z: model(z).view(-1, *shape), x)
    assert "task.classification" in result.spec
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))


def test_maps_with_the_classes_last_are_read_as_such():
    model, x, y = pixelwise()
    result = advgen.evaluate(SPEC, lambda z: model(z).movedim(1, 3), x, y)
    assert result.robust_accuracy == pytest.approx(robust(model, x, y, "linf", EPS).float().mean())


@pytest.mark.parametrize(
    ("head", "cause"),
    [
        (lambda z: z[:, None].expand(-1, 5, -1), "crops or tokens"),
        (lambda z: z.topk(3).indices, "3 integers"),
    ],
)
def test_outputs_that_could_mean_two_things_are_refused(head, cause):
    model, x, _ = linear()
    with pytest.raises(InputError, match=cause):
        advgen.evaluate(SPEC, lambda z: head(model(z)), x)


@pytest.mark.parametrize(
    "detector",
    [
        lambda z: torch.sigmoid(z.mean((1, 2, 3)) - 20),
        lambda z: torch.sigmoid(z.mean((1, 2, 3)))[:, None],
        lambda z: 5 * z.std((1, 2, 3)),
    ],
    ids=["tiny probability", "probability", "distance"],
)
def test_a_detector_without_a_threshold_is_refused(detector):
    with pytest.raises(InputError, match="subtract its threshold"):
        advgen.evaluate(SPEC, *linear(), detectors=detector)


def test_a_detector_that_stops_clean_images_too_gets_no_claim():
    spec = SPEC | {"attack": "fgsm"}
    result = advgen.evaluate(spec, *linear(count=8), detectors=lambda z: z.mean((1, 2, 3)) > 0)
    assert any("most clean images" in reason for reason in result.withheld)


OWN_GENERATOR = numpy.random.default_rng(0)
COINS = {
    "torch": lambda: torch.rand(()) < 0.5,
    "rare": lambda: torch.rand(()) < 0.05,
    "python": lambda: random.random() < 0.5,
    "own generator": lambda: OWN_GENERATOR.random() < 0.5,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("coin", COINS)
def test_one_draw_for_each_call_is_randomness(coin, seed):
    model, x, _ = linear(count=8)
    random.seed(seed)
    flipping = Wrapped(model, lambda model, z: model(z.flip(3) if COINS[coin]() else z))
    result = advgen.evaluate(SPEC, flipping, x, attack="bim", seed=seed)
    steady = next(check for check in result.checks if check.name == "steady outputs")
    assert "is random" in steady.detail


def test_a_draw_that_changes_nothing_is_no_randomness():
    model, x, y = linear(count=16)
    result = advgen.evaluate(SPEC, lambda z: model(z) + 0 * torch.rand(()), x, y)
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))
    assert not any("is random" in note for note in result.notes)


def failing_in_backward(error, above=0):
    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda context, z: z.clone())

        @staticmethod
        def backward(context, gradient):
            if len(gradient) > above:
                raise error
            return gradient

    return Identity.apply


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("out of memory"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"),
    ],
)
def test_an_error_in_backward_is_not_a_model_without_gradients(error):
    model, x, y = linear(count=4)
    with pytest.raises(RuntimeError, match=str(error)):
        advgen.evaluate(SPEC, lambda z: model(failing_in_backward(error)(z)), x, y)


def test_the_batch_shrinks_when_backward_runs_out_of_memory():
    model, x, y = linear(count=8)
    cramped = failing_in_backward(torch.OutOfMemoryError("out of memory"), above=1)
    result = advgen.evaluate(SPEC, lambda z: model(cramped(z)), x, y)
    assert result.attacks == ["race"]
    assert torch.equal(~result.success, robust(model, x, y, "linf", EPS))


def kinder_to_the_attack(model, x, y, error, is_attack):
    """As on a GPU, whose kernels round the attack's batches and the verifier's differently."""

    def victim(z):
        nearest = torch.cdist(z.detach().flatten(1), x.flatten(1)).argmin(1)
        return model(z) - error * is_attack(z) * functional.one_hot(y[nearest], 10)

    return victim


@pytest.mark.parametrize("error", [1e-4, 2e-2])
@pytest.mark.parametrize("norm", ["l2", "linf", "l0"])
def test_a_refuted_smallest_change_is_found_again(norm, error):
    model, x, y = linear(count=12)
    victim = kinder_to_the_attack(model, x, y, error, lambda z: z.requires_grad)
    spec = lp(norm, "min", parameters={"steps": 150})
    result, steady = (advgen.evaluate(spec, each, x, y) for each in (victim, model))
    assert result.robust_accuracy == 0
    assert not result.withheld
    assert torch.equal(model(result.adversarial).argmax(1) != y, result.success)
    assert result.distance.mean() < steady.distance.mean() * (1.02 if error < 1e-3 else 1.5)


@pytest.mark.parametrize("attack", [None, "pgd"])
def test_a_refuted_success_within_a_bound_is_attacked_again(attack):
    model, x, y = linear(2)
    victim = Wrapped(model, lambda model, z: model(z) + 0.05 * z.requires_grad * torch.eye(2)[0])
    spec = lp("linf", 0.02, parameters={"step": 0.05} if attack else {})
    result = advgen.evaluate(spec, victim, x[y == 1], attack=attack, fast=False)
    assert torch.equal(~result.success, robust(model, x, y, "linf", 0.02)[y == 1])


def quantisation_aware(model, calibration):
    with warnings.catch_warnings(action="ignore"):
        quantization = torch.ao.quantization
        aware = nn.Sequential(quantization.QuantStub(), *model, quantization.DeQuantStub()).train()
        aware.qconfig = quantization.get_default_qat_qconfig("x86")
        aware = quantization.prepare_qat(aware)
    for batch in calibration:
        aware(batch)
    return aware


def test_a_quantisation_aware_model_is_attacked_with_its_own_ranges_and_left_as_found():
    model, x, _ = linear(count=16)
    aware = quantisation_aware(model, [x / 2])
    before = copy.deepcopy(aware.state_dict())
    result = advgen.evaluate(SPEC, aware, x)
    assert all(torch.equal(value, before[key]) for key, value in aware.state_dict().items())
    aware.eval().apply(torch.ao.quantization.disable_observer)
    assert torch.equal(result.success, aware(result.adversarial).argmax(1) != aware(x).argmax(1))


def test_a_quantisation_aware_model_without_ranges_is_refused():
    model, x, _ = linear(count=4)
    with pytest.raises(InputError, match="seen no data"):
        advgen.evaluate(SPEC, quantisation_aware(model, []), x)


def test_buffers_that_change_in_eval_mode_are_put_back():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("in_place", torch.zeros(()))
            self.register_buffer("replaced", torch.zeros(1))

        def forward(self, z):
            self.in_place += 1
            self.replaced = torch.cat([self.replaced, self.in_place[None]])
            return z

    model, x, _ = linear(count=4)
    counting = Counting()
    advgen.evaluate(SPEC, nn.Sequential(counting, model), x, attack="fgsm")
    assert (counting.in_place.tolist(), counting.replaced.tolist()) == (0, [0])


@pytest.mark.parametrize(("classes", "clean"), [(300, 0.5), (255, 1.0)])
def test_255_is_void_only_if_it_is_no_class(classes, clean):
    model, x = seeded(0, lambda: (nn.Conv2d(3, classes, 1), torch.rand(2, 3, 8, 8)))
    y = model(x).argmax(1)
    y[0] = 255
    result = advgen.evaluate(lp("linf", 1e-4), model, x, y, attack="fgsm")
    assert result.clean_accuracy == pytest.approx(clean)


@pytest.mark.parametrize("build", [linear, pixelwise])
def test_the_least_likely_class_is_a_target(build):
    model, x, _ = build(count=6)
    spec = lp("linf", 0.6, specificity={"static-target": {"target": "least-likely"}})
    result = advgen.evaluate(spec, model, x)
    reached = model(result.adversarial).argmax(1) == model(x).argmin(1)
    assert result.metrics["target_agreement"] == pytest.approx(reached.float().mean())
    assert reached.float().mean() > 0.7
    assert size(result.adversarial, x, "linf").max() <= 0.6 + 1e-6
