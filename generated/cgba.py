"""Curvature-aware geometric black-box attack (cgba).

Threat model: classification; untargeted; individual; lp (eps min, norm l2); label-only;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: missed(F(x'), y), for the smallest size(d) that meets the
    goal
    where x' = x + d in [0, 1] and size(d) = ||d||_2 and y = the true label, to be left
Source: Reza et al. 2023, CGBA: Curvature-aware Geometric Black-box Attack, arXiv:2308.03163
Differs: Its probes are smooth noise that gets finer with the queries, not a fixed band of cosines,
    and one bisection on the angle serves all goals.
Parameters: examples=None, steps=5000, draws=20, detail=1.0, eps=math.inf, outputs=1024,
    pixelwise=False, batch_size=0
This file is yours to edit. To regenerate: advgen generate cgba
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self, TypeVar, dataclass_transform
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional


def attack(
    model: Any,
    x: Tensor,
    y: Tensor | None = None,
    *,
    seed: int = 0,
    examples: Tensor | None = None,  # more images to start from, as of a target class
    steps: int = 5000,  # of the optimiser
    draws: int = 20,  # random draws in one estimate
    detail: float = 1.0,  # how fast the probes' grain gets finer
    eps: float = math.inf,  # the bound on the distance; images are in [0, 1]
    outputs: int = 1024,  # more than any label of a model that returns only labels
    pixelwise: bool = False,  # whether the model has an output for each pixel
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
) -> WalkResult:  # for each image: adversarial, delta, success, queries and passes
    with borrowed(seed, model):
        problem = WalkProblem(
            x=x,
            y=y,
            eps=eps,
            target=untargeted,
            objective=weighted_loss,
            loss=missed,
            criterion=label_met,
            space=Additive(),
            distance=L2(),
            keeper=keep_smallest,
            model=Model(
                network=model,
                x=x,
                reader=PredictedLabels(outputs=outputs, pixelwise=pixelwise),
                batch_size=batch_size,
            ),
        )
        optimizer = partial(
            semicircle_walk,
            origin=partial(from_images, examples=examples),
            steps=steps,
            draws=draws,
            detail=detail,
        )
        return problem.solve(optimizer)


def semicircle_walk(
    problem: Problem,
    rows: Rows,
    *,
    origin: Origin,
    steps: int = 5000,
    draws: int = 20,
    detail: float = 1.0,
) -> Iterator[None]:
    """Estimate the boundary's normal, then bisect along a semicircle that leaves along it.

    Where the boundary is flat, the semicircle meets it at the nearest point in their plane.
    """

    def walk() -> Iterator[None]:
        # From deep inside a narrow region, a semicircle would leave it before getting much nearer.
        yield from back_to_boundary(problem, rows, 0.5 * size_of(problem, rows))
        arc, asked = rows.track(Semicircle(angle=torch.full_like(rows.radius, 0.5))), 0
        for count in itertools.count(1):
            probes = math.ceil(draws * count**0.25)
            normal = yield from boundary_normal(problem, rows, asked, probes, detail)
            arc.diameter, arc.side = rows.delta, orthogonal_unit(normal, rows.delta)
            arc.widest, arc.angle = (2 * arc.angle).clamp(0.1, 1.2), 0 * arc.angle
            for halvings in range(1, 6):
                angle = arc.angle + arc.widest / 2**halvings
                hit = move_if_met(problem, rows, on_semicircle(arc.diameter, arc.side, angle))
                arc.angle = angle.where(hit, arc.angle)
                yield
            asked += probes + 5

    return walk_from(problem, rows, origin, walk(), steps)


PROBE_LENGTH = 0.17  # as a share of the perturbation's


def boundary_normal(
    problem: Problem,
    rows: Rows,
    asked: int,
    draws: int,
    detail: float,
    axis: Tensor | None = None,
    scale: Tensor | None = None,
) -> Generator[None, None, Tensor]:
    """Returns the direction, at right angles to `rows.delta`, in which success lies.

    With `scale`, it is in coordinates that are divided by that, and at right angles to `axis`.
    """
    weighted, drift = torch.zeros_like(rows.delta), torch.zeros_like(rows.delta)
    balance = torch.zeros_like(rows.radius)
    axis, scale = (rows.delta, balance + 1) if axis is None or scale is None else (axis, scale)
    votes = rows.track(
        Votes(weighted=weighted, drift=drift, balance=balance, axis=axis, scale=scale)
    )
    for _ in range(draws):
        noise = orthogonal_unit(informative_noise(votes.axis, asked, detail), votes.axis)
        probe = rows.delta.addcmul(votes.scale * euclidean(votes.axis), noise, value=PROBE_LENGTH)
        met = problem.evaluate(rows, probe.clamp_(rows.low, rows.high)).met > 0
        vote = per_row(2.0 * met - 1)
        votes.weighted.addcmul_(vote, noise)
        votes.drift += noise
        votes.balance += vote
        yield
    # Votes that lean one way say more about the distance to the boundary than about its normal.
    return votes.weighted - votes.drift * votes.balance / (draws + 1)


def informative_noise(delta: Tensor, asked: int, detail: float) -> Tensor:
    """A unit vector in about as many dimensions as `asked` answers of one bit can pin down.

    It is strongest where `delta` has grown, since the model has been sensitive there.
    """
    # A grid of varying size, so that successive probes do not stay in one subspace.
    cells = (
        detail * math.sqrt((asked + 100) / delta.shape[1]) * (0.5 + torch.rand((), device="cpu"))
    )
    energy = delta.square().mean(1, keepdim=True)
    emphasis = (1 + energy / energy.mean((2, 3), keepdim=True).clamp(min=1e-30)).sqrt()
    return unit(grid_noise(delta, math.ceil(cells)) * emphasis)


BISECTIONS = 7  # to get back to the boundary


def back_to_boundary(problem: Problem, rows: Rows, least: Tensor) -> Iterator[None]:
    """Bisect on the radius, from `least` up, of the ball onto which `rows.delta` is projected."""
    state = rows.track(Radii(pivot=rows.delta, inner=least, outer=size_of(problem, rows)))
    for _ in range(BISECTIONS):
        middle = (state.inner + state.outer) / 2
        trial = problem.distance.project(state.pivot, rows.ball.resized(middle))
        hit = move_if_met(problem, rows, trial)
        state.inner, state.outer = state.inner.where(hit, middle), middle.where(hit, state.outer)
        yield


def move_if_met(problem: Problem, rows: Rows, trial: Tensor) -> Tensor:
    """Move the rows whose trial meets the goal there, and say which they are: (N, 1, 1, 1)."""
    outcome = problem.evaluate(rows, trial.clamp(rows.low, rows.high))
    rows.delta = choose(outcome.met > 0, outcome.delta, rows.delta)
    return outcome.met.view(-1, 1, 1, 1) > 0


def size_of(problem: Problem, rows: Rows) -> Tensor:
    return problem.distance.size(rows.delta, rows.ball).view(-1, 1, 1, 1)


def on_semicircle(delta: Tensor, side: Tensor, angle: Tensor) -> Tensor:
    """A point of the circle whose diameter is `delta`: the wider the angle, the shorter it is."""
    return angle.cos() * (angle.cos() * delta + angle.sin() * euclidean(delta) * side)


def walk_from(
    problem: Problem, rows: Rows, origin: Origin, walk: Iterator[None], steps: int
) -> Iterator[None]:
    """A first success, for at most a tenth of a long search; then an endless walk, cut short."""
    tries = max(steps // 10, min(steps // 2, 30), 1)
    return itertools.islice(itertools.chain(origin(problem, rows, tries), walk), int(steps) + 1)


def from_images(
    problem: Problem, rows: Rows, tries: int, *, examples: Tensor | None = None
) -> Iterator[None]:
    """Noise and other images in turn: any `examples`, and those of the batch."""
    if examples is not None and (
        examples.shape[1:] != rows.x.shape[1:] or not 0 <= examples.min() <= examples.max() <= 1
    ):
        raise ValueError("examples must be images in [0, 1], of the same shape as those of x")
    rows.delta = torch.zeros_like(rows.low)
    problem.evaluate(rows, rows.delta)
    yield
    # Labelling the pool takes queries too, which the rows share.
    room = min(1024, len(rows.x) * (1 + tries // 2))
    sources = [each[:room].to(rows.x) for each in (examples, problem.x) if each is not None]
    pool = torch.cat(sources)[:room]
    is_in_pixels = rows.low.shape == rows.x.shape
    if is_in_pixels:
        donors = rows.track(Column(values=ranked_donors(problem, rows, pool)[:, :tries]))

    def draw(count: int) -> Tensor:
        turn, is_noise = divmod(count, 2)
        if is_noise or not is_in_pixels or turn >= len(pool):
            return large_noise(rows, turn)
        return pool[donors.values[:, turn]] - rows.x

    yield from nearest_success(problem, rows, tries, draw)


def nearest_success(
    problem: Problem, rows: Rows, tries: int, draw: Callable[[int], Tensor]
) -> Iterator[None]:
    """Shorten a success while it holds, else try a new draw at the length to beat.

    The rows that have none after `tries` are given up.
    """
    never = torch.zeros_like(rows.radius, dtype=torch.bool)
    state = rows.track(Successes(found=never, hit=never))
    for count in range(tries):
        if count >= 30 and state.found.all():
            break
        trial = choose(state.hit, rows.delta, draw(count).clamp(rows.low, rows.high))
        scale = 0.8 * euclidean(rows.delta) / euclidean(trial).clamp(min=1e-20)
        state.hit = move_if_met(problem, rows, trial * scale.clamp(max=1).where(state.found, 1))
        state.found = state.found | state.hit
        yield
    rows.done = ~state.found.flatten()
    yield


def large_noise(rows: Rows, count: int) -> Tensor:
    """From a few blotches to white noise, in turn."""
    return (rows.high - rows.low) * grid_noise(rows.low, (4, 8, 2, 16, 6, 2**16)[count % 6])


def ranked_donors(problem: Problem, rows: Rows, pool: Tensor) -> Tensor:
    """For each row, the indices of the pool: first by how well their labels suit, then nearest."""
    payers = rows.index[torch.arange(len(pool), device=pool.device) % len(rows.index)]
    predicted = problem.predict(Rows(x=pool, index=payers)).flatten(1)
    some = slice(None, None, 1 + predicted.shape[1] // 64)
    agreement = (rows.labels.flatten(1)[:, None, some] == predicted[:, some]).float().mean(2)
    apart = torch.cdist(rows.x.flatten(1), pool.flatten(1)) / pool[0].numel() ** 0.5
    return (rows.sign.flatten(1)[:, :1] * agreement + apart / 64).argsort(dim=1)


def weighted_loss(problem: Problem, rows: Rows, images: Tensor) -> Outcome:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Outcome(loss=loss, met=problem.criterion(scores.detach(), rows))


def missed(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is not met: all that labels can tell."""
    return 1 - (margin(scores, rows) < 0).float()


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


