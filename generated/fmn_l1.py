"""Fast minimum-norm attack (fmn).

Threat model: classification; untargeted; individual; lp (eps min, norm l1); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: leaky_margin(F(x'), y), for the smallest size(d) that meets
    the goal
    where x' = x + d in [0, 1] and size(d) = ||d||_1
    and y = the true label, to be left
Source: Pintor et al. 2021, Fast Minimum-norm Adversarial Attacks through Adaptive Norm Constraints,
    arXiv:2102.12827
Differs: Steps are the steepest in the norm and scale with the radius, so that one setting serves
    all four norms. It projects onto ball and box together.
Parameters: steps=1000, step=1.0, resize=0.05, batch_size=0, eps=math.inf
Generated; do not edit. To regenerate: advgen generate '
    {imperceptibility: {lp: {eps: min, norm: l1}}, attack: fmn}'
"""

import argparse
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


def room_towards(direction: Tensor, rows: Rows) -> Tensor:
    """How far from zero the box lets each value go in a direction."""
    return (direction > 0) * rows.high - (direction < 0) * rows.low


class L1:
    def size(self, delta: Tensor, rows: Rows) -> Tensor:
        return delta.abs().sum((1, 2, 3))

    def project(self, delta: Tensor, rows: Rows) -> Tensor:
        # The answer shrinks every value by one threshold, which bisection finds.
        size, room = delta.abs(), room_towards(delta, rows)
        too_low = torch.zeros_like(rows.radius)
        enough = size.amax((1, 2, 3), keepdim=True) * (total(size.minimum(room)) > rows.radius)
        for _ in range(24):
            middle = (too_low + enough) / 2
            inside = total((size - middle).relu_().clamp_(max=room)) <= rows.radius
            too_low, enough = too_low.where(inside, middle), middle.where(inside, enough)
        return delta.sign() * (size - enough).relu_().clamp_(max=room)

    def steepest(self, gradient: Tensor, delta: Tensor, rows: Rows) -> Tensor:
        # The best corner of ball and box: fill the values with the largest gradients first.
        order = gradient.abs().flatten(1).argsort(dim=1, descending=True)
        room = room_towards(-gradient, rows).flatten(1).gather(1, order)
        spent = (rows.radius.flatten(1) - room.cumsum(1) + room).relu().minimum(room)
        corner = torch.zeros_like(spent).scatter_(1, order, spent).view(gradient.shape)
        return -gradient.sign() * corner / total(corner).clamp(min=1e-20)


Space = Additive
Distance = L1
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


def leaky_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin, but pixels and images that already meet the goal count for little."""
    return functional.leaky_relu(margin(scores, rows), 0.02)


def label_met_clearly(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is met by more than rounding could undo, even at scores near zero."""
    own, rivals = own_and_rivals(scores, rows)
    rounding = 1e-5 * own.abs().maximum(scores.abs().sort(1).values[:, scores.shape[1] // 2])
    return (rows.sign * (own - rivals.amax(1)) < -rounding).float().flatten()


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


def keep_smallest_or_closest(problem: Problem, rows: Rows, outcome: Rows) -> None:
    """Until the goal is met within a bound, keep the point there that meets most of it."""
    keep_smallest(problem, rows, outcome)
    if math.isfinite(problem.eps):
        inside = problem.distance.size(outcome.delta, rows) <= problem.eps * (1 + 1e-6)
        closer = inside & (rows.met <= 0) & (outcome.met >= rows.met)
        rows.best = choose(closer, outcome.delta, rows.best)
        rows.met = choose(closer, outcome.met, rows.met)


def cosine_fade(progress: float, last: float) -> float:
    """From one down to `last`."""
    return last + (1 - last) * math.cos(progress * math.pi / 2) ** 2


def per_row(values: Tensor) -> Tensor:
    return values.view(-1, 1, 1, 1)


def widest_radius(problem: Problem, rows: Rows) -> Tensor:
    """That of the smallest ball around the box."""
    return per_row(problem.distance.size(torch.maximum(rows.high, -rows.low), rows))


def plane_distance(problem: Problem, rows: Rows, outcome: Rows) -> Tensor:
    """Roughly how far the loss is from zero, if it were linear."""
    ball = Rows(**vars(rows) | {"radius": torch.ones_like(rows.radius)})
    direction = problem.distance.steepest(outcome.gradient, outcome.delta, ball)
    return (per_row(outcome.loss) / total(outcome.gradient * direction)).abs().nan_to_num(0, 0)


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
    rows.delta, rows.radius = torch.zeros_like(rows.low), torch.zeros_like(rows.radius)
    for progress in problem.model.schedule(steps):
        outcome = problem.evaluate(rows, rows.delta, estimator)
        change = resize * cosine_fade(progress, 0.02)
        size = per_row(problem.distance.size(rows.delta, rows))
        # At most doubling, since a flat spot would put the boundary beyond the box.
        reach = plane_distance(problem, rows, outcome).minimum(size.where(size > 0, math.inf))
        grown = rows.radius * (1 + change)
        grown = choose(rows.met > 0, grown, grown.maximum(size + reach))
        radius = choose(outcome.met > 0, size.minimum(per_row(rows.smallest)) * (1 - change), grown)
        rows.radius = radius.minimum(widest_radius(problem, rows)).clamp(1e-6, problem.eps)
        direction = rows.radius * problem.distance.steepest(outcome.gradient, rows.delta, rows)
        moved = rows.delta + step * cosine_fade(progress, 0.002) * direction
        rows.delta = problem.distance.project(moved, rows)
        yield
    problem.evaluate(rows, rows.delta)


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
    steps: int = 1000,  # of the optimiser
    step: float = 1.0,  # the step size, as a share of eps
    resize: float = 0.05,  # the share by which the radius first changes
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    eps: float = math.inf,  # the bound on the distance; images are in [0, 1]
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = Problem(
            x=x,
            y=y,
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
            target=untargeted,
            objective=specificity,
            loss=leaky_margin,
            criterion=label_met_clearly,
            space=Additive(),
            distance=L1(),
            keeper=keep_smallest_or_closest,
            eps=eps,
        )
        optimizer = partial(
            adaptive_norm,
            estimator=backprop,
            steps=steps,
            step=step,
            resize=resize,
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
