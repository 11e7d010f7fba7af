"""Attention-based measures and regions, against closed forms and a linear programme."""

import itertools
from types import SimpleNamespace

import numpy
import pytest
import torch
from oracles import DEVICES, best_gain, linear, lp, pixelwise, seeded, size
from scipy import ndimage, optimize, sparse

import advgen
from advgen.evaluation.errors import InadmissibleAttack
from advgen.evaluation.verify.transforms import dissimilarity
from advgen.synthesizer.plan import best_plan
from advgen.templates.blocks.spaces.warps import RigidMotion

MEASURES = ["ssim", "flow", "rotation-translation", "colour", "wasserstein"]
BOXES = {"spatial": {"boxes": [[1, 2, 4, 5]]}}
every_measure = pytest.mark.parametrize("measure", MEASURES)


def attention(measure, also=None, **values):
    return {"imperceptibility": {"attention": {"measure": measure, **values}, **(also or {})}}


def outside_box(images):
    masked = images.clone()
    masked[:, :, 1:5, 2:7] = 0
    return masked


@every_measure
@pytest.mark.parametrize("device", DEVICES)
def test_the_default_attack_beats_a_random_change(measure, device):
    model, x, y = (each.to(device) for each in linear(count=24))
    result = advgen.evaluate(attention(measure) | {"passes": 60}, model, x, y)
    chance = advgen.load(attention(measure) | {"attack": "pgd", "passes": 1}).attack(model, x, y)
    assert result.success.sum() > chance.success.sum() + 3


@every_measure
def test_the_smallest_change_is_no_larger_than_a_bound_that_works(measure):
    model, x, y = linear(count=4)
    spec = attention(measure, eps="min") | {"parameters": {"steps": 10, "rounds": 7}}
    result = advgen.evaluate(spec, model, x, y)
    assert result.success.all()
    assert (result.distance > 0).all()
    half = attention(measure, eps=float(result.distance.min()) / 4) | {"passes": 30}
    assert not advgen.evaluate(half, model, x, y).success.any()


@every_measure
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.3)])
def test_measure_lp_and_region_hold_together(measure, norm, eps):
    model, x, y = linear(count=6)
    spec = attention(measure, {"lp": {"norm": norm, "eps": eps}}) | {"input-constraint": BOXES}
    images = advgen.evaluate(spec | {"passes": 12}, model, x, y).adversarial
    assert 0 < size(images, x, norm).max() <= eps * 1.0001
    assert torch.equal(outside_box(images), outside_box(x))


def test_ssim_is_the_usual_one_and_its_budget_is_used():
    model, x, y = linear(shape=(3, 16, 20), count=3)
    attack = advgen.load(attention("ssim", eps=0.02) | {"passes": 20}).attack
    images = attack(model, x, y, early_exit=False).adversarial  # the first step would do
    a, b = x.double().numpy(), images.double().numpy()

    def mean(values):
        return ndimage.gaussian_filter(values, 1.5, radius=5, axes=(2, 3))[..., 5:-5, 5:-5]

    light = (2 * mean(a) * mean(b) + 0.01**2) / (mean(a) ** 2 + mean(b) ** 2 + 0.01**2)
    spread = mean(a * a) - mean(a) ** 2 + mean(b * b) - mean(b) ** 2
    ssim = light * (2 * (mean(a * b) - mean(a) * mean(b)) + 0.03**2) / (spread + 0.03**2)
    found = dissimilarity(x.double(), images.double())
    assert numpy.allclose(1 - ssim.mean((1, 2, 3)), found)
    assert 0.01 < found.min() <= found.max() <= 0.02


def test_the_true_wasserstein_distance_is_within_the_reported_one():
    model, x, y = linear(shape=(1, 6, 7), count=3)
    result = advgen.evaluate(attention("wasserstein", eps=0.05) | {"passes": 20}, model, x, y)
    places = numpy.indices((6, 7)).reshape(2, -1).T
    cost = numpy.linalg.norm(places[:, None] - places, axis=2).ravel()
    ones, eye = numpy.ones((1, 42)), sparse.eye(42)
    margins = sparse.vstack([sparse.kron(eye, ones), sparse.kron(ones, eye)])
    for before, after, reported in zip(x, result.adversarial, result.distance, strict=True):
        assert torch.isclose(after.sum(), before.sum())
        masses = torch.cat(
            [each.double().flatten() / each.double().sum() for each in (before, after)]
        )
        assert 0 < optimize.linprog(cost, A_eq=margins, b_eq=masses.numpy()).fun <= reported + 1e-6


def test_a_quarter_turn_and_a_whole_move():
    x = linear(count=1)[1]
    space = RigidMotion(pixels_per_degree=0.1)
    turned = space.render(x, x.new_tensor([90, 0, 0]).view(1, 3, 1, 1))
    moved = space.render(x, x.new_tensor([0, 20, 0]).view(1, 3, 1, 1))
    assert torch.allclose(turned, x.rot90(1, (2, 3)), atol=1e-5)
    assert torch.allclose(moved[:, :, 2:], x[:, :, :-2])
    assert not moved[:, :, :2].any()


