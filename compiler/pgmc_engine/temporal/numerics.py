"""Arithmetic on log weights that are either float64 or, with dtype object, exact integers.

See `pgmc_runtime.semirings` for when each domain is valid.
"""

from functools import reduce
from typing import Any, Literal

import numpy as np

from pgmc_engine.backends.numpy.kernels import log_dot
from pgmc_engine.factors.values import exponentiate_shifted
from pgmc_runtime.arrays import Floats
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE, ExactLogSemiring

type Domain = Literal["linear", "log", "exact"]

EXACT = ExactLogSemiring()
TINY = 1e-305  # added to a divisor, so that a message of zeros stays zeros
LOWEST = -1e300  # subtracted in place of -inf, which would give NaN
# Adding and subtracting this rounds to a multiple of 2**-42. Sums of such logs are exact below
# 2048, so Viterbi ties do not depend on the order of the additions.
ROUNDING_OFFSET = 1536.0


def to_exact(logs: Any) -> Any:
    return logs if logs.dtype == object else EXACT.encode(logs)


def to_float(logs: Any) -> Floats:
    return EXACT.decode(logs) if logs.dtype == object else logs  # type: ignore[no-any-return]


def find_large_terms(logs: Floats) -> Any:
    """Return the mask of the finite entries that could absorb other terms, or None if none can."""
    if logs.min(initial=0) > -MAX_LOG_MAGNITUDE and logs.max(initial=0) < MAX_LOG_MAGNITUDE:
        return None
    mask = (np.abs(logs) >= MAX_LOG_MAGNITUDE) & (logs > -np.inf)
    return mask if mask.any() else None


def promote_large(logs: Any) -> Any:
    """Return `logs`, as exact integers if any is large."""
    return logs if logs.dtype == object or find_large_terms(logs) is None else to_exact(logs)


def add_logs(*terms: Any) -> Any:
    """Return the sum, which is exact if any term is."""
    is_exact = "O" in [term.dtype.kind for term in terms]
    return reduce(np.add, map(to_exact, terms) if is_exact else terms)


def assign_logs(logs: Any, index: Any, values: Any) -> Any:
    """Set `logs[index] = values` and return `logs`, or an exact copy if `values` is exact."""
    if object in (logs.dtype, values.dtype):
        logs, values = to_exact(logs), to_exact(values)
    logs[index] = values
    return logs


def round_logs(logs: Floats) -> Floats:
    rounded = logs + ROUNDING_OFFSET
    return np.subtract(rounded, ROUNDING_OFFSET, out=rounded)


def subtract_logs(logs: Any, normalizers: Any) -> Any:
    """Return `logs - normalizers`, without NaN where a normalizer is -inf."""
    return logs - (normalizers if logs.dtype == object else np.maximum(normalizers, LOWEST))


def log_sum_exp(logs: Any) -> Any:
    """Return the log of the sum over the first of two axes."""
    if logs.dtype == object:
        return EXACT.sum(logs, 0)
    return np.logaddexp.reduce(logs) if logs.size <= 64 else log_dot(logs, np.zeros((len(logs), 1)))


def shift_to_float(logs: Any) -> Floats:
    """Return float64 logs that differ from `logs` by a constant along the first axis."""
    if logs.dtype != object:
        return logs  # type: ignore[no-any-return]
    maxima = logs.max(axis=0)
    return to_float(logs - np.where(to_float(maxima) > -np.inf, maxima, 0))


def normalize(weights: Any, log_domain: bool = True) -> Floats:
    """Return probabilities over all axes but the last; zeros where the total weight is 0."""
    flat = weights.reshape(-1, weights.shape[-1])
    flat = exponentiate_shifted(shift_to_float(flat), (0,))[0] if log_domain else flat
    probs: Floats = flat / (np.ones(len(flat)).dot(flat) + TINY)
    return probs.reshape(weights.shape)
