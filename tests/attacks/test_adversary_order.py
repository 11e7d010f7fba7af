"""A stronger or equal adversary never gets a higher robustness figure, and no preset beats the
default. The threat models are drawn from the taxonomy, and the victim is a trained network."""

import json
import random
from functools import cache

import pytest
import torch
from oracles import seeded
from torch import nn

import advgen
from advgen.synthesizer.presets import presets

IMAGES, SIDE, CLASSES = 24, 12, 4
SEEDS = range(1)  # more of them draw more threat models
LUCK = 1  # an image that one random search finds and another does not
EFFECTS = "rotation", "scale", "translation", "perspective", "lighting", "blur", "noise"
STILL = dict.fromkeys(EFFECTS, 0)
BOUNDS = {"linf": 0.16, "l2": 1.3, "l1": 7.0, "l0": 8}


@cache
def victim():
    """A ReLU network that was trained against attacks, with images that it has not seen."""

    def build():
        shapes = nn.functional.interpolate(torch.rand(CLASSES, 1, 3, 3), SIDE, mode="bilinear")
        y = torch.arange(512) % CLASSES
        contrast = 0.5 + 1.5 * torch.rand(512, 1, 1, 1)
        x = (0.5 + contrast * (shapes[y] - 0.5) + 0.1 * torch.randn(512, 1, SIDE, SIDE)).clamp(0, 1)
        layers = nn.Linear(SIDE**2, 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU()
        model = nn.Sequential(nn.Flatten(), *layers, nn.Linear(16, CLASSES))
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train, labels = x[IMAGES:].requires_grad_(), y[IMAGES:]
        for _ in range(120):
            (slope,) = torch.autograd.grad(nn.functional.cross_entropy(model(train), labels), train)
            optimizer.zero_grad()
            attacked = train.detach() + 0.05 * slope.sign()
            nn.functional.cross_entropy(model(attacked), labels).backward()
            optimizer.step()
        return model.eval().requires_grad_(False), x[:IMAGES].detach(), y[:IMAGES]

    return seeded(0, build)


def silent_detector(images):
    return 0 * images.mean((1, 2, 3)) - 1


def roughness_detector(images):
    return images.diff(dim=3).square().mean((1, 2, 3)) - 0.05


def survivors(spec, attack=None):
    return _survivors(json.dumps(spec), attack)


@cache
def _survivors(text, attack):
    spec = json.loads(text)
    detectors = [globals()[name] for name in spec.pop("detectors", [])]
    model, x, y = victim()
    result = advgen.evaluate(spec, model, x, y, attack=attack, detectors=detectors)
    assert attack or not result.withheld
    return int((~result.success).sum())


def with_measure(spec, **more):
    return spec | {"imperceptibility": spec["imperceptibility"] | more}


def smaller_bound(spec):
    bound = spec["imperceptibility"]["lp"]
    return with_measure(spec, lp=bound | {"eps": type(bound["eps"])(0.75 * bound["eps"])})


# Each takes something from the adversary.
HANDICAPS = {
    "scores": lambda spec: spec | {"model-knowledge": "output-transparent"},
    "labels": lambda spec: spec | {"model-knowledge": "label-only"},
    "few queries": lambda spec: spec | {"model-knowledge": {"query-limited": {"queries": 500}}},
    "a smaller bound": smaller_bound,
    "a region": lambda spec: spec | {"input-constraint": {"spatial": {"boxes": [0, 0, 9, 9]}}},
    "a detector": lambda spec: spec | {"detectors": ["roughness_detector"]},
    "an SSIM bound": lambda spec: with_measure(spec, attention={"measure": "ssim", "eps": 0.1}),
}
# Each states a constraint that takes nothing.
SLACK = {
    "a silent detector": lambda spec: spec | {"detectors": ["silent_detector"]},
    "slack SSIM": lambda spec: with_measure(spec, attention={"measure": "ssim", "eps": 0.5}),
    "a still camera": lambda spec: spec | {"input-constraint": {"physical": STILL}},
}


def threat_model(draw):
    norm = draw.choice([*BOUNDS])
    goal = draw.choice(["untargeted", {"static-target": {"target": draw.randrange(CLASSES)}}])
    return {"specificity": goal, "imperceptibility": {"lp": {"norm": norm, "eps": BOUNDS[norm]}}}


def pair(change, seed):
    """A valid threat model, and the same one changed."""
    draw = random.Random(f"{change} {seed}")
    while True:
        spec = threat_model(draw)
        changed = (HANDICAPS | SLACK)[change](spec)
        if advgen.check({k: v for k, v in changed.items() if k != "detectors"}).valid:
            return spec, changed


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("handicap", HANDICAPS)
def test_a_weaker_adversary_breaks_no_more(handicap, seed):
    strong, weak = pair(handicap, seed)
    assert 0 < survivors(strong) <= survivors(weak) + LUCK, (strong, weak)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("constraint", SLACK)
def test_a_constraint_that_takes_nothing_changes_nothing(constraint, seed):
    plain, constrained = pair(constraint, seed)
    assert abs(survivors(constrained) - survivors(plain)) <= LUCK, (plain, constrained)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("handicap", HANDICAPS)
def test_no_preset_beats_the_default(handicap, seed):
    draw = random.Random(seed)
    spec = pair(handicap, seed)[draw.randrange(2)]
    stated = {k: v for k, v in spec.items() if k != "detectors"}
    names = [name for name in presets() if not name.startswith("race")]
    fitting = (name for name in draw.sample(names, len(names)) if fits(stated, name))
    for _, name in zip(range(2), fitting, strict=False):
        assert survivors(spec) <= survivors(spec, name) + LUCK, (spec, name)


def fits(spec, name):
    """Whether the preset attacks under this very threat model, and not under one of its own."""
    pinned = {"scope": "individual", "model-basis": "victim-model", "task": "classification"}
    pinned |= {"model-knowledge": "white-box", "input-constraint": "digital"} | spec
    return advgen.check(pinned | {"attack": name}).valid
