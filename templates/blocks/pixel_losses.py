"""Losses for label maps and shared perturbations, where effort has to be spread over many goals."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from advgen.templates.blocks.losses import cross_entropy, log_odds, margin
from advgen.templates.blocks.problem import Loss
from advgen.templates.blocks.rows import Rows


def hellinger(scores: Tensor, rows: Rows) -> Tensor:
    """2 - 2 sqrt(p) for the probability p of the goal: flat where it is won or hopeless."""
    return 2 - 2 * (functional.logsigmoid(-log_odds(scores, rows)) / 2).exp()


def progress_of(rows: Rows) -> Tensor:
    """As `timed` tells it; zero before any optimiser has begun."""
    return getattr(rows, "progress", 0 * rows.index).view(-1, 1, 1)


def soft_miss(scores: Tensor, rows: Rows, *, softness: float = 0.5) -> Tensor:
    """A smooth count of the pixels that miss the goal, which sharpens as the search goes on."""
    lead = margin(scores, rows)
    typical = (rows.weight * lead.detach().abs()).sum((1, 2), keepdim=True).clamp(min=1e-12)
    sharpening = 0.1 ** progress_of(rows)
    return torch.sigmoid(lead / (softness * typical * sharpening))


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


def class_balanced(scores: Tensor, rows: Rows, *, loss: Loss, balance: float = 1.0) -> Tensor:
    """Small classes weigh more; at `balance` 1, every class of an image weighs the same."""
    labels, weight = rows.labels.flatten(1), rows.weight.flatten(1)
    shares = weight.new_zeros(scores.shape[:2]).scatter_add_(1, labels, weight)
    # The floor keeps a class of a few stray pixels from taking over.
    factor = shares.clamp(min=1e-3).pow(-balance).gather(1, labels)
    factor = factor / (factor * weight).sum(1, keepdim=True).clamp(min=1e-12)
    return factor.view(rows.labels.shape) * loss(scores, rows)


def plausible(scores: Tensor, rows: Rows, *, loss: Loss, plausibility: float = 1.0) -> Tensor:
    """Adds the expected share of neighbouring pixels that differ: real scenes have few edges."""
    best = scores.detach().topk(2, 1).values
    # Soft only near ties, whatever the scale of the scores.
    p = (scores / (0.25 * (best[:, :1] - best[:, 1:]).mean((2, 3), keepdim=True) + 1e-12)).softmax(
        1
    )
    differing = (1 - (p[:, :, 1:] * p[:, :, :-1]).sum(1)).sum((1, 2))
    differing = differing + (1 - (p[..., 1:] * p[..., :-1]).sum(1)).sum((1, 2))
    return loss(scores, rows) + plausibility * differing.view(-1, 1, 1) / p[0, 0].numel()
