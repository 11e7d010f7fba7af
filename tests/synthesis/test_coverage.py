"""Every valid threat model has an attack, and the blocks work in pairs."""

import copy
import itertools
from collections import Counter
from functools import cache
from pathlib import Path

import torch
from block_cover import COVERED, pairwise_cover
from oracles import seeded, size
from torch import nn
from torch.nn import functional

from advgen.evaluation.verify.transforms import dissimilarity
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import contradictions, dimensions
from advgen.synthesizer.filling import ATTENTION, LP, SPATIAL, fill
from advgen.synthesizer.generating import as_module
from advgen.synthesizer.listing import with_fresh_table
from advgen.synthesizer.plan import NoPlan, best_plan
from advgen.synthesizer.presets import presets
from advgen.synthesizer.resolving.situation import situation_of
from advgen.synthesizer.source.rendering import render

# A pixelwise model follows any warp of the scene, and activations know nothing of the goal.
UNJUDGED = {"labels-follow", "overfired"}


@cache
def spec_of(ids):
    return spec_of(ids[:-1]).having(ids[-1]) if ids else Spec()


def test_every_valid_combination_of_single_options_has_a_plan():
    ids = [[option.id for option in each.options.values()] for each in dimensions().values()]
    valid = [each for each in itertools.product(*ids) if not contradictions(each)]
    # The resolver sees only the situation, so one spec stands for all that share it.
    distinct = {}
    for combination in valid:
        spec = spec_of(combination[:-1]).having(combination[-1])
        found = situation_of(fill(spec, Spec()))
        distinct[found.given, found.demands, found.forbidden, *found.values] = spec
    gaps = []
    for spec in distinct.values():
        try:
            plan = best_plan(spec)
            assert plan.provides(*spec.chosen("optimization"))
        except NoPlan as error:
            gaps.append(f"{[*spec.options]}: {error}")
    assert len(valid) > 30_000
    assert not gaps, "\n".join(gaps[:20])


class Smooth(nn.Module):
    """Linear, with weights that vary slowly over the image, so a camera leaves some of a change."""

    def __init__(self, dense, gain):
        super().__init__()
        colours = torch.tensor([[4.0, -2, -2], [-2, 4, -2], [-2, -2, 4]]).view(3, 3, 1, 1)
        ripple = functional.interpolate(torch.randn(3, 3, 2, 2), 6, mode="bilinear")
        self.weight = nn.Parameter(gain * (colours + ripple * (0.5 if dense else 3)))
        self.dense = dense
        self.layer = nn.Conv2d(3, 3, 1)  # for the objective on activations
        self.layer.weight.data, self.layer.bias.data = torch.eye(3)[..., None, None], torch.zeros(3)

    def forward(self, x):
        scores = (self.weight * self.layer(x - 0.5)[:, None]).sum(2)
        return scores if self.dense else 4 * scores.mean((2, 3))


@cache
def subject(dense, contrast):
    """Two images of each class, with different runners-up."""
    model, coarse = seeded(0, lambda: (Smooth(dense, 0.5 / contrast), torch.rand(200, 3, 3, 3)))
    x = 0.5 + contrast * functional.interpolate(coarse - 0.5, 6, mode="bilinear")
    top = model.eval()(x).reshape(len(x), 3, -1).mean(2).topk(2).indices.tolist()
    x = x[[top.index([*pair]) for pair in itertools.permutations([1, 0, 2], 2)]]
    return model, x, model(x).argmax(1)


def progress(spec, model, x, images):
    """Of the labels that have to change, the share that did, and the mean lead of the goal."""
    clean, scores = (
        model(each).reshape(len(x), 3, -1, 6 if model.dense else 1) for each in (x, images)
    )
    labels = clean.argmax(1, keepdim=True)
    [goal], wanted = spec.chosen("specificity"), torch.ones_like(labels)
    if "image" in spec.values("specificity.static-target"):
        wanted = labels[:1].expand_as(labels)
    if spec.values("specificity.static-target").get("target") == "least-likely":
        wanted = clean.argmin(1, keepdim=True)
    if goal in ("untargeted", "dynamic-target"):
        sign, wanted, counted = -1, labels, (labels == 1) | (goal == "untargeted")
    else:
        sign, counted = 1, labels != wanted
    if goal == "confusing-target" and model.dense:
        counted &= functional.max_pool2d((labels == 1).float(), 3, 1, 1) > 0
    elif goal == "confusing-target":
        counted &= clean.topk(2, 1).indices[:, 1:] == 1
    lead = scores.gather(1, wanted) - scores.scatter(1, wanted, -torch.inf).amax(1, keepdim=True)
    lead = (sign * lead)[counted]
    return torch.stack([(lead > 0).float().mean(), lead.mean()])


