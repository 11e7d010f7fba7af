"""Which lane gets which images, and how many passes: the budget follows the yield."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.model import plain_number, whole_limit
from advgen.templates.blocks.optimizers.race.lanes import Lane, share_findings
from advgen.templates.blocks.optimizers.race.standings import RaceResult, Standings
from advgen.templates.blocks.problem import Loss

TRIAL_IMAGES = 4  # on which a lane of a weaker adversary is tried
TRIAL_SHARE = 0.02  # of the first lane's passes, for each such trial
LEAST_TRIAL = 40  # passes for each image
LONG_TRIAL = 300  # the same for labels, and for scores once the first lane has been beaten
DEEPENING = 4  # a lane that yields gets so many times the passes
SEVERAL = 3  # images
LATE = 0.8  # of a run
LONG_RUN = 100  # passes for each survivor
REPEATS = 2  # of a lane under which images were still falling at the end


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
