"""One HTML page on which to pick a threat model. It carries Python's judgements as tables."""

from collections.abc import Iterator
from itertools import chain, combinations, product
from typing import Any

import jinja2

from advgen.knowledge.catalogue.entries import Entry, Setting
from advgen.knowledge.catalogue.lookup import Catalogues, load_catalogue
from advgen.knowledge.classification.result import draft
from advgen.knowledge.query.answer import in_tie_order
from advgen.knowledge.query.fit import DETAILS, Facts, Judgement, judge, offered_by
from advgen.knowledge.query.outline import completed
from advgen.ontology.findings import SpecError
from advgen.ontology.parameters import MEASURES, NORMS
from advgen.ontology.taxonomy import Dimension, dimensions, rules
from advgen.synthesizer.presets import presets

MARK = '<meta name="generator" content="advgen explore">'
_VALUES = {"norm": NORMS.names, "measure": MEASURES.names}


def explore(catalogues: Catalogues = ()) -> str:
    """The page. It loads nothing else, so it works from a file and offline."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("advgen.knowledge", "explorer"),
        undefined=jinja2.StrictUndefined,
        autoescape=True,
        keep_trailing_newline=True,
    )
    data = _data(in_tie_order(load_catalogue(catalogues)))
    return environment.get_template("explorer.html.j2").render(data=data, mark=MARK)


def _data(entries: list[Entry]) -> dict[str, Any]:
    profiles = [offered_by(setting) for entry in entries for setting in entry.settings]
    # Settings have few different facts on any one dimension, and those are a table's columns.
    columns = {name: list(dict.fromkeys(each[name] for each in profiles)) for name in dimensions()}
    judgements: dict[Judgement, int] = {}

    def table(dimension: Dimension) -> dict[str, list[int]]:
        return {
            " ".join(sorted(wanted)): [
                judgements.setdefault(judge(dimension.name, wanted, offered), len(judgements))
                for offered in columns[dimension.name]
            ]
            for wanted in _choices(dimension)
        }

    return {
        "dimensions": [_dimension(each) | {"table": table(each)} for each in dimensions().values()],
        "judgements": [each._asdict() for each in judgements],
        "details": [
            {"key": key, "owner": owner, "values": _VALUES[key]} for key, owner in DETAILS.items()
        ],
        "rules": [
            vars(rule) | {key: sorted(getattr(rule, key)) for key in ("given", "against", "unless")}
            for rule in rules()
        ],
        "attacks": [_attack(entry, columns) for entry in entries],
    }


def _choices(dimension: Dimension) -> Iterator[Facts]:
    """All that can be picked on one dimension."""
    ids = [option.id for option in dimension.options.values()]
    for chosen in chain.from_iterable(combinations(ids, size) for size in range(len(ids) + 1)):
        details = [
            [None, *(f"{key}.{value}" for value in _VALUES[key])]
            for key, owner in DETAILS.items()
            if owner in chosen
        ]
        for stated in product(*details):
            yield frozenset([*chosen, *filter(None, stated)])


def _dimension(dimension: Dimension) -> dict[str, Any]:
    options = [
        {"id": option.id, "name": option.name, "definition": option.definition}
        for option in dimension.options.values()
    ]
    return {"name": dimension.name, "definition": dimension.definition, "options": options}


def _attack(entry: Entry, columns: dict[str, list[Facts]]) -> dict[str, Any]:
    settings = [
        {
            "task": setting.task,
            "access": setting.access,
            "preset": entry.preset if _is_generable(entry, setting) else None,
            "columns": [columns[name].index(facts) for name, facts in offered_by(setting).items()],
        }
        for setting in entry.settings
    ]
    shown = ("name", "aliases", "title", "year", "summary", "url")
    return {key: getattr(entry, key) for key in shown} | {"settings": settings}


def _is_generable(entry: Entry, setting: Setting) -> bool:
    if entry.preset not in presets() or setting.task not in dimensions()["task"].options:
        return False
    try:
        completed(draft(setting.by_dimension(), setting.task), entry.preset)
    except SpecError:
        return False
    return True
