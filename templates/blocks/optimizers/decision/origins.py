"""What every attack on labels starts with: a first point that meets the goal, however far out.

Each step asks one question about each row, so a budget is used to its last query. Between steps,
`rows.delta` is a point that meets the goal.
"""

import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import euclidean, grid_noise
from advgen.templates.blocks.problem import Optimizer, Problem, Result
from advgen.templates.blocks.rows import Column, Outcome, Rows, Table, choose, record

Origin = Callable[[Problem, Rows, int], Iterator[None]]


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


@record
class Successes(Table):
    found: Tensor  # at any trial so far
    hit: Tensor  # at the last trial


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


def from_noise(problem: Problem, rows: Rows, tries: int) -> Iterator[None]:
    rows.delta = torch.zeros_like(rows.low)
    problem.evaluate(rows, rows.delta)
    yield
    yield from nearest_success(problem, rows, tries, lambda count: large_noise(rows, count))


def ranked_donors(problem: Problem, rows: Rows, pool: Tensor) -> Tensor:
    """For each row, the indices of the pool: first by how well their labels suit, then nearest."""
    payers = rows.index[torch.arange(len(pool), device=pool.device) % len(rows.index)]
    predicted = problem.predict(Rows(x=pool, index=payers)).flatten(1)
    some = slice(None, None, 1 + predicted.shape[1] // 64)
    agreement = (rows.labels.flatten(1)[:, None, some] == predicted[:, some]).float().mean(2)
    apart = torch.cdist(rows.x.flatten(1), pool.flatten(1)) / pool[0].numel() ** 0.5
    return (rows.sign.flatten(1)[:, :1] * agreement + apart / 64).argsort(dim=1)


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
