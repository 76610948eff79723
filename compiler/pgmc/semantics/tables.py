"""Reads written tables (nested lists, keyed rows and files) into arrays."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pgmc.ir import MAX_TABLE_SIZE
from pgmc.semantics import domains, terms, values
from pgmc.semantics.context import Context
from pgmc.semantics.csv_tables import to_table_literal
from pgmc.semantics.domains import Axes, format_domain, get_shape, parse_state
from pgmc.semantics.errors import AlreadyReported, SemanticError
from pgmc.semantics.expressions import ExpressionLowerer, join_numbers, parse_numbers
from pgmc.semantics.indexing import select_entry
from pgmc.semantics.limits import MAX_NESTING
from pgmc.semantics.resolver import Symbol
from pgmc.semantics.values import ArrayValue, CsvTable, get_axes, get_constant, has_saturated
from pgmc.syntax import ast
from pgmc_engine.factors.expressions import call
from pgmc_engine.factors.formulas import Frame, Term
from pgmc_runtime.arrays import Floats
from pgmc_runtime.errors import pluralize
from pgmc_runtime.nodes import Domain

type Terms = Sequence[Term]

IMPLICIT_TABLE_HINT = "noisy_or, noisy_max and exactly over any, all, max, min or sum need no table"
TABLE_LITERALS = (ast.NumberList, ast.Collection, ast.KeyedTable)
ENTRY_NOUNS = {"p": "a probability", "psi": "a psi", "energy": "an energy", "weight": "a value"}

_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-6, 0.02  # of the sum of a row
_MAX_ERRORS_PER_TABLE = 5
_ELSE = ("else",)


class TableReader:
    """Reads one table.

    The same traversal, in another mode, gives each entry's rounding error or its location, so
    those cost nothing until a row is invalid. An entry that is a formula is stored as an imaginary
    number, its index in `formulas` plus 1, which lets tables of numbers stay plain float arrays.

    Attributes:
        kind: The role of the entries: "p", "psi", "energy" or "weight".
        titles: The name of each axis, for messages.
        states: The state index of each axis in the scope. Without them, entries must be constant.
        has_saturated: Whether float64 has rounded an entry to 0 or nearly 1.
    """

    def __init__(
        self, context: Context, kind: str, axes: Axes, titles: list[str], states: Terms = ()
    ) -> None:
        self.context, self.kind, self.axes, self.titles = context, kind, axes, titles
        self.states, self.shape, self.has_saturated = states, get_shape(axes), False
        self.formulas: list[Term] = []
        self._mode: Literal["values", "saturated", "rounding", "locations"] = "values"
        self._locations: list[ast.Node] = []
        self._is_sparse = bool(axes) and context.env.is_vocabulary(axes[0])

    def read_table(self, node: ast.Expression) -> Floats | Term:
        """Return the checked entries; or, if some are computed, one formula for them all."""
        domains.check_table_size(self.axes, IMPLICIT_TABLE_HINT * (self.kind == "p"))
        if not self._is_sparse and any(a.states is not None and not a.size for a in self.axes):
            raise SemanticError("this has no entries", node)
        cells = self._read_part(node, 0)
        if len(self.formulas) == 1 and not any(cells.strides):
            return self.formulas[0]
        self.context.errors.count_entries(cells.size)
        self._check_entries(node, numbers := np.array(cells.real, np.float64), cells)
        if not self.formulas:
            return numbers
        selector = terms.fold_lookup(cells.imag.astype(np.int64), *self.states)
        return call("choose", selector, terms.fold_lookup(numbers, *self.states), *self.formulas)

    def read_origin(self, node: ast.Expression) -> tuple[str, list[Any]] | None:
        """Return the `ArrayValue.origin` that keeps the `Saturated` entries of a constant table."""
        self._mode = "saturated"
        array: Any = not isinstance(node, TABLE_LITERALS) and lower_table_value(self.context, node)
        if not isinstance(array, ArrayValue):
            array = self.context.to_numeric(self._read_part(node, 0).tolist())
        return array.origin  # type: ignore[no-any-return]

    def _check_entries(self, node: ast.Expression, numbers: Floats, cells: NDArray[Any]) -> None:
        """Report invalid entries and row sums, and normalize the rows of a `p` in place."""
        if self.kind in ("p", "psi"):
            is_valid = (numbers >= 0) & (numbers < np.inf)
        else:
            is_valid = numbers > -np.inf if self.kind == "energy" else ~np.isnan(numbers)
        add_error = self.context.errors.add_error
        if not is_valid.all():
            for index, location in self._locate_errors(node, ~is_valid):
                add_error(f"{ENTRY_NOUNS[self.kind]} cannot be {numbers[index]:g}", location)
            raise AlreadyReported
        if self.kind != "p":
            return
        with np.errstate(over="ignore"):
            sums = numbers.sum(axis=-1, keepdims=True)
        if self.formulas:
            sums[cells.imag.any(axis=-1)] = 1
        if (max_error := (errors := np.abs(sums - 1)).max()) > _MIN_TOLERANCE:
            self._mode = "rounding"
            rounding = self._read_part(node, 0).sum(axis=-1, keepdims=True)
            tolerance = rounding.clip(_MIN_TOLERANCE, _MAX_TOLERANCE)
            if (is_invalid := errors > tolerance + 1e-12).any():
                for index, location in self._locate_errors(node, is_invalid):
                    keys = self._format_keys(index[:-1])
                    row = f"the row for {keys}" if keys else "this row"
                    hint = f"rounding can explain a difference of {tolerance[index]:.2g} at most"
                    add_error(t"{row} sums to {sums[index]:.10g}, not 1", location, hint)
                raise AlreadyReported
        if max_error > 1e-15:  # a row that sums to 1 within float64 precision stays as written
            numbers /= np.where(errors > 1e-15, sums, 1)

    def _locate_errors(self, node: ast.Expression, mask: Any) -> Iterator[tuple[Any, ast.Node]]:
        """Yield the first few indices of `mask`, of entries or rows, that differ in location."""
        self._mode = "locations"
        sources, flat = self._read_part(node, 0).astype(np.int64), np.flatnonzero(mask)
        is_by_row = mask.shape != sources.shape
        keys = (sources[..., :1] if is_by_row else sources).ravel()[flat]
        for first in np.unique(keys, return_index=True)[1][:_MAX_ERRORS_PER_TABLE]:
            index = tuple(map(int, np.unravel_index(flat[first], mask.shape)))
            nodes = [self._locations[i] for i in np.ravel(sources[index[: len(index) - is_by_row]])]
            yield index, ast.Node(min(n.start for n in nodes), max(n.end for n in nodes))

    def _format_keys(self, index: Sequence[int], depth: int = 0) -> str:
        axes = zip(self.titles[depth:], self.axes[depth:], index)
        return ", ".join(f"{title} = {domains.get_state(axis, i)}" for title, axis, i in axes)

    def _read_part(self, node: ast.Expression, depth: int) -> NDArray[Any]:
        """Return the entries that `node` gives for the axes from `depth` on."""
        shape = self.shape[depth:]
        match node:
            case ast.KeyedTable():
                return self._read_keyed(node, depth)
            case ast.NumberList() if len(shape) == 1:
                return self._read_parts([node], depth)[0]  # type: ignore[no-any-return]
            case ast.Collection() if shape and self._is_nested_table(node.items, len(shape)):
                self._check_length(node, len(node.items), depth)
                return self._read_parts(node.items, depth + 1)
            case ast.Name() if shape and self.kind != "weight" and self._is_uniform(node):
                entry = {"p": 1 / shape[-1], "psi": 1.0, "energy": 0.0}[self.kind]
                return self._read_leaf(node, np.broadcast_to(entry, shape))
        if isinstance(value := lower_table_value(self.context, node), CsvTable):
            axes, titles, matcher = self.axes[depth:], self.titles[depth:], self.context.matcher
            return self._read_part(to_table_literal(value, node, axes, titles, matcher), depth)
        self._check_axes(node, value, depth)
        return self._read_computed(node, value, depth)

    def _is_uniform(self, node: ast.Expression) -> bool:
        is_node = self.kind == "p" and "uniform" in self.context.env.nodes  # which is no row
        return ast.is_name(node, "uniform") and (is_node or self.context.is_undeclared(node))

    def _is_nested_table(self, items: ast.Expressions, rank: int) -> bool:
        is_nested = (isinstance(item, TABLE_LITERALS) or self._is_uniform(item) for item in items)
        return ast.Generator not in map(type, items) and (rank == 1 or any(is_nested))

    def _check_length(self, node: ast.Node, length: int, depth: int) -> None:
        if length != self.shape[depth]:
            title, axis = self.titles[depth], self.axes[depth]
            actual = pluralize(length, "entry", "entries")
            message = t"this has {actual}, but {title} needs {axis.size}, for {format_domain(axis)}"
            hint = t"the axes are in the order {', '.join(self.titles)}" if self.titles[1:] else ""
            raise SemanticError(message, node, hint)

    def _read_parts(self, nodes: Sequence[Any], depth: int) -> NDArray[Any]:
        """Stack the entries of `nodes`. Lists of plain numbers are parsed in one call."""
        shape = self.shape[depth:]
        if len(shape) != 1 or {*map(type, nodes)} != {ast.NumberList}:
            return np.stack([self._read_part(node, depth) for node in nodes])
        if {node.text.count(",") for node in nodes} != {shape[0] - 1}:
            for node in nodes:
                self._check_length(node, node.text.count(",") + 1, depth)
        if self._mode == "locations":
            return np.stack([self._read_leaf(node, np.empty(shape)) for node in nodes])
        if self._mode == "rounding":
            return np.reshape([*map(_get_rounding, join_numbers(nodes).split(","))], (-1, *shape))
        return parse_numbers(nodes).reshape(-1, *shape)

    def _read_leaf(self, node: ast.Node, numbers: Floats, is_rounded: bool = False) -> Floats:
        if self._mode in ("values", "saturated"):
            return numbers
        if self._mode == "locations":
            self._locations.append(node)
            return np.broadcast_to(len(self._locations) - 1, numbers.shape)
        if isinstance(node, ast.Number):
            return np.array(_get_rounding(node.text))
        errors = [_get_rounding(repr(n)) if is_rounded else 0.0 for n in numbers.ravel().tolist()]
        return np.reshape(errors, numbers.shape)

    def _check_axes(self, node: ast.Node, value: Term | ArrayValue, depth: int) -> None:
        shape, axes = self.shape[depth:], get_axes(value)
        # A formula of the scope may omit leading axes, because it reads their states itself.
        is_fill = not depth and not axes and self.kind != "p"
        may_omit = is_fill or not terms.reads_only(values.get_term(value), "loop", "param")
        if get_shape(axes) != shape[max(len(shape) - len(axes), 0) * may_omit :]:
            actual = f"an array of shape {list(get_shape(axes))}" if axes else "one number"
            expected = f"the shape {list(shape)}" if shape else "one number"
            hint = t"its axes are {', '.join(self.titles[depth:])}" if shape else ""
            message = f"this is {actual}, but the table needs {expected} here"
            raise SemanticError(message, node, hint)
        for axis, table_axis, title in zip(axes[::-1], self.axes[::-1], self.titles[::-1]):
            if axis.states != range(axis.size) and not domains.have_same_states(axis, table_axis):
                actual, expected = format_domain(axis), format_domain(table_axis)
                raise SemanticError(t"this is over {actual}, but {title} is over {expected}", node)

    def _read_computed(self, node: ast.Node, value: Term | ArrayValue, depth: int) -> NDArray[Any]:
        shape, axes, numbers = self.shape[depth:], get_axes(value), get_constant(value)
        if numbers is not None and has_saturated(value):
            self.has_saturated = True
            if self._mode == "saturated" and not axes:
                return np.broadcast_to(np.array(value, object), shape)
            entry = self._select_entry(value, [call("state", k) for k in range(len(axes))])
            exact = terms.evaluate_entries(terms.to_entry(entry), Frame({}, {}, get_shape(axes)))
            # Entries that float64 cannot hold make the table a formula, where that is allowed.
            numbers = exact[..., 0, 0] if exact is not None else None if self.states else numbers
        if numbers is not None and (depth or axes or self.kind == "p" or not self.states):
            is_rounded = isinstance(value, ArrayValue) and value.is_rounded
            return self._read_leaf(node, np.broadcast_to(np.float64(numbers), shape), is_rounded)
        if not self.states:
            raise SemanticError("this must be known at build time, so it can only use consts", node)
        if self._mode != "values":
            return self._read_leaf(node, np.zeros(shape))
        entry = self._select_entry(value, self.states[len(self.states) - len(axes) :])
        self.formulas.append(terms.to_entry(entry))
        return np.broadcast_to(1j * len(self.formulas), shape)

    def _select_entry(self, value: Any, states: Terms) -> Term:
        for state in states:
            value = select_entry(self.context, value, state)
        return self.context.to_number(value)

    def _read_keyed(self, node: ast.KeyedTable, depth: int) -> NDArray[Any]:
        if depth == len(self.shape):
            raise SemanticError("these are keyed rows, but the table needs one number here", node)
        rows, width, work = node.rows, self._count_keys(node.rows, depth), 0
        row_ids = np.full(self.shape[depth : depth + width], -1, np.int32)
        cache, axes = self.context.env.key_offsets, self.axes[depth : depth + width]
        offsets = [cache.setdefault(id(a.states), (a, {"*": slice(None)}))[1] for a in axes]
        for row_index in reversed(range(len(rows))):  # so that the first match is written last
            try:
                index = tuple(map(dict.__getitem__, offsets, keys := rows[row_index].keys))
            except KeyError:
                index = self._match_keys(rows[row_index], offsets, depth)
            row_ids[index] = row_index
            work += row_ids[index].size if "*" in keys or not index else 0
            if work > 8 * MAX_TABLE_SIZE:
                raise SemanticError("this table has too many wildcard rows for its size", node)
        missing_count, *counts = np.bincount(row_ids.ravel() + 1, minlength=len(rows) + 1).tolist()
        if unused := [row for row, count in zip(rows, counts) if not count and row.keys != _ELSE]:
            raise SemanticError("this row is never used", unused[0], "the first match applies")
        if missing_count and not self._is_sparse:
            index = tuple(map(int, np.unravel_index(row_ids.argmin(), row_ids.shape)))
            others = f", nor for {pluralize(missing_count - 1, 'other')}" * (missing_count > 1)
            message = t"there is no row for {self._format_keys(index, depth)}{others}"
            raise SemanticError(message, node, "add it, or an `else` row")
        zeros = np.zeros((1, *self.shape[depth + width :]))
        parts = self._read_parts([row.value for row in rows], depth + width) if rows else zeros
        return (np.concatenate([parts, zeros]) if missing_count else parts)[row_ids]

    def _count_keys(self, rows: Sequence[ast.Row], depth: int) -> int:
        """Return the number of axes that the keys of `rows` cover."""
        rank, keyed = len(self.shape) - depth, [row for row in rows if row.keys != _ELSE]
        if keyed and not isinstance(keyed[0].value, ast.NumberList | ast.Number):
            width = min(len(keyed[0].keys), rank)
        else:
            width = max(rank - count_axes(self.context, (keyed or rows)[0].value), 1) if rows else 1
        for row in keyed:
            if len(row.keys) != width:
                titles = ", ".join(self.titles[depth : depth + width])
                keys = pluralize(len(row.keys), "key")
                raise SemanticError(t"this row has {keys}, but needs {width}: {titles}", row)
        return width

    def _match_keys(self, row: ast.Row, offsets: list[dict[str, Any]], depth: int) -> Any:
        """Return the index that the keys of `row` select, and add them to `offsets`."""
        if row.keys == _ELSE:
            return ()
        for axis, (key, cache) in enumerate(zip(row.keys, offsets), depth):
            if key == "else":
                raise SemanticError("`else` must be a row's only key", row, "`*` matches any state")
            if key not in cache:
                state, title = parse_state(key, row), self.titles[axis]
                if (offset := self.context.matcher.find_index(state, self.axes[axis])) < 0:
                    hint = domains.suggest_state(state, self.axes[axis])
                    raise SemanticError(t"{state!r} is not a state of {title}", row, hint)
                cache[key] = offset
        return tuple(map(dict.__getitem__, offsets, row.keys))


@lru_cache(maxsize=4096)
def _get_rounding(text: str) -> float:
    """Return half a unit of the last digit of a number literal."""
    digits, _, exponent = text.lower().partition("e")
    return 0.5 * math.pow(10, min(float(exponent or 0) - len(digits.partition(".")[2]), 0))


def lower_table_value(context: Context, node: ast.Expression) -> Term | ArrayValue | CsvTable:
    """Lower `node` to a number or an array; a CSV file is left for the table's axes to shape."""
    return context.lower(node, lambda v: v if isinstance(v, CsvTable) else context.to_numeric(v))  # type: ignore[no-any-return]


