"""The verbs that work on finished runs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from advgen.cli.common import (
    NEGATIVE_VERDICT,
    UNUSABLE_INPUT,
    AsJson,
    console,
    in_flow,
    print_json,
    print_table,
    refusing_bad_input,
)

if TYPE_CHECKING:
    from advgen.evaluation.report.compare import Comparison

VERDICTS = {
    "better": "The second model is more robust",
    "worse": "The second model is less robust",
    "no clear difference": "The difference may be chance",
    "withheld": "A run makes no claim of robustness, so there is no verdict",
}
OF_ATTACKS = {"better": "The second attack is weaker", "worse": "The second attack is stronger"}
EXIT_CODES = {
    "worse": NEGATIVE_VERDICT,
    "withheld": NEGATIVE_VERDICT,
    "incomparable": UNUSABLE_INPUT,
}


def compare(first: Path, second: Path, as_json: AsJson = False) -> None:
    """Set two run folders side by side. Exits with 0 only if the second may be as robust."""
    with refusing_bad_input(as_json):
        from advgen.evaluation.report import compare as comparison
        from advgen.evaluation.report.figures import figure_rows

        found = comparison.compare(first, second)
    if as_json:
        print_json(found.to_dict())
    else:
        rows = [[name, *map(in_flow, pair)] for name, pair in found.differences.items()]
        print_table(["", str(first), str(second)], rows + figure_rows(found.first, found.second))
        console().print(_in_words(found))
    raise typer.Exit(EXIT_CODES.get(found.verdict, 0))


def _in_words(found: "Comparison") -> str:
    if found.obstacle:
        return f"These runs get no verdict, since {found.obstacle}."
    verdict = (VERDICTS | (OF_ATTACKS if found.is_about_attacks else {}))[found.verdict]
    change = f"{100 * found.change:+.1f} points"
    if found.figure == "median_distance":
        change = f"{found.change:+.3g} in the median distance"
    images = f"The second run does better on {found.better} images and worse on {found.worse}."
    images = images if found.is_paired else "The two saw different images."
    return f"{verdict}: {change}, p = {found.p_value:.2g}. {images}"


def apply(
    perturbation: Annotated[Path, typer.Argument(help="A run folder, or its perturbation's file.")],
    data: Annotated[Path, typer.Argument(help="A folder of images, or a .npz file.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="A new folder for the PNG files.")],
    bit_depth: Annotated[int | None, typer.Option(help="The bits that 16-bit images use.")] = None,
    as_json: AsJson = False,
) -> None:
    """Put a stored shared perturbation on other images."""
    with refusing_bad_input(as_json):
        from advgen.evaluation.files import load_data
        from advgen.evaluation.report.png import write_perturbed
        from advgen.evaluation.runs.folder import PERTURBATION
        from advgen.evaluation.runs.perturbation import load_perturbation

        stored = load_perturbation(
            perturbation / PERTURBATION if perturbation.is_dir() else perturbation
        )
        images = load_data(data, stored.image_shape, unlabelled=True, bit_depth=bit_depth)
        files = write_perturbed(stored, images, out)
    if as_json:
        print_json({"files": [str(each) for each in files]})
    else:
        typer.echo(f"Wrote {len(files)} images to {out}.")
