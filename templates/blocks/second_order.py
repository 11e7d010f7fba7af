"""Optimisers that use curvature: estimated from gradients (L-BFGS), or measured (Newton-CG)."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from advgen.templates.blocks.distances import total, unit
from advgen.templates.blocks.model import BudgetSpent
from advgen.templates.blocks.problem import Estimator, Problem
from advgen.templates.blocks.rows import Rows, choose


def begin_trials(problem: Problem, rows: Rows, delta: Tensor, estimator: Estimator) -> None:
    outcome = problem.evaluate(rows, delta, estimator)
    rows.delta, rows.loss, rows.gradient = delta, outcome.loss, outcome.gradient
    rows.trust, rows.curved = torch.ones_like(rows.radius), torch.ones_like(rows.done)


def unblocked(rows: Rows) -> Tensor:
    """The values that the box does not hold against the gradient."""
    return torch.where(rows.gradient > 0, rows.delta > rows.low, rows.delta < rows.high)


def trusted_step(problem: Problem, rows: Rows, slope: Tensor) -> Tensor:
    """As far against `slope` as is trusted: in the norm of the ball, or without one in L2."""
    in_ball = rows.radius * problem.distance.steepest(slope, rows.delta, rows)
    return rows.trust * torch.where(rows.radius.isfinite(), in_ball, -unit(slope))


def try_newton_step(
    problem: Problem, rows: Rows, solved: Tensor, estimator: Estimator
) -> tuple[Tensor, Tensor]:
    """Try `solved` (the gradient over the Hessian) or less; return the move and gradient's change.

    Projection can turn a Newton step uphill, so a failed one is followed by a plain one.
    """
    if rows.loss.isnan().any():  # the ball has changed, and the point with it
        rows.loss = problem.evaluate(rows, rows.delta).loss
    step = trusted_step(problem, rows, choose(rows.curved, solved, rows.gradient * unblocked(rows)))
    is_near = rows.curved & (total(solved.square()) < total(step.square())).flatten()
    moved = problem.distance.project(rows.delta + choose(is_near, -solved, step), rows)
    trial = problem.evaluate(rows, moved, estimator)
    pair = moved - rows.delta, trial.gradient - rows.gradient
    # A row that no step helps sits on a kink, or holds a lucky draw of a random loss: it moves on.
    stuck = rows.trust.flatten() < 1e-3
    accepted = (trial.loss < rows.loss.nan_to_num(math.inf)) | stuck
    rows.delta = choose(accepted, moved, rows.delta)
    rows.loss = choose(accepted, trial.loss, rows.loss)
    rows.gradient = choose(accepted, trial.gradient, rows.gradient)
    rows.trust = choose(accepted, (1.5 * rows.trust).clamp(max=2), rows.trust / 2)
    rows.trust = choose(stuck, torch.rand_like(rows.trust), rows.trust)
    rows.curved = accepted | ~rows.curved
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
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 40,
    memory: int = 5,
) -> Iterator[None]:
    """Projected L-BFGS. Each step tries one point, and learns from it even if it is worse."""
    begin_trials(problem, rows, start(problem, rows), estimator)
    rows.moves = rows.changes = torch.stack([torch.zeros_like(rows.delta)] * memory, 1)
    # Until there is curvature to learn from, the step is too long to be taken whole.
    rows.scale = 1e4 / rows.gradient.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-20)
    yield
    for _ in problem.model.schedule(steps):
        free = unblocked(rows)
        solved = inverse_hessian_times(rows.gradient * free, rows.moves, rows.changes, rows.scale)
        move, change = try_newton_step(problem, rows, (solved * free).nan_to_num(0), estimator)
        convex = (total(unit(move) * unit(change)) > 1e-3).flatten()
        rows.scale = choose(convex, total(move * change) / total(change.square()), rows.scale)
        rows.moves = choose(convex, torch.cat([move[:, None], rows.moves[:, :-1]], 1), rows.moves)
        changes = torch.cat([change[:, None], rows.changes[:, :-1]], 1)
        rows.changes = choose(convex, changes, rows.changes)
        yield
    problem.evaluate(rows, rows.delta)


def hessian_times(problem: Problem, rows: Rows, vector: Tensor) -> Tensor:
    """By backpropagating through backpropagation, which is charged as two more passes."""

    def product(rows: Rows) -> Rows:
        model, before = problem.model, problem.model.passes.clone()
        # Fused attention kernels have no second derivative.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            rows.delta = rows.delta.detach().requires_grad_()
            outcome = problem.judge(rows)
            charged = 2 * model.passes - before
            if (charged > getattr(model, "max_passes", math.inf)).any():
                raise BudgetSpent
            model.passes.copy_(charged)
            (gradient,) = torch.autograd.grad(outcome.loss.sum(), rows.delta, create_graph=True)
            # The zero keeps the graph alive where the loss is linear.
            along = (gradient * rows.vector + 0 * rows.delta).sum()
            (curved,) = torch.autograd.grad(along, rows.delta)
        return Rows(met=outcome.met, product=curved.nan_to_num(0, 0, 0))

    return problem.measure(Rows(**vars(rows), vector=vector), rows.delta, product).product


def conjugate_gradients(problem: Problem, rows: Rows, products: int) -> Tensor:
    """Solves (Hessian + damping) p = gradient, as far as the curvature stays positive."""
    free = unblocked(rows)
    length = total((rows.gradient * free) * unit(rows.gradient * free))
    reach = total(trusted_step(problem, rows, rows.gradient * free).square()).sqrt()
    # Where the loss is flat, this damping makes the solution twice the trusted step.
    damping = length / (2 * reach).clamp(min=1e-20)
    residual = search = unit(rows.gradient * free)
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
    start: Callable[[Problem, Rows], Tensor],
    estimator: Estimator,
    steps: int = 20,
    products: int = 2,
) -> Iterator[None]:
    """Projected, damped Newton steps, each solved from a few Hessian-vector products."""
    begin_trials(problem, rows, start(problem, rows), estimator)
    yield
    for _ in problem.model.schedule(steps):
        try_newton_step(problem, rows, conjugate_gradients(problem, rows, products), estimator)
        yield
    problem.evaluate(rows, rows.delta)
