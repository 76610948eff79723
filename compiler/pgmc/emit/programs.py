"""A module's inference code: its program for any evidence, and one for each declared query."""

from collections.abc import Sequence
from contextlib import suppress
from math import exp, log
from typing import Any

from pgmc.emit.factors import FactorWriter, Function
from pgmc.emit.layout import format_items
from pgmc.emit.literals import Source
from pgmc.emit.names import Identifiers, escape_comment
from pgmc.emit.stages import Copy, StagePlan, find_max_lags, plan_static_stage, plan_temporal_stages
from pgmc.ir import Query
from pgmc.planning import find_elimination_order, has_general_plan
from pgmc_engine.backends.numpy.printer import Names, print_ops
from pgmc_engine.definition import Table
from pgmc_engine.factors.distributions import Distribution
from pgmc_engine.factors.formulas import evaluate_per_instance, expand_loops
from pgmc_engine.factors.graph import Factor as GraphFactor
from pgmc_engine.model import CompiledModel
from pgmc_engine.plan.passes import OutputSpec, build_ops
from pgmc_engine.plan.tree import Plan, make_plan
from pgmc_runtime.errors import TooLarge, truncate
from pgmc_runtime.program import Factor, MarginalsPlan, Program, Stage
from pgmc_runtime.semirings import LOG_UNDERFLOW_FLOOR

_MAX_NUMPY_STEPS = 2000  # a longer plan is printed by the engine, if it is ever used
_MAX_LOG_BOUND = 600


