"""The kernel that answers rows: it gathers the inputs, runs the tape and writes the outputs."""

from importlib import import_module
from math import exp, log, nan
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numba.arithmetic import evaluate_tape
from pgmc_engine.backends.numba.cse import ONE, ZERO, Slots
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.backends.numba.vectors import Lanes, add, divide, load, splat, store, types
from pgmc_runtime.arrays import Floats, Ints

_structref = import_module("numba.experimental.structref")

SCALE_SLOT, FIRST_INPUT_SLOT = 2, 3  # the first accumulates the log scale


class CircuitProgram(NamedTuple):
    """A tape with its tables. A column is an index among the observed and indicator variables."""

    runs: Ints
    reads: Slots
    columns: Ints  # of each variable; the last column, which nothing reads, if it has none
    lookups: Ints  # (slot, size, start in `tables`, end in `strides`, whether it adds)
    strides: Ints  # (column, stride in `tables`)
    tables: Floats
    fused: Ints  # (slot, size) of inputs that are summed as logarithms and must be exponentiated
    indicators: Ints  # (slot, size, column, or -1 for an input that starts as all ones)
    roots: Slots
    outputs: Slots
    groups: Ints  # (size, column): the next of `outputs` if the column is -1, else a one-hot vector
    column_count: int
    log_domain: bool
    normalizes: bool
    log_scale: float
    min_root: float


@_structref.register
class _ProgramRefType(types.StructRef):  # type: ignore[name-defined,misc]
    pass


class ProgramRef(_structref.StructRefProxy):  # type: ignore[name-defined,misc]
    """A `CircuitProgram` in numba's memory, so that a call need not unbox each of its arrays."""


_structref.define_proxy(ProgramRef, _ProgramRefType, ["program"])


@kernel
def make_reference(program: CircuitProgram) -> Any:
    """Return a `ProgramRef`."""
    return ProgramRef(program)


@kernel
def run_rows(
    reference: Any,
    variables: Ints,
    state_indices: Ints,
    weighted_slots: Slots,
    weights: Floats,
    log_weights: Floats,
    values: Floats,
    memory: Floats,
    start: int,
    stop: int,
    lanes: Lanes,
) -> float:
    """Fill in rows `start` to `stop`, at least one for each lane, and return the last log weight.

    Args:
        weights: Factors for `weighted_slots`, shape (slots, rows).
        log_weights: Shape (rows,); receives NaN where a root may have underflowed.
        values: Receives the outputs, flattened from (values, rows).
        memory: The tape's slots, with the constants already in place.
    """
    program: CircuitProgram = reference.program
    width, rows, columns, total = len(lanes), len(log_weights), program.columns, 0.0
    log_domain, outputs = program.log_domain, program.outputs
    states = np.full((program.column_count, width), -1, np.int64)
    for first_row in range(start, stop, width):
        row = min(first_row, stop - width)
        for i in range(len(variables)):
            for lane in range(width):
                states[columns[variables[i]], lane] = state_indices[i, row + lane]
        store(memory, SCALE_SLOT * width, splat(program.log_scale, lanes))
        _gather(program, states, memory, width)
        _exponentiate(program.fused, memory, width)
        _set_indicators(program.indicators, states, memory, width)
        for i in range(len(weighted_slots)):
            for lane in range(width):
                index, weight = weighted_slots[i] * width + lane, weights[i, row + lane]
                memory[index] = memory[index] + weight if log_domain else memory[index] * weight
        evaluate_tape(program.runs, program.reads, memory, lanes)
        for lane in range(width):
            total = memory[SCALE_SLOT * width + lane]
            for slot in program.roots:
                root = memory[slot * width + lane]
                total += root if log_domain else log(root) if root > program.min_root else nan
            log_weights[row + lane] = total
        if program.normalizes:
            _normalize(program, states, memory, values, row, rows, lanes)
        else:
            for i, slot in enumerate(outputs):
                store(values, i * rows + row, load(memory, slot * width, lanes))
    return total


@inlined
def _gather(program: CircuitProgram, states: Ints, memory: Floats, width: int) -> None:
    lookups, strides, tables, begin = program.lookups, program.strides, program.tables, 0
    for i in range(len(lookups)):
        slot, size, end = lookups[i, 0], lookups[i, 1], lookups[i, 3]
        for lane in range(width):
            start = lookups[i, 2]
            for k in range(begin, end):
                start += states[np.uint64(strides[k, 0]), lane] * strides[k, 1]
            if lookups[i, 4]:
                for j in range(size):
                    memory[np.uint64((slot + j) * width + lane)] += tables[np.uint64(start + j)]
            else:
                for j in range(size):
                    memory[np.uint64((slot + j) * width + lane)] = tables[np.uint64(start + j)]
        begin = end


@inlined
def _exponentiate(fused: Ints, memory: Floats, width: int) -> None:
    for i in range(len(fused)):
        for lane in range(width):
            begin, end = fused[i, 0] * width + lane, (fused[i, 0] + fused[i, 1]) * width
            maximum = -1e299
            for index in range(begin, end, width):
                maximum = max(maximum, memory[index])
            for index in range(begin, end, width):
                memory[index] = exp(memory[index] - maximum)
            memory[SCALE_SLOT * width + lane] += maximum


@inlined
def _set_indicators(indicators: Ints, states: Ints, memory: Floats, width: int) -> None:
    zero, one = memory[ZERO * width], memory[ONE * width]
    for i in range(len(indicators)):
        slot, column = indicators[i, 0], indicators[i, 2]
        for state in range(indicators[i, 1]):
            for lane in range(width):
                observed = states[column, lane] if column >= 0 else -1
                is_allowed = (observed < 0) | (observed == state)
                memory[np.uint64((slot + state) * width + lane)] = one if is_allowed else zero


@inlined
def _normalize(
    program: Any, states: Ints, memory: Floats, values: Floats, row: int, rows: int, lanes: Any
) -> None:
    groups, outputs, log_domain = program.groups, program.outputs, program.log_domain
    width, begin, base = len(lanes), 0, row
    for group in range(len(groups)):
        size, column = groups[group, 0], groups[group, 1]
        if column >= 0:
            for j in range(size):
                store(values, base + j * rows, splat(0.0, lanes))
            for lane in range(width):
                store(values, base + max(states[column, lane], 0) * rows + lane, splat(1.0, (0,)))
        else:
            for lane in range(width if log_domain else 0):
                maximum = -1e300
                for j in range(size):
                    maximum = max(maximum, memory[outputs[begin + j] * width + lane])
                for j in range(size):
                    weight = exp(memory[outputs[begin + j] * width + lane] - maximum)
                    store(values, base + j * rows + lane, splat(weight, (0,)))
            total = splat(5e-324 if log_domain else 0.0, lanes)
            for j in range(size):
                if not log_domain:
                    slot = outputs[np.uint64(begin + j)]
                    store(values, base + j * rows, load(memory, slot * width, lanes))
                total = add(total, load(values, base + j * rows, lanes))
            for j in range(size):
                store(values, base + j * rows, divide(load(values, base + j * rows, lanes), total))
            begin += size
        base += size * rows
