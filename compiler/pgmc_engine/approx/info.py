"""The diagnostics of approximate results."""

from collections.abc import Callable
from dataclasses import dataclass

from pgmc_runtime.errors import pluralize

type Progress = Callable[[int, int], None] | None

MAX_R_HAT = 1.1
SEARCH_FAILURE = (
    "the search found no possible assignment within its budget, but did not prove that there is "
    "none. Observe more nodes, or replace the model's zeros with high energies"
)


@dataclass(frozen=True)
class Info:
    """The diagnostics of an approximate result. `warnings` has every reason to distrust it."""

    method: str
    iterations: int
    warnings: tuple[str, ...]

    @property
    def approximate(self) -> bool:
        return True

    def _format_summary(self) -> str:
        raise NotImplementedError

    def __str__(self) -> str:
        lines = [f"approximate ({self._format_summary()})"]
        return "\n".join(lines + [f"warning: {warning}" for warning in self.warnings])


@dataclass(frozen=True)
class BPInfo(Info):
    converged: bool
    change: float  # the largest change of a log belief between the last two checks
    tree: bool  # whether the evidence leaves no cycle, so that a converged result is exact
    log_weight: float  # the Bethe estimate

    def _format_summary(self) -> str:
        ending = "converged" if self.converged else "stopped"
        exact = "; no loops, so this is exact" if self.tree and not self.warnings else ""
        return f"belief propagation {ending} after {pluralize(self.iterations, 'sweep')}{exact}"


@dataclass(frozen=True)
class GibbsInfo(Info):
    chains: int
    warmup: int  # sweeps discarded at the start of each chain
    r_hat: float  # split R-hat: the largest over all states of all variables
    ess: float  # effective sample size: the smallest
    mixed: bool

    def _format_summary(self) -> str:
        return (
            f"Gibbs sampling, {pluralize(self.chains, 'chain')} of "
            f"{pluralize(self.iterations, 'sweep')}; "
            f"R-hat at most {self.r_hat:.3f}, effective sample size at least {self.ess:,.0f}"
        )


@dataclass(frozen=True)
class BestInfo(Info):
    log_weight: float  # of the assignment
    upper_bound: float  # on the log weight of any assignment
    gap: float  # upper_bound - log_weight
    optimal: bool  # whether the gap is zero

    def _format_summary(self) -> str:
        status = "proved optimal" if self.optimal else f"at most {self.gap:.4g} below the best"
        return (
            f"dual method, {pluralize(self.iterations, 'iteration')}; "
            f"log weight {self.log_weight:.10g}, {status}"
        )
