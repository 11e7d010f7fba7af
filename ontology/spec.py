"""A spec in its one canonical form."""

from typing import Any

from pydantic import BaseModel, ConfigDict, JsonValue, SerializeAsAny

from advgen.ontology.parameters import OF_OPTION, Count, Parameters
from advgen.ontology.taxonomy import dimensions


class Spec(BaseModel):
    """A threat model and a strategy, either of which may leave things open."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    options: dict[str, SerializeAsAny[Parameters]] = {}  # by `dimension.option`, as listed
    passes: Count | None = None
    attack: str | None = None
    blocks: dict[str, JsonValue] = {}
    parameters: dict[str, JsonValue] = {}

    def __contains__(self, option_id: str) -> bool:
        return option_id in self.options

    def chosen(self, dimension: str) -> list[str]:
        """The options of one dimension; none if it is open."""
        pairs = (option_id.split(".") for option_id in self.options)
        return [option for each, option in pairs if each == dimension]

    def values(self, option_id: str) -> dict[str, Any]:
        """The parameters that the spec states for an option."""
        stated = self.options.get(option_id, Parameters())
        return {name: value for name, value in stated if value is not None}

    def having(self, option_id: str, **values: Any) -> "Spec":
        """A copy that has the option, with these parameters on top; None takes one away."""
        merged = (self.values(option_id) | values).items()
        stated = OF_OPTION.get(option_id, Parameters)(**{k: v for k, v in merged if v is not None})
        return self.model_copy(update={"options": self.options | {option_id: stated}})

    def without(self, *option_ids: str) -> "Spec":
        options = {name: value for name, value in self.options.items() if name not in option_ids}
        return self.model_copy(update={"options": options})

    def to_dict(self) -> dict[str, Any]:
        """Plain data that reads back as the same spec."""
        plain: dict[str, Any] = {}
        for dimension in dimensions():
            chosen = {name: self._plain(f"{dimension}.{name}") for name in self.chosen(dimension)}
            if any(chosen.values()):
                plain[dimension] = chosen
            elif chosen:
                plain[dimension] = list(chosen) if len(chosen) > 1 else next(iter(chosen))
        return plain | self.model_dump(exclude={"options"}, exclude_defaults=True)

    def _plain(self, option_id: str) -> dict[str, Any]:
        values = self.options[option_id].model_dump(mode="json", exclude_none=True)
        if isinstance(values.get("eps"), float) and (fraction := in_levels(values["eps"])):
            values["eps"] = fraction
        return {name.replace("_", "-"): value for name, value in values.items()}


def in_levels(value: float) -> str | None:
    """`8/255` for a number that is exactly that, and shorter written so."""
    if not 0 < value < 1:
        return None
    fraction = f"{round(value * 255, 2):g}/255"
    is_exact = round(value * 255, 2) / 255 == value
    return fraction if is_exact and len(fraction) < len(repr(value)) else None
