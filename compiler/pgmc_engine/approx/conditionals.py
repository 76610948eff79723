"""Each variable's distribution given all the others, by block and for many chains."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.approx.coloring import Adjacency, sort_unique
from pgmc_engine.approx.graph import Graph, States, argsort_keys
from pgmc_engine.approx.grounding import GroundModel
from pgmc_engine.approx.implicit import ImplicitFactors
from pgmc_engine.approx.schedule import Block, FactorSlice, Schedule
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import TooLarge

_BLOCK_SIZE = 1 << 19  # over all chains
_MAX_PAIR_COUNT = 1 << 24
_MAX_FUSED_SIZE = 256


class Lookup(NamedTuple):
    """Rows of cells. A cell adds `table[:, offset + sum(strides * states[neighbors])]`."""

    table: Floats  # (scores, entries)
    neighbors: Ints  # (neighbors of a cell, rows, variables)
    strides: States  # the same shape, or with 1 for the last two axes
    offsets: Ints | None  # (rows, variables)


class ImplicitTerm(NamedTuple):
    """The implicit factors that have a variable in a block."""

    implicit: ImplicitFactors  # with stride 0 for the block's variables
    strides: Ints  # (causes,): the strides of the block's variables
    is_child: States  # (factors,)
    columns: Ints  # (factors,): each factor's variable, as an index into the block


class Update(NamedTuple):
    """The terms of the scores of one block of variables, which each have `size` states."""

    size: int
    columns: slice  # of the state array, whose columns are in update order
    unary: Floats  # (scores, 1, variables)
    lookups: tuple[Lookup, ...]
    terms: list[ImplicitTerm]


class Conditionals:
    """Computes scores: the log weight of each state of a variable, given the other variables.

    A binary variable has a single score, the log odds of its first state.
    """

    def __init__(self, model: GroundModel, graph: Graph, chains: int) -> None:
        """`graph` is `model.table_graph`, or a reduction of it."""
        pairs = sum(len(scopes) * scopes.size for scopes in model.implicit_scopes)
        if pairs > _MAX_PAIR_COUNT:
            reason = f"a sweep visits {pairs:.3g} pairs of parents of the same node; the limit is"
            raise TooLarge(f"{reason} {_MAX_PAIR_COUNT:.3g}", 'use method="bp"')
        schedule = Schedule(graph, _BLOCK_SIZE // chains, "never", *model.implicit_scopes)
        fixed = np.flatnonzero(~graph.is_free)
        self.order = np.concatenate([*(block.variables for block in schedule.blocks), fixed])
        self.variable_columns = argsort_keys(self.order)
        self.dtype = np.min_scalar_type(graph.sizes.max())
        self._add = model.kernels.add_lookup if model.kernels else add_lookup
        self._tables: dict[object, Floats] = {}
        cell_columns = self.variable_columns[schedule.variables]
        indexed = [self._index_implicit(factors) for factors in model.implicit]
        self.updates, start = [], 0
        for block in schedule.blocks:
            columns = slice(start, start := start + len(block.variables))
            unary = to_scores(graph.unary[graph.index_states(block.variables, block.size)])[:, None]
            lookups = tuple(self._make_lookups(block, cell_columns))
            terms = [term for pair in indexed if (term := _make_implicit_term(*pair, columns))]
            self.updates.append(Update(block.size, columns, unary, lookups, terms))

    def to_columns(self, states: States) -> States:
        """Return states (chains, variables) in the order and dtype of `compute_scores`."""
        return np.asarray(states.astype(self.dtype).take(self.order, axis=1))

    def from_columns(self, states: States) -> States:
        """Invert `to_columns`."""
        return states.take(self.variable_columns, axis=1)

    def compute_scores(self, update: Update, states: States) -> Floats:
        """Return an array of shape (scores, chains, variables). `states` must be feasible."""
        unary = update.unary
        total = np.empty((len(unary), len(states), unary.shape[-1]))
        if not update.lookups:
            total[...] = unary
        for i, lookup in enumerate(update.lookups):
            self._add(lookup, states, total if i else unary, total)
        for implicit, strides, is_child, columns in update.terms:
            candidates = np.arange(update.size)[:, None, None]
            children = np.where(is_child, candidates, states.take(implicit.children, axis=1))
            entries = implicit.index_entries(states) + candidates * strides
            logs = implicit.compute_log_probs(entries, children)
            np.add.at(total.T, columns, to_scores(logs).T)
        return total

    def _make_lookups(self, block: Block, cell_columns: Ints) -> Iterator[Lookup]:
        """Yield the block's lookups. Full rows with small shared tables are fused into one."""
        width = len(block.variables)
        fusable = block.indices is None and all(
            tables.shape[-1] == 1
            and tables.size <= _MAX_FUSED_SIZE * block.size
            and not others.shape[1] % width
            for tables, others in block.slices
        )
        if not (fusable and block.depth <= width):
            yield self._make_padded_lookup(block, cell_columns)
            return
        rows: list[FactorSlice] = []
        for tables, others in block.slices:
            for start in range(0, others.shape[1], width):
                if prod(p.tables[0].size for p in rows) * tables[0].size > _MAX_FUSED_SIZE:
                    yield self._fuse_rows(rows, cell_columns)
                    rows = []
                rows.append(FactorSlice(tables, others[:, start : start + width]))
        if rows:
            yield self._fuse_rows(rows, cell_columns)

    def _fuse_rows(self, rows: list[FactorSlice], cell_columns: Ints) -> Lookup:
        key = ("fused", *(id(row.tables) for row in rows))
        if key not in self._tables:
            table: Floats = np.zeros((len(rows[0].tables), 1))
            for row in rows:
                table = table[..., None] + row.tables.reshape(len(table), 1, -1)
                table = table.reshape(len(table), -1)
            self._tables[key] = to_scores(table)
        sizes = [size for row in rows for size in row.tables.shape[1:-1]]
        neighbors = cell_columns[np.concatenate([row.others for row in rows])]
        strides = _compute_strides(sizes).astype(np.uint8)
        return Lookup(self._tables[key], neighbors[:, None], strides[:, None, None], None)

    def _make_padded_lookup(self, block: Block, cell_columns: Ints) -> Lookup:
        cells = sum(part.others.shape[1] for part in block.slices) + 1  # the last one is padding
        max_arity = max(len(part.others) for part in block.slices)
        neighbors, strides = np.zeros((2, max_arity, cells), np.intp)
        offsets = np.zeros(cells, np.intp)
        start, first = 0, 1
        for tables, others in block.slices:
            part = slice(start, start := start + others.shape[1])
            neighbors[: len(others), part] = cell_columns[others]
            strides[: len(others), part] = _compute_strides(tables.shape[1:-1])[:, None]
            offsets[part] = first + np.arange(tables.shape[-1]) * prod(tables.shape[1:-1])
            first += tables[0].size
        key = tuple(id(part.tables) for part in block.slices)
        if key not in self._tables:
            flat = [np.moveaxis(p.tables, -1, 1).reshape(block.size, -1) for p in block.slices]
            self._tables[key] = to_scores(np.hstack([np.zeros((block.size, 1)), *flat]))
        indices = np.arange(cells - 1) if block.indices is None else block.indices
        indices = indices.reshape(block.depth, -1)
        # A padding cell needs stride 0, so only a block without padding can share its strides.
        is_unit = max_arity == 1 and indices.size < cells
        steps = np.ones((1, 1, 1), np.intp) if is_unit else strides.take(indices, axis=1)
        return Lookup(self._tables[key], neighbors.take(indices, axis=1), steps, offsets[indices])

    def _index_implicit(self, implicit: ImplicitFactors) -> tuple[ImplicitFactors, Adjacency]:
        """Return the factors with columns in place of variables, and each column's factors."""
        parents, children = map(self.variable_columns.take, (implicit.parents, implicit.children))
        implicit = implicit._replace(parents=parents, children=children)
        factors, used = np.arange(len(implicit.counts)), implicit.strides > 0
        parent_factors = np.broadcast_to(np.repeat(factors, implicit.counts), used.shape)[used]
        columns = np.concatenate([implicit.parents[used], implicit.children])
        values = np.concatenate([parent_factors, factors])
        return implicit, Adjacency.from_pairs(columns, values, len(self.order))


