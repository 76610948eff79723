"""Kernels that read a tape's outputs: backtracking, sampling, and expected counts."""

from collections.abc import Sequence
from math import exp, prod
from typing import Any

import numpy as np

from pgmc_engine.backends.numba.binding import pack_records
from pgmc_engine.backends.numba.jit import inlined, kernel
from pgmc_engine.plan.ops import OpList
from pgmc_runtime.arrays import Floats, Ints


def pack_backtracks(ops: OpList, offsets: Sequence[int]) -> tuple[Ints, Ints, Ints]:
    """Return the `Backtrack` ops as arrays, given where each output starts.

    Returns:
        steps: (assignments, start of a, its stride, start of b or -1, its stride, end in
            `strides`, end in `variables`).
        strides: (variable, its stride in a, its stride in b).
        variables: (variable, state count), the fastest-varying first.
    """
    steps, strides, variables = [], list[list[int]](), list[tuple[int, int]]()
    for op in ops.backtracks:
        by_variable, operands = dict[int, list[int]](), [-1, 0, -1, 0]
        for side, (output, axes) in enumerate(op.operands):
            stride = 1
            for variable in reversed(axes):
                by_variable.setdefault(variable, [variable, 0, 0])[1 + side] = stride
                stride *= ops.sizes[variable]
            operands[2 * side : 2 * side + 2] = offsets[output], stride
        strides += by_variable.values()
        variables += zip(op.variables[::-1], op.shape[::-1])
        steps.append([prod(op.shape), *operands, len(strides), len(variables)])
    return pack_records(steps, 7), pack_records(strides, 3), pack_records(variables, 2)


@inlined
def _search_cdf(cdfs: Floats, start: int, count: int, threshold: float) -> int:
    """Return the first of `count` values from `start` that exceeds `threshold`, or the last."""
    index = 0
    while count > 1:
        half = count >> 1
        index += half * (cdfs[np.uint64(start + index + half - 1)] <= threshold)
        count -= half
    return index


@kernel
def backtrack(
    ops: Any, outputs: Floats, is_log: bool, rows: Ints, uniforms: Floats, states: Any
) -> None:
    """Fill in `states` (variables, paths): by `uniforms` (steps, paths), or by argmax if empty."""
    a, b = np.empty(len(rows), np.int64), np.empty(len(rows), np.int64)  # each path's offsets
    steps, strides, variables = ops
    k, variable = 0, 0
    for step in range(len(steps)):
        size, stride_a, stride_b = steps[step, 0], steps[step, 2], steps[step, 4]
        has_b = steps[step, 3] >= 0
        for i in range(len(rows)):
            a[i], b[i] = steps[step, 1], steps[step, 3]
        while k < steps[step, 5]:
            assigned, step_a, step_b = strides[k, 0], strides[k, 1], strides[k, 2]
            for i in range(len(rows)):
                a[i] += step_a * states[assigned, i]
                b[i] += step_b * states[assigned, i]
            k += 1
        if len(uniforms):
            _sample_step(steps[step], outputs, is_log, rows, uniforms[step], a, b)
        else:
            for i in range(len(rows)):
                maximum, best, row = -np.inf, 0, np.uint64(rows[i])
                for choice in range(size):
                    weight = outputs[np.uint64(a[i] + choice * stride_a), row]
                    if has_b:
                        weight += outputs[np.uint64(b[i] + choice * stride_b), row]
                    best = choice if weight > maximum else best
                    maximum = weight if weight > maximum else maximum
                a[i] = best
        while variable < steps[step, 6]:
            chosen, state_count = variables[variable, 0], variables[variable, 1]
            variable += 1
            if variable == steps[step, 6]:
                for i in range(len(rows)):
                    states[chosen, i] = a[i]
            else:
                for i in range(len(rows)):
                    a[i], states[chosen, i] = divmod(a[i], state_count)


