"""The table with a row for each image."""

import csv
import io
from collections.abc import Mapping, Sequence
from typing import Any

FIRST = "index", "name", "status", "label", "clean", "attacked", "winner", "distance"
LEFT_OUT = "checksum", "swept", "scored", "clean_withstood"
FORMULA_STARTS = "=", "+", "-", "@", "\t", "\r", "\n"


def as_csv(columns: Mapping[str, Sequence[Any]]) -> str:
    text = io.StringIO()
    rows = (map(_inert, row) for row in zip(*columns.values(), strict=True))
    csv.writer(text).writerows([columns, *rows])
    return "\ufeff" + text.getvalue()  # by which spreadsheets know UTF-8


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" ").startswith(FORMULA_STARTS)
    return f"'{value}" if is_formula else value


def per_image_csv(results: Mapping[str, Any]) -> str:
    images, names = results["per_image"], dict(enumerate(results["class_names"] or ()))
    order = [name for name in dict.fromkeys([*FIRST, *images]) if name not in LEFT_OUT]
    columns = {name: images[name] for name in order if name in images}
    for name in ("label", "clean", "attacked") if names and "label" in images else ():
        columns[f"{name}_name"] = [names.get(each) for each in images[name]]
    return as_csv(columns)
