"""The tables of a search. Each has one row for each perturbation that is being searched for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar, dataclass_transform
from weakref import WeakSet

import torch
from torch import Tensor

UNSET: Any = None  # a column that has no values yet
Kind = TypeVar("Kind")


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(field,))
def record(cls: type[Kind]) -> type[Kind]:
    """A dataclass with keyword fields. It works in a module that `sys.modules` does not list."""
    cls.__annotations__ = dict.fromkeys(cls.__annotations__, Any)
    return dataclass(eq=False, kw_only=True)(cls)


@record
class Table:
    """A record whose tensors are columns: their first axis runs over the rows."""

    def columns(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy in which every column is changed, also those of the tables inside it."""
        changed: dict[str, Any] = {
            name: change(value) if isinstance(value, Tensor) else value.map(change)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | Table)
        }
        return replace(self, **changed)

    def __getitem__(self, which: Any) -> Self:
        return self.map(lambda column: column[which])


State = TypeVar("State", bound=Table)


@record
class Column(Table):
    """The state of a block that needs only one tensor."""

    values: Tensor


@record
class Ball(Table):
    """The admissible perturbations: no larger than `radius`, and between `low` and `high`."""

    radius: Tensor  # (N, 1, 1, 1)
    low: Tensor
    high: Tensor

    def resized(self, radius: Tensor) -> Ball:
        return Ball(radius=radius, low=self.low, high=self.high)


@record
class Goal(Table):
    """What a target asks of each image. A class label is a label map of one pixel."""

    labels: Tensor = UNSET
    sign: Tensor = UNSET  # 1 to leave the label, and -1 to reach it
    weight: Tensor = UNSET  # of each pixel in the loss
    edited: Tensor = UNSET  # where the labels differ from the prediction that they were made from
    is_fixed: bool = False  # whether the labels stay where they are if the scene moves


@record
class Rows(Goal):
    """The columns that blocks share. A copy, or some of the rows, starts with no block's state."""

    x: Tensor = UNSET  # the clean images
    index: Tensor = UNSET  # of each image in the attack's input
    ball: Ball = UNSET  # only `within` changes it

    # The search.
    slot: Tensor = UNSET  # the place that each row had when the search began
    delta: Tensor = UNSET  # the current point
    loss: Tensor = UNSET  # at `delta`, if the optimiser compares losses; NaN once it is outdated

    # The best point so far, as the problem's keeper sees it.
    best: Tensor = UNSET
    met: Tensor = UNSET  # the criterion at `best`
    smallest: Tensor = UNSET  # the size of the smallest success
    lowest: Tensor = UNSET  # the lowest loss
    done: Tensor = UNSET  # these rows are dropped after the current step

    # What an optimiser tells the objective and the loss.
    rival: Tensor = UNSET  # the one class to compete with
    progress: float = 0.0  # from 0 to 1 during a run
    penalty_scale: Tensor | float = 1.0
    alarm_scale: float = 1.0
    has_fixed_view: bool = False  # whether all rows get the same draw of the camera
    payload: Tensor = UNSET  # whatever a judge needs that is split into chunks with the rows

    tracked: WeakSet[Table] = field(default_factory=WeakSet, init=False)
    states: dict[object, Any] = field(default_factory=dict, init=False)

    @property
    def radius(self) -> Tensor:
        return self.ball.radius

    @property
    def low(self) -> Tensor:
        return self.ball.low

    @property
    def high(self) -> Tensor:
        return self.ball.high

    def track(self, state: State) -> State:
        """For as long as the caller holds this table, it loses the rows that are dropped."""
        self.tracked.add(state)
        return state

    def state_of(self, block: object, initial: Callable[[], State]) -> State:
        """What a block remembers from one call to the next, until a new run begins."""
        if block not in self.states:
            self.states[block] = self.track(initial())
        state: State = self.states[block]
        return state

    @contextmanager
    def within(self, radius: Tensor) -> Iterator[Ball]:
        """Hand another ball to the blocks that run inside. Only the caller may resize it."""
        outer, self.ball = self.track(self.ball), self.ball.resized(radius)
        try:
            yield self.ball
        finally:
            self.ball = outer

    def keep_only(self, kept: Tensor) -> None:
        for table in {self, self.ball, *self.tracked}:
            vars(table).update({name: column[kept] for name, column in table.columns().items()})


@record
class Outcome(Table):
    """What was measured at the perturbation `delta`."""

    loss: Tensor = UNSET
    met: Tensor = UNSET  # above 0 the goal is met; at 1 nothing is left to gain
    delta: Tensor = UNSET
    gradient: Tensor = UNSET  # of the loss, if an estimator did the measuring
    scores: Tensor = UNSET  # if the judge keeps them


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


def per_row(values: Tensor) -> Tensor:
    """One number for each row, shaped to scale a perturbation."""
    return values.view(-1, 1, 1, 1)
