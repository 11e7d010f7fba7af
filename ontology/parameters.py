"""The parameters that each option takes in a spec."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictStr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from advgen.ontology.label_map import SUFFIXES, LabelMap
from advgen.ontology.spelling import Vocabulary, fold

NORMS = Vocabulary(
    "norm",
    {"l0": ["0"], "l1": ["1"], "l2": ["2"], "linf": ["inf", "l-infinity", "infinity", "l-infty"]},
)
MEASURES = Vocabulary(
    "measure",
    {
        "ssim": [],
        "flow": ["flow field", "stadv"],
        "rotation-translation": ["affine", "rotation", "translation"],
        "colour": ["color", "recolor"],
        "wasserstein": [],
    },
)
LEAST_LIKELY = "least-likely"  # as a target: the class with the lowest clean score


def _plain(value: Any) -> Any:
    """Python's own numbers and lists for numpy's and torch's."""
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not {str(value).lower()}")
    return value.tolist() if hasattr(value, "tolist") else value


def number(value: Any) -> Any:
    """Read `8/255` and `1e-3`, which YAML leaves as text."""
    if not isinstance(value, str):
        return _plain(value)
    top, slash, bottom = value.partition("/")
    try:
        return float(top) / float(bottom) if slash else float(top)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{value[:40]!r} is not a number such as 0.03 or 8/255") from None


def whole_number(value: Any) -> Any:
    """A number that the counters of an attack can hold."""
    value = number(value)
    if isinstance(value, int | float) and abs(value) > 1e15:
        raise ValueError("this is beyond 1e15, the largest whole number that a spec may hold")
    return value


def _one_class(value: Any) -> int | str:
    value = _plain(value)
    if isinstance(value, str) and value.strip():
        return int(value) if value.strip().isdecimal() else value
    if isinstance(value, int | float) and 0 <= value < 2**31 and value % 1 == 0:
        return int(value)
    raise ValueError(f"a class is an index from 0 or a name, not {str(value)[:40]!r}")


def _listed(value: Any) -> Any:
    value = _plain(value)
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _in_folder(name: str | Path, info: ValidationInfo) -> Path:
    return Path((info.context or {}).get("folder", "")) / name


def _map(value: Any, info: ValidationInfo, *, as_mask: bool = False) -> LabelMap:
    if isinstance(value, LabelMap | dict):
        return LabelMap.model_validate(value)
    if isinstance(value, str | Path):
        return LabelMap.read(_in_folder(value, info), as_mask=as_mask)
    return LabelMap.of(value)


Number = Annotated[float, BeforeValidator(number), Field(ge=0, allow_inf_nan=False)]
Whole = Annotated[int, BeforeValidator(whole_number)]
Count = Annotated[Whole, Field(gt=0)]
Offset = Annotated[Whole, Field(ge=0)]
Class = Annotated[int | str, BeforeValidator(_one_class)]
Classes = Annotated[list[Class], BeforeValidator(_listed), Field(min_length=1)]


