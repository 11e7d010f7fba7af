"""What all verbs share: options, output, and exit codes."""

import io
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from rich.console import Console

NEGATIVE_VERDICT = 1
UNUSABLE_INPUT = 2

SpecArgument = Annotated[
    str, typer.Argument(metavar="SPEC", help="A YAML or JSON file, the text of one, or a preset.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ExtensionFiles = Annotated[
    list[Path] | None, typer.Option("--extension", help="A Turtle file that adds blocks.")
]


def escape_unprintable_characters() -> None:
    """Write `\\u03b5` for a character that the output's encoding lacks, as cp1252 lacks epsilon."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def console(*, stderr: bool = False) -> "Console":
    """Without markup, so that users' text stays text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(content: Any) -> None:
    typer.echo(json.dumps(content, indent=1))


def print_file(text: str) -> None:
    """For output that is meant to be saved and read by a program, which expects UTF-8."""
    typer.echo(text.encode(errors="backslashreplace"), nl=False)


def print_table(headers: list[str], rows: list[list[str]], *, stderr: bool = False) -> None:
    from rich import box
    from rich.table import Table

    table = Table(*headers, box=box.SIMPLE_HEAD, show_header=any(headers))
    for row in rows:
        table.add_row(*row)
    console(stderr=stderr).print(table)


def in_flow(content: Any) -> str:
    """Plain data on one line, as it would be typed in a spec."""
    if isinstance(content, dict):
        shown = {key: value for key, value in content.items() if key != "packed"}
        return "{" + ", ".join(f"{key}: {in_flow(value)}" for key, value in shown.items()) + "}"
    return (
        "[" + ", ".join(map(in_flow, content)) + "]" if isinstance(content, list) else str(content)
    )


@contextmanager
def refusing_bad_input(as_json: bool) -> Iterator[None]:
    """Turn an error in the user's input into its message and an exit code."""
    try:
        yield
    except Exception as error:
        notes = getattr(error, "__notes__", [])  # they say who is at fault, if not advgen
        if not notes and not isinstance(error, ValueError | OSError):
            raise
        findings, message = getattr(error, "findings", []), " ".join([*notes[:1], str(error)])
        if as_json:
            print_json({"error": message})
        typer.secho(f"error: {message}", err=True, fg="red")
        # A spec that is well-formed but contradicts itself is a verdict, as it is for `check`.
        is_verdict = findings and all(finding.rule for finding in findings)
        raise typer.Exit(NEGATIVE_VERDICT if is_verdict else UNUSABLE_INPUT) from None
