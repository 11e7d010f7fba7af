"""Optimisers that use curvature: estimated from gradients (L-BFGS), or measured (Newton-CG)."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from advgen.templates.blocks.core.tensors import total, unit
from advgen.templates.blocks.model import BudgetSpent
from advgen.templates.blocks.problem import Estimator, Problem, Start
from advgen.templates.blocks.rows import Outcome, Rows, Table, choose, record


@record
class TrustRegion(Table):
    gradient: Tensor  # at the current point
    trust: Tensor  # the length of a step, in radii
    curved: Tensor  # whether the next step uses the curvature


def begin_trials(problem: Problem, rows: Rows, delta: Tensor, estimator: Estimator) -> TrustRegion:
    outcome = problem.evaluate(rows, delta, estimator)
    rows.delta, rows.loss = delta, outcome.loss
    trust, curved = torch.ones_like(rows.radius), torch.ones_like(rows.done)
    return rows.track(TrustRegion(gradient=outcome.gradient, trust=trust, curved=curved))


@record
class CurvaturePairs(Table):
    moves: Tensor  # (N, memory, ...), with the newest first
    changes: Tensor  # of the gradient, for each move
    scale: Tensor  # the first guess at the inverse Hessian


def hessian_times(problem: Problem, rows: Rows, vector: Tensor) -> Tensor:
    """By backpropagating through backpropagation, which is charged as two more passes."""

    def product(problem: Problem, rows: Rows) -> Outcome:
        model, before = problem.model, problem.model.passes.clone()
        # Fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            rows.delta = rows.delta.detach().requires_grad_()
            outcome = problem.judge(rows)
            charged = 2 * model.passes - before
            if (charged > model.max_passes).any():
                raise BudgetSpent
            model.passes.copy_(charged)
            (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta, create_graph=True)
            # The zero keeps the graph alive where the loss is linear.
            along = (gradient * rows.payload + 0 * rows.delta).sum()
            (curved,) = torch.autograd.grad(along, rows.delta)
        return Outcome(met=outcome.met, gradient=curved.nan_to_num(0, 0, 0))

    return problem.measure(replace(rows, payload=vector), rows.delta, product).gradient


def free_values(rows: Rows, state: TrustRegion) -> Tensor:
    """The values that the box does not hold against the gradient."""
    return torch.where(state.gradient > 0, rows.delta > rows.low, rows.delta < rows.high)


def trusted_step(problem: Problem, rows: Rows, state: TrustRegion, slope: Tensor) -> Tensor:
    """As far against `slope` as is trusted: in the norm of the ball, or without one in L2."""
    in_ball = rows.radius * problem.distance.steepest(slope, rows.delta, rows.ball)
    return state.trust * torch.where(rows.radius.isfinite(), in_ball, -unit(slope))


def try_newton_step(
    problem: Problem, rows: Rows, state: TrustRegion, solved: Tensor, estimator: Estimator
) -> tuple[Tensor, Tensor]:
    """Try `solved` (the gradient over the Hessian) or less; return the move and gradient's change.

    Projection can turn a Newton step uphill, so a failed one is followed by a plain one.
    """
    if rows.loss.isnan().any():  # the ball has changed, and the point with it
        rows.loss = problem.evaluate(rows, rows.delta).loss
    slope = choose(state.curved, solved, state.gradient * free_values(rows, state))
    step = trusted_step(problem, rows, state, slope)
    is_near = state.curved & (total(solved.square()) < total(step.square())).flatten()
    moved = problem.distance.project(rows.delta + choose(is_near, -solved, step), rows.ball)
    trial = problem.evaluate(rows, moved, estimator)
    pair = moved - rows.delta, trial.gradient - state.gradient
    # A row that no step helps sits on a kink, or holds a lucky draw of a random loss: it moves on.
    stuck = state.trust.flatten() < 1e-3
    accepted = (trial.loss < rows.loss.nan_to_num(math.inf)) | stuck
    rows.delta = choose(accepted, moved, rows.delta)
    rows.loss = choose(accepted, trial.loss, rows.loss)
    state.gradient = choose(accepted, trial.gradient, state.gradient)
    state.trust = choose(accepted, (1.5 * state.trust).clamp(max=2), state.trust / 2)
    state.trust = choose(stuck, torch.rand_like(state.trust), state.trust)
    state.curved = accepted | ~state.curved
    return pair


def inverse_hessian_times(vector: Tensor, moves: Tensor, changes: Tensor, scale: Tensor) -> Tensor:
    """The two-loop recursion, over pairs (N, memory, ...) with the newest first; zeros are idle."""
    earlier = []
    for move, change in zip(moves.unbind(1), changes.unbind(1), strict=True):
        curvature = total(move * change).clamp(min=1e-30)
        weight = total(move * vector) / curvature
        vector = vector - weight * change
        earlier.append((move, change, curvature, weight))
    vector = scale * vector
    for move, change, curvature, weight in reversed(earlier):
        vector = vector + (weight - total(change * vector) / curvature) * move
    return vector


def limited_bfgs(
    problem: Problem,
    rows: Rows,
    *,
    start: Start,
    estimator: Estimator,
    steps: int = 40,
    memory: int = 5,
) -> Iterator[None]:
    """Projected L-BFGS. Each step tries one point, and learns from it even if it is worse."""
    state = begin_trials(problem, rows, start(problem, rows), estimator)
    nothing = torch.stack([torch.zeros_like(rows.delta)] * memory, 1)
    # Until there is curvature to learn from, the step is too long to be taken whole.
    scale = 1e4 / state.gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20)
    past = rows.track(CurvaturePairs(moves=nothing, changes=nothing, scale=scale))
    yield
    for _ in problem.model.schedule(steps):
        free = free_values(rows, state)
        solved = inverse_hessian_times(state.gradient * free, past.moves, past.changes, past.scale)
        move, change = try_newton_step(
            problem, rows, state, (solved * free).nan_to_num(0), estimator
        )
        convex = (total(unit(move) * unit(change)) > 1e-3).flatten()
        past.scale = choose(convex, total(move * change) / total(change.square()), past.scale)
        past.moves = choose(convex, torch.cat([move[:, None], past.moves[:, :-1]], 1), past.moves)
        changes = torch.cat([change[:, None], past.changes[:, :-1]], 1)
        past.changes = choose(convex, changes, past.changes)
        yield
    problem.evaluate(rows, rows.delta)


def conjugate_gradients(problem: Problem, rows: Rows, state: TrustRegion, products: int) -> Tensor:
    """Solves (Hessian + damping) p = gradient, as far as the curvature stays positive."""
    free = free_values(rows, state)
    length = total((state.gradient * free) * unit(state.gradient * free))
    reach = total(trusted_step(problem, rows, state, state.gradient * free).square()).sqrt()
    # Where the loss is flat, this damping makes the solution twice the trusted step.
    damping = length / (2 * reach).clamp(min=1e-20)
    residual = search = unit(state.gradient * free)
    solved, going = torch.zeros_like(search), torch.ones_like(length, dtype=torch.bool)
    for count in range(products):
        curved = hessian_times(problem, rows, search) * free + damping * search
        curvature, left = total(search * curved), total(residual.square())
        going = going & (curvature > 0) & (left > 1e-10)
        distance = torch.where(going, left / curvature, 0 if count else 1 / damping).nan_to_num(0)
        solved, residual = solved + distance * search, residual - going * distance * curved
        search = going * (residual + total(residual.square()) / left.clamp(min=1e-10) * search)
    return (length * solved).nan_to_num(0)


def newton_cg(
    problem: Problem,
    rows: Rows,
    *,
    start: Start,
    estimator: Estimator,
    steps: int = 20,
    products: int = 2,
) -> Iterator[None]:
    """Projected, damped Newton steps, each solved from a few Hessian-vector products."""
    state = begin_trials(problem, rows, start(problem, rows), estimator)
    yield
    for _ in problem.model.schedule(steps):
        solved = conjugate_gradients(problem, rows, state, products)
        try_newton_step(problem, rows, state, solved, estimator)
        yield
    problem.evaluate(rows, rows.delta)
