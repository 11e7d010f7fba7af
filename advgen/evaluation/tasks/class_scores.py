"""What a model's class scores are: logits, probabilities, a single number, or only labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.base import Model, Reader, ReaderBlock
from advgen.evaluation.tasks.outputs import prediction_in, scores_in
from advgen.templates.blocks.recovery.decisions import scores_behind
from advgen.templates.blocks.recovery.logits import (
    LastActivation,
    log_probabilities,
    logits_behind,
    rescaled,
)

Form = Literal["logits", "probabilities", "one probability", "one log-probability", "labels"]
USUAL_SPREAD = 0.05, 100  # of logits; beyond it, losses vanish or saturate
ROUNDING = 1e-3  # by which a probability may leave [0, 1]


def logits_in(model: Model, images: Tensor) -> Tensor | None:
    """What a last softmax or sigmoid was given, if the model ends in one."""
    with LastActivation() as watcher:
        output = prediction_in(model.output(images), images)
    return watcher.logits_of(output if output.ndim == 4 else output[:, :, None, None])


@dataclass
class ClassScores(Reader):
    """Reads scores as (N, classes) or (N, classes, H, W), and labels with one value instead."""

    form: Form
    classes: int | None
    shows_logits: bool = False  # to a white-box adversary, whom no last softmax would stop
    temperature: float = 1.0

    def __post_init__(self) -> None:
        self.has_scores = self.form != "labels"
        self.behind_decisions, self.blocks = ReaderBlock(scores_behind), []
        if self.form not in ("logits", "labels"):
            self.blocks.append(
                ReaderBlock(logits_behind if self.shows_logits else log_probabilities)
            )
        if self.temperature != 1:
            self.blocks.append(ReaderBlock(rescaled, {"temperature": self.temperature}))

    def read(self, model: Model, images: Tensor) -> Tensor:
        if self.form in ("logits", "probabilities"):
            return scores_in(model.output(images), images)
        values = prediction_in(model.output(images), images)
        if self.form == "labels":
            self._require(values == values.long(), "whole numbers")
            return values.long()
        values = values.exp() if self.form == "one log-probability" else values
        self._require(~(0.5 + ROUNDING - (values - 0.5).abs() < 0), "between 0 and 1")
        return torch.cat([1 - values, values], 1).relu()

    def _require(self, holds: Tensor, expected: str) -> None:
        if not holds.all():
            raise InputError(
                f"the model's single output was read as {self.form}, since the first values were"
                f" all {expected}, but a later one is not. If it is a logit, return its sigmoid"
            )

    def confidence(self, output: Tensor, clean: Tensor) -> Tensor:
        if not output.is_floating_point():
            return (output == clean).flatten(1).float().mean(1)
        label = clean.argmax(1, keepdim=True).to(output.device)
        rival = output.scatter(1, label, -torch.inf).amax(1, keepdim=True)
        return (output.gather(1, label) - rival).flatten(1).mean(1)

    def checks(self) -> list[Check]:
        if self.form == "labels":
            return []
        if self.form != "logits":
            remedy = "the logits behind them" if self.shows_logits else "their logarithms"
            detail = f"The model gives {self.form}; attacks got {remedy}."
            return [Check("scores", "remedied", detail)]
        if self.temperature != 1:
            detail = f"The logits span {10 * self.temperature:.3g}; attacks got them rescaled."
            return [Check("scores", "remedied", detail)]
        return [Check("scores", "passed", "The model gives logits of an ordinary size.")]


def class_scores_of(
    model: Model, output: Any, images: Tensor, survey: Callable[[], Tensor], is_white_box: bool
) -> ClassScores:
    values = prediction_in(output, images).cpu()
    if not values.is_floating_point():
        return ClassScores("labels", None)
    if values.isnan().all():
        raise InputError("the model's scores for clean images are all NaN")
    is_single, in_unit = values.shape[1] == 1, bool(((values >= 0) & (values <= 1)).all())
    may_be_activated = in_unit or (is_single and bool((values <= 0).all()))
    behind = logits_in(model, images[:1].clone()) if may_be_activated else None
    if is_single and behind is not None:
        form: Form = "one probability" if in_unit else "one log-probability"
    elif is_single:
        form = _form_of_single_output(model, values, survey)
    else:
        sums_to_one = bool((values.sum(1) - 1).abs().max() < 0.02)
        form = "probabilities" if behind is not None or (in_unit and sums_to_one) else "logits"
    if form == "labels":
        return ClassScores(form, None)
    shows_logits, temperature = is_white_box and behind is not None, 1.0
    logits = behind if shows_logits else scores_in(output, images)
    if logits is not None and (shows_logits or form == "logits"):
        spread = _spread(logits)
        if spread > 0 and not USUAL_SPREAD[0] < spread < USUAL_SPREAD[1]:
            temperature = float(f"{spread / 10:.2g}")  # short, since it stands in the source
    return ClassScores(form, max(2, values.shape[1]), shows_logits, temperature)


def _form_of_single_output(model: Model, first: Tensor, survey: Callable[[], Tensor]) -> Form:
    """A logit that never leaves [0, 1] would never predict class 0, so that is a probability."""

    def form_of(values: Tensor) -> Form:
        values = values[~values.isnan()]
        if ((values - 0.5).abs() <= 0.5 + ROUNDING).all():
            return "one probability"
        is_whole = (values == values.round()).all()
        return "labels" if is_whole and values.min() >= 0 else "logits"

    if form_of(first) == "logits":
        return "logits"
    images = survey()
    images = torch.cat([images, 1 - images[:2], torch.rand_like(images[:2])])
    return form_of(model.in_batches(images, lambda each: prediction_in(model.output(each), each)))


def _spread(scores: Tensor) -> float:
    finite = scores.detach().cpu().double().nan_to_num(0, 0, 0)
    return float((finite.amax(1) - finite.amin(1)).median())
