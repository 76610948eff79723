"""Cheap tests of a large model's cost, made before it is unrolled into factors."""

from math import inf

import numpy as np

from pgmc_engine.factors.formulas import expand_loops
from pgmc_engine.factors.graph import MAX_FACTORS
from pgmc_engine.plan.ordering import find_order
from pgmc_engine.plan.programs import PROBE_SIZE, check_operations
from pgmc_engine.plan.selection import QueryPattern
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import compute_offsets
from pgmc_runtime.limits import Limits


def check_tractable(index: VariableIndex, pattern: QueryPattern, limits: Limits) -> None:
    """Raise `TooLarge` if one neighborhood of the potentials is by itself far too wide."""
    is_hidden = index.sizes > 1
    is_hidden[list(pattern.observed)] = False
    starts = np.array(pattern.targets, np.intp)
    starts = starts[is_hidden[starts]]
    if pattern.needs_weight and not len(starts):  # then every potential counts, however distant
        starts = np.flatnonzero(is_hidden)
    if len(starts):
        scopes = _find_neighborhood(index, is_hidden.tolist(), int(starts[len(starts) // 2]))
        # One greedy pass may be far from the best order, so it is given a wide margin.
        max_cost = float(limits.operations) ** 1.5
        order = find_order(scopes, index.sizes.tolist(), budget=0, max_cost=max_cost)
        if order.cost == inf:
            check_operations(inf, limits)


def _find_neighborhood(index: VariableIndex, is_hidden: list[bool], start: int) -> list[set[int]]:
    """Return the potentials' scopes within the `PROBE_SIZE` hidden variables nearest to `start`."""
    templates = index.definition.templates
    arrays = [index.get_scopes(t) for t in templates if t.kind != "p" and len(t.scope) > 1]
    if not 0 < sum(map(len, arrays)) <= MAX_FACTORS:  # `FactorGraph` rejects more
        return []
    variables = np.concatenate([array.ravel() for array in arrays])
    arities = np.concatenate([np.full(*array.shape) for array in arrays])
    factors = np.repeat(np.arange(len(arities)), arities)[np.argsort(variables, kind="stable")]
    scope_offsets = compute_offsets(arities)
    factor_offsets = compute_offsets(np.bincount(variables, minlength=index.count))
    queue, nearest, scopes = [start], {start}, dict[int, list[int]]()
    for variable in queue:
        for factor in factors[factor_offsets[variable] : factor_offsets[variable + 1]].tolist():
            scopes[factor] = variables[scope_offsets[factor] : scope_offsets[factor + 1]].tolist()
            for other in scopes[factor]:
                if is_hidden[other] and other not in nearest and len(nearest) < PROBE_SIZE:
                    nearest.add(other)
                    queue.append(other)
    return [nearest.intersection(scope) for scope in scopes.values()]


def count_edges(index: VariableIndex) -> int:
    """Return the total length of the scopes of all factors."""
    templates = index.definition.templates
    return sum(expand_loops(t.loops).instance_count * len(t.scope) for t in templates)


def has_few_factors(index: VariableIndex, max_count: int) -> bool:
    """Return whether the factor graph has at most `max_count` variables, and as many edges."""
    return index.count <= max_count and count_edges(index) <= max_count
