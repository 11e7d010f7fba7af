"""Adversarial patch, in simulation (adversarial-patch).

Threat model: classification; static-target (target 0); universal; lp (eps 1.0, norm linf);
    white-box; surrogate-data known; physical (rotation 10.0, scale 0.1, translation 0.05,
    perspective 0.1, lighting 0.1, blur 0.6, noise 0.02); spatial (area 0.1)
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, with one d, the mean over images x of: the mean over simulated views of x' of
    hinge(F(x'), y), with the patch anywhere + printability * distance to the palette + smoothness *
    variation(x'), subject to size(d) <= eps
    where x' = 1/2 + d inside the region, else x, in [0, 1] and size(d) = ||d||_inf and y = the
    target class
Source: Brown et al. 2017, Adversarial Patch, arXiv:1712.09665
Differs: A square patch and sign steps with momentum; it adds a camera and terms for printing.
Parameters: eps=1.0, target=0, area=0.1, decay=0.8, steps=400, step=0.1, anneal=0.95,
    view_noise=0.02, view_blur=0.6, view_lighting=0.1, view_rotation=10.0, view_scale=0.1,
    view_translation=0.05, view_perspective=0.1, patch_rotation=20.0, patch_scale=0.2,
    printability=1.0, smoothness=0.5, palette=(), confidence=3.0, mask=None, boxes=(), batch_size=0,
    minibatch=32, fooling_rate=0.8
This file is yours to edit. To regenerate: advgen generate adversarial-patch
"""

from __future__ import annotations

import itertools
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
    eps: float = 1.0,  # the bound on the distance; images are in [0, 1]
    target: int | Sequence[int] | Tensor = 0,  # a class, one for each image, or a label map
    area: float = 0.1,  # the share of the image that a square region covers
    decay: float = 0.8,  # of the momentum, at each step
    steps: int = 400,  # of the optimiser
    step: float = 0.1,  # the step size, as a share of eps
    anneal: float = 0.95,  # the share of the step size lost by the end
    view_noise: float = 0.02,  # the deviation of the sensor's noise
    view_blur: float = 0.6,  # the largest deviation of the blur, in pixels
    view_lighting: float = 0.1,  # the largest relative change of brightness
    view_rotation: float = 10.0,  # the largest turn of the camera, in degrees
    view_scale: float = 0.1,  # the largest relative zoom
    view_translation: float = 0.05,  # the largest move, as a share of the side
    view_perspective: float = 0.1,  # the largest relative change of depth at an edge
    patch_rotation: float = 20.0,  # the largest turn of the patch, in degrees
    patch_scale: float = 0.2,  # the largest relative change of the patch's side
    printability: float = 1.0,  # the weight of the distance to printable colours
    smoothness: float = 0.5,  # the weight of the total variation
    palette: Sequence[Sequence[float]] = (),  # the colours that the printer can make
    confidence: float = 3.0,  # the margin in the scores that success takes
    mask: Tensor | None = None,  # pixels may change where it is not zero
    boxes: Sequence[Sequence[int]] = (),  # each: top, left, height, width
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    minibatch: int = 32,  # images in one step
    fooling_rate: float = 0.8,  # the share of images on which the goal must be met
) -> SharedResult:
    """Fit one perturbation on x. The result's `apply` puts it on other images."""
    with borrowed(seed, model):
        problem = SharedProblem(
            x=x,
            y=y,
            eps=eps,
            target=partial(static_class, target=target),
            objective=partial(
                printable,
                objective=partial(
                    placed_anywhere,
                    objective=partial(
                        from_any_viewpoint,
                        objective=partial(
                            in_any_light,
                            objective=partial(
                                out_of_focus,
                                objective=partial(
                                    with_sensor_noise,
                                    objective=weighted_loss,
                                    view_noise=view_noise,
                                ),
                                view_blur=view_blur,
                            ),
                            view_lighting=view_lighting,
                        ),
                        view_rotation=view_rotation,
                        view_scale=view_scale,
                        view_translation=view_translation,
                        view_perspective=view_perspective,
                    ),
                    area=area,
                    patch_rotation=patch_rotation,
                    patch_scale=patch_scale,
                ),
                printability=printability,
                smoothness=smoothness,
                palette=palette,
            ),
            loss=partial(hinge, confidence=confidence),
            criterion=partial(met_with_confidence, criterion=label_met, confidence=confidence),
            space=Confined(space=Opaque(), mask=mask, boxes=boxes, area=area),
            distance=Linf(),
            keeper=keep_last,
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
            feed=Minibatches(minibatch=minibatch),
            fooling_rate=fooling_rate,
        )
        optimizer = partial(
            descend,
            start=clean_start,
            estimator=Momentum(estimator=backprop, decay=decay),
            steps=steps,
            step=step,
            anneal=anneal,
        )
        return problem.solve(optimizer)


