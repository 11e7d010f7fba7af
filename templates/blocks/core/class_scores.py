"""Readers and criteria for outputs that are scores of classes which exclude each other."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.templates.blocks.losses import handicapped
from advgen.templates.blocks.outputs import Reader, as_scores, prediction_in, read_scores
from advgen.templates.blocks.problem import Loss
from advgen.templates.blocks.rows import Rows


class ClassScores:
    """A score for each class. A single output is the logit or the probability of class 1."""

    def __init__(self) -> None:
        self.findings: dict[int, bool] = {}  # whether the network of this id gives a probability

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        return self.paired(network, read_scores(network, images))

    def paired(self, network: Any, scores: Tensor) -> Tensor:
        if scores.shape[1] > 1:
            return scores
        key, in_range = (
            id(getattr(network, "original", network)),
            not (scores * (1 - scores) < 0).any(),
        )
        # A few logits can lie in [0, 1] by chance, and so can those of an untrained model.
        is_telling = scores.numel() >= 8 and scores.max() > 0.5
        is_clear = key in self.findings or is_telling or not scores.frac().any()
        is_probability = self.findings.setdefault(key, in_range)
        if is_probability and not (in_range and is_clear):
            raise ValueError(
                "the model gives a single score, and its values do not show whether that is a"
                " probability p or a logit z. Let it return a score for each of the two classes:"
                " [1 - p, p] or [0, z] along axis 1"
            )
        logits = (scores + 1e-30).log() - (1 - scores + 1e-30).log() if is_probability else scores
        return torch.cat([0 * logits, logits], 1)


class EnsembleScores(ClassScores):
    """The mean scores of several networks, or the scores of one."""

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        if not isinstance(network, nn.ModuleList | list | tuple):
            return super().__call__(network, images)
        if any(getattr(member, "training", False) for member in network):
            raise ValueError("a surrogate is in train mode: call eval(), or pass an nn.ModuleList")
        # Copies, because some networks normalise their input in place.
        scores = [self.paired(member, read_scores(member, images.clone())) for member in network]
        if len(classes := {each.shape[1] for each in scores}) != 1:
            raise ValueError(f"the surrogates need one number of classes, not {sorted(classes)}")
        size = max(each.shape[2:] for each in scores)
        resized = [functional.interpolate(each, size, mode="bilinear") for each in scores]
        return torch.stack(resized).mean(0)


class PredictedLabels(ClassScores):
    """One-hot scores that tell the predicted label and nothing else.

    The network may return scores or integer labels; `outputs` bounds the latter. A negative label
    is a refusal to answer. Like a NaN score it reads as NaN, which meets no goal.
    """

    def __init__(self, *, outputs: int = 1024, pixelwise: bool = False) -> None:
        super().__init__()
        self.outputs, self.pixelwise = outputs, pixelwise

    def __call__(self, network: Any, images: Tensor) -> Tensor:
        output = prediction_in(network(images))
        try:
            answer = torch.as_tensor(output, device=images.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"the model must return scores or integer labels: {error}") from error
        if answer.shape[:1] != images.shape[:1]:
            raise ValueError(
                f"the model turns {len(images)} images into shape {tuple(answer.shape)}"
            )
        if answer.is_floating_point():
            scores = self.paired(network, as_scores(answer.detach(), images))
            if self.pixelwise:
                scores = functional.interpolate(scores, images.shape[2:], mode="bilinear")
            top, classes = scores.max(1, keepdim=True), scores.shape[1]
            labels = top.indices.masked_fill(top.values.isnan(), -1)
        else:
            size = images.shape[2:] if self.pixelwise else (1, 1)
            labels, classes = answer.long().reshape(len(images), 1, *size), self.outputs
            if labels.max() >= classes:
                raise ValueError(f"the model gave the label {labels.max()}: set `outputs` above it")
        blank = images.new_zeros(len(images), classes, *labels.shape[2:], dtype=torch.float32)
        return blank.scatter_(1, labels.relu(), 1.0).masked_fill_(labels < 0, torch.nan)


def merge_removed(network: Any, images: Tensor, *, reader: Reader, remove: Sequence[int]) -> Tensor:
    """Fold the classes to remove into the first of them, so that leaving it leaves them all."""
    scores = reader(network, images)
    merged = scores.clone()
    merged[:, list(remove)] = scores.detach().amin(1, keepdim=True) - 1
    merged[:, remove[0]] = scores[:, list(remove)].amax(1)
    return merged


def met_with_confidence(
    scores: Tensor, rows: Rows, *, criterion: Loss, confidence: float = 0.0
) -> Tensor:
    """Another criterion, which has to hold by the confidence that the loss asks for."""
    return criterion(handicapped(scores, rows, confidence), rows)
