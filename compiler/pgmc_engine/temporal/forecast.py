"""A forecast is the posterior at steps that are appended without evidence."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Features, compute_offsets, concatenate_ranges
from pgmc_runtime.case import Case
from pgmc_runtime.errors import BadEvidence
from pgmc_runtime.evidence import Evidence, Sequences, make_empty_sequence, merge_states
from pgmc_runtime.limits import check_memory
from pgmc_runtime.nodes import require_count
from pgmc_runtime.state import ModelState


def encode_future(
    state: ModelState,
    name: str,
    step_count: int,
    inputs: Mapping[str, Any],
    sequence_count: int = 1,
) -> Evidence:
    """Check a forecast of the node `name`, and return the evidence on its steps.

    Raises:
        BadEvidence: The node is static, or an input lacks values for these steps.
        TooLarge: The posteriors of `sequence_count` such forecasts exceed the memory limit.
    """
    (target,) = state.make_query("marginals", (name,)).targets.by_name.values()
    if not (node := target.node).is_temporal or target.step is not None:
        raise BadEvidence(f"a forecast is of a temporal node without a step, and {name} is not one")
    width = len(target.variables) * max(node.size, (node.width or 1) * (1 + (node.width or 1)))
    size_bytes = 8 * (width + 4) * require_count(step_count, "steps") * sequence_count
    check_memory("the forecast", size_bytes, state.limits.preparation_bytes, "forecast fewer steps")
    future: Sequences = Case(state, make_empty_sequence()).steps(step_count).given(inputs)._evidence
    for input_name in state.input_names:
        if (
            state.variable_index.nodes[input_name].is_temporal
            and input_name not in future.steps.values
        ):
            raise BadEvidence(f"a forecast needs the input {input_name} at its {step_count} steps")
    if not future.static.is_empty:
        raise BadEvidence("a forecast takes values for its own steps; pass the others to given")
    return future.steps


def append_steps(
    state: ModelState, sequences: Sequences, name: str, step_count: int, *inputs: Mapping[str, Any]
) -> Sequences:
    """Return each sequence followed by the steps of a forecast; see `encode_future`."""
    count = sequences.row_count
    future = encode_future(state, name, step_count, {**part for part in inputs}, count)
    longer = sequences.extend(sequences.lengths + step_count, state.limits)
    rows = concatenate_ranges(longer.offsets[1:] - step_count, np.full(count, step_count))
    past, total = longer.steps, longer.steps.row_count
    added = future.take(np.tile(np.arange(step_count), count)).scatter(rows, total)
    values = {**past.values, **added.values}
    for key in past.values.keys() & added.values.keys():
        values[key] = _merge_disjoint_rows(past.values[key], added.values[key])
    steps = merge_states([past, added], total, state.variable_index.sizes, values)
    return longer._replace(steps=steps, has_fixed_length=np.ones(count, bool))


def _merge_disjoint_rows(first: Any, second: Any) -> Any:
    if not isinstance(first, Features):
        return np.where(np.isnan(second), first, second)
    counts = [np.diff(part.offsets) for part in (first, second)]
    rows = np.concatenate([np.arange(len(count)).repeat(count) for count in counts])
    order = np.argsort(rows, kind="stable")
    indices = np.concatenate([first.indices, second.indices])[order]
    weights = np.concatenate([first.weights, second.weights])[order]
    return Features(indices, weights, compute_offsets(counts[0] + counts[1]))


def keep_last_steps(posterior: Any, step_count: int) -> Any:
    """Cut a `Marginal` or `Moments`, of one sequence or of each in a batch, to its last steps."""
    for field in ("probs", "mean", "variance", "covariance"):
        if isinstance(values := getattr(posterior, field, None), list):
            setattr(posterior, field, [x[-step_count:].copy() for x in values])
        elif values is not None:
            setattr(posterior, field, values[-step_count:].copy())
    return posterior
