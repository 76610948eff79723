"""The entry points of the approximate methods, with their options and defaults.

Marginals are flat over states: the probabilities of variable 0, then of variable 1, and so on.
Each function raises `TypeError` or `ValueError` for an invalid option, `ImpossibleEvidence`, and
`TooLarge` before it would exceed the memory limit. `docs/fields.md` describes the options.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

import numpy as np

from pgmc_engine.approx.bp import BeliefPropagation
from pgmc_engine.approx.constraints import SEARCH_BUDGET, ConstraintSolver
from pgmc_engine.approx.decoding import MapSolver
from pgmc_engine.approx.gibbs import GibbsSampler
from pgmc_engine.approx.grounding import GroundModel, InferenceProblem
from pgmc_engine.approx.info import BestInfo, BPInfo, GibbsInfo
from pgmc_engine.approx.large_terms import list_precision_warnings
from pgmc_runtime.arrays import Floats, Ints
from pgmc_runtime.errors import format_suggestion, format_value

type Options = Mapping[str, Any]

_BP_SWEEPS = 1000
_DUAL_ITERATIONS = 300
_DEFAULT_THIN = 10

# For each option: its type, its minimum, its exclusive maximum, and their description.
_RANGES: dict[str, tuple[type, float, float, str]] = {
    **dict.fromkeys(("iterations", "chains", "thin"), (Integral, 1, np.inf, "an integer >= 1")),
    "warmup": (Integral, 0, np.inf, "an integer >= 0"),
    "damping": (Real, 0, 1, "a number in [0, 1)"),
    "tol": (Real, 0, np.inf, "a number >= 0"),
}


def _validate_options(method: str, options: Options, *extra_names: str) -> Options:
    """Return the options that are set. None stands for the default."""
    names = ["iterations", "seed", "progress", *extra_names]
    for name, value in options.items():
        if name not in names:
            suggestion = format_suggestion(name, names)
            raise TypeError(f"method {method!r} has no option {format_value(name)}; {suggestion}")
        if name in _RANGES and value is not None:
            kind, minimum, limit, expected = _RANGES[name]
            if not (isinstance(value, kind) and minimum <= options[name] < limit):
                raise ValueError(f"{name} must be {expected}, not {format_value(value)}")
    return {name: value for name, value in options.items() if value is not None}


def _make_rng(seed: Any) -> np.random.Generator:
    """Return an SFC64 generator, numpy's fastest: random bits are much of a sweep's time."""
    if isinstance(seed, np.random.Generator):
        seed = seed.integers(1 << 62)
    return np.random.Generator(np.random.SFC64(seed))


@contextmanager
def _configure_numpy() -> Iterator[None]:
    # Zeros are -inf. Where two of them give NaN, the result is discarded.
    with np.errstate(all="ignore"):
        # numpy copies rows shorter than its buffer, which doubles the cost of a narrow block.
        # Leaving `errstate` restores the size.
        np.setbufsize(1024)
        yield


@_configure_numpy()
def compute_bp_marginals(problem: InferenceProblem, **options: Any) -> tuple[Floats, BPInfo]:
    """Return the marginals that loopy belief propagation gives, and its diagnostics."""
    propagation, info = _run_bp(problem, options)
    return propagation.compute_marginals()[: problem.variable_index.sizes.sum()], info


@_configure_numpy()
def estimate_log_weight(problem: InferenceProblem, **options: Any) -> tuple[float, BPInfo]:
    """Return the Bethe estimate of the evidence's unnormalized log probability."""
    info = _run_bp(problem, options)[1]
    return info.log_weight, info


def _run_bp(problem: InferenceProblem, options: Options) -> tuple[BeliefPropagation, BPInfo]:
    options = _validate_options("bp", options, "damping", "tol")
    graph = (model := GroundModel(problem)).chain_graph
    propagation = BeliefPropagation(graph, model.kernels)
    is_tree = propagation.messages.is_forest
    # On a tree, the messages are final once they have crossed the graph.
    limit = options.get("iterations", _BP_SWEEPS + (2 * len(graph.sizes) if is_tree else 0))
    damping = float(options.get("damping", 0.0 if is_tree else 0.5))
    tol = options.get("tol", 1e-12 if is_tree else 1e-6)
    sweeps, change = propagation.run(limit, damping, tol, options.get("progress"))
    warnings = list_precision_warnings(graph, estimate := propagation.compute_log_weight())
    if change > tol:
        warnings.append(
            f"belief propagation has not converged: a log belief still changed by {change:.2g}; "
            "raise iterations or damping, or use Gibbs sampling"
        )
    # Messages cannot detect a contradiction around a cycle.
    if graph.hard_groups and not is_tree:
        scores = np.maximum(np.log(propagation.compute_marginals()), -1e3)
        if ConstraintSolver(graph).find_assignment(scores, SEARCH_BUDGET // 3) is None:
            warnings.append("no possible assignment was found, so the evidence may be impossible")
    estimate += model.log_scale
    info = BPInfo("bp", sweeps, tuple(warnings), change <= tol, change, is_tree, estimate)
    return propagation, info


@_configure_numpy()
def compute_gibbs_marginals(problem: InferenceProblem, **options: Any) -> tuple[Floats, GibbsInfo]:
    """Return the marginals that Gibbs sampling gives, and its diagnostics."""
    valid = _validate_options("gibbs", options, "chains", "warmup")
    sampler = GibbsSampler(GroundModel(problem), _make_rng(valid.get("seed")), 0, valid)
    return sampler.compute_marginals(), sampler.make_info()


@_configure_numpy()
def draw_gibbs_samples(
    problem: InferenceProblem, draws: int, **options: Any
) -> tuple[Ints, GibbsInfo]:
    """Return Gibbs samples as state indices with shape (variables, draws), and the diagnostics."""
    valid = _validate_options("gibbs", options, "chains", "warmup", "thin")
    sampler = GibbsSampler(GroundModel(problem), _make_rng(valid.get("seed")), draws, valid)
    return sampler.draw_samples(draws, valid.get("thin", _DEFAULT_THIN)), sampler.make_info()


@_configure_numpy()
def find_map_assignment(problem: InferenceProblem, **options: Any) -> tuple[Ints, BestInfo]:
    """Return an approximate MAP assignment as state indices with shape (variables,)."""
    valid = _validate_options("approx", options)
    decoder = MapSolver(GroundModel(problem), _make_rng(valid.get("seed", 0)))
    return decoder.run(valid.get("iterations", _DUAL_ITERATIONS), valid.get("progress"))
