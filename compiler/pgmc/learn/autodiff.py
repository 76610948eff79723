"""Reverse-mode automatic differentiation of formulas with respect to their params."""

from collections.abc import Callable, Collection
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.factors.expressions import ELEMENTWISE, Expr
from pgmc_engine.factors.formulas import Frame, Term, evaluate
from pgmc_engine.factors.tables import Params
from pgmc_runtime.arrays import Features, Floats
lazy from pgmc.learn.sparse import make_csr_matrix

# (i, get, argument count) -> the derivative by argument i. `get(j)` evaluates argument j lazily.
type DerivativeRule = Callable[[int, Callable[[int], Any], int], Any]


def _differentiate_power(i: int, get: Callable[[int], Any], count: int) -> Any:
    base, exponent = get(0), get(1)
    if i:
        return np.where(base == 0, 0.0, np.float_power(base, exponent) * np.log(base))
    return np.where(exponent == 0, 0.0, exponent * np.float_power(base, exponent - 1))


def _is_extremum(precedes: np.ufunc, i: int, get: Callable[[int], Any], count: int) -> Any:
    """The derivative of `min` or `max`. Of equal arguments, the first gets it."""
    tests = (precedes(get(i), get(j)) if j < i else ~precedes(get(j), get(i)) for j in range(count))
    return reduce(np.logical_and, tests)


def _compute_sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


# Comparisons, logic and `//` are piecewise constant, so they have no rule.
DERIVATIVE_RULES: dict[str, DerivativeRule] = {
    "+": lambda i, get, n: 1,
    "-": lambda i, get, n: -1 if i else 1,
    "neg": lambda i, get, n: -1,
    "*": lambda i, get, n: reduce(ELEMENTWISE["*"], [get(j) for j in range(n) if j != i] or [1]),
    "/": lambda i, get, n: -np.divide(get(0), get(1)) / get(1) if i else np.divide(1, get(1)),
    "%": lambda i, get, n: -ELEMENTWISE["//"](get(0), get(1)) if i else 1,
    "**": _differentiate_power,
    "abs": lambda i, get, n: np.where(get(0) < 0, -1, 1),
    "exp": lambda i, get, n: np.exp(get(0)),
    "log": lambda i, get, n: np.divide(1, get(0)),
    "sqrt": lambda i, get, n: 0.5 / np.sqrt(get(0)),
    "sigmoid": lambda i, get, n: _compute_sigmoid(get(0)) * _compute_sigmoid(-get(0)),
    "log_sigmoid": lambda i, get, n: _compute_sigmoid(-get(0)),
    "logaddexp": lambda i, get, n: _compute_sigmoid(get(i) - get(1 - i)),
    "expm1": lambda i, get, n: np.exp(get(0)),
    "min": partial(_is_extremum, np.less),
    "max": partial(_is_extremum, np.greater),
    "if": lambda i, get, n: (get(0) != 0) == (i == 1),
    "choose": lambda i, get, n: np.equal(get(0), i - 1),
}


def list_operands(term: Expr) -> range:
    """Return the indices of the arguments that `term` is differentiable by."""
    if term.op in ("if", "choose"):
        return range(1, len(term.args))
    if term.op == "component":
        return range(1)
    return range(len(term.args) if term.op in DERIVATIVE_RULES or term.op == "stack" else 0)


def sum_to_shape(array: Any, shape: tuple[int, ...]) -> Floats:
    """Sum `array` over the axes along which an array of `shape` was broadcast."""
    array = np.asarray(array)
    extra = array.ndim - len(shape)
    padded = (1,) * extra + shape[max(-extra, 0) :]
    axes = tuple(i for i, size in enumerate(padded) if size == 1 and array.shape[i] != 1)
    return np.asarray((array.sum(axes, keepdims=True) if axes else array)[(0,) * extra])


def sum_by_index(indices: Any, weights: Any, size: int) -> Any:
    """Return the sum of `weights`, broadcast to `indices`, for each index below `size`."""
    return np.bincount(indices.ravel(), np.broadcast_to(weights, indices.shape).ravel(), size)


