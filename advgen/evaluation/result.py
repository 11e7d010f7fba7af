"""What `evaluate` returns."""

import os
from pathlib import Path

from advgen.evaluation.report.png import Saved, write_png
from advgen.evaluation.report.writer import write_files
from advgen.evaluation.runs.folder import PARTS, require_unused
from advgen.evaluation.runs.store import FolderStore
from advgen.evaluation.runs.summary import Summary


class Evaluation(Summary):
    """The figures of a run, with the ways to store it."""

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write the run folder, which must be new or empty."""
        require_unused(folder := Path(folder))
        copy = FolderStore(folder / PARTS)
        for name in self.store.names():
            copy.put(name, self.store.get(name))
        write_files(self, folder)
        return folder

    def save_png(self, folder: str | os.PathLike[str]) -> list[Saved]:
        """Write the images at 8 bits, inside the budget, and say what is true of each file."""
        require_unused(folder := Path(folder))
        return write_png(self, folder)

    def __repr__(self) -> str:
        clean_accuracy, robust_accuracy = self.clean_accuracy, self.robust_accuracy
        withheld = f", withheld={self.withheld}" if self.withheld else ""
        return f"Evaluation({clean_accuracy=:.4f}, {robust_accuracy=:.4f}{withheld})"
