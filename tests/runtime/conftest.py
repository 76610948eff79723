"""Fixtures that load a spec as a module of each kind of build."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest

import pgmc
from pgmc_runtime import engine_loader

BUILD_OPTIONS = {
    "numpy": {},
    "numba": {"target": "numba"},
    "runtime_only": {},  # the default build, where the engine is not installed
    "minimal": {"minimal": True},
    "standalone": {"standalone": True},
}


@cache
def render_source(text, **options):
    return pgmc.parse(text).source(**options)


@cache
def compile_source(source):
    return compile(source, "<generated module>", "exec")


def block_import(name):
    raise ImportError(name)


@pytest.fixture(params=BUILD_OPTIONS)
def build_kind(request):
    if request.param == "numba" and not find_spec("numba"):
        pytest.skip("numba is not installed")
    return request.param


@pytest.fixture
def render_module(build_kind):
    """Return a function from a spec's text to the source of its module."""
    return lambda text: render_source(text, **BUILD_OPTIONS[build_kind])


@pytest.fixture
def load_module(build_kind, render_module, monkeypatch):
    """Return a function from a spec's text to a newly executed module."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))

    def load(text):
        monkeypatch.setattr(engine_loader, "import_module", import_module)
        code = compile_source(render_module(text))
        if build_kind == "runtime_only":
            monkeypatch.setattr(engine_loader, "import_module", block_import)
        # Standalone modules of one name share their embedded package, which is slow to import.
        module = ModuleType(f"generated_{build_kind}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(code, vars(module))
        return module

    return load
