"""Reading attack detectors. One gives a number for each image, and fires above zero."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.verify.adapter import ModelAdapter


def answers_of(detector: Any, victim: ModelAdapter, images: Tensor) -> Tensor:
    def ask(batch: Tensor) -> Tensor:
        answer = torch.as_tensor(detector(victim.placed(batch)), device="cpu")
        if answer.numel() != len(batch):
            raise InputError(
                f"an attack detector must give one number for each image, but turns {len(batch)}"
                f" into shape {tuple(answer.shape)}"
            )
        return answer.flatten().double()

    return victim.in_batches(images, ask)


def alarms(detectors: Sequence[Any], victim: ModelAdapter, images: Tensor) -> Tensor:
    """Whether any detector fires on each image. NaN counts as firing."""
    fired = torch.zeros(len(images), dtype=torch.bool, device="cpu")
    for detector in detectors:
        fired |= ~(answers_of(detector, victim, images) <= 0)
    return fired


def require_threshold(detector: Any, victim: ModelAdapter, clean: Tensor) -> None:
    """A probability or a distance is positive for every image, so it would always fire."""
    answers = answers_of(detector, victim, clean)
    is_verdict = ((answers == 0) | (answers == 1)).all()
    if not is_verdict and (answers >= 0).all() and (answers > 0).double().mean() > 0.5:
        raise InputError(
            "an attack detector fires where it returns more than 0, and this one does so for"
            f" {int((answers > 0).sum())} of {len(clean)} clean images. If it returns a probability"
            " or a distance, subtract its threshold: `lambda x: detector(x) - 0.5`"
        )
