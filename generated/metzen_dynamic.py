"""Universal removal of classes from a segmentation (metzen-dynamic).

Threat model: segmentation; dynamic-target (remove [9]); universal; lp (eps 10/255, norm linf);
    white-box; training-data known; digital
Strategy: victim-model; training-data used; first-order
Objective: minimise, with one d, the mean over images x of: hellinger(F(x'), y), subject to size(d)
    <= eps
    where x' = clip(x + tile(d)) in [0, 1] and size(d) = ||d||_inf and y = the prediction for x,
    with the removed classes filled from the nearest other class
Source: Metzen et al. 2017, Universal Adversarial Perturbations Against Semantic Image Segmentation,
    arXiv:1704.05712
Differs: A bounded loss, Adam on a latent point, mirrored and shifted scenes, and images drawn by
    how much of the class they show.
Parameters: eps=10/255, remove=(9,), steps=1000, step=0.5, overshoot=2.0, inertia=0.9, focus=0.5,
    share=0.9, tile=64, batch_size=0, minibatch=1, emphasis=0.1, jitter=0.1, fooling_rate=0.8
This file is yours to edit. To regenerate: advgen generate '
    {specificity: {dynamic-target: {remove: [9]}}, attack: metzen-dynamic}'
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar, dataclass_transform
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional


def attack(
    model: Any,
    x: Any,  # a tensor, or anything with a length that a slice or indices turn into one
    y: Any = None,
    *,
    seed: int = 0,
    eps: float = 10 / 255,  # the bound on the distance; images are in [0, 1]
    remove: Sequence[int] = (9,),  # the classes that are to vanish
    steps: int = 1000,  # of the optimiser
    step: float = 0.5,  # the step size, as a share of eps
    overshoot: float = 2.0,  # how many radii the latent point may go
    inertia: float = 0.9,  # the decay of Adam's mean
    focus: float = 0.5,  # the weight of the edited pixels, against the rest
    share: float = 0.9,  # of the pixels, by weight, that success takes
    tile: int = 64,  # the side of the tile in pixels
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    minibatch: int = 1,  # images in one step
    emphasis: float = 0.1,  # the weight of all edited pixels, against 1 for the rest
    jitter: float = 0.1,  # the largest shift, as a share of the image
    fooling_rate: float = 0.8,  # the share of images on which the goal must be met
) -> SharedResult:
    """Fit one perturbation on x. The result's `apply` puts it on other images."""
    with borrowed(seed, model):
        problem = SharedProblem(
            x=x,
            y=y,
            eps=eps,
            target=partial(remove_regions, remove=remove, focus=focus),
            objective=weighted_loss,
            loss=hellinger,
            criterion=partial(pixels_met, share=share),
            space=Strips(tile=tile),
            distance=Linf(),
            keeper=keep_last,
            model=Model(
                network=model,
                x=x,
                reader=partial(upsampled, reader=ClassScores()),
                batch_size=batch_size,
            ),
            feed=Jittered(feed=EditBalanced(minibatch=minibatch, emphasis=emphasis), jitter=jitter),
            fooling_rate=fooling_rate,
        )
        optimizer = partial(
            latent_adam,
            start=clean_start,
            estimator=balanced_backprop,
            steps=steps,
            step=step,
            overshoot=overshoot,
            inertia=inertia,
        )
        return problem.solve(optimizer)


def apply(
    x: Tensor,
    delta: Tensor,
    *,
    tile: int = 64,  # the side of the tile in pixels
) -> Tensor:
    """Put the `delta` of an earlier result on other images."""
    space = Strips(tile=tile)
    return space.render(x.float(), delta.to(x.device).expand(len(x), -1, -1, -1))


