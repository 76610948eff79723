"""Copies definitions from the runtime's and the engine's source into a generated module."""

import ast
from collections.abc import Collection, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

type Symbol = tuple[str, str]  # a module, and a top-level name in it


class _Statement(NamedTuple):
    position: int
    source: str  # with its decorators, and the comments directly above it
    reads: frozenset[str]


class _Module(NamedTuple):
    statements: dict[str, list[_Statement]]  # by each name that they define
    imports: dict[str, tuple[str, str]]  # name -> its module, and a statement that imports it


class LinkedCode(NamedTuple):
    """`definitions` may be run in order, after `imports`."""

    imports: list[str]
    external: set[Symbol]  # of pgmc, but not to be copied
    definitions: list[str]
    names: set[str]  # all that these bind


@cache
def _parse_module(name: str) -> _Module:
    spec = find_spec(name)
    assert spec and spec.origin, name
    text = Path(spec.origin).read_text("utf-8")
    lines, module = text.splitlines(), _Module({}, {})
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                origin = node.module or "" if isinstance(node, ast.ImportFrom) else alias.name
                single = type(node)(**{**vars(node), "names": [alias]})
                module.imports[alias.asname or alias.name] = origin, ast.unparse(single)
            continue
        first = min([node.lineno, *(d.lineno for d in getattr(node, "decorator_list", ()))]) - 1
        while lines[first - 1].startswith("#"):
            first -= 1
        names = [child for child in ast.walk(node) if isinstance(child, ast.Name)]
        source = "\n".join(lines[first : node.end_lineno])
        statement = _Statement(first, source, frozenset(child.id for child in names))
        defined = {child.id for child in names if type(child.ctx) is ast.Store}
        defined = {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else defined
        for defined_name in defined:
            module.statements.setdefault(defined_name, []).append(statement)
    return module


def link(
    roots: Iterable[Symbol], packages: Collection[str], omitted: Collection[str] = ()
) -> LinkedCode:
    """Return the definitions of `roots`, and of all that they read, from modules in `packages`.

    A name in `omitted` is the module's own to define.

    Raises:
        AssertionError: Two copied definitions have the same name.
    """
    code, owners = LinkedCode([], set(), [], set()), dict[str, str]()
    used: dict[str, set[_Statement]] = {}
    stack = list(roots)
    while stack:
        origin, name = stack.pop()
        if name in omitted or owners.get(name) == origin:
            continue
        if not origin.startswith(tuple(packages)):
            code.external.add((origin, name))
        elif statements := (module := _parse_module(origin)).statements.get(name):
            assert owners.setdefault(name, origin) == origin, f"{name} is also in {owners[name]}"
            used.setdefault(origin, set()).update(statements)
            known = module.statements.keys() | module.imports.keys()
            stack += [(origin, read) for definer in statements for read in definer.reads & known]
        elif (source := module.imports[name][0]).startswith("pgmc"):
            stack.append((source, name))
        else:
            code.imports.append(module.imports[name][1])
        code.names.add(name)

    def add_module(origin: str) -> None:
        if (statements := used.pop(origin, None)) is not None:
            for imported, _ in _parse_module(origin).imports.values():
                add_module(imported)
            code.definitions.extend(statement.source for statement in sorted(statements))

    for origin in sorted(used):
        add_module(origin)
    code.imports[:] = sorted(set(code.imports) - {"import numpy as np"})
    return code