def _make_implicit_term(implicit: ImplicitFactors, adjacency: Adjacency, columns: slice) -> Any:
    variables = np.arange(columns.start, columns.stop)
    column = np.zeros(len(implicit.counts), np.intp)
    incident = adjacency.gather(variables)
    column[incident] = np.repeat(variables, adjacency.lengths[variables])
    factors = sort_unique(incident)
    implicit, column = implicit.take(factors), column[factors]
    block_strides = implicit.strides * (implicit.parents == np.repeat(column, implicit.counts))
    outer = implicit._replace(strides=implicit.strides - block_strides)
    strides, is_child = block_strides.sum(axis=0), implicit.children == column
    return ImplicitTerm(outer, strides, is_child, column - columns.start) if len(factors) else None


def _compute_strides(sizes: Sequence[int]) -> Ints:
    return np.array([prod(sizes[slot + 1 :]) for slot in range(len(sizes))], np.intp)


def to_scores(logs: Floats) -> Floats:
    """Convert log weights, with the states on the first axis, to scores."""
    # The difference of two excluded states is NaN, but no feasible assignment reads it.
    return logs[:1] - logs[1:] if len(logs) == 2 else logs


def add_lookup(lookup: Lookup, states: States, initial: Floats, total: Floats) -> None:
    """Set `total` to `initial` plus the sum of the lookup's rows."""
    table, neighbors, strides, offsets = lookup
    entries = states.take(neighbors, axis=1, mode="clip")
    if strides.size == 1 and strides.item() == 1:
        entries = entries[:, 0]
    else:
        entries = entries * strides
        entries = entries.sum(axis=1, dtype=entries.dtype)
    result = table.take(entries if offsets is None else entries + offsets, axis=1, mode="clip")
    np.add(initial, result[:, :, 0] if result.shape[2] == 1 else result.sum(axis=2), out=total)


