"""Memory checks of a fit, from the model's shapes and before the allocations."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from math import prod

from pgmc.diagnostics import SpecError
from pgmc.ir import MAX_TABLE_SIZE
from pgmc.learn.roles import ParamRoles
from pgmc_engine.definition import CausalIndependence, Definition, Table
from pgmc_engine.factors.formulas import expand_loops
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.limits import Limits, check_memory
from pgmc_runtime.nodes import Domain

# Peak bytes for each entry of a param: its values, statistics and temporaries, the best run's,
# and the shortest L-BFGS history.
_CLOSED_FORM_BYTES, _GRADIENT_BYTES = 112, 352
_MIN_HISTORY, _MAX_HISTORY = 4, 30  # L-BFGS correction pairs, at 16 bytes an entry each
_MAX_HISTORY_BYTES = 64 << 20
_ADVICE = "use fewer states, parents or features"


def check_fit_memory(roles: ParamRoles, limits: Limits) -> int:
    """Return the number of L-BFGS correction pairs that fit in the limit beside the params.

    Raises:
        TooLarge: The params and the data summary need more than `limits.preparation_bytes`.
    """
    sizes = {name: prod(axis.size for axis in param.axes) for name, param in roles.free.items()}
    size, budget = sum(sizes.values()), limits.preparation_bytes
    entry_bytes = _GRADIENT_BYTES if roles.gradient_params else _CLOSED_FORM_BYTES
    # The summary marks the observed states of each element, and merges two such masks.
    total = size * entry_bytes + 3 * sum(n.element_count * n.size for n in roles.nodes.values())
    subject = f"fitting {size:,} values (largest param: {max(sizes, key=sizes.get, default=None)})"  # type: ignore[arg-type]
    check_memory(subject, total, budget, _ADVICE)
    spare_bytes = min(budget - total, _MAX_HISTORY_BYTES)
    return min(max(spare_bytes // (16 * size + 1), _MIN_HISTORY), _MAX_HISTORY)


def check_counts_memory(roles: ParamRoles, limits: Limits) -> None:
    """Raise `TooLarge` if one row's expected counts, kept for each instance, exceed the limit."""
    size = sum(
        prod(roles.nodes[ref.node].size for ref in t.scope) * expand_loops(t.loops).instance_count
        for t in roles.definition.templates
        if not isinstance(t.body, Table | CausalIndependence)
    )
    check_memory("counting one row", 24 * size, limits.preparation_bytes, _ADVICE)


@contextmanager
def blame_domain_sizes(definition: Definition, domains: Mapping[str, Domain]) -> Iterator[None]:
    """Turn a `SpecError` into `TooLarge` if the data's `domains` make a table too large."""
    try:
        yield
    except SpecError as error:
        nodes = {n.name: n.domain for n in definition.nodes if n.domain and n.kind == "discrete"}
        shapes = {t.name: [nodes.get(ref.node) for ref in t.scope] for t in definition.templates}
        for name, axes in [*shapes.items(), *((p.name, p.axes) for p in definition.params)]:
            size = prod(domains.get(axis.name or "", axis).size for axis in axes if axis)
            if size > MAX_TABLE_SIZE and any(axis and axis.name in domains for axis in axes):
                reason = f"the data's states give {name} {size:,} entries"
                raise TooLarge(f"{reason}; the maximum is {MAX_TABLE_SIZE:,}", _ADVICE) from error
        raise
