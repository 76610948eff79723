"""A module's factors as source: numpy formulas, the tables made of them, and their description."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from pgmc.emit.formulas import Argument, PrintedFormula, Scope, name_ref, print_formula
from pgmc.emit.layout import format_items
from pgmc.emit.literals import Literals, Source
from pgmc.emit.names import Identifiers, escape_comment
from pgmc.emit.notation import format_template
from pgmc_engine.definition import CausalIndependence, FactorTemplate, Formula, Ref
from pgmc_engine.factors.causal_independence import decompose
from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.expressions import Expr
from pgmc_engine.factors.formulas import Frame, expand_loops, walk_operations
from pgmc_engine.factors.tables import (
    compute_table,
    evaluate_table,
    list_input_refs,
    list_value_refs,
)
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.errors import truncate

_MAX_FOLDED_SIZE = 64  # a constant formula with more entries is shorter as code than as an array
_NEW_AXES = "[..., None, None]"  # those of the instance and the row
_TABLE_LOCALS = ("value", "causes", "links", "level", "density", "is_log", "logs", "_")


class Function(NamedTuple):
    """A generated function. A statement may have several lines."""

    name: str
    comments: list[str]
    arguments: list[str]
    statements: list[str]


class _Formula(NamedTuple):
    """One formula of a template's body, as a function, a constant array or a number."""

    source: str  # the function's or the array's identifier, or the number
    refs: Sequence[Ref]  # the part of the scope that it ranges over
    sizes: tuple[int, ...]
    printed: PrintedFormula | None = None  # if it is a function
    is_array: bool = False


class FactorWriter:
    """Writes each formula once, for the runtime's tables and the engine's templates alike.

    Attributes:
        functions: Those written so far, in order.
        names: The library names that they read.
    """

    def __init__(self, index: VariableIndex, literals: Literals, identifiers: Identifiers) -> None:
        self.index, self.literals, self._identifiers = index, literals, identifiers
        self._templates = index.definition.templates
        self._params = {param.name: param for param in index.definition.params}
        self._formulas, self._tables = dict[int, list[_Formula]](), dict[int, str]()
        self.functions, self.names = list[Function](), set[str]()

    def get_formulas(self, number: int) -> list[_Formula]:
        """Return the formulas of a template's body, which the first call writes."""
        if number in self._formulas:
            return self._formulas[number]
        template = self._templates[number]
        body, scope, stem = template.body, template.scope, _name_template(template)
        comments, formulas = format_template(template, self.index.nodes), []
        if isinstance(body, Formula):
            stem = f"log_{stem}" if body.is_log else stem.replace("psi", template.kind, 1)
            formulas.append(self._write_formula(stem, comments, body.value, scope))
        for field, term in zip(body._fields, body) if isinstance(body, Distribution) else ():
            name, heading = f"{field}_of_{scope[-1].node}", [] if formulas else comments
            formulas.append(self._write_formula(name, heading, term, scope, can_fold=False))
        for cause in body.causes if isinstance(body, CausalIndependence) else ():
            refs, heading = [scope[k] for k in cause.parents], [] if formulas else comments
            name = f"{'log_' * cause.is_log}{stem}_from_{'_'.join(map(name_ref, refs)) or 'leak'}"
            levels = len(cause.levels)
            formulas.append(self._write_formula(name, heading, cause.probability, refs, levels))
        return self._formulas.setdefault(number, formulas)

    def _write_formula(
        self,
        name: str,
        comments: list[str],
        term: Any,
        refs: Sequence[Ref],
        level_count: int = 0,
        can_fold: bool = True,
    ) -> _Formula:
        nodes = [self.index.nodes[ref.node] for ref in refs]
        levels, ops = [level_count] * bool(level_count), {e.op for e in walk_operations(term)}
        sizes = (*(node.size for node in nodes), *levels)
        is_constant = ops.isdisjoint(("param", "input", "features", "loop"))
        if can_fold and is_constant and prod(sizes) <= _MAX_FOLDED_SIZE:
            values = _remove_roundoff(evaluate_table(term, Frame({}, {}, sizes))[..., 0, 0])
            array = self.literals.add_constant(values, name, comments)
            return _Formula(array, refs, sizes, is_array=True)
        if not ops:
            return _Formula(self.literals.format(term), refs, sizes)
        names = [*map(name_ref, refs), *["level"] * len(levels)]
        scope = Scope(names, [*(None if node.is_input else node.size for node in nodes), *levels])
        printed = print_formula(term, scope, self._params)
        return _Formula(self._add_function(name, comments, printed), refs, sizes, printed)

    def _add_function(self, name: str, comments: list[str], printed: PrintedFormula) -> str:
        name, statements = self._identifiers.make(name), [*printed.statements]
        statements.append(f"return {printed.result}")
        self.functions.append(Function(name, comments, [*printed.arguments], statements))
        self.names |= printed.kernels
        return name

    def describe(self, number: int) -> FactorTemplate:
        """Return a template in which each tree is replaced by the source of its compiled form."""
        template = self._templates[number]
        body, bound = cast("Any", template.body), list[Any]()
        for source, _, _, printed, is_array in self.get_formulas(number):
            constant = Source(source + _NEW_AXES * is_array)
            bound.append(self._bind(source, printed) if printed else constant)
        if isinstance(body, CausalIndependence):
            causes = (cause._replace(probability=b) for cause, b in zip(body.causes, bound))
            body = body._replace(causes=tuple(causes))
        elif bound:
            body = body._make([*bound, *body[len(bound) :]])
        described: FactorTemplate = self._describe_indices(template._replace(body=body))
        return described

    def _describe_indices(self, part: Any) -> Any:
        """Return `part` with each remaining tree, which reads only loop variables, as source."""
        if not isinstance(part, tuple) or isinstance(part, Source):
            return part
        if not isinstance(part, Expr):
            items = [self._describe_indices(item) for item in part]
            return type(part)(*items) if hasattr(part, "_fields") else tuple(items)
        printed = print_formula(part, Scope(), self._params)
        if printed.statements or "\n" in printed.result:
            return self._bind(self._add_function("compute_index", [], printed), printed)
        self.names |= printed.kernels
        return self._bind(f"lambda {', '.join(printed.arguments)}: {printed.result}", printed)

    def _bind(self, function: str, printed: PrintedFormula) -> Source:
        arguments: list[Any] = [Source(function)]
        for op, key in printed.arguments.values():
            if op == "constant":
                stem = "indices" if function.startswith("lambda ") else function
                arguments.append(Source(self.literals.add_constant(key, f"{stem}_values")))
            elif op == "input":
                arguments.append((op, self._describe_indices(key)))
            else:
                arguments.append(Source(repr((op, key))))
        return Source("bind", arguments)

    def get_table(self, number: int, is_chained: bool) -> str:
        """Return the name of the function that gives the template's log table to the runtime."""
        if number not in self._tables:
            template = self._templates[number]
            statements = _TableWriter(self, number).write(is_chained)
            name = self._identifiers.make(f"tabulate_{_name_template(template)}")
            comment = f"The log table of {escape_comment(truncate(template.name, 70))}."
            self.functions.append(Function(name, [comment], ["params", "read"], statements))
            self._tables[number] = name
        return self._tables[number]


