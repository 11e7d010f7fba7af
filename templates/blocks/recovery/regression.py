"""Linear stand-ins for a step of which only the input and the output are known."""

from typing import NamedTuple

import torch
from torch import Tensor

SIGNIFICANCE = 25  # the share that a fit explains, over that which chance would: five sigma


class Fit(NamedTuple):
    twin: Tensor  # has the gradient of the stand-in
    unexplained: float  # the share of the output's variance


def scalar_fit(given: Tensor, result: Tensor) -> Fit | None:
    """The result as a multiple of the input, which has its shape, plus a constant."""
    fit = channel_fit(given.reshape(1, 1, -1), result.reshape(1, 1, -1))
    return fit and Fit(fit.twin.reshape(result.shape), fit.unexplained)


def channel_fit(given: Tensor, result: Tensor) -> Fit | None:
    """Each channel of the result as a mixture of the input's. None if chance would do as well."""
    inputs, outputs = (
        each.detach().float().nan_to_num(0, 0, 0).transpose(0, 1).flatten(1)
        for each in (given, result)
    )
    inputs, outputs = inputs - inputs.mean(1, True), outputs - outputs.mean(1, True)
    gram, total = inputs @ inputs.T, float(outputs.square().sum())
    if not total or not gram.trace():
        return None
    # The ridge shares the weight evenly between channels that are equal, as in a grey picture.
    ridge = 1e-6 * gram.trace() * torch.eye(len(gram), device=gram.device)
    weights = torch.linalg.solve(gram + ridge, inputs @ outputs.T).T
    unexplained = float((outputs - weights @ inputs).square().sum()) / total
    if 1 - unexplained < min(SIGNIFICANCE * len(gram) / inputs.shape[1], 0.9):
        return None
    return Fit(torch.einsum("oi,ni...->no...", weights.to(given), given), unexplained)
