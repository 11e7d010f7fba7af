"""Losses, one number for each pixel, and the criteria that say when the goal is met."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.rows import Rows


def own_and_rivals(scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    labels = rows.labels[:, None]
    return scores.gather(1, labels)[:, 0], scores.scatter(1, labels, -math.inf)


def handicapped(scores: Tensor, rows: Rows, amount: float) -> Tensor:
    """The scores, with the label's moved against the adversary by `amount`."""
    if not amount:
        return scores
    shift = (amount * rows.sign).expand(rows.labels.shape)
    return scores.scatter_add(1, rows.labels[:, None], shift[:, None])


def log_odds(scores: Tensor, rows: Rows) -> Tensor:
    """Its gradient points where that of cross-entropy does, but never vanishes."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.logsumexp(1))


def cross_entropy(scores: Tensor, rows: Rows) -> Tensor:
    return -rows.sign * functional.cross_entropy(scores, rows.labels, reduction="none")


def margin(scores: Tensor, rows: Rows) -> Tensor:
    """How far the scores are from the goal; negative once it is met."""
    own, rivals = own_and_rivals(scores, rows)
    return rows.sign * (own - rivals.amax(1))


def hinge(scores: Tensor, rows: Rows, *, confidence: float = 0.0) -> Tensor:
    """The margin, until the goal is met with some confidence."""
    return (margin(scores, rows) + confidence).relu()


def logit_ratio(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the spread of the top scores (DLR), which no rescaling of them changes."""
    top = scores.topk(min(3, scores.shape[1]), 1).values
    spread = top[:, 0] - top[:, -1] if scores.shape[1] > 2 else 1
    return margin(scores, rows) / (spread + 1e-12)


def rival_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the one class `rows.rival`."""
    lead = scores.gather(1, rows.labels[:, None]) - scores.gather(1, rows.rival[:, None])
    return rows.sign * lead[:, 0]


def missed(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is not met: all that labels can tell."""
    return 1 - (margin(scores, rows) < 0).float()


def label_met(scores: Tensor, rows: Rows) -> Tensor:
    """One where the label meets the goal by more than rounding could undo. NaN never does."""
    own, rivals = own_and_rivals(scores, rows)
    return (rows.sign * (own - rivals.amax(1)) < -1e-5 * own.abs()).float().flatten()


def pixels_met(scores: Tensor, rows: Rows, *, share: float = 0.9) -> Tensor:
    """Above zero once more than `share` of the pixels, by weight, meet the goal."""
    top = scores.max(1)
    hit = ((top.indices == rows.labels) == (rows.sign < 0)) & top.values.isfinite()
    lost = (rows.weight * ~hit).sum((1, 2))
    return torch.where(rows.weight.flatten(1).any(1), 1 - lost / (1 - share), -1)


def met_with_confidence(
    scores: Tensor, rows: Rows, *, criterion: Callable[..., Tensor], confidence: float = 0.0
) -> Tensor:
    """Another criterion, which has to hold by the confidence that the loss asks for."""
    return criterion(handicapped(scores, rows, confidence), rows)
