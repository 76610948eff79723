"""Any text lowers to an IR that the runtime can evaluate, or raises SpecError."""

import random
import re
from pathlib import Path

import pytest
from language.lowering_helpers import assert_rejected, lower_text

from pgmc.diagnostics import SpecError
from pgmc_engine.factors.tables import compute_table, list_value_refs
from pgmc_engine.factors.unroll import unroll
from pgmc_engine.variables import VariableIndex
from pgmc_runtime.errors import BadEvidence, TooLarge

DIRECTORY = Path(__file__).parent
INVALID_SPECS = re.findall(
    r"^=== .*\n((?:.*\n)+?)---$", (DIRECTORY / "diagnostics.txt").read_text("utf-8"), re.M
)
SPECS = [path.read_text("utf-8") for path in sorted((DIRECTORY.parents[1] / "specs").glob("*.pgm"))]
TOKEN = r'"[^"\n]*"|\w+(?:\.\d+)?|\.+|->|<-|--|[=<>]=|_\|\|_|\S'
UNUSUAL_TOKENS = [
    "0",
    "-1",
    "1e308",
    "inf",
    "2.5",
    "...",
    "[]",
    "()",
    '""',
    "t",
    "\0",
    "`",
    "else",
    "uniform",
]


def mutate_spec(rng, texts):
    def draw_tokens():
        return re.findall(TOKEN, re.sub("#.*", "", rng.choice(texts)))

    words = draw_tokens()
    for _ in range(rng.choice([1, 1, 2, 3])):
        index, other = (
            rng.randrange(len(words) + 1),
            rng.choice([words, draw_tokens(), UNUSUAL_TOKENS]) or UNUSUAL_TOKENS,
        )
        start = rng.randrange(len(other))
        if rng.random() < 0.5:  # replacing a word mostly keeps the syntax valid
            indices = [index for index, word in enumerate(words) if word[0].isalnum()] or [0]
            index = rng.choice(indices)
            words[index : index + 1] = [
                rng.choice([word for word in other if word[0].isalnum()] or UNUSUAL_TOKENS)
            ]
        else:
            words[index : index + rng.choice([0, 1, 1, 4])] = other[
                start : start + rng.choice([0, 1, 5])
            ]
    return " ".join(words).replace(";", ";\n")


def lower_and_compute(text):
    try:
        definition = lower_text(text).definition
    except SpecError as error:
        assert error.diagnostics
        assert not re.search(r"__ANON|\$END|RSQB|LPAR|Expr\(|Template\(", str(error))
        return
    definition = unroll(definition, 3) if definition.is_temporal else definition
    variable_index, params = (
        VariableIndex(definition),
        {param.name: param.value for param in definition.params},
    )
    if variable_index.count > 1000 or any(value is None for value in params.values()):
        return
    for template in definition.templates:
        scopes = variable_index.get_scopes(template)
        assert ((scopes >= 0) & (scopes < variable_index.count)).all()
        sizes = tuple(variable_index.nodes[ref.node].size for ref in template.scope)
        if template.body and len(scopes) and len(sizes) < 12 and not list_value_refs(template):
            try:
                assert compute_table(template, variable_index, params)[0].shape[:-2] == sizes
            except (BadEvidence, TooLarge) as error:
                pytest.fail(f"the compiler accepted an invalid factor: {error}")


@pytest.mark.parametrize("seed", range(8))
def test_mutated_spec_lowers_or_raises_spec_error(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = mutate_spec(rng, SPECS if seed % 2 else INVALID_SPECS)
        print(text)
        lower_and_compute(text)


def make_doubling_consts(first, form, times):
    return f"const c0 = {first}" + "".join(
        f", c{i + 1} = " + form.format(f"c{i}") for i in range(times)
    )


@pytest.mark.parametrize(
    "text, message",
    [
        ("const c = " + "[" * 20_000 + "]" * 20_000, "nested"),
        ("const c = " + "-" * 20_000 + "1", "nested"),
        ("const c = " + "9" * 20_000, "too large"),
        ("const c[2] = " + "{0: " * 5000 + "1" + "}" * 5000, "no row"),
        ("if 1 {" * 5000 + "p(a) = ..." + "}" * 5000, "nested"),
        ("clique <a> psi = " + "(0 < " * 50 + "a" + " < 2)" * 50, "operations"),
        ("const " + ", ".join(f"c{i} = c{i + 1}" for i in range(2000)) + ", c2000 = 1", "chain"),
        (make_doubling_consts('["x"]', "[{0}, {0}]", 100) + "; p(a) = c100", "found text"),
        ("node s[40]; for u in s, v in s { edge u -- v; }", "twice"),
        (
            "node s[40]; for i in 0..39, j in i+1..39 { edge s[i] -- s[j] }"
            "for Q in cliques { clique Q psi = 2 }",
            "2,000,000 steps",
        ),
        ("node x[60]; p(a | x) = exactly(sum(1e308 * v for v in x) > 3)", "entries"),
        ("; )" * 1000, "and 80 more errors"),
    ],
    ids=range(12),
)
def test_exceeding_a_limit_is_an_error(text, message):
    assert_rejected(f"node a; {text};", message)
