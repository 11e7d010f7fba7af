"""The table of presets in the docs. Run it with the page's path to write the table again."""

import re
import sys
from pathlib import Path
from typing import Any

from advgen.ontology import turtle
from advgen.ontology.findings import SpecError
from advgen.synthesizer.filling import ATTENTION
from advgen.synthesizer.plan import Plan, best_plan
from advgen.synthesizer.presets import Preset, presets

HEADERS = ["Preset", "Attack", "Algorithm", "Access", "Norms", "Tasks", "Source"]
NORMS = {"l0": "L0", "l1": "L1", "l2": "L2", "linf": "Linf"}


def _fits(preset: Preset, spec: dict[str, Any]) -> bool:
    try:
        best_plan({"attack": preset.name, **spec})
    except SpecError:
        return False
    return True


def _access(plan: Plan) -> str:
    if plan.provides("transfer"):
        return "surrogate"
    seen = next((each for each in ("gradients", "scores") if plan.provides(each)), "labels")
    return seen + " + surrogate" * plan.provides("prior")


def _source(citation: str) -> str:
    authors, paper = citation.partition(",")[0], re.search(r"arXiv:([\d.]+)", citation)
    return f"[{authors}](https://arxiv.org/abs/{paper[1]})" if paper else authors


def _row(preset: Preset) -> list[str]:
    plan = best_plan(preset.name)
    norms = [n for n in NORMS if _fits(preset, {"imperceptibility": {"lp": {"norm": n}}})]
    usual = "all" if len(norms) == len(NORMS) else ", ".join(NORMS[norm] for norm in norms)
    tasks = [task for task in turtle.tasks() if _fits(preset, {"task": task})]
    return [
        f"`{preset.name}`",
        preset.title,
        ("variant" if preset.differs else "exact") if preset.cites else "own",
        _access(plan),
        plan.spec.values(ATTENTION).get("measure", usual),
        ", ".join(turtle.tasks()[task]["notation"][0] for task in tasks),
        "; ".join(map(_source, preset.cites)),
    ]


def preset_table() -> str:
    rows = [HEADERS, ["---"] * len(HEADERS), *(_row(presets()[name]) for name in sorted(presets()))]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_fresh_table(page: str) -> str:
    """The page, with the table that starts with the first of HEADERS written anew."""
    fresh, count = re.subn(rf"(?m)^\| {HEADERS[0]} .*\n(\|.*\n)*", lambda _: preset_table(), page)
    if count != 1:
        raise ValueError(f"the page needs one table that starts with `| {HEADERS[0]} |`")
    return fresh


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_fresh_table(path.read_text("utf-8")), encoding="utf-8", newline="\n")
