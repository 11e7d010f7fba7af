"""A success that is asked to hold by a margin does so on the returned images."""

import copy

import pytest
import torch
from oracles import linear, lp, pixelwise, size

import advgen
from advgen.synthesizer.plan import best_plan
from advgen.synthesizer.presets import presets

CLEARED = {"objective": "safety-margin"}


def leads(model, images, labels):
    """By how much the best other class beats the label."""
    scores, labels = model(images).detach(), labels[:, None]
    return scores.scatter(1, labels, -torch.inf).amax(1) - scores.gather(1, labels)[:, 0]


@pytest.mark.parametrize("name", [name for name in presets() if best_plan(name).provides("scores")])
def test_every_preset_that_reads_scores_takes_a_safety_margin(name):
    plan = best_plan(name)
    model, x, y = (pixelwise if plan.provides("segmentation") else linear)(count=6)
    inputs = {"surrogate": copy.deepcopy(model)} if plan.provides("prior") else {}
    attack = advgen.load({"attack": name, "passes": 40, "blocks": CLEARED}).attack
    assert not attack(model, x, y, clearance=1e4, **inputs).success.any()
    if all(map(plan.provides, ["classification", "untargeted", "individual"])):
        result = attack(model, x, y, clearance=0.05, **inputs)
        is_exact = not plan.provides("physical")
        assert not is_exact or (leads(model, result.adversarial, y)[result.success] > 0.05).all()


@pytest.mark.parametrize("attack", ["fmn", "deepfool", "rival-hopping", "linear-probe-only"])
def test_the_smallest_change_grows_by_the_clearance_over_the_slope(attack):
    model, x, y = linear(classes=2, count=8)
    x = 0.25 + x / 2
    y, slope = model(x).argmax(1), model[1].weight.diff(dim=0).norm().item()
    spec = lp("l2", "min", attack=attack, passes=400, blocks=CLEARED)
    result = advgen.load(spec).attack(model, x, y, clearance=0.1)
    exact = (0.1 - leads(model, x, y)) / slope
    assert result.success.all()
    assert torch.allclose(size(result.adversarial, x, "l2").float(), exact, rtol=0.03)


def test_pixels_reach_a_target_by_the_clearance():
    model, x, y = pixelwise(count=2)
    goal = {"static-target": {"target": 1}}
    spec = lp("linf", 1, task="segmentation", specificity=goal, attack="pgd", blocks=CLEARED)
    result = advgen.load(spec).attack(model, x, y, clearance=0.3)
    cleared = leads(model, result.adversarial, torch.ones_like(y)) < -0.3
    assert result.success.all()
    assert (cleared.float().mean((1, 2)) > 0.9).all()


@pytest.mark.parametrize("attack", ["cw-l2", "ead", "pgd", "square", "fmn"])
@pytest.mark.parametrize("way", ["block", "parameter", "keyword"])
def test_confidence_holds_on_the_returned_images(attack, way):
    model, x, y = linear(count=6)
    asked = {"confidence": 0.3}
    spec = {
        "attack": attack,
        "blocks": {"loss": {"hinge": asked if way == "block" else {}}},
        "parameters": {"steps": 40} | (asked if way == "parameter" else {}),
    }
    spec |= lp("linf", 0.2) if attack in ("pgd", "square") else {}
    result = advgen.load(spec).attack(model, x, y, **asked if way == "keyword" else {})
    assert result.success.any()
    assert leads(model, result.adversarial, y)[result.success].min() >= 0.3
