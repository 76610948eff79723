"""Values as Python source. Users' text only ever appears as `repr` writes it."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pgmc.emit.formulas import format_number
from pgmc.emit.layout import LINE_WIDTH, fill_lines
from pgmc.emit.names import Identifiers
from pgmc_runtime.nodes import Domain, Node, Param
from pgmc_runtime.program import MarginalsPlan, ModuleCode, Program

_MAX_READABLE_SIZE = 1000  # of one array; larger ones load many times faster as base64
_MAX_READABLE_TOTAL = 30_000
_BASE64_LINE_LENGTH = 240
_KEYWORD_RECORDS = (MarginalsPlan, ModuleCode, Program)  # their fields are unclear without names


class Source(NamedTuple):
    """Python source to write as it is or, with `arguments`, as a call."""

    text: str
    arguments: Sequence[Any] | None = None


class _Group(NamedTuple):
    """Items between brackets, which go on one line if they fit."""

    opening: str
    items: Sequence[_Group | str]
    closing: str
    flat: str


def _make_group(opening: str, items: Sequence[_Group | str], closing: str) -> _Group:
    inside = ", ".join([item if isinstance(item, str) else item.flat for item in items])
    is_singleton = opening[-2:] in ("(", "=(", " (") and len(items) == 1
    return _Group(opening, items, closing, f"{opening}{inside}{',' * is_singleton}{closing}")


def _lay_out(part: _Group | str, indent: int) -> str:
    if isinstance(part, str):
        return part
    if indent + len(part.flat) < LINE_WIDTH - 8 or indent > LINE_WIDTH // 2:
        return part.flat
    words = [item for item in part.items if isinstance(item, str)]
    if len(words) == len(part.items):
        lines = fill_lines(words, indent + 4)
    else:
        lines = [_lay_out(item, indent + 4) + "," for item in part.items]
    margin = "\n" + " " * indent
    return part.opening + "".join(f"{margin}    {line}" for line in lines) + margin + part.closing


class Literals:
    """Writes values, and notes the names that they need.

    Attributes:
        names: The classes and functions that the source so far reads.
        constants: The statements that define domains, and the arrays that functions read.
    """

    def __init__(self, identifiers: Identifiers) -> None:
        self.names, self.constants = set[str](), list[str]()
        self._identifiers, self._known, self._readable_size = identifiers, dict[Any, str](), 0
        self._domains: dict[int, tuple[Domain, str]] = {}  # by id: a long one is slow to compare
        self._owner = ""  # the node or param that is being written

    def format(self, value: Any, indent: int = 0) -> str:
        """Return source for `value`, whose lines after the first have this `indent`."""
        self._owner = value.name if isinstance(value, Node | Param) else ""
        return _lay_out(self._convert(value), indent)

    def add_constant(self, value: Any, name: str, comments: Sequence[str] | None = None) -> str:
        """Return the identifier of a new constant or, without `comments`, of an equal array."""
        is_array = isinstance(value, np.ndarray)
        key = (value.dtype, value.shape, value.tobytes()) if is_array else object()
        if key not in self._known or comments is not None:
            self._known[key] = self._define(name, self._convert(value), comments or ())
        return self._known[key]

    def _define(self, name: str, value: _Group | str, comments: Sequence[str] = ()) -> str:
        prefix = f"{(identifier := self._identifiers.make(name.upper()))} = "
        if isinstance(value, str):
            value = prefix + value
        else:
            value = value._replace(opening=prefix + value.opening, flat=prefix + value.flat)
        self.constants.append("".join(f"# {line}\n" for line in comments) + _lay_out(value, 0))
        return identifier

    def _convert(self, value: Any, prefix: str = "") -> _Group | str:
        if value is None or type(value) in (str, int, bool):  # by far the most common
            return prefix + repr(value)
        if isinstance(value, Source):
            if value.arguments is None:
                return prefix + value.text
            self.names.add(value.text)
            items = [*map(self._convert, value.arguments)]
            return _make_group(f"{prefix}{value.text}(", items, ")")
        if isinstance(value, Domain):
            return prefix + self._add_domain(value)
        if isinstance(value, np.ndarray):
            return self._convert_array(value, prefix)
        if hasattr(value, "_fields"):
            return self._convert_record(value, prefix)
        if isinstance(value, tuple | list):
            if set(map(type, value)) <= {str, int} and len(flat := repr(value)) < 50:
                return prefix + flat
            opening, closing = "()" if isinstance(value, tuple) else "[]"
            return _make_group(prefix + opening, [*map(self._convert, value)], closing)
        if isinstance(value, dict):
            items = [self._convert(item, f"{key!r}: ") for key, item in value.items()]
            return _make_group(prefix + "{", items, "}")
        if isinstance(value, range):
            return prefix + repr(value).replace("(0, ", "(", value.step == 1)
        return prefix + (repr(str(value)) if isinstance(value, str) else format_number(value))

    def _convert_record(self, value: Any, prefix: str) -> _Group:
        name, defaults = type(value).__name__, value._field_defaults
        keywords = value._fields if isinstance(value, _KEYWORD_RECORDS) else defaults
        self.names.add(name)
        items = [
            self._convert(item, f"{field}=" if field in keywords else "")
            for field, item in zip(value._fields, value)
            if field not in defaults
            or type(item) is not type(defaults[field])
            or item != defaults[field]
        ]
        return _make_group(f"{prefix}{name}(", items, ")")

    def _add_domain(self, domain: Domain) -> str:
        if id(domain) not in self._domains:
            if (key := repr(domain)) not in self._known:
                is_binary = key == repr(Domain(range(2)))
                stem = "BINARY" if is_binary else f"STATES_OF_{domain.name or self._owner}"
                self._known[key] = self._define(stem, self._convert_record(domain, ""))
            self._domains[id(domain)] = domain, self._known[key]
        return self._domains[id(domain)][1]

    def _convert_array(self, array: np.ndarray[Any, Any], prefix: str) -> _Group:
        array = array.astype("<f8" if array.dtype.kind == "f" else "<i8")
        if 0 < array.size <= min(_MAX_READABLE_SIZE, _MAX_READABLE_TOTAL - self._readable_size):
            self._readable_size += array.size
            rows = _convert_rows(array.tolist(), array.ndim)
            return _make_group(f"{prefix}np.array(", [rows], ")")
        self.names.add("unpack")
        text = b64encode(array.tobytes(), wrapcol=_BASE64_LINE_LENGTH).decode()
        items = [repr(array.shape), repr(array.dtype.kind), f'"""\n{text}"""']
        return _make_group(f"{prefix}unpack(", items, ")")


def _convert_rows(rows: Any, rank: int) -> _Group | str:
    """Return nested lists of numbers as a group."""
    if rank > 1:
        return _make_group("[", [_convert_rows(row, rank - 1) for row in rows], "]")
    flat = repr(rows).replace("inf", "np.inf").replace("nan", "np.nan")
    return _Group("[", flat[1:-1].split(", "), "]", flat) if rank else flat
