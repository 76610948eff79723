"""Detects directed cycles."""

from collections.abc import Sequence

from pgmc.ir import find_cycle
from pgmc.semantics.implied import ImpliedFactors
from pgmc.semantics.scopes import Factors, LocatedFactor
from pgmc.semantics.terms import fold_operation, make_key
from pgmc_engine.definition import Ref, Steps
from pgmc_runtime.errors import truncate

_MAX_SHOWN_VARIABLES = 12


def check_cycles(implied: ImpliedFactors, cpds: Factors) -> None:
    """Report directed cycles. Elements are searched only if the graph of whole nodes allows one."""
    parents: dict[str, set[str]] = {}
    internal_arcs: dict[str, list[tuple[Ref, LocatedFactor]]] = {}
    for cpd in cpds:
        *others, child = cpd.template.scope
        for ref in (ref for ref in others if not ref.lag):
            if ref.node != child.node:
                parents.setdefault(child.node, set()).add(ref.node)
            elif ref.indices:
                internal_arcs.setdefault(ref.node, []).append((ref, cpd))
    if not find_cycle(parents) and all(map(_is_monotonic, internal_arcs.values())):
        return
    # A child is never earlier than its parents, so a cycle lies within one step.
    starts = {cpd.template.steps.first for cpd in cpds if cpd.template.steps}
    for step in sorted({0, *starts, max(starts, default=-1) + 1}):
        implied.errors.count_steps(len(cpds) // 10)
        if _report_cycles(implied, [c for c in cpds if _applies_at(c.template.steps, step)], step):
            return


def _applies_at(steps: Steps | None, step: int) -> bool:
    first, last, skip = steps or Steps()
    return first <= step and last in (None, step) and step not in skip


def _is_monotonic(arcs: Sequence[tuple[Ref, LocatedFactor]]) -> bool:
    """Return whether the arcs within one node array all go in one direction along each axis."""
    for axis in range(len(arcs[0][0].indices)):
        ends = [(ref.indices[axis], f.template.scope[-1].indices[axis], f.nest) for ref, f in arcs]
        ends = [end for end in ends if make_key(end[0]) != make_key(end[1])]
        if all(any(nest.may_hold(fold_operation(op, a, b)) for a, b, nest in ends) for op in "<>"):
            return False
    return True


def _report_cycles(implied: ImpliedFactors, cpds: Factors, step: int) -> bool:
    """Report the cycles among the variables of `step`, and return whether there are any."""
    errors, has_cycle = implied.errors, False
    parents: dict[int, list[int]] = {}
    cpd_by_variable: dict[int, LocatedFactor] = {}
    for cpd in cpds:
        scope = cpd.template.scope
        current = [i for i, ref in enumerate(scope) if not ref.lag and ref.step in (None, step)]
        if len(current) > 1:
            with errors.catch_errors(cpd.location):
                errors.count_steps(cpd.nest.instance_count // 4 + 1)
            for *others, child in implied.variables.get_scopes(cpd.template)[:, current].tolist():
                parents[child], cpd_by_variable[child] = others, cpd
    while cycle := find_cycle(parents):
        shown = [(v, cpd_by_variable[v].template) for v in cycle[:_MAX_SHOWN_VARIABLES]]
        names = [implied.format_variable(t.scope[-1], v, t.steps) for v, t in shown]
        path = " -> ".join(map(truncate, names)) + " -> ..." * (len(cycle) > len(shown))
        location = max((cpd_by_variable[v].location for v in cycle), key=lambda node: node.start)
        if errors.has_error_at(location):
            return True
        has_cycle, hint = True, "a `clique` or a `--` edge has no direction"
        errors.add_error(f"there is a cycle: {path}", location, hint)
        for variable in cycle:
            parents.pop(variable, None)
    return has_cycle
