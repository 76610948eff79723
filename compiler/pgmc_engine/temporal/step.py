"""Plans one step as a `Scan` body: from the incoming message to the outgoing one."""

from collections.abc import Callable, Iterable
from math import log, prod
from typing import Literal, NamedTuple

from pgmc_engine.backends.numpy.printer import Run, compile_ops
from pgmc_engine.factors.graph import Factor
from pgmc_engine.graph import find_reachable
from pgmc_engine.plan import tree
from pgmc_engine.plan.ops import Axes, OpList, Scan
from pgmc_engine.plan.passes import OutputSpec, build_ops
from pgmc_engine.plan.programs import check_operations, search_order
from pgmc_engine.temporal.template import EvidencePattern, SliceKind, SliceTemplate
from pgmc_runtime.errors import USE_APPROXIMATION
from pgmc_runtime.limits import check_memory, make_limits

_MIN_FUSED_COUNT = 4  # of terms with one scope, from which they are summed as logs into one input
_TUNED_ROW_COUNT, _SEARCH_BUDGET = 256, 20


class StepQuery(NamedTuple):
    """What a query needs from a step. Barren variables that are not targets are pruned."""

    targets: frozenset[int] = frozenset()
    maximize: bool = False  # over the targets and the separator


class Term(NamedTuple):
    """A factor, or the indicator or the soft evidence of one variable."""

    kind: Literal["constant", "lookup", "computed", "indicator", "soft"]
    factor: Factor
    latent: Axes  # the unobserved part of the scope, ascending

    @property
    def axis_order(self) -> list[int]:
        """The axes of the factor's table, those of the latent variables first."""
        scope = self.factor.scope
        observed = [axis for axis, variable in enumerate(scope) if variable not in self.latent]
        return [*map(scope.index, self.latent), *observed]


class Signature(NamedTuple):
    """Everything that a step's plan depends on. Input 0 is the incoming message."""

    scopes: tuple[Axes, ...]
    dynamic_count: int  # the leading inputs that have a row axis
    outgoing: Axes
    maximized: frozenset[int] | None


class Step:
    """The terms of a slice kind under an evidence pattern, grouped into plan inputs.

    Attributes:
        incoming, outgoing: The axes of the two messages.
        looked_up: Childless variables whose CPT is indexed by state. A missing value selects the
            sum, or the maximum, over the states.
        scalars: Terms without a latent variable, which only scale the weight.
        dynamic, constants: The plan's inputs after the message. Each dynamic one is a product.
        internal: Latent variables of this step that the outgoing message lacks.
        log_bound: The maximum log total of a step whose inputs have no entry above 1.
        table_size: Elements for each row in the tables that exist before they are indexed.
    """

    def __init__(
        self, template: SliceTemplate, kind: SliceKind, pattern: EvidencePattern, query: StepQuery
    ) -> None:
        self.template, self.kind, self.query, targets = template, kind, query, query.targets
        self.incoming, self.outgoing = template.get_separators(pattern.observed)
        self.looked_up = template.childless & (pattern.partial | targets)
        self.looked_up -= pattern.soft | pattern.observed
        if query.maximize and not (targets | template.childless).issuperset(template.discrete):
            self.looked_up -= targets  # a child's maximum cannot precede the sum over a parent
        local = [v for v in template.discrete if kind.is_initial or v in template.temporal]
        self.terms = terms = self._select_terms(pattern, local)
        self.scalars = [term for term in terms if not term.latent]
        self.constants = [term for term in terms if term.kind == "constant"]
        groups: dict[Axes, list[Term]] = {}
        for term in (term for term in terms if term.latent and term.kind != "constant"):
            groups.setdefault(term.latent, []).append(term)
        self.dynamic: list[list[Term]] = []
        for group in groups.values():
            self.dynamic += [group] if len(group) >= _MIN_FUSED_COUNT else [[t] for t in group]
        inputs = *(group[0] for group in self.dynamic), *self.constants
        scopes = self.incoming, *(term.latent for term in inputs)
        latent = frozenset[int]().union(*scopes)
        maximized = latent & targets.union(self.incoming) if query.maximize else None
        self.signature = Signature(scopes, 1 + len(self.dynamic), self.outgoing, maximized)
        self.internal = latent.intersection(local).difference(self.outgoing)
        unnormalized = latent - {term.factor.child for term in terms} - set(self.incoming)
        self.log_bound = sum(log(template.sizes[variable]) for variable in unnormalized)
        self.table_size = sum(
            self.get_size(term.factor.scope)
            for term in terms
            if term.kind == "computed" or term.factor.child in self.looked_up & targets
            if len(term.factor.scope) > len(term.latent) + (term.kind != "computed")
        )

    def get_size(self, variables: Iterable[int]) -> int:
        """Return the number of joint assignments of `variables`."""
        return prod(map(self.template.sizes.__getitem__, variables))

    def _select_terms(self, pattern: EvidencePattern, local: list[int]) -> list[Term]:
        template, known = self.template, pattern.observed | self.looked_up
        factors = [factor for index in self.kind.templates for factor in template.factors[index]]
        parents = {factor.child: factor.scope for factor in factors if factor.child is not None}
        nodes = map(template.model_index.nodes.__getitem__, pattern.continuous)
        roots = [*known, *pattern.partial, *pattern.soft, *self.outgoing, *self.query.targets]
        roots += [v for factor in factors if factor.child is None for v in factor.scope]
        roots += template.list_variables(nodes)
        needed = find_reachable(roots, lambda variable: parents.get(variable, ()))

        def make_term(factor: Factor, kind: Literal["indicator", "soft"] | None = None) -> Term:
            latent = tuple(sorted(v for v in factor.scope if v not in known))
            if kind or factor.template in template.graph.computed:
                return Term(kind or "computed", factor, latent)
            is_constant = latent and len(latent) == len(factor.scope)
            return Term("constant" if is_constant else "lookup", factor, latent)

        terms = [make_term(f) for f in factors if f.child is None or f.child in needed]
        masked = [v for v in local if v in pattern.partial and v not in known]
        terms += [make_term(Factor((v,), None, None), "indicator") for v in masked]
        for variable in sorted(pattern.soft):
            if self.kind.is_initial or variable in template.temporal:
                scope = (variable,) * (template.sizes[variable] > 1)
                terms.append(make_term(Factor(scope, None, None, variable), "soft"))
        covered = {v for term in terms for v in term.latent} | parents.keys() | known
        uniform = [v for v in local if v not in covered]
        uniform += [template.empty_out] * (self.outgoing == (template.empty_out,))
        return terms + [make_term(Factor((variable,), None, None)) for variable in uniform]


