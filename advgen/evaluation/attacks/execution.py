"""Running an attack on a shard, verifying its images, and keeping the worst case of each."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.attacks.attack import Attack
from advgen.evaluation.attacks.limits import allowance
from advgen.evaluation.attacks.shard import Shard
from advgen.evaluation.attacks.threat_model import is_minimal
from advgen.evaluation.checks import CONVERGED, MASKING, Check
from advgen.evaluation.errors import InadmissibleAttack
from advgen.evaluation.tasks.base import SUCCESS_SHARE
from advgen.evaluation.verify.constraints import verify
from advgen.evaluation.verify.observer import Observer
from advgen.evaluation.verify.transforms import delta_of, region_of, source_places
from advgen.synthesizer.constraints import is_printed


@dataclass
class Attempt:
    """An attack that ran. The successes that it claimed in vain are `refuted`."""

    refuted: Tensor  # rows of the shard
    images: Tensor  # what it returned for those


def attack_shard(
    observer: Observer,
    shard: Shard,
    attack: Attack,
    seed: int,
    among: Tensor | None = None,
    sharing: int = 1,
    **parameters: Any,
) -> Attempt | None:
    """Attack the images that are still open; for `eps: min`, all that have a size to lose.

    `sharing` is the number of attacks, with this one, that share what is left of a limit. The
    result is None if nothing is left.
    """
    is_unbiased = observer.draws > 0 and not shard.attacks  # no lucky draw may choose the images
    is_open = (shard.met < 1) | is_unbiased | (is_minimal(observer.spec) & (shard.size > 0))
    which = (shard.goal.is_judged & is_open).nonzero()[:, 0]
    which = which if among is None else which[torch.isin(which, among)]
    if not len(which):
        return Attempt(which, shard.x[which])
    limits = allowance(observer.spec, shard, which, attack, sharing)
    if any(left < 1 for left in limits.values()):
        return None
    result, queries, passes = _run(observer, shard, attack, which, seed, limits, parameters)
    shard.attacks.append(attack.name)
    taken, met = offer(observer, shard, attack.name, which, result, always=is_unbiased)
    _credit(shard, attack, which, taken, result, passes)
    shard.queries[which] += queries
    shard.passes[which] += passes
    # A surrogate's success, or one on a single draw, is no claim about the victim.
    if attack.plan is None or attack.model is not observer.victim or observer.draws:
        return Attempt(which[:0], shard.x[:0])
    is_refuted = result.success.cpu() & (met <= SUCCESS_SHARE)
    return Attempt(which[is_refuted], result.adversarial[is_refuted].to(shard.x))


def _run(
    observer: Observer,
    shard: Shard,
    attack: Attack,
    which: Tensor,
    seed: int,
    limits: dict[str, int],
    parameters: dict[str, Any],
) -> tuple[Any, Tensor, Tensor]:
    """The attack's result, with its queries and passes for each image."""
    x, counter = shard.x[which], observer.victim.counter
    y = observer.task.labels_for_attack(shard.truth.rows(which)).to(x.device)
    before = counter.queries, counter.passes
    result = attack.run(x, y, shard.index[which], seed, **limits, **parameters)
    if attack.plan:
        return result, result.queries.cpu(), result.passes.cpu()
    # The user's own callable is only known by its total, which is booked evenly.
    spent = {"queries": counter.queries - before[0], "passes": counter.passes - before[1]}
    for name, limit in limits.items():
        if spent[name] > limit * len(x):
            raise InadmissibleAttack(
                f"{attack.name} made {spent[name]} {name} for {len(x)} images, but the spec leaves"
                f" it {limit} for each"
            )
    turns = torch.arange(len(x), device="cpu")
    queries, passes = ((total + turns) // len(x) for total in spent.values())
    return result, queries, passes


def _credit(
    shard: Shard, attack: Attack, which: Tensor, taken: Tensor, result: Any, passes: Tensor
) -> None:
    if attack.lanes:
        spent = result.after.cpu().relu()
        for row, lane in zip(which[taken].tolist(), result.lane.cpu()[taken].tolist(), strict=True):
            shard.winner[row] = attack.name_of(attack.lanes[lane]) if lane >= 0 else attack.name
        shard.checks += _checks_of_race(attack, result)
    else:
        spent = spent_in_step(passes)
    shard.after[which[taken]] = (shard.passes.sum() + spent[taken]) / len(shard.x)
    if attack.plan and hasattr(result, "started"):
        shard.has_start[which] = result.started.cpu()


def _checks_of_race(attack: Attack, result: Any) -> list[Check]:
    """A race makes these checks, and applies their remedies, by itself."""
    checks = []
    if not result.converged.all():
        detail = "Images were still falling when the race ended: run the attack `thorough`."
        checks = [Check(CONVERGED, "failed", detail)]
    elif attack.provides("bounded") and not any(map(attack.provides, ("limited", "graded"))):
        checks = [Check(CONVERGED, "passed", "Images had all but stopped falling by the end.")]
    winners = (attack.lanes[each] for each in result.lane.unique().tolist() if each >= 0)
    if weaker := [lane.title for lane in winners if lane.weaker_by]:
        detail = (
            f"Attacks that know less broke images that the first lane missed: {', '.join(weaker)}."
        )
        return [*checks, Check(MASKING, "remedied", detail)]
    if any(lane.weaker_by for lane in attack.lanes):
        checks.append(Check(MASKING, "passed", "Attacks that know less broke nothing more."))
    return checks


def spent_in_step(passes: Tensor) -> Tensor:
    """The passes of all images when each one fell, if all go in step and drop out as they fall."""
    ordered, order = passes.sort()
    still_going = torch.arange(len(passes) - 1, -1, -1, device=passes.device)
    return torch.empty_like(passes).scatter_(0, order, ordered.cumsum(0) + ordered * still_going)


def apply_shared(observer: Observer, shard: Shard, name: str, fitted: Any) -> None:
    """Every image gets the perturbation, even one that it happens to help."""
    everything = torch.arange(len(shard.x), device="cpu")
    result = SimpleNamespace(adversarial=fitted.apply(shard.x), delta=fitted.delta)
    offer(observer, shard, name, everything, result, always=True)


def offer(
    observer: Observer, shard: Shard, name: str, which: Tensor, result: Any, always: bool = False
) -> tuple[Tensor, Tensor]:
    """Verify an attack's images, and keep those that are worse for the model than the last.

    Returns which were kept, and the share of the goal that each meets.
    """
    images = getattr(result, "adversarial", result)
    if not isinstance(images, Tensor):
        raise InadmissibleAttack(f"{name} returned {type(images).__name__}, not images")
    spec, x, delta = observer.spec, shard.x[which], delta_of(result, len(which))
    images = images.detach().to(x)
    size = verify(spec, name, x, images, delta)
    if is_printed(spec):  # so that the score is that of the PNG
        images = ((images * 255).round() / 255).where(region_of(spec, *x.shape[2:]).to(x.device), x)
    places = None
    if shard.places is not None and delta is not None:
        places = source_places(spec, delta, *x.shape[2:])
    predicted = observer.attacked(images, observer.view(x), places)
    met = shard.goal.rows(which).share_met(predicted)
    if is_minimal(spec):
        is_worse = (met > SUCCESS_SHARE) & (~shard.is_broken[which] | (size < shard.size[which]))
    else:
        is_worse = met >= shard.met[which]
    taken = is_worse | always
    rows = which[taken]
    shard.adversarial[rows], shard.size[rows] = images[taken], size[taken]
    shard.attacked.put(rows, predicted.rows(taken))
    if shard.places is not None and places is not None:
        shard.places[rows] = places[taken]
    for row in rows.tolist():
        shard.winner[row] = name
    return taken, met
