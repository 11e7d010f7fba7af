"""The verbs that work on finished runs."""

from pathlib import Path
from typing import Annotated

import typer

from advgen.cli.common import (
    NEGATIVE_VERDICT,
    AsJson,
    console,
    in_flow,
    print_json,
    print_table,
    refusing_bad_input,
)

VERDICTS = {
    "better": "The second run is more robust",
    "worse": "The second run is less robust",
    "no clear difference": "The difference may be chance",
    "withheld": "A run makes no claim of robustness, so there is no verdict",
}


def compare(first: Path, second: Path, as_json: AsJson = False) -> None:
    """Set two run folders side by side. Exits with 1 unless the second may be as robust."""
    with refusing_bad_input(as_json):
        from advgen.evaluation.report import comparing
        from advgen.evaluation.report.figures import figure_rows

        found = comparing.compare(first, second)
    if as_json:
        print_json(found.to_dict())
    else:
        rows = [[name, *map(in_flow, pair)] for name, pair in found.differences.items()]
        print_table(["", str(first), str(second)], rows + figure_rows(found.first, found.second))
        images = f"It does better on {found.better} images and worse on {found.worse}."
        console().print(
            f"{VERDICTS[found.verdict]}:",
            f"{100 * found.change:+.1f} points, p = {found.p_value:.2g}.",
            images if found.is_paired else "The two saw different images.",
        )
    if found.verdict in ("worse", "withheld"):
        raise typer.Exit(NEGATIVE_VERDICT)


def apply(
    perturbation: Annotated[Path, typer.Argument(help="A run folder, or its perturbation's file.")],
    data: Annotated[Path, typer.Argument(help="A folder of images, or a .npz file.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the PNG files.")],
    as_json: AsJson = False,
) -> None:
    """Put a stored shared perturbation on other images."""
    with refusing_bad_input(as_json):
        from advgen.evaluation.files import load_data
        from advgen.evaluation.perturbation import load_perturbation
        from advgen.evaluation.png import write_perturbed
        from advgen.evaluation.run_folder import PERTURBATION

        stored = load_perturbation(
            perturbation / PERTURBATION if perturbation.is_dir() else perturbation
        )
        images = load_data(data, stored.image_shape, unlabelled=data.is_dir())
        files = write_perturbed(stored, images, out)
    if as_json:
        print_json({"files": [str(each) for each in files]})
    else:
        typer.echo(f"Wrote {len(files)} images to {out}.")
