"""The report: one HTML page that needs no other file and runs no script."""

import base64
import math
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jinja2
from PIL import Image

from advgen.evaluation.pictures import as_png, class_name, panels_of
from advgen.evaluation.report.figures import eps_labels, figure_rows
from advgen.knowledge.graph.frameworks import frameworks
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import dimensions
from advgen.synthesizer.header import in_words

if TYPE_CHECKING:
    from advgen.evaluation.result import Evaluation

PANEL_SIDE = 320
ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("advgen.evaluation", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_report(result: "Evaluation", run: dict[str, Any], files: dict[str, str]) -> str:
    """`run` is the result as plain data, and `files` the texts that repeat it."""
    sides = [run, *filter(None, [run["outside_context"]])]
    presets = [each.plan.preset for each in result.adversaries if each.plan and each.plan.preset]
    return ENVIRONMENT.get_template("report.html.j2").render(
        run=run,
        is_dense="task.segmentation" in result.spec,
        figures=figure_rows(*sides),
        threat=list(_threat(result.spec, run["filled"])),
        charts=[_chart(name, curve) for name, curve in run["curves"].items()],
        is_accuracy="specificity.untargeted" in result.spec,
        classes=_per_class(run),
        gallery=[
            [(caption, _embedded(panel)) for caption, panel in panels_of(each, result.class_names)]
            for each in result.examples
        ],
        pictured=[(result.data.names or range(len(result.data)))[e.index] for e in result.examples],
        frameworks=frameworks(result.spec),
        presets=presets,
        command=shlex.join(run["setup"]["command"] or ()),
        files=files,
    )


def _threat(spec: Spec, filled: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for name, dimension in dimensions().items():
        if chosen := spec.chosen(name):
            meaning = " ".join(dimension.options[each].definition for each in chosen)
            value = in_words(spec, [name])
            yield {"name": name, "value": value, "meaning": meaning, "is_filled": name in filled}


def _chart(axis: str, curve: dict[str, Any]) -> dict[str, Any]:
    """Points in the unit square, joined by steps: nothing is known between two of them."""
    xs, end = curve[axis], curve[axis][-1] or 1
    place = (lambda x: math.log1p(x) / math.log1p(end)) if axis == "passes" else (lambda x: x / end)
    if axis == "passes":
        marks = [0, *(10**power for power in range(9) if place(10**power) < 0.9), end]
    else:
        marks = [end * quarter / 4 for quarter in range(5)]
    labels = eps_labels(marks) if axis == "eps" else [f"{mark:,.0f}" for mark in marks]
    return {
        "axis": axis,
        "searched": curve.get("searched", True),
        "points": [(place(x), y) for x, y in zip(xs, curve["withstood"], strict=True)],
        "ticks": list(zip(map(place, marks), labels, strict=True)),
    }


def _per_class(run: dict[str, Any]) -> list[tuple[str, int | None, float, float]]:
    """Name, images, and the clean and attacked figure; the weakest class first."""
    rows: list[tuple[int, int | None, float, float]]
    if "clean_iou" in run:
        pairs = enumerate(zip(run["clean_iou"], run["robust_iou"], strict=False))
        rows = [
            (label, None, clean, attacked or 0)
            for label, (clean, attacked) in pairs
            if clean is not None
        ]
    else:
        groups = defaultdict(list)
        names = "label", "scored", "in_context", "clean_accuracy", "robust_accuracy"
        for label, scored, inside, *pair in zip(*map(run["per_image"].get, names), strict=True):
            if scored and inside:
                groups[label].append(pair)
        rows = [
            (
                label,
                len(each),
                sum(c for c, _ in each) / len(each),
                sum(a for _, a in each) / len(each),
            )
            for label, each in groups.items()
        ]
    rows.sort(key=lambda row: (row[3], -row[2], row[0]))
    return [(class_name(row[0], run["class_names"]), *row[1:]) for row in rows]


def _embedded(panel: Image.Image) -> str:
    panel.thumbnail((PANEL_SIDE, PANEL_SIDE), Image.Resampling.NEAREST)
    return "data:image/png;base64," + base64.b64encode(as_png(panel)).decode()
