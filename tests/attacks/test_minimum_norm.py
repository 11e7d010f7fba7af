"""The minimum-norm and sparse attacks, against the closed forms of linear models."""

import itertools

import pytest
import torch
from oracles import Wrapped, linear, lp, pixelwise, robust, size

import advgen
from advgen.templates.blocks.constraints.norms import L0, PixelL0
from advgen.templates.blocks.rows import Ball

SMALL = {"shape": (3, 4, 4), "count": 8}


def run(name, spec, model, x, y):
    return advgen.load({"attack": name, **spec}).attack(model, x, y)


def assert_smallest(model, x, y, adversarial, norm, slack):
    """Each image fools the model when it is passed alone, and a little less provably cannot."""
    for image, label, found in zip(x[:, None], y[:, None], adversarial[:, None], strict=True):
        assert model(found).argmax(1) != label
        distance = size(found, image, norm).item()
        less = distance - 1 - slack if norm == "l0" else distance / (1 + slack)
        assert robust(model, image, label, norm, max(less, 0))


@pytest.mark.parametrize("scale", [1, 1e4])
@pytest.mark.parametrize("norm", ["l0", "l1", "l2", "linf"])
def test_hopping_finds_the_closed_form_minimum_with_all_its_passes(norm, scale):
    model, x, y = linear(count=8)
    name = "sparse-rival-hopping" if norm == "l0" else "rival-hopping"
    result = run(name, lp(norm, "min", passes=400), Wrapped(model, lambda m, x: scale * m(x)), x, y)
    assert_smallest(model, x, y, result.adversarial, norm, 0 if norm == "l0" else 0.003)
    assert result.passes.min() >= 396


@pytest.mark.parametrize(
    ("name", "norm", "slack"),
    [
        *[("deepfool", norm, 0.03) for norm in ("l1", "l2", "linf")],
        *[("fab", norm, 0.02) for norm in ("l1", "l2", "linf")],
    ],
)
def test_plane_attacks_choose_the_nearest_class(name, norm, slack):
    model, x, y = linear(**SMALL)
    result = run(name, lp(norm, "min", passes=400), model, x, y)
    assert_smallest(model, x, y, result.adversarial, norm, slack)


@pytest.mark.parametrize(
    ("name", "norm", "slack"),
    [
        *[("fmn", norm, 0.01) for norm in ("l1", "l2", "linf")],
        ("fmn", "l0", 0),
        ("ddn", "l2", 0.02),
        ("sigma-zero", "l0", 1),
        ("ead", "l1", 0.3),
    ],
)
def test_descents_reach_the_minimum_between_two_classes(name, norm, slack):
    model, x, y = linear(classes=2, **SMALL)
    steps = 30 if name == "ead" else 200
    result = run(name, lp(norm, "min", parameters={"steps": steps}), model, x, y)
    assert_smallest(model, x, y, result.adversarial, norm, slack)


@pytest.mark.parametrize(
    "name", ["boundary-hopping", "sparse-hopping", "deepfool", "fab", "ddn", "fmn", "sigma-zero"]
)
def test_a_target_is_reached(name):
    model, x, y = linear(classes=4, **SMALL)
    result = run(
        name, {"specificity": {"static-target": {"target": 2}}, "passes": 200}, model, x, y
    )
    assert result.success.all()
    assert (model(result.adversarial).argmax(1) == 2).all()
    assert torch.equal(result.adversarial[y == 2], x[y == 2])


@pytest.mark.parametrize("name", ["boundary-hopping", "ddn", "fmn", "sigma-zero"])
def test_a_segmentation_is_broken(name):
    model, x, y = pixelwise(shape=(3, 6, 6), count=3)
    result = run(name, {"task": "segmentation", "passes": 300}, model, x, y)
    assert ((model(result.adversarial).argmax(1) != y).float().mean((1, 2)) >= 0.9).all()


@pytest.mark.parametrize("name", ["rival-hopping", "deepfool", "fab", "ddn", "fmn"])
def test_a_bound_holds_and_ends_the_search_early(name):
    model, x, y = linear(**SMALL)
    holds = robust(model, x, y, "l2", 0.15)
    result = run(name, lp("l2", 0.15, passes=300), model, x, y)
    assert size(result.adversarial, x, "l2").max() <= 0.15 + 1e-6
    assert torch.equal(result.success, ~holds)
    assert result.passes[~holds].max() < 150


def test_an_unreachable_share_of_pixels_still_gives_the_best_attempt():
    model, x, y = pixelwise(shape=(3, 6, 6), count=3)
    result = run("fmn", lp("linf", 0.03, task="segmentation", passes=60), model, x, y)
    assert not result.success.any()
    broken = (model(result.adversarial).argmax(1) != y).sum()
    assert broken >= 0.8 * (~robust(model, x, y, "linf", 0.03)).sum() > 0


@pytest.mark.parametrize("name", ["pgd", "apgd", "sparse-pgd", "sparse-rival-hopping"])
def test_bounded_l0_breaks_what_can_be_broken(name):
    model, x, y = linear(classes=2, count=16)
    holds = robust(model, x, y, "l0", 3)
    result = run(name, lp("l0", 3, passes=200), model, x, y)
    assert size(result.adversarial, x, "l0").max() <= 3
    assert 0 < holds.sum() < len(x)
    assert (result.success == holds).sum() <= (name == "sparse-pgd")


@pytest.mark.parametrize("name", ["sparse-pgd", "sigma-zero", "sparse-rival-hopping"])
def test_whole_pixels_are_counted_once(name):
    model, x, y = linear(count=8)
    spec = {"imperceptibility": {"lp": {"norm": "l0", "eps": 2, "unit": "pixel"}}, "passes": 200}
    changed = run(name, spec, model, x, y).adversarial != x
    assert changed.any(1).sum((1, 2)).max() <= 2 < changed.sum((1, 2, 3)).max()


@pytest.mark.parametrize(("distance", "mask"), [(L0(), (2, 1, 3)), (PixelL0(), (1, 1, 3))])
def test_l0_projection_is_the_nearest_of_all_supports(distance, mask):
    generator = torch.Generator().manual_seed(0)
    x, delta = torch.rand(2, 20, 2, 1, 3, generator=generator)
    delta = 4 * delta - 2
    ball = Ball(low=-x, high=1 - x, radius=torch.full((20, 1, 1, 1), 2.5))
    supports = [each for each in itertools.product([0, 1], repeat=3 * mask[0]) if sum(each) == 2]
    points = delta.clamp(-x, 1 - x) * torch.tensor(supports).view(-1, 1, *mask)
    nearest = (points - delta).flatten(2).norm(dim=2).amin(0)
    projected = distance.project(delta, ball)
    assert torch.allclose((projected - delta).flatten(1).norm(dim=1), nearest)
    assert (distance.size(projected, ball) == 2).all()
