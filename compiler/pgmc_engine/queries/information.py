"""Mutual information between one variable and each of some others, given the evidence."""

import numpy as np

from pgmc_engine.queries.engine import Engine
from pgmc_runtime.arrays import Floats
from pgmc_runtime.evidence import Evidence, merge_states
from pgmc_runtime.limits import check_memory

_MIN_BATCHED_STATES, _MAX_BATCH_ENTRIES = 6, 1 << 20
_BYTES_PER_STATE = 64  # the posteriors, the terms, and their temporaries


def compute_information(
    engine: Engine, subject: int, others: tuple[int, ...], evidence: Evidence
) -> tuple[Floats, Floats]:
    """Return the log weight (rows,), and the mutual information in nats (others, rows).

    It is the mean, over the states of `subject`, of the divergence of each other variable's
    posterior given that state from its posterior.
    """
    answer, sizes, limits = engine.answer, engine.structure.variable_index.sizes, engine.limits
    other_sizes, is_single = sizes[list(others)], evidence.row_count == 1
    state_count = int(sizes[subject] + other_sizes.sum())
    size_bytes = _BYTES_PER_STATE * state_count * evidence.row_count
    advice = "ask for fewer rows or nodes at a time"
    check_memory("the mutual information", size_bytes, limits.preparation_bytes, advice)
    weight, probs = answer("marginals", (subject, *others), evidence, (), False)
    subject_probs, prior = np.split(probs, [sizes[subject]])
    terms, possible = np.zeros_like(prior), np.flatnonzero((subject_probs > 0).any(axis=1))
    is_batched = is_single and len(possible) >= _MIN_BATCHED_STATES  # the states become rows
    step = max(1, _MAX_BATCH_ENTRIES // state_count) if is_batched else 1
    for start in range(0, len(possible), step):
        states = possible[start : start + step]
        rows = evidence.take(np.zeros(len(states), np.intp)) if is_batched else evidence
        fixed = Evidence(np.array([subject]), states[None])
        given = merge_states([rows, fixed], rows.row_count, sizes, rows.values)
        posterior = answer("marginals", others, given, (), False).values
        mass = subject_probs[states].T if is_single else subject_probs[states]
        with np.errstate(all="ignore"):
            gains = mass * posterior * (np.log(posterior) - np.log(prior))
        gains = np.where((posterior > 0) & (prior > 0) & (mass > 0), gains, 0)
        terms += gains.sum(axis=1, keepdims=True) if is_single else gains
    nats = np.add.reduceat(terms, np.cumsum(other_sizes) - other_sizes) if others else terms
    return weight, np.maximum(nats, 0)
