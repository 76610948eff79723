"""The intermediate representation (IR), which every front end produces and later stages read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from pgmc.diagnostics import Source, Span
from pgmc_engine.definition import Definition

MAX_TABLE_SIZE = 1 << 26  # elements of a dense table: 512 MiB
MAX_AXES = 56  # numpy allows 64, and the runtime adds its own


@dataclass(frozen=True)
class Assertion:
    """`assert left _||_ right | given`. Names are as callers write them: `a`, `s[3,4]`, `y[2]`."""

    left: tuple[str, ...]
    right: tuple[str, ...]
    given: tuple[str, ...]
    independent: bool  # False for `assert not`
    span: Span = field(compare=False)


@dataclass(frozen=True)
class Query:
    """`query targets | given`: an evidence pattern to plan at build time."""

    targets: tuple[str, ...]
    given: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class IR:
    """A checked model.

    Attributes:
        name: The file's stem, or "model".
        definition: The model itself, which a generated module carries as data.
        source: The text of a `.pgm` spec; None for other formats.
        const: The const overrides that the spec was read with.
        value_spans: Location of the value of each param and table. Implied tables have none.
        domain_spans: Location of the `...` of each open domain; empty if it shares a later one.
        const_spans: Location of the value of each const.
        load_spans: The name of each loaded file, and the location of the expression that gives it.
        path: The model file, if it is not a spec.
        data_paths: The data files that the model was fitted to.
    """

    name: str
    definition: Definition
    assertions: tuple[Assertion, ...] = ()
    queries: tuple[Query, ...] = ()
    source: Source | None = None
    const: Mapping[str, object] = field(default_factory=dict)
    value_spans: Mapping[str, Span] = field(default_factory=dict)
    domain_spans: Mapping[str, Span] = field(default_factory=dict)
    const_spans: Mapping[str, Span] = field(default_factory=dict)
    load_spans: tuple[tuple[str, Span], ...] = ()
    path: Path | None = None
    data_paths: tuple[Path, ...] = ()


def find_cycle[Vertex](parents: Mapping[Vertex, Iterable[Vertex]]) -> list[Vertex]:
    """Return a directed cycle with its first vertex repeated at the end, or an empty list."""
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as error:
        return list(error.args[1])
    return []
