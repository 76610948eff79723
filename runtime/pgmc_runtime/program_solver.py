"""Answers the basic queries with a module's own code."""

from functools import cached_property
from math import log
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.limits import Limits
from pgmc_runtime.program import FactorTables, Program
from pgmc_runtime.scan import Step
from pgmc_runtime.semirings import ExactLogSemiring, LogSemiring
from pgmc_runtime.solver import Query, QueryResult, Targets, gather_result
from pgmc_runtime.tape import Tape, Tensor

_CHUNK_OPERATIONS = 1 << 20
_ARITHMETICS = (LogSemiring(), False), (LogSemiring(), True), (_EXACT := ExactLogSemiring(), True)
_TIE_WEIGHT = 1 - 1e-9  # a weight that is this close to the best may differ by rounding alone


class ProgramSolver:
    """A `Solver` for the kinds "weight", "marginals", "filtered", "best" and "sample"."""

    def __init__(self, program: Program, sizes: Ints, tables: FactorTables, limits: Limits) -> None:
        self.program, self._sizes, self._tables, self._limits = program, sizes, tables, limits

    def can_solve(self, query: Query, evidence: Any) -> bool:
        """Return whether the program covers `query`, whose kind is a basic one."""
        program, targets = self.program, query.targets
        if query.kind == "best" and targets.names:  # the other variables must all be observed
            is_open = self._sizes > 1
            for part in evidence[:2] if type(evidence) is Sequences else [evidence]:
                is_open[part.variables[(part.state_indices >= 0).all(axis=1)]] = False
            if targets.min_length or np.delete(is_open, [*targets.variables]).any():
                return False
        if program.targets is None:
            return program.can_maximize or query.kind != "best"
        if query.kind != "marginals" or evidence.soft or -1 in evidence.state_indices:
            return False
        values = evidence.values.items()  # an unobserved node has NaN in every row
        measured = [n for n, v in values if type(v) is not np.ndarray or not np.isnan(v).all()]
        is_covered = not targets.continuous and {*program.targets}.issuperset(targets.variables)
        is_covered &= evidence.variables.tolist() == [*program.given]
        return is_covered and {*measured} == {*program.measured}

    @np.errstate(all="ignore")  # underflow is guarded against, and log(0) is meant
    def solve(self, query: Query, evidence: Any) -> QueryResult:
        arrays, is_path = dict[int, Any](), query.kind in ("best", "sample")
        for target in query.targets.by_name.values():  # zero rows set each array's shape and type
            k, draws = target.node.width, (query.size,) * bool(query.rng)
            shape: Any = (target.node.size,) if target.encoder else (1 + (k or 1), k or 1)
            dtype = np.intp if is_path and target.encoder else float
            empty = np.zeros((0, *(draws + (k,) * bool(k) if is_path else shape)), dtype)
            arrays |= {variable: [empty] for variable in target.variables}
        weights, errors, ties = [np.zeros(0)], [], list[int]()
        is_static = type(evidence) is Evidence
        size = _CHUNK_OPERATIONS // (self.program.operations * query.size + 1) if is_static else 0
        for start in range(0, evidence.row_count, size or 1):
            rows = np.arange(start, min(start + (size or 1), evidence.row_count))
            try:
                tape, total, log_weight, steps = self._run_forward(query, evidence.take(rows))
            except BadEvidence as error:
                errors.append(BadEvidence(error.reason, rows[error.rows], error.step))
                continue
            weights.append(log_weight if query.is_exact else tape.semiring.decode(log_weight))
            if is_path:
                results = _backtrack(query, tape, steps, len(rows), ties)
            else:
                results = self._differentiate(query.kind, tape, steps, total, arrays)
            for v, array in [*((v, r[v]) for v in r.keys() & arrays.keys()) for r in results]:
                arrays[v].append(np.broadcast_to(array, (len(rows), *arrays[v][0].shape[1:])))
        if errors:
            raise BadEvidence(errors[0].reason, [*error.rows for error in errors], errors[0].step)
        offsets = None if is_static else evidence.offsets
        joined = {variable: np.concatenate(parts) for variable, parts in arrays.items()}
        result = gather_result(query, np.concatenate(weights), joined, offsets)
        result.is_tied = bool(ties)
        return result

    def _run_forward(self, query: Query, chunk: Any) -> tuple[Tape, Tensor, Any, list[Step]]:
        """Run on probabilities, then logs, then exact logs, until the result is accurate."""
        parts = [chunk.static, chunk.steps] if type(chunk) is Sequences else [chunk.expand_soft()]
        static = self.program.static.items() if query.kind == "filtered" else ()
        maximize = query.kind == "best"
        for semiring, is_log in _ARITHMETICS[2 if query.is_exact else maximize :]:
            tape, steps = Tape(semiring, is_log, maximize, self._limits.memory_bytes), []
            tape.kept = {name for name, v in static if v in query.targets.variables}
            message, tape.log_scale = tape.one, tape.log_scale.repeat(chunk.row_count)
            for t in range(parts[1].row_count if parts[1:] else 1):
                steps.append(step := Step(self.program, self._sizes, t, *parts))
                message = step.eliminate(tape, self._tables, message)
                if query.kind == "weight":  # nothing goes back, so memory stays constant
                    steps, tape.operations, tape.size_bytes = [], [], 0
            tape.kept = set()
            total = tape.contract(message, sum_out=message.axes)
            logs = total.values if is_log else np.log(total.values)
            if logs.dtype == object or tape.is_accurate(logs):
                break
        return tape, total, logs + tape.log_scale, steps

    def _differentiate(self, kind: str, tape: Tape, steps: Any, total: Tensor, targets: Any) -> Any:
        """Yield each step's posteriors, given all steps or, for "filtered", the steps so far."""
        adjoints = tape.differentiate(total, slice(None)) if kind == "marginals" else {}
        static = {**self.program.static} if kind == "filtered" else {}
        for step in steps:
            if kind == "filtered":
                adjoints = tape.differentiate(step.result, step.operations)
            variables = {n: v for n, v in (step.variables | static).items() if v in targets}
            yield step.compute_posteriors(tape, adjoints, variables)

    @cached_property
    def _prepared_plan(self) -> tuple[Any, ...]:
        assert (plan := self.program.marginals)
        factors, compute_logs = self.program.stages[0].factors, self._tables.compute_logs
        logs = [compute_logs(factor, None, {})[0][..., 0] for factor in factors]
        scales = {i: max(logs[i].max(), -1e300) for i in plan.potentials}
        run = plan.prepare(*(np.exp(table - scales.get(i, 0)) for i, table in enumerate(logs)))
        ones = [np.ones(size) for size in self._sizes[list(plan.variables)]]
        one_hot = np.eye(1, 2 * (middle := max(map(len, ones), default=0)) + 1, middle)[0]
        scale = _EXACT.decode(_EXACT.encode([0.0, *scales.values()]).sum()).item()
        return run, scale, {v: i for i, v in enumerate(plan.variables)}, ones, one_hot

    @np.errstate(all="ignore")
    def run_plan(self, targets: Targets, evidence: Evidence) -> QueryResult | None:
        """Run the `MarginalsPlan` on one case. Return None if it lacks a target, or underflows."""
        if not (plan := self.program.marginals) or plan.size_bytes > self._limits.memory_bytes:
            return None
        run, log_scale, positions, ones, one_hot = self._prepared_plan
        arguments = indices = evidence.state_indices[:, 0].tolist()
        if self.program.targets is None:  # each one-hot indicator is a window on `one_hot`
            arguments, middle = ones.copy(), len(one_hot) // 2
            for i, state in zip(map(positions.get, evidence.variables.tolist()), indices):
                if i is not None:
                    arguments[i] = one_hot[middle - state : middle - state + len(ones[i])]
        (totals, posteriors), selected = run(*arguments), [*map(positions.get, targets.variables)]
        if min(totals, default=1) <= plan.min_total or None in selected or targets.continuous:
            return None
        probs = np.concatenate([posteriors[i] for i in selected] or [one_hot[:0]])
        probs /= np.add.reduceat(probs, targets.offsets).repeat(targets.sizes)
        return QueryResult(np.array([sum(map(log, totals), log_scale)]), probs[:, None])


