"""`--fail-under`: the verdict of a run as an exit code."""

from typing import TYPE_CHECKING

import typer

from advgen.cli.common import NEGATIVE_VERDICT

if TYPE_CHECKING:
    from advgen.evaluation.result import Evaluation


def read_share(text: str | None) -> float | None:
    if text is None:
        return None
    try:
        share = float(text.strip().removesuffix("%")) / (100 if "%" in text else 1)
    except ValueError:
        share = -1
    if not 0 <= share <= 1:
        raise ValueError(f"--fail-under takes a share, such as 0.4 or 40%, not {text!r}")
    return share


def enforce(result: "Evaluation", least: float) -> None:
    if result.withheld or result.robust_accuracy < least:
        found = "is not vouched for" if result.withheld else f"is {result.robust_accuracy:.2%}"
        typer.secho(
            f"Accuracy under attack {found}, and must reach {least:.2%}.", err=True, fg="red"
        )
        raise typer.Exit(NEGATIVE_VERDICT)
