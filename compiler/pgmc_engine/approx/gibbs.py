"""Chromatic Gibbs sampling: several chains at once, one color at a time."""

from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import Any

import numpy as np
from numpy.random import Generator

from pgmc_engine.approx.conditionals import Conditionals, sample_states
from pgmc_engine.approx.constraints import SEARCH_BUDGET, ConstraintSolver
from pgmc_engine.approx.graph import Graph, States
from pgmc_engine.approx.grounding import GroundModel
from pgmc_engine.approx.info import MAX_R_HAT, SEARCH_FAILURE, GibbsInfo
from pgmc_engine.approx.large_terms import list_precision_warnings
from pgmc_engine.approx.mixing import VisitCounts
from pgmc_engine.approx.reduction import Reduction
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import ModelError, pluralize
from pgmc_runtime.limits import check_memory

_DEFAULT_SWEEPS = 1000
_MIN_DEFAULT_SWEEPS = 200
_MIN_DIAGNOSTIC_SWEEPS = 10  # after the warm-up
_MAX_UPDATES = 100_000  # of blocks, in a run of the default length
_SITES_PER_SWEEP = 4096  # below this, more chains cost almost nothing
_ALIGNED_CHAINS = 4
_EXPANDED_SITES = 1 << 19


class GibbsSampler:
    """One run. Call `compute_marginals` or `draw_samples` once, and then `make_info`."""

    def __init__(self, model: GroundModel, rng: Generator, draws: int, options: Any) -> None:
        """`draws` is the number of samples, or 0. `options` has the method's options."""
        chains, sweeps, warmup = map(options.get, ("chains", "iterations", "warmup"))
        if sweeps and warmup and warmup >= sweeps:
            raise ValueError(f"warmup ({warmup}) must be less than iterations ({sweeps})")
        self.model, self.rng, self.progress = model, rng, options.get("progress")
        self.reduction = Reduction(model, maximize=False)
        self.graph = graph = self.reduction.graph
        if chains is None:
            free = max(int(model.table_graph.is_free.sum()), 1)
            min_chains = 2 if draws in (1, 2) else 4
            chains = int(np.clip(_SITES_PER_SWEEP // free, min_chains, max(32, draws)))
        self.chains = chains = int(chains)
        self.conditionals = Conditionals(model, graph, chains)
        # For each chain: the visit counts, and the largest temporary of a lookup.
        sizes = [term.parents.size * len(term.table) for term in model.implicit]
        sizes += [k.neighbors.size * u.size for u in self.conditionals.updates for k in u.lookups]
        sizes += [int(graph.sizes.max()), *(group.factor_count for group in graph.hard_groups)]
        size = chains * (8 * len(model.table_graph.unary) + 24 * max(sizes))
        size += 2 * draws * len(graph.sizes)
        check_memory(f"Gibbs sampling with {chains:,} chains", size, model.budget_bytes)
        starts = make_initial_states(model.chain_graph if model.implicit else graph, chains, rng)
        self.states = self.conditionals.to_columns(starts[:, : len(graph.sizes)])
        # The variable in each column of the states that a run yields.
        self.order = self.conditionals.order
        if self.reduction.is_reduced:
            self.order = np.lexsort((model.table_graph.sizes, ~model.table_graph.is_free))
        if sweeps is None:
            max_sweeps = _MAX_UPDATES // max(len(self.conditionals.updates), 1)
            sweeps = (warmup or 0) + min(max(max_sweeps, _MIN_DEFAULT_SWEEPS), _DEFAULT_SWEEPS)
        self.sweeps, self.warmup = int(sweeps), int(sweeps // 4 if warmup is None else warmup)

    def _run_sweeps(self) -> Iterator[States]:
        """Yield the states after each sweep that follows the warm-up."""
        warmup, sweeps = self.warmup, self.sweeps
        annealing = warmup // 2 if self.chains > _ALIGNED_CHAINS else 0
        if annealing:  # the initial inverse temperatures of the randomly initialized chains
            min_beta = 1 / max(self.graph.compute_spans().max(), 20)
            betas = np.geomspace(min_beta, 0.3, self.chains - _ALIGNED_CHAINS)[:, None]
        for done in range(1, sweeps + 1):
            for update in self.conditionals.updates:
                scores = self.conditionals.compute_scores(update, self.states)
                if done < annealing:  # avoids getting stuck in the nearest local mode
                    scores[:, _ALIGNED_CHAINS:] *= betas ** (1 - done / annealing)
                self.states[:, update.columns] = sample_states(scores, self.rng)
            if done > warmup:
                yield self.states
            if self.progress:
                self.progress(done, sweeps)

    def _expand_sweeps(self, sweeps: Iterator[States]) -> Iterator[States]:
        """Yield the states of the unreduced model, expanding many sweeps at a time."""
        batch_size = max(_EXPANDED_SITES // self.states.size, 1)
        while batch := [self.conditionals.from_columns(s) for s in islice(sweeps, batch_size)]:
            states = self.reduction.expand_states(np.concatenate(batch), self.rng)
            dtype = np.min_scalar_type(self.model.table_graph.sizes.max())
            yield from np.split(states.astype(dtype).take(self.order, axis=1), len(batch))

    def _count_sweeps(self) -> Iterator[tuple[int, States]]:
        """Count the visits, and yield the number of remaining sweeps and the states."""
        kept = self.sweeps - self.warmup
        self.visits = VisitCounts(self.model.table_graph, self.order, self.chains, kept)
        sweeps = self._run_sweeps()
        sweeps = self._expand_sweeps(sweeps) if self.reduction.is_reduced else sweeps
        for done, states in enumerate(sweeps, 1):
            self.visits.add_states(states)
            yield kept - done, states

    def compute_marginals(self) -> Floats:
        """Return the visit frequencies, flat over states."""
        for _ in self._count_sweeps():
            pass
        return self.visits.compute_marginals()

    def draw_samples(self, count: int, thin: int) -> Ints:
        """Return states (variables, count), at least `thin` sweeps apart. It may extend the run."""
        rounds = max(ceil(count / self.chains), 1)
        spacing = max((self.sweeps - self.warmup) // rounds, int(thin) if rounds > 1 else 1)
        self.sweeps = max(self.sweeps, self.warmup + rounds * spacing)
        sizes = self.model.problem.variable_index.sizes
        result, filled = np.empty((len(sizes), count), np.min_scalar_type(-int(sizes.max()))), 0
        for remaining, states in self._count_sweeps():
            if remaining % spacing == 0 and remaining < rounds * spacing:
                taken = states[: count - filled]
                result[self.order, filled : filled + len(taken)] = taken.T
                filled += len(taken)
        return result

    def make_info(self) -> GibbsInfo:
        r_hat, ess, moved = self.visits.compute_diagnostics()
        get_name, states = self.model.problem.variable_index.get_name, self.states[:1]
        log_weight = self.graph.sum_log_weights(self.conditionals.from_columns(states))[0]
        warnings = list_precision_warnings(self.model.chain_graph, log_weight)
        frozen = self._find_frozen()
        stuck = np.flatnonzero(frozen & ~moved)
        if len(unmixed := np.flatnonzero(r_hat > MAX_R_HAT)):
            cause = "strong couplings slow the mixing, or the run is too short: raise iterations"
            if self.graph.hard_groups or self.model.implicit:
                cause = "zeros or strong couplings separate the modes, and more sweeps may not help"
            warnings.append(
                f"the chains have not mixed: they disagree on {len(unmixed):,} of "
                f"{pluralize(int(self.model.table_graph.is_free.sum()), 'variable')}, most on "
                f"{get_name(int(r_hat.argmax()))}; {cause}"
            )
        if len(stuck):
            warnings.append(
                f"the chains may not have mixed: zeros froze {pluralize(len(stuck), 'variable')}, "
                f"such as {get_name(int(stuck[0]))}; other states may be possible but unreachable"
            )
        if not warnings and self.sweeps - self.warmup < _MIN_DIAGNOSTIC_SWEEPS:
            warnings.append("the run is too short to show whether the chains have mixed")
        worst = float(r_hat.max()), float(ess.min()), not warnings
        return GibbsInfo("gibbs", self.sweeps, tuple(warnings), self.chains, self.warmup, *worst)

    def _find_frozen(self) -> States:
        """Return whether each free variable has a single feasible state, in every chain."""
        frozen = np.zeros((1, len(self.graph.sizes)), bool)
        if self.graph.hard_groups or self.model.implicit:
            for update in self.conditionals.updates:
                finite = np.isfinite(self.conditionals.compute_scores(update, self.states)).sum(0)
                frozen[:, update.columns] = (finite == (update.size > 2)).all(axis=0)
        return self.conditionals.from_columns(frozen).ravel()


def make_initial_states(graph: Graph, chains: int, rng: Generator) -> States:
    """Return overdispersed feasible assignments, with shape (chains, variables).

    In the first chains, every variable takes the same quantile of its unary factor, so a lattice
    starts in its ordered phases, without domain walls. The other chains are random.
    """
    weights = np.exp(graph.unary - np.repeat(graph.compute_max_unary(), graph.sizes))
    states = np.zeros((chains, len(graph.sizes)), np.min_scalar_type(graph.sizes.max()))
    aligned = min(chains, _ALIGNED_CHAINS)
    for size in np.flatnonzero(np.bincount(graph.sizes)).tolist():
        variables = np.flatnonzero(graph.sizes == size)
        indices = graph.index_states(variables, size)
        weighted = weights[indices].cumsum(axis=0)
        allowed = (graph.unary[indices] > -np.inf).cumsum(axis=0)
        for chain in range(chains):
            cdf, quantile = weighted, np.full(1, (chain + 0.5) / aligned)
            if chain >= aligned:
                cdf, quantile = allowed, rng.random(len(variables))
            states[chain, variables] = (cdf[:-1] <= quantile * cdf[-1]).sum(axis=0)
    is_feasible = graph.are_feasible(states)
    if is_feasible.all():
        return states
    constraints = ConstraintSolver(graph)
    for chain in np.flatnonzero(~is_feasible).tolist():
        # One feasible state is required; further ones get a smaller budget.
        budget = (SEARCH_BUDGET // 3 if is_feasible.any() else SEARCH_BUDGET) - constraints.work
        if budget <= 0:
            break
        scores = rng.gumbel(size=len(graph.unary)) + (graph.unary if chain < aligned else 0)
        scores[graph.starts + states[chain]] = np.inf
        if (result := constraints.find_assignment(scores, budget)) is not None:
            states[chain], is_feasible[chain] = result, True
    if not is_feasible.any():
        raise ModelError(SEARCH_FAILURE)
    states[~is_feasible] = np.resize(states[is_feasible], states[~is_feasible].shape)
    return states