class GradientAccumulator:
    """Sums the gradients of many formulas with respect to the params in `names`.

    With `squared`, it sums the squared derivative along each path, which estimates the diagonal
    of the curvature. Call its methods under `np.errstate`.
    """

    def __init__(self, params: Params, names: Collection[str], squared: bool = False) -> None:
        self.params, self.names, self.squared = params, names, squared
        self._totals: dict[str, Floats] = {}
        self._writable: dict[str, Floats] = {}
        self._sparse: dict[str, list[tuple[Features, Floats]]] = {}
        self._scalars: dict[str, list[tuple[tuple[int, ...], float]]] = {}
        self._requires_grad: dict[int, tuple[Term, bool]] = {}
        self._index_arrays: dict[tuple[int, ...], Any] = {}

    def requires_grad(self, term: Term) -> bool:
        """Return whether `term` is differentiable by a param in `names`."""
        if not isinstance(term, Expr):
            return False
        if term.op in ("param", "features"):
            return term.args[0] in self.names
        if id(term) not in self._requires_grad:
            result = any(self.requires_grad(term.args[i]) for i in list_operands(term))
            self._requires_grad[id(term)] = term, result  # holding the term keeps its id unique
        return self._requires_grad[id(term)][1]

    def add_term(self, term: Term, frame: Frame, seed: Floats, sign: int = 1) -> None:
        """Add the gradient of sign * sum(seed * term). `seed` has every axis of the term."""
        values: dict[int, Any] = {}
        if isinstance(term, Expr) and term.op == "neg":  # saves a pass over the seed
            term, sign = term.args[0], -sign

        def get_value(part: Any) -> Any:
            if not isinstance(part, Expr):
                return part
            if id(part) not in values:
                is_inner = part.op in ELEMENTWISE or part.op in DERIVATIVE_RULES
                reduced = Expr(part.op, tuple(map(get_value, part.args))) if is_inner else part
                values[id(part)] = evaluate(reduced, frame)
            return values[id(part)]

        def backpropagate(part: Any, seed: Any) -> None:
            if not self.requires_grad(part):
                return
            op, args = part
            if op == "param" and [*map(type, args[1:])] == [int] * self.params[args[0]].ndim:
                self._scalars.setdefault(args[0], []).append((args[1:], seed.sum()))
            elif op == "param":
                param = self.params[args[0]]
                indices = self._compute_indices(param.shape, args[1:], frame)
                seeds = sum_to_shape(seed, indices.shape)
                self.add_array(args[0], sum_by_index(indices, seeds, param.size))
            elif op == "features":
                self._add_features(part, seed, frame)
            elif op == "stack":
                seeds = sum_to_shape(seed, (len(args), *seed.shape[1 - get_value(part).ndim :]))
                for item, item_seed in zip(args, seeds):
                    backpropagate(item, item_seed)
            elif op == "component":
                vector, index = map(get_value, args)
                seed = sum_to_shape(seed, seed.shape[1 - vector.ndim :])
                backpropagate(args[0], np.stack([seed * (index == k) for k in range(len(vector))]))
            else:
                if op in ("sigmoid", "log_sigmoid"):  # the derivative is equal on broadcast axes
                    seed = sum_to_shape(seed, np.shape(get_value(args[0])))
                for i in filter(lambda i: self.requires_grad(args[i]), list_operands(part)):
                    derivative = DERIVATIVE_RULES[op](i, lambda j: get_value(args[j]), len(args))
                    backpropagate(args[i], self._apply_chain_rule(seed, derivative))

        if isinstance(term, Expr) and term.op == "features" and self.requires_grad(term):
            self._add_features(term, seed, frame, 1 if self.squared else sign)
        else:
            backpropagate(term, self._apply_chain_rule(seed, sign))
        values.clear()  # the recursive closures form a cycle that would keep the arrays alive

    def _apply_chain_rule(self, seed: Floats, derivative: Any) -> Floats:
        derivative = derivative * derivative if self.squared else derivative
        if isinstance(derivative, int):
            return seed if derivative == 1 else seed * derivative
        product: Floats = seed * derivative
        # The derivative of an unselected branch may be NaN, but its seed is 0.
        return product if np.isfinite(derivative).all() else np.where(seed == 0, 0.0, product)

    def _compute_indices(self, shape: tuple[int, ...], index_terms: Any, frame: Frame) -> Any:
        if shape not in self._index_arrays:
            self._index_arrays[shape] = np.arange(prod(shape)).reshape(shape)
        return np.asarray(evaluate(Expr("index", (self._index_arrays[shape], *index_terms)), frame))

    def _add_features(self, term: Expr, seed: Floats, frame: Frame, sign: int = 1) -> None:
        assert frame.read is not None
        name, features = term.args[0], frame.read(term.args[1])
        shape, rows = self.params[name].shape[1:], len(features.offsets) - 1
        indices, width = self._compute_indices(shape, term.args[2:], frame), prod(shape)
        by_row = sum_to_shape(seed, (*indices.shape[:-1], rows))
        if by_row.size != width * rows or not np.array_equal(indices.ravel(), np.arange(width)):
            by_row = sum_by_index(indices * rows + np.arange(rows), by_row, width * rows)
        by_row = by_row.reshape(width, rows)
        if hasattr(features, "add_transposed") and not self.squared:  # on the numba back end
            total = self._get_writable_total(name).reshape(-1, width)
            features.add_transposed(by_row, float(sign), total)
            return
        pending = self._sparse.setdefault(name, [])
        pending.append((features, by_row if sign == 1 else -by_row))
        # Each product allocates an array of the param's size, so chunks are batched.
        if sum(part.size for _, part in pending) > max(2 * self.params[name].size, 1 << 18):
            self._flush_sparse(name)

    def _get_writable_total(self, name: str) -> Floats:
        """Return the running total as an array that no caller shares."""
        total = self._totals.get(name)
        if total is None or total is not self._writable.get(name):
            total = np.zeros(self.params[name].shape) if total is None else total.astype(float, "C")
            self._totals[name] = self._writable[name] = total
        return total

    def _flush_sparse(self, name: str) -> None:
        parts, seeds = zip(*self._sparse.pop(name))
        matrix = make_csr_matrix(parts, len(self.params[name]))
        matrix = matrix.power(2) if self.squared else matrix
        by_row = np.empty((matrix.shape[0], len(seeds[0])))
        product = matrix.T @ np.concatenate([seed.T for seed in seeds], out=by_row)
        if name in self._totals:
            product += self._totals.pop(name).reshape(product.shape)
        self.add_array(name, product)

    def add_array(self, name: str, derivative: Any) -> None:
        """Add a derivative that has the size of the param `name`. It is not copied."""
        derivative = derivative.reshape(self.params[name].shape)
        self._totals[name] = self._totals[name] + derivative if name in self._totals else derivative

    def compute_totals(self) -> dict[str, Floats]:
        """Return the gradient of each param that has one, in the param's shape."""
        for name in list(self._sparse):
            self._flush_sparse(name)
        while self._scalars:
            name, entries = self._scalars.popitem()
            derivative = np.zeros(self.params[name].shape)
            for index, item_seed in entries:
                derivative[index] += item_seed
            self.add_array(name, derivative)
        return self._totals
