"""Confidence intervals. The image is the unit that was sampled, also where pixels are counted."""

import numpy
from scipy import stats
from torch import Tensor

LEVEL = 0.95


def wilson(successes: int, trials: int, level: float = LEVEL) -> tuple[float, float]:
    if not trials:
        return 0.0, 1.0
    low, high = stats.binomtest(successes, trials).proportion_ci(level, "wilson")
    return float(low), float(high)


def accuracy_interval(accuracies: Tensor, pixels: Tensor | None) -> tuple[float, float]:
    """From each image's accuracy and, for a segmenter, its number of labelled pixels."""
    if pixels is None:
        return wilson(round(float(accuracies.sum())), len(accuracies))
    counts = pixels[pixels > 0].double().numpy()
    if len(counts) < 2:
        return 0.0, 1.0
    right = accuracies[pixels > 0].nan_to_num().numpy() * counts
    low, high = stats.bootstrap(
        (right, counts),
        lambda top, bottom, axis: top.sum(axis) / bottom.sum(axis),
        paired=True,
        n_resamples=2000,
        batch=100,
        method="percentile",
        random_state=numpy.random.default_rng(0),
    ).confidence_interval
    return float(low), float(high)
