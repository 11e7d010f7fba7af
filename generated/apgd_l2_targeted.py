"""Auto-PGD (apgd).

Threat model: classification; static-target (target 3); individual; lp (eps 0.5, norm l2);
    white-box; surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: log_odds(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_2
    and y = the target class
Source: Croce and Hein 2020, Reliable evaluation of adversarial robustness with an ensemble of
    diverse parameter-free attacks, arXiv:2003.01690
Differs: Under L1 it steps towards the best corner of the ball and the box.
Parameters: target=3, eps=0.5, steps=100, batch_size=0, early_exit=True
Generated; do not edit. To regenerate: advgen generate '
    {specificity: {static-target: {target: 3}}, imperceptibility: {
        lp: {eps: 0.5, norm: l2}}, attack: apgd}'
"""

import argparse
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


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


def towards(labels: Tensor, weight: Tensor) -> Rows:
    return Rows(labels=labels, sign=-weight.new_ones(len(labels), 1, 1), weight=weight)


def static_class(problem: Problem, rows: Rows, *, target: int | Sequence[int] | Tensor) -> Rows:
    """Towards one class, or towards a class for each image."""
    classes = torch.as_tensor(target, device=rows.x.device).long().flatten()
    if len(classes) not in (1, len(problem.x)):
        raise ValueError(f"the target has {len(classes)} classes for {len(problem.x)} images")
    labels = classes.expand(len(problem.x))[rows.index].view(-1, 1, 1)
    return towards(labels, torch.ones_like(labels, dtype=torch.float32))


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


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


def keep_strongest(problem: Problem, rows: Rows, outcome: Rows, *, early_exit: bool = True) -> None:
    """Keep the latest point that meets the goal best; a row that meets all of it is finished."""
    rows.best = choose(outcome.met >= rows.met, outcome.delta, rows.best)
    rows.met = torch.maximum(rows.met, outcome.met)
    rows.done = (rows.met >= 1) & early_exit


def auto_descend(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 100,
) -> Iterator[None]:
    """Auto-PGD: where the loss stalls at a checkpoint, halve the step and return to the best."""
    project = problem.distance.project
    rows.delta = rows.previous = rows.peak = start(problem, rows)
    rows.peak_gradient = torch.zeros_like(rows.delta)
    rows.loss = rows.peak_loss = rows.checked_loss = torch.full_like(rows.met, math.inf)
    rows.gains, rows.halved = torch.zeros_like(rows.met), rows.met.isnan()
    rows.length = 2 * rows.radius
    checkpoint, period, since = 0.22, 0.22, 0
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        gradient, better = outcome.gradient, outcome.loss < rows.peak_loss
        rows.gains, rows.loss = rows.gains + (outcome.loss < rows.loss), outcome.loss
        rows.peak = choose(better, rows.delta, rows.peak)
        rows.peak_gradient = choose(better, gradient, rows.peak_gradient)
        rows.peak_loss = choose(better, outcome.loss, rows.peak_loss)
        since += 1
        if progress >= checkpoint:
            stuck = ~rows.halved & (rows.peak_loss >= rows.checked_loss)
            rows.halved = stuck | (rows.gains <= 0.75 * since)
            rows.length = choose(rows.halved, rows.length / 2, rows.length)
            rows.delta = choose(rows.halved, rows.peak, rows.delta)
            gradient = choose(rows.halved, rows.peak_gradient, gradient)
            rows.checked_loss, rows.gains = rows.peak_loss, torch.zeros_like(rows.gains)
            period, since = max(period - 0.03, 0.06), 0
            checkpoint += period
        direction = problem.distance.steepest(gradient, rows.delta, rows)
        ahead = project(rows.delta.addcmul(rows.length, direction), rows)
        if progress:
            ahead = project(ahead.lerp(2 * rows.delta - rows.previous, 0.25), rows)
        rows.previous, rows.delta = rows.delta, ahead
        yield
    problem.evaluate(rows, rows.delta)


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
    x: Tensor,
    y: Tensor | None = None,
    *,
    seed: int = 0,
    target: int | Sequence[int] | Tensor = 3,  # a class, one for each image, or a label map
    eps: float = 0.5,  # the bound on the distance; images are in [0, 1]
    steps: int = 100,  # of the optimiser
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    early_exit: bool = True,  # stop on an image once the goal is met
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = Problem(
            x=x,
            y=y,
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
            target=partial(static_class, target=target),
            objective=specificity,
            loss=log_odds,
            criterion=label_met,
            space=Additive(),
            distance=L2(),
            keeper=partial(keep_strongest, early_exit=early_exit),
            eps=eps,
        )
        optimizer = partial(auto_descend, start=random_start, estimator=backprop, steps=steps)
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
