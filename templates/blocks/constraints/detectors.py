"""Getting past attack detectors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from advgen.templates.blocks.core.tensors import HUGE
from advgen.templates.blocks.model import Network
from advgen.templates.blocks.problem import Objective, Problem
from advgen.templates.blocks.rows import Outcome, Rows

DETECTED = -1e6  # the criterion where a detector fires: lower than any failure


def alarm_of(detector: Network, images: Tensor) -> Tensor:
    """One number for each image, above zero where the detector fires. NaN counts as firing."""
    try:
        answer = detector(images.clone())
    except RuntimeError as error:
        is_out_of_memory = isinstance(error, torch.OutOfMemoryError) or "memory" in str(error)
        if is_out_of_memory or not images.requires_grad:
            raise
        # A detector that leaves torch refuses images that carry a gradient.
        answer = detector(images.detach().clone())
    alarm = torch.as_tensor(answer, device=images.device).float()
    if alarm.numel() != len(images):
        raise ValueError(f"a detector gave {tuple(alarm.shape)}, not one number for each image")
    return alarm.flatten().nan_to_num(1, HUGE, -HUGE)


def refuse_probabilities(detector: Network, clean: Tensor) -> None:
    """A probability is above zero on every image, so no attack could ever get past it."""
    with torch.no_grad():
        on_clean = alarm_of(detector, clean)
        if ((on_clean > 0) & (on_clean < 1)).float().mean() <= 0.5:
            return
        plain = [alarm_of(detector, torch.full_like(clean[:1], grey)) for grey in (0, 0.5, 1)]
    alarms = torch.cat([on_clean, *plain])
    if 0 <= alarms.min() <= alarms.max() <= 1:
        raise ValueError(
            "an attack detector seems to return probabilities, but a detector fires above zero, so"
            " it would always fire. Subtract its threshold: lambda x: detector(x) - 0.5"
        )


class Undetected:
    """Adds each alarm to the loss. Where one fires, the goal is as far from met as can be."""

    def __init__(
        self, *, objective: Objective, detectors: Sequence[Network] = (), caution: float = 10.0
    ) -> None:
        if not detectors:
            raise ValueError("this attack evades detectors, but got none: pass detectors=[...]")
        self.objective, self.detectors, self.caution = objective, detectors, caution
        self.is_checked = False

    def __call__(self, problem: Problem, rows: Rows, images: Tensor) -> Outcome:
        if not self.is_checked:
            for detector in self.detectors:
                refuse_probabilities(detector, rows.x)
            self.is_checked = True
        outcome = self.objective(problem, rows, images)
        alarm = torch.stack([alarm_of(each, images) for each in self.detectors]).relu().sum(0)
        outcome.loss = outcome.loss + rows.alarm_scale * self.caution * alarm
        outcome.met = outcome.met.masked_fill(alarm > 0, DETECTED)
        return outcome
