"""Python files read as lists of top-level definitions. They are parsed, never imported."""

import ast
import symtable
import sys
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from advgen import templates
from advgen.ontology.findings import SpecError

BLOCKS_FOLDER = Path(templates.__file__).resolve().parent / "blocks"
BLOCKS_PACKAGE = "advgen.templates.blocks."


@dataclass(frozen=True, order=True)
class Import:
    module: str
    name: str = ""  # empty for `import module`
    alias: str = ""


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    node: ast.stmt
    file: "SourceFile"

    @cached_property
    def source(self) -> str:
        """Sliced from the file, because unparsing would drop the comments."""
        first = min(each.lineno for each in [self.node, *getattr(self.node, "decorator_list", [])])
        return "\n".join(self.file.lines[first - 1 : self.node.end_lineno])

    @cached_property
    def uses(self) -> "list[Definition | Import]":
        return self.file.resolve_all(self.source)

    @cached_property
    def prerequisites(self) -> "list[Definition | Import]":
        """What has to exist already when Python reaches this definition."""
        return self.file.resolve_all("\n".join(map(ast.unparse, _evaluated_at_once(self.node))))


def _evaluated_at_once(node: ast.stmt) -> list[ast.AST]:
    """All but annotations, which a generated module postpones, and the bodies of functions."""
    match node:
        case ast.FunctionDef(decorator_list=decorators, args=args):
            return [*decorators, *args.defaults, *filter(None, args.kw_defaults)]
        case ast.ClassDef(decorator_list=decorators, bases=bases, body=body):
            return [
                *decorators,
                *bases,
                *(e for member in body for e in _evaluated_at_once(member)),
            ]
        case ast.Assign(value=value) | ast.AnnAssign(value=value):
            return [value] if value else []
    return [node]


class SourceFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_extension = not path.is_relative_to(BLOCKS_FOLDER)
        try:
            text = path.read_text(encoding="utf-8-sig")
            body = ast.parse(text).body
        except (OSError, SyntaxError, UnicodeDecodeError) as error:
            raise SpecError(f"cannot read the blocks in {path}: {error}") from error
        self.lines = text.split("\n")
        self.names: dict[str, Definition | Import] = {}
        for node in body:
            self.names |= self._declared(node)

    def _declared(self, node: ast.stmt) -> dict[str, Definition | Import]:
        match node:
            case ast.Import(names=names):
                return {
                    each.asname or each.name.partition(".")[0]: Import(
                        each.name, "", each.asname or ""
                    )
                    for each in names
                }
            case ast.ImportFrom(module=module, names=names, level=level):
                module = "." * level + (module or "")
                return {e.asname or e.name: Import(module, e.name, e.asname or "") for e in names}
            case (
                ast.FunctionDef(name=name)
                | ast.ClassDef(name=name)
                | ast.Assign(targets=[ast.Name(id=name)])
                | ast.AnnAssign(target=ast.Name(id=name))
            ):
                return {name: Definition(name, node, self)}
        return {}

    def resolve(self, name: str) -> Definition | Import:
        """What a global name means, with imports of other blocks followed to their definition."""
        if name not in self.names:
            raise SpecError(f"{self.path.name} does not define {name}")
        found = self.names[name]
        if isinstance(found, Definition):
            return found
        if found.module.startswith(BLOCKS_PACKAGE) and found.name and not found.alias:
            stem = found.module.removeprefix(BLOCKS_PACKAGE).replace(".", "/")
            return source_file(BLOCKS_FOLDER / f"{stem}.py").resolve(found.name)
        if found.module.partition(".")[0] not in {"torch", *sys.stdlib_module_names}:
            raise SpecError(
                f"{self.path.name} takes {name} from {found.module}, but a generated module stands"
                " alone: blocks may import torch, the standard library, and by name other blocks"
            )
        return found

    def resolve_all(self, source: str) -> list[Definition | Import]:
        """The meanings of the globals that some source of this file refers to."""
        used = _globals_of(symtable.symtable(source, self.path.name, "exec"))
        return [self.resolve(name) for name in sorted(used & self.names.keys())]


def _globals_of(table: symtable.SymbolTable) -> set[str]:
    own = {
        each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()
    }
    return own.union(*map(_globals_of, table.get_children()))


@lru_cache(maxsize=256)
def _source_file(path: Path, modified: int) -> SourceFile:
    return SourceFile(path)


def source_file(path: Path) -> SourceFile:
    return _source_file(path, path.stat().st_mtime_ns if path.exists() else 0)


def definition(reference: str, folder: Path = BLOCKS_FOLDER) -> Definition:
    """The definition that `file.py:name` refers to."""
    file, _, name = reference.rpartition(":")
    found = source_file(folder / file).resolve(name)
    if isinstance(found, Import):
        raise SpecError(f"{file} imports {name}, but does not define it")
    return found
