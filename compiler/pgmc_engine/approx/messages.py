"""Factor-to-variable messages, which belief propagation and the dual method share.

Only the variable-to-factor messages are stored, one for each cell of the schedule.
"""

from itertools import groupby
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from pgmc_engine.approx.graph import Graph
from pgmc_engine.approx.schedule import Block, Schedule
from pgmc_runtime.arrays import Floats, Ints

# Sum-product; sum-product in the log domain; max-sum.
type Semiring = Literal["linear", "log", "max"]

_BLOCK_SIZE = 1 << 16  # keeps a block's arrays in the CPU cache
_MAX_TEMPORARY_SIZE = 1 << 17
_MAX_LOOP_SIZE = 100  # a larger shared table is faster as a BLAS product than in a compiled loop


class Contraction(NamedTuple):
    """A `FactorSlice` of the schedule with its scaled tables and message addresses."""

    tables: Floats  # (size, assignments of the others, cells or 1), each with a maximum of 1
    pools: Ints  # (other variables, 3): the offset of each one's pool in the store, and its shape
    inputs: Ints  # (other variables, cells): columns of those pools
    cells: slice  # within the block's concatenated slices


class Step(NamedTuple):
    """A block of the schedule with its messages."""

    block: Block
    states: Ints  # (size, variables): flat state indices
    unary: Floats  # (size, variables), each scaled to a maximum of 1
    outgoing: Floats  # (size, depth, variables): a view of the stored messages
    contractions: list[Contraction]

    def arrange_cells(self, values: list[Floats]) -> Floats:
        """Arrange the values of each slice's cells as (depth, variables), with 0 as padding."""
        flat = np.concatenate([*values, [0.0]])
        flat = flat[:-1] if self.block.indices is None else flat[self.block.indices]
        return flat.reshape(self.outgoing.shape[1:])

    def compute_inverse_arities(self) -> Floats:
        """Return 1 / arity of each cell's factor as (depth, variables), with 0 as padding."""
        shapes = [part.others.shape for part in self.block.slices]
        return self.arrange_cells([np.full(count, 1 / (others + 1)) for others, count in shapes])


class Messages:
    """The messages on `graph`. Incoming ones are raised to `floor`.

    `kernels` is a back end's module that replaces this module's inner loops, or None.
    """

    def __init__(self, graph: Graph, semiring: Semiring, kernels: Any, floor: float | None) -> None:
        schedule = Schedule(graph, _BLOCK_SIZE, "always" if semiring == "max" else "forests")
        self.colors, self.variables = schedule.colors, schedule.variables
        self.semiring, self._floor, self.is_forest = semiring, floor, schedule.is_forest
        self.multiply: np.ufunc = np.multiply if semiring == "linear" else np.add
        self._contract = kernels.contract_factors if kernels else contract_factors
        self.update_messages = kernels.update_messages if kernels else update_messages
        # A pool holds the messages of all cells of one size, with shape (size, cells).
        self._pools: dict[int, tuple[int, int, int]] = {}
        self._first_cells, end = dict[int, int](), 0
        blocks = sorted(schedule.blocks, key=lambda block: (block.size, block.first))
        for size, [*run] in groupby(blocks, lambda block: block.size):
            self._first_cells[size], count = run[0].first, run[-1].cells.stop - run[0].first
            self._pools[size], end = (end, size, count), end + size * count
        self.store = np.full(end, self.multiply.identity, float)
        self._scaled: dict[int, Floats] = {}
        self.steps = [self._make_step(graph, block) for block in schedule.blocks]
        # The log of the product of all the scales that were divided out.
        self.offset = graph.constant + graph.compute_max_unary().sum()
        for group in graph.groups:
            self.offset += np.broadcast_to(group.tables.max(group.axes), group.factor_count).sum()

    def _make_step(self, graph: Graph, block: Block) -> Step:
        contractions, start = [], 0
        for tables, others in block.slices:
            sizes = tables.shape[1:-1]
            if id(tables) not in self._scaled:  # a shared table is scaled once
                self._scaled[id(tables)] = self._scale(tables.reshape(block.size, prod(sizes), -1))
            pools = np.array([self._pools[size] for size in sizes])
            inputs = others - np.array([self._first_cells[size] for size in sizes])[:, None]
            cells = slice(start, start := start + others.shape[1])
            contractions.append(Contraction(self._scaled[id(tables)], pools, inputs, cells))
        states = graph.index_states(block.variables, block.size)
        shape = block.size, block.depth, len(block.variables)
        pool = _get_pool(self.store, *self._pools[block.size])
        outgoing = pool[:, block.first - self._first_cells[block.size] :][:, : prod(shape[1:])]
        unary = self._scale(graph.unary[states])
        return Step(block, states, unary, outgoing.reshape(shape, copy=False), contractions)

    def _scale(self, logs: Floats) -> Floats:
        """Return log tables, indexed by the last axis, in the semiring with a maximum of 1."""
        logs = logs - logs.max(axis=tuple(range(logs.ndim - 1)))
        return np.exp(logs) if self.semiring == "linear" else logs

    def gather(self, step: Step) -> tuple[Floats, Floats]:
        """Return the factors' messages, in the shape of `step.outgoing`, and the beliefs."""
        block, count = step.block, step.contractions[-1].cells.stop if step.contractions else 0
        incoming = np.empty((block.size, count + (block.indices is not None)))
        for term in step.contractions:
            is_large = term.tables.shape[-1] == 1 and term.tables.size > _MAX_LOOP_SIZE
            use_blas = is_large and self.semiring == "linear"
            contract = contract_factors if use_blas else self._contract
            contract(self.semiring, term, self.store, incoming)
        if block.indices is not None:
            incoming[:, -1] = self.multiply.identity
            incoming = incoming.take(block.indices, axis=1, mode="clip")
        if self._floor is not None:
            np.maximum(incoming, self._floor, out=incoming)
        incoming = incoming.reshape(step.outgoing.shape)
        return incoming, self.multiply(self.multiply.reduce(incoming, axis=1), step.unary)


