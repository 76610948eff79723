"""From a query pattern to compiled code that fits the limits, or to a `TooLarge` error."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from pgmc_engine.backends.numpy.printer import Prepare, load_code, print_ops
from pgmc_engine.factors.graph import FactorGraph
from pgmc_engine.plan.ops import OpList, Sizes
from pgmc_engine.plan.ordering import Order, Scopes, find_order, index_scopes, order_breadth_first
from pgmc_engine.plan.passes import OutputSpec, build_ops
from pgmc_engine.plan.selection import QueryPattern, Selection
from pgmc_engine.plan.tree import Plan, make_plan
from pgmc_runtime.errors import RAISE_LIMIT, USE_APPROXIMATION, TooLarge
from pgmc_runtime.limits import Limits, check_memory

MAX_SEARCH_COST = 1e15  # total clique size at which the order search aborts
PROBE_SIZE = 4000  # a much larger graph is first tried on a subgraph of this many variables
ADVICE = "observe more nodes", "query fewer", USE_APPROXIMATION

_CHUNK_SIZE, _CHUNK_SIZE_PER_STEP, _MAX_CHUNK_SIZE = 1 << 21, 1 << 15, 1 << 24
MIN_CHUNK_ROWS, _EFFICIENT_CHUNK_ROWS, _MAX_CHUNK_ROWS = 6, 256, 4096


class PlanTooLarge(TooLarge):
    """A plan exceeds the memory limit, so conditioning on some of its variables may help.

    Attributes:
        excess: The ratio of the required memory to the limit.
        operation_cost: The cost of one of the plan's operations, in float64 multiply-adds.
    """

    plan: Plan
    excess: float
    operation_cost: int


def check_plan_memory(plan: Plan, size_bytes: int, limit: int, operation_cost: int = 1) -> None:
    """Raise `PlanTooLarge` if running `plan` takes `size_bytes`, and that exceeds `limit`."""
    try:
        check_memory("an exact answer", size_bytes, limit, *ADVICE)
    except TooLarge as cause:
        error = PlanTooLarge(*cause.args)
        error.plan, error.excess, error.operation_cost = plan, size_bytes / limit, operation_cost
        raise error from None


def check_operations(count: float, limits: Limits, subject: str = "an exact answer") -> None:
    """Raise `TooLarge` if `count` multiply-adds exceed the budget."""
    if count > limits.operations:
        amount = f"more than {MAX_SEARCH_COST:.0e}" if count == inf else f"about {count:.2g}"
        reason = f"{subject} needs {amount} operations; the limit is {limits.operations:.2g}"
        raise TooLarge(reason, *ADVICE, RAISE_LIMIT)


class InputSpec(NamedTuple):
    """The dynamic and the conditional inputs of a plan, as `build_ops` takes them."""

    dynamic: Collection[int]
    conditional: Mapping[int, int] = {}


class Compiled(NamedTuple):
    """Compiled ops: `prepare(*constant inputs)(*dynamic inputs)` returns (roots, outputs)."""

    prepare: Prepare
    time_ns: float  # estimated time of one run
    retained_bytes: int  # between runs


class Program:
    """A plan with its outputs, compiled for each domain when that is first needed.

    Attributes:
        rows: The rows in a chunk; 0 for a single case, without a row axis.
    """

    def __init__(self, plan: Plan, inputs: InputSpec, spec: OutputSpec, rows: int, limits: Limits):
        self.plan, self.inputs, self.spec, self.rows, self.limits = plan, inputs, spec, rows, limits
        self._compiled: dict[bool, Compiled] = {}

    @cached_property
    def ops(self) -> OpList:
        return build_ops(self.plan, self.spec, *self.inputs, rows=self.rows)

    def compile(self, log_domain: bool) -> Compiled:
        """Return the numpy code, or raise `PlanTooLarge`."""
        if log_domain not in self._compiled:
            code = print_ops(self.ops, self.rows, log_domain)
            check_plan_memory(
                self.plan, code.retained_bytes + code.peak_bytes, self.limits.memory_bytes
            )
            self._compiled[log_domain] = Compiled(
                load_code(code), code.time_ns, code.retained_bytes
            )
        return self._compiled[log_domain]


def search_order(
    scopes: Scopes,
    sizes: Sizes,
    last: Collection[int] = (),
    keep: Collection[int] = (),
    budget: float = 1,
    start: Sequence[int] = (),
) -> Order:
    """Return `find_order`, but abort early if a subgraph of a large graph is intractable."""
    by_variable = index_scopes(scopes) if len(scopes) > 2 * PROBE_SIZE else {}
    if len(by_variable) > 2 * PROBE_SIZE:
        center = list(by_variable)[len(by_variable) // 2]
        nearest = set(order_breadth_first(center, by_variable)[:PROBE_SIZE])
        subgraph = [inside for scope in scopes if (inside := nearest.intersection(scope))]
        if (probe := find_order(subgraph, sizes, max_cost=MAX_SEARCH_COST)).cost == inf:
            return probe
    max_cost = MAX_SEARCH_COST
    return find_order(
        scopes, sizes, last=last, keep=keep, budget=budget, max_cost=max_cost, start=start
    )


def find_pattern_order(
    graph: FactorGraph, pattern: QueryPattern, selection: Selection, budget: float, start: Any
) -> Order:
    """Return an elimination order for the selected factors; see `find_order`."""
    scopes = [leaf.scope for leaf in selection.inputs]
    kept = selection.hidden if pattern.kind == "joint" else ()
    last = selection.hidden if pattern.maximizes else ()
    return search_order([*scopes, kept], graph.sizes, last, kept, budget, start)


def plan_pattern(
    graph: FactorGraph, pattern: QueryPattern, selection: Selection, order: Sequence[int]
) -> tuple[Plan, InputSpec, OutputSpec]:
    """Return the contraction tree for `order`, its inputs' properties, and its outputs."""
    kind, hidden, inputs = pattern.kind, selection.hidden, selection.inputs
    dynamic = [i for i, op in enumerate(inputs) if op.kind != "table"]
    conditional = {}
    for i, op in enumerate(inputs):
        if len(op.factors) == 1 and (child := graph.factors[op.factors[0]].child) in op.scope:
            conditional[i] = child
    scopes, maximized = [op.scope for op in inputs], set(hidden if pattern.maximizes else ())
    plan = make_plan(scopes, graph.sizes, order, maximized=maximized, dynamic=dynamic)
    counted = (i for i, op in enumerate(inputs) if op.scope and op.factors)
    spec = OutputSpec(
        kept=hidden if kind == "joint" else (),
        kept_total=True,
        marginals=hidden if kind == "marginals" else (),
        beliefs=tuple(counted) if kind == "counts" else (),
        traceback="max" if pattern.maximizes else "sum" if kind == "sample" else None,
    )
    return plan, InputSpec(dynamic, conditional), spec


