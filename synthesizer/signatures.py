"""A block's parameters and their defaults, read from its Python signature."""

import ast
import math
from dataclasses import dataclass
from typing import Any

from advgen.ontology.findings import SpecError
from advgen.synthesizer.definitions import Definition, SourceFile

REQUIRED: Any = object()
INPUTS = {"network": "model", "x": "x", "y": "y"}  # what a class may take from the attack's call


@dataclass(frozen=True)
class Parameter:
    name: str
    annotation: str
    default: Any
    file: SourceFile  # in which the annotation's names are defined


def parameters_of(definition: Definition) -> dict[str, Parameter]:
    """A function's keyword-only parameters, or all that a class is constructed with."""
    node = definition.node
    if isinstance(node, ast.FunctionDef):
        return _keywords(node, definition.file)
    if not isinstance(node, ast.ClassDef):
        raise SpecError(f"{definition.name} is neither a function nor a class")
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and member.name == "__init__":
            inputs = [
                _parameter(arg.arg, None, None, definition.file) for arg in member.args.args[1:]
            ]
            return {each.name: each for each in inputs} | _keywords(member, definition.file)
    found: dict[str, Parameter] = {}
    for base in node.bases:
        parent = definition.file.resolve_all(ast.unparse(base))
        if parent and isinstance(parent[0], Definition):
            found |= parameters_of(parent[0])
    for member in node.body if node.decorator_list else []:
        match member:
            case ast.AnnAssign(target=ast.Name(id=name)) if not isinstance(member.value, ast.Call):
                found[name] = _parameter(name, member.annotation, member.value, definition.file)
    return found


def _keywords(function: ast.FunctionDef, file: SourceFile) -> dict[str, Parameter]:
    pairs = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    return {arg.arg: _parameter(arg.arg, arg.annotation, default, file) for arg, default in pairs}


def _parameter(
    name: str, annotation: ast.expr | None, default: ast.expr | None, file: SourceFile
) -> Parameter:
    try:
        value = REQUIRED if default is None else _constant(default)
    except (ValueError, ZeroDivisionError):
        raise SpecError(f"in {file.path.name}, the default of {name} is not a literal") from None
    return Parameter(name, ast.unparse(annotation) if annotation else "object", value, file)


def _constant(node: ast.expr) -> Any:
    match node:
        case ast.Attribute(value=ast.Name(id="math"), attr="inf"):
            return math.inf
        case ast.BinOp(left=left, op=ast.Div(), right=right):
            return _constant(left) / _constant(right)
    return ast.literal_eval(node)
