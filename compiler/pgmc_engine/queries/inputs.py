"""Evaluates a plan's inputs under evidence: gathers from tables, formulas, and indicators."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.factors.graph import Factor
from pgmc_engine.factors.values import FactorValues, exponentiate_shifted
from pgmc_engine.plan.ops import Axes
from pgmc_engine.plan.selection import QueryPattern, Selection
from pgmc_engine.queries.densities import DensityStack
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence

_MAX_LOOPED_LOOKUPS = 10  # up to which a Python loop computes indices faster than numpy


class Problem(NamedTuple):
    """A query pattern with the factors that it needs, under one set of params."""

    values: FactorValues
    pattern: QueryPattern
    selection: Selection


class Inputs:
    """The inputs for one pattern, in one domain. Unless `is_batched`, they have no row axis.

    A lookup indexes a table whose first axis is the assignment of its observed variables.

    Attributes:
        log_scale: The log of the constant by which the tables were divided.
        bases: For each lookup, the index where every observed state is 0.
        strides: For each lookup, (index in `pattern.observed`, stride) of its variables.
        gathered: The table of each lookup that is an input by itself. These lookups come first.
        fused: For each fused input, its log tables concatenated, and its lookups.
        scalars: The same for the fully observed factors, which only add to the log scale.
    """

    def __init__(self, problem: Problem, log_domain: bool, is_batched: bool) -> None:
        values, pattern, selection = problem
        self.values, self.pattern = values, pattern
        self.log_domain, self.is_batched, self.log_scale = log_domain, is_batched, 0.0
        self._observed = {variable: i for i, variable in enumerate(pattern.observed)}
        self.constants: list[Floats] = []
        self.bases: list[int] = []
        self.strides: list[list[tuple[int, int]]] = []
        self.gathered: list[Floats] = []
        self.fused: list[tuple[Floats, slice]] = []
        self._formulas: list[tuple[Axes, Factor, Ints | DensityStack]] = []
        for kind, scope, indices in selection.inputs:
            factors = [values.graph.factors[index] for index in indices]
            if kind == "table":
                self.constants.append(np.ascontiguousarray(self._get_table(factors[0], log_domain)))
            elif kind == "gather":
                table = self._add_lookup(factors[0], scope, log_domain)
                self.gathered.append(self._arrange(table))
            elif kind == "fused":
                self.fused.append(self._add_fused_lookups(factors, scope))
            elif kind == "formula":
                self._formulas.append((scope, factors[0], np.array([f.instance for f in factors])))
            elif kind == "density":
                self._formulas.append((scope, factors[0], DensityStack(values, factors)))
        scalars = [values.graph.factors[index] for index in selection.scalars]
        self.scalars = self._add_fused_lookups(scalars, ()) if scalars else None
        width = max(map(len, self.strides), default=0)
        padded = np.array([row + [(0, 0)] * (width - len(row)) for row in self.strides], np.intp)
        padded = padded.reshape(len(padded), width, 2)
        self._columns, self._strides = padded.transpose(2, 0, 1).copy()
        self._bases = np.array(self.bases, np.intp)
        self.indicators = Indicators(pattern.indicated, values.graph.sizes, log_domain, is_batched)

    def _arrange(self, array: Floats) -> Floats:
        """Return a contiguous array, with the first axis moved last if it becomes the row axis."""
        return np.ascontiguousarray(np.moveaxis(array, 0, -1) if self.is_batched else array)

    def _get_table(self, factor: Factor, log_domain: bool) -> Floats:
        table, log_scale = self.values.get_table(factor, log_domain)
        self.log_scale += log_scale.item()
        return table[..., 0]

    def _add_lookup(self, factor: Factor, scope: Axes, log_domain: bool) -> Floats:
        observed = [variable for variable in factor.scope if variable in self._observed]
        table, count = self._get_table(factor, log_domain), len(observed)
        table = table.transpose([factor.scope.index(v) for v in (*observed, *scope)])
        if may_be_missing := self.is_batched and factor.child in observed:
            # State index -1 then selects the sum over the child, which is 1.
            ones = np.full_like(table.take([0], count - 1), 0.0 if log_domain else 1.0)
            table = np.concatenate([ones, table], count - 1)
        strides = accumulate(table.shape[:count][:0:-1], int.__mul__, initial=1)
        self.strides.append([(self._observed[v], step) for v, step in zip(observed[::-1], strides)])
        self.bases.append(int(may_be_missing))
        return table.reshape(-1, *table.shape[count:])

    def _add_fused_lookups(self, factors: list[Factor], scope: Axes) -> tuple[Floats, slice]:
        first = len(self.bases)
        tables = [self._add_lookup(factor, scope, True) for factor in factors]
        for i, offset in enumerate(accumulate(map(len, tables[:-1])), first + 1):
            self.bases[i] += offset
        return np.concatenate(tables), slice(first, len(self.bases))

    def _compute_indices(self, states: Ints) -> Any:
        """Return each lookup's index: a list for one case, or an array (lookups, rows)."""
        if self.is_batched:
            offsets = np.einsum("fw,fwr->fr", self._strides, states[self._columns])
            return offsets + self._bases[:, None]
        if len(self.bases) > _MAX_LOOPED_LOOKUPS:
            return (np.vecdot(self._strides, states.take(self._columns)) + self._bases).tolist()
        indices = self.bases.copy()
        for i, strides in enumerate(self.strides):
            for column, stride in strides:
                indices[i] += states.item(column) * stride
        return indices

    def evaluate(self, evidence: Evidence, states: Ints) -> tuple[list[Floats], Any]:
        """Return the dynamic inputs, and the log of the scale that their product lacks.

        Args:
            states: The state indices of `pattern.observed`, shape (variables, rows).
        """
        log_scale: Any = self.log_scale
        indices = self._compute_indices(states)
        if self.is_batched:
            inputs = [table.take(i, axis=-1) for table, i in zip(self.gathered, indices)]
            if self.scalars:
                log_scale += np.add.reduce(self.scalars[0].take(indices[self.scalars[1]]))
        else:
            inputs = list(map(np.ndarray.__getitem__, self.gathered, indices))
            if self.scalars:
                log_scale += sum(map(self.scalars[0].item, indices[self.scalars[1]]))
        for table, lookups in self.fused:
            product = np.add.reduce(table.take(indices[lookups], axis=0))
            log_scale += self._append_logs(inputs, self._arrange(product), table.ndim - 1)
        if self._formulas:
            log_scale += self.append_formulas(inputs, evidence, states)
        if self.pattern.indicated:
            log_scale += self.indicators.append(inputs, evidence)
        return inputs, log_scale

    def _append_logs(self, inputs: list[Floats], logs: Floats, rank: int) -> Any:
        array, scale = (logs, 0) if self.log_domain else exponentiate_shifted(logs, (*range(rank),))
        inputs.append(array)
        return scale

    def append_formulas(self, inputs: list[Floats], evidence: Evidence, states: Ints) -> Any:
        """Append the inputs that read `evidence.values`, and return their log scale.

        The scale is NaN in a row that has a large positive term, for `ShiftedPasses` to rerun.
        """
        total: Any = 0.0
        bound, row_count = None, evidence.row_count
        for scope, factor, source in self._formulas:
            log_scale = None
            if isinstance(source, DensityStack):
                table = source.compute_logs(evidence.values)
            elif (bound := bound or self.values.bind(evidence.values)) and len(source) > 1:
                table = bound.get_log_tables(factor, source).sum(axis=-2)
            else:
                table, log_scale = bound.get_table(factor, self.log_domain)
            if scope != factor.scope or table.shape[-1] != row_count:
                table = slice_table(table, factor.scope, scope, self._observed, states)
            table = table if self.is_batched else table[..., 0]
            if log_scale is None:
                total = total + self._append_logs(inputs, table, len(scope))
            else:
                inputs.append(table)
                total = total + (log_scale if self.is_batched else log_scale.item())
        if bound and bound.has_large_entry is not False:
            total = np.where(bound.has_large_entry, np.nan, total)
            return total if self.is_batched else total.item()
        return total


