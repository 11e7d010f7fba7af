"""Which part of a data set's item is the image, and which is the label."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from PIL import Image

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import some
from advgen.evaluation.loading.options import Options

Key = str | int

IMAGE_KEYS = "image", "images", "img", "pixel_values", "x"
LABEL_KEYS = "label", "labels", "target", "y", "mask", "masks", "annotation"
# Fields that say where an image came from, and so cannot be its label.
SOURCE_KEYS = {"id", "idx", "index", "image_id", "path", "file", "filename", "file_name", "url"}
UNLABELLED = "To use the model's own predictions as labels, pass unlabelled=True there."


def fields(item: Any) -> dict[Key, Any]:
    """The parts of an item by their key, attribute or position."""
    if isinstance(item, Mapping):
        return dict(item)
    if dataclasses.is_dataclass(item):
        return {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
    if set(getattr(item, "_fields", ())) & set(IMAGE_KEYS):
        return item._asdict()
    if isinstance(item, list | tuple):
        parts: dict[Key, Any] = {}
        for position, part in enumerate(item):
            parts |= part if isinstance(part, Mapping) else {position: part}
        return parts
    is_image = isinstance(item, Image.Image) or hasattr(item, "shape")
    return {0: item} if is_image else dict(getattr(item, "__dict__", {0: item}))


def chosen_keys(parts: dict[Key, Any], options: Options) -> list[Key]:
    """The key of the image, followed by that of the label if there is one."""
    wanted, held = options.label_key, some([*map(repr, parts)], 10)
    images = [key for key in (0, *IMAGE_KEYS) if key in parts] or [
        key for key, part in parts.items() if isinstance(part, Image.Image) and key != wanted
    ]
    if not images or (len(images) > 1 and images[0] not in (0, *IMAGE_KEYS)):
        raise InputError(f"The items of the data set hold {held}. Call the image `image`.")
    image = "pixel_values" if "pixel_values" in images else images[0]  # it has been preprocessed
    if options.unlabelled:
        return [image]
    if wanted is not None:
        if wanted not in parts:
            raise InputError(f"The items of the data set hold {held}, but not {wanted!r}.")
        return [image, wanted]
    others = [key for key in parts if key not in images and key not in SOURCE_KEYS]
    labels = _likely_labels(parts, others)
    if len(labels) == 1 or not others:
        return [image, *labels]
    raise InputError(
        f"The items of the data set hold {held}, and it is unclear which is the label. Choose it"
        f" with advgen.load_data(dataset, label_key={(labels or others)[0]!r}). {UNLABELLED}"
    )


def _likely_labels(parts: dict[Key, Any], others: list[Key]) -> list[Key]:
    named = [key for key in others if key in LABEL_KEYS]
    positions = [key for key in others if isinstance(key, int)]
    # Beside a number or a mask, text is taken for a path.
    values = [key for key in positions if not _is_text(parts[key])]
    return [*named, *(values if named or values else positions)]


def _is_text(part: Any) -> bool:
    """Also for a batch of them."""
    return isinstance(part[0] if isinstance(part, list | tuple) and part else part, str)


def require_no_labels_beside(dataset: Any) -> None:
    """Items without labels do not prove that the data set has none."""
    for name in "targets", "labels", "y":
        if getattr(dataset, name, None) is not None:
            raise InputError(
                f"The items of the data set have no labels, but it has an attribute `{name}`. If"
                f" that holds the labels, pass y=dataset.{name} to evaluate. If it does not, use"
                " advgen.load_data(dataset, unlabelled=True)."
            )
