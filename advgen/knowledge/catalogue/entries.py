"""A published attack, and the reading of catalogue files with the rules of a spec."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Any

from rdflib import Graph
from rdflib.plugins.parsers.notation3 import BadSyntax

from advgen.ontology import turtle
from advgen.ontology.checking import check
from advgen.ontology.parameters import MEASURES, NORMS
from advgen.ontology.spelling import Vocabulary
from advgen.ontology.taxonomy import dimensions, options

# Papers attack more kinds of model than a spec can name.
TASKS = Vocabulary(
    "task",
    {name: option.spellings for name, option in dimensions()["task"].options.items()}
    | dict.fromkeys(["detection", "instance-segmentation", "tracking", "depth"], ())
    | dict.fromkeys(["optical-flow", "lane-detection", "steering", "pose-estimation"], ())
    | dict.fromkeys(["face-recognition", "captioning", "vision-language", "other"], ()),
)
ARXIV_ID = r"\d{4}\.\d{4,5}"
# The two data dimensions have options of the same names.
DATA_SUFFIXES = {"data-knowledge": " known", "data-basis": " used"}
_REQUIRED = ("name", "title", "authors", "year", "summary")
_OPTIONAL = ("arxiv", "doi", "domain", "preset")
_FORMATS = {"year": r"\d{4}", "arxiv": ARXIV_ID, "doi": r"10\.\d+/\S+"}
_OF_ENTRY = Vocabulary("property", ["type", "alias", "setting", *_REQUIRED, *_OPTIONAL])
_OF_SETTING = Vocabulary("property of a setting", ["task", "option", "norm", "measure"])


class CatalogueError(ValueError):
    """A catalogue file that cannot be used."""


@dataclass(frozen=True)
class Setting:
    """One threat model in which a paper runs its attack."""

    task: str
    options: tuple[str, ...]  # ids; several goals or scopes mean that it serves each
    norms: tuple[str, ...] = ()
    measures: tuple[str, ...] = ()

    def by_dimension(self) -> dict[str, list[str]]:
        grouped: dict[str, list[str]] = {}
        for option in map(options().__getitem__, self.options):
            grouped.setdefault(option.dimension, []).append(option.name)
        return grouped

    @property
    def access(self) -> str:
        """How it gets at the model, in a few words."""
        chosen = self.by_dimension()
        if chosen.get("model-basis") == ["surrogate-model"]:
            return "transfer from a surrogate"
        return ", ".join(chosen.get("model-knowledge", ["access not stated"]))

    def to_dict(self) -> dict[str, Any]:
        details = {"norms": list(self.norms), "measures": list(self.measures)}
        return {"task": self.task, "options": self.by_dimension(), **details}


@dataclass(frozen=True)
class Entry:
    id: str
    name: str
    title: str
    authors: list[str]
    year: int
    summary: str
    aliases: list[str]
    settings: list[Setting]
    arxiv: str | None = None
    doi: str | None = None
    domain: str | None = None
    preset: str | None = None

    @classmethod
    def of(cls, plain: dict[str, Any]) -> "Entry":
        """From what `read_entries` gives."""
        settings = [Setting(task, *map(tuple, rest)) for task, *rest in plain["settings"]]
        fields: dict[str, Any] = plain | {"settings": settings}
        return cls(**fields)

    @property
    def url(self) -> str | None:
        if self.arxiv:
            return f"https://arxiv.org/abs/{self.arxiv}"
        return f"https://doi.org/{self.doi}" if self.doi else None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"settings": [setting.to_dict() for setting in self.settings]}


def read_graph(path: Path) -> Graph:
    try:
        return turtle.load([path])
    except Exception as error:  # on bad input rdflib also raises IndexError, AssertionError, ...
        raise CatalogueError(
            f"cannot read the catalogue {path} as Turtle: {_cause(error)}"
        ) from error


def _cause(error: Exception) -> str:
    if isinstance(error, BadSyntax):  # whose own message quotes bytes, and miscounts lines
        text, place = error._str.decode(), error._i
        line = text.count("\n", 0, place) + 1
        return f"line {line}: {error._why}, at {text[place:][:40].partition(chr(10))[0]!r}"
    return "save it as UTF-8" if isinstance(error, UnicodeError) else str(error)


def read_entries(paths: Sequence[Path]) -> list[dict[str, Any]]:
    """The entries as plain data. A CatalogueError lists every entry that is wrong."""
    entries, mistakes = [], []
    for path in paths:
        subjects = turtle.describe(read_graph(path))
        attacks = {
            iri: about
            for iri, about in subjects.items()
            if "PublishedAttack" in turtle.names(about["type"]) or "setting" in about
        }
        if not attacks:
            mistakes.append(f"{path} holds no ag:PublishedAttack")
        for iri, about in attacks.items():
            try:
                entries.append(_entry(turtle.local_name(iri), about, subjects))
            except ValueError as error:
                mistakes.append(f"{path}: {turtle.local_name(iri)}: {error}")
    if mistakes:
        raise CatalogueError("\n".join(mistakes))
    return entries


def _entry(
    identifier: str, about: turtle.Description, subjects: dict[str, turtle.Description]
) -> dict[str, Any]:
    about = _known(about, _OF_ENTRY)
    if "PublishedAttack" not in turtle.names(about["type"]):
        raise ValueError("it lacks `a ag:PublishedAttack`")
    if missing := [key for key in (*_REQUIRED, "setting") if not "".join(about[key]).strip()]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    facts = dict(_single_values(about))
    if undescribed := [iri for iri in about["setting"] if iri not in subjects]:
        raise ValueError(
            f"write a setting as [ ag:task ... ; ag:option ... ], not as {undescribed[0]!r}"
        )
    settings = {_setting(_known(subjects[iri], _OF_SETTING)) for iri in about["setting"]}
    return facts | {
        "id": identifier,
        "year": int(facts["year"]),
        "authors": facts["authors"].split(" and "),
        "aliases": about["alias"],
        "settings": [list(asdict(each).values()) for each in sorted(settings, key=_usual_first)],
    }


def _known(about: turtle.Description, properties: Vocabulary) -> turtle.Description:
    """A misspelt property would otherwise pass for "not stated"."""
    known = turtle.Description(list)
    for name in filter(about.get, about):
        known[properties[name]] += about[name]
    return known


def _single_values(about: turtle.Description) -> Iterator[tuple[str, str]]:
    for key in filter(about.get, (*_REQUIRED, *_OPTIONAL)):
        value = " ".join(about[key][0].split())
        if len(about[key]) > 1:
            raise ValueError(f"it has {len(about[key])} values for {key}, but may have only one")
        if not re.fullmatch(_FORMATS.get(key, r"[^\x00-\x1f\x7f-\x9f]*"), value):
            raise ValueError(f"{value[:40]!r} is not a valid {key}")
        yield key, value


def _setting(about: turtle.Description) -> Setting:
    if len(about["task"]) != 1:
        raise ValueError("each setting must have exactly one ag:task")
    setting = Setting(
        TASKS[about["task"][0]],
        _checked_options(turtle.names(about["option"])),
        tuple(sorted({NORMS[name] for name in about["norm"]})),
        tuple(sorted({MEASURES[name] for name in about["measure"]})),
    )
    for details, owner in (setting.norms, "lp"), (setting.measures, "attention"):
        if details and f"imperceptibility.{owner}" not in setting.options:
            raise ValueError(f"{details[0]} goes with ag:imperceptibility.{owner}; add that option")
    return setting


@cache
def _checked_options(ids: frozenset[str]) -> tuple[str, ...]:
    spec: dict[str, list[str]] = {}
    for dimension, _, option in (each.partition(".") for each in sorted(ids)):
        if dimension == "task" or not option:
            raise ValueError(
                f"ag:{dimension} is not valid here. Write an option as ag:DIMENSION.OPTION,"
                " and give the task with ag:task."
            )
        spec.setdefault(dimension, []).append(option)
    verdict = check(spec)
    if not verdict.valid:
        raise ValueError("; ".join(map(str, verdict.errors)))
    return in_order(verdict.spec.options)


@cache
def _places() -> dict[str, int]:
    ids = [option.id for each in dimensions().values() for option in each.options.values()]
    return {option_id: place for place, option_id in enumerate(ids)}


def in_order(ids: Iterable[str]) -> tuple[str, ...]:
    """Option ids as the taxonomy lists them."""
    return tuple(sorted(ids, key=_places().__getitem__))


def _usual_first(setting: Setting) -> Any:
    """RDF keeps no order, so give one: the more knowledge, the earlier."""
    places = [_places()[each] for each in setting.options]
    knowledge = [_places()[each] for each in setting.options if each.startswith("model-know")]
    return TASKS.names.index(setting.task), knowledge, places, setting.norms, setting.measures
