"""The verbs of the knowledge base."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from advgen.cli import answers
from advgen.cli.common import NEGATIVE_VERDICT, AsJson, print_file, print_json, refusing_bad_input

if TYPE_CHECKING:
    from advgen.knowledge.query.answer import Answer

SHOWN = 10

CatalogueFiles = Annotated[
    list[Path] | None, typer.Option("--catalogue", help="A Turtle file of your own attacks.")
]


def _threat(*names: str, help: str = "An option; repeat the flag for several.") -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Threat model (replaces the spec's)")


def _instead(*names: str, help: str) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Instead of the list")


Options = Annotated[list[str] | None, _threat()]


@contextmanager
def _without_collecting() -> Iterator[None]:
    """These verbs mostly import, and looking for garbage among modules slows them by a fifth."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@_without_collecting()
def query(
    spec: Annotated[
        str | None, typer.Argument(metavar="[SPEC]", help="A YAML or JSON file, or its text.")
    ] = None,
    task: Annotated[
        str | None, _threat(help="The model's task, or one that only papers have.")
    ] = None,
    specificity: Options = None,
    scope: Options = None,
    imperceptibility: Options = None,
    norm: Annotated[str | None, _threat(help="l0, l1, l2 or linf.")] = None,
    measure: Annotated[
        str | None, _threat(help="The measure of `attention`, such as ssim.")
    ] = None,
    model_knowledge: Options = None,
    data_knowledge: Options = None,
    input_constraint: Options = None,
    model_basis: Options = None,
    data_basis: Options = None,
    optimization: Options = None,
    domain: Annotated[
        str | None, typer.Option(help="Keep the papers of one field, such as driving.")
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=0, help=f"Rows to show in each list (default {SHOWN}); 0 shows all."),
    ] = None,
    why_not: Annotated[str | None, _instead(help="Why this attack does not fit.")] = None,
    gaps: Annotated[bool, _instead("--gaps", help="Threat models that no paper covers.")] = False,
    bibtex: Annotated[bool, _instead("--bibtex", help="Cite the attacks that fit.")] = False,
    frameworks: Annotated[
        bool, _instead("--frameworks", help="MITRE ATLAS and NIST ids, and mitigations.")
    ] = False,
    sparql: Annotated[
        str | None, _instead(help="Run a SPARQL query, given as text or as a file.")
    ] = None,
    export: Annotated[str | None, _instead(help="Print the graph: turtle or json-ld.")] = None,
    schema: Annotated[bool, _instead("--schema", help="Print the JSON Schema of specs.")] = False,
    catalogues: CatalogueFiles = None,
    as_json: AsJson = False,
) -> None:
    """List the published and the generable attacks that fit a threat model."""
    import advgen

    flags = {
        "specificity": specificity,
        "scope": scope,
        "imperceptibility": imperceptibility,
        "model-knowledge": model_knowledge,
        "data-knowledge": data_knowledge,
        "input-constraint": input_constraint,
        "model-basis": model_basis,
        "data-basis": data_basis,
        "optimization": optimization,
    }
    modes = {"why-not": why_not, "gaps": gaps, "bibtex": bibtex, "frameworks": frameworks}
    modes |= {"sparql": sparql, "export": export, "schema": schema}
    asked = [f"--{name}" for name, value in modes.items() if value not in (None, False)]
    with refusing_bad_input(as_json):
        if len(asked) > 1:
            raise ValueError(f"{' and '.join(asked)} cannot be combined; give only one of them")
        if schema or sparql is not None or export is not None:
            if any([spec, task, norm, measure, domain, *flags.values()]):
                raise ValueError(f"{asked[0]} takes no threat model; remove the spec and its flags")
            is_positive = _about_the_graph(sparql, export, catalogues or [], as_json)
        else:
            stated = _with_flags(spec, flags, {"norm": norm, "measure": measure})
            answer = advgen.query(stated, task=task, domain=domain, catalogues=catalogues or ())
            is_positive = _answer(answer, next(iter(asked), ""), why_not, limit, as_json)
    if not is_positive:
        raise typer.Exit(NEGATIVE_VERDICT)


