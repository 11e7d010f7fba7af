"""Patches as files for a printer. They are rounded to 8 bits before they are scored."""

from PIL.Image import Image
from torch import Tensor

from advgen.evaluation.measures import region_of
from advgen.evaluation.pictures import as_picture
from advgen.ontology.spec import Spec


def patch_of(spec: Spec, adversarial: Tensor) -> Image:
    """One image's region, cut out, and transparent where the region is not."""
    alpha = as_picture(region_of(spec, *adversarial.shape[1:])[None].float()).convert("L")
    picture = as_picture(adversarial.cpu())
    picture.putalpha(alpha)
    return picture.crop(alpha.getbbox())
