"""A shared perturbation that can be stored, and applied later."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from advgen.evaluation.data import checked_images
from advgen.evaluation.errors import InputError
from advgen.evaluation.runs.store import write_whole
from advgen.synthesizer.generating import as_module, load
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.plan import Plan
from advgen.synthesizer.source.rendering import render

FORMAT = 1


@dataclass
class Perturbation:
    delta: Tensor
    image_shape: tuple[int, ...]  # of the images that it was fitted on
    spec: dict[str, Any]  # with the space pinned: all that gives delta its meaning
    module: Any

    @classmethod
    def of(cls, plan: Plan, delta: Tensor, image_shape: tuple[int, ...]) -> "Perturbation":
        stated = plan.spec.to_dict()
        spec = {
            key: stated[key] for key in ("task", "scope", "imperceptibility", "input-constraint")
        }
        spec["blocks"] = {"space": plan.scope.slots["space"][0].as_pin()}
        return cls(delta.cpu(), tuple(image_shape), spec, as_module(render(plan)))

    def apply(self, x: Tensor) -> Tensor:
        """The perturbed images. Only a tile fits images of another size."""
        is_tile = (
            self.delta.shape[2:] != self.image_shape[1:] and "tiled" in self.spec["blocks"]["space"]
        )
        fits = x.shape[1:2] == self.image_shape[:1] if is_tile else x.shape[1:] == self.image_shape
        if not fits:
            raise InputError(
                f"the perturbation is for shape {self.image_shape}, not {tuple(x.shape[1:])}"
            )
        return self.module.apply(checked_images(x), self.delta)

    def to_bytes(self) -> bytes:
        about = {"format": FORMAT, "image_shape": self.image_shape, "spec": self.spec}
        return save({"delta": self.delta.contiguous()}, {"advgen": json.dumps(about)})

    def save(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), self.to_bytes())


def load_perturbation(path: str | os.PathLike[str], extensions: Extensions = ()) -> Perturbation:
    """Open a stored perturbation. The file holds data only: the code is generated anew."""
    try:
        with safe_open(path, "pt") as file:
            about, delta = json.loads((file.metadata() or {})["advgen"]), file.get_tensor("delta")
        if about["format"] > FORMAT:
            raise InputError(f"{path} has format {about['format']}, which needs a newer advgen")
        spec, image_shape = dict(about["spec"]), tuple(about["image_shape"])
    except (OSError, SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise InputError(f"{path} is not a perturbation that advgen saved: {error}") from error
    return Perturbation(delta, image_shape, spec, load(spec, extensions))
