"""Summaries of the data that fitting needs before it starts. Summaries of shards merge."""

from typing import Any, NamedTuple

import numpy as np

from pgmc.learn.moments import Moments, Observations
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence
from pgmc_runtime.arrays import Floats
from pgmc_runtime.evidence import Evidence

_MAX_EXAMPLES = 2000
_MAX_VALUE = 1e130
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class ContinuousSummary(NamedTuple):
    """The moments and some example values of a real or count node."""

    moments: Moments  # with a cell for each component, pooled over an array's elements
    examples: Floats  # (examples, k): distinct values, sampled by hash

    @property
    def mean(self) -> Floats:
        return self.moments.mean[:, 0]

    @property
    def scale(self) -> Floats:
        """Each component's standard deviation, or its magnitude if it is constant."""
        sd = np.sqrt(self.moments.scatter[:, 0, 0] / np.maximum(self.moments.weight, 1))
        size = np.abs(self.mean)
        return np.where(sd > 1e-10 * size, sd, np.where(size > 0, size, 1.0))

    @property
    def floor_unit(self) -> Floats:
        """The unit of the variance floor: `scale`, or less if the values form narrow clusters."""
        steps = (np.diff(np.unique(values[~np.isnan(values)])) for values in self.examples.T)
        spacing = np.array([np.median(part) if len(part) else np.inf for part in steps])
        return np.asarray(np.clip(1e4 * spacing, 1e-10 * self.scale, self.scale))

    def merge(self, other: ContinuousSummary) -> ContinuousSummary:
        examples = np.concatenate([self.examples, other.examples])
        return ContinuousSummary(self.moments.merge(other.moments), _select_examples(examples))


class DataSummary(NamedTuple):
    """The sizes and the missing-value pattern of a data set."""

    row_count: int  # steps, for a temporal model
    value_count: float  # of observed values
    is_complete: bool  # whether no value needs inference
    observed_states: dict[str, Any]  # by discrete node: a mask of shape (elements, states)
    incomplete_nodes: frozenset[str]  # discrete nodes with missing or soft evidence
    continuous: dict[str, ContinuousSummary]

    def merge(self, other: DataSummary) -> DataSummary:
        return DataSummary(
            self.row_count + other.row_count,
            self.value_count + other.value_count,
            self.is_complete and other.is_complete,
            {n: mask | other.observed_states[n] for n, mask in self.observed_states.items()},
            self.incomplete_nodes | other.incomplete_nodes,
            {name: node.merge(other.continuous[name]) for name, node in self.continuous.items()},
        )

    @property
    def latent_nodes(self) -> set[str]:
        """The nodes with several unobserved states, which only initial values can tell apart."""
        masks = self.observed_states
        return {name for name in self.incomplete_nodes if ((~masks[name]).sum(axis=1) > 1).any()}


def summarize_data(
    variable_index: VariableIndex, row_count: int, static: Evidence, steps: Evidence | None = None
) -> DataSummary:
    """Summarize encoded data: the `static` evidence and, for a temporal model, that of the `steps`.

    Raises:
        BadEvidence: The square of a continuous value would overflow or underflow.
    """
    value_count, incomplete, masks, continuous, has_partial = 0, set(), {}, {}, False
    for name, node in variable_index.nodes.items():
        evidence = steps if node.is_temporal and steps else static
        if node.is_input:
            continue
        if node.kind != "discrete":
            values = evidence.values.get(name, np.zeros(0)).reshape(node.width or 1, -1)
            is_observed = ~np.isnan(values)
            value_count += int(is_observed.sum())
            has_partial |= bool((is_observed.any(axis=0) != is_observed.all(axis=0)).any())
            largest = np.abs(filled := np.where(is_observed, values, 0.0)).max(axis=1, initial=0)
            if ((largest > _MAX_VALUE) | ((largest > 0) & (largest < 1 / _MAX_VALUE))).any():
                raise BadEvidence(f"the values of {name} are too extreme to square; rescale them")
            moments = Observations(1.0 * is_observed, filled[..., None]).compute_moments()
            examples = _select_examples(values[:, is_observed.any(axis=0)].T)
            continuous[name] = ContinuousSummary(moments, examples)
            continue
        first = variable_index.first_variable[name]
        part = slice(*np.searchsorted(evidence.variables, [first, first + node.element_count]))
        state_indices, elements = evidence.state_indices[part], evidence.variables[part] - first
        mask = np.zeros((node.element_count, node.size + 1), bool)
        mask[elements[:, None], state_indices] = True
        masks[name], observed_count = mask[:, :-1], int(np.count_nonzero(state_indices >= 0))
        soft = [
            k for k in evidence.soft if 0 <= getattr(k, "start", k) - first < node.element_count
        ]
        value_count += observed_count + sum(map(np.size, soft)) * evidence.row_count
        if soft or (node.size > 1 and observed_count < node.element_count * evidence.row_count):
            incomplete.add(name)
    is_complete = not incomplete and not has_partial
    return DataSummary(
        row_count, value_count, is_complete, masks, frozenset(incomplete), continuous
    )


@np.errstate(over="ignore")
def _select_examples(values: Floats) -> Floats:
    # Rounding to float32 makes the choice the same whichever library parsed the numbers.
    bits = np.where(np.isnan(values), np.inf, values + 0.0).astype(np.float32).view(np.uint32)
    hashes = np.zeros(len(values), np.uint64)
    for column in bits.T:
        hashes = (hashes ^ column) * _HASH_MULTIPLIER
        hashes = (hashes ^ (hashes >> np.uint64(29))) * _HASH_MULTIPLIER
    if len(hashes) > 50 * _MAX_EXAMPLES:  # discards most rows before sorting
        is_kept = hashes <= np.unique(hashes[: 50 * _MAX_EXAMPLES])[:_MAX_EXAMPLES][-1]
        if len(np.unique(hashes[is_kept])) >= _MAX_EXAMPLES:
            values, hashes = values[is_kept], hashes[is_kept]
    order = np.lexsort((*values.T, hashes))
    values, hashes = values[order], hashes[order]
    is_distinct = np.ones(len(values), bool)
    is_distinct[1:] = (np.diff(hashes) != 0) | (np.abs(np.diff(values, axis=0)) > 0).any(axis=1)
    return values[is_distinct][:_MAX_EXAMPLES]
