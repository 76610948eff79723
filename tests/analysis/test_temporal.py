"""Structural queries on temporal models hold for any sequence length."""

import random

import pytest

import pgmc
from pgmc.ir import IR
from pgmc.structure import Structure
from pgmc_engine.definition import Definition, FactorTemplate, Ref, Steps
from pgmc_runtime import BadEvidence, TooLarge
from pgmc_runtime.nodes import Domain, Node

HMM = "time t; node y[t], x[t]; p(y[0]) = ...; p(y[t] | y[t-1]) = ...; p(x[t] | y[t]) = ...;"
ROWS = """
    time t; node b[t, 2];
    for i in 0..1 { p(b[0,i]) = uniform; p(b[t,i] | b[t-1,i]) = [[0.9, 0.1], [0.2, 0.8]]; }
"""


def test_hmm_queries_hold_for_any_length():
    spec = pgmc.parse(HMM)
    assert spec.independent("y[2]", "y[40]", given="y[3]")
    assert spec.independent("x[1]", "x[3]", given="y")
    result = spec.independent("x[1]", "x[3]", given="x[2]")
    assert str(result.trail) == "x[1] <- y[1] -> y[2] -> y[3] -> x[3]"
    assert result.steps == 4 and "unrolled to 4 steps" in str(result)
    assert spec.blanket("y[7]") == {"y[6]", "y[8]", "x[7]"}
    assert spec.blanket("y[7]", steps=8) == {"y[6]", "x[7]"}
    assert spec.separator("x[0]", "x[9]") == {"y[0]"}
    assert spec.analyse().factorisation == "p(y[0]) prod[t] p(y[t]|y[t-1]) prod[t] p(x[t]|y[t])"


def test_trail_opens_after_last_named_step():
    spec = pgmc.parse("""
        time t; node a[t], b[t], c[t], d[t], x[t];
        p(a[t]) = ...; p(b[t]) = ...;
        p(c[0]) = ...; p(c[t] | a[t-1], b[t-1]) = ...;
        p(d[0]) = ...; p(d[t] | c[t-1]) = ...;
        p(x[0]) = ...; p(x[t] | d[t-1]) = ...;
    """)
    assert spec.independent("a[5]", "b[5]")
    assert spec.independent("a[5]", "b[5]", given="x", steps=8)
    assert "observed descendant x[8]" in str(spec.independent("a[5]", "b[5]", given="x"))


def test_wide_slice_is_unrolled_minimally():
    spec = pgmc.parse("""
        time t; node s[t, 3000];
        for i in 0..2999 { clique <s[t-1,i], s[t,i]> psi = ...; }
    """)
    result = spec.independent("s[0,7]", "s[2,7]", given="s[1,7]")
    assert result and result.steps == 3


def test_analyse_covers_steps_in_declared_queries():
    spec = pgmc.parse(HMM + "query y[5] | x;")
    assert spec.analyse().steps == 6 and spec.analyse().costs[1].operations > 0
    assert "outside y" in spec.analyse(steps=2).costs[1].why_unknown


def test_costs_are_per_step():
    text = "time t; node y[t] : 1..10; node x[t] : 1..50; p(y[0]) = ...; p(x[t] | y[t]) = ...;"
    spec = pgmc.parse(text + "p(y[t] | y[t-1]) = ...; query y[2] | x; query x | y;")
    general, smoothing, emitting = spec.analyse().costs
    assert spec.analyse(steps=40).costs[0] == general
    assert general.operations == smoothing.operations == 110 and general.largest_table == 100
    assert emitting.operations != 110 and "for each step" in str(spec.analyse())
    switching = pgmc.parse(text + "node k : 1..3; p(y[t] | y[t-1], k) = ...; query y | x, k;")
    latent, observed = switching.analyse().costs
    assert latent.operations == 3 * observed.operations == 330


def test_step_cost_needs_no_feature_vocabulary():
    spec = pgmc.parse("""
        time t; node y[t]; input f[t] : features; param w[f, y] = ...;
        clique <y[t]> energy = -w[f[t], y[t]]; clique <y[t-1], y[t]> psi = ...;
    """)
    assert spec.analyse().costs[0].operations == 6


def test_array_step_names_all_elements():
    spec = pgmc.parse(ROWS)
    assert spec.independent("b[0]", "b[2,1]", given="b[1]")
    assert spec.blanket("b[1]") == {"b[0,0]", "b[0,1]", "b[2,0]", "b[2,1]"}


def test_unbounded_blanket_requires_steps():
    spec = pgmc.parse("time t; node k, x[t]; p(x[t] | k) = ...;")
    with pytest.raises(BadEvidence, match="grows with the sequence"):
        spec.blanket("k")
    assert spec.blanket("k", steps=2) == {"x[0]", "x[1]"}


@pytest.mark.parametrize(
    "name, steps, error, message",
    [
        ("y[-1]", None, BadEvidence, "needs a step number from 0"),
        ("y[t]", None, BadEvidence, "needs a step"),
        ("y[5]", 5, BadEvidence, "needs at least 6"),
        ("yy[5]", None, BadEvidence, "did you mean 'y'"),
        ("y[999999999]", None, TooLarge, "limit"),
    ],
)
def test_invalid_step_raises(name, steps, error, message):
    with pytest.raises(error, match=message):
        pgmc.parse(HMM).independent("x[0]", name, steps=steps)


def make_random_model(rng):
    """Return a model with sparse edges of lag 1 or 2, whose trails span many steps."""
    names = [f"v{i}" for i in range(rng.randint(2, 6))]
    templates = []
    for child in names:
        parent_names = rng.sample(names, rng.choice((0, 1, 1, 2)))
        parents = [Ref(name, lag=rng.choice((1, 1, 2))) for name in parent_names]
        if rng.random() < 0.15:
            parents.append(Ref("static"))
        kind = "p" if rng.random() < 0.85 else "psi"
        first = max((parent.lag or 0 for parent in parents), default=0)
        templates.append(
            FactorTemplate(child, kind, (*parents, Ref(child, lag=0)), None, (), Steps(first))
        )
    nodes = [Node(name, Domain((0, 1)), is_temporal=True) for name in names]
    definition = Definition((*nodes, Node("static", Domain((0, 1)))), (), tuple(templates))
    return names, Structure(IR("random", definition))


def test_results_match_long_unrolling():
    late_trail_count = 0
    for seed in range(250):
        rng = random.Random(seed)
        names, spec = make_random_model(rng)
        for _ in range(4):
            sequences = rng.sample(names, rng.choice((0, 1)))
            elements = [f"{name}[{t}]" for name in names if name not in sequences for t in range(4)]
            left, right, *given = rng.sample([*elements, "static"], rng.randint(2, 5))
            query = (left, right, given + sequences)
            result = spec.independent(*query)
            assert result == spec.independent(*query, steps=70)
            late_trail_count += bool(spec.independent(*query, steps=4)) and not result
        actual, longer = spec.separator(*query), spec.separator(*query, steps=70)
        assert actual is longer is None or len(actual) == len(longer)
    assert late_trail_count > 10
