"""A static model's factor templates unrolled into factors, and the subgraphs that queries need."""

from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from graphlib import TopologicalSorter
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.definition import CausalIndependence, FactorTemplate, Formula
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.distributions import Normal, Poisson
from pgmc_engine.factors.formulas import walk_operations
from pgmc_engine.factors.tables import compute_contribution_tables, list_value_refs, make_frame
from pgmc_engine.graph import find_reachable
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.errors import USE_APPROXIMATION, TooLarge

MAX_VARIABLES = 250_000
MAX_FACTORS = 1_000_000

_MAX_UNDECOMPOSED_SIZE = 1024  # up to which a `CausalIndependence` table is cheaper than its chain


class Factor(NamedTuple):
    """One instance of a template, or one link of an instance's decomposition."""

    scope: tuple[int, ...]  # without the variables that have a single state, or none
    child: int | None  # the variable whose CPD this is
    template: int | None  # None for the factor of ones on a variable that has no other factor
    instance: int = 0
    link: int | None = None  # the index in the chain of a `CausalIndependence`


class FactorGraph:
    """The structure alone, so it outlives a change of params.

    Variables from `variable_index.count` on are the running totals of decomposed CPDs.

    Attributes:
        cpds: Variable -> the index of its CPD in `factors`.
        adjacent_factors: For each variable, the indices of the factors that contain it.
        computed: The templates whose tables depend on `Evidence.values`.
        stackable: Of those, the scalar densities with constant parameters and one parent scope.
        formula_sizes: Template -> the size of the table that its formula gives.
    """

    def __init__(self, variable_index: VariableIndex) -> None:
        self.variable_index, definition = variable_index, variable_index.definition
        _check_count(variable_index.count, MAX_VARIABLES, "variables")
        self.sizes: list[int] = variable_index.sizes.tolist()
        self.factors: list[Factor] = []
        self.formula_sizes: dict[int, int] = {}
        self.stackable: set[int] = set()
        self._deterministic_totals: list[int] = []
        for index, template in enumerate(definition.templates):
            self._add_template(index, template)
        self.cpds = {f.child: i for i, f in enumerate(self.factors) if f.child is not None}
        covered = {v for f in self.factors if f.child is None for v in f.scope} | self.cpds.keys()
        for node in definition.nodes:
            if not node.is_input and node.size > 1:
                variables = variable_index.find_variables(node.name)[1]
                self.factors += [Factor((v,), None, None) for v in variables if v not in covered]
        self.potentials = [i for i, factor in enumerate(self.factors) if factor.child is None]
        self.adjacent_factors: list[list[int]] = [[] for _ in self.sizes]
        for i, factor in enumerate(self.factors):
            for variable in factor.scope:
                self.adjacent_factors[variable].append(i)
        self.computed = {i for i, t in enumerate(definition.templates) if list_value_refs(t)}

    def _add_template(self, index: int, template: FactorTemplate) -> None:
        scopes, body = self.variable_index.get_scopes(template), template.body
        _check_count(len(self.factors) + len(scopes), MAX_FACTORS, "factors")
        nodes = [self.variable_index.nodes[ref.node] for ref in template.scope]
        shape = [node.size for node in nodes]
        if isinstance(body, CausalIndependence) and prod(shape) > _MAX_UNDECOMPOSED_SIZE:
            self._add_chains(index, template, scopes.tolist(), shape[-1])
            return
        if isinstance(body, Formula):
            varies = len(scopes) > 1 and any(e.op == "loop" for e in walk_operations(body))
            self.formula_sizes[index] = prod(shape) * (len(scopes) if varies else 1)
        if isinstance(body, Normal | Poisson) and len(list_value_refs(template)) == 1:
            has_one_scope = (scopes[:, :-1] == scopes[:1, :-1]).all()
            if has_one_scope and not any(node.is_input for node in nodes):
                self.stackable.add(index)
        children = scopes[:, -1].tolist() if template.kind == "p" else [None] * len(scopes)
        scopes = scopes if 1 not in shape else scopes[:, [size > 1 for size in shape]]
        rows = enumerate(zip(scopes.tolist(), children))
        self.factors += [Factor(tuple(scope), child, index, i) for i, (scope, child) in rows]

    def _add_chains(self, index: int, template: FactorTemplate, scopes: Any, size: int) -> None:
        assert isinstance(template.body, CausalIndependence)
        chain, first_total = decompose(template.body, size), len(self.sizes)
        _check_count(len(self.factors) + len(scopes) * len(chain), MAX_FACTORS, "factors")
        for instance, scope in enumerate(scopes):
            totals = [*range(len(self.sizes), len(self.sizes) + len(chain) - 1), scope[-1]]
            self.sizes += [link.size for link in chain[:-1]]
            for i, link in enumerate(chain):
                linked = [*totals[max(i - 1, 0) : i], *(scope[k] for k in link.parents), totals[i]]
                link_scope = tuple(v for v in linked if self.sizes[v] > 1)
                self.factors.append(Factor(link_scope, totals[i], index, instance, i))
        if is_deterministic(template, self.variable_index):
            self._deterministic_totals += range(first_total, len(self.sizes))

    @property
    def can_maximize(self) -> bool:
        """Whether each running total follows from its causes, so that MAP need not sum it out."""
        return len(self._deterministic_totals) == len(self.sizes) - self.variable_index.count

    @cached_property
    def topological_cpds(self) -> list[int]:
        """The CPD of each variable that has several states, after those of its parents."""
        parents = {v: self.factors[i].scope[:-1] for v, i in self.cpds.items() if self.sizes[v] > 1}
        return [self.cpds[v] for v in TopologicalSorter(parents).static_order() if v in parents]

    def find_determined_totals(self, fixed: set[int], factors: Collection[int]) -> tuple[int, ...]:
        """Return the totals in `factors` that are functions of the `fixed` variables.

        Maximizing over such a total is the same as summing over it, and keeps the plan narrow.
        """
        determined: dict[int, None] = {}
        for total in self._deterministic_totals:
            if self.cpds[total] in factors and self.sizes[total] > 1:
                causes = self.factors[self.cpds[total]].scope[:-1]
                if all(v in fixed or v in determined for v in causes):
                    determined[total] = None
        return tuple(determined)

    def find_ancestral_factors(
        self, variables: Iterable[int], include: Callable[[int], bool] = lambda factor: True
    ) -> set[int]:
        """Return the potentials, and the CPDs of the ancestors of their and these `variables`.

        The other factors are barren. Only factors that satisfy `include` are followed.
        """
        factors, cpds = self.factors, self.cpds

        def list_cpds(scope: Iterable[int]) -> list[int]:
            return [cpds[v] for v in scope if v in cpds and include(cpds[v])]

        starts = [*filter(include, self.potentials), *list_cpds(variables)]
        return find_reachable(starts, lambda factor: list_cpds(factors[factor].scope))

    def find_connected(
        self, variables: Iterable[int], factors: Collection[int], observed: Collection[int]
    ) -> tuple[set[int], set[int]]:
        """Return the variables and `factors` reachable from `variables` avoiding `observed`."""
        visited: set[int] = set()

        def list_neighbors(variable: int) -> list[int]:
            new = [i for i in self.adjacent_factors[variable] if i in factors and i not in visited]
            visited.update(new)
            return [v for i in new for v in self.factors[i].scope if v not in observed]

        return find_reachable((v for v in variables if v not in observed), list_neighbors), visited

    def compute_log_bound(self, factors: Collection[int], observed: Collection[int]) -> float:
        """Return a bound on the log total of any component of `factors`, if no entry exceeds 1.

        A variable with a CPD adds nothing, and any other adds the log of its state count.
        """
        hidden = {v for i in factors for v in self.factors[i].scope if v not in observed}
        free, bound = {v for v in hidden if self.cpds.get(v) not in factors}, 0.0
        while free:
            component = free & self.find_connected([next(iter(free))], factors, observed)[0]
            bound = max(bound, sum(log(self.sizes[v]) for v in component))
            free -= component
        return bound


def is_deterministic(template: FactorTemplate, variable_index: VariableIndex) -> bool:
    """Return whether each cause's level follows from its parents, under any params and inputs."""
    if any(e.op in ("param", "input", "features") for e in walk_operations(template.body)):
        return False
    tables = compute_contribution_tables(template, make_frame(template, variable_index, {}))
    return all(np.isin(table, (-np.inf, 0) if is_log else (0, 1)).all() for table, is_log in tables)


def _check_count(count: int, max_count: int, noun: str) -> None:
    if count > max_count:
        reason = f"the model has at least {count:,} {noun}; an exact plan can have {max_count:,}"
        raise TooLarge(reason, USE_APPROXIMATION)
