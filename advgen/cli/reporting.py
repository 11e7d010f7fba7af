"""A run in the terminal: its progress, its summary and its picture."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from rich import progress as bars
from rich.style import Style
from rich.text import Text

from advgen.cli.common import console, in_flow, print_json, print_table
from advgen.evaluation.metrics import Figures
from advgen.evaluation.pictures import as_picture, coloured
from advgen.evaluation.progress import Progress
from advgen.evaluation.result import Evaluation
from advgen.evaluation.run_folder import PATCH, PATCHES, PICTURE
from advgen.synthesizer.filling import filled_in

SHARE, NUMBER = "{:.1%}", "{:.4g}"
FIGURES = {
    "clean_accuracy": ("clean accuracy", SHARE),
    "robust_accuracy": ("accuracy under attack", SHARE),
    "clean_miou": ("clean mIoU", SHARE),
    "robust_miou": ("mIoU under attack", SHARE),
    "success_rate": ("images where the attack met its goal", SHARE),
    "views_met": ("simulated views in which it did", SHARE),
    "false_alarm": ("clean images on which a detector fires", SHARE),
    "detected": ("attacked images on which one fires", SHARE),
    "median_distance": ("median distance", NUMBER),
    "target_agreement": ("agreement with the target", SHARE),
    "hidden": ("share of the removed classes hidden", SHARE),
    "edited": ("share of the edit achieved", SHARE),
    "kept": ("share of the rest kept", SHARE),
    "area_ratio": ("area of the classes, after / before", NUMBER),
    "moved_down": ("pixels moved down", NUMBER),
    "moved_right": ("pixels moved right", NUMBER),
    "boundary_ratio": ("length of boundaries, after / before", NUMBER),
}


class Bar(Progress):
    def __init__(self, display: bars.Progress) -> None:
        self.display, self.passes = display, 0
        self.task = display.add_task("Probing", total=None, passes=0)

    def stage(self, name: str, images: int | None) -> None:
        self.display.remove_task(self.task)
        self.task = self.display.add_task(name, total=images, passes=self.passes)

    def passed(self, passes: int) -> None:
        self.passes += passes
        self.display.update(self.task, passes=self.passes)

    def finished(self, images: int) -> None:
        self.display.advance(self.task, images)


@contextmanager
def progress_bar() -> Iterator[Bar]:
    columns = (
        *bars.Progress.get_default_columns(),
        bars.TextColumn("{task.fields[passes]:,} passes"),
    )
    with bars.Progress(*columns, console=console(stderr=True), transient=True) as display:
        yield Bar(display)


def report(result: Evaluation, folder: Path, as_json: bool) -> None:
    content = result.to_dict()
    if as_json:
        print_json(content | {"folder": str(folder)})
        return
    screen = console()
    if filled := filled_in(result.stated, result.spec):
        screen.print(f"Filled in: {in_flow(filled)}", style="dim")
    sides = [result.metrics, *filter(None, [result.outside_context])]
    rows = [["attack", ", ".join(content["attacks"])], ["images scored", str(content["images"])]]
    rows += [
        [label, *_shown(name, form, sides)]
        for name, (label, form) in FIGURES.items()
        if name in sides[0]
    ]
    rows += [["passes", f"{content['attack_passes']:,}"], ["seconds", f"{result.seconds:.1f}"]]
    print_table(["", "in the context", "outside it"] if len(sides) > 1 else ["", ""], rows)
    for note in result.notes:
        screen.print(note, style="yellow")
    screen.print(f"The run is in {folder}; its picture is {folder / PICTURE}", soft_wrap=True)
    for path in filter(Path.exists, (folder / PATCH, folder / PATCHES)):
        screen.print(f"For printing: {path}", soft_wrap=True)


def _shown(name: str, form: str, sides: list[Figures]) -> list[str]:
    return [form.format(figures[name]) if name in figures else "" for figures in sides]


def show_examples(result: Evaluation) -> None:
    """The best example of a segmentation run, two pixels to a character."""
    screen, example = console(), result.examples[0]
    if not screen.color_system:
        return
    panels = [as_picture(example.adversarial), coloured(example.clean), coloured(example.attacked)]
    width = min(panels[0].width, screen.width // 3 - 1)
    height = 2 * round(width * panels[0].height / panels[0].width / 2)
    panels = [panel.resize((width, height), Image.Resampling.NEAREST) for panel in panels]
    captions = "attacked image", "prediction before", "prediction after"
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
