"""Completing a spec with what only the models and the data can tell."""

from collections.abc import Sequence
from typing import Any

import torch

from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.files import read_image
from advgen.evaluation.tasks.registry import tasks
from advgen.evaluation.verify.adapter import ModelAdapter
from advgen.evaluation.verify.observer import CAMERA_VIEWS, predict
from advgen.ontology.spec import Spec
from advgen.synthesizer.filling import DETECTOR, PHYSICAL, STATIC, with_class_indices
from advgen.synthesizer.presets import preset_names, presets

WHITE_BOX = "model-knowledge.white-box"


def with_task(stated: Spec, task: str, class_names: Sequence[str] | None) -> Spec:
    """With the model's task, and with indices for the classes that the spec names."""
    option = f"task.{task}"
    if stated.chosen("task") and option not in stated:
        raise InputError(f"the spec is for {stated.chosen('task')[0]}, but the model does {task}")
    names = stated.values(option).get("class_names") or class_names
    spec = with_class_indices(stated.having(option, class_names=list(names) if names else None))
    return spec if "class_names" in stated.values(option) else spec.having(option, class_names=None)


def with_target(spec: Spec, victim: ModelAdapter, source: Data) -> Spec:
    """With the prediction for a target `image`, which is a file or an index into `source`."""
    image = spec.values(STATIC).get("image")
    if image is None:
        return spec
    if isinstance(image, str):
        chosen = read_image(image, source.x[0].shape)[None]
    elif image < len(source):
        chosen = source.images(torch.tensor([image], device="cpu"))
    else:
        raise InputError(f"the target is image {image}, but there are only {len(source)}")
    task = tasks()[spec.chosen("task")[0]]
    return spec.having(STATIC, image=None, target=task.as_target(predict(task, victim, chosen)))


def knowledge_of(stated: Spec, attack: Any) -> list[str]:
    """The model knowledge that the spec states, or else that of the preset. It may be open."""
    name = attack if isinstance(attack, str) else stated.attack
    if stated.chosen("model-knowledge") or not name:
        return stated.chosen("model-knowledge")
    return presets()[preset_names()[name]].defaults().chosen("model-knowledge")


def is_white_box(stated: Spec, attacks: Sequence[Any]) -> bool:
    is_transfer = stated.chosen("model-basis") == ["surrogate-model"]
    knowledge = (knowledge_of(stated, each) for each in attacks)
    return any("white-box" in each if each else not is_transfer for each in knowledge)


def with_surrogate_basis(stated: Spec, attacks: Sequence[Any]) -> Spec:
    """A surrogate that was handed over is used: beside the victim, if that can be queried."""
    if stated.chosen("model-basis"):
        return stated
    if {name for each in attacks for name in knowledge_of(stated, each)} - {"full-black-box"}:
        stated = stated.having("model-basis.victim-model")
    return stated.having("model-basis.surrogate-model")


def with_detectors(stated: Spec, detectors: Sequence[Any]) -> Spec:
    """Attack detectors that were handed over have to be evaded."""
    if DETECTOR in stated and not detectors:
        raise InputError(
            "the spec has `detector`, but none was given: pass detectors=[...], or on the command"
            " line --detector module:factory (for example advgen.detectors:FeatureSqueezing)"
        )
    if not all(map(callable, detectors)):
        raise InputError("an attack detector must be callable, and give one number for each image")
    return stated.having(DETECTOR) if detectors else stated


def unpinned(spec: Spec) -> Spec:
    """The threat model, with the way to attack it left open."""
    spec = spec.without(*(f"optimization.{name}" for name in spec.chosen("optimization")))
    return spec.model_copy(update={"attack": None, "blocks": {}, "parameters": {}})


def is_minimal(spec: Spec) -> bool:
    return any(spec.values(each).get("eps") == "min" for each in spec.options)


def caveats(spec: Spec, has_labels: bool) -> list[str]:
    """What a reader has to know about the figures of this threat model."""
    notes = {
        "There are no labels, so the model's own predictions serve as such.": not has_labels,
        f"This is a simulation: clean and attacked figures are means over {CAMERA_VIEWS} fresh"
        " random views of each image. Nothing was printed or photographed.": PHYSICAL in spec,
        "An image on which a detector fires counts as defended, so read the accuracy under attack"
        " beside the false alarms. The detectors' own passes are not counted.": DETECTOR in spec,
    }
    return [note for note, applies in notes.items() if applies]
