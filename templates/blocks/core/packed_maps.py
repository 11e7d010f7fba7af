"""Label maps and masks as they stand in a generated module."""

import base64
import struct
import zlib

import torch
from torch import Tensor


def unpack_map(height: int, width: int, *packed: str) -> Tensor:
    """A label map or mask that the spec held."""
    content = zlib.decompress(base64.b64decode("".join(packed)))
    values = struct.unpack(f"<{height * width}h", content)
    return torch.tensor(values, device="cpu").view(height, width)
