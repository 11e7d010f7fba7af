"""Some images of a run, with the worst case that has been found for each."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.data import Data
from advgen.evaluation.tasks.base import SUCCESS_SHARE, Goal
from advgen.evaluation.tasks.columns import Columns
from advgen.evaluation.verify.observer import Observer
from advgen.evaluation.verify.transforms import identity_places
from advgen.synthesizer.constraints import moves_labels


@dataclass
class Shard:
    """Each tensor has a row for each image. All but the images are on the CPU."""

    index: Tensor
    x: Tensor
    truth: Columns
    clean: Columns
    unattacked: Columns  # `clean`, with the false alarms of the attack detectors
    goal: Goal
    labels_move: bool  # with the pixels, under a warp
    checks: list[Check] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.adversarial = self.x.clone()
        self.attacked = self.unattacked.clone()  # the prediction for `adversarial`
        self.places: Tensor | None = None  # where each pixel of `adversarial` comes from
        if self.labels_move:
            self.places = identity_places(*self.x.shape[2:]).repeat(len(self.x), 1, 1, 1)
        self.queries, self.passes = torch.zeros_like(self.index), torch.zeros_like(self.index)
        self.size = torch.zeros_like(self.index, dtype=torch.float64)
        self.after = self.index.float() * 0  # the mean passes for each image when this one fell
        self.has_start = self.index >= 0
        self.winner: list[str | None] = [None] * len(self.index)  # whose image is kept
        self.attacks: list[str] = []
        self.had_follow_up = False  # whether a sanity check sent an attack without gradients

    @property
    def met(self) -> Tensor:
        return self.goal.share_met(self.attacked)

    @property
    def is_broken(self) -> Tensor:
        return self.met > SUCCESS_SHARE

    def survivors(self) -> Tensor:
        return (self.goal.is_judged & ~self.is_broken).nonzero()[:, 0]

    def afresh(self) -> "Shard":
        """The same images before any attack."""
        return replace(self, checks=[])

    def some_afresh(self, which: Tensor) -> "Shard":
        columns = (each.rows(which) for each in (self.truth, self.clean, self.unattacked))
        truth, clean, unattacked = columns
        goal = self.goal.rows(which)
        return Shard(
            self.index[which], self.x[which], truth, clean, unattacked, goal, self.labels_move
        )


def open_shard(observer: Observer, data: Data, index: Tensor) -> Shard:
    x = data.images(index)
    clean = observer.clean(x)
    truth = observer.task.truth(data.labels(index), clean)
    goal = observer.task.goal(observer.victim, x, truth, clean, index)
    unattacked = observer.with_alarms(x, clean)
    return Shard(index, x, truth, clean, unattacked, goal, moves_labels(observer.spec))