@pytest.mark.parametrize("measure", ["flow", "rotation-translation"])
def test_a_segmenter_that_follows_the_scene_is_not_broken_by_moving_it(measure):
    model, x, y = pixelwise(count=2)
    shape = (2, *x.shape[2:]) if measure == "flow" else (3, 1, 1)

    def moving(model, x, y):
        delta = x.new_zeros(len(x), *shape)
        if measure == "flow":
            delta[:, 1] = -3
            images = torch.cat([x[..., :1]] * 3 + [x[..., :-3]], 3)
        else:
            delta[:, 2] = 30
            images = torch.cat([0 * x[..., :3], x[..., :-3]], 3)
        assert (model(images).argmax(1) != y).float().mean() > 0.2
        return SimpleNamespace(adversarial=images, delta=delta)

    result = advgen.evaluate(attention(measure, eps=30), model, x, y, attack=moving)
    assert result.distance.min() > 0
    assert result.robust_accuracy == 1


@every_measure
def test_the_verifier_catches_a_larger_or_a_different_change(measure):
    model, x, y = linear(count=3)
    bound = best_plan(attention(measure)).spec.values("imperceptibility.attention")["eps"]
    attack = advgen.load(attention(measure) | {"attack": "pgd", "passes": 12}).attack

    def larger(model, x, y):
        return attack(model, x, y, eps=5 * bound)

    def different(model, x, y):
        return SimpleNamespace(adversarial=1 - x, delta=attack(model, x, y).delta)

    for cheat in larger, different:
        with pytest.raises(InadmissibleAttack):
            advgen.evaluate(attention(measure), model, x, y, attack=cheat)


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.04), ("l2", 0.25), ("l1", 1.0), (None, 1)])
def test_a_region_reaches_the_exact_optimum_inside_it(norm, eps):
    model, x, y = linear(classes=2)
    spec = (lp(norm, eps) if norm else {}) | {"input-constraint": BOXES}
    result = advgen.evaluate(spec, model, x, y, attack="apgd")
    weight, inside = model[1].weight.detach(), 1 - outside_box(torch.ones_like(x)).flatten(1)
    gain = best_gain((weight[1 - y] - weight[y]) * inside, x.flatten(1), norm or "linf", eps)
    assert torch.equal(result.success, gain > model(x).diff().abs()[:, 0])
    assert torch.equal(outside_box(result.adversarial), outside_box(x))


def test_a_blind_search_only_looks_inside_a_mask():
    model, x, y = linear(count=16)
    mask = torch.zeros(8, 8, dtype=torch.long)
    mask[1, 2] = mask[2:4, 3:5] = 1
    spec = {"input-constraint": {"spatial": {"mask": mask}}, "attack": "square", "passes": 100}
    result = advgen.load(spec).attack(model, x, y)
    assert result.delta.shape[2:] == (3, 3)
    assert torch.equal(result.adversarial[:, :, mask == 0], x[:, :, mask == 0])
    assert result.success.sum() >= 8


def test_a_change_outside_the_region_is_caught():
    with pytest.raises(InadmissibleAttack, match="outside the region"):
        advgen.evaluate({"input-constraint": BOXES}, *linear(), attack=lambda m, x, y: x * 0.999)


@pytest.mark.parametrize(
    "spec",
    [
        *(attention(each, {"lp": {"eps": 0.3}}) | {"input-constraint": BOXES} for each in MEASURES),
        {"input-constraint": BOXES, "model-knowledge": "output-transparent"},
        {"input-constraint": ["physical", "spatial"]},
    ],
)
def test_a_stored_perturbation_applies_as_it_did(spec, tmp_path):
    model, x, y = linear(count=6)
    result = advgen.evaluate(spec | {"scope": "universal", "passes": 14}, model, x, y)
    result.perturbation.save(tmp_path / "stored")
    assert torch.equal(advgen.load_perturbation(tmp_path / "stored").apply(x), result.adversarial)


def test_all_pairs_of_options_resolve():
    looks = [{"lp": {}}, {"detector": {}}, *({"attention": {"measure": m}} for m in MEASURES)]
    limits = ["digital", "spatial", "physical", ["spatial", "physical"]]
    for (first, second), limit in itertools.product(itertools.product(looks, looks[:2]), limits):
        plan = best_plan({"imperceptibility": first | second, "input-constraint": limit})
        assert plan.provides("confined") == ("spatial" in limit)
        assert plan.provides("survives-camera") == ("physical" in limit)
        assert plan.provides("evades-detectors") == ("detector" in first | second)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (attention("ssim", eps=0.95), "1 - SSIM"),
        (attention("colour", eps=8), "8/255"),
        (attention("flow", {"lp": {"eps": "min"}}), "plain bound"),
        (attention("flow", pixels_per_degree=1), "rotation-translation"),
        ({"input-constraint": {"spatial": {"boxes": [4, 4, 5, 2]}}}, "beyond the images"),
        ({"input-constraint": {"spatial": {"mask": [[1, 0], [0, 1]]}}}, "mask is 2x2"),
        ({"input-constraint": {"physical": {"patch-scale": 0.1}}}, "loose patch"),
    ],
)
def test_bad_input_is_named(spec, message):
    with pytest.raises(ValueError, match=message):
        advgen.evaluate(spec, *linear(count=2))


def test_equal_colours_change_equally():
    model, x, _ = linear(count=2)
    x = seeded(0, lambda: x[:, :, :1, torch.randperm(8)]).expand_as(x).contiguous()
    images = advgen.evaluate(attention("colour") | {"passes": 8}, model, x).adversarial
    assert torch.equal(images, images[:, :, :1].expand_as(x))
    assert 0 < size(images, x, "linf").max() <= 0.060001
