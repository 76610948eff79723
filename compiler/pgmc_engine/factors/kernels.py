"""The functions that generated formulas and factor tables call, besides numpy's."""

from binascii import a2b_base64
from collections.abc import Sequence
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmc_runtime.arrays import Features, Floats, Ints
from pgmc_runtime.errors import InvalidFactor

ROW_SUM_TOLERANCE = 1e-6

_BLOCK_SIZE = 1 << 16


def unpack(shape: tuple[int, ...], kind: str, text: str) -> NDArray[Any]:
    """Decode base64 of little-endian 8-byte floats (`kind` "f") or integers ("i")."""
    return np.frombuffer(a2b_base64(text), f"<{kind}8").astype(f"{kind}8").reshape(shape)


def broadcast_with(array: Any, *shapes: tuple[int, ...]) -> NDArray[Any]:
    """Broadcast `array` against `shapes`. Unlike numpy's helpers, it accepts over 32 axes."""
    axes = zip_longest(*(shape[::-1] for shape in (np.shape(array), *shapes)), fillvalue=1)
    return np.broadcast_to(array, [min(sizes) and max(sizes) for sizes in axes][::-1])


def lookup(array: NDArray[Any], *indices: Any, rank: int = 0) -> Any:
    """Index the leading axes of `array` with broadcastable indices.

    Indices are clipped: the compiler has checked all that are used, and the rest lie in branches
    that are not taken. Remaining axes of `array` move in front of `rank` broadcast axes.
    """
    clipped = (
        min(max(i, 0), size - 1) if type(i) is int else np.clip(i, 0, size - 1).astype(np.intp)
        for i, size in zip(indices, array.shape)
    )
    selected, free_count = np.asarray(array[tuple(clipped)]), array.ndim - len(indices)
    if not free_count:
        return selected
    selected = selected.reshape(*[1] * (rank + free_count - selected.ndim), *selected.shape)
    return np.moveaxis(selected, range(-free_count, 0), range(free_count))


class FeatureMatrix(Features):
    """`Features` with numpy's matrix product. Other back ends override its methods."""

    def rows_last(self, sums: Floats) -> Floats:
        """Return the transpose of `sums`, in the memory layout that the back end prefers."""
        return np.ascontiguousarray(sums.T)

    def multiply(self, matrix: Floats) -> Floats:
        """Return each row's weighted sum of the rows of `matrix`: (rows, *matrix.shape[1:])."""
        counts, flat = np.diff(self.offsets), matrix.reshape(len(matrix), prod(matrix.shape[1:]))
        total, order = np.zeros((len(counts), flat.shape[1])), np.argsort(counts, kind="stable")
        # Rows with equal feature counts make a dense product, in blocks that stay in the cache.
        for group in np.split(order, np.flatnonzero(np.diff(counts[order])) + 1):
            count = int(counts[group[:1]].sum())
            step = max(_BLOCK_SIZE // max(count * flat.shape[1], 1), 1)
            for start in range(0, len(group) if count else 0, step):
                entries = self.offsets[rows := group[start : start + step], None] + np.arange(count)
                terms = flat.take(self.indices[entries], axis=0)
                total[rows] = (self.weights[entries][:, None] @ terms)[:, 0]
        return total.reshape(len(counts), *matrix.shape[1:])

    def index_rows(self) -> Ints:
        """Return the row indices, along the axis of a factor's table that the rows stand for."""
        return np.arange(len(self.offsets) - 1)


def sum_weights(features: Features, param: Floats, *indices: Any, rank: int) -> Any:
    """Return `param[feature, *indices]` summed over each row's features, the row axis last."""
    matrix: Any = FeatureMatrix(*features) if type(features) is Features else features
    sums, rows, width = matrix.multiply(param), matrix.index_rows(), prod(param.shape[1:])
    columns = lookup(np.arange(width).reshape(param.shape[1:]), *indices, rank=rank)
    is_identity = columns.shape[-1:] == (1,) and np.array_equal(columns.ravel(), np.arange(width))
    if is_identity and rows.ndim == 1:
        return matrix.rows_last(sums.reshape(-1, width)).reshape(*columns.shape[:-1], -1)
    return lookup(sums, rows, *indices, rank=rank)


def log_sigmoid(x: Any) -> Any:
    """Return log(1 / (1 + exp(-x))) without overflow."""
    return -np.logaddexp(0.0, np.negative(x))


def sigmoid(x: Any) -> Any:
    """Return 1 / (1 + exp(-x)) without overflow."""
    return np.exp(log_sigmoid(x))


def stack(items: Sequence[Any], rank: int) -> Any:
    """Return a vector of `items`, its own axis in front of `rank` broadcast axes."""
    shapes = {(1,) * rank, *map(np.shape, items)}
    return np.stack([broadcast_with(item, *shapes) for item in items])


def choose(index: Any, options: Any) -> Any:
    """Return `options[index]` elementwise."""
    if isinstance(index, int):
        return options[index]
    return np.select([np.equal(index, k) for k in range(len(options))], list(options))


def index_states(*sizes: int) -> list[Ints]:
    """Return the state indices of each variable in a scope, broadcast to (*sizes, 1, 1)."""
    return [np.arange(n).reshape(-1, *[1] * (len(sizes) + 1 - k)) for k, n in enumerate(sizes)]


class FactorCheck(NamedTuple):
    """Validates what the formulas of the factor `name` give. The last axis is always the row."""

    name: str
    reads_inputs: bool = False

    def reject(self, is_invalid: Any, defect: str) -> None:
        """Raise `InvalidFactor` if any entry of the mask `is_invalid` is true."""
        if np.any(is_invalid):
            rows = np.unique(is_invalid.nonzero()[-1]) if self.reads_inputs else ()
            cause = "params and inputs" if self.reads_inputs else "params"
            error = InvalidFactor(f"these {cause} give {self.name} {defect}", rows)
            error.factor, error.defect = self.name, defect
            raise error

    @np.errstate(all="ignore")
    def check_entries(self, kind: str, values: Floats, is_log: bool) -> None:
        """Reject entries that no "p", "psi" or "energy" can have. If `is_log`, they are log psi."""
        if kind != "energy":
            is_valid = (is_log | (values >= 0)) & (values < np.inf)
            self.reject(~is_valid, "a negative, infinite or NaN entry")
        elif not (values.max(initial=0) if is_log else -values.min(initial=0)) < np.inf:
            self.reject(
                ~((values if is_log else -values) < np.inf),
                "an energy that is not a number, or is -inf",
            )
        if kind == "p":
            sums = (np.exp(values) if is_log else values).sum(axis=-3)
            self.reject(np.abs(sums - 1) > ROW_SUM_TOLERANCE, "a row that does not sum to 1")

    def compute_logs(
        self, kind: str, sizes: tuple[int, ...], value: Any, is_log: bool = False
    ) -> Any:
        """Check a formula's value. Return its logs: (*sizes, instances or 1, rows or 1)."""
        self.check_entries(
            kind, values := broadcast_with(np.asarray(value, float), (*sizes, 1, 1)), is_log
        )
        return values if is_log else -values if kind == "energy" else np.log(values)
