"""A race of attacks over images and rival classes (race).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used; first-order
Objective: minimise, for each image x: margin(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf and y = the true label, to be left
Parameters: eps=8/255, coverage=0.8, effort=160, overtime=1.75, persistence=8.0, rivals=9,
    early_exit=True, batch_size=0, passes=math.inf
This file is yours to edit. To regenerate: advgen generate race
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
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
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    coverage: float = 0.8,  # the share of the image that the first squares cover
    effort: int = 160,  # passes for each survivor after the opening, if none falls late
    overtime: float = 1.75,  # go on to so many times the passes of the last break
    persistence: float = 8.0,  # how long to go on with an image that looks safe
    rivals: int = 9,  # the most wrong classes that are tried
    early_exit: bool = True,  # stop on an image once the goal is met
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    passes: float = math.inf,  # the limit on forward plus backward passes, for each image
) -> RaceResult:  # for each image: adversarial, delta, success, queries and passes
    with borrowed(seed, model):
        problem = RacedProblem(
            x=x,
            y=y,
            eps=eps,
            target=untargeted,
            objective=weighted_loss,
            loss=margin,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=partial(keep_strongest, early_exit=early_exit),
            model=PooledModel(
                network=model, x=x, reader=ClassScores(), batch_size=batch_size, passes=passes
            ),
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


FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on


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
    unknown = torch.full_like(rows.met, math.inf)
    state = rows.track(Standings(margin=unknown, nearest=torch.zeros_like(rows.low)))
    opening(problem, rows, state, estimator)
    yield
    yield from race_rivals(problem, rows, state, estimator, rivals)
    blind = search_lanes(AroundNearest(proposal), 40)
    if gradients_mislead(problem, rows, state, blind):
        yield
        steps = int(min(5000, (model.pool - model.spent) / len(state.margin) / 2))
        run_round(problem, rows, state, search_lanes(proposal, steps), state.margin.argsort())
    yield

    kinds = [*gradient_lanes(problem, rows, estimator), blind]
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, 4 * effort * max(len(state.margin), FEWEST)
    state.tries, spread = torch.zeros_like(state.margin), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in kinds], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        kind = kinds[turn if turn < len(kinds) else int(odds.multinomial(1))]
        earned = min(overtime * int(problem.credit.after.max()), started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(state.margin), min(2 * len(state.margin), len(model.passes) // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(state.margin) // 3, 16), int(allowance // kind.cost))
        # An image's next lanes are ever less likely to break it.
        upcoming = state.tries[:, None] + torch.arange(1, 9, device=state.tries.device)
        blur = spread / 4 if is_rugged and turn else 0  # so that no one image takes it all
        distance = ((state.margin[:, None].abs() + blur) * upcoming).flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // 8
        if not len(owners):
            return
        before = state.margin
        margins = (run_duels if kind.loss is duel_margin else run_round)(
            problem, rows, state, kind, owners
        )
        gained = ((before - state.margin) / before.abs()).nan_to_num(0).clamp(0, 1)
        state.tries.index_add_(0, owners, torch.ones_like(margins))
        state.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / kind.cost
        kind.worth = worth if turn < len(kinds) else 0.7 * kind.worth + 0.3 * worth
        if kind.name in ("inward", "restart") and kind.loss is margin:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((margins.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def rival_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the one class `rows.rival`."""
    gap = scores.gather(1, rows.labels[:, None]) - scores.gather(1, rows.rival[:, None])
    return rows.sign * gap[:, 0]


class AroundNearest:
    """Another proposal's fine variations, around the nearest point so far."""

    def __init__(self, proposal: Proposal) -> None:
        self.proposal = proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return rows.delta

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        return self.proposal.mutate(problem, rows, 0.02 + 0.6 * progress)


LANES = ("opening", "rival", "restart", "kick", "polish", "inward", "random search")


