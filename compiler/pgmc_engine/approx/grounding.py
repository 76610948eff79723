"""Grounds a model under one row of evidence into the graphs that the approximate methods use."""

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.approx import implicit, large_terms
from pgmc_engine.approx.constraints import simplify_graph
from pgmc_engine.approx.graph import FactorGroup, Graph
from pgmc_engine.approx.implicit import ImplicitFactors
from pgmc_engine.definition import CausalIndependence, FactorTemplate, Table
from pgmc_engine.factors import tables as factors
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.formulas import walk_operations
from pgmc_engine.factors.values import compute_log_table, to_logs
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import TooLarge, pluralize
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import DEFAULT_LIMIT, check_memory, make_limits

_MAX_EXPLICIT_SIZE = 256  # a larger causal-independence CPT is never expanded
_MAX_LINK_SIZE = 1 << 24
# Peak bytes for a state, for a message's entry, and for a table's entry and each of its variables.
_STATE_BYTES, _MESSAGE_BYTES, _ENTRY_BYTES = 48, 16, 24


class InferenceProblem(NamedTuple):
    """A static model with one row of evidence."""

    variable_index: VariableIndex
    params: Mapping[str, Floats]
    evidence: Evidence
    target: str = "numpy"
    limit: int = DEFAULT_LIMIT


