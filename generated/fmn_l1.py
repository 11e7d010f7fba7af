"""Fast minimum-norm attack (fmn).

Threat model: classification; untargeted; individual; lp (eps min, norm l1); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: leaky_margin(F(x'), y), for the smallest size(d) that meets
    the goal
    where x' = x + d in [0, 1] and size(d) = ||d||_1 and y = the true label, to be left
Source: Pintor et al. 2021, Fast Minimum-norm Adversarial Attacks through Adaptive Norm Constraints,
    arXiv:2102.12827
Differs: Steps are the steepest in the norm and scale with the radius, so that one setting serves
    all four norms. It projects onto ball and box together.
Parameters: steps=1000, step=1.0, resize=0.05, eps=math.inf, batch_size=0
This file is yours to edit. To regenerate: advgen generate '
    {imperceptibility: {lp: {eps: min, norm: l1}}, attack: fmn}'
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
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
    steps: int = 1000,  # of the optimiser
    step: float = 1.0,  # the step size, as a share of eps
    resize: float = 0.05,  # the share by which the radius first changes
    eps: float = math.inf,  # the bound on the distance; images are in [0, 1]
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
) -> Result:  # for each image: adversarial, delta, success, queries and passes
    with borrowed(seed, model):
        problem = Problem(
            x=x, y=y, eps=eps, target=untargeted, objective=weighted_loss, loss=leaky_margin,
            criterion=label_met_clearly, space=Additive(), distance=L1(),
            keeper=keep_smallest_or_closest,
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
        )  # fmt: skip
        optimizer = partial(
            adaptive_norm, estimator=backprop, steps=steps, step=step, resize=resize
        )
        return problem.solve(optimizer)


def adaptive_norm(
    problem: Problem,
    rows: Rows,
    *,
    estimator: Estimator,
    steps: int = 1000,
    step: float = 1.0,
    resize: float = 0.05,
) -> Iterator[None]:
    """FMN: projected descent in a ball that first grows to the boundary, then follows success."""
    rows.delta = torch.zeros_like(rows.low)
    ball = rows.track(rows.ball.resized(torch.zeros_like(rows.radius)))
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        change = resize * cosine_fade(progress, 0.02)
        size = per_row(problem.distance.size(rows.delta, ball))
        # At most doubling, since a flat spot would put the boundary beyond the box.
        reach = hyperplane_distance(problem, rows, outcome).minimum(size.where(size > 0, math.inf))
        grown = ball.radius * (1 + change)
        grown = choose(rows.met > 0, grown, grown.maximum(size + reach))
        radius = choose(outcome.met > 0, size.minimum(per_row(rows.smallest)) * (1 - change), grown)
        ball.radius = radius.minimum(widest_radius(problem, rows)).clamp(1e-6, problem.eps)
        direction = ball.radius * problem.distance.steepest(outcome.gradient, rows.delta, ball)
        moved = rows.delta + step * cosine_fade(progress, 0.002) * direction
        rows.delta = problem.distance.project(moved, ball)
        yield
    problem.evaluate(rows, rows.delta)


def hyperplane_distance(problem: Problem, rows: Rows, outcome: Outcome) -> Tensor:
    """Roughly how far the loss is from zero, if it were linear."""
    ball = rows.ball.resized(torch.ones_like(rows.radius))
    direction = problem.distance.steepest(outcome.gradient, outcome.delta, ball)
    return (per_row(outcome.loss) / total(outcome.gradient * direction)).abs().nan_to_num(0, 0)


def widest_radius(problem: Problem, rows: Rows) -> Tensor:
    """That of the smallest ball around the box."""
    return per_row(problem.distance.size(torch.maximum(rows.high, -rows.low), rows.ball))


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    return problem.measure(rows, delta, differentiate)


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


LEAK = 0.02  # the weight of a margin where the goal is already met


def leaky_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin, but pixels and images that already meet the goal count for little."""
    return functional.leaky_relu(margin(scores, rows), LEAK)


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


class L1:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        # The answer shrinks every value by one threshold, which bisection finds.
        size, room = delta.abs(), room_towards(delta, ball)
        too_low = torch.zeros_like(ball.radius)
        enough = size.amax((1, 2, 3), keepdim=True) * (total(size.minimum(room)) > ball.radius)
        for _ in range(24):
            middle = (too_low + enough) / 2
            inside = total((size - middle).relu_().clamp_(max=room)) <= ball.radius
            too_low, enough = too_low.where(inside, middle), middle.where(inside, enough)
        return delta.sign() * (size - enough).relu_().clamp_(max=room)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        # The best corner of ball and box: fill the values with the largest gradients first.
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        room = room_towards(-gradient, ball).flatten(1).gather(1, order)
        spent = (ball.radius.flatten(1) - room.cumsum(1) + room).relu().minimum(room)
        corner = torch.zeros_like(spent).scatter_(1, order, spent).view(gradient.shape)
        return -gradient.sign() * corner / total(corner).clamp(min=1e-20)


def room_towards(direction: Tensor, ball: Ball) -> Tensor:
    """How far from zero the box lets each value go in a direction."""
    return (direction > 0) * ball.high - (direction < 0) * ball.low


class Additive:
    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, 1 - x

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return x + delta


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


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


Space = Additive
Distance = L1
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


def label_met_clearly(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is met by more than rounding could undo, even at scores near zero."""
    own, rivals = own_and_rivals(scores, rows)
    rounding = ROUNDING * own.abs().maximum(scores.abs().sort(1).values[:, scores.shape[1] // 2])
    return (rows.sign * (own - rivals.amax(1)) < -rounding).float().flatten()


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


def keep_smallest_or_closest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Until the goal is met within a bound, keep the point there that meets most of it."""
    keep_smallest(problem, rows, outcome)
    if math.isfinite(problem.eps):
        inside = problem.distance.size(outcome.delta, rows.ball) <= problem.eps * BOUND_TOLERANCE
        closer = inside & (rows.met <= 0) & (outcome.met >= rows.met)
        rows.best = choose(closer, outcome.delta, rows.best)
        rows.met = choose(closer, outcome.met, rows.met)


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


def per_row(values: Tensor) -> Tensor:
    """One number for each row, shaped to scale a perturbation."""
    return values.view(-1, 1, 1, 1)


def cosine_fade(progress: float, last: float) -> float:
    """A factor that falls from one to `last` as progress goes from 0 to 1."""
    return last + (1 - last) * math.cos(progress * math.pi / 2) ** 2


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


# As generated, the lines above had the checksum bdf7d0f94a3b4276