class L2:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        # The answer is clamp(t * delta). Its squared norm is concave in t**2, so Newton's method
        # approaches the right t from below and stays inside the ball.
        length = total(delta.square()).sqrt().clamp(min=1e-20)
        scale = (ball.radius / length).clamp(max=1)
        for _ in range(3):
            scaled = scale * delta
            squares = scaled.clamp(ball.low, ball.high).square_()
            free = total(squares * (squares >= scaled.square_())).clamp(min=1e-30)
            slack = (ball.radius**2 - total(squares)).relu()
            scale = (scale * (1 + slack / free).clamp(max=1e30).sqrt()).clamp(max=1)
        return (scale * delta).clamp_(ball.low, ball.high)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        movable = ((gradient > 0) & (delta > ball.low)) | ((gradient < 0) & (delta < ball.high))
        return unit(-gradient * movable)


class Additive:
    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, 1 - x

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return x + delta


# --------------------------------------------------------------------------------------------------
# The harness: goals, records, the count of passes, and the loop that drops finished images.
# --------------------------------------------------------------------------------------------------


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
class Result(Table):
    """What an attack found for each image, and what that cost."""

    adversarial: Tensor
    delta: Tensor
    success: Tensor
    queries: Tensor  # forward passes
    passes: Tensor  # forward and backward passes


