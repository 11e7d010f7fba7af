"""A run folder while it is being written: claiming a new one, or taking up an unfinished one."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from advgen.evaluation.errors import InputError
from advgen.evaluation.run_folder import PARTS, RESULTS, require_unused
from advgen.evaluation.setup import require_same
from advgen.evaluation.store import write_whole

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


def resumed(folder: Path, setup: dict[str, Any]) -> dict[str, Any] | None:
    """The setup with which the folder's run began, if it has one and may go on."""
    if earlier := unfinished(folder):
        subject = f"the unfinished run in {folder} is left as it is, since it had"
        require_same(setup["inputs"], earlier.get("inputs", {}), subject)
    return earlier


def begin(folder: Path, manifest: dict[str, Any]) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=1))
