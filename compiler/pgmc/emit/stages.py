"""Plans the elimination that a module carries: one stage, or one for each kind of time step."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from pgmc_engine.definition import CausalIndependence, Ref
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.graph import Factor, FactorGraph
from pgmc_engine.factors.tables import list_value_refs
from pgmc_engine.plan.programs import check_operations, search_order
from pgmc_engine.plan.tree import Plan, make_plan
from pgmc_runtime.errors import TooLarge
from pgmc_runtime.limits import make_limits

_MAX_STAGES, _SEARCH_RUNS = 256, 20
_UNIT = Factor((), None, None)  # for a stage that has no other factor

type Copy = tuple[int, int | None]  # a variable, and its time step unless it is static


class StagePlan(NamedTuple):
    """`plan` contracts the factors, and then the incoming message if the stage is not the first."""

    factors: list[tuple[Factor, int]]  # each with its delay; scopes index `copies`
    copies: Sequence[Copy]
    plan: Plan
    outgoing: Collection[int] = ()


def plan_static_stage(
    graph: FactorGraph, factors: Sequence[int], order: Sequence[int], observed: Collection[int]
) -> StagePlan:
    """Return the elimination of these `factors` in `order`, once `observed` are sliced out."""
    chosen = [graph.factors[number] for number in factors]
    # A discrete input that only formulas read has no factor of its own to take its evidence.
    covered = {*factor.scope for factor in chosen}
    chosen += [Factor((v,), None, None) for v in order if v not in covered]
    scopes = [[v for v in factor.scope if v not in observed] for factor in chosen or [_UNIT]]
    plan, copies = make_plan(scopes, graph.sizes, order), range(len(graph.sizes))
    return StagePlan([(f, 0) for f in chosen or [_UNIT]], [(v, None) for v in copies], plan)


def find_max_lags(graph: FactorGraph) -> dict[str, int]:
    """Return, for each node, the longest lag at which a template of every late step reads it."""
    lags: dict[str, int] = {}
    for template in graph.variable_index.definition.templates:
        for ref in template.scope if template.steps and template.steps.last is None else ():
            lags[ref.node] = max(lags.get(ref.node, 0), ref.lag or 0)
    return lags


def plan_temporal_stages(graph: FactorGraph) -> list[StagePlan]:
    """Return a stage for each step up to the first from which all steps are alike.

    A factor is eliminated at the latest step that it reads. A variable is carried in the message
    until the last step that reads it.

    Raises:
        TooLarge: Too many first steps differ, or a step is too costly.
    """
    index, max_lag = graph.variable_index, max(find_max_lags(graph).values(), default=0)
    last = 1
    for template in index.definition.templates:
        if steps := template.steps:
            refs = *template.scope, *list_value_refs(template)
            numbered = [ref.step + max_lag for ref in refs if ref.step is not None]
            last = max(last, steps.first, 1 + max([steps.last or 0, *steps.skip, *numbered]))
    if last > _MAX_STAGES:
        raise TooLarge(f"a module's code covers {_MAX_STAGES} distinct first steps, not {last:,}")
    grounded: list[list[tuple[Factor, int, list[Copy]]]] = [[] for _ in range(last + max_lag + 2)]
    for factor in graph.factors:
        for stage, delay, scope in _ground_factor(graph, factor, len(grounded)):
            grounded[stage].append((factor, delay, scope))
    last_uses = {
        copy: t for t, at_step in enumerate(grounded) for *_, scope in at_step for copy in scope
    }
    stages, incoming = [], list[Copy]()
    for t, factors in enumerate(grounded[: last + 1]):
        covered = {copy for _, _, scope in factors for copy in scope}
        for v in range(index.count):  # each needs a factor to take its evidence
            copy = (v, t if index.get_node(v).is_temporal else None)
            if graph.sizes[v] > 1 and copy not in covered and not (t and copy[1] is None):
                factors.append((Factor((v,), None, None), 0, [copy]))
        factors = factors or [(_UNIT, 0, [])]
        copies = list(dict.fromkeys([*incoming, *(*scope for _, _, scope in factors)]))
        numbers = {copy: i for i, copy in enumerate(copies)}
        sizes = [graph.sizes[v] for v, _ in copies]
        scopes = [tuple(map(numbers.__getitem__, scope)) for _, _, scope in factors]
        scopes += [tuple(range(len(incoming)))] * bool(t)
        incoming = [copy for copy in copies if last_uses.get(copy, 0) > t]
        outgoing = [numbers[copy] for copy in incoming]
        order = search_order([*scopes, outgoing], sizes, (), outgoing, _SEARCH_RUNS)
        check_operations(order.cost, make_limits())
        renumbered = [
            (f._replace(scope=scope), delay) for (f, delay, _), scope in zip(factors, scopes)
        ]
        stages.append(
            StagePlan(renumbered, copies, make_plan(scopes, sizes, order.variables), outgoing)
        )
    return stages


def _ground_factor(
    graph: FactorGraph, factor: Factor, stage_count: int
) -> Iterator[tuple[int, int, list[Copy]]]:
    """Yield the stage, the delay and the scope of each of the factor's first applications."""
    if factor.template is None:
        return
    index = graph.variable_index
    template = index.definition.templates[factor.template]
    refs: Sequence[Ref] = template.scope
    if factor.link is not None:
        assert isinstance(template.body, CausalIndependence)
        parents = decompose(template.body, index.nodes[refs[-1].node].size)[factor.link].parents
        refs = [refs[k] for k in (*parents, -1)]
    refs = [ref for ref in refs if index.nodes[ref.node].size > 1]
    latest = max(ref.step or 0 for ref in (*template.scope, *list_value_refs(template)))
    first, last, skip = template.steps or (0, 0, ())
    for step in sorted(set(range(first, stage_count if last is None else last + 1)) - set(skip)):
        remaining, scope = iter(refs), list[Copy]()
        for variable in factor.scope:
            ref = next(remaining) if variable < index.count else Ref("", lag=0)  # a running total
            scope.append((variable, ref.step if ref.lag is None else step - ref.lag))
        yield max(step, latest), max(latest - step, 0), scope
