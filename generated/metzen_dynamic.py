"""Universal removal of classes from a segmentation (metzen-dynamic).

Threat model: segmentation; dynamic-target (remove [9]); universal; lp (eps 10/255, norm linf);
    white-box; training-data known; digital
Strategy: victim-model; training-data used; first-order
Objective: minimise, with one d, the mean over images x of: hellinger(F(x'), y), subject to size(d)
    <= eps
    where x' = clip(x + tile(d)) in [0, 1] and size(d) = ||d||_inf
    and y = the prediction for x, with the removed classes filled from the nearest other class
Source: Metzen et al. 2017, Universal Adversarial Perturbations Against Semantic Image Segmentation,
    arXiv:1704.05712
Differs: A bounded loss, Adam on a latent point, mirrored and shifted scenes, and images drawn by
    how much of the class they show.
Parameters: remove=(9,), eps=10/255, steps=1000, step=0.5, overshoot=2.0, inertia=0.9, batch_size=0,
    focus=0.5, share=0.9, tile=64, minibatch=1, emphasis=0.1, jitter=0.1, fooling_rate=0.8
Generated; do not edit. To regenerate: advgen generate '
    {specificity: {dynamic-target: {remove: [9]}}, attack: metzen-dynamic}'
"""

import argparse
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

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


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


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


def clip(images: Tensor) -> Tensor:
    """Into [0, 1]. Unlike `clamp` in some versions of torch, it keeps the gradient at 0 and 1."""
    clipped = images.detach().clamp(0, 1)
    return torch.where(clipped == images, images, clipped)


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


class Linf:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.minimum(rows.radius).maximum(-rows.radius).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        return gradient.sign().neg_()


Space = Strips
Distance = Linf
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


@dataclass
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


@dataclass(kw_only=True)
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

    def measure_images(self, row: Rows, images: Rows, judge: Any = None) -> Rows:
        """The outcome of one row on each of some images."""
        count = len(images.index)
        spread = {
            name: column.expand(count, *column.shape[1:]) for name, column in vars(row).items()
        }
        return self.model.in_chunks(judge or self.judge, Rows(**spread | vars(images)))

    def measure(self, rows: Rows, delta: Tensor, judge: Any = None) -> Rows:
        rows = Rows(**vars(rows) | {"delta": delta})
        means = [self.mean_outcome(rows[row : row + 1], judge) for row in range(len(delta))]
        outcome = Rows(**{name: torch.stack([mean[name] for mean in means]) for name in means[0]})
        outcome.met, outcome.delta = outcome.met - self.fooling_rate + 1e-6, delta
        return outcome

    def mean_outcome(self, row: Rows, judge: Any) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        count = 0
        for images in self.feed.batches(self):
            more = self.sum_outcome(row, images, judge)
            sums = {name: column + sums.get(name, 0) for name, column in more.items()}
            count += len(images.index)
        return {name: column / count for name, column in sums.items()}

    def sum_outcome(self, row: Rows, images: Rows, judge: Any) -> dict[str, Tensor]:
        outcome = self.measure_images(row, images, judge)
        outcome.met = (outcome.met > 0).float()
        return {name: column.sum(0) for name, column in vars(outcome).items()}

    def book(self, passes: int) -> None:
        self.model.queries += passes
        self.model.passes += passes

    def solve(self, optimizer: Optimizer) -> Any:
        def fed(problem: Problem, rows: Rows) -> Iterator[None]:
            for _ in optimizer(problem, rows):
                self.feed.advance(self)
                yield

        low, high = self.space.bounds(self.x[:1].to(self.model.like.device).float())
        row = Rows(low=low, high=high)
        # Book two passes for each image's target and final score, so that a limit leaves them.
        self.book(2)
        row.delta = self.search(row, fed).delta
        self.book(-2)
        success = torch.zeros_like(self.model.queries, dtype=torch.bool)
        with suppress(BudgetSpent):
            for images in WholeSet().batches(self):
                success[images.index] = self.measure_images(row, images).met > 0
        counts = self.model.queries.cpu(), self.model.passes.cpu()
        return SharedResult(row.delta, success.cpu(), *counts, self.space, self.x)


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


def among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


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


