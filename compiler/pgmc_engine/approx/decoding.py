"""Approximate MAP with an upper bound: dual decomposition, followed by local search."""

from dataclasses import replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from pgmc_engine.approx.coloring import find_components, list_edges
from pgmc_engine.approx.conditionals import Conditionals, sample_states
from pgmc_engine.approx.constraints import SEARCH_BUDGET, ConstraintSolver, simplify_graph
from pgmc_engine.approx.dual import DualDecomposition
from pgmc_engine.approx.graph import Graph, States
from pgmc_engine.approx.grounding import GroundModel
from pgmc_engine.approx.info import SEARCH_FAILURE, BestInfo, Progress
from pgmc_engine.approx.large_terms import list_precision_warnings
from pgmc_engine.approx.reduction import Reduction
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import ModelError

_CHECK_INTERVAL = 5
_MIN_PROGRESS = 0.002  # the fraction of the gap that must close between two checks
_SITES_PER_SWEEP = 8192
_MAX_CHAINS = 32
_MAX_UPDATES = 20_000  # of blocks, in annealing
_CLAMPED_FRACTIONS = (0.2, 0.03, 0.5, 0.08)
_NEIGHBORHOOD_ITERATIONS = 10
_MAX_NEIGHBORHOODS = 16
_MAX_SEARCH_SITES, _MAX_SEARCH_ENTRIES = 1 << 16, 1 << 26  # over all neighborhoods


