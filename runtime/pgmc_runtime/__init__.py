"""What generated modules run against. It needs numpy alone."""

from pgmc_runtime.case import Batch, Case
from pgmc_runtime.errors import BadEvidence, ImpossibleEvidence, ModelError, TooLarge, Unfitted
from pgmc_runtime.model import Model
from pgmc_runtime.results import Assignment, Marginal, Marginals, Moments, Samples
from pgmc_runtime.states import codes, likelihood

__all__ = ["Assignment", "Batch", "Case", "Marginal", "Marginals", "Model", "Moments", "Samples"]
__all__ += ["BadEvidence", "ImpossibleEvidence", "ModelError", "TooLarge", "Unfitted"]
__all__ += ["codes", "likelihood"]

# Incremented whenever modules that were built before would no longer run, or no longer be right.
INTERFACE = 2


def require_interface(needed: int, module: str) -> None:
    """Raise `ImportError` if `module` was built for another version of this runtime."""
    if needed != INTERFACE:
        versions = f"runtime interface {needed}, but pgmc_runtime has interface {INTERFACE}"
        raise ImportError(f"{module} was built for {versions}; run `pgmc build` on its spec again")
