"""A run in the terminal: its progress, its summary and its picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from rich import progress as bars
from rich.style import Style
from rich.text import Text

from advgen.cli.common import console, in_flow, print_json, print_table
from advgen.evaluation.progress import Progress
from advgen.evaluation.report.figures import eps_labels, figure_rows
from advgen.evaluation.report.gallery import panels_of
from advgen.evaluation.result import Evaluation
from advgen.evaluation.runs.folder import PATCH, PATCHES, REPORT


class Bar(Progress):
    """Between two finished shards it advances by the passes that an image is expected to take."""

    def __init__(self, display: bars.Progress) -> None:
        self.display, self.passes = display, 0
        self.task = display.add_task("Probing", total=None, passes=0)
        self.stage("Probing", None)

    def stage(self, name: str, images: int | None, passes: float = 0) -> None:
        self.display.remove_task(self.task)
        self.task = self.display.add_task(name, total=images, passes=self.passes)
        self.total, self.done, self.pace, self.since = images or 0, 0, passes, self.passes

    def passed(self, passes: int) -> None:
        self.passes += passes
        guess = (self.passes - self.since) / self.pace if self.pace else 0
        ahead = min(guess, 0.99 * (self.total - self.done))
        self.display.update(self.task, completed=self.done + ahead, passes=self.passes)

    def finished(self, images: int) -> None:
        self.pace = (self.passes - self.since) / images or self.pace
        self.done, self.since = self.done + images, self.passes
        self.display.update(self.task, completed=self.done)


@contextmanager
def progress_bar(is_shown: bool = True) -> Iterator[Bar]:
    columns = (
        *bars.Progress.get_default_columns(),
        bars.TextColumn("{task.fields[passes]:,} passes"),
    )
    screen = console(stderr=True)
    with bars.Progress(
        *columns, console=screen, transient=True, speed_estimate_period=300, disable=not is_shown
    ) as display:
        yield Bar(display)


def report(result: Evaluation, folder: Path, as_json: bool) -> None:
    content = result.to_dict()
    if as_json:
        print_json(content | {"folder": str(folder)})
        return
    screen = console()
    if content["filled"]:
        screen.print(f"Filled in: {in_flow(content['filled'])}", style="dim")
    sides = [content, *filter(None, [result.outside_context])]
    rows = [["attack", ", ".join(content["attacks"])], ["images scored", str(content["images"])]]
    rows += figure_rows(*sides)
    if result.bounds:
        curve = content["curves"]["eps"]
        points = zip(eps_labels(curve["eps"][1:]), curve["withstood"][1:], strict=True)
        rows += [[f"withstood at {eps}", f"{share:.1%}"] for eps, share in points]
    rows += [["passes", f"{content['attack_passes']:,}"], ["seconds", f"{result.seconds:.1f}"]]
    print_table(["", "in the context", "outside it"] if len(sides) > 1 else ["", ""], rows)
    for note in result.notes:
        screen.print(note, style="yellow")
    for reason in result.withheld:
        screen.print(f"No claim of robustness is made. {reason}", style="red")
    screen.print(f"The report is {folder / REPORT}", soft_wrap=True)
    for path in filter(Path.exists, (folder / PATCH, folder / PATCHES)):
        screen.print(f"For printing: {path}", soft_wrap=True)


def show_examples(result: Evaluation) -> None:
    """The attacked image and the predictions of the best example, two pixels to a character."""
    screen, example = console(), result.examples[0]
    if not screen.color_system:
        return
    captions, pictures = zip(*panels_of(result.task, example)[2:5], strict=True)
    width = min(pictures[0].width, screen.width // 3 - 1)
    height = 2 * round(width * pictures[0].height / pictures[0].width / 2)
    panels = [panel.resize((width, height), Image.Resampling.NEAREST) for panel in pictures]
    screen.print(" ".join(caption.ljust(width)[:width] for caption in captions))
    for row in range(0, height, 2):
        line = Text()
        for panel in panels:
            for column in range(width):
                upper, lower = (
                    f"rgb{panel.getpixel((column, row + each))}".replace(" ", "") for each in (0, 1)
                )
                line.append("▀", Style(color=upper, bgcolor=lower))
            line.append(" ")
        screen.print(line)