class MapSolver:
    """One search. `value` is the log weight of `best`, and `bound` an upper bound on any other."""

    def __init__(self, model: GroundModel, rng: np.random.Generator) -> None:
        self.model, self.rng = model, rng
        self.reduction = Reduction(model, maximize=True)
        self.graph = self.reduction.graph
        self.chain_graph = model.chain_graph if model.implicit else self.graph
        free = max(int(self.graph.is_free.sum()), 1)
        self.chains = int(np.clip(_SITES_PER_SWEEP // free, 1, _MAX_CHAINS))
        self.best: Ints | None = None
        self.value, self.bound, self.iterations = -np.inf, np.inf, 0

    @cached_property
    def conditionals(self) -> Conditionals:
        return Conditionals(self.model, self.graph, self.chains)

    @property
    def is_optimal(self) -> bool:
        return bool(self.bound - self.value <= 1e-9 + 1e-13 * abs(self.bound) < np.inf)

    def run(self, iterations: int, progress: Progress) -> tuple[Ints, BestInfo]:
        """Return the best assignment found, with shape (variables,), and its diagnostics."""
        self._tighten_bound(self.chain_graph, iterations, progress)
        if self.model.implicit:
            # The best path through a noisy-or's chain weighs less than the sum of its paths, so the
            # chain graph guides the search but gives no upper bound.
            self._tighten_bound(self.model.relaxed_graph, iterations, progress)
        if self.best is None:
            raise ModelError(SEARCH_FAILURE)
        if not self.is_optimal:
            self._run_annealing(self.best, iterations, progress)
        size = 1 + sum(group.factor_count * prod(group.shape) for group in self.graph.groups)
        count = min(_MAX_SEARCH_SITES // len(self.graph.sizes), _MAX_SEARCH_ENTRIES // size)
        for fraction in np.resize(_CLAMPED_FRACTIONS, min(count, _MAX_NEIGHBORHOODS, iterations)):
            if not self.is_optimal and not self.model.implicit:
                self._search_neighborhood(self.best, fraction)
        gap = 0.0 if self.is_optimal else self.bound - self.value
        warnings = tuple(list_precision_warnings(self.model.chain_graph, self.value))
        value, is_optimal = self.value + self.model.log_scale, self.is_optimal and not warnings
        info = BestInfo("approx", self.iterations, warnings, value, value + gap, gap, is_optimal)
        return self.reduction.expand_states(self.best[None])[0], info

    def _tighten_bound(self, graph: Graph, iterations: int, progress: Progress) -> None:
        dual, previous = DualDecomposition(graph, self.model.kernels), np.inf
        is_bound = not self.model.implicit or graph is self.model.relaxed_graph
        for done in range(1, iterations + 1):
            dual.run_iteration()
            self.iterations += 1
            if progress:
                progress(done, 2 * iterations)
            if done % _CHECK_INTERVAL and done < iterations:
                continue
            bound, states = dual.compute_bound(), dual.decode_states()[None]
            self.bound = min(self.bound, bound) if is_bound else self.bound
            if graph.are_feasible(states)[0]:
                self._add_candidates(states[:, : len(self.graph.sizes)])
            gap = bound - self.value if self.best is not None else 1.0
            if self.is_optimal or gap <= 0 or previous - bound < _MIN_PROGRESS * gap:
                break
            previous = bound
        if not self.is_optimal and graph.hard_groups and graph is self.chain_graph:
            self._search_feasible(dual.compute_beliefs())

    def _search_feasible(self, beliefs: Floats) -> None:
        """Decoding can violate a constraint, so let `beliefs` guide a search that cannot."""
        solver = ConstraintSolver(self.chain_graph)
        for attempt in range(self.chains):
            budget = (SEARCH_BUDGET if self.best is None else SEARCH_BUDGET // 6) - solver.work
            noise = self.rng.gumbel(size=len(beliefs)) * attempt / self.chains if attempt else 0
            result = None if self.is_optimal else solver.find_assignment(beliefs + noise, budget)
            if result is None:
                break
            self._add_candidates(result[None, : len(self.graph.sizes)])

    def _search_neighborhood(self, start: Ints, fraction: float) -> None:
        """Clamp a random `fraction` of the variables, which cuts cycles, and solve for the rest."""
        graph = self.graph
        clamped = np.repeat(self.rng.random(len(graph.sizes)) < fraction, graph.sizes)
        clamped[graph.starts + start] = False
        # The noise breaks ties, which decoding would resolve inconsistently.
        unary = np.where(clamped, -np.inf, graph.unary + 0.1 * self.rng.random(len(clamped)))
        reduced = simplify_graph(replace(graph, unary=unary))
        dual = DualDecomposition(reduced, self.model.kernels)
        for _ in range(_NEIGHBORHOOD_ITERATIONS):
            dual.run_iteration()
        states = dual.decode_states()
        if reduced.are_feasible(states[None])[0]:
            self._add_candidates(states[None])
            return
        scores, budget = dual.compute_beliefs(), SEARCH_BUDGET // 30
        scores[graph.starts + states] = np.inf
        if (result := ConstraintSolver(reduced).find_assignment(scores, budget)) is not None:
            self._add_candidates(result[None])

    def _run_annealing(self, start: Ints, sweeps: int, progress: Progress) -> None:
        """Run simulated annealing on copies of `start`, from different temperatures."""
        conditionals = self.conditionals
        states = conditionals.to_columns(np.tile(start, (self.chains, 1)))
        margins = []
        for update in conditionals.updates:
            scores = conditionals.compute_scores(update, states[:1])
            two_best = np.sort(scores, 0)[-2:]
            margins.append(np.abs(scores) if len(scores) == 1 else np.diff(two_best, axis=0))
        margin = np.concatenate([[], *margins], axis=None)
        margin = margin[(margin > 0) & (margin < np.inf)]
        typical = np.median(margin) if len(margin) else 1.0
        temperature = typical * np.geomspace(0.25, 2, self.chains)[:, None]
        steps = min(sweeps, max(_MAX_UPDATES // max(len(conditionals.updates), 1), 20))
        for step in range(steps):
            beta = 1 / (temperature * (typical / 30 / temperature) ** (step / steps))
            for update in conditionals.updates:
                scores = conditionals.compute_scores(update, states)
                scores *= beta
                states[:, update.columns] = sample_states(scores, self.rng)
            if progress:
                progress(sweeps + (step + 1) * sweeps // steps, 2 * sweeps)
        self._add_candidates(conditionals.from_columns(states))

    def _add_candidates(self, states: States) -> None:
        """Improve the best assignment with the feasible `states`, of shape (chains, variables)."""
        if self.best is None:
            self._update_best(states[0])
        if self.is_optimal:
            return
        for candidate in self._run_icm(states):
            self._update_best(self._fuse_assignments(self.best, candidate))

    def _update_best(self, states: States) -> None:
        value = self.graph.sum_log_weights(states[None])[0]
        value += sum(implicit.look_up(states[None]).sum() for implicit in self.model.implicit)
        if value > self.value:
            self.best, self.value = states.astype(np.int64), float(value)

    def _run_icm(self, states: States) -> States:
        """Run iterated conditional modes until no single-variable move gains."""
        conditionals, has_moved = self.conditionals, True
        states = conditionals.to_columns(states)
        while has_moved:
            has_moved = False
            for update in conditionals.updates:
                scores = conditionals.compute_scores(update, states)
                current = states[:, update.columns]
                if len(scores) == 1:
                    chosen, gain = scores[0] < 0, np.where(current, scores[0], -scores[0])
                    scale: Floats | float = 1.0
                else:
                    chosen, scale = scores.argmax(axis=0), scores.max(axis=0)
                    gain = scale - np.take_along_axis(scores, current[None], axis=0)[0]
                improves = gain > 1e-12 * np.maximum(np.abs(scale), 1)
                current[improves] = chosen[improves]
                has_moved |= bool(improves.any())
        return conditionals.from_columns(states)

    def _fuse_assignments(self, first: Any, second: States) -> States:
        """Return the better of two assignments in each connected region where they differ."""
        graph, differs = self.graph, first != second
        if self.model.implicit or not differs.any():  # implicit factors join all regions
            return second
        groups = [group.take(differs[group.scopes].any(axis=0)) for group in graph.groups]
        u, v = list_edges([group.scopes for group in groups])
        inside = differs[u] & differs[v]
        region = np.where(differs, find_components(len(differs), u[inside], v[inside])[0], -1)
        pair, changed = np.stack([first, second]), np.flatnonzero(differs)
        gains = np.zeros(len(differs))
        current = graph.unary[graph.starts[changed] + pair[:, changed]]
        np.add.at(gains, region[changed], current[1] - current[0])
        for group in groups:
            old, new = group.look_up(pair)
            np.add.at(gains, region[group.scopes].max(axis=0), new - old)
        return np.where(differs & (gains[region] > 0), second, first)
