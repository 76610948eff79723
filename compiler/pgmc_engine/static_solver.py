"""The `Solver` for exact inference in a static model."""

from collections.abc import Callable
from functools import partial
from math import inf
from typing import Any

import numpy as np

from pgmc_engine.model import CompiledModel
from pgmc_engine.plan.selection import Kind
from pgmc_engine.queries.continuous import compute_moments, sample_continuous
from pgmc_engine.queries.engine import Request
from pgmc_engine.queries.information import compute_information
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.decoding import ResultDecoder
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.results import Marginal
from pgmc_runtime.solver import Query, QueryResult, Targets
from pgmc_runtime.state import ModelState

_INT64 = np.dtype(np.int64)


class _ScalarMarginals(ResultDecoder):
    """One case's marginals of scalar nodes, which need no reshaping."""

    def __init__(self, targets: Targets, probs: Floats) -> None:
        self.targets, self._probs, self.info = targets, probs, None

    def make_posterior(self, name: str) -> Marginal:
        target = self.targets.by_name[name]
        return Marginal(target, self._probs[target.state_slice])


class StaticSolver:
    """Translates a `Query` into calls of the engine, which knows only discrete variables."""

    def __init__(self, compiled: CompiledModel, state: ModelState) -> None:
        self._compiled, self._engine = compiled, compiled.engine
        self._index = compiled.variable_index
        self._fast_paths = None if compiled.numeric_nodes else state.fast_paths

    def solve(self, query: Query, evidence: Evidence) -> QueryResult:
        kind: Any = query.kind
        targets, answer = query.targets, self._engine.answer
        if evidence.soft:
            evidence = evidence.expand_soft()
        if evidence.row_count == 1 and (evidence.soft or evidence.state_indices.dtype != _INT64):
            evidence = evidence.drop_unobserved()
        if kind == "marginals":
            weight, probs = answer(kind, targets.variables, evidence, (), False, query.is_hot)
            if self._fast_paths and not self._fast_paths.get(targets.names):
                self._fast_paths.put(targets.names, self._make_fast_path(targets))
            joints, moments = partial(self._compute_joints, evidence), {}
            for target in targets.continuous:
                moments[target.name] = compute_moments(self._compiled, target, evidence, joints)
            return QueryResult(weight, probs, moments)
        if kind in ("weight", "best"):
            hints = query.is_hot, query.is_exact
            return QueryResult(*answer(kind, targets.variables, evidence, (), True, *hints))
        if kind == "sample":
            weight, states = answer(kind, (), evidence, (query.size, query.rng), True)
            return gather_samples(self._compiled, query, evidence, weight, states)
        if kind == "top":
            return self._solve_top(query, evidence)
        return (self._solve_joint if kind == "joint" else self._solve_information)(query, evidence)

    def _make_fast_path(self, targets: Targets) -> Callable[[Evidence], ResultDecoder | None]:
        """Return a function from one case's hard evidence to its marginals, or to None.

        It skips the layers above the engine, which take longer than a small plan.
        """
        request: Request = "marginals", targets.variables, False
        run_engine = self._engine.run_fast_path
        query, log_weight = Query("marginals", targets), np.zeros(1)  # the row is possible

        def run(evidence: Evidence) -> ResultDecoder | None:
            is_hard = not evidence.soft and evidence.state_indices.dtype is _INT64
            probs = run_engine(request, evidence) if is_hard else None
            if probs is None:
                return None
            if targets.scalar_states:
                return _ScalarMarginals(targets, probs)
            return ResultDecoder(QueryResult(log_weight, probs[:, None]), query, False)

        return run

    def _compute_joints(self, evidence: Evidence, parents: Ints) -> list[Floats]:
        """Return the joint posterior of each row of `parents`."""
        kind: Kind = "marginals" if parents.shape[1] == 1 else "joint"
        groups = parents.T.tolist() if kind == "marginals" else parents.tolist()
        tables = [self._engine.answer(kind, tuple(g), evidence, (), False).values for g in groups]
        return np.split(tables[0], len(parents)) if kind == "marginals" else tables

    def _solve_top(self, query: Query, evidence: Evidence) -> QueryResult:
        weight, ranked = self._engine.answer(
            "top", query.targets.variables, evidence, (query.size,), True, False, query.is_exact
        )
        ranks = []
        for rank in ranked.swapaxes(0, 1):
            if (is_possible := rank[-1] > -inf).any():
                ranks.append(
                    QueryResult(rank[-1], np.where(is_possible, rank[:-1], -1).astype(int))
                )
        return QueryResult(weight, ranks=ranks)

    def _solve_joint(self, query: Query, evidence: Evidence) -> QueryResult:
        names, variables = query.targets.names, query.targets.variables
        if not names or len(set(variables)) < len(variables) or len(set(names)) < len(names):
            raise BadEvidence("joint needs one or more nodes, each named once")
        weight, probs = self._engine.answer("joint", variables, evidence, (), False)
        return QueryResult(weight, probs, labels=[*map(self._index.get_name, variables)])

    def _solve_information(self, query: Query, evidence: Evidence) -> QueryResult:
        name, *candidates = query.targets.names
        by_name, compiled = query.targets.by_name, self._compiled
        if len(subject := by_name[name].variables) != 1:
            raise BadEvidence(f"information is about one variable; name an element of {name}")
        others = tuple(dict.fromkeys(v for n in candidates for v in by_name[n].variables))
        if query.size:
            observed = evidence.variables[(evidence.state_indices >= 0).all(axis=1)]
            excluded, every = {*observed.tolist(), *subject}, compiled.make_query("marginals", ())
            others = tuple(v for v in every.targets.variables if v not in excluded)
        weight, nats = compute_information(self._engine, subject[0], others, evidence)
        return QueryResult(weight, nats, labels=[*map(self._index.get_name, others)])


def gather_samples(
    compiled: CompiledModel, query: Query, evidence: Evidence, log_weight: Floats, states: Any
) -> QueryResult:
    """Return draws of every node from those of the discrete variables: (variables, draws, rows)."""
    targets = query.targets
    values = {
        target.name: sample_continuous(compiled, target.node, evidence, states, query.rng)
        for target in targets.continuous
    }
    is_every = len(targets.variables) == len(states)
    return QueryResult(log_weight, states if is_every else states[list(targets.variables)], values)
