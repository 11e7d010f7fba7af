"""The models and images of an evaluation, checked and in one form."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.data import Data, as_data
from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.normalising import Statistic, normalised
from advgen.evaluation.progress import Progress
from advgen.evaluation.verify.adapter import ModelAdapter

PROBE_IMAGES, SURVEY_IMAGES = 2, 32


@dataclass
class Images:
    data: Data
    fit: Data | None
    class_names: Sequence[str] | None

    @classmethod
    def read(
        cls,
        x: Any,
        y: Any,
        tags: Sequence[Any] | None,
        fit: Any,
        model: Any,
        class_names: Sequence[str] | None,
        mean: Statistic | None,
        std: Statistic | None,
    ) -> "Images":
        names = class_names or getattr(model, "class_names", None)
        reading: dict[str, Any] = {"model": model, "class_names": names, "mean": mean, "std": std}
        data = as_data(x, y, tags, **reading)
        if fit is not None:
            fit = as_data(*(fit if isinstance(fit, tuple | list) else [fit]), **reading)
        return cls(data, fit, names or data.class_names)

    def check_class_count(self, classes: int | None) -> None:
        for each in filter(None, [self.data, self.fit]):
            each.check_class_count(classes)

    @cached_property
    def sample(self) -> Tensor:
        """The few images that a model is probed on."""
        return self.data.images(torch.arange(min(PROBE_IMAGES, len(self.data)), device="cpu"))

    def survey(self) -> Tensor:
        """Some more, from all over the data."""
        return self.data.images(self.data.samples(min(SURVEY_IMAGES, self.data.shard_size()))[0])


@dataclass
class Models:
    victim: ModelAdapter
    surrogates: list[ModelAdapter]
    detectors: list[Any]

    @classmethod
    def adapt(
        cls,
        model: Any,
        surrogates: Any,
        detectors: Any,
        mean: Statistic | None,
        std: Statistic | None,
        progress: Progress,
    ) -> "Models":
        victim = ModelAdapter(normalised(model, mean, std), progress.passed)
        others = [ModelAdapter(each, progress.passed) for each in as_list(surrogates)]
        return cls(victim, others, as_list(detectors))

    @property
    def networks(self) -> list[Any]:
        """As the user gave them, the victim first."""
        return [self.victim.model, *(each.model for each in self.surrogates), *self.detectors]


def as_list(one_or_several: Any) -> list[Any]:
    if isinstance(one_or_several, list | tuple | torch.nn.ModuleList):
        return list(one_or_several)
    return [] if one_or_several is None else [one_or_several]


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = least - 1
    if not least <= number <= most:
        raise InputError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return number
