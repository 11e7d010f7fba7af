"""Small synthetic street scenes with their label maps."""

import random

import numpy
import torch
from PIL import Image, ImageDraw
from torch import Tensor

CLASS_NAMES = ["sky", "building", "road", "car", "pedestrian"]
SKY, BUILDING, ROAD, CAR, PEDESTRIAN = range(len(CLASS_NAMES))
HEIGHT, WIDTH = 48, 64
COLOURS = [(150, 175, 205), (150, 130, 120), (105, 105, 112), (85, 105, 145), (126, 100, 106)]


def street_scenes(count: int, seed: int) -> tuple[Tensor, Tensor]:
    dice = random.Random(seed)
    labels, images = (
        torch.from_numpy(numpy.stack(each))
        for each in zip(*(_scene(dice) for _ in range(count)), strict=True)
    )
    x = images.permute(0, 3, 1, 2) / 255
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    return (x + 0.015 * noise).clamp(0, 1), labels.long()


def _scene(dice: random.Random) -> tuple[Image.Image, Image.Image]:
    labels, image = Image.new("L", (WIDTH, HEIGHT)), Image.new("RGB", (WIDTH, HEIGHT))

    def paint(label: int, *boxes: tuple[int, int, int, int]) -> None:
        colour = tuple(channel + dice.randint(-6, 6) for channel in COLOURS[label])
        for box in boxes:
            ImageDraw.Draw(labels).rectangle(box, label)
            ImageDraw.Draw(image).rectangle(box, colour)

    horizon = dice.randint(20, 26)
    paint(SKY, (0, 0, WIDTH, horizon))
    for left in range(0, WIDTH, 11):
        paint(BUILDING, (left, dice.randint(3, 16), left + dice.randint(7, 11), horizon))
    paint(ROAD, (0, horizon, WIDTH, HEIGHT))
    for _ in range(dice.randint(1, 2)):
        left, top = dice.randint(0, WIDTH - 17), dice.randint(horizon, HEIGHT - 10)
        paint(CAR, (left + 4, top, left + 12, top + 3), (left, top + 3, left + 16, top + 8))
    for _ in range(dice.randint(1, 3)):
        left, top = dice.randint(1, WIDTH - 6), dice.randint(horizon - 2, HEIGHT - 15)
        head, body = (left + 1, top, left + 3, top + 2), (left, top + 3, left + 4, top + 8)
        legs = [(left + side, top + 9, left + side + 1, top + 13) for side in (0, 3)]
        paint(PEDESTRIAN, head, body, *legs)
    return labels, image
