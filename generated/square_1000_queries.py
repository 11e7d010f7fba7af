"""Square attack (square).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); query-limited
    (queries 1000); surrogate-data known; digital
Strategy: victim-model; surrogate-data used; evolution-sampling
Objective: minimise, for each image x: soft_margin(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf
    and y = the true label, to be left
Source: Andriushchenko et al. 2019, Square Attack: a query-efficient black-box adversarial attack
    via random search, arXiv:1912.00049
Differs: Under L1 and L2 it adds a bump, mostly with one peak, and projects onto ball and box
    together, instead of emptying a second square.
Parameters: queries=1000, eps=8/255, coverage=0.8, steps=1000, batch_size=0, passes=math.inf,
    early_exit=True
Generated; do not edit. To regenerate: advgen generate '
    {model-knowledge: {query-limited: {queries: 1000}}, attack: square}'
"""

import argparse
import bisect
import math
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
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


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


def whole_limit(name: str, value: Any) -> float:
    """A limit that no run could reach is no limit, and would overflow the counters."""
    limit = plain_number(name, value)
    if limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit:g}")
    return int(limit) if limit < 2**53 else math.inf


Reader = Callable[[Any, Tensor], Tensor]


class LimitedModel(Model):
    """A model that never lets an image's queries or passes exceed their limit."""

    def __init__(
        self,
        network: Any,
        x: Any,
        *,
        reader: Reader,
        batch_size: int = 0,
        queries: float = math.inf,
        passes: float = math.inf,
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.max_queries = whole_limit("queries", queries)
        self.max_passes = whole_limit("passes", passes)

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        asked = index.bincount(minlength=len(self.queries))
        over = self.passes + asked * (1 + images.requires_grad) > self.max_passes
        if (over | (self.queries + asked > self.max_queries)).any():
            raise BudgetSpent
        return super().__call__(images, index)

    def left(self) -> float:
        """What the image that has spent the most can still spend."""
        queries, passes = int(self.queries.max()), int(self.passes.max())
        return min(self.max_queries - queries, self.max_passes - passes)

    def schedule(self, steps: int) -> Iterator[float]:
        """Progress that reaches its end with the budget, leaving one pass to score the result."""
        at_start = left = self.left()
        cost = 1.0
        for step in range(int(steps)):
            if left <= cost:
                return
            yield max(step / steps, 1 - left / at_start)
            cost, left = max(cost, left - self.left()), self.left()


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


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def soft_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin to leave a label, and cross-entropy to reach one, squashed into (-1, 0).

    A margin is a poor guide to a target: it rewards pushing down one rival while the next rises.
    Squashing keeps the order for one label; among many, it favours those that are about to flip.
    """
    lead = margin(scores, rows).where(rows.sign > 0, log_odds(scores, rows))
    return -1 / (1 + functional.softplus(lead))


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


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


def square_side(delta: Tensor, coverage: float, progress: float) -> int:
    """The side of a square whose area starts at `coverage` and is halved nine times."""
    halvings = bisect.bisect([0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8], progress)
    side = round(math.sqrt(coverage / 2**halvings * delta[0, 0].numel()))
    return max(1, min(side, *delta.shape[2:]))


def random_window(rows: Rows, side: int) -> Tensor:
    """For each row and channel, the flat pixel indices of one square: (N, C, side * side)."""
    count, channels, height, width = rows.low.shape
    span = torch.arange(side, device=rows.low.device)
    top = torch.randint(height - side + 1, (count, 16), device=span.device)
    corners = top * width + torch.randint_like(top, width - side + 1)
    # Of several squares take one whose middle can change, or a small mask would waste most queries.
    middles = corners + side // 2 * (width + 1)
    low, high = (bound[:, 0].flatten(1).gather(1, middles) for bound in (rows.low, rows.high))
    corner = corners.gather(1, (high > low).byte().argmax(1, keepdim=True))
    return (corner[:, None] + (span[:, None] * width + span).flatten()).expand(-1, channels, -1)


class Squares:
    """Vertical stripes, then squares of one colour, always at the full size of the Linf ball."""

    def __init__(self, *, coverage: float = 0.8) -> None:
        self.coverage = coverage

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        count, channels, _, width = rows.low.shape
        stripes = rows.radius * random_signs(rows.low, count, channels, 1, width)
        return stripes.clamp(rows.low, rows.high)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        window = random_window(rows, square_side(rows.delta, self.coverage, progress))
        low, high, old = (t.flatten(2).gather(2, window) for t in (rows.low, rows.high, rows.delta))
        colour = rows.radius[..., 0] * random_signs(old, *old.shape[:2], 1)
        # A square that changes nothing would waste a query.
        unchanged = (colour.clamp(low, high) == old).flatten(1).all(1)
        new = choose(unchanged, -colour, colour).clamp(low, high)
        return rows.delta.flatten(2).scatter(2, window, new).view(rows.delta.shape)


Proposal = Squares


def random_search(
    problem: Problem, rows: Rows, *, proposal: Proposal, steps: int = 5000
) -> Iterator[None]:
    """Try a random variation, and keep it unless it raises the loss."""
    rows.delta = proposal.first(problem, rows)
    rows.loss = problem.evaluate(rows, rows.delta).loss.nan_to_num(math.inf)
    yield
    for progress in problem.model.schedule(steps):
        stale = rows.loss.isnan()  # `follow_radius` has moved the point, so measure it again
        candidate = choose(stale, rows.delta, proposal.mutate(problem, rows, progress))
        loss = problem.evaluate(rows, candidate).loss.nan_to_num(math.inf)
        better = stale | (loss <= rows.loss)
        rows.delta, rows.loss = (
            choose(better, candidate, rows.delta),
            choose(better, loss, rows.loss),
        )
        yield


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
    queries: float = 1000,  # the limit on forward passes, for each image
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    coverage: float = 0.8,  # the share of the image that the first squares cover
    steps: int = 1000,  # of the optimiser
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    passes: float = math.inf,  # the limit on forward plus backward passes, for each image
    early_exit: bool = True,  # stop on an image once the goal is met
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = Problem(
            x=x,
            y=y,
            model=LimitedModel(
                network=model,
                x=x,
                reader=ClassScores(),
                batch_size=batch_size,
                queries=queries,
                passes=passes,
            ),
            target=untargeted,
            objective=specificity,
            loss=soft_margin,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=partial(keep_strongest, early_exit=early_exit),
            eps=eps,
        )
        optimizer = partial(
            until_spent,
            optimizer=partial(random_search, proposal=Squares(coverage=coverage), steps=steps),
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