class Parameters(BaseModel):
    """None of its own: what most options take."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Classification(Parameters):
    class_names: list[StrictStr] | None = Field(None, description="In the order of the outputs.")


class Segmentation(Classification):
    void: Class | None = Field(
        None, description="The label of unlabelled pixels. So is 255, unless it is a class."
    )


class StaticTarget(Parameters):
    target: int | str | list[int | str] | LabelMap | None = Field(
        None,
        description="A class, a class for each image, `least-likely`, or a label map or its file.",
    )
    image: Offset | str | None = Field(
        None, description="Aim at the prediction for this image: a file, or an index into the data."
    )

    @field_validator("target", mode="before")
    @classmethod
    def _class_or_map(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, dict | LabelMap | Path) or getattr(value, "ndim", 0) > 1:
            return _map(value, info)
        value = _plain(value)
        if isinstance(value, list | tuple):
            is_flat = value and not isinstance(value[0], list | tuple)
            return [_one_class(each) for each in value] if is_flat else _map(value, info)
        if isinstance(value, str) and value.lower().endswith(SUFFIXES):
            return _map(value, info)
        if isinstance(value, str) and fold(value) == fold(LEAST_LIKELY):
            return LEAST_LIKELY
        return _one_class(value)

    @field_validator("image", mode="before")
    @classmethod
    def _index_or_file(cls, value: Any, info: ValidationInfo) -> Any:
        value = _one_class(str(value) if isinstance(value, Path) else value)
        return str(_in_folder(value, info)) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_target(self) -> Self:
        if self.target is not None and self.image is not None:
            raise ValueError("give `target` or `image`, not both")
        return self


class DynamicTarget(Parameters):
    remove: Classes | None = Field(None, description="The classes that are to vanish.")


class ConfusingTarget(Parameters):
    classes: Classes | None = Field(None, description="The classes that change size or place.")
    grow: Whole | None = Field(None, description="In pixels; negative shrinks.")
    shift: tuple[Whole, Whole] | None = Field(
        None, description="In pixels, [down, right]; one number moves to the right."
    )

    @field_validator("shift", mode="before")
    @classmethod
    def _pair(cls, value: Any) -> Any:
        return value if isinstance(value := _plain(value), list | tuple) else (0, value)

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if (self.grow, self.shift) != (None, None) and not (self.grow or any(self.shift or ())):
            raise ValueError("`grow` and `shift` are zero, so the target is the clean output")
        return self


class Contextual(Parameters):
    classes: Classes | None = Field(None, description="Images that show one of these classes.")
    folder: StrictStr | None = Field(None, description="Images below a folder of this name.")
    tag: StrictStr | None = Field(None, description="Images with this tag.")


class Budget(Parameters):
    eps: Number | Literal["min"] | None = Field(
        None, description="The bound, or `min` for the smallest change that works."
    )

    @field_validator("eps", mode="plain")
    @classmethod
    def _number_or_min(cls, value: Any) -> float | str:
        if isinstance(value, str) and fold(value) in ("min", "minimum", "minimal"):
            return "min"
        value = number(value)
        if not isinstance(value, int | float) or not 0 <= value < 1e12:
            raise ValueError("expected a number from 0, a fraction such as 8/255, or `min`")
        return float(value)


class Lp(Budget):
    norm: Literal["l0", "l1", "l2", "linf"] | None = None
    unit: Literal["value", "pixel"] | None = Field(
        None, description="What l0 counts: changed values (the default), or changed pixels."
    )
    penalty: Number | None = Field(
        None, description="Add this multiple of the norm to the loss (the paper's Eq. 4)."
    )

    @field_validator("norm", mode="before")
    @classmethod
    def _known_norm(cls, value: Any) -> str:
        return NORMS[str(value).replace("∞", "inf")]

    @model_validator(mode="after")
    def _in_units(self) -> Self:
        eps = self.eps if isinstance(self.eps, float) else 0.0
        if self.norm == "linf" and eps > 1:
            raise ValueError(
                f"eps {eps:g} is more than a pixel's whole range, [0, 1]; did you mean {eps:g}/255?"
            )
        if self.norm == "l0" and not eps.is_integer():
            raise ValueError(f"l0 counts changes, so eps is a whole number, not {eps:g}")
        if self.unit and self.norm != "l0":
            raise ValueError("`unit` goes with `norm: l0`")
        return self


class Attention(Budget):
    measure: Literal["ssim", "flow", "rotation-translation", "colour", "wasserstein"] | None = None
    pixels_per_degree: Number | None = Field(
        None, description="For rotation-translation: the move that counts as one degree of eps."
    )

    @field_validator("measure", mode="before")
    @classmethod
    def _known_measure(cls, value: Any) -> str:
        return MEASURES[value]

    @model_validator(mode="after")
    def _in_units(self) -> Self:
        eps = self.eps if isinstance(self.eps, float) else 0.0
        if self.measure == "colour" and eps > 1:
            raise ValueError(
                f"eps {eps:g} is more than the range [0, 1]; did you mean {eps:g}/255?"
            )
        if self.measure == "ssim" and eps > 0.5:
            raise ValueError(
                f"eps bounds 1 - SSIM, up to 0.5: for an SSIM of 0.95, write 0.05, not {eps:g}"
            )
        if self.pixels_per_degree is not None and self.measure != "rotation-translation":
            raise ValueError("`pixels-per-degree` goes with `measure: rotation-translation`")
        return self


class Output(Parameters):
    plausibility: Number | None = Field(None, description="The weight of the penalty.")


class QueryLimited(Parameters):
    queries: Count | None = Field(None, description="Images sent to the victim, per input image.")


class Spatial(Parameters):
    mask: LabelMap | None = Field(None, description="A map or its file: non-zero may change.")
    boxes: list[tuple[Offset, Offset, Count, Count]] | None = Field(
        None, min_length=1, description="[top, left, height, width] in pixels, or a list of them."
    )
    area: Annotated[Number, Field(gt=0, le=1)] | None = Field(
        None, description="The share of the image that a square region or patch covers."
    )

    @field_validator("mask", mode="before")
    @classmethod
    def _mask(cls, value: Any, info: ValidationInfo) -> LabelMap:
        mask = _map(value, info, as_mask=True)
        if not mask.array().any():
            raise ValueError("the mask is all zero, so nothing may change")
        return mask

    @field_validator("boxes", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        value = _listed(value)
        return [value] if value and not isinstance(value[0], list | tuple) else value

    @model_validator(mode="after")
    def _one_region(self) -> Self:
        if sum(each is not None for each in (self.mask, self.boxes, self.area)) > 1:
            raise ValueError("give one of `mask`, `boxes` and `area`")
        return self


Fraction = Annotated[Number, Field(lt=1)]
Colour = Annotated[tuple[Annotated[Number, Field(le=1)], ...], Field(min_length=1)]


class Physical(Parameters):
    """A simulated camera. Each view draws every effect uniformly, up to these sizes."""

    rotation: Number | None = Field(None, description="In degrees.")
    scale: Fraction | None = Field(None, description="The relative zoom.")
    translation: Fraction | None = Field(None, description="As a share of the side.")
    perspective: Fraction | None = Field(None, description="The change of depth at an edge.")
    lighting: Fraction | None = Field(None, description="The relative change of brightness.")
    blur: Annotated[Number, Field(le=20)] | None = Field(None, description="In pixels.")
    noise: Fraction | None = Field(None, description="The deviation of the sensor's noise.")
    patch_rotation: Number | None = Field(None, description="Of a loose patch, in degrees.")
    patch_scale: Fraction | None = Field(None, description="Of a loose patch's side, relative.")
    printability: Number | None = Field(None, description="The weight of unprintable colours.")
    smoothness: Number | None = Field(None, description="The weight of the total variation.")
    palette: list[Colour] | None = Field(
        None, min_length=1, description="The printer's colours, with values in [0, 1]."
    )

    @model_validator(mode="after")
    def _alike_colours(self) -> Self:
        if len({len(colour) for colour in self.palette or ()}) > 1:
            raise ValueError("the colours of the palette differ in their number of values")
        return self


OF_OPTION: dict[str, type[Parameters]] = {
    "task.classification": Classification,
    "task.segmentation": Segmentation,
    "specificity.static-target": StaticTarget,
    "specificity.dynamic-target": DynamicTarget,
    "specificity.confusing-target": ConfusingTarget,
    "scope.contextual": Contextual,
    "imperceptibility.lp": Lp,
    "imperceptibility.attention": Attention,
    "imperceptibility.output": Output,
    "model-knowledge.query-limited": QueryLimited,
    "input-constraint.physical": Physical,
    "input-constraint.spatial": Spatial,
}