def slice_table(table: Floats, scope: Axes, hidden: Axes, observed: Any, states: Ints) -> Floats:
    """Return `table`, shape (*scope, ..., rows or 1), at each row's states: (*hidden, ..., rows).

    Args:
        observed: Variable -> its index in `states`, whose shape is (variables, rows).
    """
    table = np.broadcast_to(table, (*table.shape[:-1], states.shape[1]))
    sliced = [variable for variable in scope if variable in observed]
    other_axes = range(len(scope), table.ndim - 1)
    table = table.transpose(*map(scope.index, hidden), *other_axes, *map(scope.index, sliced), -1)
    if not sliced:
        return table
    return table[..., *(states[observed[v]] for v in sliced), np.arange(states.shape[1])]


class Indicators:
    """A vector for each of `variables`: its soft evidence, and 0 off its observed state."""

    def __init__(self, variables: Axes, sizes: list[int], log_domain: bool, is_batched: bool):
        self.log_domain, self.is_batched = log_domain, is_batched
        self._indices = {variable: i for i, variable in enumerate(variables)}
        self._sizes = [sizes[variable] for variable in variables]
        zero, one = (-np.inf, 0.0) if log_domain else (0.0, 1.0)
        ones = {size: np.full((size,) * (size > 1), one) for size in set(self._sizes)}
        self._ones = [ones[size] for size in self._sizes]
        # Every one-hot vector is a view of this buffer, so no identity matrix is needed.
        self._center = max(self._sizes, default=0)
        self._one_hot = np.full(2 * self._center + 1, zero)
        self._one_hot[self._center] = one

    def append(self, inputs: list[Floats], evidence: Evidence) -> Any:
        """Append the indicators to `inputs`, and return their log scale."""
        vectors, total = self._make_hard_indicators(evidence), 0.0
        for i, weights, log_scale in self.iterate_soft(evidence):
            vectors[i] = vectors[i] + weights if self.log_domain else vectors[i] * weights
            total = total + log_scale
        inputs += vectors
        return total

    def iterate_soft(self, evidence: Evidence) -> Iterator[tuple[int, Floats, Any]]:
        """Yield the index, the weights and the log scale of each indicator with soft evidence."""
        for variable, weights in evidence.soft.items():
            if (i := self._indices.get(variable)) is not None:
                weights, log_scale = weights if self.is_batched else weights[:, 0], 0.0
                if not self.log_domain:
                    weights, log_scale = exponentiate_shifted(weights, (0,))
                yield i, weights if self._sizes[i] > 1 else weights[0], log_scale

    def _make_hard_indicators(self, evidence: Evidence) -> list[Floats]:
        vectors, states = list(self._ones), evidence.state_indices
        if self.is_batched:
            vectors = [np.broadcast_to(v[..., None], (*v.shape, states.shape[1])) for v in vectors]
        columns = states if self.is_batched else states[:, 0].tolist()
        for variable, state in zip(evidence.variables.tolist(), columns):
            if (i := self._indices.get(variable)) is None or (size := self._sizes[i]) == 1:
                continue
            if self.is_batched:
                allowed = (np.arange(size)[:, None] == state) | (state < 0)
                vectors[i] = np.where(allowed, 0.0, -np.inf) if self.log_domain else allowed * 1.0
            elif state >= 0:
                vectors[i] = self._one_hot[self._center - state : self._center - state + size]
        return vectors
