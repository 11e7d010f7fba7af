"""Diverse inputs method (di-fgsm).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); full-black-box;
    surrogate-data known; digital
Strategy: surrogate-model; surrogate-data used; first-order
Objective: minimise, for each image x: cross_entropy(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf
    and y = the true label, to be left
Source: Xie et al. 2018, Improving Transferability of Adversarial Examples with Input Diversity,
    arXiv:1803.06978
Differs: The variant with momentum. Steps of eps / 4, and each image is shrunk within its own frame.
Parameters: eps=8/255, shrink_by=0.2, diversity=0.8, decay=1.0, steps=10, step=0.25, anneal=0.0,
    batch_size=0
Generated; do not edit. To regenerate: advgen generate di-fgsm
"""

import argparse
import copy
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


class Linf:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.minimum(rows.radius).maximum(-rows.radius).clamp_(rows.low, rows.high)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        return gradient.sign().neg_()


Space = Additive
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


class EnsembleScores(ClassScores):
    """The mean scores of several networks, or the scores of one."""

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        if not isinstance(network, nn.ModuleList | list | tuple):
            return super().__call__(network, images)
        if any(getattr(member, "training", False) for member in network):
            raise ValueError("a surrogate is in train mode: call eval(), or pass an nn.ModuleList")
        # Copies, because some networks normalise their input in place.
        scores = [self.paired(member, read_scores(member, images.clone())) for member in network]
        if len(classes := {each.shape[1] for each in scores}) != 1:
            raise ValueError(f"the surrogates need one number of classes, not {sorted(classes)}")
        size = max(each.shape[2:] for each in scores)
        resized = [functional.interpolate(each, size, mode="bilinear") for each in scores]
        return torch.stack(resized).mean(0)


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


