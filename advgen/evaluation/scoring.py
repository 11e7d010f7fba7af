"""One shard of images: attack it, verify the results, and keep the worst case of each image."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.admissibility import verify
from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.checks import Check
from advgen.evaluation.data import Data
from advgen.evaluation.errors import InadmissibleAttack
from advgen.evaluation.goals import SUCCESS_SHARE, Goal, goal_of, labelled
from advgen.evaluation.measures import delta_of, identity_places, region_of, source_places
from advgen.evaluation.observer import Observer
from advgen.evaluation.preparing import check_labels
from advgen.evaluation.probing import Traits
from advgen.ontology.spec import Spec
from advgen.synthesizer.constraints import is_printed, moves_labels


@dataclass
class Shard:
    """Each tensor has a row for each image; labels are (N, H, W). All but images are on the CPU."""

    index: Tensor
    x: Tensor
    y: Tensor
    clean: Tensor
    goal: Goal
    unattacked: Tensor  # `clean`, unless a detector fires
    checks: list[Check] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.adversarial = self.x.clone()
        self.attacked = self.unattacked.clone()  # the prediction for `adversarial`
        self.places: Tensor | None = None  # where its pixels come from, if labels move with them
        self.queries, self.passes = torch.zeros_like(self.index), torch.zeros_like(self.index)
        self.size = torch.zeros_like(self.index, dtype=torch.float64)
        self.after = self.index.float() * 0  # the mean passes for each image when this one fell
        self.has_start = self.index >= 0
        self.winner: list[str | None] = [None] * len(self.index)  # whose image is kept
        self.attacks: list[str] = []

    @property
    def met(self) -> Tensor:
        return self.goal.share_met(self.attacked)

    @property
    def is_judged(self) -> Tensor:
        return self.goal.counts.flatten(1).any(1)

    def survivors(self) -> Tensor:
        return (self.is_judged & (self.met <= SUCCESS_SHARE)).nonzero()[:, 0]

    def afresh(self) -> "Shard":
        """The same images before any attack."""
        fresh = replace(self, checks=[])
        if self.places is not None:
            fresh.places = identity_places(*self.x.shape[2:]).expand_as(self.places).clone()
        return fresh


def is_minimal(spec: Spec) -> bool:
    return any(spec.values(each).get("eps") == "min" for each in spec.options)


def open_shard(observer: Observer, traits: Traits, data: Data, index: Tensor) -> Shard:
    spec, victim = observer.spec, observer.victim
    x, y = data.images(index), data.labels(index)
    clean = victim.predict(x)
    y = clean if y is None else y
    check_labels(spec, traits, y, clean)
    goal = goal_of(spec, victim, x, y, clean, index)
    shard = Shard(index, x, y, clean, goal, observer.marked(x, clean))
    if moves_labels(spec):
        shard.places = identity_places(*x.shape[2:]).repeat(len(x), 1, 1, 1)
    return shard


def attack_shard(
    observer: Observer,
    shard: Shard,
    adversary: Adversary,
    seed: int,
    among: Tensor | None = None,
    **parameters: Any,
) -> Tensor:
    """Attack the images that are still open; for `eps: min`, all that have a size to lose.

    Returns those on which the attack claimed a success that the model does not bear out.
    """
    spec, minimal = observer.spec, is_minimal(observer.spec)
    is_unbiased = observer.draws > 0 and not shard.attacks  # no lucky draw may choose the images
    is_open = (shard.met < 1) | is_unbiased | (minimal & (shard.size > 0))
    which = (shard.is_judged & is_open).nonzero()[:, 0]
    which = which if among is None else which[torch.isin(which, among)]
    if not len(which):
        return which
    y = shard.y[which].masked_fill(~labelled(spec, shard.y[which]), -1)
    y = y.flatten() if "task.classification" in spec else y
    x = shard.x[which]
    result = adversary.run(x, y.to(x.device), shard.index[which], seed, **parameters)
    shard.attacks.append(adversary.name)

    def is_worse(met: Tensor, size: Tensor) -> Tensor:
        if is_unbiased:
            return torch.ones_like(met, dtype=torch.bool)
        if minimal:
            return (met > SUCCESS_SHARE) & ((shard.met <= SUCCESS_SHARE) | (size < shard.size))
        return met >= shard.met

    taken = _offer(observer, shard, adversary.name, which, result, is_worse)
    if adversary.plan is None:
        return which[:0]
    _credit(shard, adversary, which, taken, result)
    return which[result.success.cpu() & (shard.met[which] <= SUCCESS_SHARE)]


def _credit(shard: Shard, adversary: Adversary, which: Tensor, taken: Tensor, result: Any) -> None:
    passes = result.passes.cpu()
    if adversary.lanes:
        spent = result.after.cpu().relu()
        for row, lane in zip(which[taken].tolist(), result.lane.cpu()[taken].tolist(), strict=True):
            shard.winner[row] = adversary.name + f": {adversary.lanes[lane]}" * (lane >= 0)
    else:  # all images go in step, and each drops out when it falls
        spent = passes[:, None].minimum(passes).sum(1)
    shard.after[which[taken]] = (shard.passes.sum() + spent[taken]) / len(shard.x)
    shard.queries[which] += result.queries.cpu()
    shard.passes[which] += passes
    if hasattr(result, "started"):
        shard.has_start[which] = result.started.cpu()


def apply_shared(observer: Observer, shard: Shard, name: str, fitted: Any) -> None:
    """Every image gets the perturbation, even one that it happens to help."""
    everything = torch.arange(len(shard.x), device="cpu")
    result = SimpleNamespace(adversarial=fitted.apply(shard.x), delta=fitted.delta)
    _offer(observer, shard, name, everything, result, lambda met, size: met >= 0)


def _offer(
    observer: Observer,
    shard: Shard,
    name: str,
    which: Tensor,
    result: Any,
    is_worse: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """Verify an attack's images, and say which of them were taken."""
    images = getattr(result, "adversarial", result)
    if not isinstance(images, Tensor):
        raise InadmissibleAttack(f"{name} returned {type(images).__name__}, not images")
    images = images.detach().to(shard.x)
    size, predicted = shard.size.clone(), shard.attacked.clone()
    spec, x, delta = observer.spec, shard.x[which], delta_of(result, len(which))
    size[which] = verify(spec, name, x, images, delta)
    if is_printed(spec):  # so that the score is that of the PNG
        images = ((images * 255).round() / 255).where(region_of(spec, *x.shape[2:]).to(x.device), x)
    places = None
    if shard.places is not None and delta is not None:
        places = source_places(spec, delta, *x.shape[2:])
    predicted[which] = observer.attacked(observer.view(x), images, places)
    taken = is_worse(shard.goal.share_met(predicted), size)[which]
    rows = which[taken]
    shard.adversarial[rows] = images[taken]
    if shard.places is not None and places is not None:
        shard.places[rows] = places[taken]
    shard.attacked[rows], shard.size[rows] = predicted[rows], size[rows]
    for row in rows.tolist():
        shard.winner[row] = name
    return taken
