"""Imports the engine, which the runtime needs only for some queries."""

from importlib import import_module
from typing import Any

from pgmc_runtime.errors import EngineUnavailable


def import_engine(module: str) -> Any:
    """Return a module of `pgmc_engine`, such as "dispatch", or raise `EngineUnavailable`."""
    # A standalone module embeds both packages side by side, under a prefix of its own.
    package = f"{__name__.rpartition('pgmc_runtime')[0]}pgmc_engine"
    try:
        import_module(package)
    except ImportError:
        raise EngineUnavailable from None
    return import_module(f"{package}.{module}")
