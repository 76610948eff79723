"""An upper bound on the MAP log weight, by sequential reweighted message passing.

Messages reparameterize the model without changing any assignment's log weight, so the sum of the
separate maxima is always a bound, and no update raises it. On pairwise factors this is
Kolmogorov's TRW-S, in the order of the colors.
"""

from typing import Any

import numpy as np

from pgmc_engine.approx.graph import Graph
from pgmc_engine.approx.messages import Messages
from pgmc_runtime.arrays import Floats, Ints

# Replace -inf and 0 where those would give NaN with an excluded state's -inf.
_MIN_MESSAGE, _MIN_WEIGHT = -1e200, 1e-200


class DualDecomposition:
    """Max-sum messages on a graph whose `unary` marks every excluded state."""

    def __init__(self, graph: Graph, kernels: Any) -> None:
        self.graph, floor = graph, _MIN_MESSAGE if graph.hard_groups else None
        self.messages = messages = Messages(graph, "max", kernels, floor)
        self._inverse_arities = [step.compute_inverse_arities() for step in messages.steps]
        forward, backward = list[Any](), list[Any]()
        for step, inverse in zip(messages.steps, self._inverse_arities):
            step.outgoing[...] = np.where(step.unary > -np.inf, 0, -np.inf)[:, None]
            degrees, color = (inverse > 0).sum(axis=0), messages.colors[step.block.variables[0]]
            colors = [messages.colors[messages.variables[p.others]] for p in step.block.slices]
            # A variable distributes its belief to the factors that have a later variable.
            for sweep, is_later in ((forward, np.greater), (backward, np.less)):
                later = step.arrange_cells([is_later(c, color).any(axis=0) for c in colors])
                count = np.maximum(later.sum(axis=0), degrees - later.sum(axis=0)).clip(1)
                sweep.append((step, later / count + _MIN_WEIGHT))
        self._updates = forward + backward[::-1]

    def run_iteration(self) -> None:
        """Run one forward and one backward sweep over the colors."""
        for step, weights in self._updates:
            incoming, belief = self.messages.gather(step)
            belief -= belief.max(axis=0)
            np.subtract(belief[:, None] * weights, incoming, out=step.outgoing)

    def compute_bound(self) -> float:
        """Return the current upper bound on the log weight of any assignment."""
        total = self.messages.offset
        for step, inverse in zip(self.messages.steps, self._inverse_arities):
            factors = (self.messages.gather(step)[0] + step.outgoing).max(axis=0)
            unary = step.unary - step.outgoing.sum(axis=1, where=inverse > 0)
            total += (factors * inverse).sum() + np.fmax.reduce(unary, axis=0).sum()
        return float(total)

    def compute_beliefs(self) -> Floats:
        """Return the estimated max-marginals, flat over states, with a maximum of 0 each."""
        result = np.where(self.graph.unary > -np.inf, 0.0, -np.inf)
        for step in self.messages.steps:
            belief = self.messages.gather(step)[1]
            result[step.states] = belief - belief.max(axis=0)
        return result

    def decode_states(self) -> Ints:
        """Return an assignment: each color's best states, given those of the earlier colors."""
        saved, states = self.messages.store.copy(), self.graph.argmax(self.graph.unary)
        for step in self.messages.steps:
            best = states[step.block.variables] = self.messages.gather(step)[1].argmax(axis=0)
            is_best = np.arange(step.block.size)[:, None, None] == best
            step.outgoing[...] = np.where(is_best, 0.0, -np.inf)
        self.messages.store[...] = saved
        return states
