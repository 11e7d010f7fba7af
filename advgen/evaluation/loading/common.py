"""What the readers share."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from advgen.evaluation.errors import InputError

MAX_TEXT_BYTES = 2**27


def require(module: str, extra: str, purpose: str) -> Any:
    """A module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs the {extra} extra: pip install 'advgen[{extra}]' ({error})"
        ) from error


@contextmanager
def explained(failure: str) -> Iterator[None]:
    """For decoders, model libraries and users' code, which raise every kind of error."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{failure}: {type(error).__name__}: {str(error)[:600]}") from error


def some(items: Sequence[Any], shown: int = 5, separator: str = ", ") -> str:
    """The first few, and how many follow."""
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return separator.join(map(str, items[:shown])) + rest


def existing_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    return path


def read_text(path: Path) -> str:
    if existing_file(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: save it as such (in a spreadsheet, as 'CSV UTF-8')"
        ) from error
