"""From the names that data gives its classes to the indices of a model's outputs."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.cityscapes import CLASSES
from advgen.evaluation.loading.common import explained, read_text, require, some
from advgen.ontology.findings import SpecError
from advgen.ontology.spelling import fold
from advgen.synthesizer.filling import class_index

ClassNames = str | os.PathLike[str] | Sequence[str]

WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
INDEX = re.compile(r"[0-9]{1,9}")


def read_class_names(source: ClassNames) -> list[str]:
    """From a list, `cat,dog`, `imagenet`, `cityscapes`, a JSON file, or a file of one a line."""
    if not isinstance(source, str | os.PathLike):
        return list(source)
    if source == "imagenet":
        return imagenet_names()
    if source == "cityscapes":
        return list(CLASSES)
    if isinstance(source, str) and "," in source and not os.path.isfile(source):
        names = source.split(",")
    elif Path(source).suffix.lower() == ".json":
        with explained(f"{source} is neither a list of names nor a map between names and indices"):
            names = _in_order(json.loads(read_text(Path(source))))
    else:
        names = read_text(Path(source)).strip().split("\n")
    names = [name.strip() for name in names]
    if "" in names:
        raise InputError(f"in {source}, the name of class {names.index('')} is empty")
    if len(names) < 2:
        raise InputError(f"{source} names only one class: put each on a line of its own")
    return names


def _in_order(content: Any) -> list[str]:
    if isinstance(content, dict):
        content = content.get("id2label", content)
        if all(isinstance(value, int) for value in content.values()):
            content = {str(index): name for name, index in content.items()}
        content = [content[str(index)] for index in range(len(content))]
    if not isinstance(content, list):
        raise TypeError(type(content).__name__)
    return [", ".join(each) if isinstance(each, list) else str(each) for each in content]


def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    """Each ends in its WordNet id."""
    info = require("timm.data", "timm", "the list of ImageNet classes").ImageNetInfo(subset)
    return [
        f"{info.index_to_description(each)}, {info.index_to_label_name(each)}"
        for each in range(info.num_classes())
    ]


def match_classes(
    found: Collection[str], class_names: Sequence[str] | None
) -> tuple[dict[str, int], list[str] | None, list[str]]:
    """The index of each name that was found, the names of all classes, and notes."""
    distinct = sorted(set(found))
    names = list(class_names) if class_names else None
    are_numbers = all(map(INDEX.fullmatch, distinct))
    if are_numbers and not set(distinct) <= set(names or ()):
        return {each: int(each) for each in distinct}, names, []
    if names:
        indices = _by_name(distinct, names)
        is_moved = are_numbers and any(int(each) != index for each, index in indices.items())
        return indices, names, ["The labels were read as class names, not as indices."] * is_moved
    _require_sortable(distinct)
    order = some([f"{number} = {name}" for number, name in enumerate(distinct)], 10)
    note = (
        f"The model names no classes, so their sorted order was assumed: {order}. If its outputs"
        " have another order or more classes, give --class-names."
    )
    return {name: number for number, name in enumerate(distinct)}, distinct, [note]


def _key(name: str) -> str:
    return fold(unicodedata.normalize("NFKC", name))  # macOS takes accents apart


def _require_sortable(distinct: list[str]) -> None:
    fix = "give the model's classes in order with --class-names"
    if len(distinct) == 1:
        raise InputError(f"the only class is {distinct[0]!r}, and its index is unknown: {fix}")
    words = [each for each in distinct if not INDEX.fullmatch(each)]
    if len(words) < len(distinct):
        raise InputError(f"the classes mix indices with names like {words[0]!r}: {fix}")
    spellings: dict[str, str] = {}
    for name in distinct:
        if (other := spellings.setdefault(_key(name), name)) != name:
            raise InputError(f"{other!r} and {name!r} may be one class: spell them alike, or {fix}")


def _by_name(distinct: list[str], names: list[str]) -> dict[str, int]:
    ids = {each: match[0] for each in distinct if (match := WORDNET_ID.match(each))}
    is_imagenet = len(names) == 1000 and "tench" in names[0] and "toilet" in names[-1]
    if is_imagenet and len(ids) == len(distinct) and not WORDNET_ID.search(names[0]):
        if len(set(ids.values())) == len(distinct) == 1000:  # ImageNet's order is that of its ids
            return {name: number for number, name in enumerate(distinct)}
        names = imagenet_names()
    # An index of the plain cases, since asking `class_index` for each takes quadratic time.
    holders = defaultdict(set)
    for number, name in enumerate(names):
        for part in name, *name.split(","), *WORDNET_ID.findall(name):
            holders[_key(part)].add(number)
    indices = {}
    for each in distinct:
        if names.count(each) == 1:
            indices[each] = names.index(each)
        elif len(held := holders[_key(ids.get(each, each))]) == 1:
            indices[each] = min(held)
        else:
            try:
                indices[each] = class_index(each, names)
            except SpecError as error:
                raise InputError(f"{each!r} matches no one class of the model: {error}") from error
    return indices
