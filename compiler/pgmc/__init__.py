"""A compiler from probabilistic graphical models to numpy modules.

`read` and `parse` return a `Spec`, which can be compiled, fitted, analysed and converted.
"""

from pgmc.version import __version__ as __version__

# Lazy, so that the command handles Ctrl-C before numpy is imported.
lazy from pgmc.diagnostics import SpecError
lazy from pgmc.spec import Spec, parse, read

__all__ = ["Spec", "SpecError", "parse", "read"]