def run_round(
    problem: Any, rows: Rows, state: Standings, kind: LaneKind, owners: Tensor, rival: Any = None
) -> Tensor:
    """Run a lane for each of `owners`, as far as the pool allows, and return their margins."""
    model = problem.model
    margins = state.margin.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / kind.cost))
    # No more lanes at once than there were images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        lanes, owner = rows[owners[part]], owners[part]
        lanes.delta = state.nearest[owner]
        if rival is not None:
            lanes.rival = rival[part].view(-1, 1, 1)
        found = run_lanes(problem, lanes, kind.loss, kind.optimizer)
        margins[part] = found.loss
        # Of an image's lanes, the first that has its lowest margin.
        lowest = state.margin.scatter_reduce(0, owner, found.loss, "amin")
        place = (part - part[0]).where(found.loss == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < state.margin
        state.nearest, state.margin = choose(better, found.delta[winner], state.nearest), lowest
        broken = rows.index[better & (lowest == -math.inf)]
        problem.credit.lane[broken], problem.credit.after[broken] = (
            LANES.index(kind.name),
            model.spent,
        )
    problem.keeper(
        problem, rows, Outcome(delta=state.nearest, met=(state.margin == -math.inf).float())
    )
    return margins


def run_lanes(problem: Problem, lanes: Rows, loss: Loss, optimizer: Optimizer) -> Outcome:
    """For each lane, the `delta` of its lowest loss, and that `loss`, or -inf at a success."""
    lowest = lanes.low.new_full((len(lanes.low),), math.inf)

    def keep_nearest(problem: Problem, lanes: Rows, outcome: Outcome) -> None:
        lanes.done = lanes.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lowest[lanes.slot]) & ~lanes.done)
        lowest[lanes.slot] = choose(better, outcome.loss, lowest[lanes.slot])
        lanes.best = choose(better, outcome.delta, lanes.best)
        lanes.met = lanes.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(lanes, within_budget)
    return replace(found, loss=lowest.masked_fill(found.met > 0, -math.inf))


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


class LaneKind:
    """One kind of lane."""

    def __init__(self, name: str, loss: Loss, optimizer: Optimizer, cost: int) -> None:
        self.name, self.loss, self.optimizer = name, loss, optimizer
        self.cost = cost  # passes for one lane
        self.worth = 1.0  # what its lanes have lately gained for a pass


def run_duels(problem: Any, rows: Rows, state: Standings, kind: LaneKind, owners: Tensor) -> Tensor:
    """Each lane against a rival that came near, and has had few lanes so far."""
    handicap = (1 + state.duels[owners]) * (0.3 * torch.randn_like(state.pairs[owners])).exp()
    places = (state.pairs[owners] * handicap).argmin(1)
    margins = run_round(problem, rows, state, kind, owners, state.rivals[owners, places])
    pairs = owners * state.pairs.shape[1] + places
    state.pairs.view(-1).scatter_reduce_(0, pairs, margins, "amin")
    state.duels.view(-1).index_add_(0, pairs, torch.ones_like(margins))
    return margins


