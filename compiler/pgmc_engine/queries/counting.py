"""The solver for expected counts, which reads them from the reverse pass."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.definition import Table
from pgmc_engine.factors.formulas import expand_loops
from pgmc_engine.factors.graph import Factor
from pgmc_engine.queries.precision import MIN_EXACT_LOG, to_weights
from pgmc_engine.queries.solver import PlanSolver, Result
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence

type TableKey = tuple[int, int | None]  # a template, and a link of its decomposition


class CountTables(dict[TableKey, Floats]):
    """Each table's counts, shape (entries, instances or 1, rows or 1). They add and scale."""

    __array_ufunc__ = None

    def __rmul__(self, weight: Any) -> CountTables:
        return CountTables({key: weight * counts for key, counts in self.items()})

    def __add__(self, other: CountTables) -> CountTables:
        return CountTables({key: counts + other[key] for key, counts in self.items()})


class ScatterAdd(NamedTuple):
    """Adds one factor's posterior to the entries of its table."""

    key: TableKey
    instance: int
    strides: list[tuple[int, int]]  # (index in `pattern.observed`, stride) of each such variable
    child: int | None  # that index for an observed child, which may be missing
    hidden_offsets: Ints  # of each assignment of the hidden variables, shape (assignments, 1)
    observed_offsets: Ints | None  # the same for the observed variables, if there are few
    is_per_row: bool


class CountSolver(PlanSolver):
    """Options: (sample weights,). Values: `CountTables`. An impossible row counts nothing.

    Attributes:
        scatters: For each input, whether the program outputs its belief, and its factors' ops.
    """

    kind = "counts"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.shapes: dict[TableKey, tuple[int, int]] = {}
        self.scatters: list[tuple[bool, list[ScatterAdd]]] = []
        groups = [(op.scope, op.factors) for op in self.selection.inputs if op.factors]
        observed = {variable: i for i, variable in enumerate(self.pattern.observed)}
        for scope, indices in [*groups, ((), self.selection.scalars)]:
            factors = map(self.values.graph.factors.__getitem__, indices)
            ops = [self._make_op(f, scope, observed) for f in factors if f.template is not None]
            self.scatters.append((bool(scope), ops))

    def _make_op(self, factor: Factor, hidden: Sequence[int], observed: Any) -> ScatterAdd:
        assert factor.template is not None
        graph, key = self.values.graph, (factor.template, factor.link)
        sizes = [self.sizes[variable] for variable in factor.scope]
        strides = {variable: prod(sizes[i + 1 :]) for i, variable in enumerate(factor.scope)}
        if key not in self.shapes:
            template = graph.variable_index.definition.templates[factor.template]
            is_shared = isinstance(template.body, Table) and template.body.instance is None
            instance_count = 1 if is_shared else expand_loops(template.loops).instance_count
            self.shapes[key] = prod(sizes), instance_count

        def compute_offsets(variables: Sequence[int]) -> Ints:
            offsets = np.zeros(1, np.intp)
            for v in variables:
                offsets = np.add.outer(offsets, np.arange(self.sizes[v]) * strides[v]).ravel()
            return offsets[:, None]

        hidden_offsets, sliced = compute_offsets(hidden), [v for v in strides if v in observed]
        return ScatterAdd(
            key,
            factor.instance if self.shapes[key][1] > 1 else 0,
            [(observed[v], strides[v]) for v in sliced],
            None if factor.child is None else observed.get(factor.child),
            hidden_offsets,
            compute_offsets(sliced) if prod(sizes) <= 2 * len(hidden_offsets) ** 2 else None,
            factor.template in graph.computed,
        )

    @np.errstate(all="ignore")
    def solve(self, evidence: Evidence, options: Any = (), exact: bool = False) -> Result:
        (sample_weight,), row_count, tables = options, evidence.row_count, CountTables()
        computed = self.values.graph.computed
        for key, shape in self.shapes.items():
            tables[key] = np.zeros((*shape, row_count if key[0] in computed else 1))
        log_weights = np.empty(row_count, object if exact else float)
        for rows, _, states, result in self.iterate_passes(evidence):
            log_weights[rows] = weights = result.add_offset(result.log_weight, exact)
            counted = result.is_valid & (weights > (MIN_EXACT_LOG if exact else -np.inf))
            weights = sample_weight[rows] * counted
            self.add_counts(tables, result, states, rows, weights)
            del result
        return Result(log_weights, tables)

    def add_counts(self, out: Any, result: Any, states: Ints, rows: Ints, weights: Floats) -> None:
        """Add the beliefs in a `PassResult`, each row's times its weight, to the `CountTables`."""
        is_missing, states = states < 0, np.maximum(states, 0, dtype=np.intp)
        has_missing, outputs = np.ravel(is_missing.any(axis=1)).tolist(), iter(result.outputs)
        for has_belief, ops in self.scatters:
            belief, scale, posterior = np.ones((1, 1)), weights, None
            if has_belief:
                belief = np.asarray(next(outputs))
                width = belief.shape[-1] if self.is_batched else 1
                belief = to_weights(belief.reshape(-1, width), result.log_domain)
                if not np.isfinite(total := np.ones(len(belief)).dot(belief)).all():
                    belief = np.where(total < np.inf, belief, 0)  # in rows that are rerun
                scale = np.where(weights > 0, weights / total, 0.0)
            for op in ops:
                counts = out[op.key][:, op.instance]
                if not op.strides and not op.is_per_row:
                    summed = scale if belief.shape[1] > 1 else scale.sum(keepdims=True)
                    counts[op.hidden_offsets[:, 0], 0] += belief.dot(summed)
                    continue
                posterior = belief * scale if posterior is None else posterior
                offsets: Any = sum(states[i] * stride for i, stride in op.strides)
                # A missing child was summed out, and counts nothing.
                is_partial = op.child is not None and has_missing[op.child]
                kept = ~is_missing[op.child] if is_partial else None
                if op.observed_offsets is not None and not op.is_per_row:
                    offsets = offsets if kept is None else np.where(kept, offsets, -1)
                    matches = (op.observed_offsets == offsets).T.astype(float)
                    counts[op.hidden_offsets + op.observed_offsets.T, 0] += posterior @ matches
                    continue
                entries = op.hidden_offsets + offsets
                added = posterior if kept is None else posterior * kept
                if op.is_per_row:
                    counts[entries, rows] += added
                else:
                    counts[:, 0] += np.bincount(entries.ravel(), added.ravel(), len(counts))
