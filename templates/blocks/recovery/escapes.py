"""Matching the tensors that come back from NumPy or Pillow with those that went there."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from advgen.templates.blocks.recovery.alignment import aligned_with, detail_likeness, resized_to
from advgen.templates.blocks.recovery.regression import Fit, channel_fit, scalar_fit

MOST_COLOURS = 4  # an axis up to this length may hold colours
EXACT = 1e-4  # a fit that leaves no more of the variance needs no rival
CLEARLY_LESS = 0.9  # of what a simpler fit leaves
ALIGNED = 0.7  # the likeness from which a picture is taken to lie as it did
MOST_MISSES = 2  # searches in a row that find no other placement


def as_pictures(values: Tensor) -> Tensor:
    """As (pictures, channels, H, W), from any usual layout."""
    if has_colours_last(values):
        values = values.movedim(-1, -3)
    is_grey = values.ndim == 2 or (values.ndim == 3 and len(values) > MOST_COLOURS)
    return values.reshape(-1, 1 if is_grey else values.shape[-3], *values.shape[-2:])


def has_colours_last(values: Tensor) -> bool:
    return values.ndim > 2 and values.shape[-1] <= MOST_COLOURS < values.shape[-3]


def laid_out_like(result: Tensor, pictures: Tensor) -> Tensor:
    return (pictures.movedim(1, 3) if has_colours_last(result) else pictures).reshape(result.shape)


class Departure:
    """Tensors of one shape that left torch in a row. They are expected back in that order."""

    def __init__(self, parts: list[Tensor]) -> None:
        self.parts = parts
        self.returned = 0  # values so far

    @property
    def total(self) -> int:
        return len(self.parts) * self.parts[0].numel()

    @cached_property
    def orders(self) -> list[Tensor]:
        """All values in a row: as they left, and with the channels moved to the end or front."""
        values = torch.stack(self.parts)
        moved = [values.movedim(-3, -1), values.movedim(-1, -3)] if values.ndim > 3 else []
        return [each.flatten() for each in (values, *moved)]

    @cached_property
    def pictures(self) -> Tensor:
        return torch.cat([as_pictures(each) for each in self.parts])

    def next_of(self, items: Tensor, count: int) -> Tensor | None:
        """The first items that have not come back. Once all have, they may come back again."""
        start = self.returned % self.total // items[0].numel()
        return items[start : start + count] if start + count <= len(items) else None


class Escapes:
    """What has left torch during one pass."""

    def __init__(self) -> None:
        self.departures: list[Departure] = []
        self.misses = 0

    def add(self, values: Tensor) -> None:
        if values.numel() < 2:
            return
        last, values = self.departures[-1] if self.departures else None, values.clone()
        if last and not last.returned and last.parts[0].shape == values.shape:
            self.departures[-1] = Departure([*last.parts, values])
        else:
            open_ones = [each for each in self.departures if each.returned < each.total]
            self.departures = [*open_ones, Departure([values])]

    def twin_of(self, result: Tensor) -> Tensor | None:
        """A differentiable stand-in for a tensor of unknown origin, if it stems from an escape."""
        best: tuple[Fit, Departure, int] | None = None
        for departure in reversed(self.departures):
            for fit, used in self.fits(departure, result):
                if fit and (not best or fit.unexplained < CLEARLY_LESS * best[0].unexplained):
                    best = fit, departure, used
                if best and best[0].unexplained < EXACT:
                    break
        if not best:
            return None
        best[1].returned += best[2]
        return best[0].twin

    def fits(self, departure: Departure, result: Tensor) -> Iterator[tuple[Fit | None, int]]:
        """From the simplest on, each with the number of values that it takes to have come back."""
        for order in departure.orders:
            if (values := departure.next_of(order, result.numel())) is not None:
                yield scalar_fit(values.view(result.shape).to(result.device), result), len(values)
        if min(result.ndim, departure.parts[0].ndim) < 2:
            return
        wanted = as_pictures(result)
        if min(*wanted.shape[2:], *departure.pictures.shape[2:]) <= MOST_COLOURS:
            return
        for fit, used in self.picture_fits(departure, wanted):
            yield fit and Fit(laid_out_like(result, fit.twin), fit.unexplained), used

    def picture_fits(
        self, departure: Departure, wanted: Tensor
    ) -> Iterator[tuple[Fit | None, int]]:
        size, all_planes = wanted.shape[2:], departure.pictures.flatten(0, 1)[:, None]
        planes = departure.next_of(all_planes, wanted.shape[:2].numel())
        if planes is not None and planes.shape[2:] != size:
            resized = resized_to(size, planes.to(wanted.device)).reshape(wanted.shape)
            yield scalar_fit(resized, wanted), planes.numel()
        pictures = departure.next_of(departure.pictures, len(wanted))
        if pictures is None or max(pictures.shape[1], wanted.shape[1]) > MOST_COLOURS:
            return
        pictures = pictures.to(wanted.device)
        resized = resized_to(size, pictures)
        yield channel_fit(resized, wanted), pictures.numel()
        moved = {}
        for row, likeness in enumerate(detail_likeness(resized, wanted).tolist()):
            if likeness < ALIGNED and self.misses < MOST_MISSES:
                aligned = aligned_with(wanted[row, None], pictures[row, None])
                if detail_likeness(aligned, wanted[row, None]) > likeness + 0.1:
                    moved[row], self.misses = aligned[0], 0
                else:
                    self.misses += 1
        if moved:
            aligned = torch.stack([moved.get(row, each) for row, each in enumerate(resized)])
            yield channel_fit(aligned, wanted), pictures.numel()
