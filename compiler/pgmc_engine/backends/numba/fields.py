"""The inner loops of Gibbs sampling and message passing, compiled by numba.

Each public function has the contract of the one with the same name in `pgmc_engine.approx`.
"""

from typing import Any

import numpy as np

from pgmc_engine.backends.numba.jit import kernel
from pgmc_runtime.arrays import Floats, Ints

_SEMIRING_CODES = {"linear": 0, "max": 1, "log": 2}
_NO_OFFSETS = np.zeros((0, 0), np.intp)


def add_lookup(lookup: Any, states: Ints, initial: Floats, total: Floats) -> None:
    table, neighbors, strides, offsets = lookup
    offsets = _NO_OFFSETS if offsets is None else offsets
    _add_lookup(table, neighbors, strides, offsets, states, initial, total)


@kernel
def _add_lookup(
    table: Floats,
    neighbors: Ints,
    strides: Ints,
    offsets: Ints,
    states: Ints,
    initial: Floats,
    total: Floats,
) -> None:
    # Unsigned indices avoid numba's check for negative ones.
    max_arity, rows, width = neighbors.shape
    entries = np.empty((rows, width), np.uint32)
    sums = np.empty(width)
    for chain in range(len(states)):
        chain_states = states[chain]
        for row in range(rows):
            entry = entries[row]
            for i in range(width):
                entry[i] = offsets[row, i] if offsets.size else 0
            for slot in range(max_arity):
                columns, steps = neighbors[slot, row], strides[slot, min(row, strides.shape[1] - 1)]
                if len(steps) == 1:
                    step = steps[0]
                    for i in range(width):
                        entry[i] += step * chain_states[np.uintp(columns[i])]
                else:
                    for i in range(width):
                        entry[i] += steps[i] * chain_states[np.uintp(columns[i])]
        for score in range(len(table)):
            values, start = table[score], initial[score, min(chain, initial.shape[1] - 1)]
            for i in range(width):
                sums[i] = values[entries[0, i]]
            for row in range(1, rows):
                for i in range(width):
                    sums[i] += values[entries[row, i]]
            for i in range(width):
                sums[i] += start[i]
            for i in range(width):
                total[score, chain, i] = sums[i]


def contract_factors(semiring: str, term: Any, store: Floats, out: Floats) -> None:
    tables, pools, inputs, cells = term
    _contract_factors(_SEMIRING_CODES[semiring], tables, pools, inputs, store, out, cells.start)


@kernel
def _contract_factors(
    semiring: int,
    tables: Floats,
    pools: Ints,
    inputs: Ints,
    store: Floats,
    result: Floats,
    first: int,
) -> None:
    size, entries, table_count = tables.shape
    chunk = min(max(4096 // entries, 1), 256, inputs.shape[1])
    joint, terms = np.empty((entries, chunk)), np.empty((entries, chunk))
    for start in range(0, inputs.shape[1], chunk):
        width = min(chunk, inputs.shape[1] - start)
        filled = 1
        for slot in range(len(pools) - 1, -1, -1):
            offset, states, count = pools[slot, 0], pools[slot, 1], pools[slot, 2]
            columns = inputs[slot, start : start + width]
            for state in range(states - 1, -1, -1):
                pool = store[offset + state * count :]
                message = joint[state] if filled == 1 else terms[0]
                for i in range(width):
                    message[i] = pool[np.uintp(columns[i])]
                for entry in range(filled if filled > 1 else 0):
                    _multiply(semiring, joint[entry], message, joint[state * filled + entry], width)
            filled *= states
        for state in range(size):
            out = result[state, first + start : first + start + width]
            out[:] = -np.inf if semiring else 0.0
            for entry in range(entries):
                message, term = joint[entry], terms[entry]
                if table_count == 1:
                    value = tables[state, entry, 0]
                    if semiring == 0:
                        for i in range(width):
                            out[i] += value * message[i]
                        continue
                    for i in range(width):
                        term[i] = value + message[i]
                else:
                    _multiply(semiring, tables[state, entry, start:], message, term, width)
                for i in range(width):
                    out[i] = max(out[i], term[i]) if semiring else out[i] + term[i]
            for i in range(width if semiring == 2 else 0):
                total = 0.0
                for entry in range(entries):
                    delta = terms[entry, i] - out[i]
                    if delta > -40:  # smaller terms vanish in float64
                        total += np.exp(delta) if delta else 1.0
                out[i] += np.log(total)


@kernel
def _multiply(semiring: int, first: Floats, second: Floats, out: Floats, width: int) -> None:
    for i in range(width):
        out[i] = first[i] + second[i] if semiring else first[i] * second[i]


@kernel
def update_messages(belief: Floats, incoming: Floats, outgoing: Floats, damping: float) -> None:
    size, rows, width = incoming.shape
    scale = np.empty(width)
    for row in range(rows):
        scale[:] = 0
        for state in range(size):
            values, new = belief[state], incoming[state, row]
            for i in range(width):
                new[i] = values[i] / new[i]
                scale[i] += new[i]
        for i in range(width):
            scale[i] = (1 - damping) / scale[i]
        for state in range(size):
            new, old = incoming[state, row], outgoing[state, row]
            for i in range(width):
                old[i] = old[i] * damping + new[i] * scale[i]
