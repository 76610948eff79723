"""The state of an online filter: each update is a scan of length 1 from a saved carry.

The carry is in the log domain. It cannot be recomputed later, so it becomes exact as soon as it
has a large entry, and stays exact for as long as it has one.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.plan.ops import Axes
from pgmc_engine.temporal import numerics
from pgmc_engine.temporal.conditioning import assign_states, list_assignments, mix_posteriors
from pgmc_engine.temporal.engine import TemporalEngine
from pgmc_engine.temporal.messages import MessageOperator
from pgmc_engine.temporal.numerics import Domain, add_logs, find_large_terms, to_exact, to_float
from pgmc_engine.temporal.posteriors import compute_posteriors
from pgmc_engine.temporal.scan import ForwardBackward, TimeChunk
from pgmc_engine.temporal.segments import SingleStepLayout
from pgmc_engine.temporal.step import StepQuery, get_step
from pgmc_engine.temporal.template import EvidenceSource, SliceTemplate
from pgmc_runtime.errors import ImpossibleEvidence
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import check_memory
from pgmc_runtime.semirings import MAX_LOG_MAGNITUDE

_MAX_TRACKED_ASSIGNMENTS = 256  # up to which every static latent variable can be queried
_STEP_OVERHEAD_BYTES = 4096  # of the Python objects that a forecast keeps for each step


class FilterState(NamedTuple):
    """What later steps need. Evidence and arrays have a row for each global latent assignment.

    Attributes:
        recent: Step -> its evidence, for the steps that a factor can still read.
        carry: The normalized forward message, (states, assignments); None before step 0.
        log_weights: The log weight of the steps so far under each assignment.
    """

    static: Evidence
    step_count: int = 0
    recent: dict[int, Evidence] = {}
    carry: Any = None
    log_weights: Any = np.zeros(1)

    @property
    def _is_exact(self) -> bool:
        return self.carry is not None and self.carry.dtype == object

    def add_evidence(self, template: SliceTemplate, steps: Sequence[Evidence]) -> FilterState:
        """Add one row of evidence for each next step, and condition on their global latents."""
        added: dict[Any, Evidence] = dict(enumerate(steps, self.step_count))
        if not self.step_count:
            added[None] = self.static
        elif len(self.log_weights) == 1 and not template.global_latents:
            return FilterState(self.static, self.step_count, self.recent | added, *self[3:])
        latents = template.global_latents
        latents = [(v, t) for v, t in latents if t in added and v not in added[t].variables]
        if not self.step_count:
            excluded = template.temporal.union(self.static.variables.tolist())
            tracked = latents + [(v, None) for v in template.discrete if v not in excluded]
            tracked = list(dict.fromkeys(tracked))
            if prod(template.sizes[v] for v, _ in tracked) <= _MAX_TRACKED_ASSIGNMENTS:
                latents = tracked
        count = len(self.log_weights)
        assignments = list_assignments(template, [variable for variable, _ in latents], count)
        parents = np.repeat(np.arange(count), assignments.shape[1])
        added = {step: evidence.take(0 * parents) for step, evidence in added.items()}
        for (variable, step), states in zip(latents, assignments):
            added[step] = assign_states(added[step], variable, slice(None), np.tile(states, count))
        static = added.pop(None, None) or self.static.take(parents)
        recent = {step: evidence.take(parents) for step, evidence in self.recent.items()} | added
        carry = None if self.carry is None else self.carry[:, parents]
        return FilterState(static, self.step_count, recent, carry, self.log_weights[parents])

    def _list_slice(self, template: SliceTemplate, step: int) -> list[Evidence | None]:
        """Return the evidence at each time offset; None where no factor reads it."""
        steps = [step - (lag or 0) if t is None else t for lag, t in template.offsets]
        return [self.recent[t] if 0 <= t <= step else None for t in steps]

    def _make_chunks(self, template: SliceTemplate, count: int) -> Iterator[TimeChunk]:
        layout = SingleStepLayout(np.ones(len(self.log_weights), int))
        rows, stride = slice(0, layout.row_count), template.variable_count
        for step in range(self.step_count, self.step_count + count):
            sources: list[EvidenceSource] = [(0, self.static, lambda: rows)]
            observed, kind = self.static.variables.tolist(), template.get_kind(step)[0]
            for offset, evidence in enumerate(self._list_slice(template, step)):
                variables = evidence.variables.tolist() if evidence else range(stride)
                observed += [offset * stride + variable for variable in variables]
                sources += [(offset, evidence, lambda: rows)] if evidence else []
            pattern = template.make_pattern(observed, (), self.recent[step], self.static)
            gathered = template.gather_evidence(rows.stop, sources)
            yield TimeChunk(kind, pattern, layout, gathered, rows, layout.first_rows)

    def _make_cache_key(self, template: SliceTemplate, domain: Domain) -> tuple[Any, ...] | None:
        """Return all that the next step's inputs depend on, or None if that includes numbers."""
        key: list[Any] = [domain, template.get_kind(t := self.step_count)[0], len(self.log_weights)]
        for offset, evidence in enumerate([self.static, *self._list_slice(template, t)], -1):
            if evidence is None:
                key.append(None)
            elif evidence.values or evidence.soft:
                return None
            elif offset <= 0:
                indices = evidence.state_indices
                key += evidence.variables.tobytes(), indices.dtype, indices.tobytes()
            else:
                pairs = zip(evidence.variables.tolist(), evidence.state_indices.tolist())
                read, lags = template.read_variables[offset], template.lags
                key.append(tuple([(v, *states) for v, states in pairs if v in read or v in lags]))
        return tuple(key)

    def _run_step(self, engine: TemporalEngine, carry: Any, domain: Domain) -> tuple[Any, Any, Any]:
        """Return the next carry, its log normalizers, and the log scale of the step's inputs."""
        key = self._make_cache_key(engine.template, domain)
        if (entry := engine.stream_steps.get(key)) is None:
            (chunk,) = self._make_chunks(engine.template, 1)
            step = get_step(engine.template, chunk.kind, chunk.pattern, StepQuery())
            values, count = engine.get_values(step, domain), chunk.layout.row_count
            size_bytes = 8 * count * (values.program.row_size + step.table_size)
            check_memory("one step of the stream", size_bytes, engine.limits.memory_bytes)
            with np.errstate(all="ignore"):
                inputs, log_scales = values.compute_inputs(chunk.evidence, chunk.layout)
            operator = MessageOperator(values, values.program.forward, [], 0)
            log_scale = add_logs(np.zeros(1), *map(numerics.promote_large, log_scales))
            entry = operator, [dynamic.take() for dynamic in inputs], log_scale
            if key:
                engine.stream_steps.put(key, entry, size_bytes)
        operator, arrays, log_scale = entry
        carry = operator.make_uniform(len(self.log_weights)) if carry is None else carry
        return *operator.advance(carry, arrays), log_scale

    def advance(self, engine: TemporalEngine) -> FilterState:
        """Return the state after the next step, whose evidence has been added."""
        if not (is_exact := self._is_exact):
            carry, totals, log_scale = self._run_step(engine, self.carry, "log")
            is_small = (logs := carry + totals).item(logs.argmin()) > -MAX_LOG_MAGNITUDE
            is_exact = not is_small and find_large_terms(logs) is not None
        if is_exact:
            previous = None if self.carry is None else to_exact(self.carry)
            carry, totals, log_scale = self._run_step(engine, previous, "exact")
            carry = to_float(carry) if find_large_terms(to_float(carry)) is None else carry
        log_weights = add_logs(totals, log_scale, self.log_weights)
        log_weights = numerics.promote_large(log_weights) if len(log_weights) > 1 else log_weights
        first, offsets = self.step_count - engine.template.max_lag, engine.template.offsets
        recent = {t: x for t, x in self.recent.items() if t > first or (None, t) in offsets}
        return FilterState(self.static, self.step_count + 1, recent, carry, log_weights)

    def check_forecast_memory(self, engine: TemporalEngine, variables: Axes, count: int) -> None:
        """Raise `TooLarge` unless the evidence and the messages of `count` next steps fit."""
        size = sum(prod(engine.get_posterior_shape(variable)) for variable in variables)
        size = size * len(self.log_weights) + engine.max_width
        size_bytes = count * (_STEP_OVERHEAD_BYTES + 48 * size)
        check_memory("the forecast", size_bytes, engine.limits.memory_bytes, "forecast fewer steps")

    def compute_posteriors(self, engine: TemporalEngine, variables: Axes, count: int) -> Any:
        """Return each variable's posterior, (count, ...), at the next steps that have evidence.

        Raises:
            ImpossibleEvidence: Those steps have probability 0.
        """
        query, carry = StepQuery(frozenset(variables)), self.carry
        domains: list[Domain] = ["exact"] if self._is_exact else ["log", "exact"]
        with np.errstate(all="ignore"):
            for domain in domains:
                run = ForwardBackward(engine, query, domain, len(self.log_weights))
                carry = to_exact(carry) if domain == "exact" and self.step_count else carry
                results = list(run.run_forward(self._make_chunks(engine.template, count), carry))
                if not run.needs_rerun.any():
                    break
            weights = numerics.normalize(add_logs(self.log_weights, run.log_weights)[:, None])
            if not weights.any():
                raise ImpossibleEvidence("the future steps have probability 0")
            steps = [compute_posteriors(*pair, variables, {}) for pair in run.run_backward(results)]
        posteriors = {}
        for variable in variables:
            array = np.stack([np.moveaxis(step[variable], -1, 0) for step in steps[::-1]], axis=1)
            array = array.reshape(-1, *array.shape[2:]).astype(float, copy=False)
            posteriors[variable] = mix_posteriors(array, weights.repeat(count, 1))
        return posteriors
