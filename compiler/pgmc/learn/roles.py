"""Classifies each param by how the model uses it, which decides its constraints and its update."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, compress
from typing import Any, NamedTuple, get_args

import numpy as np

from pgmc.learn.autodiff import list_operands
from pgmc.learn.distributions import DISTRIBUTION_RULES, Role
from pgmc_engine.definition import CausalIndependence, Definition, FactorTemplate, Formula, Table
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.formulas import Term
from pgmc_engine.factors.tables import list_param_names, list_value_refs
from pgmc_engine.graph import find_reachable
from pgmc_runtime.errors import Unfitted, format_list

type Uses = Iterator[tuple[str, ParamUse]]

_FORMULA_ROLES: dict[str, Role] = {"p": "probability", "psi": "positive", "energy": "weight"}
_SELECTING_OPS = ("if", "choose", "stack", "component")


class ParamUse(NamedTuple):
    """One reference to a param in a factor template."""

    role: Role
    template: int
    node: str | None = None  # the real or count node whose distribution the template gives
    entries: tuple[int | slice, ...] = ()  # an index of every entry that the reference may read
    is_whole: bool = False  # whether the param is an entire parameter of the distribution
    is_multiplied: bool = False  # whether 0 is a stationary point, as in a product of params


class ParamRoles:
    """The analysis of a model's params that does not depend on the data.

    Attributes:
        uses: The differentiable references to each param.
        free: The params that fitting changes.
        template_params: The names of the params that each template reads.
        partition_templates: The indices of the templates that the partition function depends on.
        linear_templates: The indices of the energies that are affine in the free params.
        stochastic_params: The free params whose rows, along the last axis, are distributions.
        closed_form_params: The free params that have a closed-form M step.
        gradient_params: The other free params.

    Raises:
        Unfitted: A param that fitting cannot change has no value.
    """

    def __init__(self, definition: Definition) -> None:
        self.definition, self.nodes = definition, {node.name: node for node in definition.nodes}
        self.params = {param.name: param for param in definition.params}
        self.uses: dict[str, list[ParamUse]] = {}
        for index, template in enumerate(definition.templates):
            for name, use in self._find_template_uses(index, template):
                self.uses.setdefault(name, []).append(use)
        self.free = {n: p for n, p in self.params.items() if n in self.uses and not p.fixed}
        self.template_params = [set(list_param_names(t)) for t in definition.templates]
        self.constant_params = sorted(set().union(*self.template_params) - self.free.keys())
        if names := [name for name in self.constant_params if self.params[name].value is None]:
            cause = "is fixed" if self.params[names[0]].fixed else "is only compared or rounded"
            reason = f"fitting cannot change a param that {cause}"
            raise Unfitted(f"write the values of {format_list(names)}: {reason}")
        self.partition_templates = _find_partition_templates(definition)
        tables = {name for name, param in self.free.items() if param.role == "p"}
        rows = {name for name in self.free if any(use.role == "row" for use in self.uses[name])}
        self.stochastic_params = tables | rows
        self.closed_form_params = self._find_closed_form_params()
        self.gradient_params = self.free.keys() - self.closed_form_params
        self.linear_templates = {
            index
            for index, template in enumerate(definition.templates)
            if template.kind == "energy"
            and isinstance(template.body, Formula)
            and self._is_affine(template.body.value)
            and all(_is_finite(self.params[name].value) for name in self.template_params[index])
        }

    def _find_template_uses(self, index: int, template: FactorTemplate) -> Uses:
        body, child = template.body, len(template.scope) - 1
        if isinstance(body, Table):
            yield body.param, ParamUse("table", index)
        elif isinstance(body, Formula):
            yield from _find_uses(body.value, ParamUse(_FORMULA_ROLES[template.kind], index), child)
        elif isinstance(body, CausalIndependence):
            for parents, _, probability, _ in body.causes:
                yield from _find_uses(probability, ParamUse("probability", index), len(parents))
        elif body is not None:
            rules, node = DISTRIBUTION_RULES[type(body)], template.scope[-1].node
            for term, role, rank in zip(body, rules.roles, rules.ranks):
                args = term.args if isinstance(term, Expr) and term.op == "param" else ()
                is_whole = bool(args) and len(self.params[args[0]].axes) == len(args[1:]) + rank
                yield from _find_uses(term, ParamUse(role, index, node, is_whole=is_whole), child)

    def _has_closed_form(self, use: ParamUse) -> bool:
        template = self.definition.templates[use.template]
        if use.template in self.partition_templates:
            return False
        if use.role in ("table", "row"):
            return not isinstance(template.body, CausalIndependence)
        return use.is_whole and len(list_value_refs(template)) == 1

    def _find_closed_form_params(self) -> set[str]:
        closed = {name for name in self.free if all(map(self._has_closed_form, self.uses[name]))}
        closed = {name for name in closed if len({use.role for use in self.uses[name]}) == 1}
        # The parameters of a distribution have a closed form together, or not at all.
        is_density = (type(t.body) in DISTRIBUTION_RULES for t in self.definition.templates)
        groups = [names & self.free.keys() for names in compress(self.template_params, is_density)]
        while mixed := [names for names in groups if names & closed and names - closed]:
            closed.difference_update(*mixed)
        return closed

    def _is_affine(self, term: Term) -> bool:
        if not isinstance(term, Expr) or term.op in ("param", "features") or not self._varies(term):
            return True
        varying = [i for i, arg in enumerate(term.args) if self._varies(arg)]
        allowed = {"*": varying[:1], "/": [0]}.get(term.op, list_operands(term))
        return (
            term.op in ("+", "-", "neg", "*", "/", *_SELECTING_OPS)
            and all(i in allowed and self._is_affine(term.args[i]) for i in varying)
            and not any(isinstance(arg, float) and np.isinf(arg) for arg in term.args)
        )

    def _varies(self, term: Any) -> bool:
        if not isinstance(term, Expr):
            return False
        if term.op in ("param", "features"):
            return term.args[0] in self.free
        return any(map(self._varies, term.args))

    def list_constrained_uses(self, name: str) -> list[tuple[ParamUse, Any]]:
        """Return the uses that constrain a param, the strictest last, each with its array index."""
        uses = sorted(self.uses[name], key=lambda use: get_args(Role.__value__).index(use.role))
        return [(use, (*use.entries, ...)) for use in uses if use.role != "weight"]


def _is_finite(value: Any) -> bool:
    return value is None or bool(np.isfinite(value).all())


def _find_uses(term: Term, use: ParamUse, child: int) -> Uses:
    """Yield the params that `term` is differentiable by. `child` is the child's scope index."""
    if not isinstance(term, Expr):
        return
    op, args = term
    if op == "features":
        yield args[0], use._replace(role="weight")
    elif op == "param":
        by_child = isinstance(args[-1], Expr) and args[-1] == ("state", (child,))
        role = "row" if use.role == "probability" and by_child else use.role
        index = tuple(arg if isinstance(arg, int) else slice(None) for arg in args[1:])
        yield args[0], use._replace(role=role, entries=index)
    elif op == "stack" and use.role == "covariance":
        for i, row in enumerate(args):
            is_literal = isinstance(row, Expr) and row.op == "stack"
            for j, entry in enumerate(row.args if is_literal else [row]):
                role = "variance" if is_literal and i == j else "weight"
                yield from _find_uses(entry, use._replace(role=role), child)
    else:
        inner = use._replace(role=_get_operand_role(term, use.role))
        operand_uses = [list(_find_uses(args[i], inner, child)) for i in list_operands(term)]
        # A factor of a probability has no gradient at 0 either, because its logarithm is taken.
        is_product = sum(map(bool, operand_uses)) > 1 or use.role in ("probability", "positive")
        is_multiplied = op == "**" or (op == "*" and is_product)
        for name, inner in chain.from_iterable(operand_uses):
            yield name, inner._replace(is_multiplied=True) if is_multiplied else inner


def _get_operand_role(term: Expr, role: Role) -> Role:
    op, first = term.op, term.args[0]
    is_one = not isinstance(first, Expr) and first == 1
    if op in _SELECTING_OPS or (op == "-" and role == "probability" and is_one):
        return role
    if op == "sqrt" and role == "sd":
        return "variance"
    return "positive" if op in ("sqrt", "log") else "weight"


def _find_partition_templates(definition: Definition) -> set[int]:
    """Return the indices of the potentials, and of the CPDs of their nodes' ancestors."""
    templates, cpds = definition.templates, defaultdict[str | None, list[int]](list)
    for index, template in enumerate(templates):
        cpds[template.scope[-1].node if template.kind == "p" else None].append(index)
    nodes = find_reachable([None], lambda n: [r.node for i in cpds[n] for r in templates[i].scope])
    return {index for node in nodes for index in cpds[node]}
