"""Conditioning on global latent variables: each joint assignment runs as a sequence of its own.

In the separator, such variables would keep the chain from mixing, and the weight of one
assignment could underflow against another's.
"""

from math import prod
from typing import Any

import numpy as np

from pgmc_engine.temporal.numerics import add_logs, log_sum_exp, subtract_logs
from pgmc_engine.temporal.scan import BoundTemplate
from pgmc_engine.temporal.template import SliceTemplate
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import TooLarge, format_list
from pgmc_runtime.evidence import Evidence, Sequences
from pgmc_runtime.limits import check_memory

MAX_ASSIGNMENTS = 1 << 16


def list_assignments(template: SliceTemplate, variables: list[int], existing: int = 1) -> Ints:
    """Return all joint assignments, shape (len(variables), assignment_count).

    Raises:
        TooLarge: Their count, times that of the `existing` assignments, exceeds the maximum.
    """
    sizes = [template.sizes[variable] for variable in variables]
    if (count := prod(sizes) * existing) > MAX_ASSIGNMENTS:
        names = format_list(dict.fromkeys(map(template.model_index.get_name, variables)))
        text = f"{count:,}" if count < 1e15 else "over 1e15"
        reason = f"latent variables {names} have {text} joint assignments; the maximum is"
        raise TooLarge(f"{reason} {MAX_ASSIGNMENTS:,}", "add evidence for one of them")
    return np.indices(sizes).reshape(len(sizes), prod(sizes))


def assign_states(evidence: Evidence, variable: int, rows: Any, states: Ints) -> Evidence:
    """Return `evidence` with `variable` observed as `states` in `rows`."""
    variables = np.union1d(evidence.variables, [variable]).astype(np.int64)
    dtype = np.result_type(evidence.state_indices, np.min_scalar_type(~states.max(initial=0)))
    indices = np.full((len(variables), evidence.row_count), -1, dtype)
    indices[np.searchsorted(variables, evidence.variables)] = evidence.state_indices
    indices[np.searchsorted(variables, variable), rows] = states
    return evidence._replace(variables=variables, state_indices=indices)


def _get_states(evidence: Evidence, variable: int, rows: Any) -> Any:
    matches = np.flatnonzero(evidence.variables == variable)
    return evidence.state_indices[matches[0], rows] if len(matches) else -1


class ConditionedSequences:
    """Sequences repeated for each assignment of the global latents that have missing values.

    Args:
        extra: Further static variables to condition on.
        output_size: Elements of the result for each step.

    Attributes:
        data: All sequences under the first assignment, then under the second, and so on.
        lengths, row_count: Those of the original sequences.
        log_priors: 0, or -inf where the evidence contradicts it; (assignments, sequences).
    """

    def __init__(self, model: BoundTemplate, data: Sequences, output_size: int, extra: Any) -> None:
        template, limit = model.template, model.limits.memory_bytes
        self.data, self.count, self.lengths = data, 1, data.lengths
        self.row_count, sequence_count, latents = data.steps.row_count, len(self.lengths), []
        for variable, step in dict.fromkeys(template.global_latents + [(v, None) for v in extra]):
            states = np.zeros(sequence_count, np.int64)  # past the end, only state 0 counts
            has_step = self.lengths > (-1 if step is None else step)
            rows = has_step if step is None else data.offsets[:-1][has_step] + step
            evidence = data.static if step is None else data.steps
            states[has_step] = _get_states(evidence, variable, rows)
            latents += [(variable, step, states)] * bool((states < 0).any())
        self.log_priors = np.zeros((1, sequence_count))
        if not latents:
            return
        assignments = list_assignments(template, [variable for variable, _, _ in latents])
        self.count = assignments.shape[1]
        row_size = output_size + 4 + len(data.steps.variables) + len(latents)
        arrays = *data.steps.soft.values(), *data.steps.values.values()
        sizes = (np.size(a if isinstance(a, np.ndarray) else a.weights) * 2 for a in arrays)
        size = self.count * (self.row_count * row_size + sum(sizes))
        subject = f"conditioning on {self.count:,} assignments of the global latent variables"
        check_memory(subject, 8 * size, limit, "add evidence for one of them")
        data = data.take(np.tile(np.arange(sequence_count), self.count))
        for (variable, step, observed), assigned in zip(latents, assignments):
            is_allowed = (observed < 0) | (observed == assigned[:, None])
            self.log_priors = self.log_priors + np.where(is_allowed, 0, -np.inf)
            states = np.repeat(assigned, sequence_count)
            if step is None:
                data = data._replace(static=assign_states(data.static, variable, ..., states))
            else:
                has_step = data.lengths > step
                rows, states = data.offsets[:-1][has_step] + step, states[has_step]
                data = data._replace(steps=assign_states(data.steps, variable, rows, states))
        self.data = data

    def add_priors(self, log_weights: Any) -> Any:
        """Return the log weights of `data` with the shape (assignments, sequences)."""
        return add_logs(log_weights.reshape(self.log_priors.shape), self.log_priors)

    def sum_assignments(self, log_weights: Any) -> Any:
        """Return each original sequence's log weight."""
        return log_weights if self.count == 1 else log_sum_exp(self.add_priors(log_weights))

    def accumulate_steps(self, step_logs: Any) -> Any:
        """Return log weights of every prefix, less a term for each step; (assignments, steps)."""
        logs = step_logs.reshape(self.count, self.row_count)
        parts = np.split(subtract_logs(logs, logs.max(axis=0)), np.cumsum(self.lengths)[:-1], 1)
        sums = np.concatenate([np.cumsum(part, axis=1) for part in parts], axis=1)
        return add_logs(sums, np.repeat(self.log_priors, self.lengths, axis=1))


def mix_posteriors(values: Floats, weights: Floats) -> Floats:
    """Return the mixture over assignments, with `weights` of shape (assignments, rows).

    `values` has probabilities (assignments * rows, states) or moments (assignments * rows, 1+k, k).
    """
    values = np.nan_to_num(values.reshape(*weights.shape, *values.shape[1:]))
    mixture: Floats = np.einsum("ar,ar...->r...", weights, values)
    if values.ndim == 4:
        deviations = values[:, :, 0] - mixture[:, 0]
        mixture[:, 1:] += np.einsum("ar,ari,arj->rij", weights, deviations, deviations)
    return mixture
