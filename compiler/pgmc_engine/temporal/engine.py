"""Exact queries on sequences. Each is a forward pass and, for most, a backward pass."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import repeat
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.backends.numpy.backtracking import sample_categorical
from pgmc_engine.factors.counts import ExpectedCounts
from pgmc_engine.factors.tables import Params
from pgmc_engine.model import CompiledModel
from pgmc_engine.plan.ops import Axes
from pgmc_engine.temporal import hmm
from pgmc_engine.temporal.conditioning import ConditionedSequences, mix_posteriors
from pgmc_engine.temporal.numerics import add_logs, assign_logs, normalize, shift_to_float, to_float
from pgmc_engine.temporal.paths import Rng, trace_paths
from pgmc_engine.temporal.posteriors import CountAccumulator, compute_posteriors
from pgmc_engine.temporal.scan import BoundTemplate, ForwardBackward, ForwardResult
from pgmc_engine.temporal.schedule import Schedule, check_sequence_memory
from pgmc_engine.temporal.step import StepQuery, get_step
from pgmc_engine.temporal.template import Rows, SliceTemplate
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.cache import LruCache
from pgmc_runtime.errors import BadEvidence, TooLarge
from pgmc_runtime.evidence import Sequences

_MIN_WIDE_SIZE = 1 << 13  # separator states from which the unrolled model may be cheaper

# Each sequence's log weight, which may be exact, and an array for each variable. An array has a
# row for each step, or for each sequence if it is static. An impossible sequence's are undefined.
type Result = tuple[Any, dict[int, Any]]
type Prepared = tuple[ConditionedSequences, Schedule]  # valid under any params
type Consumer = Callable[[ForwardBackward, Iterator[ForwardResult], Ints], object]


class TemporalEngine(BoundTemplate):
    """Answers queries on `Sequences`.

    Each query raises `TooLarge` before it would exceed the limits, and `BadEvidence`, whose `rows`
    index the steps of all sequences, if a value is invalid for its factor.
    """

    def __init__(self, template: SliceTemplate, params: Params, limit: int, target: str) -> None:
        super().__init__(template, params, limit, target)
        self.stream_steps: LruCache[Any] = LruCache(4096, min(limit // 4, 1 << 26))
        self._hmms: LruCache[list[hmm.Hmm | None]] = LruCache(64, min(limit // 4, 1 << 28))
        lags, sizes = template.lags, template.sizes
        size = prod(sizes[variable] ** lag for variable, lag in lags.items())
        self.max_width = size * prod(sizes[variable] for variable, _ in template.global_latents)
        is_hmm = len(template.kinds) == len(template.offsets) == 2 and len(lags) == 1
        is_hmm &= size <= hmm.MAX_STATES and not template.global_latents
        self._max_hmm_steps = min(hmm.MAX_STEPS, limit // (64 * sum(sizes))) * is_hmm

    def is_wide(self, data: Sequences) -> bool:
        """Return whether the separator is so large that the unrolled model may be cheaper."""
        if self.max_width < _MIN_WIDE_SIZE:
            return False
        template = self.template
        observed = template.find_pattern(data.steps, data.static).observed
        latent = [v for v, _ in template.global_latents if v not in observed]
        latent += template.get_separators(observed)[1]
        return prod(template.sizes[variable] for variable in latent) >= _MIN_WIDE_SIZE

    def can_maximize(self, data: Sequences, variables: Axes) -> bool:
        """Return whether all other latent variables lie within a step, so they sum out first."""
        template = self.template
        others = {*template.lags, *(v for v, _ in template.global_latents)}.difference(variables)
        return not others or others <= template.find_pattern(data.steps, data.static).observed

    def match_hmm(self, data: Sequences, targets: Axes, maximize: bool) -> hmm.Hmm | None:
        """Return the lowering for one short sequence, if it covers this evidence and query."""
        steps, static = data.steps, data.static
        if len(data.offsets) != 2 or not 0 < steps.state_indices.shape[1] <= self._max_hmm_steps:
            return None
        if len(static.variables) or static.values or static.soft or steps.soft:
            return None
        key = maximize, steps.variables.tobytes(), targets, *steps.values
        if (entry := self._hmms.get(key)) is None:
            variables, query = steps.variables.tolist(), StepQuery(frozenset(targets), maximize)
            template, entry = self.template, [None]
            pattern = template.make_pattern((), variables, steps, static)
            with suppress(TooLarge), np.errstate(all="ignore"):
                plans = (get_step(template, kind, pattern, query) for kind in template.kinds)
                initial, recurrent = (self.get_values(step, "log") for step in plans)
                entry = [hmm.match_hmm(initial, recurrent, variables, self.target)]
            self._hmms.put(key, entry, 16 * self.max_width * sum(template.sizes) * bool(entry[0]))
        return entry[0]

    def prepare_sequences(
        self, data: Sequences, query: Any = None, size: int = 0, draws: int = 1, extra: Any = ()
    ) -> Prepared:
        """Condition on the global latents and `extra`; `size` is result elements per step."""
        size_bytes, query = 8 * size * data.steps.row_count, query or StepQuery()
        advice = "ask for fewer nodes, steps or draws"
        check_sequence_memory("the result", size_bytes, self.limits.result_bytes, advice)
        copies = ConditionedSequences(self, data, size, extra)
        return copies, Schedule(self, copies.data, query, size, draws)

    def _run_groups(self, prepared: Prepared, consume: Consumer, weights: bool, cache: bool) -> Any:
        """Pass each group's forward pass to `consume`, in each domain that it needs in turn.

        Args:
            weights: Whether the log weights must be more than -inf or not.
            cache: Whether to keep the chunks for a later run.

        Returns:
            The log weight of each of the conditioned sequences.
        """
        (conditioned, schedule), log_weights = prepared, np.zeros(len(prepared[1].lengths))
        weights |= conditioned.count > 1
        make_chunks = schedule.get_cached_chunks if cache else schedule.make_chunks
        try:
            with np.errstate(all="ignore"):  # underflow is detected, and log(0) is intended
                for group in schedule.groups:
                    for domain in schedule.domains:
                        run = ForwardBackward(self, schedule.query, domain, len(group))
                        results = run.run_forward(make_chunks(group, domain), None, weights)
                        consume(run, results, group)
                        log_weights = assign_logs(log_weights, group, run.log_weights)
                        if not len(group := group[run.needs_rerun]):
                            break
        except BadEvidence as error:
            error.rows = sorted({row % conditioned.row_count for row in error.rows})
            raise
        return log_weights

    def compute_log_weights(self, data: Sequences) -> Result:
        """Return each sequence's log weight, in memory that does not grow with its length."""
        conditioned, _ = prepared = self.prepare_sequences(data)
        log_weights = self._run_groups(prepared, _discard_results, weights=True, cache=False)
        return conditioned.sum_assignments(log_weights), {}

    def compute_posteriors(self, data: Sequences, variables: Axes, smooth: bool) -> Result:
        """Return posteriors of shape (rows, *get_posterior_shape(variable)).

        Filtering gives a static variable a row for each step too.
        """
        template, shapes = self.template, {v: self.get_posterior_shape(v) for v in variables}
        by_step = dict.fromkeys(v for v in variables if not smooth or v in template.temporal)
        size = sum(prod(shapes[variable]) for variable in by_step)
        extra = [v for v in by_step if v not in template.temporal and template.sizes[v] > 1]
        query = StepQuery(frozenset(variables))
        conditioned, schedule = prepared = self.prepare_sequences(data, query, size, 1, extra)
        counts = len(schedule.lengths), conditioned.data.steps.row_count
        outputs = {v: np.empty((counts[v in by_step], *shape)) for v, shape in shapes.items()}
        logs = np.zeros(counts[1] * (not smooth and conditioned.count > 1))

        def consume(run: ForwardBackward, results: Iterator[ForwardResult], group: Ints) -> None:
            nonlocal logs
            if smooth:
                schedule.check_memory(group, run.domain)
            for result, beta in run.run_backward(results) if smooth else zip(results, repeat(None)):
                targets, chunk = shapes if result.chunk.kind.is_initial else by_step, result.chunk
                for v, values in compute_posteriors(result, beta, targets, outputs).items():
                    _store_rows(outputs[v], chunk.rows if v in by_step else chunk.sequences, values)
                if len(logs):
                    logs = assign_logs(logs, chunk.rows, add_logs(*result.list_log_weights()))

        log_weights = self._run_groups(prepared, consume, weights=False, cache=False)
        if conditioned.count > 1:
            with np.errstate(all="ignore"):
                weights = [normalize(conditioned.add_priors(log_weights))] * 2
                if smooth:
                    weights[1] = np.repeat(weights[0], conditioned.lengths, axis=1)
                else:
                    weights[1] = normalize(conditioned.accumulate_steps(logs))
                outputs = {v: mix_posteriors(x, weights[v in by_step]) for v, x in outputs.items()}
        return conditioned.sum_assignments(log_weights), outputs

    def get_posterior_shape(self, variable: int) -> tuple[int, ...]:
        """Return (states,), or (1 + k, k) for the mean and covariance of a continuous variable."""
        node = self.template.model_index.get_node(variable)
        return (node.size,) if node.kind == "discrete" else (1 + (node.width or 1), node.width or 1)

    def find_paths(self, data: Sequences, variables: Axes, draws: int, rng: Rng) -> Result:
        """Return sampled paths or, without `rng`, the Viterbi path and its log weight.

        An array has the shape (rows, draws), and a last axis for a real vector.
        """
        nodes = {variable: self.template.model_index.get_node(variable) for variable in variables}
        size = draws * sum(node.width or 1 for node in nodes.values())
        query = StepQuery(frozenset(variables), maximize=rng is None)
        conditioned, schedule = prepared = self.prepare_sequences(data, query, size, draws)
        counts, outputs = (len(schedule.lengths), conditioned.data.steps.row_count), {}
        for variable, node in nodes.items():
            shape = counts[node.is_temporal], draws, *([node.width] if node.width else [])
            dtype = np.min_scalar_type(-node.size) if draws > 1 else np.intp
            outputs[variable] = np.empty(shape, dtype if node.kind == "discrete" else float)

        def consume(run: ForwardBackward, forward: Iterator[ForwardResult], group: Ints) -> None:
            schedule.check_memory(group, run.domain)
            results = list(forward)
            if run.needs_rerun.all() or not draws:
                return
            for chunk, states in trace_paths(results, variables, draws, rng, outputs):
                for variable, path in states.items():
                    rows = chunk.rows if nodes[variable].is_temporal else chunk.sequences
                    if draws == 1 and path.ndim < 3:
                        outputs[variable][:, 0][rows] = path.ravel()
                    else:
                        outputs[variable][rows] = np.atleast_2d(path).swapaxes(0, 1)

        log_weights = self._run_groups(prepared, consume, weights=False, cache=False)
        if conditioned.count == 1:
            return log_weights, outputs
        log_weights = conditioned.add_priors(log_weights)
        chosen = shift_to_float(log_weights).argmax(axis=0)[:, None]
        if rng:
            columns = np.repeat(np.arange(len(chosen)), draws)
            sampled = sample_categorical(normalize(log_weights), rng.random(len(columns)), columns)
            chosen = sampled.reshape(len(chosen), draws)
        indices = chosen, np.repeat(chosen, conditioned.lengths, axis=0)
        rows = [index * len(index) + np.arange(len(index))[:, None] for index in indices]
        outputs = {v: x[rows[nodes[v].is_temporal], np.arange(draws)] for v, x in outputs.items()}
        return log_weights.max(axis=0), outputs

    def compute_expected_counts(self, prepared: Prepared) -> tuple[Floats, list[ExpectedCounts]]:
        """Return each sequence's log weight, and the counts of the possible sequences.

        Barren variables, whose factors sum to 1, have no counts.
        """
        (conditioned, schedule), counts = prepared, CountAccumulator(self.template)
        sample_weight = np.ones(len(schedule.lengths))
        if conditioned.count > 1:
            log_weights = self._run_groups(prepared, _discard_results, weights=True, cache=True)
            sample_weight = normalize(conditioned.add_priors(log_weights)).ravel()

        def consume(run: ForwardBackward, results: Iterator[ForwardResult], group: Ints) -> None:
            schedule.check_memory(group, run.domain, keeps_tables=True)
            for result, beta in run.run_backward(results):
                is_valid = ~run.needs_rerun & (to_float(run.log_weights) > -np.inf)
                counts.add_chunk(result, beta, sample_weight[group] * is_valid)

        log_weights = self._run_groups(prepared, consume, weights=True, cache=True)
        return to_float(conditioned.sum_assignments(log_weights)), counts.list_counts()


