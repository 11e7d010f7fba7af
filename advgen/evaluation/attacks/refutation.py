"""Successes that an attack claimed, and that the model does not bear out.

A model's scores may differ a little between the attack's calls and the verifier's: GPU kernels
round differently for each batch size, and a tuned copy rounds too. A point on the decision
boundary then falls on either side, and its image is no survivor for that.
"""

from typing import Any

from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.attacks.builder import AttackBuilder
from advgen.evaluation.attacks.execution import Attempt, attack_shard, offer
from advgen.evaluation.attacks.shard import Shard
from advgen.evaluation.attacks.threat_model import is_minimal
from advgen.evaluation.checks import Check
from advgen.evaluation.tasks.base import SUCCESS_SHARE
from advgen.evaluation.verify.constraints import admissible_size
from advgen.evaluation.verify.observer import Observer
from advgen.synthesizer.filling import ATTENTION, LP

NAME = "confirmed successes"
ROUNDS = 4
STRETCHES = [1 + 2.0**-halvings for halvings in range(14, 3, -1)]
LEAST_CLEARANCE = 1e-5  # of the largest score


def confirm(
    observer: Observer,
    builder: AttackBuilder,
    shard: Shard,
    attack: Attack,
    attempt: Attempt,
    seed: int,
    **parameters: Any,
) -> None:
    """Go past the boundary by as much as the verifier asks. `attack` runs on the model itself."""
    # Under a bound, an image that nearly meets a graded goal already counts with that share.
    if not len(attempt.refuted) or (observer.task.is_graded and not is_minimal(observer.spec)):
        return
    left, clearance = _stretch(observer, shard, attack.name, attempt), 0.0
    for turn in range(1, ROUNDS + 1):
        if not len(left.refuted):
            break
        cautious = builder.with_safety_margin(attack)
        if cautious.takes("clearance"):
            clearance = max(4 * clearance, 2 * _shortfall(observer, shard, left))
            parameters["clearance"] = clearance
        again = attack_shard(observer, shard, cautious, seed + turn, left.refuted, **parameters)
        if again is None:
            break
        left = _stretch(observer, shard, attack.name, again)
    if len(left.refuted):
        detail = (
            f"The attack reports successes on {len(left.refuted)} images that the model does not"
            " bear out, even with a margin. The model may answer differently from call to call."
        )
        shard.checks.append(Check(NAME, "failed", detail))
    else:
        detail = (
            "Some successes were too narrow to hold on the model, and were redone with a margin."
        )
        shard.checks.append(Check(NAME, "remedied", detail))


def _stretch(observer: Observer, shard: Shard, name: str, attempt: Attempt) -> Attempt:
    """Lengthen each change by the least that makes it hold. Returns those that still do not."""
    spec, rows, images = observer.spec, attempt.refuted, attempt.images
    can_stretch = ATTENTION not in spec and spec.values(LP)["norm"] != "l0"
    for factor in STRETCHES if can_stretch else ():
        if not len(rows):
            break
        x = shard.x[rows]
        longer = (x + factor * (images - x)).clamp(0, 1)
        is_open = admissible_size(spec, x, longer).isnan()
        if (fits := ~is_open).any():
            is_open[fits] = (
                offer(observer, shard, name, rows[fits], longer[fits])[1] <= SUCCESS_SHARE
            )
        rows, images = rows[is_open], images[is_open]
    return Attempt(rows, images)


def _shortfall(observer: Observer, shard: Shard, attempt: Attempt) -> float:
    """The most by which the verifier's scores miss the goal, in the units that attacks see."""
    scores: Tensor = observer.victim.in_batches(attempt.images, observer.victim.scores)
    margins = shard.goal.rows(attempt.refuted).margin(scores)
    return max(
        float(margins.max()), LEAST_CLEARANCE * float(scores.nan_to_num(0, 0, 0).abs().max())
    )
