"""From a plan to the source of a standalone module."""

from collections import defaultdict
from functools import cache

import jinja2

from advgen.synthesizer.definitions import BLOCKS_FOLDER, Definition, Import, definition
from advgen.synthesizer.plan import Plan
from advgen.synthesizer.source import header
from advgen.synthesizer.source.checksums import with_checksum
from advgen.synthesizer.source.linker import Linked
from advgen.synthesizer.source.race_wiring import RACE, RaceWiring
from advgen.synthesizer.source.wiring import Wiring

# With the optimiser, these make up the algorithm that a module starts with.
ALGORITHM_ROLES = ("objective", "loss", "distance", "space")


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(BLOCKS_FOLDER.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("module.py.j2")


def render(plan: Plan, script: bool = False) -> str:
    """The same plan always gives the same bytes. With `script`, the module can also be run."""
    wiring = RaceWiring(plan) if plan.lanes else Wiring(plan)
    linked = Linked(_sole_implementations(plan))
    linked.add([Import("typing", "Any"), Import("torch", "Tensor")])
    linked.add([*wiring.uses, definition("model.py:borrowed")])
    linked.add([definition("core/script.py:main")] if script else [])
    algorithm, harness = linked.sections(_algorithm(plan))
    source = _template().render(
        title=f"{plan.preset.title} ({plan.name})" if plan.preset else "A composed attack",
        paragraphs=header.paragraphs(plan, wiring, script),
        imports=linked.import_lines(),
        wiring=wiring,
        algorithm=algorithm,
        harness=harness,
        shared=plan.provides("shared"),
        transfer=plan.provides("transfer"),
        script=script,
        is_race=bool(plan.lanes),
    )
    return with_checksum(source)


def _algorithm(plan: Plan) -> list[Definition]:
    """The definitions that a module starts with."""
    if plan.lanes:
        return [definition(RACE), *(each for lane in plan.lanes for each in _algorithm(lane.plan))]
    problem = [choice for role in ALGORITHM_ROLES for choice in plan.scope.slots.get(role, [])]
    return [each.block.definition for root in (plan.optimizer, *problem) for each in root.walk()]


def _sole_implementations(plan: Plan) -> dict[str, Definition]:
    implementations = defaultdict(set)
    for choice in plan.all_choices():
        for protocol in plan.resolver.library.roles[choice.block.role]["protocol"]:
            implementations[protocol].add(choice.block.definition)
    return {protocol: found.pop() for protocol, found in implementations.items() if len(found) == 1}
