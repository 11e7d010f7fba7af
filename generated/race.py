"""A race of attacks over images and rival classes (race).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: margin(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf
    and y = the true label, to be left
Parameters: eps=8/255, coverage=0.8, effort=160, overtime=1.75, persistence=8.0, rivals=9,
    batch_size=0, passes=math.inf, early_exit=True
Generated; do not edit. To regenerate: advgen generate race
"""

import argparse
import bisect
import itertools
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


@dataclass(kw_only=True)
class RacedProblem(Problem):
    """Its result also says which `lane` of LANES broke an image, and `after` how many passes."""

    credit: Any = field(default_factory=Rows)

    def solve(self, optimizer: Optimizer) -> Rows:
        self.credit.lane, self.credit.after = self.model.passes - 1, self.model.passes - 1
        result = super().solve(optimizer)
        result.lane, result.after = (each.to(self.x.device) for each in vars(self.credit).values())
        return result


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


def whole_limit(name: str, value: Any) -> float:
    """A limit that no run could reach is no limit, and would overflow the counters."""
    limit = plain_number(name, value)
    if limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit:g}")
    return int(limit) if limit < 2**53 else math.inf


class PooledModel(Model):
    """A model whose limit is on the passes of all images together, so that hard ones get more."""

    def __init__(
        self, network: Any, x: Any, *, reader: Any, batch_size: int = 0, passes: float = math.inf
    ) -> None:
        super().__init__(network, x, reader=reader, batch_size=batch_size)
        self.pool, self.spent = whole_limit("passes", passes) * len(x), 0

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        cost = len(images) * (1 + images.requires_grad)
        if self.spent + cost > self.pool:
            raise BudgetSpent
        scores = super().__call__(images, index)
        self.spent += cost
        return scores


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


@dataclass
class Heat:
    """One kind of lane."""

    name: str
    loss: Loss
    optimizer: Optimizer
    cost: int  # passes for one lane
    worth: float = 1.0  # what its lanes have lately gained for a pass


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


def run_lanes(problem: Problem, lanes: Rows, loss: Loss, optimizer: Optimizer) -> Rows:
    """For each lane, the `delta` of its lowest loss, that `lead`, and its `success`."""
    lead = torch.full_like(lanes.lead, math.inf)

    def keep_nearest(problem: Problem, lanes: Rows, outcome: Rows) -> None:
        lanes.done = lanes.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lead[lanes.slot]) & ~lanes.done)
        lead[lanes.slot] = choose(better, outcome.loss, lead[lanes.slot])
        lanes.best = choose(better, outcome.delta, lanes.best)
        lanes.met = lanes.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(lanes, within_budget)
    return Rows(**vars(found), lead=lead.masked_fill(found.success, -math.inf))


LANES = ("opening", "rival", "restart", "kick", "polish", "inward", "random search")


def run_heat(problem: Any, rows: Rows, heat: Heat, owners: Tensor, rival: Any = None) -> Tensor:
    """Run a lane for each of `owners`, as far as the pool allows, and return their leads."""
    model = problem.model
    leads = rows.lead.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / heat.cost))
    # No more lanes at once than there were images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        lanes, owner = rows[owners[part]], owners[part]
        if rival is not None:
            lanes.rival = rival[part].view(-1, 1, 1)
        found = run_lanes(problem, lanes, heat.loss, heat.optimizer)
        leads[part] = found.lead
        # Of an image's lanes, the first that has its lowest lead.
        lowest = rows.lead.scatter_reduce(0, owner, found.lead, "amin")
        place = (part - part[0]).where(found.lead == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < rows.lead
        rows.nearest, rows.lead = choose(better, found.delta[winner], rows.nearest), lowest
        broken = rows.index[better & (lowest == -math.inf)]
        problem.credit.lane[broken], problem.credit.after[broken] = (
            LANES.index(heat.name),
            model.spent,
        )
    problem.keeper(problem, rows, Rows(delta=rows.nearest, met=(rows.lead == -math.inf).float()))
    return leads


def run_duels(problem: Any, rows: Rows, heat: Heat, owners: Tensor) -> Tensor:
    """Each lane against a rival that came near, and has had few lanes so far."""
    handicap = (1 + rows.duels[owners]) * (0.3 * torch.randn_like(rows.pairs[owners])).exp()
    places = (rows.pairs[owners] * handicap).argmin(1)
    leads = run_heat(problem, rows, heat, owners, rows.rivals[owners, places])
    pairs = owners * rows.pairs.shape[1] + places
    rows.pairs.view(-1).scatter_reduce_(0, pairs, leads, "amin")
    rows.duels.view(-1).index_add_(0, pairs, torch.ones_like(leads))
    return leads


def rival_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the one class `rows.rival`."""
    lead = scores.gather(1, rows.labels[:, None]) - scores.gather(1, rows.rival[:, None])
    return rows.sign * lead[:, 0]


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


@dataclass
class AroundNearest:
    """Another proposal's fine variations, around the nearest point so far."""

    proposal: Any

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return rows.nearest

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, 0.02 + 0.6 * progress)


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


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


