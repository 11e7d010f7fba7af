"""Data-free universal perturbation (gd-uap).

Threat model: classification; untargeted; universal; lp (eps 10/255, norm linf); white-box;
    surrogate-data known; digital
Strategy: victim-model; no-data used; first-order
Objective: minimise, with one d, the mean over images x of: -sum over layers l of log ||l(x')||_2,
    subject to size(d) <= eps
    where x' = clip(x + d) in [0, 1] and size(d) = ||d||_inf
    and y = the true label, to be left
Source: Mopuri et al. 2018, Generalizable Data-free Objective for Crafting Universal Adversarial
    Perturbations, arXiv:1801.08092
Differs: Smooth random images as the prior, and an annealed step in place of rescaling.
Parameters: eps=10/255, steps=200, step=0.5, overshoot=2.0, inertia=0.9, batch_size=0,
    confidence=0.0, minibatch=1, fooling_rate=0.8
Generated; do not edit. To regenerate: advgen generate gd-uap
"""

import argparse
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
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


class Overlay:
    """A perturbation that is the same for every image, so the sum has to be clipped."""

    def bounds(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return -torch.ones_like(x), torch.ones_like(x)

    def render(self, x: Tensor, delta: Tensor) -> Tensor:
        return clip(x + delta)


class Linf:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.minimum(rows.radius).maximum(-rows.radius).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        return gradient.sign().neg_()


Space = Overlay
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


class Synthetic(Minibatches):
    """Smooth random colours with some grain. Of the attack's images it takes only the shape."""

    def next_images(self, problem: Problem) -> Rows:
        count, (channels, *size) = min(self.minibatch, len(problem.x)), problem.x[0].shape
        cells = int(torch.randint(2, 17, (), device="cpu"))
        coarse = torch.rand(count, channels, cells, cells, device=problem.model.like.device)
        x = functional.interpolate(coarse, size, mode="bilinear")
        x = (x + 0.05 * torch.rand((), device="cpu") * torch.randn_like(x)).clamp(0, 1)
        # Passes are booked on the attack's images in turn, and the targets are the predictions.
        index = problem.model.passes.argsort(stable=True)[:count]
        images = Rows(x=x, index=index)
        return Rows(**vars(images), **vars(problem.target(replace(problem, y=None), images)))


PREDICTION_CACHE_PIXELS = 2**24
Feed = Synthetic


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


def untargeted(problem: Problem, rows: Rows) -> Rows:
    """Away from the true labels; without any, away from the clean prediction."""
    y = problem.predict(rows) if problem.y is None else problem.y[rows.index.cpu()]
    labels = y.to(rows.index).reshape(len(y), *(y.shape[-2:] if y.ndim > 2 else (1, 1)))
    ones = torch.ones_like(labels, dtype=torch.float32)
    return Rows(labels=labels, sign=ones, weight=ones)


def overfired(problem: Problem, rows: Rows, images: Tensor, *, objective: Objective) -> Rows:
    """GD-UAP: the loss is the negative log of the product of all layers' activation norms."""
    logs: list[Tensor] = []

    def record(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d | nn.Linear):
            # A copy, because the next layer may work in place.
            values = output.to(torch.float32, copy=True).reshape(len(images), -1)
            logs.append((values.square().sum(1) + 1e-12).log() / 2)

    with nn.modules.module.register_module_forward_hook(record):
        outcome = objective(problem, rows, images)
    if not logs:
        raise ValueError("the activation objective found no convolution or linear layer")
    outcome.loss = -torch.stack(logs).sum(0)
    return outcome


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


def hinge(scores: Tensor, rows: Rows, *, confidence: float = 0.0) -> Tensor:
    """The margin, until the goal is met with some confidence."""
    return (margin(scores, rows) + confidence).relu()


def handicapped(scores: Tensor, rows: Rows, amount: float) -> Tensor:
    """The scores, with the label's moved against the adversary by `amount`."""
    if not amount:
        return scores
    shift = (amount * rows.sign).expand(rows.labels.shape)
    return scores.scatter_add(1, rows.labels[:, None], shift[:, None])


def met_with_confidence(
    scores: Tensor, rows: Rows, *, criterion: Callable[..., Tensor], confidence: float = 0.0
) -> Tensor:
    """Another criterion, which has to hold by the confidence that the loss asks for."""
    return criterion(handicapped(scores, rows, confidence), rows)


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def keep_last(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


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


def random_start(problem: Problem, rows: Rows) -> Tensor:
    direction = problem.distance.steepest(torch.randn_like(rows.low), rows.best, rows)
    return problem.distance.project(rows.radius * torch.rand_like(rows.low) * direction, rows)


def differentiate(problem: Problem, rows: Rows) -> Rows:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.judge(rows)
        (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta)
    return Rows(
        loss=outcome.loss.detach(), met=outcome.met, gradient=gradient.nan_to_num(0, 1e9, -1e9)
    )


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    return problem.measure(rows, delta, lambda chunk: differentiate(problem, chunk))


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
    eps: float = 10 / 255,  # the bound on the distance; images are in [0, 1]
    steps: int = 200,  # of the optimiser
    step: float = 0.5,  # the step size, as a share of eps
    overshoot: float = 2.0,  # how many radii the latent point may go
    inertia: float = 0.9,  # the decay of Adam's mean
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    confidence: float = 0.0,  # the margin in the scores that success takes
    minibatch: int = 1,  # images in one step
    fooling_rate: float = 0.8,  # the share of images on which the goal must be met
) -> SharedResult:
    """Fit one perturbation on x. The result's `apply` puts it on other images."""
    with borrowed(seed, model):
        problem = SharedProblem(
            x=x,
            y=y,
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
            target=untargeted,
            objective=partial(overfired, objective=specificity),
            loss=partial(hinge, confidence=confidence),
            criterion=partial(met_with_confidence, criterion=label_met, confidence=confidence),
            space=Overlay(),
            distance=Linf(),
            keeper=keep_last,
            eps=eps,
            feed=Synthetic(minibatch=minibatch),
            fooling_rate=fooling_rate,
        )
        optimizer = partial(
            latent_adam,
            start=random_start,
            estimator=backprop,
            steps=steps,
            step=step,
            overshoot=overshoot,
            inertia=inertia,
        )
        return problem.solve(optimizer)


def apply(
    x: Tensor,
    delta: Tensor,
) -> Tensor:
    """Put the `delta` of an earlier result on other images."""
    space = Overlay()
    return space.render(x.float(), delta.to(x.device).expand(len(x), -1, -1, -1))


if __name__ == "__main__":
    main(attack)