@record
class WalkResult(Result):
    started: Tensor  # whether any point met the goal, at any size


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


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


TINY = 1e-37  # the least divisor: near the smallest normal float32


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
    return vector / total(vector.square()).sqrt().clamp(min=1)


Space = Additive
Distance = L2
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


class WalkProblem(Problem):
    """Its result also says whether an image's walk `started`: some point met the goal, at any size.

    Where none did, a failure says nothing about how robust the image is.
    """

    def solve(self, optimizer: Optimizer) -> WalkResult:
        started, keeper = torch.zeros_like(self.model.queries, dtype=torch.bool), self.keeper

        def noting(problem: Problem, rows: Rows, outcome: Outcome) -> None:
            started[rows.index] |= outcome.met > 0
            keeper(problem, rows, outcome)

        self.keeper = noting
        result = super().solve(optimizer)
        return WalkResult(**vars(result), started=started.to(self.x.device))


def given_or_predicted(problem: Problem, rows: Rows) -> Tensor:
    """The true labels; without any, the clean prediction."""
    y: Tensor = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    return y.to(rows.index)


def untargeted(problem: Problem, rows: Rows) -> Goal:
    """Away from the true label; without one, away from the clean prediction."""
    labels = given_or_predicted(problem, rows).reshape(len(rows.x), 1, 1)
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Goal(labels=labels, sign=ones, weight=ones)


