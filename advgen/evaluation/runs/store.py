"""Where the results of shards are kept: in a run folder, in a temporary one, or in memory."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from safetensors import SafetensorError

from advgen.evaluation.errors import InputError
from advgen.evaluation.runs.shard_result import ShardResult


def write_whole(path: Path, content: bytes | str) -> None:
    """Whatever ends the process, the file is either complete or absent."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.unfinished")
    try:
        with unfinished.open("wb") as file:
            # A file's name may hold bytes that are no text.
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        unfinished.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from error


class Store:
    """Results by name, in memory."""

    def __init__(self) -> None:
        self.results: dict[str, ShardResult] = {}

    def names(self) -> list[str]:
        return sorted(self.results)

    def put(self, name: str, result: ShardResult) -> None:
        self.results[name] = result

    def get(self, name: str) -> ShardResult:
        return self.results[name]


class FolderStore(Store):
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, a private one that goes with this object."""
        self.folder = folder or Path(tempfile.mkdtemp(prefix="advgen-"))
        if folder is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def put(self, name: str, result: ShardResult) -> None:
        write_whole(self.folder / f"{name}.safetensors", result.to_bytes())

    def get(self, name: str) -> ShardResult:
        path = self.folder / f"{name}.safetensors"
        try:
            return ShardResult.from_bytes(path.read_bytes())
        except (SafetensorError, KeyError, ValueError, TypeError) as error:
            raise InputError(
                f"{path} is damaged. If the run is unfinished, delete that file and it is redone"
            ) from error
