"""From a threat model to a readable PyTorch attack and a verified robustness figure."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from advgen.evaluation.evaluate import evaluate
    from advgen.evaluation.perturbation import load_perturbation
    from advgen.ontology.findings import SpecError
    from advgen.synthesizer.generating import generate, load
    from advgen.synthesizer.plan import check, plans

__all__ = ["SpecError", "check", "evaluate", "generate", "load", "load_perturbation", "plans"]

# Imported on first use, so that each verb pays only for what it needs.
_HOMES = {
    "SpecError": "advgen.ontology.findings",
    "check": "advgen.synthesizer.plan",
    "evaluate": "advgen.evaluation.evaluate",
    "generate": "advgen.synthesizer.generating",
    "load": "advgen.synthesizer.generating",
    "load_perturbation": "advgen.evaluation.perturbation",
    "plans": "advgen.synthesizer.plan",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'advgen' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
