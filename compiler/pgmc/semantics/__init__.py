"""The front end of the .pgm language: from a spec's text to the IR."""

from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath

from pgmc.diagnostics import Diagnostic, Source, SpecError
from pgmc.ir import IR
from pgmc.semantics.cycles import check_cycles
from pgmc.semantics.declarations import DeclarationEvaluator, Overrides, States
from pgmc.semantics.directed import CpdIndex
from pgmc.semantics.errors import AbortCompilation, DiagnosticCollector
from pgmc.semantics.implied import ImpliedFactors
from pgmc.semantics.limits import MAX_CHARACTERS
from pgmc.semantics.resolver import resolve_names
from pgmc.semantics.scopes import Factors
from pgmc.semantics.statements import StatementEvaluator
from pgmc.semantics.undirected import check_and_cover_edges
from pgmc.syntax.parser import parse_source
from pgmc_engine.definition import Definition


def lower_source(source: Source, const: Overrides, states: States | None = None) -> IR:
    """Parse, resolve, evaluate, check and lower a spec.

    Args:
        source: The spec.
        const: Overrides of consts: Python values, or text as the command line gives it.
        states: The states that close open domains and feature vocabularies, by name.

    Raises:
        SpecError: With every error that one run can find.
    """
    if len(source.text) > MAX_CHARACTERS:
        message = f"{source.name} has more than {MAX_CHARACTERS:,} characters"
        raise SpecError([Diagnostic(message, None, "`load` reads large tables from files")])
    tree = parse_source(replace(source, text=source.text.removeprefix("\ufeff")))
    errors = DiagnosticCollector(tree.source, tree.diagnostics)
    with suppress(AbortCompilation):
        env = DeclarationEvaluator(resolve_names(tree, errors), errors, const, states or {})
        env.evaluate_declarations()
        statements = StatementEvaluator(env)
        statements.evaluate_statements(tree.statements)
        env.check_names()
        factors = _check_graph(statements)
        if not errors.diagnostics:
            return _build_ir(env, statements, factors)
    raise SpecError(errors.diagnostics)


def _check_graph(statements: StatementEvaluator) -> Factors:
    """Check the factors against the edges, and return them with the factors that are implied."""
    env, factors = statements.env, statements.factors.located
    implied = ImpliedFactors(env)
    potentials = [factor for factor in factors if factor.template.kind != "p"]
    # After a statement has been dropped, the checks for completeness would report false errors.
    is_complete = env.errors.is_complete and not env.symbols.unparsed_names
    cpds = CpdIndex(implied, [factor for factor in factors if factor.template.kind == "p"])
    if is_complete:
        cpds.check_and_cover_arcs(statements.arcs)
        potentials += check_and_cover_edges(implied, statements.edges, potentials)
        cpds.cover_remaining_nodes(potentials)
    check_cycles(implied, cpds.factors)
    return [*cpds.factors, *potentials]


def _build_ir(env: DeclarationEvaluator, statements: StatementEvaluator, factors: Factors) -> IR:
    name = PurePath(env.errors.source.name.removesuffix(".gz")).stem
    templates = tuple(factor.template for factor in factors)
    return IR(
        name="model" if name == "<text>" else name,
        definition=Definition((*env.nodes.values(),), (*env.params.values(),), templates),
        assertions=tuple(statements.assertions),
        queries=tuple(statements.queries),
        source=replace(env.errors.source, files=env.files.loaded),
        const=env.overrides,
        value_spans=env.value_spans,
        domain_spans=env.domain_spans,
        const_spans=env.const_spans,
        load_spans=tuple(env.files.spans),
    )
