"""The forward and backward recursions, as a `ScanOperator` that runs the body of a `Scan`."""

from collections.abc import Sequence
from math import log
from typing import Any

import numpy as np

from pgmc_engine.backends.numpy.printer import Run
from pgmc_engine.plan.ops import Scan
from pgmc_engine.temporal.inputs import StepValues
from pgmc_engine.temporal.numerics import LOWEST, TINY, log_sum_exp, subtract_logs, to_exact
from pgmc_engine.temporal.template import Rows
from pgmc_runtime.arrays import Floats, Ints

_TOLERANCE = 1e-13
_TINY = np.array(TINY)  # numpy would convert a float in every call


class MessageOperator:
    """Advances messages of shape (states, segments), normalized to a sum (or a maximum) of 1.

    Args:
        inputs: A `DynamicInput` for each dynamic input of the body but the message and the seed.
        rows: The row count.
        epsilon: Added to every entry before normalizing. It exceeds what underflow can lose, so
            the results are then upper bounds.

    Attributes:
        normalizers: Each row's divisor, in the domain of `values`; shape (row_count,).
        min_entry: The smallest entry before normalizing, if the scan has tracked it.
    """

    def __init__(
        self, values: StepValues, scan: Scan, inputs: list[Any], rows: int, epsilon: float = 0.0
    ) -> None:
        self.values, self.scan, self.inputs, self.epsilon = values, scan, inputs, epsilon
        self.log_domain, self.maximize = values.log_domain, values.step.query.maximize
        self.reverse = scan.reverse
        self.stores_input = scan.reverse or self.maximize  # backtracking reads only that
        self._shape_in = [scan.body.sizes[variable] for variable in scan.carry.axes]
        self._shape_out = values.program.shape_in if scan.reverse else values.program.shape_out
        self.state_count = values.program.size_in if scan.reverse else values.program.size_out
        self.guess = self._get_uniform_entry(self.state_count)
        self.normalizers: Any = np.empty(rows, self.guess.dtype)
        self.min_entry: float | None = None
        self._runs, self._ones = dict[bool, Run](), np.ones(self.state_count)

    def _get_uniform_entry(self, size: int) -> Any:
        entry = np.array(0.0 if self.maximize else -log(size) if self.log_domain else 1 / size)
        return to_exact(entry) if self.values.domain == "exact" else entry

    def make_uniform(self, count: int) -> Any:
        """Return `count` uninformative carries."""
        size = self.scan.body.get_size(self.scan.carry.axes)
        return np.full((size, count), entry := self._get_uniform_entry(size), entry.dtype)

    def run_body(self, carry: Floats, inputs: Sequence[Floats]) -> Floats:
        """Return the next messages without normalizing them."""
        count = carry.shape[1]
        if len(self._shape_in) > 1:
            carry = carry.reshape(*self._shape_in, count)
        if (run := self._runs.get(one_row := count == 1 and self.log_domain)) is None:
            run = self._runs[one_row] = self.values.bind(self.scan.body, one_row)
        result: Floats = (run(None, *inputs, carry) if self.reverse else run(carry, *inputs))[1][0]
        if result.shape != (self.state_count, count):
            result = np.broadcast_to(result, (*self._shape_out, count)).reshape(-1, count)
        return result

    def advance(self, carry: Floats, inputs: Sequence[Floats]) -> tuple[Floats, Floats]:
        """Return the next messages and their normalizers. It changes no attribute."""
        result = self.run_body(carry, inputs)
        if self.log_domain:
            totals = np.maximum.reduce(result) if self.maximize else log_sum_exp(result)
            return subtract_logs(result, totals), totals
        result = result + self.epsilon if self.epsilon else result
        divisors = (totals := self._ones.dot(result)) + _TINY
        return result * (1 / divisors) if result.size > 4096 else result / divisors, totals

    def apply(self, carry: Floats, rows: Rows) -> Floats:
        carry, self.normalizers[rows] = self.advance(carry, [x.take(rows) for x in self.inputs])
        return carry

    def compute_distances(self, a: Floats, b: Floats) -> Floats:
        # The distance is relative, because a very improbable state can still win later. No step
        # increases the largest ratio between two messages, so errors at boundaries only add up.
        if self.log_domain:
            a, b = np.maximum(a, LOWEST), np.maximum(b, LOWEST)
            tolerance = _TOLERANCE * (1 - 0.1 * np.maximum(a, b))
        else:
            tolerance = _TOLERANCE * a + TINY
        return np.asarray((np.abs(a - b) / tolerance).max(axis=0))

    def make_basis_state(self, index: int) -> Any:
        state = (np.arange(self.state_count) == index)[:, None].astype(float)
        return np.log(state) if self.log_domain else state

    def compute_transfer(self, ends: Floats, segment_indices: Ints) -> Any:
        if self.log_domain:
            return ends + np.bincount(segment_indices, self.normalizers)
        return np.log(ends) + np.bincount(segment_indices, np.log(self.normalizers))

    def apply_transfer(self, transfer: Floats, start: Floats) -> Any:
        logs = transfer + (start if self.log_domain else np.log(start))[:, None]
        end = (np.maximum if self.maximize else np.logaddexp).reduce(logs)
        end -= max(end.max(), LOWEST)
        end -= 0 if self.maximize else max(np.logaddexp.reduce(end), LOWEST)
        return end if self.log_domain else np.exp(end)
