"""Binds a model's values to a circuit, which is rebuilt only if they break its assumptions."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba import cse, execution
from pgmc_engine.backends.numba.arithmetic import evaluate_tape
from pgmc_engine.backends.numba.circuit import Circuit
from pgmc_engine.backends.numba.cse import Slots
from pgmc_engine.backends.numba.execution import FIRST_INPUT_SLOT, SCALE_SLOT, run_rows
from pgmc_engine.backends.numba.jit import get_entry_point, parallel_for
from pgmc_engine.backends.numba.vectors import SINGLE, WIDE, Lanes
from pgmc_engine.plan.ops import OpList
from pgmc_engine.queries.inputs import Inputs
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence

_NO_WEIGHTS = np.zeros(0, np.uint32), np.zeros((0, 0))
_INT64, _UNREAD = np.dtype(np.int64), np.empty(1)
_MAX_SIMD_SLOTS = 1 << 20  # a larger memory is not multiplied by the lanes
_ENTRY_POINTS: dict[Lanes, Callable[..., float]] = {}  # of `run_rows`


class LabeledCircuit(NamedTuple):
    """A circuit, and what it assumes of the constant inputs and of each gathered one.

    Entries with the same label are equal under any evidence. Labels 0 and 1 are those numbers.
    """

    circuit: Circuit
    labels: list[Slots]

    @property
    def size_bytes(self) -> int:
        circuit = self.circuit
        arrays = (*self.labels, circuit.run.reads, circuit.prepare.reads, circuit.outputs)
        return sum(array.nbytes for array in arrays) + 16 * len(circuit.run.inputs)


def pack_records(records: Sequence[Sequence[int]], width: int) -> Ints:
    """Return records of `width` integers as a matrix for a kernel."""
    return np.array(records, np.int64).reshape(len(records), width)


def _label_columns(table: Floats, previous: Slots | None, units: Any) -> tuple[Slots, Floats]:
    """Return the columns' labels, which are `previous` if that still holds, and a column for each.

    Columns that `previous` separates stay separate, so changing params soon stop causing rebuilds.
    """
    if previous is not None:
        agrees, columns = cse.select_columns(table, previous, *units)
        if agrees:
            return previous, columns
    rows = np.zeros((table.shape[1] + 2, len(table) + 1))
    rows[0, :-1], rows[1, :-1], rows[2:, :-1] = units[0], units[1], table.T
    if previous is not None:
        rows[1, -1], rows[2:, -1] = 1, previous
    labels, starts = np.empty(len(rows), np.uint32), np.empty(len(rows) + 1, np.int64)
    scratch = cse.make_hash_table(len(rows)), np.empty(rows.size, np.uint64), starts
    cse.label_rows(rows.view(np.uint64), *scratch, labels)
    return labels[2:], cse.select_columns(table, labels[2:], *units)[1]


class BoundCircuit:
    """Answers rows for one pattern in one domain. The circuit `cached` is reused if it is valid.

    `groups` are those of `CircuitProgram`; without them, the outputs are not normalized.
    """

    def __init__(
        self,
        inputs: Inputs,
        ops: OpList,
        cached: LabeledCircuit | None,
        groups: Any,
        min_root: float,
    ) -> None:
        self.inputs, log_domain, pattern = inputs, inputs.log_domain, inputs.pattern
        units, is_batched = (-np.inf, 0.0) if log_domain else (0.0, 1.0), inputs.is_batched
        tables = [np.concatenate([np.zeros(0), *inputs.constants], axis=None)[None]]
        for table in inputs.gathered:
            table = np.moveaxis(table, -1, 0) if inputs.is_batched else table
            tables.append(np.ascontiguousarray(table.reshape(len(table), -1)))
        previous = cached.labels if cached else [None] * len(tables)
        labels, distinct = zip(*(_label_columns(*pair, units) for pair in zip(tables, previous)))

        # Each dynamic input has slots of its own, and the constants follow them.
        sizes, constant_count = [ops.get_size(v.axes) for v in ops.inputs], len(inputs.constants)
        widths = [table.shape[1] for table in distinct[1:]]
        widths += sizes[constant_count + len(widths) :]
        *starts, dynamic_count = accumulate(widths, initial=FIRST_INPUT_SLOT)
        spans, gathered_count = list(zip(starts, widths)), len(inputs.gathered)
        initial = np.concatenate([units, np.zeros(dynamic_count - 2), distinct[0][0]])
        if not cached or any(new is not old for new, old in zip(labels, previous)):
            bases = [dynamic_count, *starts]
            slots = [np.where(a < 2, a, a + (base - 2)) for a, base in zip(labels, bases)]
            offsets = accumulate(sizes, initial=0)
            slots[:1] = [slots[0][i : i + n] for i, n in zip(offsets, sizes[:constant_count])]
            slots += map(_list_slots, spans[gathered_count:])
            circuit = Circuit(ops, slots, (dynamic_count, len(initial)), log_domain, is_batched)
            cached = LabeledCircuit(circuit, list(labels))
        self.labeled, circuit = cached, cached.circuit

        memory = np.empty(circuit.prepare.size)
        memory[: len(circuit.prepare.inputs)] = initial[circuit.prepare.inputs]
        evaluate_tape(circuit.prepare.runs, circuit.prepare.reads, memory, SINGLE)
        self._initial = np.concatenate([initial[:dynamic_count], memory[circuit.hoisted]])
        self._lanes = WIDE if inputs.is_batched and circuit.run.size <= _MAX_SIMD_SLOTS else SINGLE
        self._free_memories: dict[int, list[Any]] = {len(SINGLE): [], len(WIDE): []}
        fused_end = gathered_count + len(inputs.fused)
        formula_end = len(spans) - len(pattern.indicated)
        self._indicator_spans, formulas = spans[formula_end:], spans[fused_end:formula_end]
        self.formula_slots = list(map(_list_slots, formulas))
        variables = [*pattern.observed, *pattern.indicated]
        columns = np.full(len(inputs.values.graph.sizes), len(variables), np.int64)
        columns[variables] = np.arange(len(variables))
        indicators = [(*s, i) for i, s in enumerate(spans[formula_end:], len(pattern.observed))]
        program = execution.CircuitProgram(
            circuit.run.runs,
            circuit.run.reads,
            columns,
            *_pack_lookups(inputs, distinct[1:], spans),
            fused=pack_records([] if log_domain else spans[gathered_count:fused_end], 2),
            indicators=pack_records(indicators + [(*span, -1) for span in formulas], 3),
            roots=circuit.roots,
            outputs=circuit.outputs,
            groups=pack_records(groups or [], 2),
            column_count=len(variables) + 1,
            log_domain=log_domain,
            normalizes=groups is not None,
            log_scale=float(inputs.log_scale),
            min_root=min_root,
        )
        self._reference = execution.make_reference(program)
        self.value_count = len(circuit.outputs) if groups is None else sum(n for n, _ in groups)
        moves = dynamic_count + 2 * self.value_count + 5 * len(inputs.bases)
        self.time_ns = circuit.time_ns + moves + 20
        memory_bytes = 8 * circuit.run.size * len(self._lanes)
        self.retained_bytes = cached.size_bytes + program.tables.nbytes + memory_bytes

    def run(self, evidence: Evidence, states: Ints) -> tuple[Any, Floats]:
        """Return what `PlanSolver.run` does, but with the outputs in one array (values, rows)."""
        if not (evidence.soft or self.formula_slots):
            return self.run_kernel(evidence)
        arrays: list[Floats] = []
        log_scale = self.inputs.append_formulas(arrays, evidence, states)
        slots = [_NO_WEIGHTS[0], *self.formula_slots]
        for indicator, weights, soft_scale in self.inputs.indicators.iterate_soft(evidence):
            slots.append(_list_slots(self._indicator_spans[indicator]))
            arrays.append(weights)
            log_scale = log_scale + soft_scale
        arrays = [array.reshape(-1, evidence.row_count) for array in arrays]
        factors = np.ascontiguousarray(np.concatenate([np.zeros((0, evidence.row_count)), *arrays]))
        log_weight, values = self.run_kernel(evidence, (np.concatenate(slots), factors))
        return log_weight + log_scale, values

    def run_kernel(self, evidence: Evidence, weights: Any = _NO_WEIGHTS) -> tuple[Any, Floats]:
        """Run on the hard evidence, with some slots multiplied by weights (slots, rows)."""
        variables = np.ascontiguousarray(evidence.variables, _INT64)
        states = np.ascontiguousarray(evidence.state_indices, _INT64)
        rows = states.shape[1]
        log_weights, values = np.empty(rows), np.empty((self.value_count, rows))
        arguments = self._reference, variables, states, *weights, log_weights, values.ravel()
        if not self.inputs.is_batched:
            return self._run_rows(arguments, SINGLE, 0, 1), values
        lanes = self._lanes if rows >= len(self._lanes) else SINGLE
        parallel_for(partial(self._run_rows, arguments, lanes), rows, self.time_ns, len(lanes))
        return log_weights, values

    def run_one(self, min_log_weight: float, evidence: Evidence) -> Floats | None:
        """Return the values of one row of hard evidence, if its log weight is above the minimum."""
        values, (slots, weights) = np.empty(self.value_count), _NO_WEIGHTS
        states = np.ascontiguousarray(evidence.state_indices, _INT64)
        arguments = self._reference, evidence.variables, states, slots, weights, _UNREAD, values
        return values if self._run_rows(arguments, SINGLE, 0, 1) > min_log_weight else None

    def _run_rows(self, arguments: tuple[Any, ...], lanes: Lanes, start: int, stop: int) -> float:
        """Each thread takes a memory of its own. Reusing them saves page faults and copies."""
        free = self._free_memories[width := len(lanes)]
        try:
            run, memory = worker = free.pop()
        except IndexError:
            memory = np.empty((self.labeled.circuit.run.size + 1) * width)
            memory = memory[-memory.ctypes.data % (8 * width) // 8 :]  # align slots to cache lines
            memory[: len(self._initial) * width] = self._initial.repeat(width)
            if lanes not in _ENTRY_POINTS:
                # Writable C-contiguous prototypes give one signature for every call.
                arrays = (np.empty((0,) * a.ndim, a.dtype) for a in (*arguments[1:], memory))
                _ENTRY_POINTS[lanes] = get_entry_point(
                    run_rows, self._reference, *arrays, 0, 1, lanes
                )
            run, memory = worker = _ENTRY_POINTS[lanes], memory
        log_weight: float = run(*arguments, memory, start, stop, lanes)
        free.append(worker)
        return log_weight


def _list_slots(span: tuple[int, int]) -> Slots:
    return np.arange(span[0], span[0] + span[1], dtype=np.uint32)


def _pack_lookups(inputs: Inputs, gathered: Any, spans: Any) -> tuple[Ints, Ints, Floats]:
    """Return the `lookups`, `strides` and `tables` of a `CircuitProgram`."""
    sources = [(table, slice(i, i + 1)) for i, table in enumerate(gathered)] + inputs.fused
    targets = spans[: len(sources)]
    if inputs.scalars:
        sources, targets = [*sources, inputs.scalars], [*targets, (SCALE_SLOT, 1)]
    lookups, strides, start = [], list[tuple[int, int]](), 0
    for (table, indices), (slot, width) in zip(sources, targets):
        for i in range(indices.start, indices.stop):
            strides += [(column, stride * width) for column, stride in inputs.strides[i]]
            adds = i > indices.start or slot == SCALE_SLOT
            lookups.append((slot, width, start + inputs.bases[i] * width, len(strides), adds))
        start += table.size
    tables = np.concatenate([np.zeros(0), *(table for table, _ in sources)], axis=None)
    return pack_records(lookups, 5), pack_records(strides, 2), tables
