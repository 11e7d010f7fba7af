"""The pictures of a run: a few images before and after the attack, and patches to print."""

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from advgen.evaluation.pictures import Panel, as_picture
from advgen.evaluation.tasks.base import Example, Task
from advgen.evaluation.verify.transforms import region_of
from advgen.ontology.spec import Spec

PANEL_WIDTH = 240
CAPTION_HEIGHT = 22
GAP = 6


def panels_of(task: Task, example: Example) -> list[Panel]:
    change = example.adversarial - example.image
    largest = float(change.abs().max())
    gain = 0.5 / largest if largest else 1
    return task.panels(
        example,
        ("image", as_picture(example.image)),
        (f"perturbation (x{gain:.3g})", as_picture(0.5 + gain * change)),
        ("attacked image", as_picture(example.adversarial)),
    )


def contact_sheet(task: Task, examples: list[Example]) -> Image.Image:
    rows = [panels_of(task, example) for example in examples]
    _, height, width = examples[0].image.shape
    size = PANEL_WIDTH, min(2 * PANEL_WIDTH, max(1, round(PANEL_WIDTH * height / width)))
    cell = size[0] + GAP, size[1] + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + cell[0] * max(map(len, rows)), cell[1] * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(13)
    for row, panels in enumerate(rows):
        for column, (caption, panel) in enumerate(panels):
            left, top = GAP + column * cell[0], row * cell[1]
            pen.text((left, top + 4), " ".join(caption.split())[:36], "black", font)
            sheet.paste(panel.resize(size, Image.Resampling.NEAREST), (left, top + CAPTION_HEIGHT))
    return sheet


def patch_of(spec: Spec, adversarial: Tensor) -> Image.Image:
    """One image's region, cut out, and transparent where the region is not."""
    alpha = as_picture(region_of(spec, *adversarial.shape[1:])[None].float()).convert("L")
    picture = as_picture(adversarial.cpu())
    picture.putalpha(alpha)
    return picture.crop(alpha.getbbox())
