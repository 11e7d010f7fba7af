"""A run folder while it is being written: claiming a new one, or taking up an unfinished one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from advgen.evaluation.errors import InputError
from advgen.evaluation.runs.folder import PARTS, RESULTS, require_unused
from advgen.evaluation.runs.provenance import changed_inputs
from advgen.evaluation.runs.store import write_whole

MANIFEST, LOCK = "unfinished.json", ".lock"


def unfinished(folder: Path) -> dict[str, Any] | None:
    """The manifest of a run that was cut short."""
    if (folder / RESULTS).exists():
        return None
    with suppress(OSError, ValueError):
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    return None


def require_free(folder: Path) -> None:
    """That the folder is new, empty, or an unfinished run."""
    if not folder.exists() or unfinished(folder):
        return
    leftovers = {LOCK, f".{MANIFEST}.unfinished"}
    if not folder.is_dir() or {each.name for each in folder.iterdir()} - leftovers:
        require_unused(folder)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keeps other processes out. The system releases the lock however this one ends."""
    require_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"another process is writing {folder}: choose another folder") from None
    try:
        require_free(folder)
        yield
    finally:
        # A run that stored nothing leaves nothing, so that it can be tried with other inputs.
        is_over = (folder / RESULTS).exists() or not any((folder / PARTS).glob("*.safetensors"))
        with suppress(OSError):
            if is_over:
                (folder / MANIFEST).unlink(missing_ok=True)
            lock.release()
            (folder / LOCK).unlink(missing_ok=True)
            if is_over and not (folder / RESULTS).exists():
                with suppress(FileNotFoundError):
                    (folder / PARTS).rmdir()
                folder.rmdir()


def resumed(folder: Path, provenance: dict[str, Any]) -> dict[str, Any] | None:
    """The provenance with which the folder's run began, if it has one and may go on."""
    earlier = unfinished(folder)
    if earlier and (changes := changed_inputs(provenance, earlier)):
        raise InputError(
            f"the unfinished run in {folder} cannot go on, since {changes}. It is left as it is. To"
            " start afresh, delete that folder or name another with --out"
        )
    return earlier


def begin(folder: Path, manifest: dict[str, Any]) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1))
