"""A JSON Schema for specs, so that editors complete them. `check` remains the judge."""

from typing import Any

from advgen.ontology.parameters import OF_OPTION, Parameters
from advgen.ontology.taxonomy import Dimension, dimensions
from advgen.synthesizer.library import load_library
from advgen.synthesizer.presets import presets

Schema = dict[str, Any]
_FRACTION = {"type": "string", "pattern": r"^[-+]?[0-9.]+([eE][-+]?[0-9]+)?( */ *[0-9.]+)?$"}
# pydantic leaves its own names on a limit that follows a validator.
_KEYWORDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_NULL = {"type": "null"}


def spec_schema() -> Schema:
    library = load_library()
    blocks = {
        role: {
            "anyOf": [
                {"enum": [block.name for block in library.of_role(role)]},
                {"type": ["object", "array"]},
            ]
        }
        for role in library.roles
        if library.of_role(role)
    }
    names = [name for each in presets().values() for name in (each.name, *each.aliases)]
    properties = {name: _dimension(dimension) for name, dimension in dimensions().items()} | {
        "passes": {
            "description": "A cap on images passed forward plus backward, per input image.",
            "anyOf": [{"type": "integer", "minimum": 1}, _FRACTION],
        },
        "attack": {"description": "A preset.", "enum": list(dict.fromkeys(names))},
        "blocks": {"description": "Blocks to pin, by role.", **_object(blocks)},
        "parameters": {"description": "Values for the blocks' parameters.", "type": "object"},
    }
    draft = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": draft, "title": "advgen spec", **_object(properties)}


def _object(properties: dict[str, Any]) -> Schema:
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _dimension(dimension: Dimension) -> Schema:
    options = dimension.options.values()
    bare = [{"const": each.name, "description": each.definition} for each in options]
    with_parameters = {
        each.name: {"description": each.definition, "anyOf": [_parameters(each.id), _NULL]}
        for each in options
    }
    one = [*bare, _object(with_parameters)]
    several = {"type": "array", "items": {"anyOf": one}}
    return {"description": dimension.definition, "anyOf": [*one, several, _NULL]}


def _parameters(option_id: str) -> Schema:
    shape = OF_OPTION.get(option_id, Parameters)
    fields = shape.model_json_schema(mode="serialization")["properties"]
    return _object({name.replace("_", "-"): _as_typed(each) for name, each in fields.items()})


def _as_typed(canonical: Schema) -> Schema:
    """Widen a canonical value's schema to the short forms that the parser reads as well."""
    if "$ref" in canonical:  # a map: packed, in rows, or the name of its file
        return {"type": ["object", "array", "string"]}
    schema = {
        _KEYWORDS.get(key, key): value
        for key, value in canonical.items()
        if key not in ("title", "default")
    }
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(_as_typed, schema["anyOf"]))}
    if schema.get("type") in ("number", "integer"):
        return {"anyOf": [schema, _FRACTION]}
    if schema.get("type") == "array":  # one item may stand for a list of it
        item = _as_typed(schema.get("items") or schema["prefixItems"][0])
        return {"anyOf": [{"type": "array", "items": item}, item]}
    return schema
