"""The source of an attack, and that source as a module."""

import hashlib
import linecache
import sys
from functools import lru_cache
from types import ModuleType

from advgen.ontology.document import Source
from advgen.ontology.spec import Spec
from advgen.synthesizer.library import Extensions
from advgen.synthesizer.race import default_plan
from advgen.synthesizer.source.rendering import render


def generate(spec: Source | Spec, extensions: Extensions = (), *, script: bool = False) -> str:
    """The source of a standalone module, for a spec or the name of a preset.

    With `script`, it also gets a command line that attacks saved tensors.
    """
    return render(default_plan(spec, extensions), script)


def load(spec: Source | Spec, extensions: Extensions = ()) -> ModuleType:
    """The generated module, ready to call. This imports torch."""
    return as_module(generate(spec, extensions))


@lru_cache(maxsize=32)
def as_module(source: str) -> ModuleType:
    name = f"attack_{hashlib.sha256(source.encode()).hexdigest()[:12]}"
    # Tracebacks and debuggers then show the generated lines.
    linecache.cache[f"{name}.py"] = (len(source), None, source.splitlines(True), f"{name}.py")
    module = ModuleType(name)
    sys.modules[name] = module  # where `dataclass` looks for the blocks of an extension
    exec(compile(source, f"{name}.py", "exec"), vars(module))
    return module
