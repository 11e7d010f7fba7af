"""One shard of images: attack it, verify the results, and keep the worst case of each image."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.admissibility import verify
from advgen.evaluation.adversaries import Adversary
from advgen.evaluation.data import Data
from advgen.evaluation.goals import SUCCESS_SHARE, Goal, goal_of, labelled
from advgen.evaluation.preparing import check_labels
from advgen.evaluation.probing import Traits
from advgen.evaluation.subject import Subject
from advgen.ontology.spec import Spec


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

    @property
    def met(self) -> Tensor:
        return self.goal.share_met(self.attacked)


def open_shard(spec: Spec, victim: Subject, traits: Traits, data: Data, index: Tensor) -> Shard:
    x, y = data.images(index), data.labels(index)
    clean = victim.predict(x)
    y = clean if y is None else y
    check_labels(spec, traits, y, clean)
    goal = goal_of(spec, victim, x, y, clean, index)
    zeros = torch.zeros_like(index)
    return Shard(
        index,
        x,
        y,
        clean,
        goal,
        x.clone(),
        clean.clone(),
        zeros.double(),
        zeros - 1,
        zeros.clone(),
        zeros.clone(),
    )


def attack_each(
    spec: Spec,
    victim: Subject,
    traits: Traits,
    shard: Shard,
    adversaries: list[Adversary],
    seed: int,
) -> None:
    """Individual scope. An image is attacked until the goal is met, or for `eps: min` by all."""
    is_minimal = any(spec.values(each).get("eps") == "min" for each in spec.options)
    judged = shard.goal.counts.flatten(1).any(1)
    for number, adversary in enumerate(adversaries):
        is_open = (shard.met < 1) | (traits.is_random and not number)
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
            if traits.is_random and not number:  # choosing by a lucky draw would bias the score
                return torch.ones_like(met, dtype=torch.bool)
            if is_minimal:
                return (met > SUCCESS_SHARE) & ((shard.met <= SUCCESS_SHARE) | (size < shard.size))
            return met >= shard.met

        _offer(spec, victim, shard, adversary.name, number, which, result, is_worse)


def apply_shared(spec: Spec, victim: Subject, shard: Shard, name: str, fitted: Any) -> None:
    """Every image gets the perturbation, even one that it happens to help."""
    everything = torch.arange(len(shard.x), device="cpu")
    _offer(
        spec, victim, shard, name, 0, everything, fitted.apply(shard.x), lambda met, size: met >= 0
    )


def _offer(
    spec: Spec,
    victim: Subject,
    shard: Shard,
    name: str,
    number: int,
    which: Tensor,
    result: Any,
    is_worse: Callable[[Tensor, Tensor], Tensor],
) -> None:
    images = getattr(result, "adversarial", result).detach().to(shard.x)
    size, predicted = shard.size.clone(), shard.attacked.clone()
    size[which] = verify(spec, name, shard.x[which], images)
    predicted[which] = victim.predict(images)
    taken = is_worse(shard.goal.share_met(predicted), size)[which]
    rows = which[taken]
    shard.adversarial[rows] = images[taken]
    shard.attacked[rows], shard.size[rows], shard.winner[rows] = predicted[rows], size[rows], number
