"""Selects the factors that a query pattern needs, and groups them into the inputs of a plan."""

from collections.abc import Callable
from math import prod
from typing import Literal, NamedTuple

from pgmc_engine.factors.graph import FactorGraph

type Kind = Literal["weight", "marginals", "joint", "best", "top", "sample", "counts"]
type InputKind = Literal["table", "gather", "fused", "formula", "density", "indicator"]

_INPUT_ORDER = {kind: i for i, kind in enumerate(InputKind.__value__.__args__)}
_MIN_FUSED_COUNT, _MAX_FUSED_SIZE = 4, 1024


class QueryPattern(NamedTuple):
    """A query without the values of its evidence.

    Attributes:
        observed: Variables that are sliced out of the tables.
        indicated: Variables with an indicator: soft evidence, or observed in only some rows.
        continuous: Continuous variables that have a value in some row.
        needs_weight: Whether the weight of the evidence is needed, or only whether it is 0.
    """

    kind: Kind
    targets: tuple[int, ...]
    observed: tuple[int, ...]
    indicated: tuple[int, ...] = ()
    continuous: tuple[int, ...] = ()
    needs_weight: bool = True

    @property
    def maximizes(self) -> bool:
        return self.kind in ("best", "top")


class InputOp(NamedTuple):
    """The op that produces one input of a plan, over the axes `scope`, from `factors`.

    table      one factor's table
    gather     one factor's table, gathered at the observed states
    fused      the product of several such gathers
    formula    the product of instances of a template that reads `Evidence.values`
    density    the product of densities of one distribution, evaluated as one stack
    indicator  the evidence indicator of a variable in `QueryPattern.indicated`, in that order
    """

    kind: InputKind
    scope: tuple[int, ...]
    factors: tuple[int, ...]


class Selection(NamedTuple):
    """What a query needs of the model.

    Attributes:
        inputs: The plan's inputs, ordered by kind.
        scalars: Factors with constant tables whose variables are all observed.
        hidden: The unobserved targets and, when maximizing, the totals that they determine.
        log_bound: See `FactorGraph.compute_log_bound`.
    """

    inputs: tuple[InputOp, ...]
    scalars: tuple[int, ...]
    hidden: tuple[int, ...]
    log_bound: float

    @property
    def factors(self) -> set[int]:
        return {*self.scalars, *(factor for leaf in self.inputs for factor in leaf.factors)}


def select_factors(
    graph: FactorGraph,
    pattern: QueryPattern,
    may_be_zero: Callable[[int], bool],
    stack_densities: bool = False,
) -> Selection:
    """Drop barren factors and, unless the weight is needed, those separated from the targets.

    Args:
        may_be_zero: Whether the factor with this index can make evidence impossible.
        stack_densities: Whether to use inputs of the kind "density".
    """
    observed, templates = set(pattern.observed), graph.variable_index.definition.templates
    evidence = [*pattern.observed, *pattern.indicated, *pattern.continuous]
    factors = graph.find_ancestral_factors([*pattern.targets, *evidence])
    if not pattern.needs_weight:
        _, connected = graph.find_connected(pattern.targets, factors, observed)
        # Of the rest, only zeros matter: they can make the evidence impossible.
        find = graph.find_ancestral_factors
        rest = find(evidence, lambda i: i not in connected and may_be_zero(i))
        factors = connected | rest
    inputs: list[InputOp] = []
    gathers: dict[tuple[int, ...], list[InputOp]] = {(): []}
    products: dict[tuple[InputKind, tuple[int, ...], object], list[int]] = {}
    for index in sorted(factors):
        full_scope, _, template, _, link = graph.factors[index]
        scope = tuple([variable for variable in full_scope if variable not in observed])
        if stack_densities and template in graph.stackable:
            group: object = type(templates[template].body), full_scope
            products.setdefault(("density", scope, group), []).append(index)
        elif template in graph.computed:
            group = (template, full_scope) if link is None else index
            products.setdefault(("formula", scope, group), []).append(index)
        elif scope and scope == full_scope:
            inputs.append(InputOp("table", scope, (index,)))
        else:
            gathers.setdefault(tuple(sorted(scope)), []).append(InputOp("gather", scope, (index,)))
    scalars = tuple(gather.factors[0] for gather in gathers.pop(()))
    for scope, same in gathers.items():
        if len(same) >= _MIN_FUSED_COUNT and prod(graph.sizes[v] for v in scope) <= _MAX_FUSED_SIZE:
            same = [InputOp("fused", scope, tuple(gather.factors[0] for gather in same))]
        inputs += same
    inputs += [
        InputOp(kind, scope, tuple(indices)) for (kind, scope, _), indices in products.items()
    ]
    inputs += [InputOp("indicator", (v,) * (graph.sizes[v] > 1), ()) for v in pattern.indicated]
    inputs.sort(key=lambda op: _INPUT_ORDER[op.kind])
    hidden = tuple(v for v in pattern.targets if v not in observed and graph.sizes[v] > 1)
    if pattern.maximizes:
        hidden += graph.find_determined_totals({*hidden, *observed}, factors)
    return Selection(tuple(inputs), scalars, hidden, graph.compute_log_bound(factors, observed))


def make_indicator_pattern(graph: FactorGraph) -> QueryPattern:
    """Return the pattern of all marginals under any evidence: an indicator on every variable."""
    index, discrete, continuous = graph.variable_index, list[int](), list[int]()
    for node in index.nodes.values():
        if node.kind == "discrete":
            discrete += index.find_variables(node.name)[1]
        elif not node.is_input:
            continuous += index.find_variables(node.name)[1]
    variables = *discrete, *continuous
    return QueryPattern("marginals", tuple(discrete), (), variables, tuple(continuous))
