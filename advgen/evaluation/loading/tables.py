"""CSV files: those that list images with their labels and tags, and those that list classes."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from advgen.evaluation.errors import InputError
from advgen.evaluation.loading.common import option, read_text, some
from advgen.evaluation.loading.listing import is_image
from advgen.evaluation.loading.options import Options
from advgen.ontology.spelling import fold

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
HEADER_WITHIN = 30  # rows; a title and remarks may come first
# The headings of each column, the most telling first.
HEADINGS: dict[str, tuple[str, ...]] = {
    "file": (
        *("file", "filename", "filepath", "path", "image", "imagepath", "imagefile", "imagename"),
        *("img", "imageid", "id"),
    ),
    "label": (
        *("truelabel", "label", "labels", "labelid", "class", "classid", "classindex"),
        *("classname", "category", "y", "target"),
    ),
    "tags": ("tags", "tag"),
}
NAME_HEADINGS = "classname", "classnames", "name", "names", "class", "classes", "label", "labels"
INDEX_HEADINGS = "trainid", "index", "classindex", "idx", "id", "classid", "labelid", ""
NUMBERED = re.compile(r"([0-9]{1,9})(?:\s*[,;:\t]\s*| +(?!-))(\S.*)")  # as in `0: cat`
NO_VALUE = {"", "-", "?", "n/a", "#n/a", "na", "nan", "null"}

Row = tuple[int, list[str]]  # with its line number
Headings = dict[str, tuple[str, ...]]


@dataclass
class Table:
    names: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)  # empty without such a column
    tags: list[frozenset[str]] = field(default_factory=list)  # likewise
    notes: list[str] = field(default_factory=list)


def read_table(path: Path, root: Path, images: Sequence[str], options: Options) -> Table:
    """The rows in their order. `images` are the files below `root`, to which the table refers."""
    headings = HEADINGS
    if options.label_key is not None:
        headings = HEADINGS | {"label": (fold(str(options.label_key)),)}
    header, columns, rows = _layout(path, read_text(path), headings)
    candidates = [at for at, each in enumerate(header) if fold(each) in headings["label"]]
    combinations = set()
    table, finder = Table(), _Finder(root, path.parent, images)
    lines: dict[str, int] = {}
    missing = []
    tag_sets: dict[str, frozenset[str]] = {}
    for line, cells in rows:
        if cells == header:  # files that were joined
            continue
        where = f"Line {line} of {path}"
        if len(cells) > max(2, len(header)):
            raise InputError(
                f"{where} has more cells than there are columns. If a cell contains the"
                " separator, put it in quotation marks."
            )
        row = {role: cells[at] if at < len(cells) else "" for role, at in columns.items()}
        name = finder.find(row["file"], where)
        if name is None:
            missing.append(f"{row['file'][:200]!r} (line {line})")
            continue
        if lines.setdefault(name, line) != line:
            raise InputError(f"{where} lists {name} again, after line {lines[name]}.")
        row = {role: unicodedata.normalize("NFKC", cell) for role, cell in row.items()}
        if "label" in row:
            table.labels.append(_label(row["label"], where, options.class_names or ()))
            combinations.add(tuple(cells[at] if at < len(cells) else "" for at in candidates))
        if "tags" in row:
            tags = frozenset(filter(None, map(str.strip, re.split("[;,|]", row["tags"]))))
            table.tags.append(tag_sets.setdefault(row["tags"], tags))
    if missing:
        raise InputError(f"{path} lists images that are not in {root}: {some(missing)}.")
    if not lines:
        raise InputError(f"{path} lists no images.")
    table.names = list(lines)
    if len(candidates) > 1:
        chosen = header[columns["label"]]
        if fold(chosen) != "truelabel":
            _require_agreement(path, [header[at] for at in candidates], combinations)
        table.notes.append(f"The labels are those of the column {chosen!r}.")
    if unlisted := [name for name in images if name not in lines]:
        table.notes.append(
            f"{len(unlisted)} images are not in {path.name} and were not scored: {some(unlisted)}."
        )
    return table


def _require_agreement(path: Path, headings: list[str], rows: set[tuple[str, ...]]) -> None:
    """Columns such as `class_id` and `class_name` say the same; `label` and `target` need not."""
    if any(len(set(column)) < len(rows) for column in zip(*rows, strict=True)):
        raise InputError(
            f"The columns {some(headings)} of {path} could each hold the labels, and they differ."
            f" Choose one with {option('label_key', headings[0])}."
        )


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any("\n" in cell and any(map(is_image, re.split("[\n,;\t]", cell))) for cell in row):
                raise csv.Error("a quotation mark before it is never closed")
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from error


def _layout(
    path: Path, text: str, headings: Headings
) -> tuple[list[str], dict[str, int], Iterator[Row]]:
    """The header, where each column is, and the rows below; the separator is the header's."""
    starts = {
        each: list(islice(_rows(path, text[: 2**16], each), HEADER_WITHIN)) for each in ",;\t| "
    }
    for separator in ",;\t|":
        for number, (_, cells) in enumerate(starts[separator]):
            if any(map(is_image, cells)):
                break
            if columns := _columns(path, cells, headings):
                return cells, columns, islice(_rows(path, text, separator), number + 1, None)
    for separator, rows in starts.items():
        if rows and len(rows[0][1]) == 2 and is_image(rows[0][1][0]):
            return [], {"file": 0, "label": 1}, _rows(path, text, separator)
    raise InputError(
        f"{path} needs a header with the columns `file` and `label`, but it"
        f" starts with {text.strip().partition(chr(10))[0][:80]!r}. If the labels are under"
        f" another heading, name it with {option('label_key', 'HEADING')}."
    )