def _backtrack(query: Query, tape: Tape, steps: list[Step], row_count: int, ties: Any) -> Any:
    """Return each step's states in the best assignment, (rows,), or in draws, (rows, draws)."""
    rng, rows = query.rng, np.arange(row_count).repeat(query.size)
    shape, results, states = (row_count, *[query.size] * bool(rng)), [], dict[str, Ints]()

    def choose(weights: Floats) -> Any:
        if rng is None:
            ties.extend(np.flatnonzero((weights > _TIE_WEIGHT).sum(axis=0) > 1))
            return weights.argmax(axis=0)
        cumulative = weights.cumsum(axis=0)
        return (cumulative[:-1] <= rng.random(len(rows)) * cumulative[-1]).sum(axis=0)

    tape.backtrack(slice(-1, None), states, rows, choose)
    for step in reversed(steps):
        states = {name: states[step.stage.carry.get(name, name)] for name in step.result.axes}
        tape.backtrack(step.operations, states, rows, choose)
        states |= {name: indices[rows] for name, indices in step.observed.items()}
        result: Any = {v: states.get(name, 0 * rows) for name, v in step.variables.items()}
        result |= step.sample_continuous(states, rows, rng) if rng else {}
        results.append({v: array.reshape(*shape, *array.shape[1:]) for v, array in result.items()})
    return results[::-1]
