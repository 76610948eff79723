"""The identifiers of a generated module."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

_MAX_LENGTH = 40
# What generated functions read besides their arguments.
_KERNELS = "np lookup stack choose sigmoid log_sigmoid index_states params read check contract"
_RESERVED = frozenset([*keyword.kwlist, *vars(builtins), *_KERNELS.split(), "message"])
_TEMPORARY = re.compile(r"[mr]\d+")  # the planner's intermediate arrays


def escape_comment(text: str) -> str:
    """Return `text` in a form that is safe after a `#`."""
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)


class Identifiers:
    """Makes distinct identifiers, each of which keeps as much of a user's name as Python allows."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._used, self._counts = set(reserved), dict[str, int]()

    def make(self, name: str) -> str:
        """Return a new identifier for `name`."""
        if not (name.isascii() and name.isidentifier()):
            # Python compares identifiers in this normal form.
            name = unicodedata.normalize("NFKC", name)
            name = "".join(char if f"_{char}".isidentifier() else "_" for char in name)
        stem = unicodedata.normalize("NFKC", re.sub("_+", "_", name)[:_MAX_LENGTH].strip("_"))
        identifier = stem = stem if stem.isidentifier() else f"x{stem}"
        while (
            identifier in self._used or identifier in _RESERVED or _TEMPORARY.fullmatch(identifier)
        ):
            self._counts[stem] = self._counts.get(stem, 1) + 1
            identifier = f"{stem}_{self._counts[stem]}"
        self._used.add(identifier)
        return identifier
