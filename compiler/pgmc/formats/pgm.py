"""The writer of a readable .pgm spec for a model that has no source text."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from textwrap import indent

from pgmc.formats.literals import format_array, format_domain, format_table, wrap_items
from pgmc.formats.unrolled import Factor, NoisyMax, UnrolledModel, Variable
from pgmc.formats.writing import make_identifier, make_unique_names
from pgmc.ir import IR
from pgmc.ir.naming import format_name


def write_model(ir: IR, notes: list[str]) -> Iterator[str]:
    """Yield the text of a spec. A spec can represent every name, so `notes` is unchanged."""
    model = UnrolledModel(ir, "a spec made from this model", allow_potentials=True)
    names = [format_name(variable.name) for variable in model.variables]
    yield from _format_declarations(model.variables)
    needs_blank_line = True
    for factor in model.iter_factors(accept=_is_monotonic):
        statement = _format_factor(factor, names, model.variables)
        yield "\n" * (needs_blank_line or "\n" in statement) + statement + "\n"
        needs_blank_line = "\n" in statement


def _format_declarations(variables: Sequence[Variable]) -> Iterator[str]:
    """Yield a line for each run of nodes with equal states; recurring states get a named domain."""
    node_names = [variable.name for variable in variables]
    texts = {
        key: format_domain(s) for key, s in {id(v.states): v.states for v in variables}.items()
    }
    if "bool" in node_names:  # the node shadows the built-in domain
        texts = {key: "[False, True]" if text == "bool" else text for key, text in texts.items()}
    runs = [(text, list(run)) for text, run in groupby(variables, lambda v: texts[id(v.states)])]
    run_counts = Counter(text for text, _ in runs)
    shared: dict[str, str] = {}
    for text, run in runs:
        if run_counts[text] > 1 and text.startswith("{") and len(text) > len("{0, 1}"):
            shared.setdefault(text, _make_domain_name(run[0]))
    unique_names = make_unique_names([*node_names, *shared.values()], str)[len(node_names) :]
    domains = dict(zip(shared, map(format_name, unique_names)))
    yield from (f"domain {name} = {text};\n" for text, name in domains.items())
    yield "\n" * bool(domains)
    for text, run in runs:
        names = wrap_items("", [format_name(variable.name) for variable in run], "").strip()
        yield f"node {names}{f' : {domains.get(text, text)}' * (text != '{0, 1}')};\n"


def _make_domain_name(variable: Variable) -> str:
    name = "_".join(map(str, variable.states[:20]))
    is_readable = len(name) <= 24 and name.isidentifier()
    return name if is_readable else make_identifier(variable.name) + "_states"


def _is_monotonic(cpd: NoisyMax) -> bool:
    return sorted(cpd.order) in (list(cpd.order), list(reversed(cpd.order)))


def _format_factor(factor: Factor, names: Sequence[str], variables: Sequence[Variable]) -> str:
    kind, scope, values = factor
    *parents, child = scope_names = [names[variable] for variable in scope]
    states = [variables[variable].states for variable in scope]
    if isinstance(values, NoisyMax):
        causes = [
            f"{parent}: {format_table(cause, [parent_states, states[-1]])}"
            for parent, parent_states, cause in zip(parents, states, values.causes)
        ]
        arguments = indent(",\n".join([*causes, f"else: {format_array(values.leak)}"]), "  ")
        body = f"noisy_{'max' if values.order[0] else 'min'}(\n{arguments}\n)"
    else:
        body = format_table(values, states, kind == "p")
    if kind == "p":
        head = f"p({child} | {', '.join(parents)})" if parents else f"p({child})"
    else:
        head = f"clique <{', '.join(scope_names)}> {kind}"
    return f"{head} ={' ' * (body[0] != '\n')}{body};"