@kernel
def _sample_step(
    step: Ints, outputs: Floats, is_log: bool, rows: Ints, uniforms: Floats, a: Ints, b: Ints
) -> None:
    """Replace the offsets `a` by sampled assignments. Paths with equal offsets share a CDF."""
    size, stride_a, stride_b, has_b = step[0], step[2], step[4], step[3] >= 0
    capacity = 1
    while capacity < min(len(rows), 256) and capacity * size < 1 << 15:
        capacity *= 2
    cdfs, keys = np.empty(capacity * size), np.full((capacity, 3), -1, np.int64)
    for i in range(len(rows)):
        start_a, start_b, row = a[i], b[i], rows[i]
        bucket = (start_a + 37 * start_b + 11 * row) & (capacity - 1)
        start = bucket * size
        if keys[bucket, 0] != start_a or keys[bucket, 1] != start_b or keys[bucket, 2] != row:
            keys[bucket, 0], keys[bucket, 1], keys[bucket, 2] = start_a, start_b, row
            maximum, total = -1e300, 0.0
            for choice in range(size):
                weight = outputs[start_a + choice * stride_a, row]
                if has_b:
                    other = outputs[start_b + choice * stride_b, row]
                    weight = weight + other if is_log else weight * other
                cdfs[start + choice], maximum = weight, max(maximum, weight)
            for index in range(start, start + size):
                total += exp(cdfs[index] - maximum) if is_log else cdfs[index]
                cdfs[index] = total
        a[i] = _search_cdf(cdfs, start, size, uniforms[i] * cdfs[np.uint64(start + size - 1)])


@kernel
def sample_forward(steps: Ints, strides: Ints, cdfs: Floats, uniforms: Floats, states: Any) -> None:
    """A step is (child, size, start in `cdfs`, end in `strides`), a stride (parent, stride)."""
    starts, k = np.empty(states.shape[1], np.int64), 0
    for step in range(len(steps)):
        child, size = steps[step, 0], steps[step, 1]
        starts[:] = steps[step, 2]
        while k < steps[step, 3]:
            parent, stride = strides[k, 0], strides[k, 1]
            for i in range(len(starts)):
                starts[i] += stride * states[parent, i]
            k += 1
        for i in range(len(starts)):
            states[child, i] = _search_cdf(cdfs, starts[i], size, uniforms[step, i])


@kernel
def scatter_counts(packed: Any, beliefs: Floats, states: Ints, weights: Floats, out: Any) -> None:
    """Add each row's beliefs, times its weight, to the entries of `out` that it uses.

    The arrays in `packed` are `ops`, `strides`, and the `offsets` of the hidden assignments:
        ops: (first belief or -1, column of a child that may be missing or -1, end in `offsets`,
            end in `strides`).
        strides: (column in `states`, stride).
    """
    bases, counted = np.empty(len(weights), np.int64), np.empty(len(weights))
    ops, strides, offsets = packed
    k, first = 0, 0
    for op in range(len(ops)):
        belief, child, last, is_sliced = ops[op, 0], ops[op, 1], ops[op, 2], k < ops[op, 3]
        for row in range(len(bases)):
            bases[row] = 0
            counted[row] = 0.0 if child >= 0 and states[child, row] < 0 else weights[row]
        while k < ops[op, 3]:
            column, stride = strides[k, 0], strides[k, 1]
            for row in range(len(bases)):
                bases[row] += stride * max(states[column, row], 0)
            k += 1
        for entry in range(last - first):
            offset = offsets[first + entry]
            if belief < 0:
                for row in range(len(bases)):
                    out[np.uint64(offset + bases[row])] += counted[row]
            elif is_sliced:
                for row in range(len(bases)):
                    index = np.uint64(offset + bases[row])
                    out[index] += beliefs[belief + entry, row] * counted[row]
            else:
                out[offset] += np.dot(beliefs[belief + entry], counted)
        first = last
