"""Getting past detectors of attacks."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.combinators import afresh
from advgen.templates.blocks.model import Network
from advgen.templates.blocks.problem import Objective, Optimizer, Problem
from advgen.templates.blocks.rows import Rows


def alarm_of(detector: Network, images: Tensor) -> Tensor:
    """One number for each image, above zero where the detector fires. NaN counts as firing."""
    try:
        answer = detector(images.clone())
    except RuntimeError:  # one that leaves torch refuses images that carry a gradient
        answer = detector(images.detach().clone())
    alarm = torch.as_tensor(answer, device=images.device).float()
    if alarm.numel() != len(images):
        raise ValueError(f"a detector gave {tuple(alarm.shape)}, not one number for each image")
    return alarm.flatten().nan_to_num(1, 1e9, -1e9)


def undetected(
    problem: Problem,
    rows: Rows,
    images: Tensor,
    *,
    objective: Objective,
    detectors: Sequence[Network] = (),
    caution: float = 10.0,
) -> Rows:
    """Adds each alarm to the loss. Where one fires, the goal is as far from met as can be."""
    if not detectors:
        raise ValueError("this attack evades detectors, but got none: pass detectors=[...]")
    outcome = objective(problem, rows, images)
    alarm = torch.stack([alarm_of(detector, images) for detector in detectors]).relu().sum(0)
    outcome.loss = outcome.loss + getattr(rows, "wariness", 1) * caution * alarm
    outcome.met = outcome.met.masked_fill(alarm > 0, -1e6)
    return outcome


def evasion_sweep(problem: Problem, rows: Rows, *, optimizer: Optimizer) -> Iterator[None]:
    """Runs that heed the alarms more or less, since their scale is unknown.

    Runs in smaller balls follow, for detectors that notice large changes but give no gradient.
    """
    rows.whole_radius = rows.radius
    for wariness, share in (1, 1), (0, 1), (100, 1), (0.1, 1), (1, 0.7), (1, 0.4), (1, 0.15):
        rows.wariness = torch.full_like(rows.met, wariness)
        rows.radius = share * rows.whole_radius
        yield from afresh(problem, rows, optimizer)
    rows.radius, rows.wariness = rows.whole_radius, torch.ones_like(rows.met)
