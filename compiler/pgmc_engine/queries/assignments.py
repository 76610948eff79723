"""Solvers for the MAP assignment and the k best assignments."""

from collections.abc import Callable
from functools import cached_property
from heapq import heappop, heappush
from itertools import count
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from pgmc_engine.backends.numpy import backtracking
from pgmc_engine.backends.numpy.backtracking import States, backtrack, find_first_maximum
from pgmc_engine.queries.precision import MIN_EXACT_LOG
from pgmc_engine.queries.solver import INTEGER, LOG, PlanSolver, Result
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.evidence import Evidence
from pgmc_runtime.limits import check_memory

_TIE_TOLERANCE = 1e-9  # log weights that are this close may differ by rounding alone
RANK_BYTES_PER_VARIABLE = 250  # a dict entry, a heap entry, and a cell of the result


class MapSolver(PlanSolver):
    """Values: the state index of each target, shape (targets, rows)."""

    kind = "best"

    def finish(self, part: Evidence, states: Ints, outputs: Any, is_log: bool, options: Any) -> Any:
        if not self.is_batched:
            return self._backtrack_one(states, outputs, np.ndarray.argmax)
        rows, assigned = np.arange(part.row_count), dict(zip(self.pattern.observed, states))
        backtrack(self.program.ops.backtracks, outputs, assigned, find_first_maximum, True, rows)
        best = np.zeros((len(self.pattern.targets), len(rows)), np.int32)
        for i, variable in enumerate(self.pattern.targets):
            best[i] = assigned.get(variable, 0)
        return best

    def _backtrack_one(self, states: Ints, outputs: Any, choose: Callable[[Floats], Any]) -> Ints:
        assigned = dict(zip(self.pattern.observed, states[:, 0].tolist()))
        backtrack(self.program.ops.backtracks, outputs, assigned, choose, True)
        return np.array([assigned.get(v, 0) for v in self.pattern.targets], np.int32)[:, None]


class UniqueMapSolver(MapSolver):
    """Finds the MAP assignment where it is unique, and so is the same under every plan."""

    @np.errstate(all="ignore")
    def solve_if_unique(self, evidence: Evidence, options: Any, exact: bool) -> Result | None:
        """Return None on a tie, and where float64 cannot rule one out."""
        states, choices = self.get_states(evidence), list[Floats]()
        log_weight, outputs = self.run(evidence, states, True)
        if exact or not log_weight > self.min_log_weight:
            return None

        def choose(weights: Floats) -> Any:
            choices.append(weights)
            return weights.argmax()

        best = self._backtrack_one(states, outputs, choose)
        if choices:
            # An equally good assignment would leave this path at some step without a loss.
            weights, sizes = np.concatenate(choices, axis=None), np.array([w.size for w in choices])
            maxima = np.maximum.reduceat(weights, np.cumsum(sizes) - sizes)
            margin = _TIE_TOLERANCE * (1 + np.abs(maxima).max())
            if np.count_nonzero(weights >= np.repeat(maxima - margin, sizes)) > len(choices):
                return None
        return Result(np.array([log_weight]), best)


class KBestSolver(PlanSolver):
    """Options: (k,). Values: see `pack_ranks`.

    Each assignment first leaves the path of a better one at some step, and the forward pass has
    already computed the weight of the best continuation from there.
    """

    kind = "top"

    @cached_property
    def _context_getters(self) -> list[Callable[[States], Any]]:
        ops = self.program.ops.backtracks
        contexts = [[v for _, axes in op.operands for v in axes] for op in ops]
        return [itemgetter(*variables) if variables else lambda _: () for variables in contexts]

    @np.errstate(all="ignore")
    def solve(self, evidence: Evidence, options: Any = (), exact: bool = False) -> Result:
        (k,), states, targets = options, self.get_states(evidence), self.pattern.targets
        k = min(k, prod(self.sizes[variable] for variable in self.selection.hidden))
        rank_bytes = RANK_BYTES_PER_VARIABLE * (4 + len(targets) + len(self._context_getters))
        if k * rank_bytes > (budget := self.values.limits.preparation_bytes):
            size = min(k, self.reruns.count_support(evidence, states)) * rank_bytes
            check_memory("listing the k best assignments", size, budget, "lower k")
        for level in range(LOG, INTEGER + 1):
            if (result := self.run_pass(level, evidence, states)).is_valid[0]:
                best = result.log_weight.item()
                limit = k if best > MIN_EXACT_LOG else 0
                assignments, losses = self._enumerate(states, result.outputs, limit)
                if not losses or best - losses[-1] > result.min_log_weight:
                    break
        relative = np.array([best, *(best - loss for loss in losses)], result.log_weight.dtype)
        log_weights = result.add_offset(relative, exact)
        return Result(log_weights[:1], pack_ranks(assignments, log_weights[1:], len(targets)))

    def _enumerate(self, states: Ints, outputs: Any, k: int) -> tuple[list[list[int]], list[Any]]:
        """Return the best assignments, and the log weight that each loses against the first."""
        ops, assignments, losses = self.program.ops.backtracks, [], list[Any]()
        assigned: States = dict(zip(self.pattern.observed, states[:, 0].tolist()))
        counter = count()
        heap = [(0, next(counter), assigned, 0, 0)]
        # Paths mostly agree, so each op's choices are ranked once for each context.
        rankings: list[dict[Any, tuple[list[int], list[Any]]]] = [{} for _ in ops]
        while heap and len(losses) < k:
            loss, _, assigned, first, rank = heappop(heap)
            assigned = dict(assigned)
            for i, op in enumerate(ops[first:], first):
                context = self._context_getters[i](assigned)
                if (ranking := rankings[i].get(context)) is None:
                    negated = -backtracking.gather_weights(op, outputs, assigned, True).ravel()
                    order = negated.argsort(kind="stable")[: k + 1]
                    ranking = rankings[i][context] = order.tolist(), negated[order].tolist()
                choices, costs = ranking
                backtracking.assign_states(op, choices[rank], assigned)
                if rank + 1 < len(costs) and costs[rank + 1] < -MIN_EXACT_LOG:
                    next_loss = loss + (costs[rank + 1] - costs[rank])
                    heappush(heap, (next_loss, next(counter), assigned, i, rank + 1))
                rank = 0
            assignments.append([assigned.get(v, 0) for v in self.pattern.targets])
            losses.append(loss)
        return assignments, losses


def pack_ranks(assignments: Any, log_weights: Any, target_count: int) -> Any:
    """Return each rank's state indices and then its log weight, shape (targets + 1, ranks, 1)."""
    states = np.array(assignments, np.int64).reshape(len(log_weights), target_count)
    return np.vstack([states.T, log_weights])[..., None]
