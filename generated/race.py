"""A race of all attacks that the threat model allows (race).

Threat model: classification; untargeted; individual; lp (eps 8/255, norm linf); white-box;
    surrogate-data known; digital
Strategy: victim-model; surrogate-data used
Objective: minimise, for each image x: margin(F(x'), y), subject to size(d) <= eps
    where x' = x + d in [0, 1] and size(d) = ||d||_inf and y = the true label, to be left
Lanes: multistart; local search; linear-probe; rays
Parameters: eps=8/255, effort=100, overtime=1.5, persistence=8.0, rivals=9, early_exit=True,
    batch_size=0, passes=math.inf, outputs=1024, examples=None, scouting=1.0
This file is yours to edit. To regenerate: advgen generate race
"""

from __future__ import annotations

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self, TypeVar, dataclass_transform
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

LANES = ("multistart", "local search", "linear-probe", "rays")


def attack(
    model: Any,
    x: Tensor,
    y: Tensor | None = None,
    *,
    seed: int = 0,
    eps: float = 8 / 255,  # the bound on the distance; images are in [0, 1]
    effort: int = 100,  # passes for each survivor after the opening, if none falls late
    overtime: float = 1.5,  # go on to so many times the passes of the last break
    persistence: float = 8.0,  # how long to go on with an image that looks safe
    rivals: int = 9,  # the most wrong classes that are tried
    early_exit: bool = True,  # stop on an image once the goal is met
    batch_size: int = 0,  # images in one pass; 0 chooses by their size
    passes: float = math.inf,  # the limit on forward plus backward passes, for each image
    outputs: int = 1024,  # more than any label of a model that returns only labels
    examples: Tensor | None = None,  # more images to start from, as of a target class
    scouting: float = 1.0,  # scales the trials of the lanes after the first
) -> RaceResult:  # for each image: adversarial, delta, success, queries, passes, lane and after
    with borrowed(seed, model):
        problem: Problem
        optimizer: Optimizer
        lanes = []

        # multistart
        problem = Problem(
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
            multistart,
            estimator=backprop,
            effort=effort,
            overtime=overtime,
            persistence=persistence,
            rivals=rivals,
        )
        lanes.append(Lane(problem=problem, optimizer=optimizer))

        # local search
        problem = Problem(
            x=x, y=y, eps=eps, target=untargeted, objective=weighted_loss, loss=margin,
            criterion=label_met, space=Additive(), distance=Linf(),
            keeper=partial(keep_strongest, early_exit=True),
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
        )  # fmt: skip
        optimizer = partial(
            random_search, proposal=Resumed(proposal=Squares(coverage=0.8)), steps=5000
        )
        lanes.append(Lane(problem=problem, optimizer=optimizer, weaker_by=1, resumes=True))

        # linear-probe
        problem = Problem(
            x=x, y=y, eps=eps, target=untargeted, objective=weighted_loss, loss=soft_margin,
            criterion=label_met, space=Additive(), distance=Linf(),
            keeper=partial(keep_strongest, early_exit=True),
            model=Model(network=model, x=x, reader=ClassScores(), batch_size=batch_size),
        )  # fmt: skip
        optimizer = partial(
            cascade,
            optimizers=[
                partial(
                    linearise,
                    slopes=measured_slopes,
                    leap=leap_within_ball,
                    steps=5000,
                    portion=0.95,
                    probe=0.004,
                    contenders=9,
                ),
                partial(
                    random_search, proposal=Resumed(proposal=Squares(coverage=0.8)), steps=1000
                ),
                partial(random_search, proposal=Squares(coverage=0.8), steps=5000),
            ],
        )
        lanes.append(Lane(problem=problem, optimizer=optimizer, weaker_by=1))

        # rays
        problem = WalkProblem(
            x=x,
            y=y,
            eps=eps,
            target=untargeted,
            objective=weighted_loss,
            loss=missed,
            criterion=label_met,
            space=Additive(),
            distance=Linf(),
            keeper=keep_smallest,
            model=Model(
                network=model,
                x=x,
                reader=PredictedLabels(outputs=outputs, pixelwise=False),
                batch_size=batch_size,
            ),
        )
        optimizer = partial(ray_search, origin=partial(from_images, examples=examples), steps=5000)
        lanes.append(Lane(problem=problem, optimizer=optimizer, weaker_by=2))

        return race(lanes, loss=margin, scouting=scouting, passes=passes)


LEAST_TRIAL = 40  # passes for each image


def race(
    lanes: Sequence[Lane],
    *,
    loss: Loss,
    draws: int = 1,
    scouting: float = 1.0,
    queries: float = math.inf,
    passes: float = math.inf,
    is_graded: bool = False,
    in_pixels: bool = True,
    needs_start: bool = False,
) -> RaceResult:
    """The first lane attacks every image. Each other is tried on a few, and goes on if it gains.

    All points are judged by the first lane's problem and by `loss`, over `draws` draws.
    """
    limits = whole_limit("queries", queries), whole_limit("passes", passes)
    if min(limits) < LEAST_TRIAL * draws:
        return first_lane_alone(lanes[0])
    share_findings(lanes)
    standings = Standings(lanes[0].problem, loss, draws, is_graded, in_pixels)
    schedule = Schedule(lanes, standings, plain_number("scouting", scouting), *limits)
    schedule.open()
    for number, lane in enumerate(lanes):
        if number and not lane.on_surrogate:
            schedule.challenge(number)
    is_converged = schedule.finish()
    best, model = standings.best, standings.model
    result = RaceResult(
        adversarial=best.images,
        delta=best.delta,
        success=best.met > 0,
        queries=model.queries,
        passes=model.passes,
        lane=standings.lane.where(best.met > 0, -1),
        after=standings.after,
        started=standings.started | (not needs_start),
        converged=(best.met > 0) | is_converged,
    )
    return result.map(lambda column: column.to(lanes[0].problem.x.device))


