"""Completing a partial spec, and saying with what."""

from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from advgen.ontology import turtle
from advgen.ontology.findings import SpecError
from advgen.ontology.label_map import LabelMap
from advgen.ontology.parameters import LEAST_LIKELY
from advgen.ontology.spec import Spec
from advgen.ontology.spelling import Vocabulary, fold
from advgen.ontology.taxonomy import contradictions, dimensions, options

DEFAULT_EPS = {"linf": 8 / 255, "l2": 0.5, "l1": 12.0, "l0": 10.0}
DEFAULT_EPS |= {
    "ssim": 0.01,  # 1 - SSIM
    "flow": 0.3,  # pixels along each axis
    "rotation-translation": 30.0,  # degrees
    "colour": 0.06,  # of each channel's range
    "wasserstein": 0.01,  # pixels that the image's mass moves, on average
}
DEFAULT_CAMERA = {
    "rotation": 10.0,
    "scale": 0.1,
    "translation": 0.05,
    "perspective": 0.1,
    "lighting": 0.1,
    "blur": 0.6,
    "noise": 0.02,
}
DEFAULT_PLACEMENT = {"patch_rotation": 20.0, "patch_scale": 0.2}
DEFAULT_AREA = 0.1
DEFAULT_QUERIES = 1000
CLASS_PARAMETERS = {"target", "remove", "classes", "void"}

LP = "imperceptibility.lp"
ATTENTION = "imperceptibility.attention"
DETECTOR = "imperceptibility.detector"
PHYSICAL = "input-constraint.physical"
SPATIAL = "input-constraint.spatial"
STATIC = "specificity.static-target"
DYNAMIC = "specificity.dynamic-target"
CONFUSING = "specificity.confusing-target"
QUERY_LIMITED = "model-knowledge.query-limited"


def fill(stated: Spec, preset: Spec) -> Spec:
    """Every dimension but `optimization`, which follows from the plan, with every parameter."""
    spec = stated
    for dimension in "specificity", "scope":
        spec = spec.without(*(f"{dimension}.{name}" for name in spec.chosen(dimension)[1:]))
    for dimension in dimensions():
        if not spec.chosen(dimension) and dimension != "optimization":
            spec = _fill_dimension(spec, dimension, preset)
    if LP not in spec and ATTENTION not in spec:
        spec = spec.having(ATTENTION if ATTENTION in preset else LP)
    # A region is a limit in itself, so its colours are free unless a bound is asked for.
    if SPATIAL in spec and LP in spec and LP not in stated and not preset.values(LP):
        spec = spec.having(LP, norm="linf", eps=1.0)
    try:
        for option_id in spec.options:
            spec = spec.having(option_id, **_defaults(spec, option_id, preset))
    except ValidationError as error:
        raise SpecError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    return spec


def _fill_dimension(spec: Spec, dimension: str, preset: Spec) -> Spec:
    """The preset's options if they fit, else the most usual option that does."""
    usual = [*_implied(spec, dimension), *dimensions()[dimension].options]
    for names in filter(None, [preset.chosen(dimension), *([name] for name in usual)]):
        ids = [f"{dimension}.{name}" for name in names]
        if not contradictions([*spec.options, *ids]):
            for option_id in ids:
                spec = spec.having(option_id)
            break
    return spec


def _implied(spec: Spec, dimension: str) -> list[str]:
    match dimension:
        case "task":
            signs = {name for option_id in spec.options for name in options()[option_id].grants}
            if isinstance(spec.values(STATIC).get("target"), LabelMap):
                signs.add("target-map")
            tasks = turtle.tasks().items()
            return [name for name, about in tasks if signs & turtle.names(about["impliedBy"])]
        case "scope" if "data-basis.no-data" in spec:
            return ["universal"]
        case "model-knowledge" if spec.chosen("model-basis") == ["surrogate-model"]:
            return ["full-black-box"]
        case "data-knowledge":
            return ["surrogate-data"]
        case "data-basis" if "scope.individual" in spec:
            return ["surrogate-data"]
    return []


def _defaults(spec: Spec, option_id: str, preset: Spec) -> dict[str, Any]:
    stated, suggested = spec.values(option_id), preset.values(option_id)
    if option_id == LP:
        norm = stated.get("norm") or suggested.get("norm") or "linf"
        if norm != suggested.get("norm"):
            suggested = {"eps": "min"} if suggested.get("eps") == "min" else {}
        eps = "min" if "penalty" in stated else suggested.get("eps", DEFAULT_EPS[norm])
        return suggested | {"norm": norm, "eps": eps} | stated
    if option_id == ATTENTION:
        measure = stated.get("measure") or suggested.get("measure") or "ssim"
        usual = {"measure": measure, "eps": DEFAULT_EPS[measure]}
        usual |= {"pixels_per_degree": 0.1} if measure == "rotation-translation" else {}
        return usual | (suggested if measure == suggested.get("measure") else {}) | stated
    if option_id == SPATIAL:
        return stated or suggested or {"area": DEFAULT_AREA}
    if option_id == PHYSICAL:
        return DEFAULT_CAMERA | suggested | stated
    if option_id == STATIC and not stated:
        return suggested or {"target": 0}
    if option_id == DYNAMIC:
        return {"remove": [1]} | stated
    if option_id == CONFUSING:
        return {"classes": [1]} | ({} if "shift" in stated else {"grow": 4}) | stated
    if option_id == QUERY_LIMITED:
        return {"queries": DEFAULT_QUERIES} | suggested | stated
    return suggested | stated


def with_class_indices(spec: Spec) -> Spec:
    """The same spec with each class that it names replaced by its index."""
    tasks = [f"task.{task}" for task in spec.chosen("task")]
    names = next((spec.values(task).get("class_names") for task in tasks), None)
    return _replace_names(spec, CLASS_PARAMETERS, lambda name: class_index(name, names))


def without_names(spec: Spec) -> Spec:
    """The same spec with index 0 for each class or image that it names."""
    return _replace_names(spec, CLASS_PARAMETERS | {"image"}, lambda name: 0)


def _replace_names(spec: Spec, keys: set[str], index_of: Callable[[str], int]) -> Spec:
    def index(value: Any) -> Any:
        if isinstance(value, list):
            return [index(each) for each in value]
        return index_of(value) if isinstance(value, str) else value

    for option_id in spec.options:
        named = {
            key: index(value)
            for key, value in spec.values(option_id).items()
            if key in keys and (key, value) != ("target", LEAST_LIKELY)
        }
        spec = spec.having(option_id, **named) if named else spec
    return spec


def class_index(name: str, class_names: list[str] | None) -> int:
    """The one class of that name. Of `tabby, tabby cat`, either part will do."""
    if not class_names:
        raise SpecError(
            f"the class {name!r} has no index: give one, or list the model's classes in order, as"
            " in `task: {segmentation: {class-names: [sky, road]}}`"
        )
    for spellings in [[each] for each in class_names], [each.split(",") for each in class_names]:
        found = [i for i, parts in enumerate(spellings) if fold(name) in map(fold, parts)]
        if len(found) == 1:
            return found[0]
        if found:
            raise SpecError(f"the classes {found} are all called {name!r}: give an index")
    raise SpecError(Vocabulary("class", class_names).complaint(name))


def filled_in(stated: Spec, spec: Spec) -> dict[str, Any]:
    """The dimensions in which `spec` says more than was stated."""
    before = stated.to_dict()
    return {key: value for key, value in spec.to_dict().items() if before.get(key) != value}
