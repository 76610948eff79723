"""Pickles a module's generated functions by value, so that unpickling does not need the module."""

import marshal
import sys
from collections.abc import Iterator
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pgmc_engine.factors import causal_independence, distributions, kernels
from pgmc_runtime.program import ModuleCode

_PACKAGE_PREFIX = __name__.rpartition("pgmc_engine")[0] + "pgmc_"
_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"  # bytecode depends on it


def make_portable(code: ModuleCode) -> ModuleCode:
    """Return a copy of `code` that pickles without reference to the module that defined it."""
    assert code.describe_templates is not None
    converter = _Converter()
    templates = converter.convert(tuple(code.describe_templates()))
    programs = converter.convert(tuple(code.programs))
    return code._replace(describe_templates=templates.__iter__, programs=programs)


class _Deferred:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Converter:
    def __init__(self) -> None:
        self._functions: dict[FunctionType, _Deferred] = {}

    def convert(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            items = [self.convert(item) for item in value]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, ModuleType):
            return _Deferred(import_module, value.__name__)
        is_code = isinstance(value, FunctionType | type)
        if not is_code or value.__module__.startswith(_PACKAGE_PREFIX):
            return value
        for module in (causal_independence, distributions, kernels):
            if original := getattr(module, value.__name__, None):  # `value` is a linked copy
                return original
        if isinstance(value, FunctionType) and value not in self._functions:
            names = value.__globals__.keys() & set(_list_names(value.__code__))
            namespace = {name: self.convert(value.__globals__[name]) for name in sorted(names)}
            code = marshal.dumps(value.__code__)
            self._functions[value] = _Deferred(_load_function, code, namespace, _VERSION)
        return self._functions.get(value, value)


def _list_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _list_names(constant) if isinstance(constant, CodeType) else ()


def _load_function(code: bytes, namespace: dict[str, Any], version: str) -> FunctionType:
    if version != _VERSION:
        raise ImportError(f"this model was pickled by Python {version}; pickle it with {_VERSION}")
    return FunctionType(marshal.loads(code), {**namespace, "__name__": "<unpickled model>"})
