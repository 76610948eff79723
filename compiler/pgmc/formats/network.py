"""Construction and validation of a Bayesian network, shared by the readers of named formats."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from pgmc.formats.reading import ModelFile, clip_round_off, is_stochastic
from pgmc.ir import find_cycle
from pgmc.ir.naming import format_head, format_name, make_unique_name
from pgmc_engine.definition import CausalIndependence, Definition, FactorTemplate, Ref, Table
from pgmc_runtime import Model, TooLarge
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import format_list, format_suggestion, format_value, pluralize, truncate
from pgmc_runtime.nodes import Domain, Node, Param, State
lazy from pgmc_engine.model import make_model

# A row this close to 1 is kept as written: dividing would turn 0.1 into 0.10000000000000002.
_SUM_TOLERANCE = 1e-15
_DECIMAL_COMMAS = re.compile(r"\d,\d+(?:\s+|,\s+)\d+,\d")
_NUMBER = re.compile(r"-?[0-9]{1,15}(\.[0-9]+)?")


class Variable(NamedTuple):
    """A declared node. `state_indices` is keyed by each state's text in the file."""

    ref: Ref
    domain: Domain
    state_indices: Mapping[str, int]
    offset: int


class CptHeader(NamedTuple):
    """The name, location and axes of a CPT. `scope` and `shape` end with the child."""

    name: str
    scope: tuple[Variable, ...]
    shape: tuple[int, ...]
    offset: int

    def format_row(self, row_index: int) -> str:
        """Describe a row for a message. The last parent varies fastest."""
        key = zip(self.scope, np.unravel_index(row_index, self.shape[:-1]))
        parents = format_list(f"{v.ref.node}={list(v.state_indices)[k]}" for v, k in key)
        return f"the row of {self.name}{f' for {parents}' * bool(parents)}"


