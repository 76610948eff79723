"""Follow-up queries for impossible evidence, and for a log probability that cancels."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

import numpy as np

from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import format_list
from pgmc_runtime.evidence import Sequences
from pgmc_runtime.semirings import ExactLogSemiring
from pgmc_runtime.solver import NO_TARGETS, Query
from pgmc_runtime.state import ModelState

_MAX_LISTED = 99


def explain_impossible(state: ModelState, evidence: Any) -> tuple[str, int | None]:
    """Return why one row is impossible and, for a sequence, the first step at which it is."""
    step, index, subject = None, state.variable_index, "the evidence"

    def is_impossible(last_step: int) -> bool:
        steps = evidence.steps.take(slice(last_step + 1))
        prefix = evidence._replace(steps=steps, offsets=np.array([0, last_step + 1]))
        return bool(
            state.solver.solve(Query("weight", NO_TARGETS), prefix).log_weight[0] == -np.inf
        )

    if isinstance(evidence, Sequences):
        step = bisect_left(range(evidence.steps.row_count - 1), True, key=is_impossible)
        evidence, subject = evidence.steps.take(slice(step, step + 1)), "the evidence so far"
    variables, indices, soft, _ = evidence.drop_unobserved().expand_soft()
    observed = zip(variables, indices[:_MAX_LISTED, 0])
    parts = [f"{index.get_name(v)}={index.get_node(v).states[i]}" for v, i in observed]
    parts += [f"the weights on {index.get_name(v)}" for v in [*soft][:_MAX_LISTED]]
    if not parts and step is None and not state.numeric_nodes:
        return "the model gives every assignment the weight 0", None
    return f"{subject} has probability 0{': ' * bool(parts)}{format_list(parts)}", step


def subtract_exactly(
    state: ModelState, query: Query, evidence: Any, rows: Ints, rank: int
) -> Floats:
    """Return the log weight of `query` less ln Z in these `rows`, computed in exact arithmetic.

    `rank` selects an assignment of a "top" query.
    """
    evidence, total = evidence.take(rows), Query("weight", NO_TARGETS, is_exact=True)
    result = state.solver.solve(replace(query, is_exact=True), evidence)
    inputs = state.prepare(total, evidence.select_inputs(state.variable_index))[0]
    log_weight = (result.ranks[rank] if result.ranks else result).log_weight
    log_z = state.solver.solve(total, inputs).log_weight
    return np.asarray(ExactLogSemiring().decode(log_weight - log_z))