class _TableWriter:
    """Writes the statements that call one template's formulas with arrays for all its instances."""

    def __init__(self, writer: FactorWriter, number: int) -> None:
        self._index, self._literals, self._names = writer.index, writer.literals, writer.names
        self._template = template = writer.index.definition.templates[number]
        self._formulas, self._stem = writer.get_formulas(number), _name_template(template)
        self._instances = expand_loops(template.loops)
        self._sizes = tuple(self._index.nodes[ref.node].size for ref in template.scope)
        self._statements, is_causal = list[str](), isinstance(template.body, CausalIndependence)
        self._reads_rows = bool(list_value_refs(template)) and not is_causal

    def write(self, is_chained: bool) -> list[str]:
        template, body, formulas = self._template, self._template.body, self._formulas
        if any(not formula.is_array for formula in formulas):
            self._names.add("FactorCheck")
            arguments = [repr(template.name)]
            arguments += ["reads_inputs=True"] if list_input_refs(template) else []
            self._statements.append(format_items("check = FactorCheck(", arguments, ")"))
        if isinstance(body, CausalIndependence):
            result = self._write_causes(body, is_chained)
        elif isinstance(body, Formula):
            result = self._write_logs(formulas[0], template.kind, body.is_log)
        else:
            assert isinstance(body, Distribution)
            self._names |= {"bind_density", kind := type(body).__name__}
            values = self._write_calls(formulas, (kind, *body._fields))
            self._statements += map("{} = {}".format, body._fields, values)
            child, distribution = template.scope[-1], f"{kind}({', '.join(body._fields)})"
            arguments = ["check", repr(child.node), str(self._sizes), distribution]
            self._statements.append(format_items("density = bind_density(", arguments, ")"))
            result = f"density, {self._format_read(child, 0)}"
        return [*self._statements, f"return {result}"]

    def _write_causes(self, body: CausalIndependence, is_chained: bool) -> str:
        if not is_chained and all(formula.is_array for formula in self._formulas):
            values, is_log = compute_table(self._template, self._index, {})
            name, values = "log_" * bool(is_log) + self._stem, _remove_roundoff(values[..., 0, 0])
            return _format_logs(self._literals.add_constant(values, name), "p", is_log)
        self._statements.append("causes = []")
        for cause, formula in zip(body.causes, self._formulas):
            logs = self._write_logs(formula, "p", cause.is_log)
            self._statements.append(f"causes.append(({logs}, True))")
        add_constant, name = self._literals.add_constant, f"{self._stem}_transitions"
        links = decompose(body, self._sizes[-1])
        links = [(p, Source(add_constant(table, name)), size) for p, table, size in links]  # type: ignore[misc]
        chain = add_constant(links, f"{self._stem}_chain")
        self._names |= {"expand_links", *["multiply_links"] * (not is_chained)}
        self._statements.append(f"links = expand_links({chain}, causes)")
        if is_chained:
            return "[logs for logs, _ in links]"
        self._statements.append(f"value, is_log = multiply_links({chain}, links, {self._sizes})")
        return "value if is_log else np.log(value)"

    def _write_logs(self, formula: _Formula, kind: str, is_log: bool) -> str:
        """Return the source of a formula's log table. The compiler has checked a constant one."""
        if formula.is_array:
            return _format_logs(formula.source, kind, is_log)
        self._statements.append(f"value = {self._write_calls([formula])[0]}")
        return f"check.compute_logs({kind!r}, {formula.sizes}, value{', is_log=True' * is_log})"

    def _write_calls(self, formulas: Sequence[_Formula], reserved: Sequence[str] = ()) -> list[str]:
        """Return a call of each of the formulas, which have one scope; name its state indices."""
        refs, sizes = formulas[0].refs, formulas[0].sizes
        identifiers = Identifiers([*_TABLE_LOCALS, *reserved, *(f.source for f in formulas)])
        # Only the module's constants have both capitals and underscores.
        stems = [n.lower() if "_" in n or n == "FactorCheck" else n for n in map(name_ref, refs)]
        states, calls = [*map(identifiers.make, stems), "level"][: len(sizes)], []
        used = set[str]()
        for formula in formulas:
            if not formula.printed:
                calls.append(formula.source)
                continue
            items = formula.printed.arguments.items()
            arguments = [self._format_argument(formula, states, *item) for item in items]
            calls.append(format_items(f"{formula.source}(", arguments, ")", 16))
            used.update(arguments)
        if not used.isdisjoint(states):
            self._names.add("index_states")
            targets = ", ".join(name if name in used else "_" for name in states)
            targets = targets if len(states) > 1 else f"[{targets}]"
            self._statements.append(f"{targets} = index_states({', '.join(map(str, sizes))})")
        return calls

    def _format_argument(
        self, formula: _Formula, states: list[str], name: str, argument: Argument
    ) -> str:
        op, key = argument
        if (
            op == "state"
            and self._reads_rows
            and self._index.nodes[formula.refs[key].node].is_input
        ):
            op, key = "input", formula.refs[key]  # a formula may be undefined at the other states
        if op == "input":
            return self._format_read(key, len(states))
        if op == "loop":
            values = self._instances.loops[key]
            return f"{self._literals.add_constant(values, f'{self._stem}_{name}')}[:, None]"
        if op == "constant":
            return self._literals.add_constant(key, f"{formula.source}_values")
        return states[key] if op == "state" else f"params[{key!r}]"

    def _format_read(self, ref: Ref, scope_size: int) -> str:
        node, time = self._index.nodes[ref.node], [ref.lag, ref.step]
        while time and time[-1] is None:
            time.pop()
        source = f"read({', '.join(map(repr, [ref.node, *time]))})"
        if ref.indices:
            count = node.element_count
            elements = self._index.get_element_indices(ref, self._instances).clip(0, count - 1)
            if len(elements) == 1:
                source += f"[..., {elements.tolist()}, :]"
            elif not np.array_equal(elements, np.arange(count)):
                indices = self._literals.add_constant(elements, f"{ref.node}_indices")
                source += f"[..., {indices}, :]"
        return source + f"[:{', None' * scope_size}]" * bool(node.width and scope_size)


def _name_template(template: FactorTemplate) -> str:
    if template.kind == "p":
        return f"p_{name_ref(template.scope[-1])}"
    return "psi_" + "_".join(dict.fromkeys(map(name_ref, template.scope)))


def _format_logs(array: str, kind: str, is_log: bool) -> str:
    logs = array if is_log else f"-{array}" if kind == "energy" else f"np.log({array})"
    return logs + _NEW_AXES


@np.errstate(all="ignore")
def _remove_roundoff(values: Any) -> Any:
    """Return `values` with each entry such as 0.30000000000000004 as its short neighbor."""
    rounded = np.round(values, 12)
    return np.where(abs(rounded - values) <= 1e-15 * np.minimum(abs(values), 1), rounded, values)
