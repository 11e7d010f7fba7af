"""The orthonormal cosine basis (DCT) over channels, rows and columns."""

import math

import torch
from torch import Tensor


def cosine_matrix(like: Tensor, size: int) -> Tensor:
    """One wave in each row, the slowest first."""
    span = torch.arange(size, device=like.device)
    waves = torch.cos(math.pi / size * span[:, None] * (span + 0.5))
    return waves / torch.linalg.vector_norm(waves, dim=1, keepdim=True)


class CosineBasis:
    """Of one shape of perturbation. Waves are numbered from coarse to fine."""

    def __init__(self, like: Tensor) -> None:
        self.shape = like.shape[-3:]
        self.colours, self.down, self.across = (cosine_matrix(like, size) for size in self.shape)
        colour, down, across = (torch.arange(size, device=like.device) for size in self.shape)
        frequency = (down[:, None] / len(down)).hypot(across / len(across))
        # Networks respond to finer detail in brightness than in colour.
        self.order = (
            (frequency * (1 + 2 * (colour > 0))[:, None, None]).flatten().argsort(stable=True)
        )

    def waves(self, numbers: Tensor) -> Tensor:
        """Some waves, (len(numbers), C, H, W). After the last, the numbers start again."""
        place, (_, height, width) = self.order[numbers % len(self.order)], self.shape
        colour, down = self.colours[place // (height * width)], self.down[place // width % height]
        return torch.einsum("nc,nh,nw->nchw", colour, down, self.across[place % width])

    def analyse(self, images: Tensor) -> Tensor:
        """From (..., C, H, W) to the amplitude of each wave."""
        channels = (self.down @ images @ self.across.T).flatten(-2)
        return (self.colours @ channels).flatten(-2)[..., self.order]

    def compose(self, amplitudes: Tensor) -> Tensor:
        """The sum of the first waves, with these amplitudes."""
        channels = amplitudes.new_zeros(*amplitudes.shape[:-1], len(self.order))
        channels[..., self.order[: amplitudes.shape[-1]]] = amplitudes
        channels = self.colours.T @ channels.unflatten(-1, (self.shape[0], -1))
        return self.down.T @ channels.unflatten(-1, self.shape[1:]) @ self.across