def momentum(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, decay: float = 1.0
) -> Rows:
    """A running sum of gradients, each scaled to the same mean size."""
    outcome = estimator(problem, rows, delta)
    size = outcome.gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-37)
    rows.velocity = outcome.gradient / size + decay * getattr(rows, "velocity", 0)
    outcome.gradient = rows.velocity
    return outcome


def descent_lane(estimator: Estimator, start: Any, steps: int, step: float = 1.0) -> Optimizer:
    steadied = partial(momentum, estimator=estimator, decay=0.4)
    return partial(descend, start=start, estimator=steadied, steps=steps, step=step, anneal=0.95)


def clean_scores(problem: Problem, rows: Rows) -> Tensor:
    return problem.model.in_chunks(lambda r: Rows(of=problem.model(r.x, r.index)), rows).of


FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on


def race_rivals(problem: Any, rows: Rows, estimator: Estimator, rivals: int) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = clean_scores(problem, rows)
    rows.clean_lead = margin(scores, rows).flatten()
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    rows.rivals = others.indices
    rows.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    rows.pairs, rows.duels = torch.full_like(rows.gaps, math.inf), torch.zeros_like(rows.gaps)
    first_step = Heat("rival", duel_margin, descent_lane(estimator, clean_start, 1), 3)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = rows.rivals[leaving, rank]
        rows.pairs[leaving, rank] = run_heat(problem, rows, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        leads = rows.pairs.view(-1)
        count = min(int(share * max(len(rows.lead), FEWEST)), int(leads.isfinite().sum()))
        pairs = (leads / (rows.gaps.flatten() - leads).clamp(min=1e-20)).argsort()[:count]
        lane = descent_lane(estimator, clean_start, steps)
        heat = Heat("rival", duel_margin, lane, 2 * steps + 1)
        found = run_heat(problem, rows, heat, pairs // rivals, rows.rivals.flatten()[pairs])
        leads[pairs] = leads[pairs].minimum(found)
        yield


def gradients_mislead(problem: Any, rows: Rows, heat: Heat) -> bool:
    """Whether a short random search adds much to what the gradients gained, on typical images."""
    owners = rows.lead.argsort()[len(rows.lead) // 4 :][:4]
    before = rows.lead[owners]
    added = before - run_heat(problem, rows, heat, owners)
    return bool((added > 0.1 * (rows.clean_lead[owners] - before)).float().mean() >= 0.5)


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def from_nearest(problem: Problem, lanes: Rows) -> Tensor:
    return lanes.nearest


def opening(problem: Any, rows: Rows, estimator: Estimator) -> None:
    rows.nearest, rows.lead = torch.zeros_like(rows.low), torch.full_like(rows.met, math.inf)
    steps = int(min(4, (problem.model.pool - problem.model.spent) / len(rows.lead) / 2 - 0.5))
    lane = descent_lane(estimator, from_nearest, steps)
    run_heat(problem, rows, Heat("opening", guided_margin, lane, 2 * steps + 1), rows.slot)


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


def search_heat(proposal: Any, steps: int) -> Heat:
    lane = partial(random_search, proposal=proposal, steps=steps)
    return Heat("random search", margin, lane, steps + 1)


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows[:1]))


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_pattern(problem: Problem, lanes: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(lanes.low, max(lanes.low.shape[2:]))
    direction = problem.distance.steepest(pattern, lanes.best, lanes)
    return problem.distance.project(lanes.radius * direction, lanes)


def from_kick(problem: Problem, lanes: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(lanes.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, lanes).where(redrawn, lanes.nearest), lanes
    )


INWARD_STEPS = 14


def inward_lane(problem: Problem, lanes: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    lanes.true_radius = lanes.radius
    lanes.reach = 10 ** (0.5 + 0.5 * torch.rand_like(lanes.radius))
    noise = 0.07 ** torch.rand_like(lanes.radius) * torch.randn_like(lanes.low)
    lanes.delta = (noise * (lanes.high - lanes.low)).clamp_(lanes.low, lanes.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = momentum(problem, lanes, lanes.delta, estimator=estimator, decay=0.5)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, lanes, outcome)
        lanes.radius = lanes.true_radius * lanes.reach**shrinking
        length = lanes.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, lanes.delta, lanes)
        lanes.delta = problem.distance.project(lanes.delta.addcmul(length, direction), lanes)
        yield
    problem.evaluate(lanes, lanes.delta)


def final_heats(problem: Any, rows: Rows, estimator: Estimator) -> list[Heat]:
    """The gradient lanes. One that starts afresh comes first, to show how much luck matters."""
    heats = [
        Heat("restart", margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("polish", margin, descent_lane(estimator, from_nearest, 15, 0.25), 31),
        Heat("kick", margin, descent_lane(estimator, from_kick, 8), 17),
        Heat("restart", duel_margin, descent_lane(estimator, from_pattern, 10), 21),
        Heat("kick", guided_margin, descent_lane(estimator, from_kick, 8), 17),
        Heat("restart", duel_margin, descent_lane(estimator, from_pattern, 8), 17),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        lane = partial(inward_lane, estimator=estimator)
        heats.insert(0, Heat("inward", margin, lane, 2 * INWARD_STEPS + 1))
    return heats


def race(
    problem: Any,
    rows: Rows,
    *,
    estimator: Estimator,
    proposal: Proposal,
    effort: int = 160,
    overtime: float = 1.75,
    persistence: float = 8.0,
    rivals: int = 9,
) -> Iterator[None]:
    """Cheap lanes for all images, then ever more lanes for those that are nearest to breaking.

    Those get `effort` passes for each survivor, or up to four times as many while images still
    fall: the race goes on to `overtime` times the passes of its last break.
    """
    model = problem.model
    opening(problem, rows, estimator)
    yield
    yield from race_rivals(problem, rows, estimator, rivals)
    blind = search_heat(AroundNearest(proposal), 40)
    if gradients_mislead(problem, rows, blind):
        yield
        steps = int(min(5000, (model.pool - model.spent) / len(rows.lead) / 2))
        run_heat(problem, rows, search_heat(proposal, steps), rows.lead.argsort())
    yield

    heats = [*final_heats(problem, rows, estimator), blind]
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, 4 * effort * max(len(rows.lead), FEWEST)
    rows.tries, spread = torch.zeros_like(rows.lead), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in heats], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        heat = heats[turn if turn < len(heats) else int(odds.multinomial(1))]
        earned = min(overtime * int(problem.credit.after.max()), started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(rows.lead), min(2 * len(rows.lead), len(model.passes) // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(rows.lead) // 3, 16), int(allowance // heat.cost))
        # An image's next lanes are ever less likely to break it.
        upcoming = rows.tries[:, None] + torch.arange(1, 9, device=rows.tries.device)
        blur = spread / 4 if is_rugged and turn else 0  # so that no one image takes it all
        distance = ((rows.lead[:, None].abs() + blur) * upcoming).flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // 8
        if not len(owners):
            return
        before = rows.lead
        leads = (run_duels if heat.loss is duel_margin else run_heat)(problem, rows, heat, owners)
        gained = ((before - rows.lead) / before.abs()).nan_to_num(0).clamp(0, 1)
        rows.tries.index_add_(0, owners, torch.ones_like(leads))
        rows.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / heat.cost
        heat.worth = worth if turn < len(heats) else 0.7 * heat.worth + 0.3 * worth
        if heat.name in ("inward", "restart") and heat.loss is margin:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((leads.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield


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
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    coverage: float = 0.8,  # the share of the image that the first squares cover
    effort: int = 160,  # passes for each survivor after the opening, if none falls late
    overtime: float = 1.75,  # go on to so many times the passes of the last break
    persistence: float = 8.0,  # how long to go on with an image that looks safe
    rivals: int = 9,  # the most wrong classes that are tried
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    passes: float = math.inf,  # the limit on forward plus backward passes, for each image
    early_exit: bool = True,  # stop on an image once the goal is met
) -> Rows:
    """For each image: `adversarial`, `delta`, `success`, `queries` and `passes`."""
    with borrowed(seed, model):
        problem = RacedProblem(
            x=x,
            y=y,
            model=PooledModel(
                network=model,
                x=x,
                reader=ClassScores(),
                batch_size=batch_size,
                passes=passes,
            ),
            target=untargeted,
            objective=specificity,
            loss=margin,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=partial(keep_strongest, early_exit=early_exit),
            eps=eps,
        )
        optimizer = partial(
            race,
            estimator=backprop,
            proposal=Squares(coverage=coverage),
            effort=effort,
            overtime=overtime,
            persistence=persistence,
            rivals=rivals,
        )
        return problem.solve(optimizer)


if __name__ == "__main__":
    main(attack)
