"""Detectors of attacks. One maps images to a number or a boolean each, and fires above zero."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from advgen.evaluation.tasks.outputs import scores_in


class FeatureSqueezing(nn.Module):
    """Fires where fewer colours or a median filter change the model's probabilities much.

    After Xu et al. 2017 (arXiv:1704.01155). The model gives logits. A segmenter's L1 distances are
    averaged over its pixels. Gradients pass the rounding, so an attack can adapt to it.
    """

    def __init__(self, model: Any, threshold: float = 1.0, bits: int = 5, window: int = 2) -> None:
        super().__init__()
        self.model, self.threshold, self.bits, self.window = model, threshold, bits, window

    def squeezed(self, images: Tensor) -> tuple[Tensor, Tensor]:
        levels = 2**self.bits - 1
        rounded = (images.detach() * levels).round() / levels + (images - images.detach())
        padded = functional.pad(images, (self.window // 2, (self.window - 1) // 2) * 2, "replicate")
        patches = padded.unfold(2, self.window, 1).unfold(3, self.window, 1).flatten(4)
        return rounded, patches.sort(4).values[..., self.window**2 // 2]

    def forward(self, images: Tensor) -> Tensor:
        plain, *others = (
            scores_in(self.model(each), each).softmax(1)
            for each in (images, *self.squeezed(images))
        )
        distances = (torch.stack(others) - plain).abs().sum(2)
        return distances.view(len(others), len(images), -1).mean(2).amax(0) - self.threshold

    @torch.no_grad()
    def calibrate(self, clean: Tensor, false_alarms: float = 0.05) -> Self:
        """Set the threshold so that it fires on this share of some clean images."""
        scores = torch.cat([self(batch) for batch in clean.split(64)])
        self.threshold += float(scores.quantile(1 - false_alarms))
        return self
