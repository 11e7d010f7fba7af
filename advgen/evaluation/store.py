"""Where finished parts are kept: in a run folder, in a temporary one, or in memory."""

import os
import shutil
import tempfile
import weakref
from pathlib import Path

from safetensors import SafetensorError

from advgen.evaluation.errors import InputError
from advgen.evaluation.parts import Part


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
    """Parts by name, in memory."""

    def __init__(self) -> None:
        self.parts: dict[str, Part] = {}

    def names(self) -> list[str]:
        return sorted(self.parts)

    def put(self, name: str, part: Part) -> None:
        self.parts[name] = part

    def get(self, name: str) -> Part:
        return self.parts[name]


class FolderStore(Store):
    def __init__(self, folder: Path | None = None) -> None:
        """Without a folder, a private one that goes with this object."""
        self.folder = folder or Path(tempfile.mkdtemp(prefix="advgen-"))
        if folder is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.safetensors"))

    def put(self, name: str, part: Part) -> None:
        write_whole(self.folder / f"{name}.safetensors", part.to_bytes())

    def get(self, name: str) -> Part:
        path = self.folder / f"{name}.safetensors"
        try:
            return Part.from_bytes(path.read_bytes())
        except (SafetensorError, KeyError) as error:
            raise InputError(
                f"{path} is damaged; an unfinished run redoes it if it is deleted"
            ) from error