def get_template(compiled: CompiledModel) -> SliceTemplate:
    """Return the slice template, which models that differ only in params or limit share."""
    template: SliceTemplate | None = compiled.shared.get("template")
    return template or compiled.shared.setdefault(
        "template", SliceTemplate(compiled.variable_index)
    )


def get_engine(compiled: CompiledModel) -> TemporalEngine:
    """Return the model's cached engine. Raises `Unfitted` if it has open tables."""
    if (engine := vars(compiled).get("temporal_engine")) is None:
        compiled.require_fitted()
        args = get_template(compiled), compiled.params, compiled.limit, compiled.target
        engine = vars(compiled)["temporal_engine"] = TemporalEngine(*args)
    return engine


def _discard_results(run: ForwardBackward, results: Iterator[ForwardResult], group: Ints) -> None:
    for _ in results:
        pass


def _store_rows(output: Floats, rows: Rows, values: Floats) -> None:
    """Set `output[rows]` to `values`, whose last axis is the row."""
    is_block_copy = values.flags.f_contiguous and isinstance(rows, slice)
    if values.ndim == 2 and len(values) <= 4 and not is_block_copy:
        for state, probs in enumerate(values):  # numpy is slow to move many short rows
            output[:, state][rows] = probs
    else:
        output[rows] = np.moveaxis(values, -1, 0)
