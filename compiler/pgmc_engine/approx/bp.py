"""Loopy belief propagation, one color at a time, and the Bethe estimate of ln Z."""

from typing import Any

import numpy as np

from pgmc_engine.approx.graph import Graph
from pgmc_engine.approx.info import Progress
from pgmc_engine.approx.messages import Messages, Step, log_sum_exp
from pgmc_runtime.arrays import Floats

_CHECK_INTERVAL = 5
# If no variable's span exceeds this, no product of messages can underflow in the linear domain.
_MAX_LINEAR_SPAN = 300.0


class BeliefPropagation:
    """Sum-product messages on a graph whose `unary` marks every excluded state."""

    def __init__(self, graph: Graph, kernels: Any) -> None:
        self.graph, spans = graph, graph.compute_spans()
        self.is_linear = not graph.hard_groups and spans.max(initial=0) < _MAX_LINEAR_SPAN
        # A lower bound on exact messages. On a cycle with zeros, one could decrease forever.
        floor = None if self.is_linear else -(spans.sum() + 1000)
        self.messages = Messages(graph, "linear" if self.is_linear else "log", kernels, floor)
        for step in self.messages.steps:
            step.outgoing[...] = step.unary[:, None]

    def run(self, sweeps: int, damping: float, tol: float, progress: Progress) -> tuple[int, float]:
        """Return the number of sweeps run, and the largest change of a log belief at the end."""
        steps, is_forest = self.messages.steps, self.messages.is_forest
        previous = [self._normalize_to_log(step.unary) for step in steps]
        change, sweep = 0.0, 0
        for sweep in range(1, sweeps + 1):
            order = range(len(steps))
            is_check = sweep % _CHECK_INTERVAL == 0 or sweep == sweeps
            change = 0.0 if is_check else change
            for i in reversed(order) if is_forest and sweep % 2 else order:
                belief = self._update_block(steps[i], damping if sweep > 1 else 0.0)
                if is_check:
                    current = self._normalize_to_log(belief)
                    delta = current - previous[i]
                    if not is_forest:  # ignore negligible states that keep decreasing
                        delta[(delta < 0) & (current < np.log(tol) - 7)] = 0
                    change = max(change, float(np.fmax.reduce(np.abs(delta), None, initial=0)))
                    previous[i] = current
            if progress:
                progress(sweep, sweeps)
            if is_check and change <= self._estimate_rounding():
                change = 0.0
            if is_check and change <= tol:
                break
        return sweep, change

    def _estimate_rounding(self) -> float:
        """Return the change of a log belief that cancellation of large logs can explain."""
        if self.is_linear:
            return 0.0
        store = self.messages.store
        largest = -float(store.min(where=store > -np.inf, initial=0))
        # Zeros propagate errors without attenuation, so they add up over the whole graph.
        return min(1e-15 * largest * max(len(self.graph.sizes), 10), 1e-7)

    def _update_block(self, step: Step, damping: float) -> Floats:
        incoming, belief = self.messages.gather(step)
        if self.is_linear:
            self.messages.update_messages(belief, incoming, step.outgoing, damping)
            return belief
        new = np.subtract(belief[:, None], incoming, out=incoming)
        new -= new.max(axis=0)
        step.outgoing[...] = (1 - damping) * new + damping * step.outgoing if damping else new
        return belief

    def _sum_to_log(self, weights: Floats) -> Floats:
        return np.log(weights.sum(axis=0)) if self.is_linear else log_sum_exp(weights.copy(), 0)

    def _normalize_to_log(self, belief: Floats) -> Floats:
        if self.is_linear:
            return np.asarray(np.log(np.maximum(belief / belief.sum(axis=0), 1e-100)))
        return np.asarray(belief - self._sum_to_log(belief))

    def compute_marginals(self) -> Floats:
        """Return the normalized beliefs, flat over states."""
        result = (self.graph.unary > -np.inf).astype(np.float64)
        for step in self.messages.steps:
            belief = self.messages.gather(step)[1]
            if not self.is_linear:
                belief = np.exp(belief - belief.max(axis=0))
            result[step.states] = belief / belief.sum(axis=0)
        return result

    def compute_log_weight(self) -> float:
        """Return the Bethe estimate: each variable's ln Z, less (arity - 1) times each factor's."""
        total = self.messages.offset
        for step in self.messages.steps:
            incoming, belief = self.messages.gather(step)
            outgoing, inverse = step.outgoing, step.compute_inverse_arities()
            factors = self._sum_to_log(self.messages.multiply(incoming, outgoing))
            total += self._sum_to_log(belief).sum() - (factors * (1 - inverse))[inverse > 0].sum()
        return float(total)