def cross_entropy(scores: Tensor, rows: Rows) -> Tensor:
    return -rows.sign * functional.cross_entropy(scores, rows.labels, reduction="none")


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def keep_last(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Keep the latest point: one success says little about other images, views or models."""
    rows.best, rows.met = outcome.delta, outcome.met


def descend(
    problem: Problem,
    rows: Rows,
    *,
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 40,
    step: float = 0.25,
    anneal: float = 0.0,
) -> Iterator[None]:
    """Projected steepest descent, in steps of `step` radii that lose the share `anneal`."""
    rows.delta = start(problem, rows)
    for progress in problem.model.schedule(steps):
        gradient = problem.evaluate(rows, rows.delta, estimator).gradient
        length = rows.radius * step * (1 - anneal * math.sin(progress * math.pi / 2) ** 2)
        direction = problem.distance.steepest(gradient, rows.delta, rows)
        rows.delta = problem.distance.project(rows.delta.addcmul(length, direction), rows)
        yield
    problem.evaluate(rows, rows.delta)


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def momentum(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, decay: float = 1.0
) -> Rows:
    """A running sum of gradients, each scaled to the same mean size."""
    outcome = estimator(problem, rows, delta)
    size = outcome.gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-37)
    rows.velocity = outcome.gradient / size + decay * getattr(rows, "velocity", 0)
    outcome.gradient = rows.velocity
    return outcome


def clip(images: Tensor) -> Tensor:
    """Into [0, 1]. Unlike `clamp` in some versions of torch, it keeps the gradient at 0 and 1."""
    clipped = images.detach().clamp(0, 1)
    return torch.where(clipped == images, images, clipped)


View = Callable[[Rows, Tensor], tuple[Rows, Tensor]]


def seen_through(problem: Problem, view: View) -> Problem:
    viewed = copy.copy(problem)
    viewed.objective = lambda inner, rows, images: problem.objective(inner, *view(rows, images))
    return viewed


def unconfirmed(outcome: Rows, delta: Tensor) -> Rows:
    """What was measured on another view or point is no evidence that `delta` meets the goal."""
    outcome.met, outcome.delta = torch.full_like(outcome.met, -math.inf), delta
    return outcome


def pixel_places(images: Tensor) -> Tensor:
    """The row and the column of each pixel: (1, 2, H, W)."""
    spans = [torch.arange(side, device=images.device) for side in images.shape[2:]]
    return torch.stack(torch.meshgrid(spans, indexing="ij"))[None].to(images.dtype)


def looked_up(table: Tensor, places: Tensor) -> Tensor:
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


def on_black(images: Tensor, places: Tensor) -> Tensor:
    return looked_up(functional.pad(images, (1, 1, 1, 1)), places + 1)


def turned_places(images: Tensor, angle: Tensor, offset: Tensor, zoom: Tensor | float) -> Tensor:
    """Where each pixel comes from, after a turn and a zoom about the centre and then a move."""
    places = pixel_places(images)
    centre = places[:, :, -1:, -1:] / 2
    down, right = ((places - centre - offset) / zoom).split(1, 1)
    cos, sin = angle.deg2rad().cos(), angle.deg2rad().sin()
    return centre + torch.cat([cos * down + sin * right, cos * right - sin * down], 1)


def shares(weight: Tensor) -> Tensor:
    """Weights that add up to one in each image, or to zero where there are none."""
    return weight / weight.sum((1, 2), keepdim=True).clamp(min=1e-12)


def with_moved_labels(rows: Rows, places: Tensor) -> Rows:
    """The rows with their label maps moved like the scene. What enters the frame weighs nothing."""
    height, width = places.shape[2:]
    if rows.labels.shape[1:] != (height, width):
        return rows
    down, right = places.round().long().unbind(1)
    inside = (down >= 0) & (down < height) & (right >= 0) & (right < width)
    source = (inside * (down * width + right)).flatten(1)
    moved = {
        name: column.flatten(1).gather(1, source).view(inside.shape)
        for name, column in vars(rows).items()
        if column.shape == inside.shape
    }
    return Rows(**vars(rows) | moved | {"weight": shares(moved["weight"] * inside)})


def diverse_inputs(
    problem: Problem,
    rows: Rows,
    delta: Tensor,
    *,
    estimator: Estimator,
    shrink_by: float = 0.2,
    diversity: float = 0.8,
) -> Rows:
    """The gradient of a randomly shrunken and padded image. Label maps follow it."""

    def view(rows: Rows, images: Tensor) -> tuple[Rows, Tensor]:
        luck, amount, place = images.new_empty(len(images), 4, 1, 1).uniform_().split([1, 1, 2], 1)
        lost = shrink_by * amount * (luck < diversity)
        offset = lost * (place - 0.5) * pixel_places(images)[:, :, -1:, -1:]
        places = turned_places(images, torch.zeros_like(lost), offset, 1 - lost)
        return with_moved_labels(rows, places), clip(on_black(images, places))

    return unconfirmed(estimator(seen_through(problem, view), rows, delta), delta)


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
    model: Any,  # the surrogate: this attack never sees the victim
    x: Tensor,
    y: Tensor | None = None,
    *,
    seed: int = 0,
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    shrink_by: float = 0.2,  # the most that an image's side loses, as a share
    diversity: float = 0.8,  # the chance that an image is shrunk
    decay: float = 1.0,  # of the momentum, at each step
    steps: int = 10,  # of the optimiser
    step: float = 0.25,  # the step size, as a share of eps
    anneal: float = 0.0,  # the share of the step size lost by the end
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = Problem(
            x=x,
            y=y,
            model=Model(network=model, x=x, reader=EnsembleScores(), batch_size=batch_size),
            target=untargeted,
            objective=specificity,
            loss=cross_entropy,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=keep_last,
            eps=eps,
        )
        optimizer = partial(
            descend,
            start=clean_start,
            estimator=partial(
                momentum,
                estimator=partial(
                    diverse_inputs,
                    estimator=backprop,
                    shrink_by=shrink_by,
                    diversity=diversity,
                ),
                decay=decay,
            ),
            steps=steps,
            step=step,
            anneal=anneal,
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