ROUNDING = 1e-5  # the relative error of a score that a success has to survive


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -ROUNDING * own.abs()).float().flatten()


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


BOUND_TOLERANCE = 1 + 1e-6  # for the rounding of a size


def keep_smallest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the smallest point within eps that meets the goal. With a bound, any such will do."""
    size = problem.distance.size(outcome.delta, rows.ball)
    better = (outcome.met > 0) & (size < rows.smallest) & (size <= problem.eps * BOUND_TOLERANCE)
    rows.smallest = choose(better, size, rows.smallest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)
    rows.done = rows.smallest == 0 if math.isinf(problem.eps) else rows.met > 0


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


class PredictedLabels(ClassScores):
    """One-hot scores that tell the predicted label and nothing else.

    The network may return scores or integer labels; `outputs` bounds the latter. A negative label
    is a refusal to answer. Like a NaN score it reads as NaN, which meets no goal.
    """

    def __init__(self, *, outputs: int = 1024, pixelwise: bool = False) -> None:
        super().__init__()
        self.outputs, self.pixelwise = outputs, pixelwise

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        output = prediction_in(network(images))
        try:
            answer = torch.as_tensor(output, device=images.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the model must return scores or integer labels: {error}") from error
        if answer.shape[:1] != images.shape[:1]:
            raise ValueError(
                f"the model turns {len(images)} images into shape {tuple(answer.shape)}"
            )
        if answer.is_floating_point():
            scores = self.paired(network, as_scores(answer.detach(), images))
            if self.pixelwise:
                scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
            top, classes = scores.max(1, keepdim=True), scores.shape[1]
            labels = top.indices.masked_fill(top.values.isnan(), -1)
        else:
            size = images.shape[2:] if self.pixelwise else (1, 1)
            labels, classes = answer.long().reshape(len(images), 1, *size), self.outputs
            if labels.max() >= classes:
                raise ValueError(f"the model gave the label {labels.max()}: set `outputs` above it")
        blank = images.new_zeros(len(images), classes, *labels.shape[2:], dtype=torch.float32)
        return blank.scatter_(1, labels.relu(), 1.0).masked_fill_(labels < 0, torch.nan)


def grid_noise(like: Tensor, cells: int) -> Tensor:
    """Gaussian noise on a grid of at most `cells` by `cells`, interpolated to full size."""
    count, channels, height, width = like.shape
    coarse = like.new_empty(count, channels, min(cells, height), min(cells, width)).normal_()
    return functional.interpolate(coarse, (height, width), mode="bilinear")


@record
class Votes(Table):
    weighted: Tensor  # the sum of the probes' noise, each with the sign of its answer
    drift: Tensor  # the same sum without the signs
    balance: Tensor  # the sum of the signs
    axis: Tensor
    scale: Tensor


def per_row(values: Tensor) -> Tensor:
    """One number for each row, shaped to scale a perturbation."""
    return values.view(-1, 1, 1, 1)


def euclidean(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)


def orthogonal_unit(vector: Tensor, axis: Tensor) -> Tensor:
    """The unit vector along the part of `vector` that is at right angles to `axis`."""
    axis = unit(axis)
    return unit(vector - total(vector * axis) * axis)


@record
class Radii(Table):
    pivot: Tensor  # the point that is projected onto each ball
    inner: Tensor
    outer: Tensor


@record
class Semicircle(Table):
    angle: Tensor  # the widest that is known to meet the goal
    widest: Tensor = UNSET  # the widest that will be tried
    diameter: Tensor = UNSET
    side: Tensor = UNSET


Origin = Callable[[Problem, Rows, int], Iterator[None]]


@record
class Successes(Table):
    found: Tensor  # at any trial so far
    hit: Tensor  # at the last trial


@record
class Column(Table):
    """The state of a block that needs only one tensor."""

    values: Tensor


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


# As generated, the lines above had the checksum ba9c8a723c4c3375