class ProgramWriter:
    """Plans and prints programs.

    Attributes:
        functions: The functions that the programs refer to.
        order: The elimination order of the static program for any evidence, if there is one.
    """

    def __init__(self, compiled: CompiledModel, factors: FactorWriter, identifiers: Identifiers):
        self._compiled, self._factors, self._identifiers = compiled, factors, identifiers
        self._index, self._templates = compiled.variable_index, compiled.definition.templates
        self._labels, self._used_labels = dict[Any, str](), set[str]()
        self._instances: dict[int, Any] = {}
        self.functions, self.order = list[Function](), list[int]()

    def write_programs(self, queries: Sequence[Query], is_required: bool) -> list[Program]:
        """Return the programs that are within reach, the declared queries first.

        Raises:
            TooLarge: `is_required`, and no program is within reach.
        """
        programs = []
        for query in () if self._index.is_temporal else dict.fromkeys(queries):
            with suppress(TooLarge):
                programs.append(self._write_static(query))
        with suppress(*[] if is_required and not programs else [TooLarge]):
            if self._index.is_temporal:
                programs.append(self._write_temporal())
            elif is_required or has_general_plan(self._compiled):
                programs.append(self._write_static(None))
        return programs

    def _get_label(self, variable: int, time: str | None = None) -> str:
        """Return a distinct name for a variable, such as `a`, `y[t-1]` or `s[0,2]`."""
        if (variable, time) not in self._labels:
            if variable >= self._index.count:
                label = f"total {variable - self._index.count}" + f" at {time}" * (time is not None)
            elif time is None:
                label = self._index.get_name(variable)
            else:
                node, name = self._index.get_node(variable), self._index.get_name(variable)
                rest = "," + name[len(node.name) + 1 :] if node.axes else "]"
                label = f"{node.name}[{time}{rest}"
            label = truncate(label, 60)
            while label in self._used_labels:
                label += "'"
            self._used_labels.add(self._labels.setdefault((variable, time), label))
        return self._labels[variable, time]

    def _describe_factor(self, factor: GraphFactor, labels: Any, delay: int, plan: Plan) -> Factor:
        axes = tuple([labels[v] for v in factor.scope])
        if factor.template is None:
            return Factor(plan.get_size(factor.scope), axes)
        template = self._templates[factor.template]
        if not isinstance(body := template.body, Table):
            table = Source(self._factors.get_table(factor.template, factor.link is not None))
            child = factor.child if isinstance(body, Distribution) else None
            return Factor(table, axes, factor.instance or None, factor.link, child, delay)
        if body.instance is None:
            return Factor(body.param, axes)
        if factor.template not in self._instances:
            count, loops = expand_loops(template.loops)
            self._instances[factor.template] = evaluate_per_instance(body.instance, loops, count)
        return Factor(body.param, axes, int(self._instances[factor.template][factor.instance]))

    def _name_factors(self, stage: StagePlan, labels: Any, identifiers: Identifiers) -> list[str]:
        names = []
        for factor, _ in stage.factors:
            if factor.child is not None:
                name = f"p_{self._get_label(factor.child)}"
            else:
                kind = "ones" if factor.template is None else "psi"
                name = "_".join([kind, *(labels[v] for v in factor.scope)])
            names.append(identifiers.make(name.replace("[t]", "").replace("[t-", "_lag")))
        return names

    def _write_stage(self, stage: StagePlan, labels: Any, name: str, comment: str) -> Stage:
        plan, arguments = stage.plan, self._name_factors(stage, labels, Identifiers())
        messages = ["message"] * (plan.input_count - len(arguments))
        names, calls = [*arguments, *messages], list[list[str]]()
        for operands, summed, _ in plan.steps:
            names.append(f"m{len(calls)}")
            calls.append([names[i] for i in operands])
            calls[-1] += [f"sum_out={[labels[v] for v in summed]}"] if summed else []
        result, *others = [names[root] for root in plan.roots]
        for other in others:
            calls.append([result, other])
            result = f"m{len(calls) - 1}"
        statements = [format_items(f"m{i} = contract(", c, ")") for i, c in enumerate(calls)]
        code = ["contract", *messages, *arguments], [*statements, f"return {result}"]
        if not self.functions or self.functions[-1][2:] != code:  # else the steps are alike
            self.functions.append(Function(self._identifiers.make(name), [comment], *code))
        factors = [self._describe_factor(f, labels, delay, plan) for f, delay in stage.factors]
        return Stage(Source(self.functions[-1].name), factors)  # type: ignore[arg-type]

    def _write_temporal(self) -> Program:
        graph, index = self._compiled.structure.graph, self._index
        plans, max_lags, temporal = plan_temporal_stages(graph), find_max_lags(graph), {}

        def get_label(copy: Copy, t: int) -> str:
            variable, step = copy
            time = None if step is None else f"t-{t - step}".removesuffix("-0")
            if step is None or variable >= index.count:
                return self._get_label(variable, time)
            is_lagged = t - step <= max_lags.get(index.get_node(variable).name, 0)
            label = self._get_label(variable, time if is_lagged else str(step))
            temporal[label] = (variable, t - step, None) if is_lagged else (variable, 0, step)
            return label

        stages, static = [], {}
        for variable in range(index.count):
            if index.get_node(variable).is_temporal:
                get_label((variable, 0), 0)
            else:
                static[self._get_label(variable)] = variable
        for t, plan in enumerate(plans):
            labels, is_last = [get_label(copy, t) for copy in plan.copies], t == len(plans) - 1
            name = "eliminate_step" if is_last else f"eliminate_step_{t}"
            comment = f"Variable elimination at step {t}{' and at each later step' * is_last}."
            carry = {labels[v]: get_label(plan.copies[v], t + 1) for v in plan.outgoing}
            carry = {old: new for old, new in carry.items() if old != new}
            stages.append(self._write_stage(plan, labels, name, comment)._replace(carry=carry))
        operations = max(plan.plan.operations for plan in plans)
        return Program(stages, operations, static, temporal, can_maximize=graph.can_maximize)

    def _write_static(self, query: Query | None) -> Program:
        graph, index = self._compiled.structure.graph, self._index
        pattern, factors, order = find_elimination_order(self._compiled, query)
        stage = plan_static_stage(graph, factors, order, set(pattern.observed))
        used = {*pattern.targets, *pattern.observed, *(*f.scope for f, _ in stage.factors)}
        variables = sorted(used) if query else range(len(graph.sizes))
        labels: Any = {variable: self._get_label(variable) for variable in variables}
        suffix, subject = _describe_query(query)
        comment = f"Variable elimination for {subject}."
        stages = [self._write_stage(stage, labels, f"eliminate{suffix}", comment)]
        static = {label: variable for variable, label in labels.items() if variable < index.count}
        program = Program(stages, stage.plan.operations, static, can_maximize=graph.can_maximize)
        if query:
            measured = {index.get_node(v).name for v in pattern.continuous}
            names = sorted(measured.union(self._compiled.input_names))
            program = program._replace(
                targets=pattern.targets, given=pattern.observed, measured=names
            )
        else:
            self.order = order
        reads_evidence = any(factor.template in graph.computed for factor, _ in stage.factors)
        if reads_evidence or 2 * len(stage.plan.steps) > _MAX_NUMPY_STEPS:
            return program
        targets = [v for v in pattern.targets if graph.sizes[v] > 1 and v not in pattern.observed]
        marginals = self._write_marginals(stage, labels, order, targets, pattern.observed, query)
        return program._replace(marginals=marginals)

    def _write_marginals(
        self,
        stage: StagePlan,
        labels: Any,
        order: Sequence[int],
        targets: list[int],
        given: Sequence[int],
        query: Query | None,
    ) -> MarginalsPlan | None:
        """Print the forward and the reverse pass as numpy calls, for one case."""
        factors, sizes, identifiers = [f for f, _ in stage.factors], stage.plan.sizes, Identifiers()
        scopes, conditional = stage.plan.scopes[: len(factors)], {f.child for f in factors}
        # A variable that has a CPT adds nothing to the most that the tables can sum to.
        log_bound = sum(log(sizes[v]) for v in order if v not in conditional)
        if log_bound > _MAX_LOG_BOUND:
            return None
        tables = self._name_factors(stage, labels, identifiers)
        names, slices, dynamic = list(tables), [], []
        if query is None:
            arguments = [identifiers.make(f"evidence_{labels[v]}") for v in targets]
            dynamic = list(range(len(scopes), len(scopes) + len(targets)))
            names, scopes = names + arguments, scopes + [(v,) for v in targets]
        else:
            states = {v: identifiers.make(labels[v]) for v in given}
            arguments = list(states.values())
            for i, factor in enumerate(factors):
                if len(scopes[i]) < len(factor.scope):
                    dynamic.append(i)
                    names[i] = identifiers.make(f"{tables[i]}_sliced")
                    index = [states.get(v, ":") for v in factor.scope]
                    slices.append(format_items(f"{names[i]} = {tables[i]}[", index, "]", 8))
        plan = make_plan(scopes, sizes, order, dynamic=dynamic)
        children: Any = {i: f.child for i, f in enumerate(factors) if f.child in scopes[i]}
        ops = build_ops(plan, OutputSpec(marginals=tuple(targets)), dynamic, children)
        code = print_ops(ops, names=Names(names, lambda v: escape_comment(labels[v])))
        run = [*slices, *code.run, format_items("totals = [", code.roots, "]", 8)]
        run += format_items("posteriors = [", code.outputs, "]", 8), "return totals, posteriors"
        header = format_items("def run(", arguments, "):")
        body = "\n".join(run).replace("\n", "\n    ")
        statements = [*code.prepare, f"{header}\n    {body}", "return run"]
        suffix, subject = _describe_query(query)
        meaning = "the state index of an observed variable" if query else "an evidence indicator"
        comments = [f"The marginals of one case, for {subject}."]
        comments.append(f"Each argument of `run` is {meaning}.")
        name = self._identifiers.make(f"prepare_marginals{suffix}")
        self.functions.append(Function(name, comments, tables, statements))
        potentials = [i for i, factor in enumerate(factors) if factor.child is None]
        min_total = float(f"{exp(LOG_UNDERFLOW_FLOOR + log_bound) * 2:.0e}")
        costs = round(code.time_ns), code.retained_bytes + code.peak_bytes
        return MarginalsPlan(Source(name), targets, min_total, *costs, potentials or ())  # type: ignore[arg-type]


def _describe_query(query: Query | None) -> tuple[str, str]:
    """Return a suffix for the names of a program's functions, and a phrase for their comments."""
    if query is None:
        return "", "any evidence"
    text = " | ".join(", ".join(names) for names in (query.targets, query.given) if names)
    return "_for_" + "_".join(query.targets), f"`query {escape_comment(truncate(text, 56))}`"