def _with_flags(
    spec: str | None, flags: dict[str, list[str] | None], details: dict[str, str | None]
) -> Any:
    from advgen.knowledge.query.answer import threat_model
    from advgen.knowledge.query.fit import DETAILS

    if not any([*flags.values(), *details.values()]):
        return spec
    plain = threat_model(spec).to_dict()
    plain |= {name: ",".join(values).split(",") for name, values in flags.items() if values}
    stated = threat_model(plain)
    for key, owner in DETAILS.items():
        if details[key]:
            plain = stated.having(owner).to_dict()
            dimension, option = owner.split(".")
            chosen = plain[dimension]
            if not isinstance(chosen, dict):
                chosen = {name: {} for name in stated.having(owner).chosen(dimension)}
            chosen[option] |= {key: details[key]}
            stated = threat_model(plain | {dimension: chosen})
    return stated


def _answer(
    answer: "Answer", mode: str, name: str | None, limit: int | None, as_json: bool
) -> bool:
    import advgen

    shown = SHOWN if limit is None else limit or None
    if name is not None:
        reasons = answer.why_not(name)
        answers.show(list(map(vars, reasons)), as_json, lambda: answers.reasons(reasons))
        return all(each.fits for each in reasons)
    if mode == "--gaps":
        gaps = list(islice(answer.gaps(), shown))
        answers.show(list(map(vars, gaps)), as_json, lambda: answers.gaps(gaps, shown))
        return bool(gaps)
    if mode == "--bibtex":
        text = answer.bibtex(limit or None)
        print_json({"bibtex": text}) if as_json else print_file(text)
        return bool(text)
    if mode == "--frameworks":
        terms = advgen.frameworks(answer.spec)
        answers.show(terms.to_dict(), as_json, lambda: answers.frameworks(terms))
        return True
    answers.show(answer.to_dict(limit or None), as_json, lambda: answers.listing(answer, shown))
    return bool(answer.published or answer.generable)


def _about_the_graph(
    sparql: str | None, export: str | None, catalogues: list[Path], as_json: bool
) -> bool:
    import advgen

    if sparql is not None:
        text = Path(sparql).read_text(encoding="utf-8-sig") if os.path.isfile(sparql) else sparql
        result = advgen.sparql(text, catalogues)
        if isinstance(result, bool):
            answers.show({"answer": result}, as_json, lambda: ["yes" if result else "no"])
            return result
        answers.show(vars(result), as_json, lambda: answers.aligned([result.columns, *result.rows]))
    elif export is not None:
        text = advgen.export(export, catalogues)
        is_json = text.startswith("{")
        print_json({"turtle": text}) if as_json and not is_json else print_file(text)
    else:
        print_json(advgen.spec_schema())
    return True


@_without_collecting()
def classify(
    attack: Annotated[
        str,
        typer.Argument(
            metavar="ATTACK",
            help="A name, an arXiv id, a paper (text, Markdown, PDF), a generated module, the text"
            " of an abstract, or - to read that from standard input.",
        ),
    ],
    catalogues: CatalogueFiles = None,
    as_json: AsJson = False,
) -> None:
    """Place an attack in the taxonomy, with the evidence for each option."""
    import advgen
    from advgen.ontology.reading.files import read_paper

    with refusing_bad_input(as_json):
        source = read_paper(sys.stdin.buffer, "standard input") if attack == "-" else attack
        found = advgen.classify(source, catalogues=catalogues or ())
    answers.show(found.to_dict(), as_json, lambda: answers.classification(found))
    if not found.is_attack:
        raise typer.Exit(NEGATIVE_VERDICT)


def explore(
    out: Annotated[Path, typer.Option("--out", "--output", "-o", help="The page.")] = Path(
        "advgen-explorer.html"
    ),
    catalogues: CatalogueFiles = None,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page on which to pick options and see the attacks that fit."""
    from advgen.knowledge.explorer import page

    with refusing_bad_input(as_json):
        if out.is_file() and (old := out.read_bytes()) and page.MARK.encode() not in old:
            raise ValueError(
                f"{out} exists and is not an explorer page, so it is not overwritten."
                " Choose another file with --out."
            )
        out.write_text(page.explore(catalogues or ()), encoding="utf-8", newline="\n")
    answers.show({"page": str(out)}, as_json, lambda: [f"Wrote {out}. Open it in a browser."])
