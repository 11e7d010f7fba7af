"""What each figure of a result is called, and how it is shown."""

from collections.abc import Mapping, Sequence
from typing import Any

from advgen.evaluation.tasks.base import NUMBER, SHARE
from advgen.evaluation.tasks.registry import tasks
from advgen.ontology.spec import in_levels

FIGURES = {
    "clean_accuracy": ("clean accuracy", SHARE),
    "robust_accuracy": ("accuracy under attack", SHARE),
    "withstood": ("share of the goal withstood", SHARE),
    "success_rate": ("images where the attack met its goal", SHARE),
    "views_met": ("simulated views in which it did", SHARE),
    "false_alarm": ("clean images on which a detector fires", SHARE),
    "detected": ("attacked images on which one fires", SHARE),
    "median_distance": ("median distance", NUMBER),
} | {name: shown for task in tasks().values() for name, shown in task.figure_formats.items()}


def figure_rows(*sides: Mapping[str, Any]) -> list[list[str]]:
    """Each figure's name, and its value on each side, with its interval if there is one."""
    # For an untargeted goal, the share withstood is the accuracy under attack.
    repeats = all(side.get("withstood") == side.get("robust_accuracy") for side in sides)
    return [
        [label, *(_shown(name, form, side) for side in sides)]
        for name, (label, form) in FIGURES.items()
        if any(name in side for side in sides) and not (name == "withstood" and repeats)
    ]


def _shown(name: str, form: str, side: Mapping[str, Any]) -> str:
    interval = " to ".join(map(form.format, side.get("intervals", {}).get(name, ())))
    return (form.format(side[name]) + f" ({interval})" * bool(interval)) if name in side else ""


def eps_labels(bounds: Sequence[float]) -> list[str]:
    """In levels of 255 if the largest was stated so."""
    if in_levels(max(bounds)):
        return [f"{255 * each:.3g}/255" if each else "0" for each in bounds]
    return [*map(NUMBER.format, bounds)]
