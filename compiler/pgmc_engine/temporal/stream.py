"""Online filtering in constant memory."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np

from pgmc_engine.model import get_compiled_model
from pgmc_engine.temporal.engine import TemporalEngine, get_engine
from pgmc_engine.temporal.filtering import FilterState
from pgmc_engine.temporal.forecast import encode_future
from pgmc_engine.temporal.numerics import add_logs, log_sum_exp, to_float
from pgmc_engine.temporal.solver import list_variables
from pgmc_runtime.case import Case
from pgmc_runtime.decoding import ResultDecoder
from pgmc_runtime.errors import BadEvidence, EvidenceError, ImpossibleEvidence, TooLarge
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.results import Marginals
from pgmc_runtime.solver import Query, gather_result
from pgmc_runtime.state import ModelState


class Stream:
    """The posterior given the steps so far. Unlike a model it is mutable; `copy.copy` forks it."""

    def __init__(self, state: ModelState, data: Sequences) -> None:
        self._state, self._case, index = state, Case(state, data), state.variable_index
        self._get_engine()
        # `_previous` is before the latest step, with that step's evidence already added.
        self._current = self._previous = FilterState(_select_row(data.static, 0))
        self._partition: FilterState | None = None  # the same with inputs alone, which gives ln Z
        self._inputs = [index.nodes[name] for name in state.input_names]
        self._temporal = {name for name, node in index.nodes.items() if node.is_temporal}
        for step in range(data.steps.row_count):
            self._advance(_select_row(data.steps, step), self._current.static)

    def _get_engine(self) -> TemporalEngine:
        return get_engine(get_compiled_model(self._state))

    @property
    def steps(self) -> int:
        """The number of steps observed."""
        return self._current.step_count

    def observe(self, evidence: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Advance one step, with or without evidence. After an error the stream is unchanged.

        Raises:
            BadEvidence: A value is invalid, or a static node is given after step 0.
            ImpossibleEvidence: The steps so far would have probability 0.
        """
        if evidence is not None and not hasattr(evidence, "items"):
            raise self._locate(BadEvidence("evidence is a mapping from nodes to values"))
        encoder, find_variables = self._state.encoder, self._state.variable_index.find_variables
        static, parts = self._current.static, []
        try:
            for part in [part for part in (evidence, named) if part] or [{}]:
                names = part.keys() - self._temporal
                if values := {n: part[n] for n in names if not find_variables(n)[0].is_temporal}:
                    if not (added := encoder.encode_case(values)).is_empty and self.steps:
                        raise BadEvidence("a static node is given before the stream, or at step 0")
                    static = static if self.steps else encoder.combine(static, added).expand_soft()
                    part = {n: v for n, v in part.items() if n not in values}  # noqa: PLW2901
                parts.append(encoder.encode_case(part))
            step = reduce(encoder.combine, parts)
            self._advance(step.expand_soft() if step.soft else step, static)
        except BadEvidence as error:
            raise self._locate(BadEvidence(error.reason)) from None

    def _locate(self, error: EvidenceError, step_offset: int = 0) -> EvidenceError:
        error.step = self.steps + step_offset
        return error.locate(f"step {error.step}")

    def _check_inputs(self, steps: Evidence, static: Evidence) -> None:
        for node in self._inputs:
            evidence = steps if node.is_temporal else static
            for error in self._state.encoder.complete(evidence, [node])[1]:
                raise self._locate(BadEvidence(error.reason), error.rows[0] * node.is_temporal)

    def _advance(self, step: Evidence, static: Evidence) -> None:
        engine, index = self._get_engine(), self._state.variable_index
        self._check_inputs(step, static)
        previous = self._current if self.steps else FilterState(static)
        previous = previous.add_evidence(engine.template, [step])
        current, partition = previous.advance(engine), self._partition
        if max(to_float(current.log_weights).tolist()) == -np.inf:
            raise self._locate(ImpossibleEvidence("the evidence so far has probability 0"))
        if not self._state.code.directed:
            partition = partition or FilterState(static.select_inputs(index).drop_unobserved())
            partition = partition.add_evidence(engine.template, [step.select_inputs(index)])
            partition = partition.advance(engine)
        self._previous, self._current, self._partition = previous, current, partition

    def log_evidence(self) -> float:
        """Return ln P(the steps so far)."""
        if not self.steps:
            return float(self._case.log_evidence()) if self._state.code.directed else 0.0
        log_z = self._partition.log_weights if self._partition else np.zeros(1)
        log_weight, log_z = (log_sum_exp(x[:, None]) for x in (self._current.log_weights, log_z))
        return float(to_float(add_logs(log_weight, -log_z))[0])

    def marginal(self, name: str) -> Any:
        """Return the node's posterior at the latest step."""
        return self.marginals(name)[name]

    def marginals(self, *names: str) -> Marginals:
        """Return the posteriors of these nodes, or of every discrete one, at the latest step."""
        query, current = self._state.make_query("marginals", names), self._current
        for target in query.targets.by_name.values():
            if (node := target.node).is_temporal and not self.steps:
                raise BadEvidence("the stream has no step yet: observe one, or ask for a forecast")
            if target.step is not None:
                raise BadEvidence(f"a stream keeps only its latest step: ask for {node.name}")
            is_known = node.is_temporal or self.steps < 2 or (node.size == 1 and target.encoder)
            if not (is_known or {*target.variables} <= {*current.static.variables.tolist()}):
                raise TooLarge(f"a stream does not track {target.name}", "query a case instead")
        if not self.steps:
            return self._case.marginals(*names)
        engine, variables = self._get_engine(), list_variables(query.targets)
        is_carried = engine.template.lags == dict.fromkeys(variables, 1) and len(variables) == 1
        if is_carried and current.carry.shape[1] == 1 < len(current.carry):
            return _to_marginals(query, {variables[0]: np.exp(to_float(current.carry).T)}, False)
        return _to_marginals(query, self._previous.compute_posteriors(engine, variables, 1), False)

    def forecast(
        self, name: str, steps: int = 1, inputs: Mapping[str, Any] | None = None, **named: Any
    ) -> Any:
        """Return the node's posterior at each of the next `steps`; `inputs` has their values."""
        future = encode_future(self._state, name, steps, {**(inputs or {}), **named})
        engine, query = self._get_engine(), self._state.make_query("marginals", (name,))
        variables = list_variables(query.targets)
        self._current.check_forecast_memory(engine, variables, steps)
        self._check_inputs(future, self._current.static)
        rows = [_select_row(future, step) for step in range(steps)]
        state = self._current.add_evidence(engine.template, rows)
        return _to_marginals(query, state.compute_posteriors(engine, variables, steps), True)[name]


def _select_row(evidence: Evidence, row: int) -> Evidence:
    return evidence.take(slice(row, row + 1)).expand_soft().drop_unobserved()


def _to_marginals(query: Query, arrays: dict[int, Any], has_steps: bool) -> Marginals:
    result = gather_result(query, np.zeros(1), arrays, np.zeros(2, int))
    if not has_steps:
        result.values, result.step_values = {**result.values, **result.step_values}, {}
    decoder = ResultDecoder(result, query, False)
    return Marginals(query.targets.by_name, decoder.make_posterior, None)
