"""Runs generated contractions over named axes, and records them for the passes that go back."""

from collections.abc import Callable, Collection, Mapping
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import USE_APPROXIMATION
from pgmc_runtime.limits import check_memory
from pgmc_runtime.semirings import LOG_UNDERFLOW_FLOOR, MAX_CANCELLATION, MAX_LOG_MAGNITUDE


class Tensor(NamedTuple):
    """An array with an axis for each of the variables in `axes`, and then the row axis."""

    values: Any
    axes: tuple[str, ...]

    def align(self, axes: tuple[str, ...]) -> Any:
        """Return the values, broadcastable to `axes`, which include all of its own."""
        values = self.values.transpose(*[self.axes.index(a) for a in axes if a in self.axes], -1)
        return values[*[slice(None) if axis in self.axes else None for axis in axes]]

    def select(self, states: Mapping[str, Ints], rows: Ints) -> Tensor:
        """Return the slice at `states`, each of which has an entry for each of `rows`."""
        fixed = tuple([axis for axis in self.axes if axis in states])
        free = tuple([axis for axis in self.axes if axis not in states])
        index = *map(states.__getitem__, fixed), rows * (self.values.shape[-1] > 1)
        return Tensor(self.align(free + fixed)[..., *index], free)


class Tape:
    """One forward pass: on logarithms in `semiring` or, if not `is_log`, on probabilities.

    Attributes:
        kept: Variables that `contract` does not sum out.
        operations: Each contraction's result and operands.
        log_bound: The log of the number of assignments that have been summed over.
        log_scale: The log of the number by which the product of the scaled factors is too small.
        magnitude: The sum of the absolute values of the terms of `log_scale`.
    """

    def __init__(self, semiring: Any, is_log: bool, maximize: bool, memory_bytes: int):
        self.semiring, self.is_log, self.maximize = semiring, is_log, maximize
        self.one = Tensor(semiring.encode(np.zeros(1)) if is_log else np.ones(1), ())
        self.operations: list[tuple[Tensor, Tensor, Tensor]] = []
        self.kept, self.size_bytes, self._max_bytes = set[str](), 0, memory_bytes
        self.log_bound, self.magnitude = 0.0, np.zeros(1)
        self.log_scale = np.zeros(1, self.one.values.dtype)

    def contract(self, a: Tensor, b: Tensor | None = None, sum_out: Collection[str] = ()) -> Tensor:
        """Return and record the product of `a` and `b`, summed or maximized over `sum_out`."""
        b = b or self.one
        sizes = dict(zip(a.axes + b.axes, a.values.shape[:-1] + b.values.shape[:-1]))
        axes = tuple([axis for axis in sizes if axis not in sum_out or axis in self.kept])
        self.log_bound += log(prod([size for axis, size in sizes.items() if axis not in axes]))
        self.operations.append((result := self.multiply(a, b, axes), a, b))
        self.size_bytes += 2 * result.values.nbytes  # it and its adjoint
        return result

    def multiply(self, a: Tensor, b: Tensor, axes: tuple[str, ...]) -> Tensor:
        """Return the product reduced to `axes`; one that neither operand has gets length 1."""
        union = tuple(dict.fromkeys(axes + a.axes + b.axes))
        left, right, summed = a.align(union), b.align(union), tuple(range(len(axes), len(union)))
        size_bytes = self.size_bytes + 32 * prod(map(max, left.shape, right.shape))
        check_memory("an exact result", size_bytes, self._max_bytes, USE_APPROXIMATION)
        if not self.is_log:
            return Tensor(np.add.reduce(left * right, summed), axes)
        reduce = np.maximum.reduce if self.maximize or not summed else self.semiring.sum
        return Tensor(reduce(left + right, summed), axes)

    def is_accurate(self, log_totals: Any) -> bool:
        """Return whether float64 was enough for a pass with these totals; see `semirings`."""
        if not all(self.magnitude < MAX_CANCELLATION * (1 + np.abs(log_totals + self.log_scale))):
            return False
        if self.is_log:  # each variable may add some ordinary magnitude of its own
            least = -MAX_LOG_MAGNITUDE - 50 * self.log_bound
            return all((log_totals == -np.inf) | (log_totals > least))
        return self.log_bound < 690 and all(log_totals > LOG_UNDERFLOW_FLOOR + self.log_bound)

    def differentiate(self, result: Tensor, operations: slice) -> dict[int, Any]:
        """Return the adjoint of each tensor that `operations` read, by the `id` of its values."""
        adjoints = {id(result.values): self.one.align(result.axes)}
        for product, a, b in reversed(self.operations[operations]):
            adjoint = Tensor(adjoints[id(product.values)], product.axes)
            adjoints[id(a.values)] = self.multiply(adjoint, b, a.axes).values
            adjoints[id(b.values)] = self.multiply(adjoint, a, b.axes).values
        return adjoints

    def compute_weights(self, tensor: Tensor) -> Floats:
        """Return float64 weights whose maximum in each row is 1: (assignments, rows)."""
        values = tensor.values.reshape(prod(tensor.values.shape[:-1]), -1)
        if not self.is_log:
            return np.asarray(values / values.max(axis=0))
        logs = self.semiring.split_maximum(values, 0)[0]
        return np.asarray(np.exp(logs - logs.max(axis=0)))

    def backtrack(self, span: slice, states: Any, rows: Ints, choose: Callable[..., Ints]) -> None:
        """Extend `states` through the operations in `span`, last first, by `choose(weights)`."""
        for product, a, b in reversed(self.operations[span]):
            if axes := tuple(dict.fromkeys(x for x in a.axes + b.axes if x not in product.axes)):
                joint = self.multiply(a.select(states, rows), b.select(states, rows), axes)
                indices = choose(self.compute_weights(joint))
                states.update(zip(axes, np.unravel_index(indices, joint.values.shape[:-1])))
