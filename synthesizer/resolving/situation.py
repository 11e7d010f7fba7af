"""What a complete spec means for the choice of blocks."""

from dataclasses import dataclass
from typing import Any

from advgen.ontology.findings import SpecError
from advgen.ontology.parameters import LEAST_LIKELY
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import dimensions, options
from advgen.synthesizer.constraints import constraints_of
from advgen.synthesizer.filling import PHYSICAL, STATIC

# Parameters that choose blocks or data, and are passed to no block.
_NOT_FOR_BLOCKS = {"norm", "unit", "measure", "class_names"}


@dataclass(frozen=True)
class Situation:
    given: frozenset[str]
    demands: frozenset[str]
    forbidden: frozenset[str]
    values: dict[str, Any]  # each must reach a block, or the attack would ignore part of the spec
    hints: dict[str, Any]  # for the blocks that care


def situation_of(spec: Spec) -> Situation:
    chosen = [options()[option_id] for option_id in spec.options]
    given = {name for option in chosen for name in option.grants}
    given -= {name for option in chosen for name in option.denies}
    demands = {name for option in chosen for name in option.demands}
    values = {
        name: value
        for option in chosen
        if option.dimension != "scope" and option.id != PHYSICAL
        for name, value in spec.values(option.id).items()
        if name not in _NOT_FOR_BLOCKS
    }
    hints = {"void": values.pop("void")} if "void" in values else {}
    hints |= {name: name in given for name in ("untargeted", "pixelwise")}

    if spec.chosen("model-basis") == ["surrogate-model"]:
        given |= {"transfer", "gradients", "scores"}
        values.pop("queries", None)  # the victim is never asked
    elif len(spec.chosen("model-basis")) == 2:
        given.add("prior")
    if spec.passes:
        values["passes"] = spec.passes
    if values.keys() & {"queries", "passes"}:
        given.add("limited")
        demands.add("stops-at-limit")

    if isinstance(spec.values(STATIC).get("image"), str):
        raise SpecError(
            "a generated module reads no image files: give `image` as an index into its x, or let"
            " `evaluate` turn the file into a label map"
        )
    if "image" in values:
        given.add("target-image")
    if values.get("target") == LEAST_LIKELY:
        if "scores" not in given or "transfer" in given:
            raise SpecError(
                "`target: least-likely` is the class with the victim's lowest score, but this"
                " adversary cannot read the victim's scores: name a class as the target"
            )
        del values["target"]
        given.add(LEAST_LIKELY)

    if "gradients" in given and "transfer" not in given:
        given.add("direct")
    constraints = constraints_of(spec, given)
    given, demands = given | constraints.given, demands | constraints.demands
    values, hints = values | constraints.values, hints | constraints.hints
    if "penalty" in values:
        given.add("fixed-penalty")
        demands.add("penalty-form")
    if values["eps"] == "min":
        del values["eps"]
        given.add("unbounded")
        demands |= set() if "penalty" in values else {"minimal"}
    else:
        given.add("bounded")

    methods = set(spec.chosen("optimization"))
    forbidden = dimensions()["optimization"].options.keys() - methods if methods else set()
    return Situation(frozenset(given), frozenset(demands), frozenset(forbidden), values, hints)
