"""What the readers share: optional libraries, error messages and text files."""

import importlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from advgen.evaluation.errors import InputError

MAX_TEXT_BYTES = 2**27
ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def require(module: str, extra: str, purpose: str) -> Any:
    """Import a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs a library that is not installed ({error}). Install it with"
            f" pip install 'advgen[{extra}]'."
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
    """The first few items, and how many follow."""
    rest = f" and {len(items) - shown} more" if len(items) > shown else ""
    return separator.join(map(str, items[:shown])) + rest


def option(keyword: str, value: Any = True) -> str:
    """How to give an option of `load_data`, on the command line and in Python."""
    flag = "--" + keyword.replace("_", "-") + ("" if value is True else f" {value}")
    return f"{flag} (in Python, load_data(..., {keyword}={value!r}))"


def existing_file(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    return path


def read_text(path: Path) -> str:
    """The text of a file, with every kind of line ending turned into a newline."""
    if existing_file(path).stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB.")
    # Lists of names are no prose, and guesses at their language go wrong even for valid UTF-8.
    # With so small a sample and no threshold, what decides is which encoding fits the bytes.
    decoded = charset_normalizer.from_path(
        path, steps=1, chunk_size=1, threshold=float("inf"), cp_isolation=ENCODINGS
    ).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8 (in a"
            " spreadsheet, choose 'CSV UTF-8')."
        )
    return str(decoded).replace("\r\n", "\n").replace("\r", "\n")
