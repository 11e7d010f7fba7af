"""The report: one HTML page that needs no other file and runs no script."""

import base64
import math
import shlex
from collections.abc import Iterator
from typing import Any

import jinja2
from PIL import Image

from advgen.evaluation.pictures import as_png
from advgen.evaluation.report.figures import eps_labels, figure_rows
from advgen.evaluation.report.gallery import panels_of
from advgen.evaluation.runs.summary import Summary
from advgen.knowledge.graph.frameworks import frameworks
from advgen.ontology.spec import Spec
from advgen.ontology.taxonomy import dimensions
from advgen.synthesizer.source.header import in_words

PANEL_SIDE = 320
ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("advgen.evaluation", "report"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render_report(result: Summary, run: dict[str, Any], files: dict[str, str]) -> str:
    """`run` is the result as plain data, and `files` the texts that repeat it."""
    sides = [run, *filter(None, [run["outside_context"]])]
    plans = [*(each.plan for each in result.attacks_run), *(e.plan for e in result.lanes.values())]
    presets = list({plan.name: plan.preset for plan in plans if plan and plan.preset}.values())
    return ENVIRONMENT.get_template("report.html.j2").render(
        run=run,
        task=result.task,
        figures=figure_rows(*sides),
        threat=list(_threat(result.spec, run["filled"])),
        charts=[_chart(name, curve) for name, curve in run["curves"].items()],
        is_accuracy="specificity.untargeted" in result.spec,
        classes=sorted(result.task.class_rows(run), key=lambda row: (row.attacked, -row.clean)),
        gallery=[
            [(caption, _embedded(panel)) for caption, panel in panels_of(result.task, each)]
            for each in result.examples
        ],
        pictured=[(result.data.names or range(len(result.data)))[e.index] for e in result.examples],
        frameworks=frameworks(result.spec),
        presets=presets,
        winner=result.winner,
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


def _embedded(panel: Image.Image) -> str:
    panel.thumbnail((PANEL_SIDE, PANEL_SIDE), Image.Resampling.NEAREST)
    return "data:image/png;base64," + base64.b64encode(as_png(panel)).decode()