def count_axes(context: Context, node: ast.Expression) -> int:
    """Return the rank of a written value, as its first entry shows it."""
    rank = 0
    while rank <= MAX_NESTING:
        rows = node.rows if isinstance(node, ast.KeyedTable) else ()
        items = node.items if isinstance(node, ast.Collection) else ()
        if row := next((row for row in rows if row.keys != _ELSE), None):
            rank, node = rank + len(row.keys), row.value
        elif items and not isinstance(items[0], ast.Generator):
            rank, node = rank + 1, items[0]
        elif type(node) in (ast.NumberList, ast.KeyedTable) or ast.is_name(node, "uniform"):
            return rank + 1
        else:
            return rank + len(get_axes(lower_table_value(context, node)))
    return rank


def _find_vocabulary_file(node: ast.Expression) -> ast.Expression | None:
    """Return the second argument of `load("weights.npy", "features.csv")`, if `node` is that."""
    arguments = ast.match_call(node, "load") or ()
    return arguments[1] if len(arguments) == 2 else None


def read_vocabulary(context: ExpressionLowerer, node: ast.Expression) -> list[str]:
    """Return the features to which a param's value gives weights."""
    if isinstance(node, ast.KeyedTable):
        rows = (row for row in node.rows if row.keys[0] not in ("*", "else"))
        return [str(parse_state(row.keys[0], row)) for row in rows]
    file = _find_vocabulary_file(node)
    if not isinstance(table := file and context.load_file(file, is_verbatim=True), CsvTable):
        hint = 'write keyed rows, `...`, or load("weights.npy", "features.csv")'
        raise SemanticError("weights over features must name their features", node, hint)
    return table.columns[0]


