"""A linear model of a classifier, which is fitted to its scores.

One query returns every class's score, so one probe gives a slope against all rivals at once. The
probes are cosine waves from coarse to fine.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.core.cosines import CosineBasis
from advgen.templates.blocks.core.tensors import unit
from advgen.templates.blocks.gradients.finite_differences import measure_around
from advgen.templates.blocks.gradients.priors import surrogate_problems
from advgen.templates.blocks.model import Network
from advgen.templates.blocks.problem import Problem
from advgen.templates.blocks.rows import UNSET, Outcome, Rows, Table, record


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


def margin_gradients(problem: Problem, rows: Rows) -> Outcome:
    """A gradient for each margin, (N, rivals, C, H, W). The payload holds the contenders."""
    with torch.enable_grad():
        rows.delta = rows.delta.detach().requires_grad_()
        margins = margins_in(judge_with_scores(problem, rows).scores, rows, rows.payload).sum(0)
        each = [torch.autograd.grad(one, rows.delta, retain_graph=True)[0] for one in margins]
    return Outcome(gradient=torch.stack(each, 1).nan_to_num(0, 0, 0))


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


def measured_slopes(problem: Problem, rows: Rows, fit: LinearFit, probe: float) -> Tensor:
    """The gradient of each margin, (N, rivals, C, H, W): zero along the waves yet to be probed."""
    return fit.basis.compose(fit.amplitudes)


def surrogate_slopes(
    problem: Problem, rows: Rows, fit: LinearFit, probe: float, *, surrogate: Network = None
) -> Tensor:
    """Along the waves yet to be probed, the surrogates' slopes, as far as the victim agrees.

    Coarse and fine waves transfer differently. A `probe` above zero weighs them anew.
    """
    numbers = torch.arange(len(fit.basis.order), device=fit.basis.order.device)
    unknown, coarse = numbers >= fit.amplitudes.shape[2], numbers < len(numbers) / 6
    parts = []
    for twin in surrogate_problems(problem, surrogate):
        asked = replace(rows, payload=fit.contenders)
        guess = fit.basis.analyse(twin.measure(asked, rows.delta, margin_gradients).gradient)
        parts += [fit.basis.compose(guess * (unknown & band)) for band in (coarse, ~coarse)]
    if probe:
        fit.surrogate_weights = measured_weights(problem, rows, fit, parts, probe)
    elif fit.surrogate_weights is UNSET:
        fit.surrogate_weights = rows.met.new_full((len(rows.met), len(parts)), 2 / len(parts))
    unprobed = torch.einsum("np,pnrchw->nrchw", fit.surrogate_weights, torch.stack(parts))
    return fit.basis.compose(fit.amplitudes) + unprobed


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
