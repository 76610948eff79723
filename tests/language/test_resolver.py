"""Name resolution maps each use to its declaration, without evaluating or loading anything."""

from unicodedata import normalize

import pytest
from language.lowering_helpers import assert_close, assert_rejected, compute_weights, lower_text

from pgmc.diagnostics import Source, SpecError
from pgmc.semantics.errors import DiagnosticCollector
from pgmc.semantics.resolver import resolve_names
from pgmc.syntax.parser import parse_source


def list_uses(text):
    """Return each use's name and line, and the line of its declaration."""
    source = Source("m.pgm", text)
    errors = DiagnosticCollector(source)
    uses = resolve_names(parse_source(source), errors).uses
    assert not errors.diagnostics
    lines = [
        [n and errors.get_span(n).line for n in (u.name, u.symbol and u.symbol.name)] for u in uses
    ]
    return [(errors.get_span(use.name).text, *pair) for use, pair in zip(uses, lines)]


def test_uses_resolve_to_later_declarations_without_loading_files():
    text = 'node s[site] : real[N];\ndomain site = load("absent.csv", text);\nconst N = exp(inf);'
    assert list_uses(text) == [("site", 1, 2), ("N", 1, 3), ("inf", 3, None)]


def test_loop_variables_shadow_outer_names_after_their_clause():
    text = "const i = 1;\nfor i in 0..i {\nclique a psi = sum(i for\ni in 0..i) + i }\nquery i"
    assert [use for use in list_uses(text) if use[0] == "i"] == [
        ("i", 2, 1),
        ("i", 3, 4),
        ("i", 4, 2),
        ("i", 4, 2),
        ("i", 5, 1),
    ]


def test_axis_prefers_domain_and_formula_prefers_node():
    text = "domain d = 2;\nnode d : d;\nparam w[d] = 0;\nclique d energy = w[(d)];"
    assert [(line, target) for name, line, target in list_uses(text) if name == "d"] == [
        (2, 1),
        (3, 1),
        (4, 2),
        (4, 2),
    ]


def test_statements_around_a_syntax_error_resolve():
    assert list_uses("node a;\np(a = ;\nquery a, b;") == [("a", 3, 1), ("b", 3, None)]


@pytest.mark.parametrize(("declared", "used"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_names_and_states_match_after_nfc_normalization(declared, used):
    declarations = normalize(
        declared, "node café : {thé, eau}; const é = 0; param w[café] = [0, 1];"
    )
    text = declarations + normalize(used, 'clique café psi = é + (café == "thé") + w[thé];')
    assert_close(compute_weights(text, const={normalize(used, "é"): 2}), [3, 2])
    assert lower_text(text).definition.nodes[0].name == normalize(declared, "café")
    assert_rejected(declarations + normalize(used, "node café;"), "already declared")


@pytest.mark.parametrize(
    "template",
    [
        "p(X) = ...",
        "node X, X",
        "p(a) = {X: 1}",
        "p(a) = X(1)",
        'p(a) = bernoulli(a == "X")',
        'p(a) = load("X.csv")',
        "node b : {X, X}",
        "node X; p(X) = [1]",
        "node b : {X, y}; p(b) = bernoulli(b)",
        "node b : {X, y}; clique b psi = {y: 1}",
        "node X; edge X -> a -> X",
        "X",
    ],
)
def test_diagnostics_truncate_long_values(template):
    with pytest.raises(SpecError) as error:
        lower_text("node a; " + template.replace("X", "x" * 5000))
    assert len(str(error.value)) < 1000
