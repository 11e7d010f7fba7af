"""Optimisers that breed a population. A child is a step, so a row stops at its first success."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from advgen.templates.blocks.optimizers.score.random_search import Proposal
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, Table, choose, per_row, record


@record
class Population(Table):
    genes: Tensor  # (N, members, ...)
    losses: Tensor  # (N, members)


def unmeasured_population(rows: Rows, genes: Tensor) -> Population:
    return rows.track(Population(genes=genes, losses=rows.met.new_full(genes.shape[:2], math.inf)))


def select(problem: Problem, rows: Rows, pool: Population, genes: Tensor, place: Tensor) -> None:
    """Measure `rows.delta`. Unless it is worse, its genes replace the member at `place`."""
    loss = problem.evaluate(rows, rows.delta).loss.nan_to_num(math.inf)
    member = torch.arange(len(loss), device=loss.device), place
    fitter = loss <= pool.losses[member]
    pool.genes[member] = choose(fitter, genes, pool.genes[member])
    pool.losses[member] = choose(fitter, loss, pool.losses[member])
    rows.loss = loss


def members(pool: Population, places: Tensor) -> tuple[Tensor, ...]:
    """The genes at each column of `places`."""
    row = torch.arange(len(places), device=places.device)
    return pool.genes[row[:, None], places].unbind(1)


def genetic_search(
    problem: Problem, rows: Rows, *, proposal: Proposal, steps: int = 5000, population: int = 6
) -> Iterator[None]:
    """Cross two parents, the fitter more often; mutate the child; let it replace the weakest."""
    founders = torch.stack([proposal.first(problem, rows) for _ in range(population)], 1)
    pool = unmeasured_population(rows, founders)
    for count, progress in enumerate(problem.model.schedule(steps)):
        if count < population:
            rows.delta = problem.distance.project(pool.genes[:, count], rows.ball)
        else:
            # Losses from before a change of the ball say little.
            pool.losses.masked_fill_(rows.loss.isnan()[:, None], math.inf)
            odds = 0.3 ** pool.losses.argsort(dim=1, stable=True).argsort(1).float()
            parents = odds.multinomial(2)
            mother, father = members(pool, parents)
            pull = odds.gather(1, parents)
            from_mother = torch.rand_like(mother[:, :1]) < per_row(pull[:, 0] / pull.sum(1))
            rows.delta = problem.distance.project(mother.where(from_mother, father), rows.ball)
            rows.delta = proposal.mutate(problem, rows, progress)
        select(problem, rows, pool, rows.delta, pool.losses.argmax(1))
        yield


def decode_pixels(problem: Problem, rows: Rows, genes: Tensor) -> Tensor:
    """The perturbation for genes (N, 2 + C, pixels) in [0, 1]: row, column and colour."""
    _, channels, height, width = rows.low.shape
    down, across = (
        (genes[:, axis] * size).long().clamp(max=size - 1)
        for axis, size in enumerate((height, width))
    )
    pixels = (down * width + across)[:, None].expand(-1, channels, -1)
    low, high = rows.low.flatten(2).gather(2, pixels), rows.high.flatten(2).gather(2, pixels)
    # Where two genes meet, the greater value wins, on every device.
    blank = torch.zeros_like(rows.low).flatten(2)
    delta = blank.scatter_reduce_(
        2, pixels, low.lerp(high, genes[:, 2:]), "amax", include_self=False
    )
    return problem.distance.project(delta.view(rows.low.shape), rows.ball)


def differential_evolution(
    problem: Problem, rows: Rows, *, steps: int = 5000, population: int = 400
) -> Iterator[None]:
    """Evolve the places and colours of a few pixels: a child is a + (b - c) / 2."""
    count, channels = rows.low.shape[:2]
    pixels = max(1, int(min(problem.eps, rows.low[0].numel())))
    population = max(3, min(population, steps // 50))  # generations matter more than members
    founders = rows.low.new_empty(count, population, 2 + channels, pixels).uniform_()
    founders[:, :, 2:].round_()  # the corners of the colour cube do the most
    pool = unmeasured_population(rows, founders)
    for turn, _ in enumerate(problem.model.schedule(steps)):
        if turn < population:
            genes = pool.genes[:, turn].clone()
        else:
            base, plus, minus = members(pool, torch.rand_like(pool.losses).topk(3).indices)
            genes = (base + (plus - minus) / 2).clamp(0, 1)
        rows.delta = decode_pixels(problem, rows, genes)
        select(problem, rows, pool, genes, torch.full_like(rows.slot, turn % population))
        yield