def race_rivals(
    problem: Any, rows: Rows, state: Standings, estimator: Estimator, rivals: int
) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = problem.model.read(rows)
    state.clean_margin = margin(scores, rows).flatten()
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    state.rivals = others.indices
    state.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    state.pairs, state.duels = torch.full_like(state.gaps, math.inf), torch.zeros_like(state.gaps)
    first_step = LaneKind("rival", duel_margin, descent_lane(estimator, clean_start, 1), 3)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = state.rivals[leaving, rank]
        state.pairs[leaving, rank] = run_round(problem, rows, state, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        margins = state.pairs.view(-1)
        count = min(int(share * max(len(state.margin), FEWEST)), int(margins.isfinite().sum()))
        pairs = (margins / (state.gaps.flatten() - margins).clamp(min=1e-20)).argsort()[:count]
        lane = descent_lane(estimator, clean_start, steps)
        kind = LaneKind("rival", duel_margin, lane, 2 * steps + 1)
        found = run_round(
            problem, rows, state, kind, pairs // rivals, state.rivals.flatten()[pairs]
        )
        margins[pairs] = margins[pairs].minimum(found)
        yield


def descent_lane(estimator: Estimator, start: Start, steps: int, step: float = 1.0) -> Optimizer:
    steadied = Momentum(estimator=estimator, decay=0.4)
    return partial(descend, start=start, estimator=steadied, steps=steps, step=step, anneal=0.95)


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


def gradients_mislead(problem: Any, rows: Rows, state: Standings, kind: LaneKind) -> bool:
    """Whether a short random search adds much to what the gradients gained, on typical images."""
    owners = state.margin.argsort()[len(state.margin) // 4 :][:4]
    before = state.margin[owners]
    added = before - run_round(problem, rows, state, kind, owners)
    return bool((added > 0.1 * (state.clean_margin[owners] - before)).float().mean() >= 0.5)


def opening(problem: Any, rows: Rows, state: Standings, estimator: Estimator) -> None:
    steps = int(min(4, (problem.model.pool - problem.model.spent) / len(state.margin) / 2 - 0.5))
    lane = descent_lane(estimator, from_nearest, steps)
    run_round(
        problem, rows, state, LaneKind("opening", guided_margin, lane, 2 * steps + 1), rows.slot
    )


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def from_nearest(problem: Problem, lanes: Rows) -> Tensor:
    return lanes.delta


def search_lanes(proposal: Any, steps: int) -> LaneKind:
    lane = partial(random_search, proposal=proposal, steps=steps)
    return LaneKind("random search", margin, lane, steps + 1)


def random_search(
    problem: Problem, rows: Rows, *, proposal: Proposal, steps: int = 5000
) -> Iterator[None]:
    """Try a random variation, and keep it unless it raises the loss."""
    rows.delta = proposal.first(problem, rows)
    rows.loss = problem.evaluate(rows, rows.delta).loss.nan_to_num(math.inf)
    yield
    for progress in problem.model.schedule(steps):
        stale = rows.loss.isnan()  # a change of the ball has moved the point, so measure it again
        candidate = choose(stale, rows.delta, proposal.mutate(problem, rows, progress))
        loss = problem.evaluate(rows, candidate).loss.nan_to_num(math.inf)
        better = stale | (loss <= rows.loss)
        rows.delta, rows.loss = (
            choose(better, candidate, rows.delta),
            choose(better, loss, rows.loss),
        )
        yield


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows.ball[:1]))


INWARD_STEPS = 14