def _get_pool(store: Floats, offset: int, size: int, count: int) -> Floats:
    return store[offset : offset + size * count].reshape(size, count)


def contract_factors(semiring: Semiring, term: Contraction, store: Floats, out: Floats) -> None:
    """Multiply each table by its other variables' messages, and eliminate those into `out`."""
    tables, pools, inputs, cells = term
    sources = [(_get_pool(store, *pool), columns) for pool, columns in zip(pools.tolist(), inputs)]
    out = out[:, cells]
    multiply = np.multiply if semiring == "linear" else np.add
    # A call for each entry keeps the rows long, which pays if there are many cells.
    by_entry = semiring == "max" and out.size > 4096 and tables.shape[1] <= 2 * len(tables)
    entries = tables.shape[1] * (1 if semiring == "linear" or by_entry else len(tables))
    width = max(_MAX_TEMPORARY_SIZE // entries, 1)
    for start in range(0, out.shape[1], width):
        part = slice(start, start + width)
        *rest, joint = [pool.take(columns[part], axis=1, mode="clip") for pool, columns in sources]
        for message in reversed(rest):
            joint = multiply(message[:, None], joint).reshape(-1, joint.shape[-1])
        table = tables if tables.shape[-1] == 1 else tables[..., part]
        if by_entry:
            maxima = table[:, 0] + joint[0]
            for entry in range(1, len(joint)):
                np.maximum(maxima, table[:, entry] + joint[entry], out=maxima)
            out[:, part] = maxima
        elif semiring == "max":
            np.maximum.reduce(table + joint, axis=1, out=out[:, part])
        elif semiring == "log":
            out[:, part] = log_sum_exp(table + joint, axis=1)
        elif table.shape[-1] == 1:
            np.matmul(table[..., 0], joint, out=out[:, part])
        else:
            np.einsum("sec,ec->sc", table, joint, out=out[:, part])


def update_messages(belief: Floats, incoming: Floats, outgoing: Floats, damping: float) -> None:
    """Move `outgoing` towards the normalized belief / incoming. Overwrites `incoming`."""
    new = np.divide(belief[:, None], incoming, out=incoming).reshape(len(belief), -1)
    outgoing = outgoing.reshape(new.shape)  # a view; with three axes, numpy would buffer it
    new *= (1 - damping) / new.sum(axis=0)
    outgoing *= damping
    outgoing += new


def log_sum_exp(logs: Floats, axis: int) -> Floats:
    """Return log(sum(exp(logs))). Overwrites `logs`, and must run under `np.errstate`."""
    maxima = np.maximum(logs.max(axis=axis, keepdims=True), -1e300)
    logs -= maxima
    total: Floats = np.log(np.exp(logs, out=logs).sum(axis=axis)) + maxima.squeeze(axis)
    return total
