"""`analyse`, and the `analyse` and `independent` commands."""

import json

import pytest
from analysis.test_explanations import COLLIDER, GRID, SIX

import pgmc
from pgmc.cli import main
from pgmc_runtime import BadEvidence, TooLarge


@pytest.fixture
def run_command(tmp_path, capsys):
    def run_command(command, text, *arguments):
        (tmp_path / "model.pgm").write_text(text, encoding="utf-8")
        status = main([command, str(tmp_path / "model.pgm"), *arguments])
        return status, *capsys.readouterr()

    return run_command


@pytest.mark.parametrize(
    "text, formula, latex",
    [
        (
            "node a, b, c; edge a -> c <- b;",
            "p(a) p(b) p(c|a,b)",
            r"p(a) \, p(b) \, p(c \mid a, b)",
        ),
        (
            "node x1, x2, x3; edge x1 -- x2 -- x3;",
            "1/Z psi(x1,x2) psi(x2,x3)",
            r"\frac{1}{Z} \, \psi(x_{1}, x_{2}) \, \psi(x_{2}, x_{3})",
        ),
        (
            "node `50% off`, my_node; input u : real; edge `50% off` -> my_node;"
            "clique <my_node> energy = u * my_node;",
            "1/Z p(`50% off`) p(my_node|`50% off`) psi(my_node;u)",
            r"\frac{1}{Z} \, p(\text{50\% off}) \, p(\mathrm{my\_node} \mid \text{50\% off}) \, "
            r"\psi(\mathrm{my\_node};u)",
        ),
    ],
)
def test_factorisation_text_and_latex(text, formula, latex):
    analysis = pgmc.parse(text).analyse()
    assert (analysis.factorisation, analysis.latex) == (formula, latex)


def test_small_model_is_not_truncated(run_command):
    status, out, _ = run_command("analyse", SIX, "--json")
    report = json.loads(out)
    assert status == 0 and report["left_out"] == {} and report["kind"] == "undirected"
    assert len(report["cliques"]) == 8 and ["x2", "x5", "x6"] in report["maximal_cliques"]
    assert len(report["local_markov"]) == len(report["elimination"]) == 6
    assert len(report["pairwise_markov"]) == 15 - 7
    assert len(report["global_markov"]) == len(report["junction_tree"]["separators"]) == 3
    assert report["treewidth_bound"] == 2
    _, out, _ = run_command("analyse", SIX)
    assert "x1 _||_ x4, x5, x6 | x2, x3" in out and "left out" not in out


def test_costs_cover_general_plan_and_declared_queries(run_command):
    text = """
        node c[30] : 1..10; for i in 1..29 { p(c[i] | c[i-1]) = uniform; } p(c[0]) = uniform;
        query c[1] | c[0];
    """
    general, query = pgmc.parse(text).analyse().costs
    assert (general.query, query.query) == (None, "c[1] | c[0]")
    assert general.largest_table == 100 and general.operations >= 2900
    assert query.operations <= 100 and query.memory < general.memory
    assert "query c[1] | c[0]: " in run_command("analyse", text)[1]
    (unknown,) = pgmc.parse("node a : ...;").analyse().costs
    assert unknown.operations is None and "until a has its states" in unknown.why_unknown


def test_noisy_or_has_high_treewidth_but_cheap_plan():
    analysis = pgmc.parse("""
        node c[60], e; p(e | c[i] for i in 0..59) = noisy_or(c[i]: 0.5 for i in 0..59);
    """).analyse()
    assert analysis.treewidth_bound == 60 and analysis.costs[0].largest_table <= 8


def test_truncated_lists_report_omissions(run_command):
    _, out, _ = run_command("analyse", SIX, "--most", "2")
    assert "x1 _||_ x4, x5 and 1 more | x2, x3" in out
    assert "left out: 6 of 8" in out and "left out: all after 2" in out


def test_large_mrf_is_summarised():
    spec = pgmc.parse(GRID, const={"N": 330})
    analysis = spec.analyse()
    assert analysis.factorisation == (
        "1/Z prod[i,j] psi(s[i,j];pixel[i,j]) prod[i,j] psi(s[i,j],s[i+1,j]) "
        "prod[i,j] psi(s[i,j],s[i,j+1])"
    )
    assert analysis.local_markov[0].given == ("s[0,1]", "s[1,0]")
    assert analysis.junction_tree is None and "108,900" in analysis.left_out["junction_tree"]
    assert len(str(analysis)) < 20_000
    with pytest.raises(TooLarge, match="108,900 nodes"):
        spec.junction_tree()


@pytest.mark.parametrize("text", ["node a;", "node a, b;", "node a, b : ...; edge a -> b;"])
def test_minimal_models_are_analysed(run_command, text):
    status, out, _ = run_command("analyse", text)
    assert status == 0 and "treewidth: at most" in out


def test_bool_nodes_and_axes_are_printed(run_command):
    text = "node a, s[bool] : bool; for b in bool { p(s[b] | a) = ...; }"
    spec = pgmc.parse(text)
    assert spec.analyse().factorisation == "p(a) p(s[False]|a) p(s[True]|a)"
    assert str(spec.independent("s[False]", "s[True]").trail) == "s[False] <- a -> s[True]"
    assert list(map(repr, spec.to_networkx().nodes["a"]["states"])) == ["False", "True"]
    assert "{a, s[True]}" in run_command("analyse", text)[1]


def test_independent_command(run_command):
    status, out, _ = run_command("independent", COLLIDER, "a", "b", "--given", "d")
    assert status == 0 and "opened by its observed descendant d" in out
    _, out, _ = run_command("independent", COLLIDER, "a,b", "d", "--given", "c", "--json")
    report = json.loads(out)
    assert report["independent"] and report["left"] == ["a", "b"] and report["trail"] is None
    assert report["blocked"][0]["steps"][0]["role"] == "head-to-tail"
    status, out, err = run_command("independent", COLLIDER, "a", "bb")
    assert (status, out) == (1, "") and "did you mean 'b'?" in err
    assert "alone: --given d" in run_command("independent", COLLIDER, "a", "b", "--given", "d=1")[2]


def test_repeated_queries_accept_arrays_elements_and_inputs():
    spec = pgmc.parse(GRID)
    for _ in range(3):
        assert spec.independent("s[0,0]", "s[3,3]", ["s[0,1]", "s[1, 0]"])
        assert spec.independent("s[0,0]", "s[3,3]", ["s[0,1]", "s[1,0]", "pixel"])
        assert not spec.independent("s[0,0]", "s[3,3]", ["s[0,1]", "pixel"])
    for query in [("s[0,0]", "s"), (["s[0,0]", "pixel"], "s[3,3]")]:
        with pytest.raises(BadEvidence):
            spec.independent(*query)


def test_commas_inside_names_are_not_separators(run_command):
    _, out, _ = run_command(
        "independent", GRID, "s[0,0]", "s[3,3], s[2,2]", "--given", "s[0,1],s[1,0]"
    )
    assert out.startswith("s[0,0] _||_ s[3,3], s[2,2] | s[0,1], s[1,0]: independent")
    _, out, _ = run_command("independent", "node `a, b`, `c,d`, e;", "a, b", "`c,d`,e")
    assert out.startswith("`a, b` _||_ `c,d`, e: independent")
