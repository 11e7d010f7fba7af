"""Time and peak memory of the command line on a folder of JPEGs, as the folder grows tenfold."""

import tempfile
import time
from pathlib import Path

from common import in_new_process, load_data, load_model, print_table
from PIL import Image
from torch import nn


def victim() -> nn.Module:
    return load_model("cifar10_resnet2b")


def _evaluate(folder: Path) -> float:
    import advgen.evaluation.evaluate  # noqa: F401  (imports are not timed)
    from advgen.cli import app

    started = time.perf_counter()
    arguments = ["evaluate", "bim", "--model", "scale:victim", "--data", str(folder / "images")]
    app([*arguments, "--out", str(folder / "run")], standalone_mode=False)
    return time.perf_counter() - started


if __name__ == "__main__":
    images, rows = (load_data("cifar10_train")[0] * 255).byte().permute(0, 2, 3, 1).numpy(), []
    for count in 1000, 10_000:
        with tempfile.TemporaryDirectory() as scratch:
            (Path(scratch) / "images").mkdir()
            for number in range(count):
                Image.fromarray(images[number % len(images)]).save(f"{scratch}/images/{number}.jpg")
            seconds, peak = in_new_process(_evaluate, Path(scratch))
        rows.append([f"{count:,}", f"{seconds:.1f}", peak])
    print_table(["images", "seconds", "peak MiB"], rows)
