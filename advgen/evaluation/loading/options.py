"""What the user and the model say about how data is to be read."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import option

CHOICES: dict[str, Sequence[Any]] = {
    "class_order": ("sorted", "numeric"),
    "layout": ("NCHW", "NHWC"),
    "bit_depth": range(1, 17),
    "mask_ids": ("plain", "binary", "from-one", "cityscapes"),
}


@dataclass(frozen=True)
class Options:
    """The keywords of `load_data`, which docs/models-and-data.md describes."""

    shape: Sequence[int] | None = None
    class_names: Sequence[str] | None = None
    model: Any = None
    labels: Path | None = None
    masks: Path | None = None
    unlabelled: bool = False
    label_key: str | int | None = None
    class_order: str | None = None
    palette: str | None = None
    mask_ids: str | None = None
    bit_depth: int | None = None
    layout: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                listed = ", ".join(map(str, choices))
                raise InputError(
                    f"{option(name, value)} is not possible: the choices are {listed}."
                )
        if self.mask_ids and self.palette:
            raise InputError(
                "--palette already says which class each pixel has, so leave out --mask-ids."
            )
        if self.unlabelled and (self.masks or self.label_key is not None):
            raise InputError("--unlabelled contradicts --masks and --label-key. Give only one.")

    @property
    def class_count(self) -> int | None:
        """The number of the model's classes, if it is known without running the model."""
        return len(self.class_names or ()) or getattr(self.model, "num_classes", None)