def _columns(path: Path, cells: list[str], known: Headings) -> dict[str, int] | None:
    folded = [fold(cell) for cell in cells]
    columns = {}
    for role, headings in known.items():
        if heading := next((each for each in headings if each in folded), None):
            if folded.count(heading) > 1:
                raise InputError(f"{path} has two columns called {heading!r}. Rename one.")
            columns[role] = folded.index(heading)
    # Beside tags alone, a further column might be the labels under a heading that is not known.
    is_complete = "label" in columns or len(columns) == len(cells) == 2
    return columns if "file" in columns and is_complete else None


def _label(cell: str, where: str, class_names: Sequence[str]) -> str:
    if cell.casefold() in NO_VALUE and cell not in class_names:
        raise InputError(f"{where} has no label. Fill it in, or remove the row.")
    if whole := re.fullmatch(r"\+?([0-9]+)(?:[.,]00?)?", cell):  # a column of floats gives 3.0
        return cell if cell in class_names else whole[1]
    if re.fullmatch(r"[0-9](\.[0-9]+)?[eE]\+0[0-8]", cell) and float(cell).is_integer():
        return str(int(float(cell)))  # as numpy.savetxt writes it
    if re.fullmatch(r"[-+\u2212]?[0-9.,]+([eE][-+]?[0-9]+)?", cell) and cell not in class_names:
        raise InputError(f"{where} has the label {cell}, which is not a class index or a name.")
    return cell


def read_names(path: Path) -> list[str]:
    """Class names in order: one on each line, perhaps after its index, or a table of both."""
    text = read_text(path)
    for separator in ",;\t|":
        rows = _rows(path, text, separator)
        for _, cells in islice(rows, HEADER_WITHIN):
            folded = [fold(cell) for cell in cells]
            name, index = (
                next((folded.index(each) for each in headings if each in folded), None)
                for headings in (NAME_HEADINGS, INDEX_HEADINGS)
            )
            if name is not None and index is not None:
                body = [(line, row) for line, row in rows if row != cells]
                return _names_by_index(path, body, index, name)
    lines = "\n".join(line.strip().rstrip(",;") for line in text.split("\n")).strip().split("\n")
    lines = [re.sub(r'^"([^"]*)"$', r"\1", line) for line in lines]
    if fold(lines[0]) in ("name", "label"):
        raise InputError(
            f"The first line of {path}, {lines[0]!r}, could be a heading or a class. If it is a"
            " heading, remove it. If it is a class, put the index before each name."
        )
    lines = lines[1:] if fold(lines[0]) in NAME_HEADINGS else lines
    numbered = {int(match[1]): match[2] for match in map(NUMBERED.fullmatch, lines) if match}
    if sorted(numbered) == list(range(len(lines))):
        return [numbered[index].strip("\"'") for index in range(len(lines))]
    return lines


def _names_by_index(path: Path, rows: list[Row], index: int, name: int) -> list[str]:
    names = {}
    for line, cells in rows:
        if len(cells) <= max(index, name):
            raise InputError(f"Line {line} of {path} needs both an index and a name.")
        names[_label(cells[index], f"Line {line} of {path}", ())] = cells[name]
    indices = [str(each) for each in range(len(rows))]
    if set(names) != set(indices):
        raise InputError(
            f"{path} must number its {len(rows)} classes from 0 to {len(rows) - 1}, as the model's"
            f" outputs are, but it has {some(list(names))}."
        )
    return [names[each] for each in indices]


class _Finder:
    """The image that a cell means: by its path, or by a bare name, with or without the suffix."""

    def __init__(self, root: Path, beside: Path, images: Sequence[str]) -> None:
        self.root, self.beside = root, beside
        self.by_path, self.by_name = defaultdict(list), defaultdict(list)
        for image in images:
            path = unicodedata.normalize("NFC", image)  # macOS takes accents apart
            for key in path, path.rpartition(".")[0]:
                self.by_path[key].append(image)
                self.by_name[key.rpartition("/")[2]].append(image)

    def find(self, cell: str, where: str) -> str | None:
        if not cell:
            raise InputError(f"{where} names no file.")
        path = unicodedata.normalize("NFC", cell).replace("\\", "/")
        found = self.by_path.get(path) or self.by_name.get(path)
        for start in self.root, self.beside:
            found = found or self.by_path.get(
                os.path.relpath(start / path, self.root).replace(os.sep, "/")
            )
        if found and len(found) > 1:
            raise InputError(f"{where} names {cell}, which could be any of {some(found)}.")
        return found[0] if found else None
