"""The open tables that a spec implies but does not write."""

from collections.abc import Sequence
from itertools import chain, count
from typing import Any

import numpy as np

from pgmc.ir.naming import format_head, format_name, make_unique_name
from pgmc.semantics.domains import get_state, make_axes
from pgmc.semantics.environment import Environment
from pgmc.semantics.loop_nest import LoopNest
from pgmc.semantics.scopes import LocatedFactor
from pgmc.syntax import ast
from pgmc_engine.definition import Definition, FactorTemplate, Ref, Steps, Table
from pgmc_engine.factors.expressions import Expr, call
from pgmc_engine.factors.formulas import InstanceCounter, Rows
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.arrays import Ints
from pgmc_runtime.nodes import Param


def make_variable_index(env: Environment) -> VariableIndex:
    return VariableIndex(Definition(tuple(env.nodes.values()), (), ()))


def unravel_variables(variables: VariableIndex, name: str, ids: Any) -> Sequence[Any]:
    """Return the offsets of the variables `ids` along each axis of the node `name`."""
    shape = variables.nodes[name].shape
    return np.unravel_index(ids - variables.first_variable[name], shape) if shape else ()


class ImpliedFactors:
    """Makes open factor templates, in which every instance has a table of its own."""

    def __init__(self, env: Environment) -> None:
        self.env, self.errors, self.variables = env, env.errors, make_variable_index(env)

    def make_factor(
        self, kind: Any, refs: Sequence[Ref], ids: Ints, steps: Steps | None, location: Any = None
    ) -> LocatedFactor:
        """Return an open factor, and add its param to the environment.

        Args:
            kind: "p" or "psi".
            refs: The node and the lag of each scope entry.
            ids: The variables of each instance, shape (instance_count, len(refs)).
        """
        nest, scope, columns = LoopNest(), [], dict[str, Any]()
        candidates = chain("ijklmn", map("i{}".format, count()))
        names = (name for name in candidates if name not in self.env.symbols)
        for ref, column in zip(refs, ids.T):
            indices: list[Any] = []
            for offsets in unravel_variables(self.variables, ref.node, column):
                if len(ids) > 1:
                    columns[name := next(names)] = offsets
                indices.append(call("loop", name) if len(ids) > 1 else int(offsets[0]))
            scope.append(ref._replace(indices=tuple(indices)))
        if columns:
            nest.add_loop(Rows(tuple(columns), np.stack([*columns.values()], axis=1)))
        head, body = format_head(kind, [self._format_ref(ref, steps) for ref in scope]), None
        nodes = [self.variables.nodes[ref.node] for ref in refs]
        if all(node.kind == "discrete" for node in nodes):
            name = make_unique_name(head, self.env.param_name_counts)
            axes = (*make_axes([len(ids)] * bool(columns)), *(n.domain for n in nodes if n.domain))
            self.env.params[name] = Param(name, None, axes, kind)
            body = Table(name, nest.add_counter() if columns else None)
        template = FactorTemplate(head, kind, tuple(scope), body, nest.loops, steps)
        return LocatedFactor(template, nest, location or ast.Node(0, 0))

    def format_variable(self, ref: Ref, variable: int, steps: Steps | None) -> str:
        """Return `variable` as a spec writes it, at the time of `ref`."""
        offsets = unravel_variables(self.variables, ref.node, variable)
        return self._format_ref(ref._replace(indices=tuple(offsets)), steps)

    def _format_ref(self, ref: Ref, steps: Steps | None) -> str:
        """Return `ref`, whose indices are numbers or loop variables, as a spec writes it."""
        pairs: Any = zip(self.variables.nodes[ref.node].axes, ref.indices)
        labels = [i.args[0] if isinstance(i, Expr) else repr(get_state(a, i)) for a, i in pairs]
        if ref.step is not None:
            labels.insert(0, str(ref.step))
        elif ref.lag is not None and steps and steps.last is not None:
            labels.insert(0, str(steps.last - ref.lag))
        elif ref.lag is not None:
            labels.insert(0, format_name(self.env.time_name) + (f"-{ref.lag}" if ref.lag else ""))
        return format_name(ref.node) + (f"[{','.join(labels)}]" if labels else "")


def format_statement(definition: Definition, template: FactorTemplate, value: str) -> str:
    """Return the statement that gives the text `value` to an implied `template`."""
    text = f"{template.name}{'' if template.kind == 'p' else ' ' + template.kind} = {value};"
    if (rows := next((loop for loop in template.loops if isinstance(loop, Rows)), None)) is None:
        return text
    nodes = {node.name: node for node in definition.nodes}
    axes = [axis for ref in template.scope for axis in nodes[ref.node].axes]
    items: list[Any] = [[*map(get_state, axes, row)] for row in rows.values.tolist()]
    items = items if axes[1:] else [item[0] for item in items]
    each = "each " * any(isinstance(loop, InstanceCounter) for loop in template.loops)
    return f"for {', '.join(rows.names)} in {items!r} {{\n  {each}{text}\n}}"
