"""The text of d-separation results and assertions, and the other structural queries."""

import itertools
import pickle
import subprocess
import sys

import networkx as nx
import pytest

import pgmc
from pgmc.analysis import check_assertions
from pgmc_runtime import BadEvidence

COLLIDER = "node a, b, c, d; edge a -> c <- b, c -> d;"
SIX = """
node x1, x2, x3, x4, x5, x6;
edge x1 -- x2, x1 -- x3, x2 -- x4, x3 -- x5, x2 -- x5 -- x6 -- x2;
"""
GRID = """
const N = 4; node s[N, N]; input pixel[N, N] : real;
for i in 0..N-1, j in 0..N-1 {
  clique <s[i,j]> energy = s[i,j] * pixel[i,j];
  if i+1 < N { clique <s[i,j], s[i+1,j]> energy = s[i,j] * s[i+1,j]; }
  if j+1 < N { clique <s[i,j], s[i,j+1]> energy = s[i,j] * s[i,j+1]; }
}
"""


def test_open_trail_names_activating_descendant():
    result = pgmc.parse(COLLIDER).independent("a", "b", given="d")
    assert not result and result.trail == ("a", "c", "b")
    assert str(result).splitlines() == [
        "a _||_ b | d: not implied by the graph",
        "This trail is open:",
        "  a -> c <- b",
        "    c is a collider (head-to-head) and opened by its observed descendant d",
    ]


def test_blocked_trail_names_blocker():
    result = pgmc.parse("node a, m, b; edge a <- m -> b;").independent(["a"], {"b"}, given=["m"])
    assert str(result).splitlines() == [
        "a _||_ b | m: independent",
        "Every trail is blocked:",
        "  a <- m -> b",
        "    m is tail-to-tail and observed, so it blocks",
        "Any other trail is blocked at m.",
    ]


def test_directed_trail_beats_longer_fork():
    edges = "edge a -> m1 -> m2 -> b, a <- f1 <- top -> f2 -> b;"
    spec = pgmc.parse("node a, b, m1, m2, f1, f2, top;" + edges)
    assert str(spec.independent("a", "b").trail) == "a -> m1 -> m2 -> b"
    assert str(spec.independent("b", "a").trail) == "b <- m2 <- m1 <- a"


def test_potential_activates_ancestor_collider():
    result = pgmc.parse(COLLIDER + "clique <d> psi = [1, 5];").independent("a", "b")
    assert "c is a collider (head-to-head) and opened by the potential on <d>" in str(result)


def test_many_or_long_trails_are_truncated():
    fan = pgmc.parse("node a, b, m[50]; for i in 0..49 { edge a -- m[i] -- b; }")
    result = fan.independent("a", "b", given="m")
    assert len(result.blocked) == 5 and "not shown" in str(result)
    chain = pgmc.parse("node c[3000]; for i in 1..2999 { p(c[i] | c[i-1]) = ...; }")
    result = chain.independent("c[0]", "c[2999]", given="c[1500]")
    assert len(result.blocked[0]) == 3000 and len(str(result).splitlines()) < 20
    assert "c[1500] is head-to-tail and observed, so it blocks" in str(result)


def test_inputs_are_always_observed():
    spec = pgmc.parse("""
        node a, b; input u : real;
        p(a) = bernoulli(sigmoid(u)); p(b) = bernoulli(sigmoid(2*u));
    """)
    assert spec.independent("a", "b") and spec.independent("a", "b", given="u")
    assert "input" in str(spec.independent("a", "b"))
    assert spec.separator("a", "b") == spec.blanket("a") == set()
    with pytest.raises(BadEvidence, match="'u' is an input"):
        spec.independent("a", "u")


def test_array_elements_are_valid_names():
    spec = pgmc.parse(GRID)
    assert spec.blanket("s[0, 0]") == spec.separator("s[0,0]", "s[3,3]") == {"s[0,1]", "s[1,0]"}
    assert spec.independent("s[0,0]", "s[3,3]", given=[f"s[2,{j}]" for j in range(4)])
    assert not spec.independent("s[0,0]", "s[3,3]", given=[f"s[2,{j}]" for j in range(3)])


@pytest.mark.parametrize(
    "query, message",
    [
        (("a", "bb"), "no node 'bb'; did you mean 'b'"),
        (("a", "b", ["C"]), "did you mean 'c'"),
        (("a", "b", "a"), "'a' is both queried and given"),
        ((["a", "c"], ["b", "c"]), "'c' is on both sides"),
        (([], "b"), "at least one node"),
    ],
)
def test_invalid_query_raises(query, message):
    for method in (pgmc.parse(COLLIDER).independent, pgmc.parse(COLLIDER).separator):
        with pytest.raises(BadEvidence, match=message):
            method(*query)


def test_false_assertion_reports_trail_and_line():
    text = COLLIDER + "\nassert a _||_ b;\nassert a _||_ b | d;\nassert not a _||_ d | c;"
    with pytest.raises(pgmc.SpecError) as caught:
        check_assertions(pgmc.parse(text).ir)
    opened, blocked = caught.value.diagnostics
    assert (opened.span.line, blocked.span.line) == (3, 4)
    assert "does not imply a _||_ b | d" in str(opened) and "a -> c <- b" in str(opened)
    assert "c is head-to-tail and observed, so it blocks" in str(blocked)


def test_cliques_are_generated_lazily():
    spec = pgmc.parse("""
        node n[90];
        for i in 0..89, j in 0..i-1 { if i // 3 != j // 3 { edge n[i] -- n[j]; } }
    """)  # 3 ** 30 maximal cliques
    assert [len(clique) for clique in itertools.islice(spec.maximal_cliques(), 3)] == [30] * 3
    assert next(spec.cliques()) == {"n[0]"}
    assert spec.analyse().left_out["maximal_cliques"] == "all after 20"


def test_to_networkx_type_follows_model_kind():
    directed = pgmc.parse(COLLIDER).to_networkx()
    assert directed.is_directed() and set(directed.edges) == {("a", "c"), ("b", "c"), ("c", "d")}
    assert list(directed.nodes["a"]["states"]) == [0, 1]
    field = pgmc.parse(SIX).to_networkx()
    assert not field.is_directed() and field.number_of_edges() == 7
    mixed = pgmc.parse("node a, b, c; edge a -> b -- c;").to_networkx()
    kinds = nx.get_edge_attributes(mixed, "directed")
    assert kinds == {("a", "b"): True, ("b", "c"): False, ("c", "b"): False}


def test_results_and_specs_can_be_pickled():
    spec = pgmc.parse(SIX)
    result, blanket = spec.independent("x1", "x6"), spec.blanket("x5")
    assert str(pickle.loads(pickle.dumps(result))) == str(result)
    assert repr(pickle.loads(pickle.dumps(blanket))) == "{'x2', 'x3', 'x6'}"
    assert pickle.loads(pickle.dumps(spec)).blanket("x5") == blanket


def test_results_are_independent_of_hash_seed():
    code = (
        f"import pgmc, sys; s = pgmc.parse({SIX!r}); print(s.separator('x1', 'x6'), "
        "s.independent('x1', 'x6'), 'networkx' in sys.modules, s.analyse(), s.draw().dot)"
    )
    first, second = (
        subprocess.check_output([sys.executable, "-c", code], env={"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second and b"{'x2', 'x3'}" in first and b" False " in first
