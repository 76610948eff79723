"""The arithmetic of variable elimination: probabilities, their logarithms, or exact logarithms.

Each input factor is first scaled so that its largest entry that the evidence allows is 1. A pass
on probabilities is then valid if its total exceeds exp(LOG_UNDERFLOW_FLOOR) times the most that
the factors can sum to: one underflow loses under 1e-307, which float64 could not show in such a
total. A pass on logarithms is valid unless entries below -MAX_LOG_MAGNITUDE decide the total:
there float64 rounds away other factors' terms, and the pass must be repeated on integers.
"""

from math import inf, log
from typing import Any

import numpy as np

LOG_UNDERFLOW_FLOOR = log(1e-280)
MAX_LOG_MAGNITUDE = 1e5
MAX_CANCELLATION = 1e7  # ratio of the terms to their sum, above which float64 loses the sum
MIN_LOG_SCALE = -np.finfo(float).max  # subtracted in place of -inf, which would give NaN

_FRACTION_BITS, _FIXED_MINUS_INFINITY = 64, -1 << 1200


def _to_fixed_point(value: float) -> int:
    numerator, denominator = (0, 0) if value == -inf else value.as_integer_ratio()
    return (numerator << _FRACTION_BITS) // denominator if denominator else _FIXED_MINUS_INFINITY


def _from_fixed_point(value: int) -> float:
    return value / (1 << _FRACTION_BITS) if value.bit_length() < 1024 + _FRACTION_BITS else -inf


class LogSemiring:
    """Sums of products on float64 logarithms. `+` is the product."""

    def encode(self, logs: Any) -> Any:
        """Return float64 logarithms as elements of this semiring."""
        return logs

    def decode(self, values: Any) -> Any:
        """Return elements of this semiring as float64 logarithms."""
        return values

    def split_maximum(self, values: Any, axes: Any) -> tuple[Any, Any]:
        """Return float64 logarithms less their maximum over `axes`, and that maximum."""
        maximum = values.max(axis=axes, keepdims=True)
        return self.decode(values - np.where(maximum == -inf, 0, maximum)), maximum

    def sum(self, values: Any, axes: Any) -> Any:
        """Return the logarithm of the sum over `axes`."""
        shifted, maximum = self.split_maximum(values, axes)
        return maximum.squeeze(axes) + self.encode(np.log(np.exp(shifted).sum(axis=axes)))


class ExactLogSemiring(LogSemiring):
    """The same on fixed-point Python integers, whose sums are exact at any magnitude."""

    def encode(self, logs: Any) -> Any:
        return np.asarray(np.frompyfunc(_to_fixed_point, 1, 1)(logs), object)

    def decode(self, values: Any) -> Any:
        return np.asarray(np.frompyfunc(_from_fixed_point, 1, 1)(values), float)