def gradient_lanes(problem: Any, rows: Rows, estimator: Estimator) -> list[LaneKind]:
    """The gradient lanes. One that starts afresh comes first, to show how much luck matters."""
    kinds = [
        LaneKind("restart", margin, descent_lane(estimator, from_pattern, 10), 21),
        LaneKind("polish", margin, descent_lane(estimator, from_nearest, 15, 0.25), 31),
        LaneKind("kick", margin, descent_lane(estimator, from_kick, 8), 17),
        LaneKind("restart", duel_margin, descent_lane(estimator, from_pattern, 10), 21),
        LaneKind("kick", guided_margin, descent_lane(estimator, from_kick, 8), 17),
        LaneKind("restart", duel_margin, descent_lane(estimator, from_pattern, 8), 17),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        lane = partial(inward_lane, estimator=estimator)
        kinds.insert(0, LaneKind("inward", margin, lane, 2 * INWARD_STEPS + 1))
    return kinds


def from_pattern(problem: Problem, lanes: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(lanes.low, max(lanes.low.shape[2:]))
    direction = problem.distance.steepest(pattern, lanes.best, lanes.ball)
    return problem.distance.project(lanes.radius * direction, lanes.ball)


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_kick(problem: Problem, lanes: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(lanes.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, lanes).where(redrawn, lanes.delta), lanes.ball
    )


def inward_lane(problem: Problem, lanes: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    steadied = Momentum(estimator=estimator, decay=0.5)
    reach = lanes.track(Column(values=10 ** (0.5 + 0.5 * torch.rand_like(lanes.radius))))
    noise = 0.07 ** torch.rand_like(lanes.radius) * torch.randn_like(lanes.low)
    lanes.delta = (noise * (lanes.high - lanes.low)).clamp_(lanes.low, lanes.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = steadied(problem, lanes, lanes.delta)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, lanes, outcome)
        ball = lanes.ball.resized(lanes.radius * reach.values**shrinking)
        length = ball.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, lanes.delta, ball)
        lanes.delta = problem.distance.project(lanes.delta.addcmul(length, direction), ball)
        yield
    problem.evaluate(lanes, lanes.delta)


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    return problem.measure(rows, delta, differentiate)


def differentiate(problem: Problem, rows: Rows) -> Outcome:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.objective(problem, rows, problem.space.render(rows.x, rows.delta))
        gradient = torch.autograd.grad(outcome.loss.sum(), rows.delta)[0].nan_to_num(0, HUGE, -HUGE)
    return Outcome(loss=outcome.loss.detach(), met=outcome.met, gradient=gradient)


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


def weighted_loss(problem: Problem, rows: Rows, images: Tensor) -> Outcome:
    scores = problem.model(images, rows.index)
    loss = (rows.weight * problem.loss(scores, rows)).sum((1, 2))
    return Outcome(loss=loss, met=problem.criterion(scores.detach(), rows))


class Linf:
    def size(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.abs().amax((1, 2, 3))

    def project(self, delta: Tensor, ball: Ball) -> Tensor:
        return delta.minimum(ball.radius).maximum(-ball.radius).clamp_(ball.low, ball.high)

    def steepest(self, gradient: Tensor, delta: Tensor, ball: Ball) -> Tensor:
        return gradient.sign().neg_()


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


Space = Additive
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


@record
class RaceResult(Result):
    lane: Tensor  # which of LANES broke the image, or -1
    after: Tensor  # the passes that all images had cost by then, or -1


@record
class Credit:
    lane: Tensor = UNSET
    after: Tensor = UNSET


@record
class RacedProblem(Problem):
    """Its result also says which kind of lane broke an image, and when."""

    credit: Credit = field(default_factory=Credit)

    def solve(self, optimizer: Optimizer) -> RaceResult:
        self.credit.lane, self.credit.after = self.model.passes - 1, self.model.passes - 1
        result = super().solve(optimizer)
        lane, after = self.credit.lane.to(self.x.device), self.credit.after.to(self.x.device)
        return RaceResult(**vars(result), lane=lane, after=after)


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


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -ROUNDING * own.abs()).float().flatten()


def choose(condition: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """Row by row: `new` where the condition holds, else `old`."""
    return torch.where(condition.view(-1, *[1] * (old.ndim - 1)), new, old)


def keep_strongest(
    problem: Problem, rows: Rows, outcome: Outcome, *, early_exit: bool = True
) -> None:
    """Keep the latest point that meets the goal best; a row that meets all of it is finished."""
    rows.best = choose(outcome.met >= rows.met, outcome.delta, rows.best)
    rows.met = torch.maximum(rows.met, outcome.met)
    rows.done = (rows.met >= 1) & early_exit


class BudgetSpent(Exception):
    """The next call would pass the limit, so it was not made."""


UNREACHABLE = 2**53  # a count that no run gets to


def whole_limit(name: str, value: Any) -> float:
    """A limit that no run could reach is no limit, and would overflow the counters."""
    limit = plain_number(name, value)
    if limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit:g}")
    return int(limit) if limit < UNREACHABLE else math.inf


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


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


Proposal = Squares


@record
class Standings(Table):
    """How near each image is to breaking."""

    margin: Tensor  # the lowest found so far
    nearest: Tensor  # the point that has it
    clean_margin: Tensor = UNSET
    tries: Tensor = UNSET  # recent lanes that gained nothing
    rivals: Tensor = UNSET  # (N, rivals), as are the rest
    gaps: Tensor = UNSET  # the clean margin over each rival
    pairs: Tensor = UNSET  # the lowest margin over each rival
    duels: Tensor = UNSET  # the lanes that were run against each rival


@record
class Column(Table):
    """The state of a block that needs only one tensor."""

    values: Tensor


TINY = 1e-37  # the least divisor: near the smallest normal float32
Start = Callable[["Problem", Rows], Tensor]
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


# As generated, the lines above had the checksum 3b4f555e88e745b9
