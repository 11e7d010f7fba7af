"""Choosing a block for every slot, so that the plan as a whole is consistent.

Blocks that the situation rules out are pruned from the graph. A best-first search then fills the
slots; a partial plan is abandoned once something it needs is out of reach of its open slots.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import networkx as nx

from advgen.synthesizer.library import Block, Library
from advgen.synthesizer.resolving.pins import STATED_BY_SPEC, Pin
from advgen.synthesizer.resolving.situation import Situation

ROOT_ROLES = ("optimizer", "scope")
PLANS_PER_STATE = 8


@dataclass
class Choice:
    """A block in a plan, with the blocks in its slots."""

    block: Block
    reason: str
    values: dict[str, Any]
    slots: "dict[str, list[Choice]]" = field(default_factory=dict)

    def as_pin(self) -> dict[str, Any]:
        """What a spec's `blocks` would have to say to make exactly this choice."""
        settings = {
            name: value for name, value in self.values.items() if name not in STATED_BY_SPEC
        }
        for name, children in self.slots.items():
            pins = [child.as_pin() for child in children]
            settings[name] = pins[0] if name == children[0].block.role else pins
        return {self.block.name: settings}

    def walk(self) -> "Iterator[Choice]":
        yield self
        for child in itertools.chain.from_iterable(self.slots.values()):
            yield from child.walk()


class _Opening(NamedTuple):
    role: str
    pin: Pin | None
    after_rank: int = -1  # wrappers are added in the order of their ranks, so each at most once


class _State(NamedTuple):
    open: tuple[_Opening, ...]
    have: frozenset[str]
    need: frozenset[str]
    banned: frozenset[str]  # must not be in the plan
    sealed: frozenset[str]  # given by a wrapper that was added for it, so by nothing else


class _Step(NamedTuple):
    choice: Choice
    slot_names: list[str]  # one for each opening that it adds
    state: _State


def _say(library: Library, capabilities: frozenset[str] | set[str]) -> str:
    return " and ".join(library.labels[name] for name in sorted(capabilities))


@lru_cache(maxsize=8)
class _Survey:
    """The blocks that a situation leaves, whatever is pinned. All presets tried share one."""

    def __init__(
        self,
        library: Library,
        given: frozenset[str],
        demands: frozenset[str],
        forbidden: frozenset[str],
    ) -> None:
        self.pruned: dict[str, str] = {}
        say, stated = partial(_say, library), given | demands
        left, count = [*library.blocks.values()], -1
        while count < len(self.pruned):  # dropping one block may strand another
            count = len(self.pruned)
            possible = given.union(*(block.provides for block in left))
            fillable = {block.role for block in left if not block.wraps}
            for block in left:
                if missing := block.requires - possible:
                    self.pruned[block.name] = f"needs {say(missing)}"
                elif clash := block.excludes & stated:
                    self.pruned[block.name] = f"does not work with {say(clash)}"
                elif clash := block.provides & forbidden:
                    self.pruned[block.name] = f"is {say(clash)}, which the spec does not list"
                elif empty := [slot.role for slot in block.slots if slot.role not in fillable]:
                    self.pruned[block.name] = f"has no {empty[0]} that fits"
            left = [block for block in left if block.name not in self.pruned]
        self.viable: dict[str, list[Block]] = {role: [] for role in library.roles}
        for block in left:
            self.viable[block.role].append(block)
        dropped = {("block", name) for name in self.pruned}

        def onward(node: tuple[str, str]) -> Iterator[tuple[str, str]]:
            return (each for each in library.graph.successors(node) if each not in dropped)

        @cache
        def within_reach(role: str) -> set[str]:
            edges = nx.generic_bfs_edges(library.graph, ("role", role), onward)
            return {name for _, (kind, name) in edges if kind == "capability"}

        self.within_reach = within_reach


