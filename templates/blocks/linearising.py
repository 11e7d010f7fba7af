"""Attacks on a linear model of a classifier, which is fitted to its scores.

One query returns every class's score, so one probe gives a slope against all rivals at once. The
probes are cosine waves from coarse to fine, and the model is attacked, for free, as it sharpens.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from advgen.templates.blocks.cosines import CosineBasis
from advgen.templates.blocks.differences import measure_around, queries_left
from advgen.templates.blocks.distances import unit
from advgen.templates.blocks.model import Network
from advgen.templates.blocks.priors import stand_ins
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import Rows, choose


def judge_with_scores(problem: Problem, rows: Rows) -> Rows:
    """The outcome, with the scores (N, classes) that led to it."""
    seen = []

    def noting(scores: Tensor, rows: Rows) -> Tensor:
        seen.append(scores)
        return problem.loss(scores, rows)

    return Rows(**vars(replace(problem, loss=noting).judge(rows)), scores=seen[0].flatten(1))


def leads_in(scores: Tensor, rows: Rows) -> Tensor:
    """The margin against each of `rows.contenders`, then against the best of all other classes."""
    labels = rows.labels.flatten(1)
    others = scores.scatter(1, torch.cat([labels, rows.contenders], 1), -math.inf)
    rivals = torch.cat([scores.gather(1, rows.contenders), others.amax(1, keepdim=True)], 1)
    return rows.sign.flatten(1) * (scores.gather(1, labels) - rivals)


def rise(slopes: Tensor, delta: Tensor) -> Tensor:
    """What a change does to each lead: (N, rivals)."""
    return (slopes.flatten(2) @ delta.flatten(1)[:, :, None])[..., 0]


def true_weights(problem: Problem, rows: Rows, parts: list[Tensor], probe: float) -> Tensor:
    """By what to multiply each part of an estimate of the slopes, from one probe along it."""
    closest = (rows.sign.flatten(1) * rows.leads).argmin(1)
    row, weights = torch.arange(len(closest), device=closest.device), []
    for part in parts:
        step = probe * rows.low[0].numel() ** 0.5 * unit(-part[row, closest])
        point = (rows.delta + step).clamp_(rows.low, rows.high)
        scores = problem.measure(rows, point, partial(judge_with_scores, problem)).scores
        seen, expected = leads_in(scores, rows) - rows.leads, rise(part, point - rows.delta)
        weights.append((seen * expected).sum(1) / expected.square().sum(1))
    return torch.stack(weights, 1).nan_to_num(1, 1, 1).relu()


def on_lattice(problem: Problem, rows: Rows, slopes: Tensor, probe: float) -> Tensor:
    """A strided network heeds some pixels of each 2x2 cell more, which coarse waves cannot show.

    With a `probe` above zero, the weights of the four are measured anew.
    """
    down, across = (torch.arange(size, device=slopes.device) % 2 for size in slopes.shape[3:])
    corner = 2 * down[:, None] + across
    if probe:
        rows.lattice = true_weights(
            problem, rows, [slopes * (corner == k) for k in range(4)], probe
        )
        rows.lattice = (rows.lattice + 1e-3) / (rows.lattice + 1e-3).mean(1, keepdim=True)
    return slopes * rows.lattice[:, None, None, corner]


def measured_slopes(problem: Problem, rows: Rows, basis: CosineBasis, probe: float) -> Tensor:
    """The gradient of each lead, (N, rivals, C, H, W): zero along the waves yet to be probed."""
    return basis.compose(rows.amplitudes)


def lead_gradients(problem: Problem, rows: Rows) -> Rows:
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        leads = leads_in(judge_with_scores(problem, rows).scores, rows).sum(0)
        each = [torch.autograd.grad(lead, rows.delta, retain_graph=True)[0] for lead in leads]
    return Rows(slopes=torch.stack(each, 1).nan_to_num(0, 0, 0))


def borrowed_slopes(
    problem: Problem, rows: Rows, basis: CosineBasis, probe: float, *, surrogate: Network = None
) -> Tensor:
    """Along the waves yet to be probed, the surrogates' slopes, as far as the victim agrees.

    Coarse and fine waves transfer differently. A `probe` above zero weighs them anew.
    """
    numbers = torch.arange(len(basis.order), device=basis.order.device)
    unknown, coarse = numbers >= rows.amplitudes.shape[2], numbers < len(numbers) / 6
    parts = []
    for twin in stand_ins(problem, surrogate):
        guess = basis.analyse(twin.measure(rows, rows.delta, partial(lead_gradients, twin)).slopes)
        parts += [basis.compose(guess * (unknown & band)) for band in (coarse, ~coarse)]
    if probe:
        rows.faith = true_weights(problem, rows, parts, probe)
    elif not hasattr(rows, "faith"):
        rows.faith = rows.met.new_full((len(rows.met), len(parts)), 2 / len(parts))
    lent = torch.einsum("np,pnrchw->nrchw", rows.faith, torch.stack(parts))
    return basis.compose(rows.amplitudes) + lent


def probe_waves(
    problem: Problem, rows: Rows, basis: CosineBasis, numbers: range, probe: float
) -> None:
    """Measure the slope of each lead along some waves, near `rows.delta`."""
    total, judge = len(basis.order), partial(judge_with_scores, problem)
    length, reach = probe * total**0.5, 2.5 * probe
    # Away from the faces of the box, which would clip the waves.
    centre = rows.delta.clamp(rows.low + reach, rows.high - reach).clamp(rows.low, rows.high)
    base = leads_in(problem.measure(rows, centre, judge).scores, rows)
    missing = min(numbers.stop, total) - rows.amplitudes.shape[2]
    amplitudes = torch.nn.functional.pad(rows.amplitudes, (0, missing))
    del rows.amplitudes  # too large to repeat for each probe
    turns = torch.arange(numbers.start, numbers.stop, device=centre.device) % total
    for some in turns.split(max(1, problem.model.batch_size // len(centre))):
        # Random signs turn the error from curvature into noise, where it would add up.
        signed = length * torch.randn_like(some, dtype=centre.dtype).sign()
        waves = basis.waves(some) * signed.view(-1, 1, 1, 1)
        scores = measure_around(problem, rows, centre, waves[:, None], judge).scores
        leads = torch.stack([leads_in(each, rows) for each in scores.split(len(centre))], 2)
        amplitudes[..., some] = ((leads - base[..., None]) / signed).nan_to_num(0, 0, 0)
    rows.amplitudes = amplitudes


def best_corner(problem: Problem, rows: Rows, slope: Tensor) -> Tensor:
    """The point of the ball and the box at which a linear function is least."""
    direction = problem.distance.steepest(slope, torch.zeros_like(slope), rows)
    return problem.distance.project(2 * rows.radius * direction, rows)


def best_point(problem: Problem, rows: Rows, slopes: Tensor, offsets: Tensor) -> Tensor:
    """Where the linear model meets the goal best: past any one rival, or ahead of them all."""
    leaving = rows.sign.flatten() > 0
    corners = torch.stack([best_corner(problem, rows, slope) for slope in slopes.unbind(1)], 1)
    gains = -(slopes * corners).sum((2, 3, 4))
    ratio = offsets / gains.clamp(min=1e-20)
    nearest = (ratio if math.isinf(problem.eps) else offsets - gains).argmin(1)
    point = corners[torch.arange(len(corners), device=nearest.device), nearest]
    if leaving.all():
        return point
    # Frank-Wolfe on a soft maximum of the leads.
    mixed, softness = rows.delta, 0.03 * gains.mean(1, keepdim=True).clamp(min=1e-20)
    for count in range(12):
        weights = ((offsets + rise(slopes, mixed)) / softness).softmax(1).nan_to_num(0)
        slope = (weights[:, None] @ slopes.flatten(2)).view(point.shape)
        mixed = mixed.lerp(best_corner(problem, rows, slope), 2 / (count + 3))
    return choose(leaving, point, problem.distance.project(1.05 * mixed, rows))


def try_point(problem: Problem, rows: Rows, delta: Tensor) -> Rows:
    """Move to an admissible point."""
    outcome = problem.measure(rows, delta, partial(judge_with_scores, problem))
    problem.keeper(problem, rows, outcome)
    rows.delta, rows.leads = delta, leads_in(outcome.scores, rows).nan_to_num(0, 0, 0)
    return outcome


def leap_within_ball(problem: Problem, rows: Rows, slopes: Tensor) -> None:
    """Go to the linear model's best point."""
    offsets = rows.leads - rise(slopes, rows.delta)
    point = best_point(problem, rows, slopes, offsets)
    loss = try_point(problem, rows, point).loss
    rows.peak = choose(loss < rows.record, point, rows.peak)
    rows.record = rows.record.fmin(loss)