def shares(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def towards(labels: Tensor, weight: Tensor) -> Rows:
    return Rows(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def editing(labels: Tensor, edited: Tensor, focus: float) -> Rows:
    """Towards an edited prediction. However few the edited pixels are, they weigh `focus`."""
    weight = shares(focus * shares(edited) + (1 - focus) * shares(~edited))
    return Rows(**vars(towards(labels, weight)), edited=edited)


def remove_regions(
    problem: Problem, rows: Rows, *, remove: Sequence[int], focus: float = 0.5
) -> Rows:
    """Towards the prediction with some classes painted over by the nearest other class."""
    before = problem.predict(rows)
    gone = among(before, remove)
    filled = torch.stack(list(map(nearest_label, before, ~gone, gone)))
    # An image that shows nothing else has no neighbour to fill from.
    other = min(set(range(len(remove) + 1)) - set(remove))
    return editing(filled.masked_fill(among(filled, remove), other), gone, focus)


def specificity(problem: Problem, rows: Rows, images: Tensor) -> Rows:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Rows(loss=loss, met=problem.criterion(scores.detach(), rows))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def hellinger(scores: Tensor, rows: Rows) -> Tensor:
    """2 - 2 sqrt(p) for the probability p of the goal: flat where it is won or hopeless."""
    return 2 - 2 * (functional.logsigmoid(-log_odds(scores, rows)) / 2).exp()


def pixels_met(scores: Tensor, rows: Rows, *, share: float = 0.9) -> Tensor:
    """Above zero once more than `share` of the pixels, by weight, meet the goal."""
    top = scores.max(1)
    hit = ((top.indices == rows.labels) == (rows.sign < 0)) & top.values.isfinite()
    lost = (rows.weight * ~hit).sum((1, 2))
    return torch.where(rows.weight.flatten(1).any(1), 1 - lost / (1 - share), -1)


def keep_last(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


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
            following = ["x"] if hasattr(images, "fixed") else ["x", "labels", "weight", "sign"]
            yield Rows(
                **vars(images) | {name: self.moved(vars(images)[name]) for name in following}
            )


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


class Pooled(Minibatches):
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
        images.weight = shares(1 + edited * max(self.emphasis / mean_share - 1, 0))
        return images


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-37)
    return vector / total(vector.square()).sqrt().clamp(min=1)


def latent_adam(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 1000,
    step: float = 0.5,
    overshoot: float = 2.0,
    inertia: float = 0.9,
) -> Iterator[None]:
    """Adam on a point that may lie beyond the ball, whose projection is the perturbation.

    A value that many gradients have pushed to the rim stays there when a single one disagrees.
    """
    project = problem.distance.project
    rows.latent = start(problem, rows)
    rows.mean, rows.variance = torch.zeros_like(rows.latent), torch.zeros_like(rows.latent)
    # How far each value can go if all go equally far.
    rows.reach = rows.radius / problem.distance.size(torch.ones_like(rows.low), rows).view(
        -1, 1, 1, 1
    )
    for count, progress in enumerate(problem.model.schedule(steps), 1):
        rows.delta = project(rows.latent, rows)
        gradient = unit(problem.evaluate(rows, rows.delta, estimator).gradient)
        rows.mean.lerp_(gradient, 1 - inertia)
        rows.variance.lerp_(gradient.square_(), 0.01)
        spread = (rows.variance / (1 - 0.99**count)).sqrt_().add_(1e-12)
        length = step * math.cos(progress * math.pi / 2) ** 2 / (1 - inertia**count)
        moved = rows.latent - length * rows.reach * rows.mean / spread
        rows.latent = overshoot * project(moved / overshoot, rows)
        yield
    problem.evaluate(rows, project(rows.latent, rows))


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def differentiate(problem: Problem, rows: Rows) -> Rows:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.judge(rows)
        (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta)
    return Rows(
        loss=outcome.loss.detach(), met=outcome.met, gradient=gradient.nan_to_num(0, 1e9, -1e9)
    )


def balanced_backprop(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    """Each image's gradient has length one, so that no image outvotes the others."""

    def normalised(rows: Rows) -> Rows:
        outcome = differentiate(problem, rows)
        outcome.gradient = unit(outcome.gradient)
        return outcome

    return problem.measure(rows, delta, normalised)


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
    x: Any,  # a tensor, or anything with a length that a slice or indices turn into one
    y: Any = None,
    *,
    seed: int = 0,
    remove: Sequence[int] = (9,),  # the classes that are to vanish
    eps: float = 10 / 255,  # the bound on the distance; images are in [0, 1]
    steps: int = 1000,  # of the optimiser
    step: float = 0.5,  # the step size, as a share of eps
    overshoot: float = 2.0,  # how many radii the latent point may go
    inertia: float = 0.9,  # the decay of Adam's mean
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    focus: float = 0.5,  # the weight of the edited pixels, against the rest
    share: float = 0.9,  # of the pixels, by weight, that success takes
    tile: int = 64,  # the side of the tile in pixels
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
            model=Model(
                network=model,
                x=x,
                reader=partial(upsampled, reader=ClassScores()),
                batch_size=batch_size,
            ),
            target=partial(remove_regions, remove=remove, focus=focus),
            objective=specificity,
            loss=hellinger,
            criterion=partial(pixels_met, share=share),
            space=Strips(tile=tile),
            distance=Linf(),
            keeper=keep_last,
            eps=eps,
            feed=Jittered(feed=Pooled(minibatch=minibatch, emphasis=emphasis), jitter=jitter),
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


if __name__ == "__main__":
    main(attack)
