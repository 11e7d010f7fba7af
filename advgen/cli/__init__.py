"""The command line. Each verb imports what it needs only when it runs."""

import typer

from advgen.cli import evaluating, knowledge, runs, specs
from advgen.cli.common import escape_unprintable_characters

app = typer.Typer(
    help="From a threat model to a readable attack and a verified robustness figure.",
    epilog="Exit codes: 0 done, 1 a negative verdict, 2 unusable input.",
    callback=escape_unprintable_characters,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(specs.check)
app.command()(specs.generate)
app.command()(specs.attacks)
app.command()(knowledge.query)
app.command()(knowledge.classify)
app.command()(knowledge.explore)
app.command()(evaluating.evaluate)
app.command()(runs.compare)
app.command()(runs.apply)
app.command()(evaluating.demo)