def sample_states(scores: Floats, rng: np.random.Generator) -> States:
    """Sample a state for each chain and variable, in proportion to exp(score). Overwrites `scores`.

    float32 is precise enough once the scores are differences, and its exp is far faster.
    """
    uniform = _sample_uniform(rng, scores.shape[1:])
    if len(scores) == 1:
        odds = scores[0].astype(np.float32)
        np.exp(odds, out=odds)
        odds += 1
        odds *= uniform
        return np.asarray(odds < 1)
    scores -= scores.max(axis=0)
    weights = scores.astype(np.float32)
    np.exp(weights, out=weights)
    if weights[0].size < 256:
        np.cumsum(weights, axis=0, out=weights)
    else:
        for previous, current in zip(weights, weights[1:]):
            current += previous
    uniform *= weights[-1]
    return np.asarray((weights[:-1] <= uniform).sum(axis=0, dtype=np.min_scalar_type(len(weights))))


def _sample_uniform(rng: np.random.Generator, shape: tuple[int, ...]) -> States:
    """Return float32 uniforms in the open interval (0, 1)."""
    bits = rng.bit_generator.random_raw((prod(shape) + 1) // 2).view(np.uint32)[: prod(shape)]
    bits >>= 9
    bits |= 0x3F800000  # the exponent bits of [1, 2)
    uniform: States = bits.view(np.float32).reshape(shape)
    uniform -= np.float32(1 - 2.0**-24)
    return uniform
