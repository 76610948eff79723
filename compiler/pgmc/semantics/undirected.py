"""Undirected edges: lists their cliques, checks potentials against them, and implies the rest."""

from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
lazy import networkx

from pgmc.semantics.context import Context
from pgmc.semantics.errors import SemanticError
from pgmc.semantics.implied import ImpliedFactors, make_variable_index, unravel_variables
from pgmc.semantics.iteration import bind_columns
from pgmc.semantics.scopes import Factors, LocatedFactor
from pgmc.semantics.terms import make_key
from pgmc.semantics.values import Element, LoopColumn
from pgmc_engine.definition import Ref, Steps
from pgmc_engine.factors.formulas import InstanceCounter
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Ints

type Time = tuple[str, int] | None  # ("step", k), ("lag", k), or None for a static node
type _Pairs = Sequence[_Pair]


def enter_cliques(context: Context, name: str, edges: Factors, maximal: bool) -> Iterator[Context]:
    """Yield a context that binds `name` for each group of cliques over the same node arrays."""
    if not edges:
        raise SemanticError("there are no `--` edges, so there are no cliques")
    if any(edge.template.steps for edge in edges):
        hint = "write a `clique` statement for each kind"
        raise SemanticError("cliques cannot be listed when there are temporal edges", hint=hint)
    graph: Any = networkx.Graph()
    variables = make_variable_index(context.env)
    for edge in edges:
        context.errors.count_steps(edge.nest.instance_count // 2)
        graph.add_edges_from(variables.get_scopes(edge.template).tolist())
    cliques: set[tuple[int, ...]] = set()
    for clique in map(sorted, networkx.find_cliques(graph)):
        # Counted first, because one large clique has more subsets than could be listed.
        context.errors.count_steps(len(clique) if maximal else 2 ** min(len(clique), 60))
        for size in range(len(clique) if maximal else 1, len(clique) + 1):
            cliques.update(combinations(clique, size))
    groups: dict[tuple[str, ...], list[tuple[int, ...]]] = {}
    for ids in sorted(cliques, key=lambda ids: (len(ids), ids)):
        groups.setdefault(tuple(variables.get_node(v).name for v in ids), []).append(ids)
    for names, rows in groups.items():
        inner, nodes = context.fork_context(), [variables.nodes[node] for node in names]
        columns = [*unravel_variables(variables, *pair) for pair in zip(names, np.transpose(rows))]
        loop_names = [f"{name}#{index}" for index in range(len(columns))]
        if columns:
            bind_columns(inner, loop_names, [*map(LoopColumn, columns)])
        indices: Any = map(inner.bindings.pop, loop_names)
        refs = [Ref(node.name, tuple(next(indices) for _ in node.axes)) for node in nodes]
        inner.bindings[name] = [*map(Element, refs, nodes)]
        yield inner


class _Pair(NamedTuple):
    """Two entries of a factor's scope, in all of its instances. Lags count from the later one."""

    factor: LocatedFactor
    scope_indices: tuple[int, int]
    times: tuple[Time, ...]

    @property
    def refs(self) -> list[Ref]:
        return [self.factor.template.scope[index] for index in self.scope_indices]

    def list_keys(self) -> list[Hashable]:
        """Return a structural key for each of the two orders of the pair."""
        ends = [(ref.node, make_key(ref.indices), time) for ref, time in zip(self.refs, self.times)]
        loops = self.factor.template.loops if any(ref.indices for ref in self.refs) else ()
        key = make_key(tuple(loop for loop in loops if not isinstance(loop, InstanceCounter)))
        return [(key, *ends), (key, *ends[::-1])]

    def get_ids(self, variables: VariableIndex) -> Ints:
        """Return the two variables of each instance, shape (instance_count, 2)."""
        return variables.get_scopes(self.factor.template)[:, self.scope_indices]


def _list_pairs(factors: Factors, excluded: Container[str] = ()) -> Iterator[_Pair]:
    for factor in factors:
        scope, steps = factor.template.scope, factor.template.steps
        for pair in combinations([i for i, r in enumerate(scope) if r.node not in excluded], 2):
            yield _Pair(factor, pair, _normalize_lags([_get_time(scope[i], steps) for i in pair]))


def _get_time(ref: Ref, steps: Steps | None) -> Time:
    if ref.lag is None:
        return None if ref.step is None else ("step", ref.step)
    return ("lag", ref.lag) if not steps or steps.last is None else ("step", steps.last - ref.lag)


def _normalize_lags(times: Sequence[Time]) -> tuple[Time, ...]:
    min_lag = min((time[1] for time in times if time and time[0] == "lag"), default=0)
    return tuple(("lag", t[1] - min_lag) if t and t[0] == "lag" else t for t in times)


def _generalize_times(times: tuple[Time, ...]) -> set[tuple[Time, ...]]:
    """Return `times`; and if they are numbered steps, the lags of which they are one instance."""
    if any(time and time[0] == "lag" for time in times):
        return {times}
    return {times, _normalize_lags([time and ("lag", -time[1]) for time in times])}


def _find_unmatched(variables: VariableIndex, pairs: _Pairs, others: _Pairs) -> Iterator[Any]:
    """Yield the pairs with instances that are not among `others`, and their variables."""
    keys, count = {*other.list_keys() for other in others}, variables.count
    pairs = [pair for pair in pairs if pair.list_keys()[0] not in keys]
    parts: dict[tuple[Time, ...], list[Any]] = {}
    for other in others if pairs else ():
        first, second = other.get_ids(variables).T
        parts.setdefault(other.times, []).append(first * count + second)
        parts.setdefault(other.times[::-1], []).append(second * count + first)
    codes_by_times = {times: np.sort(np.concatenate(arrays)) for times, arrays in parts.items()}
    for pair in pairs:
        ids = pair.get_ids(variables)
        for times in _generalize_times(pair.times) & codes_by_times.keys():
            codes, targets = codes_by_times[times], ids[:, 0] * count + ids[:, 1]
            ids = ids[codes.take(np.searchsorted(codes, targets), mode="clip") != targets]
        if len(ids):
            yield pair, ids


def check_and_cover_edges(implied: ImpliedFactors, edges: Factors, potentials: Factors) -> Factors:
    """Report potentials that lack an edge, and return an open potential for each uncovered edge."""
    if not edges:
        return []
    variables, errors, edge_pairs = implied.variables, implied.errors, [*_list_pairs(edges)]
    for potential in potentials:
        with errors.catch_errors(potential.location):
            errors.count_steps(len(potential.template.scope) ** 2)
    inputs = {name for name, node in variables.nodes.items() if node.is_input}
    for pair, ids in _find_unmatched(variables, [*_list_pairs(potentials, inputs)], edge_pairs):
        steps = pair.factor.template.steps
        left, right = (implied.format_variable(r, v, steps) for r, v in zip(pair.refs, ids[0]))
        message = t"this is not a clique: there is no edge between {left} and {right}"
        errors.add_error(message, pair.factor.location, t"add `edge {left} -- {right};`")

    groups: dict[Hashable, tuple[LocatedFactor, list[Ref], list[Ints]]] = {}
    for pair, ids in _find_unmatched(variables, edge_pairs, [*_list_pairs(potentials)]):
        refs = [ref._replace(indices=()) for ref in pair.refs]
        key = frozenset(refs), pair.factor.template.steps
        _, order, parts = groups.setdefault(key, (pair.factor, refs, []))
        parts.append(ids if refs == order else ids[:, ::-1])
    factors = []
    for edge, refs, parts in groups.values():
        if len(ids := np.concatenate(parts)) > 1:  # an edge that is written twice is one edge
            first, second = (np.sort(ids, axis=1) if refs[0] == refs[1] else ids).T
            ids = ids[np.sort(np.unique(first * variables.count + second, return_index=True)[1])]
        factors.append(implied.make_factor("psi", refs, ids, edge.template.steps, edge.location))
    return factors