class NetworkBuilder:
    """Call `declare_node` for every node, then add each CPT, then call `build`.

    A method that returns None instead of a value has recorded an error in `file`.
    """

    def __init__(self, file: ModelFile) -> None:
        self.file = file
        self.variables: dict[str, Variable] = {}  # this and the next two are keyed by file name
        self._invalid_nodes: set[str] = set()  # already reported, so their uses are not errors
        self._parents: dict[str, tuple[Sequence[str], int]] = {}
        self._domains: dict[tuple[str, ...], tuple[Domain, dict[str, int]]] = {}
        self._node_names: set[str] = set()
        self._table_names: Counter[str] = Counter()
        self._table_cache: dict[tuple[object, ...], Floats] = {}
        self._zero_rows: list[tuple[CptHeader, Ints]] = []
        self._params: list[Param] = []
        self._templates: list[FactorTemplate] = []

    def declare_node(
        self,
        name: str,
        states: Sequence[str],
        offset: int,
        original_name: str = "",
        original_states: Mapping[str, str] = {},
    ) -> None:
        """Declare a node. The `original_` arguments restore names that a pgmc writer changed."""
        texts = tuple(map(original_states.get, states, states) if original_states else states)
        original_name = original_name or name
        if name in self.variables or original_name in self._node_names:
            self.reject_node(name, "is declared twice", offset)
        elif not name or not states:
            self.reject_node(name, "has no states" if name else "has no name", offset)
        elif len(set(texts)) < len(texts):
            self.reject_node(name, f"has the state {format_value(get_mode(texts))} twice", offset)
        else:
            if (key := (*states, *texts)) not in self._domains:
                indices = {text: index for index, text in enumerate(states)}
                self._domains[key] = Domain(_parse_states(texts)), indices
            self.variables[name] = Variable(Ref(original_name), *self._domains[key], offset)
            self._node_names.add(original_name)

    def reject_node(self, name: str, defect: str, offset: int, hint: str | None = None) -> None:
        self._invalid_nodes.add(name)
        self.file.add_error(f"the node {format_value(name)} {defect}", offset, name, hint)

    def reject_kind(self, name: str, kind: str, offset: int) -> None:
        hint = "only discrete chance nodes can be read from a model file"
        self.reject_node(name, f"is of the kind {format_value(kind)}", offset, hint)

    def begin_cpt(self, children: list[str], parents: list[str], offset: int) -> CptHeader | None:
        """Resolve the node names in the header of a CPT."""
        add_error = self.file.add_error
        if len(children) != 1:
            self._invalid_nodes.update(children)
            add_error(f"this table is for {len(children)} nodes, and must be for one", offset)
            return None
        *_, child = names = [*parents, *children]
        if child in self._parents and child not in self._invalid_nodes:
            add_error(f"the node {format_value(child)} has a second table", offset, child)
            return None
        self._parents[child] = parents, offset
        unknown = [name for name in names if name not in self.variables]
        for name in unknown:
            if name not in self._invalid_nodes:
                hint = _suggest_name(name, self.variables)
                add_error(f"there is no node {format_value(name)}", offset, name, hint)
        if unknown or not self._invalid_nodes.isdisjoint(names):
            return None
        scope = tuple([self.variables[name] for name in names])
        name = make_table_name("p", [variable.ref.node for variable in scope], self._table_names)
        if len(set(names)) < len(names):
            self._parents[child], duplicate = ((), offset), get_mode(names)
            add_error(f"{name} names {format_value(duplicate)} twice", offset, duplicate)
            return None
        return CptHeader(name, scope, tuple([len(v.state_indices) for v in scope]), offset)

    def find_state_index(self, variable: Variable, state: str, offset: int) -> int | None:
        if state not in variable.state_indices:
            message = f"{format_value(state)} is not a state of {format_value(variable.ref.node)}"
            hint = _suggest_name(state, variable.state_indices)
            self.file.add_error(message, offset, state, hint)
        return variable.state_indices.get(state)

    def add_cpt(self, header: CptHeader, key: Hashable, fill: Callable[[CptRows], None]) -> None:
        """Add the CPT whose rows `fill` supplies.

        Large networks repeat their tables, so `fill` is skipped if an earlier CPT over the same
        domains had an equal `key`, which is usually the table's text.
        """
        self.file.reserve_table(header.shape, header.name, header.offset)
        key = (key, *[id(variable.state_indices) for variable in header.scope])
        if key in self._table_cache:
            self.add_factor(header, self._table_cache[key].copy())
            return
        rows, counts = CptRows(self, header), (len(self.file.diagnostics), len(self._zero_rows))
        fill(rows)
        if len(self.file.diagnostics) == counts[0] and (matrix := rows.assemble()) is not None:
            self.add_factor(header, table := self.normalize_rows(header, matrix))
            if (len(self.file.diagnostics), len(self._zero_rows)) == counts:
                self._table_cache[key] = table

    def normalize_rows(self, header: CptHeader, rows: Floats) -> Floats:
        """Divide each row of a matrix by its sum, and reshape the result to `header.shape`.

        Round-off negatives become 0. An all-zero row becomes uniform, and `build` verifies that
        its parent assignment is impossible.
        """
        if rows.flat[rows.argmin()] < 0 and (rows := clip_round_off(rows)).min() < 0:
            self.reject_row(header, int(rows.min(axis=1).argmin()), "has a negative entry")
            return rows.reshape(header.shape)
        sums = np.einsum("ij->i", rows)
        if np.count_nonzero(is_unnormalized := np.abs(sums - 1) > _SUM_TOLERANCE):
            if sums.max() == np.inf:
                self.reject_row(header, int(sums.argmax()), "has a sum that overflows")
            if not sums.all():
                self._zero_rows.append((header, np.flatnonzero(sums == 0)))
                return self.normalize_rows(header, rows + (sums == 0)[:, None])
            rows = rows / np.where(is_unnormalized, sums, 1)[:, None]
        return rows.reshape(header.shape)

    def reject_row(self, header: CptHeader, row: int, defect: str, hint: str | None = None) -> None:
        self.file.add_error(f"{header.format_row(row)} {defect}", header.offset, hint=hint)

    def add_factor(self, header: CptHeader, values: Floats | CausalIndependence) -> None:
        name, scope = header.name, header.scope
        body = values if isinstance(values, CausalIndependence) else Table(name)
        if isinstance(values, np.ndarray):
            self._params.append(Param(name, values, tuple([v.domain for v in scope]), "p"))
        self._templates.append(FactorTemplate(name, "p", tuple([v.ref for v in scope]), body))

    def build(self) -> Definition:
        """Validate the whole network, and return it or raise `SpecError`."""
        for name, variable in self.variables.items():
            if name not in self._parents and name not in self._invalid_nodes:
                self.reject_node(name, "has no table", variable.offset)
        if cycle := find_cycle({child: parents for child, (parents, _) in self._parents.items()}):
            message = f"the edges form a cycle: {truncate(' -> '.join(cycle), 200)}"
            self.file.add_error(message, self._parents[cycle[0]][1])
        self.file.raise_errors()
        if not self.variables:
            self.file.abort("the file has no nodes", 0)
        nodes = tuple([Node(v.ref.node, v.domain) for v in self.variables.values()])
        definition = Definition(nodes, tuple(self._params), tuple(self._templates))
        if self._zero_rows:
            self._check_zero_rows(make_model(definition))
        return definition

    def _check_zero_rows(self, model: Model) -> None:
        """Reject each zero row whose parent assignment has a positive prior probability."""
        for header, row_indices in self._zero_rows:
            parents = [variable.ref.node for variable in header.scope[:-1]]
            hint = "a row may be all zeros only if its parents' states have probability 0"
            try:
                probs = model.joint(*parents).probs.ravel()[row_indices] if parents else np.ones(1)
            except TooLarge:
                probs, hint = np.ones(1), f"{hint}; this network is too large to verify that"
            if probs.any():
                self.reject_row(header, row_indices[probs.argmax()], "is all zeros", hint)
        self.file.raise_errors()
        names = format_list(dict.fromkeys(header.name for header, _ in self._zero_rows))
        message = f"{self.file.name}: all-zero rows of impossible parent states in {names}"
        warnings.warn(f"{message} are read as uniform, which affects interventions", stacklevel=1)


