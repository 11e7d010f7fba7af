"""The simulated camera that scores a physical attack. It shares no code with the attack's own."""

import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from advgen.evaluation.verify.transforms import region_of, similarity_places
from advgen.ontology.spec import Spec
from advgen.synthesizer.constraints import is_loose_patch
from advgen.synthesizer.filling import DEFAULT_PLACEMENT, PHYSICAL


class View:
    """A new random view for each of some images: the same one with and without the attack."""

    def __init__(self, spec: Spec, x: Tensor) -> None:
        self.spec, self.x = spec, x.cpu()
        self.limits = DEFAULT_PLACEMENT | spec.values(PHYSICAL)
        self.sides = torch.tensor(x.shape[2:], dtype=torch.float64, device="cpu")
        offset, zoom = self._up_to("translation", 2) * self.sides, 1 + self._up_to("scale")
        centre = (self.sides.view(2, 1, 1) - 1) / 2
        flat = similarity_places(x.shape[2:], self._up_to("rotation"), offset, zoom) - centre
        slant = 2 * self._up_to("perspective", 2) / self.sides
        depth = 1 + torch.einsum("na,nahw->nhw", slant, flat)[:, None]
        self.places = centre + flat / depth.clamp(min=0.1)
        cast = self._up_to("lighting", x.shape[1], 1, 1)
        self.gain = 1 + self._up_to("lighting", 1, 1, 1) + cast / 2
        self.glare = self._up_to("lighting", 1, 1, 1) / 2
        self.blur = self._up_to("blur").abs().tolist()
        self.noise = self.limits["noise"] * torch.randn_like(self.x)

    def _up_to(self, effect: str, *shape: int) -> Tensor:
        return self.limits[effect] * self.sides.new_empty(len(self.x), *shape).uniform_(-1, 1)

    def clean(self) -> Tensor:
        return self._photographed(self.x)

    def attacked(self, adversarial: Tensor) -> Tensor:
        scene = adversarial.cpu()
        return self._photographed(self._placed(scene) if is_loose_patch(self.spec) else scene)

    def _placed(self, scene: Tensor) -> Tensor:
        square = region_of(self.spec, *scene.shape[2:])
        zoom = 1 + self._up_to("patch_scale")
        room = (self.sides - zoom[:, None] * square.sum().sqrt()).relu()
        offset = room * (torch.rand_like(room) - 0.5)
        places = similarity_places(scene.shape[2:], self._up_to("patch_rotation"), offset, zoom)
        cover = self._sampled(square.expand_as(scene).float(), places, "zeros")
        return self._sampled(scene * square, places, "zeros") + (1 - cover) * self.x

    def _sampled(self, images: Tensor, places: Tensor, padding: str) -> Tensor:
        grid = ((2 * places.movedim(1, 3) + 1) / self.sides - 1).flip(3).float()
        return functional.grid_sample(images, grid, padding_mode=padding, align_corners=False)

    def _photographed(self, scene: Tensor) -> Tensor:
        lit = (self._sampled(scene, self.places, "border") * self.gain + self.glare).clamp(0, 1)
        blurred = [
            torch.from_numpy(ndimage.gaussian_filter(image, (0, blur, blur), mode="nearest"))
            for image, blur in zip(lit.numpy(), self.blur, strict=True)
        ]
        return (torch.stack(blurred).float() + self.noise).clamp(0, 1)
