"""What the attacks on labels share: a first success, and probes around the decision boundary.

Each step asks one question about each row, so a budget is used to its last query. Between steps,
`rows.delta` is a point that meets the goal.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.problem import Optimizer, Problem
from advgen.templates.blocks.rows import Rows, choose

Origin = Callable[[Problem, Rows, int], Iterator[None]]


class WalkProblem(Problem):
    """Its result also says whether an image's walk `started`: some point met the goal, at any size.

    Where none did, a failure says nothing about how robust the image is.
    """

    def solve(self, optimizer: Optimizer) -> Rows:
        started, keeper = torch.zeros_like(self.model.queries, dtype=torch.bool), self.keeper

        def noting(problem: Problem, rows: Rows, outcome: Rows) -> None:
            started[rows.index] |= outcome.met > 0
            keeper(problem, rows, outcome)

        self.keeper = noting
        result = super().solve(optimizer)
        result.started = started.to(self.x.device)
        return result


def move_if_met(problem: Problem, rows: Rows, trial: Tensor) -> Tensor:
    """Move the rows whose trial meets the goal there, and say which they are: (N, 1, 1, 1)."""
    outcome = problem.evaluate(rows, trial.clamp(rows.low, rows.high))
    rows.delta = choose(outcome.met > 0, outcome.delta, rows.delta)
    return outcome.met.view(-1, 1, 1, 1) > 0


def euclidean(delta: Tensor) -> Tensor:
    return torch.linalg.vector_norm(delta, dim=(1, 2, 3), keepdim=True)


def grid_noise(like: Tensor, cells: int) -> Tensor:
    """Gaussian noise on a grid of at most `cells` by `cells`, interpolated to full size."""
    count, channels, height, width = like.shape
    coarse = like.new_empty(count, channels, min(cells, height), min(cells, width)).normal_()
    return functional.interpolate(coarse, (height, width), mode="bilinear")


def informative_noise(delta: Tensor, asked: int, detail: float) -> Tensor:
    """A unit vector in about as many dimensions as `asked` answers of one bit can pin down.

    It is strongest where `delta` has grown, since the model has been sensitive there.
    """
    # A grid of varying size, so that successive probes do not stay in one subspace.
    cells = (
        detail * math.sqrt((asked + 100) / delta.shape[1]) * (0.5 + torch.rand((), device="cpu"))
    )
    energy = delta.square().mean(1, keepdim=True)
    emphasis = (1 + energy / energy.mean((2, 3), keepdim=True).clamp(min=1e-30)).sqrt()
    return unit(grid_noise(delta, math.ceil(cells)) * emphasis)


def sideways(vector: Tensor, axis: Tensor) -> Tensor:
    """The unit vector along the part of `vector` that is at right angles to `axis`."""
    axis = unit(axis)
    return unit(vector - total(vector * axis) * axis)


def nearest_success(
    problem: Problem, rows: Rows, tries: int, draw: Callable[[int], Tensor]
) -> Iterator[None]:
    """Shorten a success while it holds, else try a new draw at the length to beat.

    The rows that have none after `tries` are given up.
    """
    rows.found = rows.hit = torch.zeros_like(rows.radius, dtype=torch.bool)
    for count in range(tries):
        if count >= 30 and rows.found.all():
            break
        trial = choose(rows.hit, rows.delta, draw(count).clamp(rows.low, rows.high))
        scale = 0.8 * euclidean(rows.delta) / euclidean(trial).clamp(min=1e-20)
        rows.hit = move_if_met(problem, rows, trial * scale.clamp(max=1).where(rows.found, 1))
        rows.found = rows.found | rows.hit
        yield
    rows.done = ~rows.found.flatten()
    yield


def loud_noise(rows: Rows, count: int) -> Tensor:
    """From a few blotches to white noise, in turn."""
    return (rows.high - rows.low) * grid_noise(rows.low, (4, 8, 2, 16, 6, 2**16)[count % 6])


def from_noise(problem: Problem, rows: Rows, tries: int) -> Iterator[None]:
    rows.delta = torch.zeros_like(rows.low)
    problem.evaluate(rows, rows.delta)
    yield
    yield from nearest_success(problem, rows, tries, lambda count: loud_noise(rows, count))


def by_promise(problem: Problem, rows: Rows, pool: Tensor) -> Tensor:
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
        rows.donors = by_promise(problem, rows, pool)[:, :tries]

    def draw(count: int) -> Tensor:
        turn, is_noise = divmod(count, 2)
        if is_noise or not is_in_pixels or turn >= len(pool):
            return loud_noise(rows, turn)
        return pool[rows.donors[:, turn]] - rows.x

    yield from nearest_success(problem, rows, tries, draw)


def boundary_normal(
    problem: Problem, rows: Rows, asked: int, draws: int, detail: float
) -> Iterator[None]:
    """Set `rows.normal`: at right angles to `rows.delta`, the way in which success lies."""
    rows.normal, rows.drift = torch.zeros_like(rows.delta), torch.zeros_like(rows.delta)
    rows.votes = torch.zeros_like(rows.radius)
    for _ in range(draws):
        noise = sideways(informative_noise(rows.delta, asked, detail), rows.delta)
        probe = rows.delta.addcmul(euclidean(rows.delta), noise, value=0.17)
        vote = 2.0 * (problem.evaluate(rows, probe.clamp_(rows.low, rows.high)).met > 0) - 1
        vote = vote.view(-1, 1, 1, 1)
        rows.normal.addcmul_(vote, noise)
        rows.drift += noise
        rows.votes += vote
        yield
    # Votes that lean one way say more about the distance to the boundary than about its normal.
    rows.normal -= rows.drift * rows.votes / (draws + 1)
