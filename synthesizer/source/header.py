"""What a generated module says about itself."""

import re
import shlex
import textwrap
from typing import Any

import yaml

from advgen.ontology.label_map import LabelMap
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import dimensions
from advgen.synthesizer.plan import Plan
from advgen.synthesizer.resolving.resolver import Choice
from advgen.synthesizer.source.expressions import LINE_LENGTH, prose
from advgen.synthesizer.source.wiring import Wiring

BANNER = "To regenerate: advgen generate"  # by which a generated module is known


def paragraphs(plan: Plan, wiring: Wiring, script: bool) -> list[str]:
    threat = [name for name, each in dimensions().items() if "attack strategy" not in each.group]
    strategy = [name for name in dimensions() if name not in threat]
    labelled = [
        ("Threat model", in_words(plan.spec, threat)),
        ("Strategy", in_words(plan.spec, strategy)),
        ("Objective", objective(plan)),
        ("Lanes", "; ".join(lane.title for lane in plan.lanes)),
        *(("Source", citation) for citation in (plan.preset.cites if plan.preset else [])),
        ("Differs", _differences(plan)),
        (
            "Parameters",
            ", ".join(f"{e.name}={e.default.replace(' ', '')}" for e in wiring.arguments),
        ),
    ]
    wrapped = [_wrap(prose(f"{label}: {text}")) for label, text in labelled if text]
    command = f"{BANNER}{' --script' * script} {_regenerating_spec(plan)}"
    return [*wrapped, prose(f"This file is yours to edit. {command}")]


def _wrap(text: str) -> str:
    lines = text.replace("\n", "\n    ").split("\n")
    options: dict[str, Any] = {"subsequent_indent": "    ", "break_on_hyphens": False}
    return "\n".join(
        textwrap.fill(line, LINE_LENGTH, break_long_words=False, **options) for line in lines
    )


def in_words(spec: Spec, names: list[str]) -> str:
    """Some dimensions of a spec on one line. Values that are the user's own text are left out."""
    plain = _without_text(spec).to_dict()
    phrases = []
    for dimension in names:
        for option in spec.chosen(dimension):
            values = plain[dimension][option] if isinstance(plain[dimension], dict) else {}
            shown = [f"{key} {_brief(value)}" for key, value in values.items()]
            suffix = {"data-knowledge": " known", "data-basis": " used"}.get(dimension, "")
            phrases.append(option + suffix + (f" ({', '.join(shown)})" if shown else ""))
    return "; ".join(phrases)


def _brief(value: Any) -> str:
    if isinstance(value, dict):
        return f"{value['height']}x{value['width']} map"
    return f"list of {len(value)}" if isinstance(value, list) and len(value) > 8 else str(value)


def _without_text(spec: Spec) -> Spec:
    """Class names and contexts are no business of the attack itself."""
    for option_id, stated in spec.options.items():
        unused = (
            list(type(stated).model_fields) if option_id == "scope.contextual" else ["class_names"]
        )
        cleared = {name: None for name in unused if name in spec.values(option_id)}
        spec = spec.having(option_id, **cleared) if cleared else spec
    return spec


def objective(plan: Plan) -> str:
    def formula(choice: Choice, around: dict[str, list[Choice]]) -> str:
        slots = around | choice.slots
        default = choice.block.definition.name + (
            "(F(x'), y)" if choice.block.role == "loss" else ""
        )
        inner = r"\{(" + "|".join(slots) + r")\}"
        return re.sub(
            inner, lambda m: formula(slots[m[1]][0], slots), choice.block.formula or default
        )

    if "eps" in plan.resolver.situation.values:
        bound = ", subject to size(d) <= eps"
    else:
        bound = ", for the smallest size(d) that meets the goal" * plan.provides("minimal")
    return formula(plan.scope, {}).replace("\n", f"{bound}\n", 1)


def _differences(plan: Plan) -> str:
    if not plan.preset or not plan.preset.cites:
        return ""
    changed = (
        "The spec changes its blocks or parameters."
        if plan.stated.blocks or plan.stated.parameters
        else ""
    )
    return " ".join(filter(None, [plan.preset.differs, changed]))


def _regenerating_spec(plan: Plan) -> str:
    spec = _without_text(plan.stated)
    extensions = " --extension FILE.ttl" * any(
        choice.block.definition.file.is_extension for choice in plan.choices()
    )
    values = (value for option_id in spec.options for value in spec.values(option_id).values())
    if any(isinstance(value, LabelMap) for value in values):
        return f"SPEC{extensions}\n    with the spec that holds this module's map"
    if plan.preset and spec.to_dict().keys() == {"attack"}:
        return plan.preset.name
    text = yaml.safe_dump(spec.to_dict(), default_flow_style=True, sort_keys=False, width=60)
    return shlex.quote("\n" + textwrap.indent(text.strip(), "    ")) + extensions
