"""Losses on class scores (N, classes, H, W). Each gives one number for each pixel, to minimise."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.rows import Rows

LEAK = 0.02  # the weight of a margin where the goal is already met
MANY_CLASSES = 100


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


def leaky_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin, but pixels and images that already meet the goal count for little."""
    return functional.leaky_relu(margin(scores, rows), LEAK)


def soft_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin to leave a label, and cross-entropy to reach one, squashed into (-1, 0).

    A margin is a poor guide to a target: it rewards pushing down one rival while the next rises.
    Squashing keeps the order for one label; among many, it favours those that are about to flip.
    """
    gap = margin(scores, rows).where(rows.sign > 0, log_odds(scores, rows))
    return -1 / (1 + functional.softplus(gap))


def logit_ratio(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the spread of the top scores (DLR), which no rescaling of them changes."""
    top = scores.topk(min(3, scores.shape[1]), 1).values
    spread = top[:, 0] - top[:, -1] if scores.shape[1] > 2 else 1
    return margin(scores, rows) / (spread + 1e-12)


def rival_margin(scores: Tensor, rows: Rows) -> Tensor:
    """The margin over the one class `rows.rival`."""
    gap = scores.gather(1, rows.labels[:, None]) - scores.gather(1, rows.rival[:, None])
    return rows.sign * gap[:, 0]


def missed(scores: Tensor, rows: Rows) -> Tensor:
    """One where the goal is not met: all that labels can tell."""
    return 1 - (margin(scores, rows) < 0).float()


def centred_score(scores: Tensor, rows: Rows) -> Tensor:
    """The label's score over the mean. The surrogate's runner-up need not be the victim's."""
    return rows.sign * (scores.gather(1, rows.labels[:, None])[:, 0] - scores.mean(1))


def transferable_score(scores: Tensor, rows: Rows) -> Tensor:
    """Among few classes, two models do tend to agree on the runner-up, so there it counts."""
    return (log_odds if scores.shape[1] < MANY_CLASSES else centred_score)(scores, rows)


def hellinger(scores: Tensor, rows: Rows) -> Tensor:
    """2 - 2 sqrt(p) for the probability p of the goal: flat where it is won or hopeless."""
    return 2 - 2 * (functional.logsigmoid(-log_odds(scores, rows)) / 2).exp()


def progress_of(rows: Rows) -> Tensor:
    return rows.weight.new_full((1, 1, 1), rows.progress)


def is_unmet(scores: Tensor, rows: Rows) -> Tensor:
    return margin(scores.detach(), rows) >= 0


def masked_cross_entropy(scores: Tensor, rows: Rows) -> Tensor:
    """Only the pixels that miss the goal have a gradient; those that meet it count as constants."""
    loss = cross_entropy(scores, rows)
    return torch.where(is_unmet(scores, rows), loss, loss.detach())


def scheduled_cross_entropy(scores: Tensor, rows: Rows) -> Tensor:
    """SegPGD: the weight of the pixels that meet the goal grows from nothing to a half."""
    won = progress_of(rows) / 2
    return torch.where(is_unmet(scores, rows), 1 - won, won) * cross_entropy(scores, rows)


def cosine_cross_entropy(scores: Tensor, rows: Rows) -> Tensor:
    """CosPGD: each pixel weighs as much as its probabilities still resemble the unwanted ones."""
    directions = functional.normalize(scores.detach().softmax(1), dim=1)
    cosine = directions.gather(1, rows.labels[:, None])[:, 0]
    return torch.where(rows.sign > 0, cosine, 1 - cosine) * cross_entropy(scores, rows)


def jensen_shannon(scores: Tensor, rows: Rows) -> Tensor:
    """The divergence between the probabilities and the label, which depends on p(label) alone."""
    log_p = -functional.cross_entropy(scores, rows.labels, reduction="none")
    p = log_p.exp()
    return -rows.sign * (math.log(2) + (p * log_p - (1 + p) * p.log1p()) / 2)
