"""What comes of an image: through the camera, the model and the detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.subject import DETECTED, UNSEEN, Subject
from advgen.evaluation.views import View
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import PHYSICAL

RANDOM_DRAWS = 8
CAMERA_VIEWS = 16


@dataclass
class Observer:
    """Predictions are given in the frame of the clean image, where the labels and targets lie."""

    spec: Spec
    victim: Subject
    detectors: Sequence[Any] = ()
    is_model_random: bool = False

    @property
    def draws(self) -> int:
        """How many fresh draws score an image; none if one look says it all."""
        return CAMERA_VIEWS if PHYSICAL in self.spec else RANDOM_DRAWS * self.is_model_random

    def alarms(self, images: Tensor) -> Tensor:
        """Whether any detector fires on each image. NaN counts as firing."""
        fired = torch.zeros(len(images), dtype=torch.bool, device="cpu")
        for detector in self.detectors:

            def fires(batch: Tensor, detector: Any = detector) -> Tensor:
                answer = torch.as_tensor(detector(self.victim.placed(batch)), device="cpu")
                if answer.numel() != len(batch):
                    raise InputError(
                        f"a detector must give one number for each image, but turns {len(batch)}"
                        f" into shape {tuple(answer.shape)}"
                    )
                return ~(answer.flatten().double() <= 0)

            fired |= self.victim.in_batches(images, fires)
        return fired

    def marked(self, images: Tensor, labels: Tensor) -> Tensor:
        return labels.masked_fill(self.alarms(images).view(-1, 1, 1), DETECTED)

    def view(self, x: Tensor) -> View | None:
        return View(self.spec, x) if PHYSICAL in self.spec else None

    def attacked(self, view: View | None, images: Tensor, places: Tensor | None) -> Tensor:
        """`places` says where a warp took each pixel of the images from."""
        seen = view.attacked(images).to(images) if view else images
        labels = moved_back(self.victim.predict(seen), view.places if view else None)
        return self.marked(seen, moved_back(labels, places))

    def draw(self, x: Tensor, images: Tensor, places: Tensor | None) -> tuple[Tensor, Tensor]:
        """Clean and attacked predictions, from one new view."""
        view = self.view(x)
        clean = self.victim.predict(view.clean().to(x) if view else x)
        return moved_back(clean, view.places if view else None), self.attacked(view, images, places)


def moved_back(labels: Tensor, places: Tensor | None) -> Tensor:
    """Each label of a map at the pixel that it came from. Pixels that none came from are unseen."""
    if places is None or labels.shape[1:] != places.shape[2:]:
        return labels
    rows, columns = places.round().long().unbind(1)
    inside = (rows >= 0) & (rows < rows.shape[1]) & (columns >= 0) & (columns < rows.shape[2])
    result = torch.full_like(labels, UNSEEN)
    result[inside.nonzero()[:, 0], rows[inside], columns[inside]] = labels[inside]
    return result
