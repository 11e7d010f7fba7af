"""From a threat model to a readable PyTorch attack and a verified robustness figure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advgen.evaluation.evaluate import evaluate
    from advgen.evaluation.files import load_data
    from advgen.evaluation.models import load_model
    from advgen.evaluation.report.compare import compare
    from advgen.evaluation.runs.folder import open_run
    from advgen.evaluation.runs.perturbation import load_perturbation
    from advgen.knowledge.classification.classifier import classify
    from advgen.knowledge.explorer.page import explore
    from advgen.knowledge.graph.exports import export
    from advgen.knowledge.graph.frameworks import frameworks
    from advgen.knowledge.graph.sparql import sparql
    from advgen.knowledge.query.answer import query
    from advgen.knowledge.schema import spec_schema
    from advgen.ontology.findings import SpecError
    from advgen.synthesizer.generating import generate, load
    from advgen.synthesizer.plan import check, plans

__all__ = [
    "SpecError",
    "check",
    "classify",
    "compare",
    "evaluate",
    "explore",
    "export",
    "frameworks",
    "generate",
    "load",
    "load_data",
    "load_model",
    "load_perturbation",
    "open_run",
    "plans",
    "query",
    "sparql",
    "spec_schema",
]

# Imported on first use, so that each verb pays only for what it needs.
_HOMES = {
    "SpecError": "advgen.ontology.findings",
    "check": "advgen.synthesizer.plan",
    "classify": "advgen.knowledge.classification.classifier",
    "compare": "advgen.evaluation.report.compare",
    "evaluate": "advgen.evaluation.evaluate",
    "explore": "advgen.knowledge.explorer.page",
    "export": "advgen.knowledge.graph.exports",
    "frameworks": "advgen.knowledge.graph.frameworks",
    "generate": "advgen.synthesizer.generating",
    "load": "advgen.synthesizer.generating",
    "load_data": "advgen.evaluation.files",
    "load_model": "advgen.evaluation.models",
    "load_perturbation": "advgen.evaluation.runs.perturbation",
    "open_run": "advgen.evaluation.runs.folder",
    "plans": "advgen.synthesizer.plan",
    "query": "advgen.knowledge.query.answer",
    "sparql": "advgen.knowledge.graph.sparql",
    "spec_schema": "advgen.knowledge.schema",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'advgen' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
