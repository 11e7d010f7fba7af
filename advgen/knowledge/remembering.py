"""Plain data that is slow to derive from files, kept as JSON under a digest of their content.

What follows from advgen's own files ships in `index/`; all else goes to the user's cache. Either
only saves time: a copy that is stale, damaged or missing is derived again.
"""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PACKAGE = Path(__file__).parent
INDEX = PACKAGE / "index"


@dataclass(frozen=True)
class Derived:
    name: str
    sources: Sequence[Path]  # the data, and the code that reads it
    derive: Callable[[], Any]

    def get(self) -> Any:
        key = self._key()
        try:
            home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
            cached = [home / "advgen" / f"{self.name}.json"]
        except RuntimeError:  # a user without a home
            cached = []
        for path in INDEX / f"{self.name}.json", *cached:
            if (text := _unsealed(path, key)) is not None:
                return json.loads(text)
        text = self._text()
        for path in cached:
            with suppress(OSError):
                _write(path, key, text)
        return json.loads(text)

    def ship(self) -> None:
        _write(INDEX / f"{self.name}.json", self._key(), self._text())

    def is_shipped(self) -> bool:
        """Whether the copy in `index/` is exactly what the sources give now."""
        return _unsealed(INDEX / f"{self.name}.json", self._key()) == self._text()

    def _key(self) -> str:
        # Git may check text out with either line ending.
        contents = (path.read_bytes().replace(b"\r\n", b"\n") for path in self.sources)
        return "".join(hashlib.sha256(content).hexdigest() for content in contents)

    def _text(self) -> str:
        return json.dumps(self.derive(), separators=(",", ":"))


def _head(key: str, text: str) -> str:
    """The seal covers the data too, so that half a file is never taken for a whole one."""
    return f'{{"seal":"{hashlib.sha256((key + text).encode()).hexdigest()}","data":'


def _unsealed(path: Path, key: str) -> str | None:
    try:
        head, text, _ = path.read_text(encoding="ascii").splitlines()
    except (OSError, ValueError):
        return None
    return text if head == _head(key, text) else None


def _write(path: Path, key: str, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{_head(key, text)}\n{text}\n}}\n", encoding="ascii", newline="\n")
