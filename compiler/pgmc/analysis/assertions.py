"""Checks a spec's `assert` statements by d-separation."""

from pgmc.diagnostics import Diagnostic, SpecError
from pgmc.ir import IR
from pgmc_runtime import ModelError
lazy from pgmc.analysis.queries import GraphQueries


def check_assertions(ir: IR) -> None:
    """Raise `SpecError` if any assertion is false, with its trails at its line."""
    if not ir.assertions:
        return
    queries, diagnostics = GraphQueries(ir.definition), []
    for assertion in ir.assertions:
        sets = assertion.left, assertion.right, assertion.given
        try:
            result = queries.test_separation(sets, None)
        except ModelError as error:
            diagnostics.append(Diagnostic(str(error), assertion.span))
            continue
        if bool(result) != assertion.independent:
            implies = "implies" if result else "does not imply"
            message = f"false assertion: the graph {implies} {result.statement}"
            diagnostics.append(Diagnostic(message, assertion.span, result.explanation))
    if diagnostics:
        raise SpecError(diagnostics)
