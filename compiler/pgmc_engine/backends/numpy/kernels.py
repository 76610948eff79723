"""The two reductions that printed log-domain code calls besides numpy."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Floats

__all__ = ["log_dot", "max_dot", "np"]

_BLOCK_SIZE = 1 << 14
# exp is slow where it underflows, so a term is raised to at least e**-350 of the largest. That
# cannot show in a sum of more than _MIN_ACCURATE_SUM.
_MIN_LOG_TERM, _MIN_ACCURATE_SUM = -350.0, 1e-125


def _iterate_sums(a: Floats, b: Floats) -> Iterator[Floats]:
    """Yield `a + b` in blocks of the first axis, so that it is never materialized."""
    slices = max(1, _BLOCK_SIZE // np.broadcast(a[0], b[0]).size)
    return (a[i : i + slices] + b[i : i + slices] for i in range(0, len(a), slices))


def _reduce_blocks(operation: np.ufunc, blocks: Iterator[Floats]) -> Floats:
    parts = (block[0, ...] if len(block) == 1 else operation.reduce(block) for block in blocks)
    total = np.asarray(next(parts))
    for part in parts:
        operation(total, part, out=total)
    return total


def max_dot(a: Floats, b: Floats) -> Floats:
    """Return the maximum of `a + b` over the first axis."""
    if a.ndim > 1 < len(a) and np.broadcast(a, b).size <= 2 * _BLOCK_SIZE:
        maximum: Floats = np.maximum.reduce(a + b)
        return maximum
    return _reduce_blocks(np.maximum, _iterate_sums(a, b))


def _exp_shifted(logs: Floats, maximum: Floats) -> Floats:
    """Return `exp(logs - maximum)`, but never 0. Adding back a `maximum` of -inf gives -inf."""
    shifted: Floats = logs - np.maximum(maximum, -np.finfo(float).max)
    return np.exp(np.maximum(shifted, _MIN_LOG_TERM, out=shifted), out=shifted)


def _log_dot_by_terms(a: Floats, b: Floats) -> Floats:
    maximum = max_dot(a, b)
    total = _reduce_blocks(np.add, (_exp_shifted(terms, maximum) for terms in _iterate_sums(a, b)))
    return np.add(np.log(total, out=total), maximum, out=total)


def log_dot(a: Floats, b: Floats) -> Floats:
    """Return the log of the sum of `exp(a + b)` over the first axis."""
    size = np.broadcast(a[0], b[0]).size
    if a.size + b.size > min(0.4 * size * len(a), size + 16 * _BLOCK_SIZE):
        return _log_dot_by_terms(a, b)
    # The operands have fewer entries than the sums have terms, so exponentiate those instead.
    max_a, max_b = a.max(axis=0), b.max(axis=0)
    linear = _exp_shifted(a, max_a), _exp_shifted(b, max_b)
    total: Floats = np.einsum("k...,k...->...", *linear, order="C")
    inaccurate = (total < _MIN_ACCURATE_SUM) & (max_a > -np.inf) & (max_b > -np.inf)
    if np.count_nonzero(inaccurate) * len(a) > size / 2:
        del total
        return _log_dot_by_terms(a, b)
    np.log(total, out=total)
    total += max_a
    total += max_b
    if inaccurate.any():  # there the operands' maxima are at different indices
        index: tuple[Any, ...] = slice(None), *inaccurate.nonzero()
        total[inaccurate] = _log_dot_by_terms(*(x[index] for x in np.broadcast_arrays(a, b)))
    return total
