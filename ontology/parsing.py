"""From a document as typed to a canonical spec, collecting every mistake on the way."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from advgen.ontology.document import Document, Location
from advgen.ontology.findings import Finding
from advgen.ontology.parameters import OF_OPTION, Parameters
from advgen.ontology.spec import Spec
from advgen.ontology.spelling import Vocabulary
from advgen.ontology.taxonomy import Dimension, dimensions

Entry = tuple[Any, Any, Location]  # a key, its value, and where they stand
Model = TypeVar("Model", bound=BaseModel)
SETTINGS = [name for name in Spec.model_fields if name != "options"]
MAX_MISTAKES = 50  # a file with more is no spec, and each hint takes a search


@dataclass
class Parsed:
    spec: Spec  # all that could be read
    errors: list[Finding] = field(default_factory=list)
    lines: dict[str, int | None] = field(default_factory=dict)  # by option id or setting


def parse(document: Document) -> Parsed:
    return _Parser(document).parse()


def option_names(dimension: Dimension) -> Vocabulary:
    spellings = {name: option.spellings for name, option in dimension.options.items()}
    return Vocabulary(f"{dimension.name} option", spellings)


def _entries(mapping: Mapping[Any, Any], location: Location) -> Iterator[Entry]:
    return ((key, value, (*location, key)) for key, value in mapping.items())


def _option_entries(value: Any, location: Location) -> Iterator[Entry]:
    """A dimension's value is an option, a list of options, or options with parameters."""
    listed = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
    for position, item in listed:
        place = location if position is None else (*location, position)
        if isinstance(item, Mapping):
            yield from _entries(item, place)
        elif item is not None:
            yield item, None, place


class _Parser:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.errors = list(document.duplicates)
        self.lines: dict[str, int | None] = {}

    def parse(self) -> Parsed:
        if not isinstance(self.document.data, Mapping):
            message = "a spec is a mapping, with lines like `scope: universal` (note the space)"
            return Parsed(Spec(), [Finding(message)])
        spellings = {name: dimension.spellings for name, dimension in dimensions().items()}
        keys = Vocabulary("key", spellings | dict.fromkeys(SETTINGS, ()))
        stated = self._named(keys, _entries(self.document.data, ()))
        options: dict[str, Parameters] = {}
        for name, (value, location) in stated.items():
            self.lines[name] = self.document.line(location)
            if name in dimensions():
                options |= self._options(dimensions()[name], value, location)
        settings = {name: entry for name, entry in stated.items() if name in SETTINGS}
        spec = self._validated(Spec, settings, "", ()).model_copy(update={"options": options})
        if len(spec.chosen("task")) > 1:
            self.errors.append(
                Finding("a model has one task; keep only one of them", self.lines["task"])
            )
        return Parsed(spec, self.errors, self.lines)

    def _complain(self, message: str, location: Location) -> None:
        self.errors.append(Finding(message, self.document.line(location)))

    def _named(
        self, known: Vocabulary, entries: Iterable[Entry]
    ) -> dict[str, tuple[Any, Location]]:
        named: dict[str, tuple[Any, Location]] = {}
        for key, value, location in entries:
            if len(self.errors) >= MAX_MISTAKES:
                break
            name = known.find(key)
            if name is None:
                self._complain(known.complaint(key) + _home_of(key), location)
            elif name in named:
                self._complain(f"duplicate {known.kind} {name!r}", location)
            else:
                named[name] = value, location
        return named

    def _options(self, dimension: Dimension, value: Any, at: Location) -> dict[str, Parameters]:
        options = {}
        stated = self._named(option_names(dimension), _option_entries(value, at))
        for name, (values, location) in stated.items():
            option_id = f"{dimension.name}.{name}"
            shape = OF_OPTION.get(option_id, Parameters)
            if not isinstance(values, Mapping | None):
                takes = f"a mapping of {', '.join(shape.model_fields)}"
                self._complain(
                    f"{name} takes {takes if shape.model_fields else 'no parameters'}", location
                )
                values = None
            known = Vocabulary(f"parameter of {name}", list(shape.model_fields))
            fields = self._named(known, _entries(values or {}, location))
            for key, (_, place) in fields.items():
                # An unset variable in a script leaves a blank, which must not pass for the default.
                if place in self.document.blanks:
                    self._complain(f"{name} {key} has no value; give it one or remove it", place)
            options[option_id] = self._validated(shape, fields, name, location)
            self.lines[option_id] = self.document.line(location)
        return options

    def _validated(
        self, shape: type[Model], fields: dict[str, tuple[Any, Location]], name: str, at: Location
    ) -> Model:
        """The model; or after a mistake an empty one, so that the rules can still be checked."""
        values = {key: value for key, (value, _) in fields.items() if value is not None}
        try:
            return shape.model_validate(values, context={"folder": self.document.folder})
        except ValidationError as failure:
            for error in failure.errors():
                key = str(error["loc"][0]) if error["loc"] else ""
                subject = " ".join(filter(None, [name, key]))
                message = error["msg"].removeprefix("Value error, ")
                if error["type"] == "string_type" and isinstance(error["input"], int | float):
                    message = f"YAML reads this as {error['input']}, not as text; put it in quotes"
                self._complain(f"{subject}: {message}", fields[key][1] if key in fields else at)
            return shape()


def _home_of(word: Any) -> str:
    """A hint for a name that is right, but in the wrong place."""
    homes = [name for name, each in dimensions().items() if option_names(each).find(word)]
    homes += [
        option_id.replace(".", ": ")
        for option_id, shape in OF_OPTION.items()
        if Vocabulary("", list(shape.model_fields)).find(word)
    ]
    return f" ({word} belongs under {' or '.join(homes)})" if homes else ""
