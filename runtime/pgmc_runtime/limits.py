"""The budgets that follow from a model's memory limit, and the one check against them."""

from typing import NamedTuple

from pgmc_runtime.errors import RAISE_LIMIT, TooLarge

DEFAULT_LIMIT = 4 << 30


class Limits(NamedTuple):
    """The budgets under the memory limit that `with_limit` sets.

    A low limit is meant for inference. It must not reject the model's own tables, its planning
    or a large batch, so those budgets have minimums.

    Attributes:
        memory_bytes: Working memory of exact inference.
        preparation_bytes: Memory for planning, and for evaluating one formula.
        result_bytes: Size of a result that has a row for each case or draw.
        operations: Multiply-adds of one exact result; about a minute's work by default.
    """

    memory_bytes: int
    preparation_bytes: int
    result_bytes: int
    operations: int


def make_limits(limit: int = DEFAULT_LIMIT) -> Limits:
    """Return the budgets under a memory limit of `limit` bytes."""
    result_bytes = max(limit, DEFAULT_LIMIT)
    return Limits(limit, max(limit, 64 << 20), result_bytes, 8 * result_bytes)


def format_bytes(count: float) -> str:
    """Return a size in the largest binary unit that it reaches."""
    for power, unit in enumerate(("bytes", "KiB", "MiB", "GiB", "TiB")):
        if count < 1024 ** (power + 1):
            return f"{count / 1024**power:.{min(power, 1)}f} {unit}"
    return f"{min(count, 1e300):.2g} bytes"


def check_memory(subject: str, size_bytes: float, budget_bytes: int, *advice: str) -> None:
    """Raise `TooLarge`, naming `subject` and the `advice`, if `size_bytes` exceeds the budget."""
    if size_bytes > budget_bytes:
        sizes = f"{format_bytes(size_bytes)}; the limit is {format_bytes(budget_bytes)}"
        raise TooLarge(f"{subject} needs {sizes}", *advice, RAISE_LIMIT)


def check_result_size(size_bytes: float, limits: Limits) -> None:
    """Raise `TooLarge` if a batch's or a sample's result would exceed its budget."""
    advice = "ask for fewer rows, draws or nodes at a time"
    check_memory("the result", size_bytes, limits.result_bytes, advice)