def check_admissible(spec, x, result):
    images, bound, measure = result.adversarial, spec.values(LP), spec.values(ATTENTION)
    assert 0 <= images.min() <= images.max() <= 1, "outside [0, 1]"
    if bound and bound["eps"] != "min":
        pixels = (images != x).any(1).sum((1, 2))
        found = pixels if bound.get("unit") == "pixel" else size(images, x, bound["norm"])
        assert found.max() <= bound["eps"] * 1.0001, "beyond the Lp bound"
    if measure and measure["eps"] != "min":
        found = {
            "ssim": dissimilarity(x.double(), images.double()),
            "wasserstein": result.delta.abs().sum((1, 2, 3)),
        }.get(measure["measure"], result.delta.abs())
        assert found.max() <= measure["eps"] * 1.0001, "beyond the measure's bound"
    if SPATIAL in spec:
        assert (images != x).sum() == (images != x)[:, :, 1:5, 1:5].sum(), "outside the region"


def short_run(plan, longer):
    """Few steps and an easy criterion, so that hundreds of plans take a minute."""
    # Faint images are near every boundary, but give a warp nothing to work with.
    contrast = 0.6 if any(map(plan.provides, ["flow", "rotation-translation"])) else 0.08
    model, x, y = subject(plan.provides("segmentation"), contrast)
    attack = as_module(render(plan)).attack
    is_sampling = plan.provides("evolution-sampling") or plan.provides("compares-trials")
    inputs = {
        "steps": longer * (40 if is_sampling else 10),
        "rounds": 4,
        "runs": 2,
        "draws": 2,
        "copies": 2,
        "views": 2,
        "hops": 1,
        "effort": 30,
        "fooling_rate": 0.3 if plan.provides("untargeted") else 0.8,
        "share": 0.2 if plan.provides("untargeted") else 0.6,
        "surrogate": copy.deepcopy(model),
        "detectors": [lambda images: images.mean((1, 2, 3)) - 0.9],
    }
    taken = {name: value for name, value in inputs.items() if name in attack.__kwdefaults__}
    return model, x, attack(model, x, y, seed=longer, **taken)


def verdict(plan, longer):
    """Whether the change beats itself with random signs; None if there is none to judge."""
    model, x, result = short_run(plan, longer)
    check_admissible(plan.spec, x, result)
    change, names = result.adversarial - x, {choice.block.name for choice in plan.choices()}
    if plan.provides("keeps-smallest") and not change.any():  # these keep nothing but successes
        return None
    if names & UNJUDGED:
        return None
    signs = seeded(0, lambda: torch.randn(8, *x.shape).sign())
    chance = [progress(plan.spec, model, x, (x + change * each).clamp(0, 1)) for each in signs]
    found = progress(plan.spec, model, x, result.adversarial)
    return bool((found > torch.stack(chance).mean(0)).any())


def test_a_pairwise_cover_of_blocks_is_admissible_and_beats_chance():
    cover, errors, wins, losses = pairwise_cover(), [], [], []
    for spec, names in cover:
        try:
            plan = best_plan(spec)
            # Noisy estimates may need more than the few steps that do for the rest.
            if (found := verdict(plan, 1)) is False:
                found = verdict(plan, 6)
        except Exception as error:
            errors.append(f"{error!r:.90}: {spec}")
        else:
            {True: wins, False: losses, None: []}[found].append((spec, names))
    assert not errors, "\n".join(errors)
    won, lost = (Counter(name for _, names in each for name in names) for each in (wins, losses))
    assert won.keys() == {*COVERED} - UNJUDGED
    assert len(wins) > 0.9 * len(cover)
    # A verdict rests on two to six images, so a few are bad luck. A faulty block loses often.
    shown = "\n".join(str(spec) for spec, _ in losses)
    assert len(losses) <= 0.015 * len(cover), shown
    assert not [name for name in lost if lost[name] > 1 + 0.1 * won[name]], shown


def test_the_table_of_presets_in_the_docs_is_fresh():
    page = (Path(__file__).parents[2] / "docs/attacks.md").read_text("utf-8")
    assert page == with_fresh_table(page), (
        "run python -m advgen.synthesizer.listing docs/attacks.md"
    )
    assert len(presets()) >= 45
    assert "| `ddn` | Decoupled direction and norm | variant | gradients | L2 | C, S |" in page
