"""Operations on label maps."""

import base64
import struct
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def unpack_map(height: int, width: int, *packed: str) -> Tensor:
    """A label map or mask that the spec held."""
    content = zlib.decompress(base64.b64decode("".join(packed)))
    values = struct.unpack(f"<{height * width}h", content)
    return torch.tensor(values, device="cpu").view(height, width)


def among(labels: Tensor, classes: Sequence[int]) -> Tensor:
    return torch.isin(labels, labels.new_tensor(classes))


def nearest_label(labels: Tensor, source: Tensor, wanted: Tensor) -> Tensor:
    """One (H, W) map, with each `wanted` pixel given the label of the nearest `source` pixel."""
    height, width = labels.shape
    far = 2 * (height + width)
    row = torch.arange(height, device=labels.device, dtype=torch.int32)[:, None]
    column = torch.arange(width, device=labels.device, dtype=torch.int32)
    # Euclidean distance separates: first the nearest source in each column, then the best column.
    above = torch.where(source, row, -far).cummax(0).values
    below = torch.where(source, row, far).flip(0).cummin(0).values.flip(0)
    nearest_row = torch.where(row - above <= below - row, above, below)
    vertical = (nearest_row - row).float().square()
    filled = labels.clone()
    for pixels in (wanted & source.any()).nonzero().split(4096):
        i, j = pixels.T
        best = (vertical[i] + (column - j[:, None]).square()).min(1).indices
        filled[i, j] = labels[nearest_row[i, best], best]
    return filled


def dilate(region: Tensor, pixels: int) -> Tensor:
    """Regions (N, H, W) grown by some pixels along rows, columns and diagonals."""
    grown = functional.max_pool2d(region.float(), (1, 2 * pixels + 1), 1, (0, pixels))
    return functional.max_pool2d(grown, (2 * pixels + 1, 1), 1, (pixels, 0)) > 0


def move(maps: Tensor, down: int, right: int) -> Tensor:
    """Maps (N, H, W) moved, with zeros where nothing moves in."""
    height, width = maps.shape[1:]
    down, right = max(-height, min(height, down)), max(-width, min(width, right))
    padded = functional.pad(maps, (max(right, 0), max(-right, 0), max(down, 0), max(-down, 0)))
    return padded[:, max(-down, 0) :, max(-right, 0) :][:, :height, :width]
