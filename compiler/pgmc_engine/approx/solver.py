"""The `Solver` for queries that name a `method`. It runs the rows of a batch one by one."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from pgmc_engine import approx
from pgmc_engine.model import CompiledModel
from pgmc_engine.queries.continuous import compute_moments
from pgmc_engine.static_solver import gather_samples
from pgmc_runtime.arrays import Floats, Ints, concatenate_ranges
from pgmc_runtime.errors import BadEvidence, ImpossibleEvidence
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.solver import Query, QueryResult

_METHODS = {
    "marginals": ("bp", "gibbs"),
    "weight": ("bp",),
    "best": ("approx",),
    "sample": ("gibbs",),
}


class ApproximateSolver:
    """Belief propagation, Gibbs sampling and dual decoding on a static model."""

    def __init__(self, compiled: CompiledModel) -> None:
        self._compiled, self._index = compiled, compiled.variable_index

    def solve(self, query: Query, evidence: Evidence) -> QueryResult:
        call = "a log weight" if query.kind == "weight" else query.kind
        choices = " or ".join(f'method="{name}"' for name in _METHODS[query.kind])
        if query.method is None:
            raise TypeError(f"{call} takes {', '.join(query.options)} only with {choices}")
        if query.method not in _METHODS[query.kind]:
            raise ValueError(f"{call} has no method {query.method!r}; omit it, or use {choices}")
        if query.kind == "marginals":
            return self._solve_marginals(query, evidence)
        if query.kind == "best":
            return self._solve_best(query, evidence)
        if query.kind == "sample":
            return self._solve_sample(query, evidence)

        def estimate_weight(problem: approx.InferenceProblem) -> tuple[float, Any, Any]:
            log_weight, info = approx.estimate_log_weight(problem, **query.options)
            return log_weight, 0.0, info

        return self._solve_rows(evidence, estimate_weight, np.empty(0))

    def _solve_rows(self, evidence: Evidence, run: Callable[..., Any], like: Any) -> QueryResult:
        """`run` returns one row's log weight, its values (an array `like` this) and diagnostics."""
        compiled, count = self._compiled, evidence.row_count
        packed = np.zeros((*like.shape, count), like.dtype)
        result = QueryResult(np.full(count, -np.inf), packed, info=np.full(count, None))
        for row in range(count):
            one = evidence.take(slice(row, row + 1)).drop_unobserved()
            problem = approx.InferenceProblem(
                self._index, compiled.params, one, compiled.target, compiled.limit
            )
            try:
                result.log_weight[row], packed[..., row], result.info[row] = run(problem)
            except ImpossibleEvidence:
                continue
            except BadEvidence as error:
                error.rows = [row] if error.rows else []
                raise
        return result

    def _solve_marginals(self, query: Query, evidence: Evidence) -> QueryResult:
        estimate = (
            approx.compute_bp_marginals if query.method == "bp" else approx.compute_gibbs_marginals
        )
        targets, sizes = query.targets, self._index.sizes
        offsets = np.cumsum(sizes) - sizes
        states = concatenate_ranges(offsets[list(targets.variables)], targets.sizes)
        kept: Any = slice(None) if targets.continuous else states

        def run(problem: approx.InferenceProblem) -> tuple[float, Any, Any]:
            probs, info = estimate(problem, **query.options)
            return 0.0, probs[kept], info

        result = self._solve_rows(
            evidence, run, np.empty(sizes.sum() if targets.continuous else len(states))
        )
        if targets.continuous:
            probs, result.packed = result.packed, result.packed[states]
            result.values = {
                t.name: compute_moments(
                    self._compiled,
                    t,
                    evidence,
                    partial(_multiply_marginals, probs, offsets, sizes, t.name),
                )
                for t in targets.continuous
            }
        return result

    def _solve_best(self, query: Query, evidence: Evidence) -> QueryResult:
        compiled, variables = self._compiled, np.array(query.targets.variables, np.intp)
        others = variables[:0]
        if query.targets.names:
            others = np.setdiff1d(compiled.make_query("best", ()).targets.variables, variables)

        def run(problem: approx.InferenceProblem) -> tuple[float, Any, Any]:
            if len(latent := np.setdiff1d(others, problem.evidence.variables)):
                raise BadEvidence(
                    f'method="approx" sums no node out, so {self._index.get_name(int(latent[0]))} '
                    "must be observed or named too; name no node to get them all"
                )
            states, info = approx.find_map_assignment(problem, **query.options)
            return info.log_weight, states[variables], info

        result = self._solve_rows(evidence, run, np.empty(len(variables), np.int32))
        # Whoever asks for an approximate result does not want to wait for an exact ln Z.
        result.has_normalizer = compiled.code.directed or compiled.structure.is_cheap
        return result

    def _solve_sample(self, query: Query, evidence: Evidence) -> QueryResult:
        def run(problem: approx.InferenceProblem) -> tuple[float, Any, Any]:
            return 0.0, *approx.draw_gibbs_samples(
                problem, query.size, seed=query.rng, **query.options
            )

        dtype = np.min_scalar_type(-int(self._index.sizes.max(initial=1)))
        drawn = self._solve_rows(evidence, run, np.empty((self._index.count, query.size), dtype))
        result = gather_samples(self._compiled, query, evidence, drawn.log_weight, drawn.packed)
        result.info = drawn.info
        return result


def _multiply_marginals(
    probs: Floats, offsets: Ints, sizes: Ints, child: str, parents: Ints
) -> list[Floats]:
    """Return the joint posterior of each row of `parents`, of which one at most is uncertain."""
    joints = []
    for variables in parents:
        marginals = [probs[offsets[v] : offsets[v] + sizes[v]] for v in variables]
        if np.any(sum(np.count_nonzero(marginal, axis=0) > 1 for marginal in marginals) > 1):
            raise BadEvidence(
                f"{child} has several parents that are not observed, and marginals do not give "
                'their joint; average the draws of sample(method="gibbs")'
            )
        joints.append(reduce(lambda a, b: a[..., None, :] * b, marginals, np.ones(probs.shape[-1])))
    return joints