class Resolver:
    def __init__(self, library: Library, situation: Situation, pins: dict[str, Pin]) -> None:
        self.library, self.situation, self.pins = library, situation, pins
        survey = _Survey(library, situation.given, situation.demands, situation.forbidden)
        self.pruned, self._viable = survey.pruned, survey.viable
        self._within_reach, self._say = survey.within_reach, partial(_say, library)
        self._dead_ends: list[tuple[int, str]] = []
        self._pinned = [inner.block for outer in pins.values() for inner in outer.walk()]
        # A wrapper may be called for by a pinned block whose slot comes later.
        self._foreseen = frozenset().union(*(block.requires for block in self._pinned))
        self._foreseen -= frozenset().union(*(block.provides for block in self._pinned))

    def solutions(self) -> Iterator[list[Choice]]:
        """Whole plans, best first, each as its optimiser and its scope."""
        situation = self.situation
        roots = tuple(_Opening(role, self.pins.get(role)) for role in ROOT_ROLES)
        start = _State(roots, situation.given, situation.demands, situation.forbidden, frozenset())
        ticket = itertools.count()
        queue: list[tuple[int, int, int, _State, tuple[_Step, ...]]] = [(0, 0, 0, start, ())]
        visits: Counter[_State] = Counter()
        while queue:
            cost, _, _, state, steps = heapq.heappop(queue)
            visits[state] += 1
            if not state.open:
                remaining = iter(steps)
                yield [_assemble(remaining) for _ in roots]
            elif visits[state] <= PLANS_PER_STATE:
                for place, step in enumerate(self._steps(state, len(steps))):
                    entry = (cost + place, -len(steps), next(ticket), step.state, (*steps, step))
                    heapq.heappush(queue, entry)

    def _steps(self, state: _State, depth: int) -> Iterator[_Step]:
        role, pin, after_rank = state.open[0]
        wanted = state.need | (self._foreseen - state.have)
        # A pinned wrapper with an open end keeps its place in the order of ranks.
        is_open = pin and pin.block.wraps and not pin.slots
        before_rank = pin.block.rank if pin and is_open else math.inf
        wrappers = [
            block
            for block in self._viable[role]
            if block.wraps and block.provides & wanted and after_rank < block.rank < before_rank
        ]
        fillers = [pin.block] if pin else [block for block in self._viable[role] if not block.wraps]
        if not fillers:
            self._dead_ends.append((depth, f"no {role} fits"))
        candidates = [(block, True) for block in wrappers] + [(block, False) for block in fillers]
        for block, is_added in candidates:
            step = self._step(state, block, is_added)
            if objection := self._objection(state, block, step.state):
                if not is_added:
                    self._dead_ends.append((depth, objection))
            else:
                yield step

    def _step(self, state: _State, block: Block, is_added: bool) -> _Step:
        role, outer_pin, _ = state.open[0]
        pin = None if is_added else outer_pin
        names, openings = [], []
        for slot in block.slots:
            if pin and slot.name in pin.slots:
                added = [_Opening(slot.role, each) for each in pin.slots[slot.name]]
            elif slot.role == role:
                added = [
                    _Opening(role, outer_pin, block.rank) if is_added else _Opening(role, None)
                ]
            else:
                added = [_Opening(slot.role, self.pins.get(slot.role))]
            names += [slot.name] * len(added)
            openings += added
        have = state.have | block.provides
        met = block.provides & (state.need | (self._foreseen - state.have))
        after = _State(
            (*openings, *state.open[1:]),
            have,
            (state.need | block.requires) - have,
            state.banned | block.excludes,
            state.sealed | met if is_added else state.sealed,
        )
        asked_for = met or block.requires & self.situation.given
        reason = "pinned" if pin else f"for {self._say(asked_for)}" if asked_for else "ranked first"
        return _Step(Choice(block, reason, pin.values if pin else {}), names, after)

    def _objection(self, before: _State, block: Block, after: _State) -> str | None:
        if block.name in self.pruned:
            return f"{block.name} {self.pruned[block.name]}"
        if clash := block.excludes & (after.have | after.need):
            return f"{block.name} does not work with {self._say(clash)}"
        if (
            clash := (block.provides | block.requires) & before.banned
            | block.provides & before.sealed
        ):
            return (
                f"{block.name} comes with {self._say(clash)}, which the rest of the plan rules out"
            )
        reachable = set().union(*(self._within_reach(opening.role) for opening in after.open))
        if missing := after.need - reachable:
            if missing <= block.requires:
                return f"{block.name} needs {self._say(missing)}"
            return f"the plan needs {self._say(missing)}, which no block that fits gives"
        return None

    def obstacle(self) -> str:
        """After a search that found nothing: why."""
        # A block without slots is a root cause, where one with slots may only be its victim.
        for block in sorted(self._pinned, key=lambda block: len(block.slots)):
            if block.name in self.pruned:
                return f"{block.name} {self.pruned[block.name]}"
        return max(self._dead_ends, key=lambda dead_end: dead_end[0])[1]


def _assemble(steps: Iterator[_Step]) -> Choice:
    """The steps are in preorder."""
    step = next(steps)
    choice = Choice(step.choice.block, step.choice.reason, dict(step.choice.values))
    for name in step.slot_names:
        choice.slots.setdefault(name, []).append(_assemble(steps))
    return choice