class GroundModel:
    """The factors of a problem. A wide causal-independence CPD is both implicit and a chain.

    Attributes:
        chain_graph: Every factor, over the model's variables and then the chains' running totals.
        implicit_scopes: The scopes of the implicit factors, each of shape (arity, factors).
        log_scale: The constant that was removed from the log weights of all the graphs.
        kernels: The module with the back end's inner loops, or None for numpy.
        budget_bytes: The memory limit. A lowered limit applies only to exact inference.

    Raises:
        ImpossibleEvidence: The zeros alone rule out the evidence.
        TooLarge: The tables and messages would exceed `budget_bytes`.
    """

    def __init__(self, problem: InferenceProblem) -> None:
        index, params, evidence, target, limit = self.problem = problem
        self.kernels: Any = None
        if target == "numba":  # imported here, because numba is optional
            from pgmc_engine.backends.numba import fields

            self.kernels = fields
        self.budget_bytes, self._size_bytes = make_limits(limit).result_bytes, 0
        self._reserve_memory("each state of each node", _STATE_BYTES * int(index.sizes.sum()))
        self._read = factors.make_reader(index, evidence.values)
        self._observed = _get_observed(problem)
        self._groups, self._wide = list[FactorGroup](), list[tuple[Any, Ints, Ints]]()
        for template in index.definition.templates:
            scopes = index.get_scopes(template).T.astype(np.int32)
            sizes = [index.nodes[ref.node].size for ref in template.scope]
            if not (count := scopes.shape[1]):
                continue
            if isinstance(template.body, CausalIndependence) and prod(sizes) > _MAX_EXPLICIT_SIZE:
                self._add_wide(template, template.body, scopes)
                continue
            self._reserve_tables(template, count, [sizes])
            logs = compute_log_table(template, index, params, self._read)[..., 0]
            self._groups.append(_squeeze_group(scopes, logs))
        self.implicit_scopes = [scopes[:, kept] for _, scopes, kept in self._wide]
        graph, self.log_scale = self._make_chain_graph(False), 0.0
        if any(map(large_terms.has_large_terms, graph.groups)):
            links = graph.groups[len(self._groups) :]
            graph = large_terms.exclude_negligible_states(graph)
            self._groups, self.log_scale = large_terms.shift_large_terms(graph, self._groups)
            graph = Graph(graph.sizes, graph.unary, (*self._groups, *links))
        self.chain_graph = simplify_graph(graph)
        if not self._wide:
            self._groups = []  # on a large grid they are much of the memory

    def _reserve_memory(self, subject: str, size_bytes: int) -> None:
        self._size_bytes += size_bytes
        advice = "use fewer states, or one table for all factors"
        check_memory(f"with {subject}, the method", self._size_bytes, self.budget_bytes, advice)

    def _reserve_tables(self, template: FactorTemplate, count: int, shapes: list[Any]) -> None:
        """Reserve memory for `count` instances that each have a factor of each of the `shapes`."""
        table_count, size = count_tables(template, count), sum(map(prod, shapes))
        tables = _ENTRY_BYTES * table_count * sum(prod(shape) * len(shape) for shape in shapes)
        subject = f"{pluralize(table_count, 'table')} of {size:,} entries for {template.name}"
        self._reserve_memory(subject, tables + _MESSAGE_BYTES * count * sum(map(sum, shapes)))

    def _make_frame(self, template: FactorTemplate) -> Any:
        return factors.make_frame(template, *self.problem[:2], self._read)

    def _make_causes(self, template: Any, scopes: Ints) -> list[FactorGroup]:
        tables = factors.compute_contribution_tables(template, self._make_frame(template))
        logs = implicit.compute_contributions(template.body, [to_logs(*t)[..., 0] for t in tables])
        return [FactorGroup(scopes[list(c.parents)], t) for c, t in zip(template.body.causes, logs)]

    def _add_wide(self, template: FactorTemplate, body: CausalIndependence, scopes: Ints) -> None:
        sizes, shapes = self._make_frame(template).sizes, []
        for parents, transitions, size in decompose(body, sizes[-1]):
            shapes.append([len(transitions), *(sizes[parent] for parent in parents), size])
        if (size := sum(map(prod, shapes))) > _MAX_LINK_SIZE:
            reason = f"the running totals of {template.name} need {size:.3g} table entries"
            raise TooLarge(f"{reason}; the approximate methods allow {_MAX_LINK_SIZE:.3g}")
        self._reserve_tables(template, scopes.shape[1], shapes)
        is_off = np.zeros(scopes.shape[1], bool)
        first, *others = (state for _, state in implicit.sort_outcomes(body))
        if body.op != "sum" and others and first not in others:
            # A noisy-or that is observed to be off factorizes over its causes.
            is_off = self._observed[scopes[-1]] == first
            for variables, tables in self._make_causes(template, scopes) if is_off.any() else ():
                self._groups.append(_squeeze_group(variables, tables[0]).take(is_off))
        if not is_off.all():
            self._wide.append((template, scopes, np.flatnonzero(~is_off)))

    @cached_property
    def implicit(self) -> list[ImplicitFactors]:
        """The wide causal-independence factors, without their chains."""
        return implicit.join_implicit_factors(
            implicit.make_implicit_factors(t.body, s[-1], self._make_causes(t, s)).take(kept)
            for t, s, kept in self._wide
        )

    @cached_property
    def relaxed_graph(self) -> Graph:
        """`chain_graph` with each nonzero link entry raised to 1: an upper bound on all weights."""
        return self._restrict_graph(self._make_chain_graph(True))

    @cached_property
    def table_graph(self) -> Graph:
        """Every factor but the implicit ones, over the model's variables."""
        if not self._wide:
            return self.chain_graph
        sizes = self.problem.variable_index.sizes
        return self._restrict_graph(Graph(sizes, self._make_unary(sizes), tuple(self._groups)))

    def _restrict_graph(self, graph: Graph) -> Graph:
        graph.unary[np.isneginf(self.chain_graph.unary[: len(graph.unary)])] = -np.inf
        return simplify_graph(graph)

    def _make_chain_graph(self, is_relaxed: bool) -> Graph:
        index = self.problem.variable_index
        groups, sizes, count = list(self._groups), [index.sizes], index.count
        for template, scopes, kept in self._wide:
            tables = factors.compute_link_tables(template, self._make_frame(template))
            previous = scopes[-1, kept]  # a placeholder: the first link has one state on that axis
            for cause, table in zip(template.body.causes, tables):
                total, logs = scopes[-1, kept], to_logs(*table)[..., 0]
                if table is not tables[-1]:
                    total = np.arange(count, count := count + len(kept))
                    sizes.append(np.full(len(kept), logs.shape[-2]))
                logs = logs if logs.shape[-1] == 1 else logs[..., kept]
                logs = np.where(logs > -np.inf, 0, logs) if is_relaxed else logs
                scope = np.vstack([previous, scopes[list(cause.parents)][:, kept], total])
                groups.append(_squeeze_group(scope, logs))
                previous = total
        return Graph(all_sizes := np.concatenate(sizes), self._make_unary(all_sizes), tuple(groups))

    def _make_unary(self, sizes: Ints) -> Floats:
        """Return the log likelihood of the evidence, flat over states."""
        starts, observed = np.cumsum(sizes) - sizes, np.flatnonzero(self._observed >= 0)
        unary = np.zeros(len(sizes))
        unary[observed] = -np.inf
        unary = np.repeat(unary, sizes)
        unary[starts[observed] + self._observed[observed]] = 0
        for key, logs in self.problem.evidence.soft.items():
            first = key.start if isinstance(key, range) else key
            unary[starts[first] : starts[first] + logs.size] += logs.ravel()
        return unary


def count_tables(template: FactorTemplate, factor_count: int) -> int:
    """Return how many distinct tables the template's factors have for one row of evidence."""
    if isinstance(body := template.body, Table):
        return 1 if body.instance is None else factor_count
    operations = walk_operations((body, *factors.list_value_refs(template)))
    return factor_count if any(operation.op == "loop" for operation in operations) else 1


def _get_observed(problem: InferenceProblem) -> Ints:
    """Return each variable's observed state index, or -1."""
    index, evidence = problem.variable_index, problem.evidence
    states = np.full(index.count, -1)
    for name, node in index.nodes.items():
        if node.is_input and node.kind == "discrete" and name in evidence.values:
            states[index.first_variable[name] :][: node.element_count] = evidence.values[name][:, 0]
    np.maximum.at(states, evidence.variables, evidence.state_indices[:, 0])
    return states


def _squeeze_group(scopes: Ints, tables: Floats) -> FactorGroup:
    """Return the group without the variables that have one state."""
    slots = tuple(slot for slot, size in enumerate(tables.shape[:-1]) if size == 1)
    return FactorGroup(np.delete(scopes, slots, axis=0) if slots else scopes, tables.squeeze(slots))
