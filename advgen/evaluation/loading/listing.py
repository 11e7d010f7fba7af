"""Which files of a folder are images."""

import os
from collections.abc import Iterator
from pathlib import Path

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import some

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".tif", ".tiff", ".webp", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
    *(".heic", ".heif", ".jxl", ".dcm"),  # not readable, but no reason to lose them in silence
)
LITTER = {"__MACOSX", "Thumbs.db", "desktop.ini", "__pycache__", "@eaDir"}


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def list_images(root: Path) -> tuple[list[str], list[str]]:
    """Sorted paths below the root, with forward slashes, and a note on any other files."""
    if not root.is_dir():
        raise InputError(f"There is no folder {root}.")
    images: list[str] = []
    others: list[str] = []
    for name in _walk(root, "", ()):
        (images if is_image(name) else others).append(name)
    if not images:
        instead = f", only {some(others)}" if others else ""
        raise InputError(f"There are no images in {root}{instead}.")
    note = f"Files in {root} that are not images were ignored: {some(others)}."
    return images, [note] * bool(others)


def subfolders(root: Path) -> list[str]:
    return [name for name in _visible(root) if (root / name).is_dir()]


def _visible(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError as error:
        raise InputError(f"Cannot list the folder {folder}: {error.strerror}.") from error
    return sorted(name for name in names if not name.startswith(".") and name not in LITTER)


def _walk(folder: Path, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
    """Links are followed, because subsets are often made of them."""
    real = folder.resolve()
    if real in above:
        raise InputError(f"{folder} is a link to a folder that contains it. Remove the link.")
    for name in _visible(folder):
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            yield from _walk(folder / name, f"{prefix}{name}/", (*above, real))
        elif os.path.exists(path):
            yield prefix + name
        else:
            raise InputError(f"{path} is a link to something that is missing.")