def apply(
    x: Tensor,
    delta: Tensor,
    *,
    area: float = 0.1,  # the share of the image that a square region covers
    mask: Tensor | None = None,  # pixels may change where it is not zero
    boxes: Sequence[Sequence[int]] = (),  # each: top, left, height, width
) -> Tensor:
    """Put the `delta` of an earlier result on other images."""
    space = Confined(space=Opaque(), mask=mask, boxes=boxes, area=area)
    return space.render(x.float(), delta.to(x.device).expand(len(x), -1, -1, -1))


def descend(
    problem: Problem, rows: Rows, *, start: Start, estimator: Estimator,
    steps: int = 40, step: float = 0.25, anneal: float = 0.0,
) -> Iterator[None]:  # fmt: skip
    """Projected steepest descent, in steps of `step` radii that lose the share `anneal`."""
    rows.delta = start(problem, rows)
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        length = rows.radius * step * (1 - anneal * math.sin(progress * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, rows.delta, rows.ball)
        rows.delta = problem.distance.project(rows.delta.addcmul(length, direction), rows.ball)
        yield  # here the images that are finished leave `rows`
    problem.evaluate(rows, rows.delta)


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


class Momentum:
    """A running sum of gradients, each scaled to the same mean size."""

    def __init__(self, *, estimator: Estimator, decay: float = 1.0) -> None:
        self.estimator, self.decay = estimator, decay

    def __call__(self, problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
        outcome = self.estimator(problem, rows, delta)
        outcome.gradient = self.velocity_after(rows, outcome.gradient)
        return outcome

    def velocity_after(self, rows: Rows, gradient: Tensor) -> Tensor:
        velocity = rows.state_of(self, lambda: Column(values=torch.zeros_like(gradient)))
        size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=TINY)
        velocity.values = gradient / size + self.decay * velocity.values
        return velocity.values


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    return problem.measure(rows, delta, differentiate)


def differentiate(problem: Problem, rows: Rows) -> Outcome:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.objective(problem, rows, problem.space.render(rows.x, rows.delta))
        gradient = torch.autograd.grad(outcome.loss.sum(), rows.delta)[0].nan_to_num(0, HUGE, -HUGE)
    return Outcome(loss=outcome.loss.detach(), met=outcome.met, gradient=gradient)


def printable(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    printability: float = 1.0,
    smoothness: float = 0.5,
    palette: Sequence[Sequence[float]] = (),
) -> Outcome:
    """Adds, over the changed pixels, the way to a printable colour and to the next pixel's.

    Without a palette, anything but the darkest and the brightest twentieth counts as printable.
    """
    if palette and len(palette[0]) != images.shape[1]:
        raise ValueError(f"a colour of the palette needs {images.shape[1]} values, as a pixel has")
    nearest = images.detach().clamp(0.05, 0.95)
    if palette:
        inks, pixels = images.new_tensor(palette), images.detach().movedim(1, 3)
        nearest = inks[(2 * pixels @ inks.T - inks.square().sum(1)).argmax(3)].movedim(3, 1)
    changed = (images != rows.x).any(1, keepdim=True)
    cost = printability * ((images - nearest).abs() * changed).sum((1, 2, 3))
    for values, inside in (images, changed), (images.mT, changed.mT):
        steps = values.diff().abs() * (inside[..., 1:] & inside[..., :-1])
        cost = cost + smoothness * steps.sum((1, 2, 3))
    outcome = objective(problem, rows, images)
    outcome.loss = outcome.loss + cost / (images.shape[1] * changed.sum((1, 2, 3))).clamp(min=1)
    return outcome


def placed_anywhere(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    area: float = 0.1,
    patch_rotation: float = 20.0,
    patch_scale: float = 0.2,
) -> Outcome:
    """The patch is lifted from the centre and put down elsewhere, turned and scaled."""
    square, draws = central_square(images, area), view_draws(rows, 4, 1, 1)
    zoom = 1 + patch_scale * draws[:, :1]
    free = (images.new_tensor(images.shape[2:]).view(2, 1, 1) - zoom * square[2]).relu() / 2
    places = affine_coordinates(images, patch_rotation * draws[:, 1:2], free * draws[:, 2:], zoom)
    layer = functional.pad(images, (0, 0, 0, 0, 0, 1), value=1) * box_mask(images, [square])
    layer = interpolate_on_black(layer, places)
    return objective(problem, rows, clip(layer[:, :-1] + (1 - layer[:, -1:]) * rows.x))


def view_draws(rows: Rows, *shape: int) -> Tensor:
    """Uniform in [-1, 1]. A fixed view is drawn once for all rows, however they are batched."""
    if rows.has_fixed_view:
        return (2 * torch.rand(shape, device="cpu") - 1).to(rows.x).expand(len(rows.x), *shape)
    return rows.x.new_empty(len(rows.x), *shape).uniform_(-1, 1)


def central_square(x: Tensor, area: float) -> tuple[int, int, int, int]:
    """Top, left, height and width of the largest one within that share of the image."""
    height, width = x.shape[2:]
    side = max(1, min(math.isqrt(int(area * height * width + 1e-6)), height, width))
    return (height - side) // 2, (width - side) // 2, side, side


def box_mask(x: Tensor, boxes: Sequence[Sequence[int]]) -> Tensor:
    inside = x.new_zeros(x.shape[2:], dtype=torch.bool)
    for top, left, height, width in boxes:
        if top + height > x.shape[2] or left + width > x.shape[3]:
            raise ValueError(f"a box reaches beyond the images, which are {tuple(x.shape[2:])}")
        inside[top : top + height, left : left + width] = True
    return inside


def from_any_viewpoint(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    view_rotation: float = 10.0,
    view_scale: float = 0.1,
    view_translation: float = 0.05,
    view_perspective: float = 0.1,
) -> Outcome:
    """The camera is turned, nearer or farther, off centre and at a slant."""
    sides, draws = images.new_tensor(images.shape[2:]).view(2, 1, 1), view_draws(rows, 6, 1, 1)
    angle, offset = view_rotation * draws[:, :1], view_translation * sides * draws[:, 1:3]
    centre = (sides - 1) / 2
    flat = affine_coordinates(images, angle, offset, 1 + view_scale * draws[:, 3:4]) - centre
    depth = 1 + view_perspective * (draws[:, 4:] * 2 * flat / sides).sum(1, keepdim=True)
    places = centre + flat / depth.clamp(min=0.1)
    return objective(problem, with_moved_labels(rows, places), clip(interpolate_at(images, places)))


def in_any_light(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    view_lighting: float = 0.1,
) -> Outcome:
    """A gain, and half as much of an offset and of a gain for each channel."""
    draws = view_lighting * view_draws(rows, 2 + images.shape[1], 1, 1)
    lit = images * (1 + draws[:, :1] + draws[:, 2:] / 2) + draws[:, 1:2] / 2
    return objective(problem, rows, clip(lit))


def out_of_focus(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, view_blur: float = 0.6
) -> Outcome:
    """A Gaussian blur, whose deviation is up to `view_blur` pixels."""
    deviation = (view_blur * view_draws(rows, 1, 1, 1).abs()).clamp(min=0.01)
    reach = int(3 * view_blur + 1)
    apart = torch.arange(-reach, reach + 1, device=images.device)
    taps = (-0.5 * (apart / deviation).square()).softmax(3).split(1, 3)
    for _ in range(2):
        padded, blurred = functional.pad(images, (reach, reach, 0, 0), "replicate"), 0 * taps[0]
        for start, tap in enumerate(taps):
            blurred = blurred + tap * padded[..., start : start + images.shape[3]]
        images = blurred.mT
    return objective(problem, rows, clip(images))


def with_sensor_noise(
    problem: Problem, rows: Rows, images: Tensor, *, objective: Objective, view_noise: float = 0.02
) -> Outcome:
    normal = 2**0.5 * (0.999999 * view_draws(rows, *images.shape[1:])).erfinv()
    return objective(problem, rows, clip(images + view_noise * normal))


def weighted_loss(problem: Problem, rows: Rows, images: Tensor) -> Outcome:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Outcome(loss=loss, met=problem.criterion(scores.detach(), rows))


def hinge(scores: Tensor, rows: Rows, *, confidence: float = 0.0) -> Tensor:
    """The margin, until the goal is met with some confidence."""
    return (margin(scores, rows) + confidence).relu()


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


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


class Confined:
    """Another space, inside a region only: a mask, some boxes, or a square at the centre."""

    def __init__(
        self,
        *,
        space: Space,
        mask: Tensor | None = None,
        boxes: Sequence[Sequence[int]] = (),
        area: float = 0.1,
    ) -> None:
        self.space, self.mask, self.boxes, self.area = space, mask, boxes, area

    def region(self, x: Tensor) -> Tensor:
        if self.mask is None:
            return box_mask(x, self.boxes or [central_square(x, self.area)])
        if self.mask.shape != x.shape[2:]:
            raise ValueError(f"the mask is {tuple(self.mask.shape)}, not {tuple(x.shape[2:])}")
        self.mask = self.mask.to(x.device)
        return self.mask != 0

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Zero outside, so that no step and no part of a norm is spent there."""
        low, high = self.space.bounds(x)
        inside = self.region(x) if low.shape[2:] == x.shape[2:] else 1
        return low * inside, high * inside

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return self.space.render(x, delta).where(self.region(x), x)


class Opaque:
    """Paint that hides what is below it, and so looks the same on every image. Zero is grey."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return torch.full_like(x, -0.5), torch.full_like(x, 0.5)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return 0.5 + delta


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


class Space(Protocol):
    """What a perturbation is, and how it changes an image. Zero changes nothing."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest perturbation of each image, which also give its shape."""

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        """The perturbed images."""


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


Feed = Minibatches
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


def towards(labels: Tensor, weight: Tensor) -> Goal:
    return Goal(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def chosen_classes(problem: Problem, rows: Rows, target: int | Sequence[int] | Tensor) -> Tensor:
    """The labels (N, 1, 1) for a target that is one class, or a class for each image."""
    classes = torch.as_tensor(target, device=rows.x.device).long().flatten()
    if len(classes) not in (1, len(problem.x)):
        raise ValueError(f"the target has {len(classes)} classes for {len(problem.x)} images")
    return classes.expand(len(problem.x))[rows.index].view(-1, 1, 1)


def static_class(problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor) -> Goal:
    """Towards one class, or towards a class for each image."""
    labels = chosen_classes(problem, rows, target)
    return towards(labels, torch.ones_like(labels, dtype=torch.float32))


def interpolate_at(table: Tensor, places: Tensor) -> Tensor:
    """A table (N, C, *sides), interpolated linearly at places (N, len(sides), H, W).

    Unlike `grid_sample`, it is exact at whole places and has second derivatives.
    """
    axes: list[list[tuple[Tensor, Tensor]]] = []
    for place, side in zip(places.flatten(2).split(1, 1), table.shape[2:], strict=True):
        inside = place.where((place >= 0) & (place <= side - 1), place.detach().clamp(0, side - 1))
        below = inside.detach().long().clamp(0, max(side - 2, 0))
        stride = table.shape[3 + len(axes) :].numel()
        above = (below + 1).clamp(max=side - 1)
        axes.append([(below * stride, 1 - (inside - below)), (above * stride, inside - below)])
    values, found = table.flatten(2), table.new_zeros(())
    for corner in itertools.product(*axes):
        index, weight = corner[0]
        for offset, share in corner[1:]:
            index, weight = index + offset, weight * share
        found = found + weight * values.gather(2, index.expand(*table.shape[:2], -1))
    return found.unflatten(2, places.shape[2:])


def interpolate_on_black(images: Tensor, places: Tensor) -> Tensor:
    return interpolate_at(functional.pad(images, (1, 1, 1, 1)), places + 1)


def pixel_coordinates(images: Tensor) -> Tensor:
    """The row and the column of each pixel: (1, 2, H, W)."""
    spans = [torch.arange(side, device=images.device) for side in images.shape[2:]]
    return torch.stack(torch.meshgrid(spans, indexing="ij"))[None].to(images.dtype)


def affine_coordinates(
    images: Tensor, angle: Tensor, offset: Tensor, zoom: Tensor | float
) -> Tensor:
    """Where each pixel comes from, after a turn and a zoom about the centre and then a move."""
    places = pixel_coordinates(images)
    centre = places[:, :, -1:, -1:] / 2
    down, right = ((places - centre - offset) / zoom).split(1, 1)
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    return centre + torch.cat([cos * down + sin * right, cos * right - sin * down], 1)


def clip(images: Tensor) -> Tensor:
    """Into [0, 1]. Unlike `clamp` in some versions of torch, it keeps the gradient at 0 and 1."""
    clipped = images.detach().clamp(0, 1)
    return torch.where(clipped == images, images, clipped)


def normalised_weights(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def with_moved_labels(rows: Rows, places: Tensor) -> Rows:
    """The rows with any maps moved like the scene. What enters the frame weighs nothing."""
    height, width = places.shape[2:]
    shape = len(places), height, width
    maps = {name: column for name, column in rows.columns().items() if column.shape == shape}
    if not maps:
        return rows
    down, right = places.round().long().unbind(1)
    inside = (down >= 0) & (down < height) & (right >= 0) & (right < width)
    source = (inside * (down * width + right)).flatten(1)
    moved: dict[str, Any] = {
        name: column.flatten(1).gather(1, source).view(shape) for name, column in maps.items()
    }
    moved["weight"] = normalised_weights(moved["weight"] * inside)
    return replace(rows, **moved)


def handicapped(scores: Tensor, rows: Rows, amount: float) -> Tensor:
    """The scores, with the label's moved against the adversary by `amount`."""
    if not amount:
        return scores
    shift = (amount * rows.sign).expand(rows.labels.shape)
    return scores.scatter_add(1, rows.labels[:, None], shift[:, None])


def met_with_confidence(
    scores: Tensor, rows: Rows, *, criterion: Loss, confidence: float = 0.0
) -> Tensor:
    """Another criterion, which has to hold by the confidence that the loss asks for."""
    return criterion(handicapped(scores, rows, confidence), rows)


ROUNDING = 1e-5  # the relative error of a score that a success has to survive


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -ROUNDING * own.abs()).float().flatten()


def keep_last(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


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


Start = Callable[["Problem", Rows], Tensor]


@record
class Column(Table):
    """The state of a block that needs only one tensor."""

    values: Tensor


TINY = 1e-37  # the least divisor: near the smallest normal float32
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


# As generated, the lines above had the checksum 3cc1fab13bc16d6d
