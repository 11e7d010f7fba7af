"""The picture of a run: a few images before and after the attack."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from advgen.evaluation.scoring import Shard
from advgen.evaluation.subject import DETECTED, UNSEEN

PANEL_WIDTH = 240
CAPTION_HEIGHT = 22
GAP = 6


@dataclass
class Example:
    image: Tensor
    adversarial: Tensor
    clean: Tensor
    attacked: Tensor
    interest: float  # how much of the goal the attack added
    index: int
    target: Tensor | None = None


def examples_of(shard: Shard, usable: Tensor, count: int) -> list[Example]:
    goal = shard.goal
    interest = shard.met - goal.share_met(shard.clean)
    if goal.edited is not None:  # a large object shows the effect better than a speck
        interest *= goal.edited.sum((1, 2)).sqrt()
    target = goal.labels if goal.labels is not None else None if goal.leave.all() else goal.wanted
    order = interest.argsort(descending=True, stable=True)
    return [
        Example(
            image=shard.x[i].cpu().clone(),
            adversarial=shard.adversarial[i].cpu().clone(),
            clean=shard.clean[i].clone(),
            attacked=shard.attacked[i].clone(),
            target=None if target is None else target[i].clone(),
            interest=float(interest[i]),
            index=int(shard.index[i]),
        )
        for i in order[usable[order]][:count].tolist()
    ]


def draw(examples: list[Example], class_names: Sequence[str] | None) -> Image.Image:
    rows = [panels_of(example, class_names) for example in examples]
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


def panels_of(example: Example, class_names: Sequence[str] | None) -> list[tuple[str, Image.Image]]:
    change = example.adversarial - example.image
    largest = float(change.abs().max())
    gain = 0.5 / largest if largest else 1
    shown = f"perturbation (x{gain:.3g})", as_picture(0.5 + gain * change)
    before, after = as_picture(example.image), as_picture(example.adversarial)
    if example.clean.numel() == 1:
        first, second = (
            class_name(int(each), class_names) for each in (example.clean, example.attacked)
        )
        return [(f"before: {first}", before), shown, (f"after: {second}", after)]
    maps = {
        "prediction before": example.clean,
        "prediction after": example.attacked,
        "target": example.target,
    }
    drawn = [(caption, coloured(labels)) for caption, labels in maps.items() if labels is not None]
    return [("image", before), shown, ("attacked image", after), *drawn]


def class_name(label: int, class_names: Sequence[str] | None) -> str:
    if label < 0:
        return "detected" if label == DETECTED else "NaN"
    if not class_names or label >= len(class_names):
        return f"class {label}"
    return class_names[label].partition(", ")[0]  # of `tabby, tabby cat, n02123045`


def as_picture(image: Tensor) -> Image.Image:
    channels = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    return Image.fromarray((channels * 255).round().clamp(0, 255).byte().permute(1, 2, 0).numpy())


def coloured(labels: Tensor) -> Image.Image:
    # Hues a golden angle apart keep neighbouring indices distinct.
    colours = [
        colorsys.hsv_to_rgb((0.58 + 0.382 * c) % 1, 0.65, 0.95 - 0.2 * (c % 3)) for c in range(256)
    ]
    colours[UNSEEN] = colours[DETECTED] = (0.5, 0.5, 0.5)
    return as_picture(torch.tensor(colours, device="cpu")[labels % 256].permute(2, 0, 1))


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
