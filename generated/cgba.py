"""Curvature-aware geometric black-box attack (cgba).

Threat model: classification; untargeted; individual; lp (eps min, norm l2); label-only;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: missed(F(x'), y), for the smallest size(d) that meets the
    goal
    where x' = x + d in [0, 1] and size(d) = ||d||_2
    and y = the true label, to be left
Source: Reza et al. 2023, CGBA: Curvature-aware Geometric Black-box Attack, arXiv:2308.03163
Differs: Its probes are smooth noise that gets finer with the queries, not a fixed band of cosines,
    and one bisection on the angle serves all goals.
Parameters: examples=None, steps=5000, draws=20, detail=1.0, outputs=1024, batch_size=0,
    eps=math.inf
Generated; do not edit. To regenerate: advgen generate cgba
"""

import argparse
import itertools
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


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


def plain_number(name: str, value: Any) -> float:
    """A Python number for an argument that may have come from NumPy or torch."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = math.nan
    if not number >= 0:
        raise ValueError(f"{name} must be one number that is not negative, not {value!r:.60}")
    return number


class Rows(SimpleNamespace):
    """A table of tensors, with one row for each perturbation that is being searched for."""

    def __getitem__(self, which: Any) -> "Rows":
        return Rows(**{name: column[which] for name, column in vars(self).items()})


class Model:
    """The only path to the network: it counts passes and splits the work to fit in memory."""

    def __init__(self, network: Any, x: Any, *, reader: Any, batch_size: int = 0) -> None:
        like = next(network.parameters(), x[:1]) if isinstance(network, nn.Module) else x[:1]
        self.network, self.reader, self.like = network, reader, like.new_empty(0)
        self.batch_size = batch_size or 1 + 2 ** (19 if like.is_cpu else 23) // x[0][0].numel()
        self.queries, self.passes = like.new_zeros(2, len(x), dtype=torch.long)
        self.outputs = 0  # the number of scores for a pixel, once the network has been asked

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        scores = self.reader(self.network, images.to(self.like, copy=True))
        self.outputs = scores.shape[1]
        self.queries.index_add_(0, index, torch.ones_like(index))
        self.passes.index_add_(0, index, torch.ones_like(index), alpha=1 + images.requires_grad)
        return scores

    def in_chunks(self, work: Callable[[Rows], Rows], rows: Rows) -> Rows:
        parts, start = [], 0
        while start < len(rows.index):
            try:
                parts.append(vars(work(rows[start : start + self.batch_size])))
                start += self.batch_size
            except torch.OutOfMemoryError:
                self.batch_size = min(self.batch_size, len(rows.index)) // 2
                if not self.batch_size:
                    raise
        return Rows(**{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def schedule(self, steps: int) -> Iterator[float]:
        """An optimiser's progress, from 0 towards 1, at each of its steps."""
        return (step / steps for step in range(int(steps)))


class Additive:
    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -x, 1 - x

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return x + delta


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return vector / total(vector.square()).sqrt().clamp(min=1)


