"""Generated modules, executed against closed forms."""

import pytest
import torch
from oracles import DEVICES, Counter, linear, lp, pixelwise, robust, size

import advgen

EPS = {"linf": 0.012, "l2": 0.15, "l1": 1.2}


def run(spec, model, x, y=None, **parameters):
    return advgen.load(spec).attack(model, x, y, **parameters)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd", "mi-fgsm", "apgd", "cw-l2"])
def test_two_classes_reach_the_closed_form(attack, norm, device):
    if attack == "cw-l2" and norm != "l2":
        pytest.skip("an L2 attack")
    model, x, y = linear(classes=2)
    eps = 2 * EPS[norm]
    exact = robust(model, x, y, norm, eps)
    assert 5 < exact.sum() < 59
    result = run(lp(norm, eps, attack=attack), model.to(device), x, y)
    assert (size(result.adversarial, x, norm) <= eps * 1.0001).all()
    assert 0 <= result.adversarial.min() <= result.adversarial.max() <= 1
    survived = model.cpu()(result.adversarial).argmax(1) == y
    assert torch.equal(survived, ~result.success)
    assert survived[exact].all()
    # One L2 step loses a little to the box.
    assert survived.sum() - exact.sum() <= (2 if (attack, norm) == ("fgsm", "l2") else 0)


def test_bim_takes_the_steps_of_the_textbook():
    model, x, y = linear()
    textbook = x
    for _ in range(10):
        point = textbook.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(model(point), y)
        stepped = point + 0.003 * torch.autograd.grad(loss, point)[0].sign()
        textbook = stepped.clamp(x - 0.012, x + 0.012).clamp(0, 1)
    ours = run(lp("linf", 0.012, attack="bim"), model, x, y, early_exit=False).adversarial
    assert (ours - textbook).abs().gt(1e-6).float().mean() < 1e-3


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", ["pgd", "apgd", "square"])
def test_ten_classes_never_pass_the_closed_form(attack, norm):
    """A single run can settle on the wrong rival class, so only the race is exact here."""
    model, x, y = linear()
    exact = robust(model, x, y, norm, EPS[norm])
    steps = {"steps": 1500} if attack == "square" else {}
    result = run(lp(norm, EPS[norm], attack=attack), model, x, y, **steps)
    assert (size(result.adversarial, x, norm) <= EPS[norm] * 1.0001).all()
    assert not result.success[exact].any()
    assert result.success.sum() >= (0.45 if attack == "square" else 0.7) * (~exact).sum()


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("attack", ["fgsm", "bim", "pgd", "mi-fgsm", "apgd", "cw-l2", "square"])
def test_targeted_success_means_the_target(attack, norm):
    model, x, y = linear(count=24)
    target = (y + 1) % 10
    spec = lp(norm, 8 * EPS[norm], attack=attack, specificity="static-target")
    steps = {"steps": 600} if attack == "square" else {}
    result = run(spec, model, x, y, target=target, **steps)
    assert torch.equal(result.success, model(result.adversarial).argmax(1) == target)
    assert result.success.float().mean() > 0.25


@pytest.mark.parametrize(("attack", "norm"), [("cw-l2", "l2"), ("bim", "linf"), ("bim", "l1")])
def test_minimum_norm_is_the_distance_to_the_boundary(attack, norm):
    model, x, y = linear(classes=2, count=12)
    result = run(lp(norm, "min", attack=attack), model, x, y)
    assert result.success.all()
    for image, distance in enumerate(size(result.adversarial, x, norm).tolist()):
        assert robust(model, x[image, None], y[image, None], norm, 0.95 * distance - 1e-4)


def test_a_heavier_penalty_gives_smaller_changes():
    model, x, y = linear(classes=2, count=16)
    results = [
        run({"imperceptibility": {"lp": {"norm": "l2", "penalty": weight}}}, model, x, y)
        for weight in (0.05, 50)
    ]
    assert results[0].success.all()
    assert results[1].success.sum() < 4
    assert size(results[1].adversarial, x, "l2").sum() < size(results[0].adversarial, x, "l2").sum()


def test_segmentation_never_passes_the_closed_form_and_nearly_reaches_it():
    model, x, y = pixelwise()
    exact = robust(model, x, y, "linf", 0.03)
    result = run(lp("linf", 0.03, task="segmentation", attack="pgd"), model, x, y)
    survived = model(result.adversarial).argmax(1) == y
    assert survived[exact].all()
    assert survived.float().mean() <= exact.float().mean() + 0.02


@pytest.mark.parametrize("attack", ["pgd", "apgd", "cw-l2", "square"])
def test_counts_agree_with_a_hook_and_finished_images_are_dropped(attack):
    model, x, y = linear()
    counter = Counter(model)
    result = run(lp("l2", 0.15, attack=attack), model, x, y, steps=30)
    assert result.queries.sum() == counter.forward
    assert result.passes.sum() == counter.forward + counter.backward
    assert result.queries[result.success].min() < result.queries.max() / 4


@pytest.mark.parametrize("limit", [1, 2, 7, 50])
@pytest.mark.parametrize("attack", ["pgd", "cw-l2", "square"])
def test_a_limit_on_passes_is_never_passed(attack, limit):
    model, x, _ = linear()
    counter = Counter(model)
    result = run(lp("l2", 0.05, attack=attack, passes=limit), model, x)
    assert limit - 2 <= result.passes.max() <= limit
    assert counter.forward + counter.backward == result.passes.sum()


def test_pixels_at_the_ends_of_the_range_move():
    model, x, _ = linear(classes=2)
    x = x.round()
    y = model(x).argmax(1)
    result = run(lp("linf", 0.05, attack="fgsm"), model, x, y)
    assert torch.equal(~result.success, robust(model, x, y, "linf", 0.05))
