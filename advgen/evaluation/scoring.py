"""One shard of images: attack it, verify the results, and keep the worst case of each image."""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.admissibility import verify
from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.data import Data
from advgen.evaluation.goals import SUCCESS_SHARE, Goal, goal_of, labelled
from advgen.evaluation.measures import delta_of, identity_places, region_of, source_places
from advgen.evaluation.observer import Observer
from advgen.evaluation.preparing import check_labels
from advgen.evaluation.probing import Traits
from advgen.synthesizer.constraints import is_printed, moves_labels


@dataclass
class Shard:
    """Each tensor has a row for each image; labels are (N, H, W). All but images are on the CPU."""

    index: Tensor
    x: Tensor
    y: Tensor
    clean: Tensor
    goal: Goal
    adversarial: Tensor
    attacked: Tensor  # the prediction for `adversarial`
    size: Tensor
    winner: Tensor  # the adversary whose image is kept; -1 for the clean image
    queries: Tensor
    passes: Tensor
    unattacked: Tensor  # `clean`, unless a detector fires
    places: Tensor | None  # where each pixel of `adversarial` comes from, if labels move with it

    @property
    def met(self) -> Tensor:
        return self.goal.share_met(self.attacked)


def open_shard(observer: Observer, traits: Traits, data: Data, index: Tensor) -> Shard:
    spec, victim = observer.spec, observer.victim
    x, y = data.images(index), data.labels(index)
    clean = victim.predict(x)
    y = clean if y is None else y
    check_labels(spec, traits, y, clean)
    goal = goal_of(spec, victim, x, y, clean, index)
    zeros, unattacked = torch.zeros_like(index), observer.marked(x, clean)
    return Shard(
        index,
        x,
        y,
        clean,
        goal,
        x.clone(),
        unattacked.clone(),
        zeros.double(),
        zeros - 1,
        zeros.clone(),
        zeros.clone(),
        unattacked,
        identity_places(*x.shape[2:]).repeat(len(x), 1, 1, 1) if moves_labels(spec) else None,
    )


def attack_each(
    observer: Observer,
    traits: Traits,
    shard: Shard,
    adversaries: list[Adversary],
    seed: int,
) -> None:
    """Individual scope. An image is attacked until the goal is met, or for `eps: min` by all."""
    spec, is_random = observer.spec, observer.draws > 0
    is_minimal = any(spec.values(each).get("eps") == "min" for each in spec.options)
    judged = shard.goal.counts.flatten(1).any(1)
    for number, adversary in enumerate(adversaries):
        is_open = (shard.met < 1) | (is_random and not number)
        which = (judged & (is_open | (is_minimal & (shard.size > 0)))).nonzero()[:, 0]
        if not len(which):
            return
        y = shard.y[which].masked_fill(~labelled(spec, shard.y[which]), -1)
        y = y.flatten() if traits.task == "classification" else y
        result = adversary.run(shard.x[which], y.to(shard.x.device), shard.index[which], seed)
        for name in "queries", "passes":
            if isinstance(spent := getattr(result, name, None), Tensor):
                getattr(shard, name)[which] += spent.cpu()

        def is_worse(met: Tensor, size: Tensor, number: int = number) -> Tensor:
            if is_random and not number:  # choosing by a lucky draw would bias the score
                return torch.ones_like(met, dtype=torch.bool)
            if is_minimal:
                return (met > SUCCESS_SHARE) & ((shard.met <= SUCCESS_SHARE) | (size < shard.size))
            return met >= shard.met

        _offer(observer, shard, adversary.name, number, which, result, is_worse)


def apply_shared(observer: Observer, shard: Shard, name: str, fitted: Any) -> None:
    """Every image gets the perturbation, even one that it happens to help."""
    everything = torch.arange(len(shard.x), device="cpu")
    result = SimpleNamespace(adversarial=fitted.apply(shard.x), delta=fitted.delta)
    _offer(observer, shard, name, 0, everything, result, lambda met, size: met >= 0)


def _offer(
    observer: Observer,
    shard: Shard,
    name: str,
    number: int,
    which: Tensor,
    result: Any,
    is_worse: Callable[[Tensor, Tensor], Tensor],
) -> None:
    images = getattr(result, "adversarial", result).detach().to(shard.x)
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
    shard.attacked[rows], shard.size[rows], shard.winner[rows] = predicted[rows], size[rows], number