def estimate_evidence_size(graph: FactorGraph, pattern: QueryPattern, selection: Selection) -> int:
    """Return the elements that one row needs outside the plan: formulas' tables, and results."""
    size = sum(graph.sizes[v] for v in (*pattern.targets, *pattern.indicated))
    size += len(graph.variable_index.sizes) * bool(pattern.continuous)
    get_size = OpList(graph.sizes, (), (), ()).get_size
    templates = set()
    for op in selection.inputs:
        if op.kind == "density":
            size += 3 * len(op.factors) * get_size(graph.factors[op.factors[0]].scope)
        elif op.kind == "formula":
            templates.add(graph.factors[op.factors[0]].template)
    if templates:  # a template's table is computed whole, whichever instances are needed
        size += 2 * sum(get_size(f.scope) for f in graph.factors if f.template in templates)
    return size + (get_size(pattern.targets) if pattern.kind == "joint" else 0)


def choose_chunk_rows(
    graph: FactorGraph, pattern: QueryPattern, selection: Selection, program: Program
) -> int:
    """Return how many rows to run at once; 0 if even one exceeds the size of a chunk."""
    plan, dynamic, limit = program.plan, set(program.inputs.dynamic), program.limits.memory_bytes
    for tensor, step in plan.enumerate_steps():
        if pattern.kind in ("marginals", "counts") or not dynamic.isdisjoint(step.operands):
            dynamic.add(tensor)
    size = 1 + sum(plan.get_size(plan.scopes[tensor]) for tensor in dynamic)
    fused = Counter(op.scope for op in selection.inputs for _ in op.factors[1:])
    size += sum((plan.get_size(scope) + 3) * count for scope, count in fused.items())
    size += 4 * len(selection.scalars) + estimate_evidence_size(graph, pattern, selection)
    # A long plan gets larger chunks, or the overhead of its calls would dominate.
    long_size = min(_EFFICIENT_CHUNK_ROWS * size, _CHUNK_SIZE_PER_STEP * len(plan.steps))
    chunk_size = min(max(_CHUNK_SIZE, long_size), _MAX_CHUNK_SIZE, limit // 100)
    return min(chunk_size // size, _MAX_CHUNK_ROWS)
