"""Node names as arguments and in results."""

from collections.abc import Iterable, Iterator
from functools import lru_cache

from pgmc.ir.naming import format_name

type Names = str | Iterable[str]
type NameTuple = tuple[str, ...]
type NameSets = tuple[NameTuple, NameTuple, NameTuple]  # left, right and given


class NodeSet(frozenset[str]):
    """A frozen set of names that iterates, and prints, in insertion order."""

    _order: tuple[str, ...]

    def __new__(cls, names: Iterable[str] = ()) -> NodeSet:
        order = tuple(dict.fromkeys(names))
        self = super().__new__(cls, order)
        self._order = order
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._order)

    def __repr__(self) -> str:
        return "{" + ", ".join(map(repr, self)) + "}" if self else "set()"


def to_tuple(names: Names | None) -> NameTuple:
    return (names,) if isinstance(names, str) else () if names is None else tuple(names)


def to_name_sets(left: Names, right: Names, given: Names | None) -> NameSets:
    """Apply `to_tuple` three times, inline, as a call is a noticeable part of a query."""
    return (
        (left,) if isinstance(left, str) else tuple(left),
        (right,) if isinstance(right, str) else tuple(right),
        (given,) if isinstance(given, str) else () if given is None else tuple(given),
    )


def escape_controls(text: object) -> str:
    """Return `text` on one line, with each control character as an escape sequence."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


@lru_cache(maxsize=4096)
def format_element(name: str) -> str:
    """Return a node or element in spec syntax: the node in backticks unless it is an identifier."""
    base, bracket, rest = name.partition("[") if name.endswith("]") else (name, "", "")
    return format_name(base) + escape_controls(bracket + rest)


def format_names(names: Iterable[str], omitted: int = 0) -> str:
    return ", ".join(map(format_element, names)) + (f" and {omitted:,} more" if omitted else "")


def format_set(names: Iterable[str]) -> str:
    return "{" + format_names(names) + "}"


def format_statement(left: str, right: str, given: str) -> str:
    """Return a conditional independence in the syntax of `assert`."""
    return f"{left} _||_ {right}" + (f" | {given}" if given else "")
