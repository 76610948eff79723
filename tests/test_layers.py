"""The dependencies and sizes of the packages. import-linter checks their layers."""

import ast
import inspect
import subprocess
import sys
import tokenize
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import grimp
import pytest

from pgmc_runtime import Case

RUNTIME_DIRECTORY = Path(__file__).parent.parent / "runtime"
MAX_RUNTIME_LINES = 2000
PACKAGES = ("pgmc", "pgmc_engine", "pgmc_runtime")
IGNORED_TOKENS = {
    tokenize.COMMENT,
    tokenize.DEDENT,
    tokenize.ENDMARKER,
    tokenize.INDENT,
    tokenize.NEWLINE,
    tokenize.NL,
}


@pytest.fixture(scope="module")
def imports():
    """Module -> the modules and external packages that it imports, lazily or not."""
    graph = grimp.build_graph(
        *PACKAGES,
        include_external_packages=True,
        exclude_type_checking_imports=True,
        cache_dir=None,
    )
    modules = sorted(name for name in graph.modules if name.split(".")[0] in PACKAGES)
    return {
        name: graph.find_modules_directly_imported_by(name)
        for name in modules
        if not name.endswith("__main__")
    }


def count_code_lines(path):
    """Count the lines that are not docstrings, comments or blank."""
    with tokenize.open(path) as file:
        tokens = [
            t for t in tokenize.generate_tokens(file.readline) if t.type not in IGNORED_TOKENS
        ]
    lines = {line for token in tokens for line in range(token.start[0], token.end[0] + 1)}
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            lines -= set(range(node.body[0].lineno, node.body[0].end_lineno + 1))
    return len(lines)


def list_functions(module):
    """Yield the functions and methods that `module` defines. This resolves its lazy imports."""
    for _, member in inspect.getmembers(module, callable):
        if getattr(member, "__module__", None) == module.__name__:
            members = vars(member).values() if inspect.isclass(member) else [member]
            yield from filter(inspect.isfunction, members)


def test_runtime_is_within_its_line_budget():
    assert 0 < sum(map(count_code_lines, RUNTIME_DIRECTORY.rglob("*.py"))) <= MAX_RUNTIME_LINES


def test_modules_have_no_import_cycle(imports):
    assert set(TopologicalSorter(imports).static_order()) >= imports.keys()


def test_runtime_and_engine_import_numpy_alone(imports):
    for module, imported in imports.items():
        if module.split(".")[0] != "pgmc":
            external = {name.split(".")[0] for name in imported} - sys.stdlib_module_names
            optional = {"numba", "llvmlite"} if ".numba" in module else set()
            assert external <= {"numpy", "pgmc_runtime", "pgmc_engine"} | optional, module


def test_lazy_imports_and_annotations_resolve(imports):
    """Neither is evaluated until it is used, so a mistake would otherwise go unnoticed."""
    pytest.importorskip("numba")
    pytest.importorskip("dask")
    errors, returns_engine_type = [], (Case.joint, Case.stream)
    for module in map(import_module, imports):
        for function in set(list_functions(module)).difference(returns_engine_type):
            try:
                inspect.signature(function)
            except (NameError, TypeError) as error:
                errors.append(f"{function.__module__}.{function.__qualname__}: {error}")
    assert errors == []


def test_help_needs_no_extras_where_the_import_needs_none(imports):
    code = """if True:
        import importlib, inspect, sys
        sys.modules.update(numba=None, llvmlite=None, dask=None, distributed=None)
        for name in sys.argv[1:]:
            try:
                module = importlib.import_module(name)
            except ImportError:
                continue
            inspect.getmembers(module)
            print(name)
    """
    names = [name for name in imports if ".backends.numba" not in name]
    listed = subprocess.check_output([sys.executable, "-c", code, *names], text=True).split()
    assert {"pgmc.learn", "pgmc.data.cluster", "pgmc_engine.temporal.schedule"} <= set(listed)