def until_spent(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """End the search, with the best point so far, when the model refuses another pass."""
    with suppress(BudgetSpent):
        yield from optimizer(problem, rows)


def share_findings(lanes: Sequence[Lane]) -> None:
    """What a reader learns about the network from all images, a few may not show to another."""
    findings: dict[Any, Any] = {}
    for lane in lanes:
        reader = lane.problem.model.reader
        while inner := getattr(reader, "keywords", vars(reader)).get("reader"):
            reader = inner
        if hasattr(reader, "findings"):
            reader.findings = findings


TRIAL_IMAGES = 4  # on which a lane of a weaker adversary is tried
TRIAL_SHARE = 0.02  # of the first lane's passes, for each such trial
LONG_TRIAL = 300  # the same for labels, and for scores once the first lane has been beaten
DEEPENING = 4  # a lane that yields gets so many times the passes
SEVERAL = 3  # images
LATE = 0.8  # of a run
LONG_RUN = 100  # passes for each survivor
REPEATS = 2  # of a lane under which images were still falling at the end


class Schedule:
    def __init__(
        self, lanes: Sequence[Lane], standings: Standings, scouting: float, *limits: float
    ) -> None:
        self.lanes, self.standings, self.scouting = lanes, standings, scouting
        self.max_queries, self.max_passes = limits
        self.first_passes = 0  # those of the first lane
        self.is_misled = False  # whether another lane did better than the first on its own problem
        self.met_budget = False  # whether the last run was ended by its budget
        self.late = [0] * len(lanes)  # the images that fell near the end of each lane's runs

    def open(self) -> None:
        """Surrogates cost nothing, so their lanes come before the first one."""
        for number, lane in enumerate(self.lanes):
            if lane.on_surrogate:
                self.run(number, self.standings.open_images())
        # Queries are best spent on one search. Under a cap on passes the others need theirs.
        has_peers = any(not (each.weaker_by or each.on_surrogate) for each in self.lanes[1:])
        share = 1 if self.max_queries <= self.max_passes else 0.5 if has_peers else 0.9
        self.run(0, self.standings.open_images(), share=share)
        self.first_passes = int(self.standings.model.passes.sum())

    def challenge(self, number: int) -> None:
        """Widen a lane to more images while it gains, and then deepen it on the nearest ones."""
        lane, standings = self.lanes[number], self.standings
        if lane.resumes and not lane.weaker_by:  # it mends what the relaxed lanes found
            self.run(number, (standings.is_spoilt & ~standings.best.is_settled).nonzero()[:, 0])
            return
        images, budget = self.trial_size(lane)
        while budget:
            order = standings.open_images()
            if not self.run(number, order[:images], budget):
                return
            self.is_misled |= not lane.is_relaxed
            may_deepen = self.met_budget
            for group in doubling_groups(order[images:], 2 * images):
                if not self.run(number, group, budget):
                    break
            if math.isinf(budget):  # a whole run that broke several is worth other random starts
                if len(order) - len(standings.open_images()) < SEVERAL:
                    return
            else:
                budget = DEEPENING * budget if may_deepen or self.met_budget else 0

    def trial_size(self, lane: Lane) -> tuple[int, float]:
        """The images that a lane is first tried on, and the passes for each; none to skip it."""
        standings = self.standings
        # An image with a graded goal or a smallest change shows a gain where a label shows none.
        is_telling = standings.is_graded or standings.is_minimal
        if not lane.weaker_by:
            share = self.scouting * len(standings.open_images()) / (8 if is_telling else 4)
            return max(round(share), 1 if is_telling else 2 * TRIAL_IMAGES), math.inf
        images = 1 if standings.is_graded else TRIAL_IMAGES
        budget = self.scouting * TRIAL_SHARE * self.first_passes // images
        if lane.weaker_by == 1:
            return images, max(budget, LONG_TRIAL if self.is_misled else LEAST_TRIAL)
        if self.is_misled or standings.has_flat_loss():
            return images, max(budget, LONG_TRIAL)
        return images // 2, 2 * budget if images > 1 and 2 * budget >= LONG_TRIAL else 0

    def run(self, number: int, index: Tensor, budget: float = math.inf, share: float = 1) -> bool:
        """Whether the lane gained notably on these images."""
        lane, standings = self.lanes[number], self.standings
        self.met_budget = False
        if not len(index) or (left := share * self.left(index)) < 3:
            return False
        allowed = math.inf if lane.on_surrogate else min(budget, left)
        found = lane.run(index, allowed, standings.start[index])
        self.met_budget = budget < left and int(found.passes.max()) > budget / 2
        was_open = standings.best.met[index] <= 0
        has_gained = standings.enter(number, lane, index, found)
        is_broken, spent = standings.best.met[index] > 0, int(found.passes.sum())
        # A short run had nothing left to try, and one with a budget is deepened instead.
        if math.isinf(budget) and spent > LONG_RUN * (~is_broken).sum():
            self.late[number] += int((was_open & is_broken & (found.after > LATE * spent)).sum())
        return has_gained

    def left(self, index: Tensor) -> float:
        """What each of these images may still cost, apart from the verdict on it."""
        model = self.standings.model
        queries = self.max_queries - int(model.queries[index].max())
        if any(lane.is_pooled for lane in self.lanes):  # hard images may then get more than others
            passes = (self.max_passes * len(model.passes) - int(model.passes.sum())) / len(index)
        else:
            passes = self.max_passes - int(model.passes[index].max())
        return min(queries, passes) - self.standings.verdict_cost

    def finish(self) -> bool:
        """Repeat the lane under which images fell late. Returns whether that came to an end."""
        for _ in range(REPEATS):
            if (number := self.late_winner()) is None:
                return True
            self.late[number] = 0
            self.run(number, self.standings.open_images())
        return self.late_winner() is None

    def late_winner(self) -> int | None:
        standings = self.standings
        is_limited = min(self.max_queries, self.max_passes) < math.inf
        if is_limited or standings.is_graded or standings.is_minimal:
            return None
        is_many = max(self.late) >= max(SEVERAL, 0.03 * len(standings.lane))
        has_survivors = bool((standings.best.met <= 0).any())
        return self.late.index(max(self.late)) if is_many and has_survivors else None


def doubling_groups(index: Tensor, size: int) -> Iterator[Tensor]:
    while len(index):
        yield index[:size]
        index, size = index[size:], 2 * size


LOWEST_MET = -10.0  # so that one alarm of a detector does not drown all other draws
NOTABLE_MET = 0.1  # of the criterion, in the mean over draws
NOTABLE_LOSS = 0.1  # of all that the loss has fallen so far
NOTABLE_SIZE = 0.02  # of a smallest change


class Standings:
    def __init__(
        self, first: Problem, loss: Loss, draws: int, is_graded: bool, in_pixels: bool
    ) -> None:
        """`first` is the problem with all constraints. Its model counts the passes of all lanes."""
        own = first.model
        self.model = Model(own.network, first.x, reader=own.reader, batch_size=own.batch_size)
        self.judge = replace(first, loss=loss, model=self.model)
        self.draws, self.is_graded, self.in_pixels = draws, is_graded, in_pixels
        self.is_minimal = math.isinf(self.judge.eps)
        rows = self.judge.load(torch.arange(len(first.x), device="cpu"))
        self.rows = replace(rows, ball=self.judge.ball_around(rows.x))
        zero = torch.zeros_like(rows.x if in_pixels else self.rows.low)
        loaded = int(self.model.passes.max())
        self.best = self.verdict(rows.index, rows.x.clone(), zero)
        self.verdict_cost = int(self.model.passes.max()) - loaded
        self.clean_loss = self.best.loss.clone()
        self.lane, self.after = torch.full_like(rows.index, -1), torch.full_like(rows.index, -1)
        self.started = self.best.met > 0
        # Where a lane that resumes begins: the best point, or a success that a constraint spoilt.
        self.start, self.is_spoilt = zero.clone(), torch.zeros_like(self.started)

    def verdict(self, index: Tensor, images: Tensor, delta: Tensor) -> Points:
        def of_images(problem: Problem, rows: Rows) -> Outcome:
            return problem.objective(problem, rows, rows.payload)

        rows = replace(self.rows[index], payload=images)
        outcomes = [self.judge.measure(rows, delta, of_images) for _ in range(self.draws)]
        met = torch.stack([each.met for each in outcomes]).clamp(min=LOWEST_MET)
        loss = torch.stack([each.loss for each in outcomes]).nan_to_num(math.inf)
        size = self.size_of(rows, delta).where(met.mean(0) > 0, math.inf)
        if self.is_minimal:
            is_settled = size == 0
        elif self.draws > 1 and not self.is_graded:  # the next draws have to succeed as well
            is_settled = (met > 0).all(0) & (loss.mean(0) + 3 * loss.std(0) <= 0)
        else:
            is_settled = met.amin(0) >= 1 if self.is_graded else met.amin(0) > 0
        met, loss = met.mean(0), loss.mean(0)
        return Points(
            images=images, delta=delta, met=met, loss=loss, size=size, is_settled=is_settled
        )

    def size_of(self, rows: Rows, delta: Tensor) -> Tensor:
        size = self.judge.distance.size(delta, rows.ball)
        return size if self.is_minimal else torch.full_like(size, math.inf)

    def open_images(self) -> Tensor:
        """Those that are likeliest to yield come first."""
        distance = -self.best.size if self.is_minimal else self.best.loss
        if self.draws > 1 and not (self.is_graded or self.is_minimal):
            distance = distance.abs()  # one that falls in nearly all draws has little left to give
        order = distance.argsort(stable=True)
        return order[~self.best.is_settled[order]]

    def enter(self, number: int, lane: Lane, index: Tensor, found: LaneResult) -> bool:
        """Book a lane's passes, keep its better points, and say whether it gained notably."""
        spent = self.model.passes.sum()
        if not lane.on_surrogate:
            self.model.queries += found.queries
            self.model.passes += found.passes
        old, new = self.best[index], self.judged(lane, index, found)
        is_tie = (new.met == old.met) & (new.loss <= old.loss)
        better = new.size < old.size if self.is_minimal else (new.met > old.met) | is_tie
        admitted = torch.ones_like(better)
        if lane.admits:
            admitted = lane.admits(self.rows.x[index], new.images)
        better &= admitted
        for name, column in self.best.columns().items():
            column[index[better]] = getattr(new, name)[better]
        self.lane[index[better]] = number
        broken = better & (new.met > 0) & (old.met <= 0)
        self.after[index[broken]] = spent + found.after[broken].relu() * (not lane.on_surrogate)
        self.started[index] |= (found.after >= 0) | broken
        spoilt = lane.is_relaxed & found.success & admitted & ~self.best.is_settled[index]
        self.start[index[better | spoilt]] = new.delta[better | spoilt]
        self.is_spoilt[index] |= spoilt
        return self.is_notable(old, self.best[index], self.clean_loss[index])

    def judged(self, lane: Lane, index: Tensor, found: LaneResult) -> Points:
        delta = found.adversarial - self.rows.x[index] if self.in_pixels else found.delta
        points = self.verdict(index, found.adversarial, delta)
        if lane.is_relaxed or lane.on_surrogate or self.draws > 1:
            return points
        # On the boundary, rounding may differ from one call to the next. The lane's word stands, so
        # that whoever verifies the result learns of the success and can make it firm.
        doubted = found.success & (points.met <= 0)
        points.met = found.met.where(doubted, points.met)
        points.size = self.size_of(self.rows[index], delta).where(doubted, points.size)
        points.is_settled |= doubted & (not self.is_minimal and not self.is_graded)
        return points

    def is_notable(self, old: Points, new: Points, clean_loss: Tensor) -> bool:
        if self.is_minimal:
            shrunk = (1 - new.size / old.size).nan_to_num(0)
            return bool(shrunk.mean() > NOTABLE_SIZE)
        if self.is_graded:
            return bool((new.met - old.met).mean() > NOTABLE_MET / 2)
        fell = ((old.loss > 0) & (new.loss < 0)) | (new.met - old.met > 5 * NOTABLE_MET)
        added, before = (
            each.nan_to_num(0, 0, 0) for each in (old.loss - new.loss, clean_loss - old.loss)
        )
        return bool(fell.any() or added.sum() > NOTABLE_LOSS * before.relu().sum())

    def has_flat_loss(self) -> bool:
        """Whether no lane has moved the loss of most open images, so that it guides no search."""
        index = self.open_images()
        is_flat = (self.best.loss[index] >= self.clean_loss[index]) & (self.best.met[index] <= 0)
        return bool(is_flat.float().mean() > 0.5)


def first_lane_alone(lane: Lane) -> RaceResult:
    """For a limit that is too tight to share, or even to spend on a verdict."""
    found = lane.problem.solve(lane.optimizer)
    columns = {"started": torch.ones_like(found.success)} | vars(found)
    return RaceResult(
        **columns,
        lane=found.success.long() - 1,
        after=torch.where(found.success, found.passes.sum(), -1),
        converged=torch.ones_like(found.success),
    )


FEWEST = 8  # fewer survivors get the budget of so many, having no others to draw on
MOST_EFFORT = 2.5  # times the usual, while images still fall
WIDTH = 0.3  # of the softened ReLUs in the first runs
QUEUED = 8  # the most runs that one image gets in a round


def multistart(
    problem: Any,
    rows: Rows,
    *,
    estimator: Estimator,
    effort: int = 100,
    overtime: float = 1.5,
    persistence: float = 8.0,
    rivals: int = 9,
) -> Iterator[None]:
    """Cheap runs for all images, then ever more runs for those that are nearest to breaking.

    Those get `effort` passes for each survivor, or up to 2.5 times as many while images still
    fall: the search goes on to `overtime` times the passes of its last break.
    """
    model, images = problem.model, len(rows.index)
    unknown = torch.full_like(rows.met, math.inf)
    state = rows.track(Nearness(margin=unknown, nearest=torch.zeros_like(rows.low)))
    steps = int(min(4, (model.pool - model.spent) / images / 2 - 0.5))
    opening = kind_of(estimator, guided_margin, from_nearest, steps, 1.5, WIDTH)
    run_round(problem, rows, state, opening, rows.slot)
    yield
    yield from try_rivals(problem, rows, state, estimator, rivals)

    kinds = run_kinds(problem, rows, estimator)
    # An L1 ball has a local optimum for every choice of a few values, so luck matters more.
    is_rugged = size_of_ones(problem, rows) >= rows.low[0].numel()
    effort *= 3 if is_rugged else 1
    started, most = model.spent, MOST_EFFORT * effort * max(len(state.margin), FEWEST)
    state.tries, spread = torch.zeros_like(state.margin), math.inf
    for turn in itertools.count():
        worths = torch.tensor([each.worth for each in kinds], device="cpu")
        odds = worths + 0.25 * worths.mean() + 1e-12
        kind = kinds[turn if turn < len(kinds) else int(odds.multinomial(1))]
        earned = min(overtime * state.last_break, started + most)
        # Where most images fell, more of the survivors are near the boundary.
        funded = max(len(state.margin), min(2 * len(state.margin), images // 2), FEWEST)
        budget = max(started + effort * funded, earned)
        allowance = (model.pool if math.isfinite(model.pool) else budget) - model.spent
        count = min(max(len(state.margin) // 3, 16), int(allowance // kind.cost))
        # An image's next runs are ever less likely to break it.
        upcoming = state.tries[:, None] + torch.arange(1, QUEUED + 1, device=state.tries.device)
        blur = spread / 4 if turn else 0  # so that no one image takes it all
        distance = (state.margin[:, None].abs() + blur) * upcoming
        if not kind.has_random_start:  # two such runs on one image would be the same
            distance[:, 1:] = math.inf
        distance = distance.flatten()
        chosen = distance.argsort()[: max(count, 0)]
        owners = chosen[distance[chosen] < persistence**2 * spread] // QUEUED
        if not len(owners):
            return
        before = state.margin
        run = run_duels if kind.loss is duel_margin else run_round
        margins = run(problem, rows, state, kind, owners)
        gained = ((before - state.margin) / before.abs()).nan_to_num(0).clamp(0, 1)
        state.tries.index_add_(0, owners, torch.ones_like(margins))
        state.tries *= 1 - gained
        worth = float(gained.square().sum()) / len(owners) / kind.cost
        kind.worth = worth if turn < len(kinds) else 0.7 * kind.worth + 0.3 * worth
        if kind is kinds[0]:
            # How much fresh starts differ says how far a lucky one could still go.
            differs = float((margins.relu() - before[owners]).abs().nan_to_num(0, 0).mean())
            spread = differs if not turn else max(differs, 0.5 * spread + 0.5 * differs)
        yield


def run_round(
    problem: Any, rows: Rows, state: Nearness, kind: RunKind, owners: Tensor, rival: Any = None
) -> Tensor:
    """Make a run for each of `owners`, as far as the pool allows, and return their margins."""
    model = problem.model
    margins = state.margin.new_full(owners.shape, math.inf)
    count = int(min(len(owners), (model.pool - model.spent) / kind.cost))
    # No more runs at once than there are images, so that memory does not grow.
    at_once = max(len(model.passes), model.batch_size)
    for part in torch.arange(count, device=owners.device).split(at_once) if count else ():
        runs, owner = rows[owners[part]], owners[part]
        runs.delta = state.nearest[owner]
        if rival is not None:
            runs.rival = rival[part].view(-1, 1, 1)
        found = run_all(problem, runs, kind.loss, kind.optimizer)
        margins[part] = found.loss
        # Of an image's runs, the first that has its lowest margin.
        lowest = state.margin.scatter_reduce(0, owner, found.loss, "amin")
        place = (part - part[0]).where(found.loss == lowest[owner], len(part) - 1)
        winner = torch.full_like(rows.slot, len(part) - 1).scatter_reduce(0, owner, place, "amin")
        better = lowest < state.margin
        state.nearest, state.margin = choose(better, found.delta[winner], state.nearest), lowest
        if (better & (lowest == -math.inf)).any():
            state.last_break = model.spent
    problem.keeper(
        problem, rows, Outcome(delta=state.nearest, met=(state.margin == -math.inf).float())
    )
    return margins


class RunKind:
    def __init__(
        self, loss: Loss, optimizer: Optimizer, steps: int, has_random_start: bool
    ) -> None:
        self.loss, self.optimizer, self.cost = loss, optimizer, 2 * steps + 1
        self.has_random_start = has_random_start
        self.worth = 1.0  # what its runs have lately gained for a pass


def run_all(problem: Problem, runs: Rows, loss: Loss, optimizer: Optimizer) -> Outcome:
    """For each run, the `delta` of its lowest loss, and that `loss`, or -inf at a success."""
    lowest = runs.low.new_full((len(runs.low),), math.inf)

    def keep_nearest(problem: Problem, runs: Rows, outcome: Outcome) -> None:
        runs.done = runs.done | (outcome.met > 0)
        better = (outcome.met > 0) | ((outcome.loss < lowest[runs.slot]) & ~runs.done)
        lowest[runs.slot] = choose(better, outcome.loss, lowest[runs.slot])
        runs.best = choose(better, outcome.delta, runs.best)
        runs.met = runs.met.maximum(outcome.met)

    within_budget = partial(until_spent, optimizer=optimizer)
    found = replace(problem, loss=loss, keeper=keep_nearest).search(runs, within_budget)
    return replace(found, loss=lowest.masked_fill(found.met > 0, -math.inf))


def run_duels(problem: Any, rows: Rows, state: Nearness, kind: RunKind, owners: Tensor) -> Tensor:
    """Each run against a rival that came near, and has had few runs so far."""
    handicap = (1 + state.duels[owners]) * (0.3 * torch.randn_like(state.pairs[owners])).exp()
    places = (state.pairs[owners] * handicap).argmin(1)
    margins = run_round(problem, rows, state, kind, owners, state.rivals[owners, places])
    pairs = owners * state.pairs.shape[1] + places
    state.pairs.view(-1).scatter_reduce_(0, pairs, margins, "amin")
    state.duels.view(-1).index_add_(0, pairs, torch.ones_like(margins))
    return margins


def guided_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin's value with the gradient of the log-odds, which heeds all rivals at once."""
    smooth = log_odds(scores, rows)
    return margin(scores.detach(), rows) + (smooth - smooth.detach())


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def duel_margin(scores: Tensor, rows: Rows) -> Tensor:
    """To leave a label it is enough to lose to one rival; to reach one, all must be beaten."""
    return rival_margin(scores, rows).where(rows.sign > 0, margin(scores, rows))


def rival_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the one class `rows.rival`."""
    gap = scores.gather(1, rows.labels[:, None]) - scores.gather(1, rows.rival[:, None])
    return rows.sign * gap[:, 0]


def from_nearest(problem: Problem, runs: Rows) -> Tensor:
    return runs.delta


def kind_of(
    estimator: Estimator, loss: Loss, start: Start, steps: int, step: float = 1, width: float = 0
) -> RunKind:
    run = descent_run(estimator, start, steps, step, width)
    return RunKind(loss, run, steps, has_random_start=start in (from_pattern, from_kick))


def from_pattern(problem: Problem, runs: Rows) -> Tensor:
    """Coarse patterns differ more in their effect than noise does, which averages out."""
    pattern = coarse_pattern(runs.low, max(runs.low.shape[2:]))
    direction = problem.distance.steepest(pattern, runs.best, runs.ball)
    return problem.distance.project(runs.radius * direction, runs.ball)


def coarse_pattern(like: Tensor, most_cells: int) -> Tensor:
    """Gaussian noise that is constant on the cells of a grid, whose fineness is random."""
    cells = round(2 * (most_cells / 2) ** float(torch.rand((), device="cpu")))
    noise = like.new_empty(*like.shape[:2], cells, cells).normal_()
    return functional.interpolate(noise, like.shape[2:]) + 0.01 * torch.randn_like(like)


def from_kick(problem: Problem, runs: Rows) -> Tensor:
    """The nearest point so far, with about a third of it drawn anew."""
    redrawn = coarse_pattern(runs.low[:, :1], 7) > 0.4
    return problem.distance.project(
        from_pattern(problem, runs).where(redrawn, runs.delta), runs.ball
    )


def descent_run(
    estimator: Estimator, start: Start, steps: int, step: float = 1.0, width: float = 0.0
) -> Optimizer:
    """With a `width`, on softened gradients. Those are steady, and momentum would only lag."""
    run = partial(descend, start=start, steps=steps, step=step, anneal=0.95)
    if not width:
        return partial(run, estimator=Momentum(estimator=estimator, decay=0.4))

    def annealed(problem: Problem, runs: Rows) -> Iterator[None]:
        # Runs from one point would all be the same at one width.
        drawn = width * 2 ** float(torch.empty((), device="cpu").uniform_(-0.7, 0.7))
        soft = partial(softened, estimator=estimator, relu_width=drawn)
        return with_progress(problem, runs, optimizer=partial(run, estimator=soft))

    return annealed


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


def with_progress(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Tells the loss, in `rows.progress`, how far the optimiser's schedule has come."""

    def announcing(steps: int) -> Iterator[float]:
        for progress in problem.model.schedule(steps):
            rows.progress = progress
            yield progress

    model = copy.copy(problem.model)  # it shares the counters
    vars(model)["schedule"] = announcing
    rows.progress = 0.0
    return optimizer(replace(problem, model=model), rows)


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


def softened(
    problem: Problem, rows: Rows, delta: Tensor, *, estimator: Estimator, relu_width: float = 0.3
) -> Outcome:
    """The width falls to zero during a run, so that its last steps follow the exact gradient."""
    with softening(problem.model, relu_width * (1 - rows.progress)):
        return estimator(problem, rows, delta)


@contextmanager
def softening(model: Model, width: float) -> Iterator[None]:
    """Only the network is softened. A loss or a space may have a ReLU of its own."""

    def read_softly(network: Any, images: Tensor) -> Any:
        with SoftBackward(width):
            return reader(network, images)

    reader = model.reader
    model.reader = read_softly if width else reader
    try:
        yield
    finally:
        model.reader = reader


class SoftBackward(TorchFunctionMode):
    def __init__(self, width: float) -> None:
        super().__init__()
        self.width = width

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("relu", "relu_") and args and args[0].requires_grad and args[0].ndim > 1:
            in_place = name == "relu_" or kwargs.get("inplace", False)
            return SoftReLU.apply(args[0], self.width, in_place)
        return func(*args, **kwargs)


DEVIATION_SAMPLES = 4096  # values of a layer, from which its standard deviation is estimated


class SoftReLU(torch.autograd.Function):
    """ReLU with the derivative sigmoid(z / T), where T is `width` deviations of the layer."""

    @staticmethod
    def forward(context: Any, values: Tensor, width: float, in_place: bool) -> Tensor:
        # In memory order, so that no copy is made. The odd stride meets every channel.
        ordered = values.movedim(1, -1) if values.stride(1) == 1 else values
        flat = ordered.reshape(len(values), -1)
        deviation = flat[:, :: flat.shape[1] // DEVIATION_SAMPLES | 1].float().std(1, correction=0)
        scale = (
            (1 / (width * deviation).clamp(min=1e-12))
            .clamp(max=torch.finfo(values.dtype).max)
            .to(values)
        )
        context.save_for_backward((values * scale.view(-1, *[1] * (values.ndim - 1))).sigmoid_())
        if in_place:
            context.mark_dirty(values)
        return values.relu_() if in_place else values.relu()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * context.saved_tensors[0], None, None


def try_rivals(
    problem: Any, rows: Rows, state: Nearness, estimator: Estimator, rivals: int
) -> Iterator[None]:
    """One step towards each likely rival class; then more for the pairs that came nearest.

    Nearness is the margin that is left over the margin that was won: a class that starts far
    behind but gains fast will go on gaining.
    """
    scores = problem.model.read(rows)
    rivals = min(rivals, scores.shape[1] - 1)
    others = scores.scatter(1, rows.labels[:, None], -math.inf).flatten(1).topk(rivals)
    state.rivals = others.indices
    state.gaps = scores.gather(1, rows.labels[:, None]).flatten(1) - others.values
    state.pairs, state.duels = torch.full_like(state.gaps, math.inf), torch.zeros_like(state.gaps)
    first_step = kind_of(estimator, duel_margin, clean_start, 1, 1, WIDTH)
    for rank in range(rivals):
        leaving = (rows.sign.flatten() > 0).nonzero()[:, 0]
        rival = state.rivals[leaving, rank]
        state.pairs[leaving, rank] = run_round(problem, rows, state, first_step, leaving, rival)
        yield
    for steps, share in (4, 1.5), (10, 0.3):
        margins = state.pairs.view(-1)
        count = min(int(share * max(len(state.margin), FEWEST)), int(margins.isfinite().sum()))
        pairs = (margins / (state.gaps.flatten() - margins).clamp(min=1e-20)).argsort()[:count]
        kind = kind_of(estimator, duel_margin, clean_start, steps, 1.5, WIDTH)
        found = run_round(
            problem, rows, state, kind, pairs // rivals, state.rivals.flatten()[pairs]
        )
        margins[pairs] = margins[pairs].minimum(found)
        yield


def clean_start(problem: Problem, rows: Rows) -> Tensor:
    return torch.zeros_like(rows.low)


def size_of_ones(problem: Any, rows: Rows) -> float:
    """Of a change of one in every value: 1 under Linf, and the number of values under L1."""
    return float(problem.distance.size(torch.ones_like(rows.low[:1]), rows.ball[:1]))


INWARD_STEPS = 14


def run_kinds(problem: Any, rows: Rows, estimator: Estimator) -> list[RunKind]:
    """One that starts afresh comes first, to show how much luck matters."""
    kind = partial(kind_of, estimator)
    kinds = [
        kind(guided_margin, from_pattern, steps=10, step=2, width=0.4),
        # Softening again lets the nearest point out of its local optimum.
        kind(guided_margin, from_nearest, steps=12, step=1.5, width=0.5),
        kind(duel_margin, from_nearest, steps=12, step=1.5, width=0.5),
        kind(margin, from_nearest, steps=10, step=0.5, width=0.08),
        kind(duel_margin, from_pattern, steps=10, step=2, width=0.3),
        kind(margin, from_kick, steps=8),
    ]
    # Where all values can go as far as one can, a restart already wakes all that can be woken.
    if size_of_ones(problem, rows) > 1:
        run = partial(inward_run, estimator=estimator)
        kinds.insert(0, RunKind(margin, run, INWARD_STEPS, has_random_start=True))
    return kinds


def inward_run(problem: Problem, runs: Rows, *, estimator: Estimator) -> Iterator[None]:
    """From heavy noise far outside the ball, through ever smaller balls, into the true one.

    The noise wakes units whose gradient is zero near the image. An L1 or L2 ball has room to wake
    a few of them, but no descent from inside finds out which.
    """
    steadied = Momentum(estimator=estimator, decay=0.5)
    reach = runs.track(Column(values=10 ** (0.5 + 0.5 * torch.rand_like(runs.radius))))
    noise = 0.07 ** torch.rand_like(runs.radius) * torch.randn_like(runs.low)
    runs.delta = (noise * (runs.high - runs.low)).clamp_(runs.low, runs.high)
    for step in range(INWARD_STEPS):
        shrinking = max(0, 1 - step / (0.4 * INWARD_STEPS))
        outcome = steadied(problem, runs, runs.delta)
        if step > 0.4 * INWARD_STEPS + 1:  # only now is the point that was measured admissible
            problem.keeper(problem, runs, outcome)
        ball = runs.ball.resized(runs.radius * reach.values**shrinking)
        length = ball.radius * (0.2 + 1.8 * math.cos(step / INWARD_STEPS * math.pi / 2) ** 2)
        direction = problem.distance.steepest(outcome.gradient, runs.delta, ball)
        runs.delta = problem.distance.project(runs.delta.addcmul(length, direction), ball)
        yield
    problem.evaluate(runs, runs.delta)


def backprop(problem: Problem, rows: Rows, delta: Tensor) -> Outcome:
    return problem.measure(rows, delta, differentiate)


def differentiate(problem: Problem, rows: Rows) -> Outcome:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        outcome = problem.objective(problem, rows, problem.space.render(rows.x, rows.delta))
        gradient = torch.autograd.grad(outcome.loss.sum(), rows.delta)[0].nan_to_num(0, HUGE, -HUGE)
    return Outcome(loss=outcome.loss.detach(), met=outcome.met, gradient=gradient)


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


class Proposal(Protocol):
    """Admissible candidates for a random search."""

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        """The starting point."""

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        """A variation of `rows.delta`."""


class Resumed:
    """Starts another proposal from the best point of an earlier optimiser."""

    def __init__(self, *, proposal: Proposal) -> None:
        self.proposal = proposal

    def first(self, problem: Problem, rows: Rows) -> Tensor:
        return problem.distance.project(rows.best, rows.ball)

    def mutate(self, problem: Problem, rows: Rows, progress: float) -> Tensor:
        # The coarsest variations would only undo what is there.
        return self.proposal.mutate(problem, rows, 0.1 + 0.9 * progress)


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


def cascade(problem: Problem, rows: Rows, *, optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Each optimiser takes the rows that those before it left."""
    for optimizer in optimizers:
        yield from run_afresh(problem, rows, optimizer)


def run_afresh(problem: Problem, rows: Rows, optimizer: Optimizer) -> Iterator[None]:
    """One whole run of an optimiser, in which no block remembers anything of an earlier run."""
    rows.states.clear()
    yield from optimizer(problem, rows)
    yield


def linearise(
    problem: Problem,
    rows: Rows,
    *,
    slopes: Callable[[Problem, Rows, LinearFit, float], Tensor],
    leap: Callable[[Problem, Rows, LinearFit, Tensor], None],
    steps: int = 5000,
    portion: float = 0.95,
    probe: float = 0.004,
    contenders: int = 9,
) -> Iterator[None]:
    """Probe more waves in each round, then leap. A search can resume from its best point."""
    budget = portion * min(steps, problem.model.left())
    last = int(problem.model.queries.max()) + budget
    fit = unprobed_fit(problem, rows, contenders)
    probed, stalls, checked, total = 0, 0, 0, len(fit.basis.order)
    while True:
        yield
        is_due = 4 * checked + 3 <= probed < total / 2
        estimate = slopes(problem, rows, fit, probe * is_due)
        if probed < total / 2:
            estimate = with_stride_weights(
                problem, rows, fit, estimate, probe * (is_due and probed > 10)
            )
        checked = probed if is_due else checked
        if estimate.any():  # before the first probe, only a prior has anything to say
            before = fit.best_value
            leap(problem, rows, fit, estimate)
            stalls = stalls + 1 if (fit.best_value < before).float().mean() < 0.3 else 0
            yield
        left = last - int(problem.model.queries.max()) - 3
        count = int(min(3 + 0.3 * probed, left, 3 * total - probed, total))
        # Where the network is far from linear, a search makes better use of a tight budget.
        if count < 1 or (stalls >= 2 and probed > 50 and budget < 2 * total):
            break
        probe_waves(problem, rows, fit, range(probed, probed + count), probe)
        probed += count
    rows.best = choose(rows.met > 0, rows.best, fit.best)


def with_stride_weights(
    problem: Problem, rows: Rows, fit: LinearFit, slopes: Tensor, probe: float
) -> Tensor:
    """A strided network heeds some pixels of each 2x2 cell more, which coarse waves cannot show.

    With a `probe` above zero, the weights of the four are measured anew.
    """
    down, across = (torch.arange(size, device=slopes.device) % 2 for size in slopes.shape[3:])
    corner = 2 * down[:, None] + across
    if probe:
        parts = [slopes * (corner == k) for k in range(4)]
        weights = measured_weights(problem, rows, fit, parts, probe) + 1e-3
        fit.stride_weights = weights / weights.mean(1, keepdim=True)
    return slopes * fit.stride_weights[:, None, None, corner]


def measured_weights(
    problem: Problem, rows: Rows, fit: LinearFit, parts: list[Tensor], probe: float
) -> Tensor:
    """By what to multiply each part of an estimate of the slopes, from one probe along it."""
    closest = (rows.sign.flatten(1) * fit.margins).argmin(1)
    row, weights = torch.arange(len(closest), device=closest.device), []
    for part in parts:
        step = probe * rows.low[0].numel() ** 0.5 * unit(-part[row, closest])
        point = (rows.delta + step).clamp_(rows.low, rows.high)
        scores = problem.measure(rows, point, judge_with_scores).scores
        seen, expected = (
            margins_in(scores, rows, fit.contenders) - fit.margins,
            rise(part, point - rows.delta),
        )
        weights.append((seen * expected).sum(1) / expected.square().sum(1))
    return torch.stack(weights, 1).nan_to_num(1, 1, 1).relu()


def judge_with_scores(problem: Problem, rows: Rows) -> Outcome:
    """The outcome, with the scores (N, classes) that led to it."""
    seen = []

    def noting(scores: Tensor, rows: Rows) -> Tensor:
        seen.append(scores)
        return problem.loss(scores, rows)

    return replace(replace(problem, loss=noting).judge(rows), scores=seen[0].flatten(1))


def margins_in(scores: Tensor, rows: Rows, contenders: Tensor) -> Tensor:
    """The margin against each of the contenders, then against the best of all other classes."""
    labels = rows.labels.flatten(1)
    others = scores.scatter(1, torch.cat([labels, contenders], 1), -math.inf)
    rivals = torch.cat([scores.gather(1, contenders), others.amax(1, keepdim=True)], 1)
    return rows.sign.flatten(1) * (scores.gather(1, labels) - rivals)


def rise(slopes: Tensor, delta: Tensor) -> Tensor:
    """What a change does to each margin: (N, rivals)."""
    return (slopes.flatten(2) @ delta.flatten(1)[:, :, None])[..., 0]


def probe_waves(problem: Problem, rows: Rows, fit: LinearFit, numbers: range, probe: float) -> None:
    """Measure the slope of each margin along some waves, near `rows.delta`."""
    total = len(fit.basis.order)
    length, reach = probe * total**0.5, 2.5 * probe
    # Away from the faces of the box, which would clip the waves.
    centre = rows.delta.clamp(rows.low + reach, rows.high - reach).clamp(rows.low, rows.high)
    base = margins_in(problem.measure(rows, centre, judge_with_scores).scores, rows, fit.contenders)
    missing = min(numbers.stop, total) - fit.amplitudes.shape[2]
    amplitudes = functional.pad(fit.amplitudes, (0, missing))
    turns = torch.arange(numbers.start, numbers.stop, device=centre.device) % total
    for some in turns.split(max(1, problem.model.batch_size // len(centre))):
        # Random signs turn the error from curvature into noise, where it would add up.
        signed = length * torch.randn_like(some, dtype=centre.dtype).sign()
        waves = fit.basis.waves(some) * signed.view(-1, 1, 1, 1)
        scores = measure_around(problem, rows, centre, waves[:, None], judge_with_scores).scores
        margins = torch.stack(
            [margins_in(each, rows, fit.contenders) for each in scores.split(len(centre))], 2
        )
        amplitudes[..., some] = ((margins - base[..., None]) / signed).nan_to_num(0, 0, 0)
    fit.amplitudes = amplitudes


def measure_around(
    problem: Problem, rows: Rows, centre: Tensor, offsets: Tensor, judge: Judge | None = None
) -> Outcome:
    """The outcomes at `offsets` (K, N, C, H, W) from a centre, within the box: K * N rows."""
    points = (centre + offsets).clamp_(rows.low, rows.high).flatten(0, 1)
    repeated = torch.arange(len(points), device=points.device) % len(centre)
    return problem.measure(rows if len(offsets) == 1 else rows[repeated], points, judge)


def unprobed_fit(problem: Problem, rows: Rows, contenders: int) -> LinearFit:
    rows.delta = torch.zeros_like(rows.low)
    clean = problem.measure(rows, rows.delta, judge_with_scores)
    problem.keeper(problem, rows, clean)
    others = clean.scores.scatter(1, rows.labels.flatten(1), -math.inf)
    rivals = others.topk(min(contenders, others.shape[1] - 1) - 1).indices
    margins = margins_in(clean.scores, rows, rivals)
    fit = LinearFit(
        basis=CosineBasis(rows.low),
        contenders=rivals,
        margins=margins,
        amplitudes=margins[:, :, None][..., :0],
        stride_weights=rows.met.new_ones(len(rows.met), 4),
        radius=rows.radius,
        best=rows.delta,
        best_value=torch.full_like(rows.met, math.inf),
    )
    return rows.track(fit)


def leap_within_ball(problem: Problem, rows: Rows, fit: LinearFit, slopes: Tensor) -> None:
    """Go to the linear model's best point."""
    offsets = fit.margins - rise(slopes, rows.delta)
    point = best_point(problem, rows, rows.ball, slopes, offsets)
    loss = try_point(problem, rows, fit, point).loss
    fit.best = choose(loss < fit.best_value, point, fit.best)
    fit.best_value = fit.best_value.fmin(loss)


def best_point(problem: Problem, rows: Rows, ball: Ball, slopes: Tensor, offsets: Tensor) -> Tensor:
    """Where the linear model meets the goal best: past any one rival, or ahead of them all."""
    leaving = rows.sign.flatten() > 0
    corners = torch.stack([linear_minimiser(problem, ball, slope) for slope in slopes.unbind(1)], 1)
    gains = -(slopes * corners).sum((2, 3, 4))
    ratio = offsets / gains.clamp(min=1e-20)
    nearest = (ratio if math.isinf(problem.eps) else offsets - gains).argmin(1)
    point = corners[torch.arange(len(corners), device=nearest.device), nearest]
    if leaving.all():
        return point
    # Frank-Wolfe on a soft maximum of the margins.
    mixed, softness = rows.delta, 0.03 * gains.mean(1, keepdim=True).clamp(min=1e-20)
    for count in range(12):
        weights = ((offsets + rise(slopes, mixed)) / softness).softmax(1).nan_to_num(0)
        slope = (weights[:, None] @ slopes.flatten(2)).view(point.shape)
        mixed = mixed.lerp(linear_minimiser(problem, ball, slope), 2 / (count + 3))
    return choose(leaving, point, problem.distance.project(1.05 * mixed, ball))


def linear_minimiser(problem: Problem, ball: Ball, slope: Tensor) -> Tensor:
    """The point of the ball and the box at which a linear function is least."""
    direction = problem.distance.steepest(slope, torch.zeros_like(slope), ball)
    return problem.distance.project(2 * ball.radius * direction, ball)


def try_point(problem: Problem, rows: Rows, fit: LinearFit, delta: Tensor) -> Outcome:
    """Move to an admissible point."""
    outcome = problem.measure(rows, delta, judge_with_scores)
    problem.keeper(problem, rows, outcome)
    rows.delta = delta
    fit.margins = margins_in(outcome.scores, rows, fit.contenders).nan_to_num(0, 0, 0)
    return outcome


def measured_slopes(problem: Problem, rows: Rows, fit: LinearFit, probe: float) -> Tensor:
    """The gradient of each margin, (N, rivals, C, H, W): zero along the waves yet to be probed."""
    return fit.basis.compose(fit.amplitudes)


def soft_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin to leave a label, and cross-entropy to reach one, squashed into (-1, 0).

    A margin is a poor guide to a target: it rewards pushing down one rival while the next rises.
    Squashing keeps the order for one label; among many, it favours those that are about to flip.
    """
    gap = margin(scores, rows).where(rows.sign > 0, log_odds(scores, rows))
    return -1 / (1 + functional.softplus(gap))


def ray_search(
    problem: Problem, rows: Rows, *, origin: Origin, steps: int = 5000
) -> Iterator[None]:
    """Flip the signs of ever smaller blocks. After each success, shorten the ray while it holds."""

    def walk() -> Iterator[None]:
        block = torch.zeros_like(rows.radius, dtype=torch.long)
        reach, cut = size_of(problem, rows), torch.full_like(rows.radius, 0.1)
        state = rows.track(Ray(ray=rows.delta, reach=reach, block=block, cut=cut, hit=block == 0))
        while True:
            # A value that the box or the start holds at zero has to be able to move, too.
            flipped = torch.where(state.ray > 0, -state.reach, state.reach)
            ray = state.ray.where(state.hit | ~nth_block(state.ray, state.block), flipped)
            reach = state.reach * (1 - state.cut * state.hit)
            hit = move_if_met(problem, rows, ray.clamp(-reach, reach))
            state.ray, state.reach = ray.where(hit, state.ray), reach.where(hit, state.reach)
            adapted = (state.cut * torch.where(hit, 2, 0.5)).clamp(0.01, 0.2)
            state.cut, state.block = adapted.where(state.hit, state.cut), state.block + ~state.hit
            state.hit = hit
            yield

    return walk_from(problem, rows, origin, walk(), steps)


def move_if_met(problem: Problem, rows: Rows, trial: Tensor) -> Tensor:
    """Move the rows whose trial meets the goal there, and say which they are: (N, 1, 1, 1)."""
    outcome = problem.evaluate(rows, trial.clamp(rows.low, rows.high))
    rows.delta = choose(outcome.met > 0, outcome.delta, rows.delta)
    return outcome.met.view(-1, 1, 1, 1) > 0


def walk_from(
    problem: Problem, rows: Rows, origin: Origin, walk: Iterator[None], steps: int
) -> Iterator[None]:
    """A first success, for at most a tenth of a long search; then an endless walk, cut short."""
    tries = max(steps // 10, min(steps // 2, 30), 1)
    return itertools.islice(itertools.chain(origin(problem, rows, tries), walk), int(steps) + 1)


def size_of(problem: Problem, rows: Rows) -> Tensor:
    return problem.distance.size(rows.delta, rows.ball).view(-1, 1, 1, 1)


def nth_block(like: Tensor, number: Tensor) -> Tensor:
    """For each row, a mask: one channel at a time, then its quarters, their quarters, and so on."""
    _, channels, height, width = like.shape
    levels = (max(height, width) - 1).bit_length() + 1
    sides = 2 ** torch.arange(levels, device=like.device)
    counts = channels * sides.clamp(max=height) * sides.clamp(max=width)
    ends = counts.cumsum(0)
    number = number % ends[-1]
    level = torch.bucketize(number, ends, right=True)
    down, across = sides[level].clamp(max=height), sides[level].clamp(max=width)
    block = number - (ends - counts)[level]
    channel, row, column = (torch.arange(n, device=like.device) for n in like.shape[1:])
    in_channel = channel[:, None, None] == block % channels
    in_row = row[:, None] * down // height == block // channels // across
    return in_channel & in_row & (column * across // width == block // channels % across)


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
        donors = rows.track(Column(values=ranked_donors(problem, rows, pool)[:, :tries]))

    def draw(count: int) -> Tensor:
        turn, is_noise = divmod(count, 2)
        if is_noise or not is_in_pixels or turn >= len(pool):
            return large_noise(rows, turn)
        return pool[donors.values[:, turn]] - rows.x

    yield from nearest_success(problem, rows, tries, draw)


def nearest_success(
    problem: Problem, rows: Rows, tries: int, draw: Callable[[int], Tensor]
) -> Iterator[None]:
    """Shorten a success while it holds, else try a new draw at the length to beat.

    The rows that have none after `tries` are given up.
    """
    never = torch.zeros_like(rows.radius, dtype=torch.bool)
    state = rows.track(Successes(found=never, hit=never))
    for count in range(tries):
        if count >= 30 and state.found.all():
            break
        trial = choose(state.hit, rows.delta, draw(count).clamp(rows.low, rows.high))
        scale = 0.8 * euclidean(rows.delta) / euclidean(trial).clamp(min=1e-20)
        state.hit = move_if_met(problem, rows, trial * scale.clamp(max=1).where(state.found, 1))
        state.found = state.found | state.hit
        yield
    rows.done = ~state.found.flatten()
    yield


def large_noise(rows: Rows, count: int) -> Tensor:
    """From a few blotches to white noise, in turn."""
    return (rows.high - rows.low) * grid_noise(rows.low, (4, 8, 2, 16, 6, 2**16)[count % 6])


def ranked_donors(problem: Problem, rows: Rows, pool: Tensor) -> Tensor:
    """For each row, the indices of the pool: first by how well their labels suit, then nearest."""
    payers = rows.index[torch.arange(len(pool), device=pool.device) % len(rows.index)]
    predicted = problem.predict(Rows(x=pool, index=payers)).flatten(1)
    some = slice(None, None, 1 + predicted.shape[1] // 64)
    agreement = (rows.labels.flatten(1)[:, None, some] == predicted[:, some]).float().mean(2)
    apart = torch.cdist(rows.x.flatten(1), pool.flatten(1)) / pool[0].numel() ** 0.5
    return (rows.sign.flatten(1)[:, :1] * agreement + apart / 64).argsort(dim=1)


def missed(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is not met: all that labels can tell."""
    return 1 - (margin(scores, rows) < 0).float()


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
        self.pool = whole_limit("passes", passes) * len(x)

    @property
    def spent(self) -> int:
        return int(self.passes.sum())

    def __call__(self, images: Tensor, index: Tensor) -> Tensor:
        cost = len(images) * (1 + images.requires_grad)
        if math.isfinite(self.pool) and self.spent + cost > self.pool:
            raise BudgetSpent
        return super().__call__(images, index)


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


@record
class Nearness(Table):
    """How near each image is to breaking."""

    margin: Tensor  # the lowest found so far
    nearest: Tensor  # the point that has it
    tries: Tensor = UNSET  # recent runs that gained nothing
    rivals: Tensor = UNSET  # (N, rivals), as are the rest
    gaps: Tensor = UNSET  # the clean margin over each rival
    pairs: Tensor = UNSET  # the lowest margin over each rival
    duels: Tensor = UNSET  # the runs that were made against each rival
    last_break: int = 0  # the passes that had been spent by then


@record
class Column(Table):
    """The state of a block that needs only one tensor."""

    values: Tensor


TINY = 1e-37  # the least divisor: near the smallest normal float32
Start = Callable[["Problem", Rows], Tensor]
HUGE = 1e9  # stands in for an infinite value, and leaves room to add and to square


def random_signs(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape).bernoulli_().mul_(2).sub_(1)


def cosine_matrix(like: Tensor, size: int) -> Tensor:
    """One wave in each row, the slowest first."""
    span = torch.arange(size, device=like.device)
    waves = torch.cos(math.pi / size * span[:, None] * (span + 0.5))
    return waves / torch.linalg.vector_norm(waves, dim=1, keepdim=True)


class CosineBasis:
    """Of one shape of perturbation. Waves are numbered from coarse to fine."""

    def __init__(self, like: Tensor) -> None:
        self.shape = like.shape[-3:]
        self.colours, self.down, self.across = (cosine_matrix(like, size) for size in self.shape)
        colour, down, across = (torch.arange(size, device=like.device) for size in self.shape)
        frequency = (down[:, None] / len(down)).hypot(across / len(across))
        # Networks respond to finer detail in brightness than in colour.
        self.order = (
            (frequency * (1 + 2 * (colour > 0))[:, None, None]).flatten().argsort(stable=True)
        )

    def waves(self, numbers: Tensor) -> Tensor:
        """Some waves, (len(numbers), C, H, W). After the last, the numbers start again."""
        place, (_, height, width) = self.order[numbers % len(self.order)], self.shape
        colour, down = self.colours[place // (height * width)], self.down[place // width % height]
        return torch.einsum("nc,nh,nw->nchw", colour, down, self.across[place % width])

    def analyse(self, images: Tensor) -> Tensor:
        """From (..., C, H, W) to the amplitude of each wave."""
        channels = (self.down @ images @ self.across.T).flatten(-2)
        return (self.colours @ channels).flatten(-2)[..., self.order]

    def compose(self, amplitudes: Tensor) -> Tensor:
        """The sum of the first waves, with these amplitudes."""
        channels = amplitudes.new_zeros(*amplitudes.shape[:-1], len(self.order))
        channels[..., self.order[: amplitudes.shape[-1]]] = amplitudes
        channels = self.colours.T @ channels.unflatten(-1, (self.shape[0], -1))
        return self.down.T @ channels.unflatten(-1, self.shape[1:]) @ self.across


@record
class LinearFit(Table):
    """What is known of the margins over some rival classes, near `rows.delta`."""

    basis: CosineBasis
    contenders: Tensor  # the rivals that have a margin of their own
    margins: Tensor  # (N, rivals)
    amplitudes: Tensor  # (N, rivals, waves): the slope along each wave that was probed
    stride_weights: Tensor  # of the four pixels in each 2x2 cell
    surrogate_weights: Tensor = UNSET
    radius: Tensor  # how far the boundary seems to be
    best: Tensor  # the best point that a leap has tried
    best_value: Tensor  # its loss, or its size in a search for the smallest


def total(values: Tensor) -> Tensor:
    return values.sum((1, 2, 3), keepdim=True)


def unit(vector: Tensor) -> Tensor:
    """Of Euclidean length one, even where the squares would overflow or underflow."""
    vector = vector / vector.abs().amax((1, 2, 3), keepdim=True).clamp(min=TINY)
    return vector / total(vector.square()).sqrt().clamp(min=1)


@record
class WalkResult(Result):
    started: Tensor  # whether any point met the goal, at any size


class WalkProblem(Problem):
    """Its result also says whether an image's walk `started`: some point met the goal, at any size.

    Where none did, a failure says nothing about how robust the image is.
    """

    def solve(self, optimizer: Optimizer) -> WalkResult:
        started, keeper = torch.zeros_like(self.model.queries, dtype=torch.bool), self.keeper

        def noting(problem: Problem, rows: Rows, outcome: Outcome) -> None:
            started[rows.index] |= outcome.met > 0
            keeper(problem, rows, outcome)

        self.keeper = noting
        result = super().solve(optimizer)
        return WalkResult(**vars(result), started=started.to(self.x.device))


BOUND_TOLERANCE = 1 + 1e-6  # for the rounding of a size


def keep_smallest(problem: Problem, rows: Rows, outcome: Outcome) -> None:
    """Keep the smallest point within eps that meets the goal. With a bound, any such will do."""
    size = problem.distance.size(outcome.delta, rows.ball)
    better = (outcome.met > 0) & (size < rows.smallest) & (size <= problem.eps * BOUND_TOLERANCE)
    rows.smallest = choose(better, size, rows.smallest)
    rows.best = choose(better, outcome.delta, rows.best)
    rows.met = choose(better, outcome.met, rows.met)
    rows.done = rows.smallest == 0 if math.isinf(problem.eps) else rows.met > 0


class PredictedLabels(ClassScores):
    """One-hot scores that tell the predicted label and nothing else.

    The network may return scores or integer labels; `outputs` bounds the latter. A negative label
    is a refusal to answer. Like a NaN score it reads as NaN, which meets no goal.
    """

    def __init__(self, *, outputs: int = 1024, pixelwise: bool = False) -> None:
        super().__init__()
        self.outputs, self.pixelwise = outputs, pixelwise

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
            if self.pixelwise:
                scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
            top, classes = scores.max(1, keepdim=True), scores.shape[1]
            labels = top.indices.masked_fill(top.values.isnan(), -1)
        else:
            size = images.shape[2:] if self.pixelwise else (1, 1)
            labels, classes = answer.long().reshape(len(images), 1, *size), self.outputs
            if labels.max() >= classes:
                raise ValueError(f"the model gave the label {labels.max()}: set `outputs` above it")
        blank = images.new_zeros(len(images), classes, *labels.shape[2:], dtype=torch.float32)
        return blank.scatter_(1, labels.relu(), 1.0).masked_fill_(labels < 0, torch.nan)


Origin = Callable[[Problem, Rows, int], Iterator[None]]


@record
class Ray(Table):
    ray: Tensor
    reach: Tensor
    block: Tensor  # the number of the next block to flip
    cut: Tensor  # the share by which the ray is shortened after a success
    hit: Tensor  # whether the last trial met the goal


@record
class Successes(Table):
    found: Tensor  # at any trial so far
    hit: Tensor  # at the last trial


def euclidean(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)


def grid_noise(like: Tensor, cells: int) -> Tensor:
    """Gaussian noise on a grid of at most `cells` by `cells`, interpolated to full size."""
    count, channels, height, width = like.shape
    coarse = like.new_empty(count, channels, min(cells, height), min(cells, width)).normal_()
    return functional.interpolate(coarse, (height, width), mode="bilinear")


@record
class LaneResult(Result):
    met: Tensor  # the lane's own criterion
    after: Tensor  # the passes that the lane had spent when the goal was first met, or -1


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


@record
class Lane:
    problem: Problem
    optimizer: Optimizer
    weaker_by: int = 0  # steps down from the adversary's knowledge: gradients, scores, labels
    is_relaxed: bool = False  # its problem lacks a constraint, so its successes prove nothing
    resumes: bool = False  # it starts from the best point of the other lanes
    on_surrogate: bool = False  # it costs no pass through the victim
    admits: Callable[[Tensor, Tensor], Tensor] | None = None  # a bound that its problem lacks

    @property
    def is_pooled(self) -> bool:
        return isinstance(self.problem.model, PooledModel)

    def rationed_model(self, images: int, budget: float) -> Model:
        """With counters of its own, and `budget` passes for each of so many images."""
        own, x = self.problem.model, self.problem.x
        if own.network is None:
            raise ValueError("this attack also uses a surrogate: pass `surrogate=`")
        if self.is_pooled:
            model = PooledModel(own.network, x, reader=own.reader, batch_size=own.batch_size)
            model.pool = budget * images
            return model
        if math.isinf(budget):
            return Model(own.network, x, reader=own.reader, batch_size=own.batch_size)
        return LimitedModel(
            own.network, x, reader=own.reader, batch_size=own.batch_size, passes=budget
        )

    def run(self, index: Tensor, budget: float, start: Tensor) -> LaneResult:
        model = self.rationed_model(len(index), budget)
        after = torch.full_like(model.passes, -1)

        def noting(problem: Problem, rows: Rows, outcome: Outcome) -> None:
            is_first = (outcome.met > 0) & (after[rows.index] < 0)
            after[rows.index] = torch.where(is_first, model.passes.sum(), after[rows.index])
            self.problem.keeper(problem, rows, outcome)

        def search(problem: Problem, rows: Rows) -> Iterator[None]:
            if self.resumes and start.shape == rows.low.shape:
                rows.delta = problem.distance.project(start, rows.ball)
                problem.evaluate(rows, rows.delta)
            yield from self.optimizer(problem, rows)

        problem = replace(self.problem, model=model, keeper=noting)
        rows = problem.load(index.cpu())
        x, rows = rows.x, replace(rows, ball=problem.ball_around(rows.x))
        found = problem.search(rows, lambda *both: until_spent(*both, optimizer=search))
        self.problem.model.batch_size = model.batch_size  # as far as it had to shrink
        return LaneResult(
            adversarial=problem.space.render(x, found.delta),
            delta=found.delta,
            success=found.met > 0,
            met=found.met,
            after=after[index],
            queries=model.queries,  # for all images, as are the passes
            passes=model.passes,
        )


@record
class Points(Table):
    """A point for each of some images, with the verdict on it."""

    images: Tensor
    delta: Tensor
    met: Tensor  # the criterion and the loss are means over the draws
    loss: Tensor
    size: Tensor  # of a success if the smallest is sought, and else infinite
    is_settled: Tensor  # nothing is left to gain


@record
class RaceResult(Result):
    lane: Tensor  # which of LANES found the point, or -1
    after: Tensor  # the passes that all images had cost when this one was broken, or -1
    started: Tensor  # false if a search that starts from a success found none, at any size
    converged: Tensor  # false if images were still falling at the end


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


# As generated, the lines above had the checksum 47e2ef8904bc5b8d
