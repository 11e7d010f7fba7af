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
    if failure := _failure(result, least):
        typer.secho(f"The gate of {least:.2%} is not passed: {failure}.", err=True, fg="red")
        raise typer.Exit(NEGATIVE_VERDICT)


def _failure(result: "Evaluation", least: float) -> str | None:
    if result.withheld:
        return "the run makes no claim of robustness"
    if result.withstood is None:
        return "no image shows anything that the goal is about, so nothing was tested"
    if result.withstood >= least:
        return None
    if "specificity.untargeted" in result.spec:
        return f"the {result.task.accuracy_name} under attack is {result.withstood:.2%}"
    return f"the model withstood {result.withstood:.2%} of the attack's goal"
