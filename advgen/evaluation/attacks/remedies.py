"""The readers that an attack needs in order to get usable scores and gradients from a model.

A model whose gradient meets no obstacle costs one pass each way. For any other, each reader that
might help takes a few steps on the real model, and a simpler one stays unless it is clearly worse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.loading.fingerprints import modules_in
from advgen.evaluation.tasks.base import ReaderBlock
from advgen.evaluation.verify.adapter import ModelAdapter
from advgen.evaluation.verify.gradients import GradientTrial
from advgen.evaluation.verify.operations import OBSTACLES, SELECTIONS
from advgen.templates.blocks.recovery.bridge import EXITS, straight_through
from advgen.templates.blocks.recovery.decisions import DECISIONS, THRESHOLDS
from advgen.templates.blocks.recovery.quantisation import float_twin
from advgen.templates.blocks.recovery.replay import replayed_twin
from advgen.templates.blocks.recovery.selections import soft_selection

CLEARLY_MORE = 1.02  # progress, for which a reader takes the place of a simpler one
FAR_MORE = 1.2  # for a wider softening, which a few long steps flatter
WIDTHS = 0.06, 0.5  # the first suits a mask on real values, the second binary activations
REMEDIES = {
    straight_through: "carried them across it",
    float_twin: "took them from a float twin",
    replayed_twin: "took them from a replay of its kernels, as TorchScript needs",
    soft_selection: "used a softened backward pass",
}


@dataclass(frozen=True)
class Remedy:
    """Blocks for the role `reader`, the nearest to the network first, and what to report."""

    blocks: Sequence[ReaderBlock] = ()
    checks: list[Check] = field(default_factory=list)
    has_gradients: bool = True  # with those readers
    may_tune: bool = True  # whether a tuned copy of the model would give the same gradients

    @property
    def readers(self) -> list[Any]:
        """As a spec pins them."""
        return [block.pin for block in self.blocks]


def for_scores(model: ModelAdapter) -> Remedy:
    """For an attack that reads the scores, and takes no gradient."""
    return Remedy(model.reader.blocks)


def for_gradients(model: ModelAdapter, images: Tensor) -> Remedy:
    """For an attack that takes gradients. It includes what the scores need."""
    remedy = _measured(model, images)
    # A model that torch does not run tells where its gradients came from, or why it has none.
    notes = [note for each in _layers(model) if (note := getattr(each, "gradient_note", ""))]
    if not notes:
        return remedy
    detail = " ".join([*dict.fromkeys(notes), remedy.checks[0].detail])
    return replace(remedy, checks=[Check("gradients", "remedied", detail)], may_tune=False)


def _layers(model: ModelAdapter) -> list[torch.nn.Module]:
    return [layer for root in modules_in(model.model) for layer in root.modules()]


def _measured(model: ModelAdapter, images: Tensor) -> Remedy:
    reader = model.reader
    plain = GradientTrial(model, images, list(reader.blocks))
    if plain.is_usable and not plain.operations.obstacles:
        return _as_it_is(plain)
    obstacles = plain.operations.obstacles
    best = _best_bridge(plain, obstacles) if reader.has_scores else None
    may_decide = not model.operations.isdisjoint({*DECISIONS, *THRESHOLDS, "softmax"})
    findings = []
    if reader.behind_decisions and may_decide and (not best or best.walk.is_stepwise):
        behind = GradientTrial(model, images, [reader.behind_decisions])
        if (found := _best_bridge(behind, obstacles)) and _shows_more(found, best):
            # From now on, margins are measured on these scores too.
            best, reader.blocks = found, [reader.behind_decisions]
            findings.append(
                "The model gives a decision or a vote, so the attack used the scores behind it."
            )
    if not best:
        detail = "The model has no usable gradients, so the attack did without them."
        return Remedy(reader.blocks, [Check("gradients", "remedied", detail)], False, False)
    if best is plain:
        return _as_it_is(plain)
    if remedy := REMEDIES.get(best.blocks[0].function):
        causes = _causes(obstacles, best)
        harm = "misleads" if plain.is_usable else "stops"
        findings.append(f"A step {harm} the model's gradients ({causes}), so the attack {remedy}.")
    findings.append("Steps along the recovered gradients lower the real model's margin.")
    return Remedy(best.blocks, [Check("gradients", "remedied", " ".join(findings))], may_tune=False)


def _as_it_is(plain: GradientTrial) -> Remedy:
    if plain.gradient.isfinite().all():
        check = Check("gradients", "passed", "Gradients reach the image, and are finite.")
        return Remedy(plain.blocks, [check])
    detail = "Some gradients are NaN or infinite; the attack bounded them."
    return Remedy(plain.blocks, [Check("gradients", "remedied", detail)], may_tune=False)


def _best_bridge(plain: GradientTrial, obstacles: set[str]) -> GradientTrial | None:
    """The trial with the best gradients, which may be the plain one. None if none has any."""
    model, best = plain.model, plain if plain.is_usable else None
    is_quantised = any(
        "quantize" in name.removeprefix("fake_quantize") for name in model.operations
    )
    bridges = [ReaderBlock(float_twin if is_quantised else straight_through)]
    if best and obstacles <= {*SELECTIONS, "decisions"}:
        bridges = []
    if SELECTIONS & set(map(OBSTACLES.get, model.operations)):
        bridges += [ReaderBlock(soft_selection, {"selection_width": each}) for each in WIDTHS]
    for bridge in bridges:
        trial = GradientTrial(model, plain.images, [bridge, *plain.blocks])
        if _does_better(trial, best):
            best = trial
    if best:
        return best
    replay = GradientTrial(model, plain.images, [ReaderBlock(replayed_twin), *plain.blocks])
    return replay if _does_better(replay, None) else None


def _does_better(trial: GradientTrial, best: GradientTrial | None) -> bool:
    try:
        if not trial.is_usable or (best and trial.is_like(best)):
            return False
        progress = trial.walk.progress
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the model has run without the bridge, so it is the bridge that does not fit
        return False
    if not best:
        return progress > 0
    is_softened = any(each.function is soft_selection for each in best.blocks)
    return progress > max(0, (FAR_MORE if is_softened else CLEARLY_MORE) * best.walk.progress)


def _shows_more(behind: GradientTrial, best: GradientTrial | None) -> bool:
    """Graded scores also help a search without gradients, so they only have to keep up."""
    if best and behind.is_like(best):
        return False
    return behind.walk.progress > (max(0, 0.5 * best.walk.progress) if best else 0)


def _causes(obstacles: set[str], best: GradientTrial) -> str:
    """The first obstacle may have hidden those for which the bridge was chosen."""
    bridge = best.blocks[0].function
    causes = obstacles - {"decisions"} - SELECTIONS
    if not best.model.operations.isdisjoint(EXITS):
        causes = causes - {"detaching"} | {OBSTACLES["numpy"]}
    if bridge is soft_selection:
        causes |= SELECTIONS & set(map(OBSTACLES.get, best.model.operations))
    if bridge is float_twin:
        causes.add("quantisation")
    return ", ".join(sorted(causes)) or "a step without a derivative"
