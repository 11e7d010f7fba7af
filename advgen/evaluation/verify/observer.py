"""What comes of an image: through the camera, the model and the attack detectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.tasks.base import Task
from advgen.evaluation.tasks.columns import Columns
from advgen.evaluation.verify.adapter import ModelAdapter
from advgen.evaluation.verify.camera import View
from advgen.evaluation.verify.detectors import alarms
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import PHYSICAL

RANDOM_DRAWS = 16
CAMERA_VIEWS = 16


def predict(task: type[Task] | Task, victim: ModelAdapter, images: Tensor) -> Columns:
    def decoded(batch: Tensor) -> Columns:
        prediction = task.decode(victim.read(batch), batch)
        return Columns({name: column.cpu() for name, column in prediction.items()})

    return Columns.joined(victim.map_batches(images, decoded))


@dataclass
class Observer:
    """Predictions are given in the frame of the clean image, where the labels and targets lie."""

    spec: Spec
    task: Task
    victim: ModelAdapter
    detectors: Sequence[Any] = ()
    is_model_random: bool = False

    @property
    def draws(self) -> int:
        """How many fresh draws score an image; none if one look says it all."""
        return CAMERA_VIEWS if PHYSICAL in self.spec else RANDOM_DRAWS * self.is_model_random

    def view(self, x: Tensor) -> View | None:
        return View(self.spec, x) if PHYSICAL in self.spec else None

    def clean(self, x: Tensor, view: View | None = None) -> Columns:
        """What the model predicts, whatever the attack detectors say."""
        prediction = self._predict(view.clean().to(x) if view else x, view, None)
        return prediction.having(detected=torch.zeros(len(x), dtype=torch.bool, device="cpu"))

    def attacked(
        self, images: Tensor, view: View | None = None, places: Tensor | None = None
    ) -> Columns:
        """`places` says where a warp took each pixel of the images from."""
        seen = view.attacked(images).to(images) if view else images
        return self.with_alarms(seen, self._predict(seen, view, places))

    def with_alarms(self, images: Tensor, prediction: Columns) -> Columns:
        return prediction.having(detected=alarms(self.detectors, self.victim, images))

    def draw(self, x: Tensor, images: Tensor, places: Tensor | None) -> tuple[Columns, Columns]:
        """Clean and attacked predictions, from one new view."""
        view = self.view(x)
        return self.clean(x, view), self.attacked(images, view, places)

    def _predict(self, images: Tensor, view: View | None, warp: Tensor | None) -> Columns:
        prediction = predict(self.task, self.victim, images)
        for places in view.places if view else None, warp:
            prediction = prediction if places is None else self.task.moved_back(prediction, places)
        return prediction