def leap_to_boundary(problem: Problem, rows: Rows, slopes: Tensor) -> None:
    """Go just past the linear model's nearest boundary, and correct the distance by its error."""
    widest = problem.distance.size(torch.maximum(rows.high, -rows.low), rows).view(-1, 1, 1, 1)
    rows.radius = rows.radius.where(rows.radius.isfinite(), 0.02 * widest)
    point = best_point(problem, rows, slopes, rows.leads - rise(slopes, rows.delta))
    for _ in range(2):
        offsets = rows.leads - rise(slopes, rows.delta)
        needed = offsets / (-rise(slopes, point)).clamp(min=1e-20)
        # Until there is a first success, go further whatever the linear model says.
        nearest = needed.amin(1).maximum(1.5 * rows.smallest.isinf())
        scale = nearest.where(rows.sign.flatten() > 0, needed.amax(1))
        scale = 1.005 * scale.nan_to_num(1).clamp(0.25, 3).view(-1, 1, 1, 1)
        rows.radius = (scale * rows.radius).minimum(widest)
        point = problem.distance.project(scale * point, rows)
        try_point(problem, rows, point)
    rows.peak, rows.record = point, rows.smallest


def linearise(
    problem: Problem,
    rows: Rows,
    *,
    slopes: Callable[[Problem, Rows, CosineBasis, float], Tensor],
    leap: Callable[[Problem, Rows, Tensor], None],
    steps: int = 5000,
    portion: float = 0.95,
    probe: float = 0.004,
    contenders: int = 9,
) -> Iterator[None]:
    """Probe more waves in each round, then leap. A search can resume from its best point."""
    budget, basis = portion * min(steps, queries_left(problem)), CosineBasis(rows.low)
    last = int(problem.model.queries.max()) + budget
    rows.delta = rows.peak = torch.zeros_like(rows.low)
    clean = problem.measure(rows, rows.delta, partial(judge_with_scores, problem))
    problem.keeper(problem, rows, clean)
    others = clean.scores.scatter(1, rows.labels.flatten(1), -math.inf)
    rows.contenders = others.topk(min(contenders, others.shape[1] - 1) - 1).indices
    rows.leads, rows.record = leads_in(clean.scores, rows), torch.full_like(rows.met, math.inf)
    rows.amplitudes = rows.leads[:, :, None][..., :0]
    rows.lattice = rows.met.new_ones(len(rows.met), 4)
    probed, stalls, checked, total = 0, 0, 0, len(basis.order)
    while True:
        yield
        is_due = 4 * checked + 3 <= probed < total / 2
        estimate = slopes(problem, rows, basis, probe * is_due)
        if probed < total / 2:
            estimate = on_lattice(problem, rows, estimate, probe * (is_due and probed > 10))
        checked = probed if is_due else checked
        if estimate.any():  # before the first probe, only a prior has anything to say
            before = rows.record
            leap(problem, rows, estimate)
            stalls = stalls + 1 if (rows.record < before).float().mean() < 0.3 else 0
            yield
        left = last - int(problem.model.queries.max()) - 3
        count = int(min(3 + 0.3 * probed, left, 3 * total - probed, total))
        # Where the network is far from linear, a search makes better use of a tight budget.
        if count < 1 or (stalls >= 2 and probed > 50 and budget < 2 * total):
            break
        probe_waves(problem, rows, basis, range(probed, probed + count), probe)
        probed += count
    rows.best = choose(rows.met > 0, rows.best, rows.peak)
    del rows.amplitudes
