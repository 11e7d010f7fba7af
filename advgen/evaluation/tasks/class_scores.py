"""What a model's class scores are: logits, probabilities, a single number, or only labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advgen.evaluation.checks import Check
from advgen.evaluation.errors import InputError
from advgen.evaluation.tasks.base import Model, Reader
from advgen.evaluation.tasks.outputs import prediction_in, scores_in, tensor_in

Form = Literal["logits", "probabilities", "one probability", "one log-probability", "labels"]
USUAL_SPREAD = 0.05, 100  # of logits; beyond it, losses vanish or saturate
ROUNDING = 1e-3  # by which a probability may leave [0, 1]


class LastActivation(TorchFunctionMode):
    """Remembers the last softmax or sigmoid, so that the logits behind it can be had."""

    last: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in ("softmax", "sigmoid", "log_sigmoid") and args:
            self.last = args[0], result
        return result


def logits_behind(model: Model, images: Tensor) -> Tensor | None:
    """What a last softmax or sigmoid was given, if the model ends in one."""
    with LastActivation() as watcher:
        output = tensor_in(model.output(images))
    if not watcher.last or watcher.last[1].numel() != output.numel():
        return None
    logits, activated = (each.reshape(output.shape) for each in watcher.last)
    return scores_in(logits, images) if torch.equal(activated.to(output), output) else None


@dataclass
class ClassScores(Reader):
    """Reads scores as (N, classes) or (N, classes, H, W), and labels with one value instead."""

    form: Form
    classes: int | None
    shows_logits: bool = False  # to a white-box adversary, whom no last softmax would stop
    temperature: float = 1.0

    def __post_init__(self) -> None:
        self.has_scores = self.form != "labels"

    def read(self, model: Model, images: Tensor) -> Tensor:
        if self.form in ("logits", "probabilities"):
            return scores_in(model.output(images), images)
        values = prediction_in(model.output(images), images)
        if self.form == "labels":
            self._require(values == values.long(), "whole numbers")
            return values.long()
        values = values.exp() if self.form == "one log-probability" else values
        self._require(~((values - 0.5).abs() > 0.5 + ROUNDING), "between 0 and 1")
        return torch.cat([1 - values, values], 1).relu()

    def _require(self, holds: Tensor, expected: str) -> None:
        if not holds.all():
            raise InputError(
                f"the model's single output was read as {self.form}, since the first values were"
                f" all {expected}, but a later one is not. If it is a logit, return its sigmoid"
            )

    def for_attack(self, model: Model, images: Tensor) -> Tensor:
        output = logits_behind(model, images) if self.shows_logits else None
        if output is None:
            output = self.read(model, images)
            output = output if self.form in ("logits", "labels") else (output + 1e-38).log()
        return output if self.temperature == 1 else output / self.temperature

    def confidence(self, output: Tensor) -> Tensor:
        best = output.topk(2, 1).values
        return (best[:, 0] - best[:, 1]).sum()

    def checks(self) -> list[Check]:
        if self.form == "labels":
            return []
        if self.form != "logits":
            return [
                Check("scores", "remedied", f"The model gives {self.form}; attacks got logits.")
            ]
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
    behind = logits_behind(model, images[:1].clone()) if may_be_activated else None
    if is_single and behind is not None:
        form: Form = "one probability" if in_unit else "one log-probability"
    elif is_single:
        form = _form_of_single_output(model, values, survey)
    else:
        sums_to_one = bool((values.sum(1) - 1).abs().max() < 0.02)
        form = "probabilities" if behind is not None or (in_unit and sums_to_one) else "logits"
    if form == "labels":
        return ClassScores(form, None)
    reader = ClassScores(form, max(2, values.shape[1]), is_white_box and behind is not None)
    logits = behind if reader.shows_logits else scores_in(output, images)
    if logits is not None and (reader.shows_logits or form == "logits"):
        spread = _spread(logits)
        if spread > 0 and not USUAL_SPREAD[0] < spread < USUAL_SPREAD[1]:
            reader.temperature = spread / 10
    return reader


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