class StepProgram:
    """A step's contraction tree, its two scans, and their compiled code.

    Attributes:
        forward: Computes alpha. Its carry is the body's first input.
        backward: Computes beta, as the adjoint of that input. Its carry is the seed.
        operations, row_size: The multiply-adds and the elements of one row of `forward`.
        input_size: The elements of one row of the dynamic inputs.

    Raises:
        TooLarge: One row exceeds `limit` bytes.
    """

    def __init__(self, signature: Signature, sizes: list[int], limit: int) -> None:
        self.signature, self.limit = signature, limit
        scopes, dynamic_count, outgoing, maximized = signature
        self.shape_in, self.shape_out = ([sizes[v] for v in axes] for axes in (scopes[0], outgoing))
        self.size_in, self.size_out = prod(self.shape_in), prod(self.shape_out)
        _check_step_size(max(self.size_in, self.size_out), limit)
        last, dynamic = set(maximized or ()).difference(outgoing), range(dynamic_count)
        order = search_order([*scopes, outgoing], sizes, last, outgoing, _SEARCH_BUDGET)
        check_operations(order.cost, make_limits(limit))
        plan = tree.make_plan(scopes, sizes, order.variables, maximized=last, dynamic=dynamic)
        self.plan = _join_roots(plan)
        self._ops: dict[OutputSpec, OpList] = {}
        self._compiled: dict[tuple[int, bool, bool], Callable[..., Run]] = {}
        body = self.get_ops(OutputSpec(kept=outgoing))
        self.forward = Scan(body, body.inputs[0])
        ops = [op for op in body.contractions if op.result.is_dynamic]
        self.operations = sum(body.get_size(op.result.axes + op.summed) for op in ops)
        self.input_size = sum(map(body.get_size, scopes[:dynamic_count]))
        self.row_size = self.input_size + sum(body.get_size(op.result.axes) for op in ops)
        _check_step_size(max(self.row_size, self.plan.max_size), limit)

    @property
    def backward(self) -> Scan:
        body = self.get_ops(OutputSpec(adjoints=(0,), seed=self.signature.outgoing))
        return Scan(body, body.inputs[-1], reverse=True)

    def get_ops(self, spec: OutputSpec) -> OpList:
        """Return the op list that computes `spec`; always the same object."""
        args, ops = (self.plan, spec, range(self.signature.dynamic_count)), self._ops
        return ops.get(spec) or ops.setdefault(spec, build_ops(*args, rows=_TUNED_ROW_COUNT))

    def compile_body(self, ops: OpList, log_domain: bool, one_row: bool) -> Callable[..., Run]:
        """Return `compile_ops` of a result of `get_ops`, tuned for one row or for many."""
        if (key := (id(ops), log_domain, one_row)) not in self._compiled:
            self._compiled[key] = compile_ops(ops, 1 if one_row else _TUNED_ROW_COUNT, log_domain)
        return self._compiled[key]


def get_step(
    template: SliceTemplate, kind: SliceKind, pattern: EvidencePattern, query: StepQuery
) -> Step:
    """Return the cached `Step`."""
    step: Step | None = template.steps.get(key := (kind, pattern, query))
    return step or template.steps.put(key, Step(template, *key))


def get_program(template: SliceTemplate, signature: Signature, limit: int) -> StepProgram:
    """Return the cached `StepProgram`."""
    program: StepProgram | None = template.programs.get(key := (signature, limit))
    return program or template.programs.put(key, StepProgram(signature, template.sizes, limit))


def _check_step_size(size: int, limit: int) -> None:
    advice = "observe more nodes", USE_APPROXIMATION
    check_memory("one step of exact inference", min(32 * size, 1e300), limit, *advice)


def _join_roots(plan: tree.Plan) -> tree.Plan:
    """Multiply the roots into one, so that one normalizer covers the whole step."""
    scopes, steps, (root, *others) = list(plan.scopes), list(plan.steps), plan.roots
    for other in others:
        steps.append(tree.Step((root, other), ()))
        scopes.append(scopes[other])
        root = len(scopes) - 1
    return tree.Plan(scopes, steps, [root], plan.sizes)
