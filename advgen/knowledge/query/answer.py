"""Which attacks fit a threat model, and why the others do not."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from typing import Any

from advgen.knowledge.catalogue.bibtex import bibtex
from advgen.knowledge.catalogue.entries import TASKS, Entry
from advgen.knowledge.catalogue.lookup import Catalogues, load_catalogue, look_up, unknown
from advgen.knowledge.query import outline
from advgen.knowledge.query.fit import Fit, closest, judge, offered_by, wanted_by
from advgen.ontology.checking import check
from advgen.ontology.document import Source
from advgen.ontology.findings import SpecError
from advgen.ontology.spec import Spec
from advgen.ontology.spelling import Vocabulary
from advgen.ontology.taxonomy import dimensions, rules
from advgen.synthesizer.filling import fill, filled_in, without_names
from advgen.synthesizer.plan import read_spec
from advgen.synthesizer.presets import preset_names, presets

# What sets one line of research apart from another; the other dimensions mostly follow.
GAP_DIMENSIONS = (
    "task",
    "specificity",
    "scope",
    "imperceptibility",
    "model-knowledge",
    "input-constraint",
)


@dataclass(frozen=True)
class Match:
    """A published attack, held against a threat model in the setting that comes closest."""

    entry: Entry
    fit: Fit

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def needs(self) -> dict[str, str]:
        return self.fit.needs

    @property
    def preset(self) -> str | None:
        return self.entry.preset if self.entry.preset in presets() else None

    @property
    def reason(self) -> str:
        if self.needs:
            return f"needs {', and '.join(self.needs.values())}"
        return f"fits ({self.fit.setting.task}, {self.fit.setting.access})"

    def to_dict(self) -> dict[str, Any]:
        about = {key: value for key, value in vars(self.entry).items() if key != "settings"}
        fit = self.fit._asdict() | {"setting": self.fit.setting.to_dict()}
        return about | {"preset": self.preset} | fit


@dataclass(frozen=True)
class Generable:
    """An attack that `generate` writes for this threat model."""

    name: str
    title: str
    spec: dict[str, Any]  # for `generate` or `evaluate`
    filled: dict[str, Any]  # what they will add to it


@dataclass(frozen=True)
class Gap:
    """A threat model that no catalogued attack fits, and that `generate` has an attack for."""

    spec: dict[str, Any]
    attack: str
    nearest: str  # the published attack that needs the least


@dataclass(frozen=True)
class Reason:
    name: str
    kind: str  # "published" or "generable"
    fits: bool
    reason: str


class Answer:
    """Each part is worked out when it is first read."""

    def __init__(self, spec: Spec, entries: list[Entry], task: str | None = None) -> None:
        self.spec, self._entries, self._other_task = spec, entries, task
        self._wanted = wanted_by(spec) | ({"task": frozenset({f"task.{task}"})} if task else {})
        self.warnings = check(spec).warnings

    @cached_property
    def _matches(self) -> list[Match]:
        matches = (
            Match(each, closest(self._wanted, each.settings))
            for each in in_tie_order(self._entries)
        )
        return sorted(matches, key=lambda match: (len(match.needs), match.fit.distance))

    @property
    def published(self) -> list[Match]:
        """Those that fit, the closest to the threat model first."""
        return [match for match in self._matches if not match.needs]

    @property
    def near_misses(self) -> list[Match]:
        """Those that fail on one dimension only."""
        return [match for match in self._matches if len(match.needs) == 1]

    @property
    def generable(self) -> list[Generable]:
        """First the attack that `generate` writes by default, then the published ones that fit."""
        return [each for each in self._presets.values() if isinstance(each, Generable)]

    @property
    def left_out(self) -> list[Reason]:
        """Every other published attack and preset, with the reason."""
        published = [_reason(match) for match in self._matches if match.needs]
        return published + [each for each in self._presets.values() if isinstance(each, Reason)]

    def why_not(self, name: str) -> list[Reason]:
        """The verdict on a published attack as its paper has it, and on its preset."""
        ids = {entry.id for entry in look_up(name, self._entries)}
        matches = [match for match in self._matches if match.entry.id in ids]
        names = filter(None, [preset_names().find(name), *(match.preset for match in matches)])
        reasons = list(map(_reason, matches))
        for verdict in map(self._preset, dict.fromkeys(names)):
            fits = Reason(verdict.name, "generable", True, "fits")
            reasons.append(verdict if isinstance(verdict, Reason) else fits)
        if not reasons:
            raise unknown(name, self._entries)
        return reasons

    def bibtex(self, limit: int | None = None) -> str:
        return bibtex(match.entry for match in self.published[:limit])

    def to_dict(self, limit: int | None = None) -> dict[str, Any]:
        return {
            "spec": self.spec.to_dict() | ({"task": self._other_task} if self._other_task else {}),
            "warnings": list(map(str, self.warnings)),
            "published": [match.to_dict() for match in self.published[:limit]],
            "generable": list(map(vars, self.generable[:limit])),
            "near_misses": [{"name": m.name, "needs": m.needs} for m in self.near_misses[:limit]],
            "left_out": list(map(vars, self.left_out[:limit])),
        }

    def __repr__(self) -> str:
        return f"<{len(self.published)} published and {len(self.generable)} generable attacks fit>"

    @cached_property
    def _presets(self) -> dict[str, Generable | Reason]:
        verdicts: dict[str, Generable | Reason] = {}
        with suppress(SpecError):
            name, complete = outline.default_attack(self._for_synthesizer())
            verdicts[name] = self._generable(name, complete, self.spec)
        for name in filter(None, [*(match.preset for match in self.published), *presets()]):
            verdicts[name] = verdicts.get(name) or self._preset(name)
        return verdicts

    def _preset(self, name: str) -> Generable | Reason:
        try:
            complete = outline.completed(self._for_synthesizer(), name)
        except SpecError as error:
            return Reason(name, "generable", False, str(error))
        return self._generable(name, complete, self.spec.model_copy(update={"attack": name}))

    def _generable(self, name: str, complete: Spec, spec: Spec) -> Generable:
        title = presets()[name].title if name in presets() else "A composition of blocks"
        return Generable(name, title, spec.to_dict(), filled_in(self._for_synthesizer(), complete))

    def _for_synthesizer(self) -> Spec:
        if self._other_task:
            raise SpecError(f"advgen generates no attacks for the {self._other_task} task")
        return without_names(self.spec)

    def gaps(self) -> Iterator[Gap]:
        """Ways to fill the open dimensions that no paper covers, and that break no further rule."""
        offers = [offered_by(setting) for entry in self._entries for setting in entry.settings]
        for spec in self._completions():
            wanted = wanted_by(spec)
            if any(
                all(not judge(name, facts, offer[name]).need for name, facts in wanted.items())
                for offer in offers
            ):
                continue
            with suppress(SpecError):
                attack, _ = outline.default_attack(without_names(spec))
                yield Gap(spec.to_dict(), attack, Answer(spec, self._entries)._matches[0].name)

    def _completions(self) -> Iterator[Spec]:
        opened = [name for name in GAP_DIMENSIONS if not self._for_synthesizer().chosen(name)]
        choices = ([option.id for option in dimensions()[name].options.values()] for name in opened)
        stated = list(self.spec.options)
        tolerable = [rule for rule in rules() if not any(rule.collisions(stated))]
        for added in product(*choices):
            if not any(any(rule.collisions([*stated, *added])) for rule in tolerable):
                yield reduce(Spec.having, added, self.spec)


def in_tie_order(entries: list[Entry]) -> list[Entry]:
    """Among attacks that fit equally well: those that can be generated, then the newest."""
    return sorted(entries, key=lambda each: (each.preset not in presets(), -each.year, each.id))


def _reason(match: Match) -> Reason:
    return Reason(match.name, "published", not match.needs, match.reason)


def threat_model(spec: Source | Spec | None) -> Spec:
    """A valid spec without its choice of attack. A preset alone stands for what it would fill."""
    stated = read_spec({} if spec is None else spec)
    if stated.attack and not stated.options:
        stated = fill(stated, presets()[preset_names()[stated.attack]].defaults())
    return Spec(options=stated.options, passes=stated.passes)


def query(
    spec: Source | Spec | None = None,
    *,
    task: str | None = None,
    domain: str | None = None,
    catalogues: Catalogues = (),
) -> Answer:
    """The attacks that fit a spec; what it leaves out is open.

    `task` replaces the spec's, and may be one that only papers have, such as detection. `domain`
    keeps the papers of one field, such as driving. `catalogues` are Turtle files of your own.
    """
    stated, entries = threat_model(spec), load_catalogue(catalogues)
    if domain is not None:
        domains = Vocabulary("domain", sorted({each.domain for each in entries if each.domain}))
        entries = [each for each in entries if each.domain == domains[domain]]
    if task is not None and [task := TASKS[task]] != stated.chosen("task"):
        stated = stated.without(*(f"task.{name}" for name in stated.chosen("task")))
        if task not in dimensions()["task"].options:
            return Answer(stated, entries, task)
        stated = stated.having(f"task.{task}")
    return Answer(stated, entries)