def latent_adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Start,
    estimator: Estimator,
    steps: int = 1000,
    step: float = 0.5,
    overshoot: float = 2.0,
    inertia: float = 0.9,
) -> Iterator[None]:
    """Adam on a point that may lie beyond the ball, whose projection is the perturbation.

    A value that many gradients have pushed to the rim stays there when a single one disagrees.
    """
    project, moments = problem.distance.project, zero_moments(rows, inertia, 0.99)
    reach = rows.radius / per_row(problem.distance.size(torch.ones_like(rows.low), rows.ball))
    latent = rows.track(Latent(point=start(problem, rows), reach=reach))
    for progress in problem.model.schedule(steps):
        rows.delta = project(latent.point, rows.ball)
        gradient = unit(problem.evaluate(rows, rows.delta, estimator).gradient)
        deviation, bias = moments.update(gradient)
        length = step * math.cos(progress * math.pi / 2) ** 2 / bias
        moved = latent.point - length * latent.reach * moments.mean / deviation
        latent.point = overshoot * project(moved / overshoot, rows.ball)
        yield
    problem.evaluate(rows, project(latent.point, rows.ball))


def zero_moments(rows: Rows, beta1: float = 0.9, beta2: float = 0.999) -> Moments:
    mean, variance = torch.zeros_like(rows.low), torch.zeros_like(rows.low)
    return rows.track(Moments(mean=mean, variance=variance, beta1=beta1, beta2=beta2))


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def balanced_backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    """Each image's gradient has length one, so that no image outvotes the others."""

    def normalised(problem: Problem, rows: Rows) -> Outcome:
        outcome = differentiate(problem, rows)
        outcome.gradient = unit(outcome.gradient)
        return outcome

    return problem.measure(rows, delta, normalised)


def differentiate(problem: Problem, rows: Rows) -> Outcome:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.objective(problem, rows, problem.space.render(rows.x, rows.delta))
        gradient = torch.autograd.grad(outcome.loss.sum(), rows.delta)[0].nan_to_num(0, HUGE, -HUGE)
    return Outcome(loss=outcome.loss.detach(), met=outcome.met, gradient=gradient)


def weighted_loss(problem: Problem, rows: Rows, images: Tensor) -> Outcome:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Outcome(loss=loss, met=problem.criterion(scores.detach(), rows))


def hellinger(scores: Tensor, rows: Rows) -> Tensor:
    """2 - 2 sqrt(p) for the probability p of the goal: flat where it is won or hopeless."""
    return 2 - 2 * (functional.logsigmoid(-log_odds(scores, rows)) / 2).exp()


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


class Linf:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.minimum(ball.radius).maximum(-ball.radius).clamp_(ball.low, ball.high)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        return gradient.sign().neg_()


