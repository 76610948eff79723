"""Runs one pattern's program, and reruns rows that underflow or lose precision."""

from collections.abc import Callable, Iterator
from functools import cached_property
from math import exp, inf, log, nan, prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.backends.numpy.printer import Run
from pgmc_engine.plan.programs import Compiled, Program
from pgmc_engine.queries.inputs import Inputs, Problem
from pgmc_engine.queries.precision import PassResult, ShiftedPasses, compute_min_log_weight
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.semirings import LOG_UNDERFLOW_FLOOR

_MAX_LOG_BOUND = 690.0  # above this, a linear pass could overflow
LINEAR, LOG, SHIFTED, INTEGER = range(4)  # the passes, from the fastest to the most precise


class Result(NamedTuple):
    """The row axis is last. In an impossible row the log weight is -inf and the rest undefined."""

    log_weight: Floats
    values: Any


type Solve = Callable[[Evidence, tuple[Any, ...], bool], Result]  # see `PlanSolver.solve`
# The values without a row axis; None if the row is impossible or needs a rerun.
type FastPath = Callable[[Evidence], Floats | None]


class PlanSolver:
    """Computes the weight of the evidence. A subclass adds the values of its kind of query."""

    kind = "weight"

    def __init__(self, problem: Problem, program: Program, is_batched: bool = False) -> None:
        self.problem = values, pattern, selection = problem
        self.values, self.pattern, self.selection = values, pattern, selection
        self.program, self.is_batched, self.sizes = program, is_batched, values.graph.sizes
        self.log_domain = pattern.maximizes or selection.log_bound >= _MAX_LOG_BOUND
        self.min_root = exp(LOG_UNDERFLOW_FLOOR + min(selection.log_bound, _MAX_LOG_BOUND))
        self.min_log_weight = compute_min_log_weight(values, selection)
        self.observed = np.array(pattern.observed, np.int64)
        self._runs: dict[bool, tuple[Inputs, Run]] = {}

    def compile(self, log_domain: bool) -> Compiled:
        """Return the code for a domain, or raise `PlanTooLarge`."""
        return self.program.compile(log_domain)

    @property
    def retained_bytes(self) -> int:
        """The memory kept between runs, with this solver's copy of each gathered table."""
        inputs, factors = self.selection.inputs, self.values.graph.factors
        copied = [i for op in inputs if op.kind in ("gather", "fused") for i in op.factors]
        scopes = (factors[i].scope for i in (*copied, *self.selection.scalars))
        size = sum(prod(map(self.sizes.__getitem__, scope)) for scope in scopes)
        return self.compile(self.log_domain).retained_bytes + 8 * size

    @property
    def chunk_rows(self) -> int:
        return self.program.rows

    @cached_property
    def reruns(self) -> ShiftedPasses:
        return ShiftedPasses(self.problem, self.program, self.is_batched)

    def get_states(self, evidence: Evidence) -> Ints:
        """Return the state indices of `pattern.observed`, shape (variables, rows)."""
        if len(evidence.variables) == len(self.observed):
            return evidence.state_indices
        return evidence.state_indices[np.searchsorted(evidence.variables, self.observed)]

    def run(self, evidence: Evidence, states: Ints, log_domain: bool) -> tuple[Any, Any]:
        """Return the log weight, which is NaN where it may have underflowed, and the outputs."""
        if log_domain not in self._runs:
            prepare = self.compile(log_domain).prepare
            inputs = Inputs(self.problem, log_domain, self.is_batched)
            self._runs[log_domain] = inputs, prepare(*inputs.constants)
        inputs, run = self._runs[log_domain]
        arrays, log_weight = inputs.evaluate(evidence, states)
        roots, outputs = run(*arrays)
        if log_domain:
            return sum(roots, log_weight), outputs
        if not self.is_batched:
            is_valid = not roots or min(roots) > self.min_root
            return sum(map(log, roots), log_weight) if is_valid else nan, outputs
        for root in roots:
            log_weight = log_weight + np.log(np.where(root > self.min_root, root, nan))
        return log_weight, outputs

    def run_pass(self, level: int, evidence: Evidence, states: Ints) -> PassResult:
        """Run the pass `LINEAR`, `LOG`, `SHIFTED` or `INTEGER`."""
        if level < SHIFTED:
            log_weight, outputs = self.run(evidence, states, level == LOG)
            log_weight = np.zeros(evidence.row_count) + log_weight
            return PassResult(log_weight, outputs, level == LOG, self.min_log_weight)
        run = self.reruns.run_shifted if level == SHIFTED else self.reruns.run_exact
        result = run(evidence, states)
        outputs = result.outputs if self.is_batched else [array[..., 0] for array in result.outputs]
        return result._replace(outputs=outputs)

    def iterate_passes(
        self, evidence: Evidence, first_level: int = LINEAR
    ) -> Iterator[tuple[Ints, Evidence, Ints, PassResult]]:
        """Yield (rows, their evidence, their states, result), until every row has been valid."""
        rows = np.arange(evidence.row_count)
        for level in range(max(first_level, self.log_domain), INTEGER + 1):
            count, invalid = len(rows), []
            if level >= SHIFTED:
                count = self.reruns.shifted_rows if level == SHIFTED else self.reruns.exact_rows
            for start in range(0, len(rows), count):
                chunk = rows[start : start + count]
                part = evidence if len(chunk) == evidence.row_count else evidence.take(chunk)
                result = self.run_pass(level, part, states := self.get_states(part))
                invalid.append(chunk[~result.is_valid])
                if len(invalid[-1]) < len(chunk):
                    yield chunk, part, states, result
                del result
            if not len(rows := np.concatenate(invalid)):
                return

    @np.errstate(all="ignore")  # underflow is detected, and log(0) is intended
    def solve(self, evidence: Evidence, options: Any = (), exact: bool = False) -> Result:
        """Answer one row or, if batched, one chunk.

        Args:
            options: What the subclass's kind of query takes.
            exact: Whether to return log weights as integers of `ExactLogSemiring`.
        """
        first_level, log_domain, row_count = LINEAR, self.log_domain, evidence.row_count
        if not (self.is_batched or exact):
            states = self.get_states(evidence)
            log_weight, outputs = self.run(evidence, states, log_domain)
            if log_weight > self.min_log_weight:
                values = self.finish(evidence, states, outputs, log_domain, options)
                return Result(np.array([log_weight]), values)
            first_level = LOG if not log_weight > -inf else SHIFTED
            del outputs
        log_weights, all_values = np.empty(row_count, object if exact else float), None
        for rows, part, states, result in self.iterate_passes(evidence, first_level):
            log_weights[rows] = result.add_offset(result.log_weight, exact)
            values = self.finish(part, states, result.outputs, result.log_domain, options)
            del result
            if len(rows) == row_count:
                all_values = values
                continue
            if all_values is None:
                all_values = np.empty((*values.shape[:-1], row_count), values.dtype)
            all_values[..., rows] = values
        return Result(log_weights, all_values)

    def make_fast_path(self) -> FastPath | None:
        """Return a faster form of `solve` for one row of hard evidence, if this kind has one."""
        return None

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        """Return the answer's values from a pass's outputs. It must not fail on invalid rows."""
        return np.zeros((0, part.row_count))
