"""Completing a spec with what only the model and the data can tell."""

from collections.abc import Sequence
from typing import Any

import torch

from advgen.evaluation.data import Data
from advgen.evaluation.errors import InputError
from advgen.evaluation.files import read_image
from advgen.evaluation.goals import labelled
from advgen.evaluation.observer import CAMERA_VIEWS
from advgen.evaluation.probing import Traits
from advgen.evaluation.subject import Subject
from advgen.ontology.label_map import LabelMap
from advgen.ontology.spec import Spec
from advgen.synthesizer.constraints import moves_labels
from advgen.synthesizer.filling import ATTENTION, DETECTOR, LP, PHYSICAL, STATIC, with_class_indices


def adapt(
    stated: Spec, victim: Subject, traits: Traits, class_names: Sequence[str] | None, source: Data
) -> Spec:
    """With the task, class indices, and the target for `image`, which is an index into `source`."""
    task = f"task.{traits.task}"
    if stated.chosen("task") and task not in stated:
        raise InputError(
            f"the spec is for {stated.chosen('task')[0]}, but the model does {traits.task}"
        )
    names = stated.values(task).get("class_names") or class_names
    spec = with_class_indices(stated.having(task, class_names=list(names) if names else None))
    if "class_names" not in stated.values(task):
        spec = spec.having(task, class_names=None)
    image = spec.values(STATIC).get("image")
    if image is None:
        return spec
    if isinstance(image, str):
        chosen = read_image(image, source.x[0].shape)[None]
    elif image < len(source):
        chosen = source.images(torch.tensor([image], device="cpu"))
    else:
        raise InputError(f"the target is image {image}, but there are only {len(source)}")
    labels = victim.predict(chosen)[0]
    target = LabelMap.of(labels) if traits.task == "segmentation" else int(labels)
    return spec.having(STATIC, image=None, target=target)


def with_surrogate_basis(stated: Spec) -> Spec:
    """A surrogate that was handed over is used: beside the victim, if that can be queried."""
    knowledge = set(stated.chosen("model-knowledge"))
    if knowledge and "full-black-box" not in knowledge:
        stated = stated.having("model-basis.victim-model")
    return stated.having("model-basis.surrogate-model")


def with_detectors(stated: Spec, detectors: Sequence[Any]) -> Spec:
    """Detectors that were handed over have to be evaded."""
    if DETECTOR in stated and not detectors:
        raise InputError(
            "the spec has `detector`, but none was given: pass detectors=[...], or on the command"
            " line --detector module:factory (for example advgen.detectors:FeatureSqueezing)"
        )
    if not all(map(callable, detectors)):
        raise InputError("a detector must be callable: images in, one number for each out")
    return stated.having(DETECTOR) if detectors else stated


def caveats(spec: Spec, has_labels: bool) -> list[str]:
    """What a reader has to know about the figures of this threat model."""
    is_warp = spec.values(ATTENTION).get("measure") in ("flow", "rotation-translation")
    notes = {
        "There are no labels, so the model's own predictions serve as such.": not has_labels,
        f"This is a simulation: clean and attacked figures are means over {CAMERA_VIEWS} fresh"
        " random views of each image. Nothing was printed or photographed.": PHYSICAL in spec,
        "Labels and targets move with the scene; pixels that leave the frame are not scored.": (
            moves_labels(spec) or (PHYSICAL in spec and "task.segmentation" in spec)
        ),
        "The Lp bound cuts the warp back, so the labels were not warped with it.": (
            is_warp and LP in spec and "task.segmentation" in spec
        ),
        "An image on which a detector fires counts as defended, so read the accuracy under attack"
        " beside the false alarms. The detectors' own passes are not counted.": DETECTOR in spec,
    }
    return [note for note, applies in notes.items() if applies]


def check_classes(spec: Spec, traits: Traits, count: int, names: Sequence[str] | None) -> None:
    """That the classes which are named, there or in the goal, are among the model's."""
    if names and traits.classes and len(names) > traits.classes:
        raise InputError(f"{len(names)} classes are named, but the model has {traits.classes}")
    values = spec.values(f"specificity.{spec.chosen('specificity')[0]}")
    target = values.get("target", [])
    if isinstance(target, list) and len(target) not in (0, 1, count):
        raise InputError(f"the target has {len(target)} classes for {count} images")
    if isinstance(target, LabelMap):
        labels = torch.from_numpy(target.array())
        target = labels[labelled(spec, labels)].unique().tolist()
    named = [*values.get("remove", []), *values.get("classes", [])]
    if traits.classes is None:
        return
    for each in [*named, *(target if isinstance(target, list) else [target])]:
        if each >= traits.classes:
            raise InputError(f"the goal names class {each}, but the model has {traits.classes}")
    if len(set(values.get("remove", []))) == traits.classes:
        raise InputError("the goal removes every class of the model")


def check_labels(spec: Spec, traits: Traits, y: torch.Tensor, clean: torch.Tensor) -> None:
    if y.shape != clean.shape:
        wanted = (
            "one class for each image"
            if clean[0].numel() == 1
            else f"maps of {tuple(clean.shape[1:])}"
        )
        raise InputError(f"the model does {traits.task}, so y must hold {wanted}")
    used = y[labelled(spec, y)]
    outside = used[(used < 0) | (used >= (traits.classes or 2**31))]
    if len(outside):
        label = int(outside[0])
        hint = f"; if it marks unlabelled pixels, state `task: {{segmentation: {{void: {label}}}}}`"
        raise InputError(
            f"y has the label {label}, but the model has {traits.classes} classes"
            + hint * (traits.task == "segmentation")
        )