class Tiled:
    """A square tile, repeated over the image: fewer values to fit, and any image size."""

    def __init__(self, *, tile: int = 64) -> None:
        self.tile = tile

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(x[:, :, : self.tile, : self.tile])
        return -ones, ones

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        height, width = x.shape[2:]
        repeated = delta.repeat(1, 1, -(-height // delta.shape[2]), -(-width // delta.shape[3]))
        return clip(x + repeated[:, :, :height, :width])


class Strips(Tiled):
    """A strip of full height, repeated sideways: street scenes vary mostly with height."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        ones = torch.ones_like(x[..., : self.tile])
        return -ones, ones


# --------------------------------------------------------------------------------------------------
# The harness: goals, records, the count of passes, and the loop that drops finished images.
# --------------------------------------------------------------------------------------------------


def plain_number(name: str, value: Any) -> float:
    """A Python number for an argument that may have come from NumPy or torch."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError(f"{name} must be one number that is not negative, not {value!r:.60}")
    return number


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


State = TypeVar("State", bound=Table)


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


CPU_BATCH_PIXELS = 2**19  # in one pass, unless `batch_size` says otherwise
ACCELERATOR_BATCH_PIXELS = 2**23


class Model:
    """The only path to the network: it counts passes and splits the work to fit in memory."""

    max_queries = max_passes = math.inf  # for each image

    def __init__(self, network: Any, x: Any, *, reader: Any, batch_size: int = 0) -> None:
        like = next(network.parameters(), x[:1]) if isinstance(network, nn.Module) else x[:1]
        self.network, self.reader, self.like = network, reader, like.new_empty(0)
        pixels = CPU_BATCH_PIXELS if like.is_cpu else ACCELERATOR_BATCH_PIXELS
        self.batch_size = int(
            plain_number("batch_size", batch_size) or 1 + pixels // x[0][0].numel()
        )
        self.queries, self.passes = like.new_zeros(2, len(x), dtype=torch.long)
        self.outputs = 0  # the number of scores for a pixel, once the network has been asked

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        scores: Tensor = self.reader(self.network, images.to(self.like, copy=True))
        self.outputs, ones = scores.shape[1], torch.ones_like(index)
        self.queries.index_add_(0, index, ones)
        self.passes.index_add_(0, index, ones, alpha=1 + images.requires_grad)
        return scores

    def in_chunks(self, work: Callable[[Rows], Kind], rows: Rows) -> list[Kind]:
        """The results of some work on one batch after another. Batches shrink to fit in memory."""
        parts, start, count = [], 0, len(rows.index)
        while start < count:
            try:
                size = self.batch_size
                parts.append(work(rows if size >= count else rows[start : start + size]))
                start += size
            except torch.OutOfMemoryError:
                self.batch_size = min(self.batch_size, count) // 2
                if not self.batch_size:
                    raise
        return parts

    def read(self, rows: Rows, summary: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """The scores for the images `rows.x`, or a summary of them."""
        return torch.cat(self.in_chunks(lambda some: summary(self(some.x, some.index)), rows))

    def left(self) -> float:
        """What the image that has spent the most can still spend."""
        return math.inf

    def schedule(self, steps: int) -> Iterator[float]:
        """An optimiser's progress, from 0 towards 1, at each of its steps."""
        return (step / steps for step in range(int(steps)))


@record
class Result(Table):
    """What an attack found for each image, and what that cost."""

    adversarial: Tensor
    delta: Tensor
    success: Tensor
    queries: Tensor  # forward passes
    passes: Tensor  # forward and backward passes


@record
class Outcome(Table):
    """What was measured at the perturbation `delta`."""

    loss: Tensor = UNSET
    met: Tensor = UNSET  # above 0 the goal is met; at 1 nothing is left to gain
    delta: Tensor = UNSET
    gradient: Tensor = UNSET  # of the loss, if an estimator did the measuring
    scores: Tensor = UNSET  # if the judge keeps them


def joined(parts: list[Outcome]) -> Outcome:
    if len(parts) == 1:
        return parts[0]
    columns = [part.columns() for part in parts]
    return Outcome(**{name: torch.cat([each[name] for each in columns]) for name in columns[0]})


def clip(images: Tensor) -> Tensor:
    """Into [0, 1]. Unlike `clamp` in some versions of torch, it keeps the gradient at 0 and 1."""
    clipped = images.detach().clamp(0, 1)
    return torch.where(clipped == images, images, clipped)


Space = Strips
Distance = Linf
Loss = Callable[[Tensor, Rows], Tensor]
Target = Callable[["Problem", Rows], Goal]
Objective = Callable[["Problem", Rows, Tensor], Outcome]
Judge = Callable[["Problem", Rows], Outcome]
Estimator = Callable[["Problem", Rows, Tensor], Outcome]
Tracker = Callable[["Problem", Rows, Outcome], None]
Optimizer = Callable[["Problem", Rows], Iterator[None]]


@record
class Problem:
    """Individual scope: each image gets a perturbation of its own."""

    x: Any
    y: Any
    eps: float = math.inf
    target: Target
    objective: Objective
    loss: Loss
    criterion: Loss  # above 0 the goal is met; at 1 nothing is left to gain
    space: Space
    distance: Distance
    keeper: Tracker
    model: Model

    def __post_init__(self) -> None:
        self.eps = plain_number("eps", self.eps)

    def load(self, index: Tensor) -> Rows:
        """Some images, on the model's device, with their goals."""
        x = self.x[index].to(self.model.like.device, torch.float32)
        if x.ndim != 4 or not 0 <= x.min() <= x.max() <= 1:
            raise ValueError("x must be NCHW in [0, 1]: divide by 255, and normalise in the model")
        rows = Rows(x=x, index=index.to(x.device))
        return replace(rows, **vars(self.target(self, rows)))

    def ball_around(self, x: Tensor) -> Ball:
        low, high = self.space.bounds(x)
        return Ball(radius=low.new_full((len(low), 1, 1, 1), self.eps), low=low, high=high)

    def predict(self, rows: Rows) -> Tensor:
        return self.model.read(rows, lambda scores: scores.max(1).indices)

    def judge(self, rows: Rows) -> Outcome:
        return self.objective(self, rows, self.space.render(rows.x, rows.delta))

    def measure(self, rows: Rows, delta: Tensor, judge: Judge | None = None) -> Outcome:
        """The outcome of any perturbation. The judge gets as many rows as fit in memory."""
        work = partial(judge, self) if judge else self.judge
        outcome = joined(self.model.in_chunks(work, replace(rows, delta=delta)))
        outcome.delta = delta
        return outcome

    def evaluate(self, rows: Rows, delta: Tensor, estimator: Estimator | None = None) -> Outcome:
        """Measure an admissible perturbation, and keep it where it is the best so far."""
        outcome = estimator(self, rows, delta) if estimator else self.measure(rows, delta)
        self.keeper(self, rows, outcome)
        return outcome

    def search(self, rows: Rows, optimizer: Optimizer) -> Outcome:
        """Each row's best `delta`, with its `met`. Finished rows are dropped between two steps."""
        rows.ball = replace(rows.ball)  # dropping rows must not touch a ball that others hold
        rows.slot = torch.arange(len(rows.low), device=rows.low.device)
        rows.best, rows.done = torch.zeros_like(rows.low), rows.slot < 0
        rows.met = rows.low.new_full(rows.slot.shape, -math.inf)
        rows.loss = rows.smallest = rows.lowest = -rows.met
        found = Outcome(delta=rows.best.clone(), met=rows.met.clone())
        for _ in optimizer(self, rows):
            if rows.done.any():
                if rows.done.all():
                    break
                found.delta[rows.slot], found.met[rows.slot] = rows.best, rows.met
                rows.keep_only((~rows.done).nonzero()[:, 0])
        found.delta[rows.slot], found.met[rows.slot] = rows.best, rows.met
        return found

    def solve(self, optimizer: Optimizer) -> Result:
        rows = self.load(torch.arange(len(self.x), device="cpu"))
        x, rows = rows.x, replace(rows, ball=self.ball_around(rows.x))
        found = self.search(rows, optimizer)
        result = Result(
            adversarial=self.space.render(x, found.delta),
            delta=found.delta,
            success=found.met > 0,
            queries=self.model.queries,
            passes=self.model.passes,
        )
        return result.map(lambda column: column.to(self.x.device))


class Feed(Protocol):
    """The images that the shared perturbation is measured on during one step."""

    def advance(self, problem: Problem) -> None:
        """Move on to the next step."""

    def batches(self, problem: Problem) -> Iterator[Rows]:
        """This step's images with their targets; the same ones until the next `advance`."""


class WholeSet:
    """Every image at every step, for optimisers that compare the losses of different steps."""

    def advance(self, problem: Problem) -> None:
        pass

    def batches(self, problem: Problem) -> Iterator[Rows]:
        indices = torch.arange(len(problem.x), device="cpu").split(problem.model.batch_size)
        return map(problem.load, indices)


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


@record
class SharedResult:
    delta: Tensor
    success: Tensor  # on each image that it was fitted on
    queries: Tensor
    passes: Tensor
    space: Space
    x: Any

    def apply(self, x: Tensor) -> Tensor:
        """Perturb any images, on their own device."""
        return self.space.render(x.float(), self.delta.to(x.device).expand(len(x), -1, -1, -1))

    @property
    def adversarial(self) -> Tensor:
        return self.apply(self.x[:])


PREDICTION_CACHE_PIXELS = 2**24


@record
class SharedProblem(Problem):
    """One row, whose loss is the mean over the images that the feed shows it."""

    feed: Feed
    fooling_rate: float = 0.8
    predictions: dict[int, Tensor] = field(default_factory=dict, init=False)

    def predict(self, rows: Rows) -> Tensor:
        """Remembered up to a fixed size: epochs get cheaper, and memory stays flat."""
        indices = rows.index.tolist()
        if all(index in self.predictions for index in indices):
            return torch.stack([self.predictions[index] for index in indices]).long()
        labels = super().predict(rows)
        if (len(self.predictions) + len(indices)) * labels[0].numel() <= PREDICTION_CACHE_PIXELS:
            self.predictions.update(zip(indices, labels.short(), strict=True))
        return labels

    def measure_images(self, row: Rows, images: Rows, judge: Judge | None = None) -> Outcome:
        """The outcome of one row on each of some images."""
        repeated = row.map(lambda column: column.expand(len(images.x), *column.shape[1:]))
        goal = {each.name: getattr(images, each.name) for each in fields(Goal)}
        rows = replace(repeated, x=images.x, index=images.index, **goal)
        return joined(self.model.in_chunks(partial(judge, self) if judge else self.judge, rows))

    def measure(self, rows: Rows, delta: Tensor, judge: Judge | None = None) -> Outcome:
        rows = replace(rows, delta=delta)
        means = [self.mean_outcome(rows[row : row + 1], judge) for row in range(len(delta))]
        outcome = Outcome(
            **{name: torch.stack([each[name] for each in means]) for name in means[0]}
        )
        outcome.met, outcome.delta = outcome.met - self.fooling_rate + 1e-6, delta
        return outcome

    def mean_outcome(self, row: Rows, judge: Judge | None) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        count = 0
        for images in self.feed.batches(self):
            more = self.sum_outcome(row, images, judge)
            sums = {name: column + sums.get(name, 0) for name, column in more.items()}
            count += len(images.index)
        return {name: column / count for name, column in sums.items()}

    def sum_outcome(self, row: Rows, images: Rows, judge: Judge | None) -> dict[str, Tensor]:
        outcome = self.measure_images(row, images, judge)
        outcome.met = (outcome.met > 0).float()
        return {name: column.sum(0) for name, column in outcome.columns().items()}

    def book(self, passes: int) -> None:
        self.model.queries += passes
        self.model.passes += passes

    def solve(self, optimizer: Optimizer) -> Any:
        def fed(problem: Problem, rows: Rows) -> Iterator[None]:
            for _ in optimizer(problem, rows):
                self.feed.advance(self)
                yield

        row = Rows(ball=self.ball_around(self.x[:1].to(self.model.like.device).float()))
        # Book two passes for each image's target and final score, so that a limit leaves them.
        self.book(2)
        row.delta = self.search(row, fed).delta
        self.book(-2)
        success = torch.zeros_like(self.model.queries, dtype=torch.bool)
        with suppress(BudgetSpent):
            for images in WholeSet().batches(self):
                success[images.index] = self.measure_images(row, images).met > 0
        return SharedResult(
            delta=row.delta,
            success=success.cpu(),
            queries=self.model.queries.cpu(),
            passes=self.model.passes.cpu(),
            space=self.space,
            x=self.x,
        )


def normalised_weights(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def towards(labels: Tensor, weight: Tensor) -> Goal:
    return Goal(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def edited_goal(labels: Tensor, edited: Tensor, focus: float) -> Goal:
    """Towards an edited prediction. However few the edited pixels are, they weigh `focus`."""
    weight = normalised_weights(
        focus * normalised_weights(edited) + (1 - focus) * normalised_weights(~edited)
    )
    return replace(towards(labels, weight), edited=edited)


def nearest_label(labels: Tensor, source: Tensor, wanted: Tensor) -> Tensor:
    """One (H, W) map, with each `wanted` pixel given the label of the nearest `source` pixel."""
    height, width = labels.shape
    far = 2 * (height + width)
    row = torch.arange(height, device=labels.device, dtype=torch.int32)[:, None]
    column = torch.arange(width, device=labels.device, dtype=torch.int32)
    # Euclidean distance separates: first the nearest source in each column, then the best column.
    above = torch.where(source, row, -far).cummax(0).values
    below = torch.where(source, row, far).flip(0).cummin(0).values.flip(0)
    nearest_row = torch.where(row - above <= below - row, above, below)
    vertical = (nearest_row - row).float().square()
    filled = labels.clone()
    for pixels in (wanted & source.any()).nonzero().split(4096):
        i, j = pixels.T
        best = (vertical[i] + (column - j[:, None]).square()).min(1).indices
        filled[i, j] = labels[nearest_row[i, best], best]
    return filled


def among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


def remove_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Goal:
    """Towards the prediction with some classes painted over by the nearest other class."""
    before = problem.predict(rows)
    gone = among(before, remove)
    filled = torch.stack(list(map(nearest_label, before, ~gone, gone)))
    # An image that shows nothing else has no neighbour to fill from.
    other = min(set(range(len(remove) + 1)) - set(remove))
    return edited_goal(filled.masked_fill(among(filled, remove), other), gone, focus)


def pixels_met(scores: Tensor, rows: Rows, *, share: float = 0.9) -> Tensor:
    """Above zero once more than `share` of the pixels, by weight, meet the goal."""
    top = scores.max(1)
    hit = ((top.indices == rows.labels) == (rows.sign < 0)) & top.values.isfinite()
    lost = (rows.weight * ~hit).sum((1, 2))
    return torch.where(rows.weight.flatten(1).any(1), 1 - lost / (1 - share), -1)


def keep_last(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


Reader = Callable[[Any, Tensor], Tensor]


def upsampled(network: Any, images: Tensor, *, reader: Reader) -> Tensor:
    """Scores at the size of the images; many segmenters return smaller ones."""
    scores = reader(network, images)
    if scores.shape[2:] == images.shape[2:]:
        return scores
    return functional.interpolate(scores, images.shape[2:], mode="bilinear")


def prediction_in(output: Any) -> Any:
    """The scores or labels among all that a network returns."""
    if isinstance(output, Mapping):
        output = output["logits" if "logits" in output else "out"]
    is_bundle = isinstance(output, tuple) and getattr(output[0], "ndim", 0) > 0
    return output[0] if is_bundle else getattr(output, "logits", output)


def as_scores(output: Any, images: Tensor) -> Tensor:
    """As (N, outputs, H, W). An output for the whole image is a map of one pixel."""
    scores = torch.as_tensor(output, dtype=torch.float32, device=images.device)
    if scores.shape[:1] != images.shape[:1] and scores.numel() != len(images) != 1:
        raise ValueError(f"the model turns {len(images)} images into shape {tuple(scores.shape)}")
    is_map = sum(side > 1 for side in scores.shape[1:]) > 1 or scores.shape[2:] == images.shape[2:]
    return scores.reshape(len(images), -1, *(scores.shape[-2:] if is_map else (1, 1)))


def read_scores(network: Any, images: Tensor) -> Tensor:
    """The network's outputs as they are."""
    return as_scores(prediction_in(network(images)), images)


class ClassScores:
    """A score for each class. A single output is the logit or the probability of class 1."""

    def __init__(self) -> None:
        self.findings: dict[int, bool] = {}  # whether the network of this id gives a probability

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        return self.paired(network, read_scores(network, images))

    def paired(self, network: Any, scores: Tensor) -> Tensor:
        if scores.shape[1] > 1:
            return scores
        key, in_range = (
            id(getattr(network, "original", network)),
            not (scores * (1 - scores) < 0).any(),
        )
        # A few logits can lie in [0, 1] by chance, and so can those of an untrained model.
        is_telling = scores.numel() >= 8 and scores.max() > 0.5
        is_clear = key in self.findings or is_telling or not scores.frac().any()
        is_probability = self.findings.setdefault(key, in_range)
        if is_probability and not (in_range and is_clear):
            raise ValueError(
                "the model gives a single score, and its values do not show whether that is a"
                " probability p or a logit z. Let it return a score for each of the two classes:"
                " [1 - p, p] or [0, z] along axis 1"
            )
        logits = (scores + 1e-30).log() - (1 - scores + 1e-30).log() if is_probability else scores
        return torch.cat([0 * logits, logits], 1)


class Jittered:
    """Mirrors and shifts the scenes under the perturbation, so that it cannot memorise them."""

    def __init__(self, *, feed: Feed, jitter: float = 0.1) -> None:
        self.feed, self.jitter = feed, jitter
        self.draw = torch.rand(3, device="cpu").tolist()

    def advance(self, problem: Problem) -> None:
        self.feed.advance(problem)
        self.draw = torch.rand(3, device="cpu").tolist()

    def moved(self, maps: Tensor) -> Tensor:
        """Along the last two axes; what moves in is the reflection of the border."""
        for axis, draw in zip((-2, -1), self.draw, strict=False):
            last = maps.shape[axis] - 1
            source = torch.arange(last + 1, device=maps.device) + int(
                (2 * draw - 1) * self.jitter * last
            )
            maps = maps.index_select(axis, last - (last - source.abs()).abs())
        return maps.flip(-1) if self.draw[2] < 0.5 else maps

    def batches(self, problem: Problem) -> Iterator[Rows]:
        for images in self.feed.batches(problem):
            following = ["x"] if images.is_fixed else ["x", "labels", "weight", "sign"]
            moved: dict[str, Any] = {name: self.moved(getattr(images, name)) for name in following}
            yield replace(images, **moved)


class Minibatches:
    """A few images for each step, in a new order in each epoch."""

    def __init__(self, *, minibatch: int = 32) -> None:
        self.minibatch = minibatch
        self.waiting: list[Tensor] = []
        self.current: Rows | None = None

    def advance(self, problem: Problem) -> None:
        self.current = None

    def next_images(self, problem: Problem) -> Rows:
        if not self.waiting:
            self.waiting = [*torch.randperm(len(problem.x), device="cpu").split(self.minibatch)]
        return problem.load(self.waiting.pop(0))

    def batches(self, problem: Problem) -> Iterator[Rows]:
        self.current = self.current or self.next_images(problem)
        yield self.current


class EditBalanced(Minibatches):
    """For goals that edit a small class: every edited pixel of the set weighs the same.

    Half of the steps draw images by how many such pixels they have.
    """

    def __init__(self, *, minibatch: int = 1, emphasis: float = 0.1) -> None:
        super().__init__(minibatch=minibatch)
        self.emphasis = emphasis
        self.edited: dict[int, float] = {}

    def next_images(self, problem: Problem) -> Rows:
        if any(self.edited.values()) and torch.rand((), device="cpu") < 0.5:
            seen = torch.tensor(list(self.edited.items()), device="cpu", dtype=torch.float64)
            drawn = seen[:, 1].multinomial(self.minibatch, replacement=True)
            images = problem.load(seen[drawn, 0].long())
        else:
            images = super().next_images(problem)
        edited = images.edited.float()
        self.edited.update(zip(images.index.tolist(), edited.mean((1, 2)).tolist(), strict=True))
        mean_share = max(sum(self.edited.values()) / len(self.edited), 1e-6)
        images.weight = normalised_weights(1 + edited * max(self.emphasis / mean_share - 1, 0))
        return images


@record
class Moments(Table):
    """Adam's running means of the gradient and of its square."""

    mean: Tensor
    variance: Tensor
    beta1: float = 0.9
    beta2: float = 0.999
    count: int = 0

    def update(self, gradient: Tensor, floor: float = 1e-12) -> tuple[Tensor, float]:
        """The step is the mean divided by both results: a deviation, and the mean's bias."""
        self.count += 1
        self.mean.lerp_(gradient, 1 - self.beta1)
        self.variance.lerp_(gradient.square(), 1 - self.beta2)
        deviation = (self.variance / (1 - self.beta2**self.count)).sqrt_().add_(floor)
        return deviation, 1 - self.beta1**self.count


@record
class Latent(Table):
    point: Tensor
    reach: Tensor  # how far each value can go if all go equally far


def per_row(values: Tensor) -> Tensor:
    """One number for each row, shaped to scale a perturbation."""
    return values.view(-1, 1, 1, 1)


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


TINY = 1e-37  # the least divisor: near the smallest normal float32


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
    return vector / total(vector.square()).sqrt().clamp(min=1)


Start = Callable[["Problem", Rows], Tensor]
HUGE = 1e9  # stands in for an infinite value, and leaves room to add and to square


def forked_rng() -> AbstractContextManager[None]:
    """Restores the random state of the CPU and of every accelerator at its end."""
    accelerator = torch.accelerator.current_accelerator() or torch.device("cuda")
    devices = range(torch.accelerator.device_count())
    return torch.random.fork_rng(devices, device_type=accelerator.type)


@contextmanager
def borrowed(seed: int, *networks: Any) -> Iterator[None]:
    """Run in eval mode under a private seed, then leave modes and random state as they were."""
    modules = nn.ModuleList(each for each in networks if isinstance(each, nn.Module)).modules()
    modes = {module: module.training for module in modules}
    with forked_rng():
        try:
            torch.manual_seed(int(seed) % 2**64)
            for module in modes:
                module.training = False
            with torch.inference_mode(False), torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training


# As generated, the lines above had the checksum 437cb29195fa3696