def read_declared_array(
    context: ExpressionLowerer, node: ast.Expression, axes: Axes, symbol: Symbol
) -> ArrayValue | None:
    """Return the constant value of a const or a param; None while it needs an open domain."""
    if any(axis.states is None for axis in axes):
        return None
    titles = [*map(ast.get_identifier, symbol.axes)] or [None] * len(axes)
    names, written_axes = [title or f"axis {i}" for i, title in enumerate(titles, 1)], axes
    if axes and context.env.is_vocabulary(axes[0]) and (file := _find_vocabulary_file(node)):
        written_axes = (Domain(features := tuple(read_vocabulary(context, node))), *axes[1:])
        if len(set(features)) < len(features):
            raise SemanticError("this file lists a feature twice", file)
        assert isinstance(node, ast.Call)
        node = replace(node, arguments=node.arguments[:1])
    numbers = (reader := TableReader(context, "weight", written_axes, names)).read_table(node)
    assert isinstance(numbers, np.ndarray)
    if context.reads_open_domain:
        return None
    if written_axes != axes:
        domains.check_table_size(axes)
        numbers, loaded = np.zeros(get_shape(axes)), numbers
        numbers[context.matcher.map_indices(written_axes[0], axes[0])] = loaded
    is_saturated = reader.has_saturated and symbol.kind is ast.ConstDeclaration
    origin = reader.read_origin(node) if is_saturated else None
    return ArrayValue(call("index", numbers), axes, True, origin)
