"""Patches as files for a printer. They are rounded to 8 bits before they are scored."""

from pathlib import Path

from torch import Tensor

from advgen.evaluation.measures import region_of
from advgen.evaluation.pictures import as_picture
from advgen.ontology.spec import Spec


def save_patch(spec: Spec, adversarial: Tensor, path: Path) -> None:
    """One image's region, cut out, and transparent where the region is not."""
    alpha = as_picture(region_of(spec, *adversarial.shape[1:])[None].float()).convert("L")
    picture = as_picture(adversarial.cpu())
    picture.putalpha(alpha)
    path.parent.mkdir(exist_ok=True)
    picture.crop(alpha.getbbox()).save(path)