class CptRows:
    """Collects the rows of one CPT: as one list, by parent states, or as a default row."""

    def __init__(self, network: NetworkBuilder, header: CptHeader) -> None:
        self._network, self._file, self.header = network, network.file, header
        self._row_count = prod(header.shape[:-1])
        self._blocks: list[tuple[Ints, Floats]] = []
        self._is_ordered = False  # whether the only block is the whole table, in row order
        self._default: Floats | None = None

    @property
    def is_complete(self) -> bool:
        """Whether there are enough rows without a default."""
        return sum(len(indices) for indices, _ in self._blocks) >= self._row_count

    def add_rows(self, row_indices: Ints, rows: Floats) -> None:
        """Add `rows`, shape (len(row_indices), state_count). The last parent varies fastest."""
        self._blocks.append((row_indices, rows))
        self._is_ordered = False

    def add_table(
        self, text: str, offset: int, child_slowest: bool = False, reverse_parents: bool = False
    ) -> None:
        """Add all rows from one list. By default the child varies fastest, then the last parent."""
        name, (*parent_sizes, size) = self.header.name, self.header.shape
        if (values := self._read_numbers(text, name, offset, self._row_count * size)) is None:
            return
        rows, transposed = values.reshape(-1, size), values.reshape(size, -1).T
        rows, transposed = (transposed, rows) if child_slowest else (rows, transposed)
        if not is_stochastic(rows) and is_stochastic(transposed):  # normalizing would hide this
            message = f"the rows of {name} sum to 1 only if read in another order"
            order = "slowest" if child_slowest else "fastest"
            self._file.add_error(message, offset, hint=f"in this format, the child varies {order}")
        if reverse_parents:
            rows = rows[np.arange(self._row_count).reshape(parent_sizes[::-1]).T.ravel()]
        self.add_rows(np.arange(self._row_count), rows)
        self._is_ordered = len(self._blocks) == 1

    def add_default(self, text: str, offset: int) -> None:
        label = f"the default row of {self.header.name}"
        if self._default is not None:
            self._file.add_error(f"{label} is given twice", offset)
        self._default = self._read_numbers(text, label, offset, self.header.shape[-1])

    def add_keyed_row(self, parent_states: Sequence[str], text: str, offset: int) -> None:
        name, scope, shape, _ = self.header
        if len(parent_states) != len(scope) - 1:
            actual = pluralize(len(parent_states), "state")
            expected = pluralize(len(scope) - 1, "parent")
            self._file.add_error(f"this row names {actual}; {name} has {expected}", offset)
            return
        index = 0
        for parent, size, state in zip(scope, shape, parent_states):
            index = index * size + (self._network.find_state_index(parent, state, offset) or 0)
        values = self._read_numbers(text, f"this row of {name}", offset, shape[-1])
        if values is not None:
            self.add_rows(np.array([index]), values[None])

    def _read_numbers(self, text: str, label: str, offset: int, count: int) -> Floats | None:
        if "," in text and "." not in text and _DECIMAL_COMMAS.search(text):
            self._file.add_error(f"{label} has decimal commas", offset, hint="write 0.5, not 0,5")
            return None
        return self._file.read_numbers(text, label, offset, count)

    def assemble(self) -> Floats | None:
        """Return the matrix of all rows, or None if a row is missing or repeated."""
        if self._is_ordered:
            return np.ascontiguousarray(self._blocks[0][1])
        matrix = np.empty((self._row_count, self.header.shape[-1]))
        if self._default is not None:
            matrix[:] = self._default
        for indices, rows in self._blocks:
            matrix[indices] = rows
        indices = np.concatenate([np.empty(0, np.intp), *[block[0] for block in self._blocks]])
        counts = np.bincount(indices, minlength=self._row_count)
        distinct_count = np.count_nonzero(counts)
        if distinct_count < len(indices):
            self._network.reject_row(self.header, int(counts.argmax()), "is given twice")
        elif distinct_count < self._row_count and self._default is None:
            defect = f"is missing; the table has {distinct_count:,} of {self._row_count:,} rows"
            self._network.reject_row(self.header, int(counts.argmin()), defect)
        else:
            return matrix
        return None


def make_table_name(kind: str, node_names: Sequence[str], name_counts: Counter[str]) -> str:
    """Return a table's param name, numbered if it is already in `name_counts`."""
    return make_unique_name(format_head(kind, list(map(format_name, node_names))), name_counts)


def get_mode[T](items: Sequence[T]) -> T:
    """Return the most frequent item."""
    return Counter(items).most_common(1)[0][0]


def _suggest_name(name: str, candidates: Mapping[str, object]) -> str | None:
    # The search time is proportional to this product.
    is_affordable = 0 < len(candidates) * len(name) < 100_000
    return format_suggestion(name, candidates) if is_affordable else None


def _parse_states(texts: tuple[str, ...]) -> tuple[State, ...]:
    """Return numbers if each text is exactly how its number prints, and otherwise the texts."""
    if not all(map(_NUMBER.fullmatch, texts)):
        return texts
    numbers = tuple(float(text) if "." in text else int(text) for text in texts)
    is_lossless = tuple(map(str, numbers)) == texts and len(set(numbers)) == len(texts)
    return numbers if is_lossless else texts
