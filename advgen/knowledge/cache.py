"""A cache, in the user's cache folder, of plain data that is slow to compute from files.

It only saves time: a copy that is stale, damaged, missing or cannot be written is computed again.
"""

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import platformdirs

from advgen import knowledge, ontology, synthesizer, templates

# Whatever is cached follows from the code and data of these packages, and from its `inputs`.
_PACKAGES = (knowledge, ontology, synthesizer, templates)
_SUFFIXES = {".py", ".ttl", ".yaml"}


def cache_folder() -> Path:
    return Path(os.environ.get("ADVGEN_CACHE_DIR") or platformdirs.user_cache_dir("advgen"))


@dataclass(frozen=True)
class Cached:
    """The result of `compute`, which is used again until advgen or one of the inputs changes."""

    name: str
    compute: Callable[[], Any]
    inputs: Sequence[Path] = ()

    def get(self) -> Any:
        key = self._key()
        text = self._read(key)
        if text is None:
            text = json.dumps(self.compute(), separators=(",", ":")).encode()
            with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home folder
                _write_atomically(self.path, _checksum(key, text) + b"\n" + text)
        return json.loads(text)

    def is_stored(self) -> bool:
        return self._read(self._key()) is not None

    @property
    def path(self) -> Path:
        """One file for each installation and input, so that edits do not make the cache grow."""
        places = [Path(__file__), *self.inputs]
        slot = _digest(os.fsencode(place.resolve()) for place in places)[:16]
        return cache_folder() / f"{self.name}-{slot}"

    def _key(self) -> str:
        return _digest([_package_digest().encode(), *map(Path.read_bytes, self.inputs)])

    def _read(self, key: str) -> bytes | None:
        try:
            checksum, _, text = self.path.read_bytes().partition(b"\n")
        except (OSError, RuntimeError):
            return None
        return text if checksum == _checksum(key, text) else None


@cache
def _package_digest() -> str:
    files = [path for package in _PACKAGES for path in sorted(Path(package.__path__[0]).rglob("*"))]
    return _digest(path.read_bytes() for path in files if path.suffix in _SUFFIXES)


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(each).digest() for each in contents)).hexdigest()


def _checksum(key: str, text: bytes) -> bytes:
    """It covers the data as well as the key, so that a damaged file is never trusted."""
    return _digest([key.encode(), text]).encode()


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