class L2:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return torch.linalg.vector_norm(delta, dim=(1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        # The answer is clamp(t * delta). Its squared norm is concave in t**2, so Newton's method
        # approaches the right t from below and stays inside the ball.
        length = total(delta.square()).sqrt().clamp(min=1e-20)
        scale = (rows.radius / length).clamp(max=1)
        for _ in range(3):
            scaled = scale * delta
            squares = scaled.clamp(rows.low, rows.high).square_()
            free = total(squares * (squares >= scaled.square_())).clamp(min=1e-30)
            slack = (rows.radius**2 - total(squares)).relu()
            scale = (scale * (1 + slack / free).clamp(max=1e30).sqrt()).clamp(max=1)
        return (scale * delta).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        movable = ((gradient > 0) & (delta > rows.low)) | ((gradient < 0) & (delta < rows.high))
        return unit(-gradient * movable)


Space = Additive
Distance = L2
Loss = Callable[[Tensor, Rows], Tensor]
Target = Callable[["Problem", Rows], Rows]
Objective = Callable[["Problem", Rows, Tensor], Rows]
Estimator = Callable[["Problem", Rows, Tensor], Rows]
Keeper = Callable[["Problem", Rows, Rows], None]
Optimizer = Callable[["Problem", Rows], Iterator[None]]


@dataclass(kw_only=True)
class Problem:
    """Individual scope: each image gets a perturbation of its own."""

    x: Any
    y: Any
    model: Model
    target: Target
    objective: Objective
    loss: Loss
    criterion: Loss  # above 0 the goal is met; at 1 nothing is left to gain
    space: Space
    distance: Distance
    keeper: Keeper
    eps: float = math.inf

    def __post_init__(self) -> None:
        self.eps = plain_number("eps", self.eps)

    def load(self, index: Tensor) -> Rows:
        """Some images, on the model's device, with the labels to aim at."""
        x = self.x[index].to(self.model.like.device, torch.float32)
        if x.ndim != 4 or not 0 <= x.min() <= x.max() <= 1:
            raise ValueError("x must be NCHW in [0, 1]: divide by 255, and normalise in the model")
        rows = Rows(x=x, index=index.to(x.device))
        return Rows(**vars(rows), **vars(self.target(self, rows)))

    def predict(self, rows: Rows) -> Tensor:
        return self.model.in_chunks(lambda r: Rows(y=self.model(r.x, r.index).max(1)[1]), rows).y

    def judge(self, rows: Rows) -> Rows:
        return self.objective(self, rows, self.space.render(rows.x, rows.delta))

    def measure(self, rows: Rows, delta: Tensor, judge: Any = None) -> Rows:
        """The outcome (`loss`, `met`) of a perturbation."""
        outcome = self.model.in_chunks(judge or self.judge, Rows(**vars(rows) | {"delta": delta}))
        return Rows(**vars(outcome), delta=delta)

    def evaluate(self, rows: Rows, delta: Tensor, estimator: Estimator | None = None) -> Rows:
        """Measure an admissible perturbation, and keep it where it is the best so far."""
        outcome = estimator(self, rows, delta) if estimator else self.measure(rows, delta)
        self.keeper(self, rows, outcome)
        return outcome

    def search(self, rows: Rows, optimizer: Optimizer) -> Rows:
        """Each row's best point. Between two steps of the optimiser, finished rows are dropped."""
        rows.slot = torch.arange(len(rows.low), device=rows.low.device)
        rows.best, rows.done = torch.zeros_like(rows.low), rows.slot < 0
        rows.met = rows.low.new_full(rows.slot.shape, -math.inf)
        rows.radius = torch.full_like(rows.met, self.eps).view(-1, 1, 1, 1)
        delta, met = rows.best.clone(), rows.met.clone()
        for _ in optimizer(self, rows):
            if rows.done.any():
                if rows.done.all():
                    break
                delta[rows.slot], met[rows.slot] = rows.best, rows.met
                vars(rows).update(vars(rows[(~rows.done).nonzero()[:, 0]]))
        delta[rows.slot], met[rows.slot] = rows.best, rows.met
        return Rows(delta=delta, success=met > 0)

    def solve(self, optimizer: Optimizer) -> Rows:
        rows = self.load(torch.arange(len(self.x), device="cpu"))
        x, (rows.low, rows.high) = rows.x, self.space.bounds(rows.x)
        found = self.search(rows, optimizer)
        found.adversarial = self.space.render(x, found.delta)
        found.queries, found.passes = self.model.queries, self.model.passes
        return Rows(**{name: column.to(self.x.device) for name, column in vars(found).items()})


class WalkProblem(Problem):
    """Its result also says whether an image's walk `started`: some point met the goal, at any size.

    Where none did, a failure says nothing about how robust the image is.
    """

    def solve(self, optimizer: Optimizer) -> Rows:
        started, keeper = torch.zeros_like(self.model.queries, dtype=torch.bool), self.keeper

        def noting(problem: Problem, rows: Rows, outcome: Rows) -> None:
            started[rows.index] |= outcome.met > 0
            keeper(problem, rows, outcome)

        self.keeper = noting
        result = super().solve(optimizer)
        result.started = started.to(self.x.device)
        return result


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
        self.gives_probability: dict[int, bool] = {}  # by the id of the network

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
        is_clear = key in self.gives_probability or is_telling or not scores.frac().any()
        is_probability = self.gives_probability.setdefault(key, in_range)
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

    def __init__(self, *, outputs: int = 1024) -> None:
        super().__init__()
        self.outputs = outputs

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
            if scores[0, 0].numel() > 1:
                scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
            top, classes = scores.max(1, keepdim=True), scores.shape[1]
            labels = top.indices.masked_fill(top.values.isnan(), -1)
        else:
            size = images.shape[2:] if answer[0].numel() > 1 else (1, 1)
            labels, classes = answer.long().reshape(len(images), 1, *size), self.outputs
            if labels.max() >= classes:
                raise ValueError(f"the model gave the label {labels.max()}: set `outputs` above it")
        blank = images.new_zeros(len(images), classes, *labels.shape[2:], dtype=torch.float32)
        return blank.scatter_(1, labels.relu(), 1.0).masked_fill_(labels < 0, torch.nan)


def untargeted(problem: Problem, rows: Rows) -> Rows:
    """Away from the true labels; without any, away from the clean prediction."""
    y = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    labels = y.to(rows.index).reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Rows(labels=labels, sign=ones, weight=ones)


def specificity(problem: Problem, rows: Rows, images: Tensor) -> Rows:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Rows(loss=loss, met=problem.criterion(scores.detach(), rows))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def missed(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is not met: all that labels can tell."""
    return 1 - (margin(scores, rows) < 0).float()


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


def keep_smallest(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the smallest point within eps that meets the goal. With a bound, any such will do."""
    smallest = getattr(rows, "smallest", torch.full_like(rows.met, math.inf))
    size = problem.distance.size(outcome.delta, rows)
    better = (outcome.met > 0) & (size < smallest) & (size <= problem.eps * (1 + 1e-6))
    rows.smallest = choose(better, size, smallest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)
    rows.done = rows.smallest == 0 if math.isinf(problem.eps) else rows.met > 0


Origin = Callable[[Problem, Rows, int], Iterator[None]]


def walk_from(
    problem: Problem, rows: Rows, origin: Origin, walk: Iterator[None], steps: int
) -> Iterator[None]:
    """A first success, for at most a tenth of a long search; then an endless walk, cut short."""
    tries = max(steps // 10, min(steps // 2, 30), 1)
    return itertools.islice(itertools.chain(origin(problem, rows, tries), walk), int(steps) + 1)


def size_of(problem: Problem, rows: Rows) -> Tensor:
    return problem.distance.size(rows.delta, rows).view(-1, 1, 1, 1)


def with_radius(rows: Rows, radius: Tensor) -> Rows:
    return Rows(**vars(rows) | {"radius": radius})


def move_if_met(problem: Problem, rows: Rows, trial: Tensor) -> Tensor:
    """Move the rows whose trial meets the goal there, and say which they are: (N, 1, 1, 1)."""
    outcome = problem.evaluate(rows, trial.clamp(rows.low, rows.high))
    rows.delta = choose(outcome.met > 0, outcome.delta, rows.delta)
    return outcome.met.view(-1, 1, 1, 1) > 0


def back_to_boundary(problem: Problem, rows: Rows, least: Tensor) -> Iterator[None]:
    """Bisect on the radius, from `least` up, of the ball onto which `rows.delta` is projected."""
    rows.pivot, rows.inner, rows.outer = rows.delta, least, size_of(problem, rows)
    for _ in range(7):
        middle = (rows.inner + rows.outer) / 2
        trial = problem.distance.project(rows.pivot, with_radius(rows, middle))
        hit = move_if_met(problem, rows, trial)
        rows.inner, rows.outer = rows.inner.where(hit, middle), middle.where(hit, rows.outer)
        yield


def euclidean(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)


def on_semicircle(delta: Tensor, side: Tensor, angle: Tensor) -> Tensor:
    """A point of the circle whose diameter is `delta`: the wider the angle, the shorter it is."""
    return angle.cos() * (angle.cos() * delta + angle.sin() * euclidean(delta) * side)


def sideways(vector: Tensor, axis: Tensor) -> Tensor:
    """The unit vector along the part of `vector` that is at right angles to `axis`."""
    axis = unit(axis)
    return unit(vector - total(vector * axis) * axis)


def grid_noise(like: Tensor, cells: int) -> Tensor:
    """Gaussian noise on a grid of at most `cells` by `cells`, interpolated to full size."""
    count, channels, height, width = like.shape
    coarse = like.new_empty(count, channels, min(cells, height), min(cells, width)).normal_()
    return functional.interpolate(coarse, (height, width), mode="bilinear")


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


def boundary_normal(
    problem: Problem, rows: Rows, asked: int, draws: int, detail: float
) -> Iterator[None]:
    """Set `rows.normal`: at right angles to `rows.delta`, the way in which success lies."""
    rows.normal, rows.drift = torch.zeros_like(rows.delta), torch.zeros_like(rows.delta)
    rows.votes = torch.zeros_like(rows.radius)
    for _ in range(draws):
        noise = sideways(informative_noise(rows.delta, asked, detail), rows.delta)
        probe = rows.delta.addcmul(euclidean(rows.delta), noise, value=0.17)
        vote = 2.0 * (problem.evaluate(rows, probe.clamp_(rows.low, rows.high)).met > 0) - 1
        vote = vote.view(-1, 1, 1, 1)
        rows.normal.addcmul_(vote, noise)
        rows.drift += noise
        rows.votes += vote
        yield
    # Votes that lean one way say more about the distance to the boundary than about its normal.
    rows.normal -= rows.drift * rows.votes / (draws + 1)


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
        rows.angle, asked = torch.full_like(rows.radius, 0.5), 0
        for count in itertools.count(1):
            probes = math.ceil(draws * count**0.25)
            yield from boundary_normal(problem, rows, asked, probes, detail)
            rows.pivot, rows.side = rows.delta, sideways(rows.normal, rows.delta)
            rows.widest, rows.angle = (2 * rows.angle).clamp(0.1, 1.2), 0 * rows.angle
            for halvings in range(1, 6):
                angle = rows.angle + rows.widest / 2**halvings
                hit = move_if_met(problem, rows, on_semicircle(rows.pivot, rows.side, angle))
                rows.angle = angle.where(hit, rows.angle)
                yield
            asked += probes + 5

    return walk_from(problem, rows, origin, walk(), steps)


def nearest_success(
    problem: Problem, rows: Rows, tries: int, draw: Callable[[int], Tensor]
) -> Iterator[None]:
    """Shorten a success while it holds, else try a new draw at the length to beat.

    The rows that have none after `tries` are given up.
    """
    rows.found = rows.hit = torch.zeros_like(rows.radius, dtype=torch.bool)
    for count in range(tries):
        if count >= 30 and rows.found.all():
            break
        trial = choose(rows.hit, rows.delta, draw(count).clamp(rows.low, rows.high))
        scale = 0.8 * euclidean(rows.delta) / euclidean(trial).clamp(min=1e-20)
        rows.hit = move_if_met(problem, rows, trial * scale.clamp(max=1).where(rows.found, 1))
        rows.found = rows.found | rows.hit
        yield
    rows.done = ~rows.found.flatten()
    yield


def loud_noise(rows: Rows, count: int) -> Tensor:
    """From a few blotches to white noise, in turn."""
    return (rows.high - rows.low) * grid_noise(rows.low, (4, 8, 2, 16, 6, 2**16)[count % 6])


def by_promise(problem: Problem, rows: Rows, pool: Tensor) -> Tensor:
    """For each row, the indices of the pool: first by how well their labels suit, then nearest."""
    payers = rows.index[torch.arange(len(pool), device=pool.device) % len(rows.index)]
    predicted = problem.predict(Rows(x=pool, index=payers)).flatten(1)
    some = slice(None, None, 1 + predicted.shape[1] // 64)
    agreement = (rows.labels.flatten(1)[:, None, some] == predicted[:, some]).float().mean(2)
    apart = torch.cdist(rows.x.flatten(1), pool.flatten(1)) / pool[0].numel() ** 0.5
    return (rows.sign.flatten(1)[:, :1] * agreement + apart / 64).argsort(dim=1)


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
        rows.donors = by_promise(problem, rows, pool)[:, :tries]

    def draw(count: int) -> Tensor:
        turn, is_noise = divmod(count, 2)
        if is_noise or not is_in_pixels or turn >= len(pool):
            return loud_noise(rows, turn)
        return pool[rows.donors[:, turn]] - rows.x

    yield from nearest_success(problem, rows, tries, draw)


def main(attack: Callable[..., Any]) -> None:
    parser = argparse.ArgumentParser(description="Attack the (x, y) that torch.save put in DATA.")
    for name in "--model", "--data", "--out":
        parser.add_argument(name, required=True, help="module:factory" * (name == "--model"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    model = pkgutil.resolve_name(args.model)().to(args.device)
    result = attack(model, *torch.load(args.data, map_location="cpu", weights_only=True))
    torch.save(result.adversarial, args.out)
    print(f"The goal is met on {result.success.sum()} of {len(result.success)} images.")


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
    outputs: int = 1024,  # more than any label of a model that returns only labels
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    eps: float = math.inf,  # the bound on the distance; images are in [0, 1]
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = WalkProblem(
            x=x,
            y=y,
            model=Model(
                network=model,
                x=x,
                reader=PredictedLabels(outputs=outputs),
                batch_size=batch_size,
            ),
            target=untargeted,
            objective=specificity,
            loss=missed,
            criterion=label_met,
            space=Additive(),
            distance=L2(),
            keeper=keep_smallest,
            eps=eps,
        )
        optimizer = partial(
            semicircle_walk,
            origin=partial(from_images, examples=examples),
            steps=steps,
            draws=draws,
            detail=detail,
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
