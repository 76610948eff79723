"""Solvers for marginals and joints."""

from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmc_engine.queries.precision import to_weights
from pgmc_engine.queries.solver import FastPath, PlanSolver
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence

_MAX_LOOPED_STATES = 64  # up to which Python sums faster than numpy
_TINY = 5e-324  # replaces a total of 0, whose row is impossible or is rerun


class _Offsets(NamedTuple):
    """Where each target's states lie among the concatenated states of all targets."""

    size: int
    hidden: list[slice]
    hidden_states: Ints  # the same, concatenated
    hidden_starts: Ints  # within `hidden_states`
    hidden_targets: Ints  # the hidden target that each of `hidden_states` belongs to
    single_states: Ints  # the only state of each target that has one
    observed_starts: Ints
    observed_indices: Ints  # of each observed target, in `pattern.observed`


class MarginalSolver(PlanSolver):
    """Values: the targets' concatenated marginals, shape (states, rows)."""

    kind = "marginals"

    @cached_property
    def _offsets(self) -> _Offsets:
        targets = np.array(self.pattern.targets, np.int64)
        sizes = np.array([self.sizes[variable] for variable in self.pattern.targets], np.int64)
        starts, observed = np.cumsum(sizes) - sizes, np.isin(targets, self.observed)
        hidden = ~observed & (sizes > 1)
        return _Offsets(
            size=int(sizes.sum()),
            hidden=list(map(slice, starts[hidden].tolist(), (starts + sizes)[hidden].tolist())),
            hidden_states=np.flatnonzero(np.repeat(hidden, sizes)),
            hidden_starts=np.cumsum(sizes[hidden]) - sizes[hidden],
            hidden_targets=np.repeat(np.arange(hidden.sum()), sizes[hidden]),
            single_states=starts[~observed & ~hidden],
            observed_starts=starts[observed],
            observed_indices=np.searchsorted(self.observed, targets[observed]),
        )

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        if self.is_batched or is_log:
            return self._finish_rows(states, outputs, is_log)
        return self._normalize(states, outputs)[:, None]

    def make_fast_path(self) -> FastPath | None:
        @np.errstate(all="ignore")
        def run(evidence: Evidence) -> Floats | None:
            log_weight, outputs = self.run(evidence, states := evidence.state_indices, False)
            return self._normalize(states, outputs) if log_weight > self.min_log_weight else None

        return None if self.log_domain else run

    def _normalize(self, states: Ints, outputs: list[Floats]) -> Floats:
        offsets = self._offsets
        if len(outputs) == 1 and offsets.size == len(outputs[0]) <= _MAX_LOOPED_STATES:
            return outputs[0] / sum(outputs[0].tolist())
        hidden = np.concatenate(outputs) if outputs else np.zeros(0)
        hidden /= np.add.reduceat(hidden, offsets.hidden_starts)[offsets.hidden_targets]
        if len(hidden) == offsets.size:
            return hidden
        probs = np.zeros(offsets.size)
        probs[offsets.hidden_states] = hidden
        probs[offsets.observed_starts + states.take(offsets.observed_indices)] = 1
        if len(offsets.single_states):
            probs[offsets.single_states] = 1
        return probs

    def _finish_rows(self, states: Ints, outputs: list[Any], is_log: bool) -> Floats:
        offsets = self._offsets
        probs = np.empty((offsets.size, states.shape[1]))
        for span, output in zip(offsets.hidden, outputs):
            weights = to_weights(output if self.is_batched else output[:, None], is_log)
            np.divide(weights, np.add.reduce(weights, initial=_TINY), out=probs[span])
        for start, i in zip(offsets.observed_starts.tolist(), offsets.observed_indices.tolist()):
            size = self.sizes[self.pattern.observed[i]]
            probs[start : start + size] = np.arange(size)[:, None] == states[i]
        probs[offsets.single_states] = 1
        return probs


class JointSolver(PlanSolver):
    """Values: the flattened joint posterior of the targets, shape (assignments, rows)."""

    kind = "joint"

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        hidden, weights = self.selection.hidden, np.ones((1, 1))
        if hidden:
            size = prod(self.sizes[variable] for variable in hidden)
            weights = to_weights(outputs[0].reshape(size, -1), is_log)
            weights = weights / np.add.reduce(weights, initial=_TINY)
        targets = [variable for variable in self.pattern.targets if self.sizes[variable] > 1]
        shape = [self.sizes[variable] if variable in hidden else 1 for variable in targets]
        probs = weights.reshape(*shape, -1) * np.ones(part.row_count)
        for axis, variable in enumerate(targets):
            if variable not in hidden:
                indices = np.arange(self.sizes[variable]).reshape(-1, *[1] * (len(targets) - axis))
                probs = probs * (indices == states[self.pattern.observed.index(variable)])
        return probs.reshape(-1, part.row_count)
