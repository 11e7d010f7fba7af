"""From the names that data gives its classes to the indices of a model's outputs."""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.cityscapes import CLASSES
from advgen.evaluation.loading.columns import Assumption, Data, OnDemand
from advgen.evaluation.loading.common import explained, option, read_text, require, some
from advgen.evaluation.loading.options import Options
from advgen.evaluation.loading.tables import read_names
from advgen.ontology.findings import SpecError
from advgen.ontology.spelling import fold
from advgen.synthesizer.filling import class_index

ClassNames = str | os.PathLike[str] | Sequence[str]

WORDNET_ID = re.compile(r"n\d{8}(?!\d)")
INDEX = re.compile(r"[0-9]{1,9}")
GIVE_NAMES = f"Give all of the model's classes in order with {option('class_names', 'cat,dog')}."


def read_class_names(source: ClassNames) -> list[str]:
    """Read a list, `cat,dog`, `imagenet`, `cityscapes`, a JSON file or a text file."""
    if not isinstance(source, str | os.PathLike):
        return list(map(str, source))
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
        names = read_names(Path(source))
    names = [name.strip() for name in names]
    if not any(names):
        raise InputError(f"{source} names no classes.")
    if "" in names:
        raise InputError(f"In {source}, the name of class {names.index('')} is empty.")
    if len(names) < 2:
        raise InputError(f"{source} names only one class. Put each name on a line of its own.")
    return names


def _in_order(content: Any) -> list[str]:
    if isinstance(content, dict):
        content = content.get("id2label", content)
        if all(isinstance(value, int) for value in content.values()):
            content = {str(index): name for name, index in content.items()}
        content = [content[str(index)] for index in range(len(content))]
    if not isinstance(content, list):
        raise TypeError(type(content).__name__)
    if None in content:
        raise ValueError(f"class {content.index(None)} has no name")
    return [", ".join(each) if isinstance(each, list) else str(each) for each in content]


def imagenet_names(subset: str = "imagenet-1k") -> list[str]:
    """Each name ends in its WordNet id."""
    info = require("timm.data", "timm", "The list of ImageNet classes").ImageNetInfo(subset)
    return [
        f"{info.index_to_description(each)}, {info.index_to_label_name(each)}"
        for each in range(info.num_classes())
    ]


def with_classes(
    data: Data, labels: Sequence[str], options: Options, classes: Collection[str] = ()
) -> Data:
    """Give each image the class that its label names. `classes` may add some without images."""
    distinct = sorted({*labels, *classes})
    names, order = options.class_names, options.class_order
    are_numbers = all(map(INDEX.fullmatch, distinct))
    data = replace(data, class_names=names)
    if order == "sorted":
        indices = {name: number for number, name in enumerate(distinct)}
        data = replace(data, class_names=names or distinct)
    elif order == "numeric" or (are_numbers and not names):
        if not are_numbers:
            raise InputError(
                f"--class-order numeric needs numbers as labels, not {some(distinct)}."
            )
        indices = {each: int(each) for each in distinct}
    elif names:
        indices = class_indices(distinct, names)
        if are_numbers and any(int(each) != index for each, index in indices.items()):
            note = "The labels were read as class names, not as indices."
            data = replace(data, notes=[*data.notes, note])
    else:
        _require_sortable(distinct)
        indices = {name: number for number, name in enumerate(distinct)}
        data = _in_sorted_order(data, distinct)
    return replace(data, y=torch.tensor([indices[each] for each in labels], device="cpu"))


def _in_sorted_order(data: Data, names: list[str]) -> Data:
    """As torchvision's ImageFolder numbers classes. One absent class would shift the others."""
    order = some([f"{number} = {name}" for number, name in enumerate(names)], 10)
    reading = f"The {len(names)} classes of the data were numbered in sorted order ({order})"
    return replace(
        data,
        class_names=names,
        has_own_order=True,
        assumption=Assumption([len(names)], reading, GIVE_NAMES),
        notes=[*data.notes, f"{reading}."],
    )


def require_one_order(folders: Sequence[str], options: Options) -> None:
    """Stop at folders such as 2 and 10, which sort in one order as text and another as numbers."""
    if options.class_order or options.class_names or not all(map(INDEX.fullmatch, folders)):
        return
    if len(set(map(len, folders))) > 1:
        raise InputError(
            f"The class folders are numbered ({some(sorted(folders))}), and their order is"
            " ambiguous. If each name is the index of the model's output, pass"
            f" {option('class_order', 'numeric')}. If the model was trained with torchvision's"
            " ImageFolder, which sorts them as text so that 10 comes before 2, pass"
            " --class-order sorted."
        )


def in_model_order(data: Data, own: Sequence[str], names: Sequence[str]) -> Data:
    """Renumber labels that are positions in `own`, the data's list of classes."""
    data = replace(data, class_names=names, has_own_order=False, assumption=None)
    if _is_same_list(own, names):
        return data
    try:
        indices = class_indices(own, names)
    except InputError as error:
        raise InputError(
            f"The data and the model name their classes differently. {error} If the labels are"
            f" already indices of the model's outputs, pass {option('class_order', 'numeric')}."
        ) from error
    order, labels = {number: indices[name] for number, name in enumerate(own)}, data.y

    def read(number: int) -> Tensor:
        label = int(labels[number])
        return torch.tensor(order.get(label, label), device="cpu")

    note = "The labels were renumbered by class name, to match the order of the model's classes."
    return replace(data, y=OnDemand(len(labels), read), notes=[*data.notes, note])


def _is_same_list(own: Sequence[str], names: Sequence[str]) -> bool:
    """Whether most names agree and none has moved, so that the others are other spellings."""
    if len(own) != len(names):
        return False
    pairs = zip(map(_key, own), map(_key, names), strict=True)
    differing = [first for first, second in pairs if first != second]
    return len(differing) < len(own) / 2 and not set(differing) & set(map(_key, names))


def class_indices(found: Collection[str], names: Sequence[str]) -> dict[str, int]:
    """The index of each label among the names. Numbers are indices, unless they are all names."""
    distinct = sorted(set(found))
    if all(map(INDEX.fullmatch, distinct)) and not set(distinct) <= set(names):
        return {each: int(each) for each in distinct}
    return _by_name(distinct, list(names))


def _key(name: str) -> str:
    return fold(unicodedata.normalize("NFKC", name))  # macOS takes accents apart


def _require_sortable(distinct: list[str]) -> None:
    if len(distinct) == 1:
        raise InputError(
            f"The only class is {distinct[0]!r}, and its index is unknown. {GIVE_NAMES}"
        )
    words = [each for each in distinct if not INDEX.fullmatch(each)]
    if len(words) < len(distinct):
        raise InputError(f"The labels mix numbers with names such as {words[0]!r}. {GIVE_NAMES}")
    spellings: dict[str, str] = {}
    for name in distinct:
        if (other := spellings.setdefault(_key(name), name)) != name:
            raise InputError(
                f"{other!r} and {name!r} may be one class. If they are, spell them alike. If they"
                " are not, list the model's classes with --class-names."
            )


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
                raise InputError(
                    f"The label {each!r} does not match exactly one class of the model: {error}"
                ) from error
    return indices
