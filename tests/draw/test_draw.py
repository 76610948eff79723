"""Pictures: their DOT, Graphviz output, the report, and the command."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from analysis.test_explanations import COLLIDER, GRID, SIX
from analysis.test_temporal import ROWS

import pgmc
from pgmc.cli import main
from pgmc.draw import VIEWS
from pgmc_runtime import BadEvidence, ImpossibleEvidence, codes, likelihood

needs_dot = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")

SHADED = 'fillcolor="#cbd2d9"'
RAIN = """
node rain, wet : {yes, no};
p(rain) = [0.2, 0.8];
p(wet | rain) = [[1, 0], [0.25, 0.75]];
"""
WEATHER = """
time t; node y[t] : {dry, wet}; node x[t] : {a, b};
p(y[0]) = [0.5, 0.5]; p(y[t] | y[t-1]) = [[0.9, 0.1], [0.2, 0.8]];
p(x[t] | y[t]) = [[0.7, 0.3], [0.1, 0.9]];
"""
SPECIAL_NAMES = [
    'a"b',
    "<script>x</script>",
    "&amp;",
    "&odd;",
    "\\N",
    "tail\\",
    "色泽",
    "node",
    "a--b",
    "]>",
]


def parse_edges(dot):
    """Return the attributes of each edge between two nodes."""
    return {
        (a, b): attributes for a, b, attributes in re.findall(r'"([^"]+)" -> "([^"]+)"(.*);', dot)
    }


def find_statement(dot, name):
    return re.search(rf'"{re.escape(name)}"(?! ->)( \[.*)?[;}}]', dot)[0]


@pytest.fixture
def run_draw(tmp_path, capsys):
    def run_draw(text, name, *arguments):
        (tmp_path / "model.pgm").write_text(text, encoding="utf-8")
        status = main(["draw", str(tmp_path / "model.pgm"), "-o", str(tmp_path / name), *arguments])
        return status, tmp_path / name, capsys.readouterr().err

    return run_draw


def test_each_view_has_expected_shapes_and_edges():
    spec = pgmc.parse(COLLIDER)
    assert parse_edges(spec.draw().dot) == {("a", "c"): "", ("b", "c"): "", ("c", "d"): ""}
    moral = parse_edges(spec.draw(view="moral").dot)
    assert len(moral) == 4 and all('dir="none"' in attributes for attributes in moral.values())
    assert [pair for pair, attributes in moral.items() if "dashed" in attributes] == [("a", "b")]
    assert spec.draw(view="factor").dot.count('shape="square"') == 4
    junction = spec.draw(view="junction").dot
    assert sorted(re.findall("label=<(.*?)>", junction)) == ["a, b, c", "c", "c, d"]
    with pytest.raises(ValueError, match="choose from: graph, moral"):
        spec.draw(view="tree")


def test_observed_nodes_are_shaded_and_open_trail_is_highlighted():
    dot = pgmc.parse(SIX).draw(given="x2", trail=("x1", "x6")).dot
    assert SHADED in find_statement(dot, "x2") and dot.count(SHADED) == 1
    marked = {
        frozenset(pair) for pair, attributes in parse_edges(dot).items() if "penwidth" in attributes
    }
    assert marked == set(map(frozenset, [("x1", "x3"), ("x3", "x5"), ("x5", "x6")]))
    assert "x1 _||_ x6 | x2: not implied by the graph" in dot


def test_blocking_node_has_double_border():
    dot = pgmc.parse(COLLIDER).draw(trail=("a", "b")).dot
    assert "peripheries" in find_statement(dot, "c") and dot.count("peripheries") == 1


def test_bars_show_posteriors():
    spec = pgmc.parse(RAIN)
    assert re.findall(r"[\d.]+%", spec.draw(given={"wet": "yes"}).dot) == ["50.0%", "50.0%"]
    assert re.findall(r"[\d.]+%", spec.draw(given={}).dot) == ["20.0%", "80.0%", "40.0%", "60.0%"]
    assert "%" not in spec.draw(given=["wet"]).dot
    with pytest.raises(ImpossibleEvidence):
        spec.draw(given={"rain": "yes", "wet": "no"})


def test_soft_evidence_has_bars_and_rejects_trail():
    given = {"wet": likelihood([3, 1])}
    assert "66.7%" in find_statement(pgmc.parse(RAIN).draw(given=given).dot, "wet")
    with pytest.raises(BadEvidence, match="soft"):
        pgmc.parse(COLLIDER).draw(given={"c": {0, 1}, "d": likelihood([3, 1])}, trail=("a", "b"))


def test_soft_evidence_on_array_shades_each_element():
    spec = pgmc.parse("node s[3]; for i in 0..2 { p(s[i]) = uniform; }")
    dot = spec.draw(given={"s": likelihood([[3, 1], [1, 2], [1, 4]])}).dot
    assert "75.0%" in find_statement(dot, "s[0]") and "80.0%" in find_statement(dot, "s[2]")
    assert dot.count('fillcolor="#f0f2f5"') == 3


def test_temporal_model_is_unrolled_to_evidence_length():
    spec = pgmc.parse(WEATHER)
    given = {"x": ["a", None, "b", "b"]}
    dot = spec.draw(given=given).dot
    assert "Unrolled to 4 steps" in dot and dot.count(SHADED) == 3
    expected = spec.compile().given(given).marginal("y").probs[3, 0]
    assert f"{expected:.1%}" in find_statement(dot, "y[3]")
    assert "x[6] = <b>a</b>" in spec.draw(given={"x[6]": "a"}).dot


def test_large_array_is_one_plate():
    spec = pgmc.parse(GRID, const={"N": 300})
    for view in ("graph", "moral", "factor"):
        dot = spec.draw(view=view, given=["s[3,4]"]).dot
        assert len(dot.splitlines()) < 20 and "300 × 300" in dot and "1 observed" in dot
    assert set(parse_edges(spec.draw().dot)) == {("pixel", "s"), ("s", "s")}


@needs_dot
@pytest.mark.parametrize("view", VIEWS)
def test_names_and_states_are_escaped(view, tmp_path):
    names = ["`" + name.replace("\\", "\\\\") + "`" for name in SPECIAL_NAMES]
    states = ", ".join(
        '"' + s.replace("\\", "\\\\").replace('"', '\\"') + '"' for s in SPECIAL_NAMES[:6]
    )
    text = f"node {', '.join(names)} : {{{states}}};" + "".join(f"p({n}) = uniform;" for n in names)
    for given in (None, {}):
        pgmc.parse(text).draw(tmp_path / "odd.svg", view=view, given=given)
        texts = [e.text for e in ElementTree.parse(tmp_path / "odd.svg").findall(".//{*}text")]
        count = 11 if given is not None and view != "junction" else 1
        assert all(
            texts.count(name) == (count if name in SPECIAL_NAMES[:6] else 1)
            for name in SPECIAL_NAMES
        )


@needs_dot
def test_html_report_is_self_contained(run_draw):
    text = "node `<script>`, b; edge `<script>` -> b;"
    status, path, _ = run_draw(text, "report.HTML", "--trail", "<script>", "b")
    page = path.read_text(encoding="utf-8")
    assert status == 0 and page.count("<svg") == 4 and "<script" not in page
    assert "Global Markov property" in page and "This trail is open" in page
    assert not re.search(r"\b(src|href)=|url\(|@import", page)


@needs_dot
def test_html_report_explains_omitted_view(run_draw):
    _, path, _ = run_draw(GRID, "report.html", "-D", "N=320")
    page = path.read_text(encoding="utf-8")
    assert page.count("<svg") == 3 and "Not drawn: the model has 102,400 nodes" in page


@needs_dot
@pytest.mark.parametrize("name, start", [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")])
def test_format_follows_suffix(run_draw, name, start):
    assert run_draw(RAIN, name, "--given", "wet=yes")[1].read_bytes().startswith(start)


@needs_dot
def test_repr_html_of_specs_results_pictures_and_analyses():
    spec = pgmc.parse(COLLIDER)
    assert "<svg" in spec._repr_html_() and "p(c|a,b)" in spec._repr_html_()
    html = spec.independent("a", "b", given="d")._repr_html_()
    assert "<svg" in html and "a -&gt; c &lt;- b" in html
    assert "<svg" in spec.draw(view="junction")._repr_html_()
    assert "{a, b, c}" in spec.analyse()._repr_html_()


def test_evidence_on_one_step_of_array():
    spec = pgmc.parse(ROWS)
    for values in ([0, 1], codes([0, 1])):
        dot = spec.draw(given={"b[1]": values}).dot
        assert "b[1,0] = <b>0</b>" in dot and "b[1,1] = <b>1</b>" in dot and "90.0%" in dot
        assert dot.count("rank=same") == 2


def test_missing_graphviz_fails_only_rendered_formats(run_draw, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert run_draw(COLLIDER, "a.dot")[1].read_text().startswith("digraph")
    for name in ("a.svg", "a.html"):
        status, path, err = run_draw(COLLIDER, name)
        assert status == 1 and "apt install graphviz" in err and not path.exists()
    assert "p(c|a,b)" in pgmc.parse(COLLIDER)._repr_html_()


def test_command_accepts_names_with_or_without_states(run_draw):
    status, path, err = run_draw(COLLIDER, "a.dot", "--given", "c,d")
    assert (status, err) == (0, "") and path.read_text().count(SHADED) == 2
    status, path, err = run_draw(COLLIDER, "a.dot", "--given", "c=1")
    assert status == 0 and "open tables" in err and "c = <b>1</b>" in path.read_text()
    _, path, err = run_draw(RAIN, "a.dot", "--given", "wet", "--bars")
    assert "wet is given no value" in err and "%" not in path.read_text()


@pytest.mark.parametrize("given, message", [("wett", "'wet'"), ("wet=yess", "'yes'")])
def test_command_suggests_nearest_name(run_draw, given, message):
    status, path, err = run_draw(RAIN, "a.dot", "--given", given)
    assert status == 1 and f"did you mean {message}" in err and not path.exists()


def test_bool_states_are_drawn_by_name():
    spec = pgmc.parse(RAIN.replace("{yes, no}", "bool"))
    dot = spec.draw(given={"wet": False}).dot
    assert "wet = <b>False</b>" in dot and SHADED in find_statement(dot, "wet")
    labels = re.findall(r">(False|True|[\d.]+%)<", find_statement(dot, "rain"))
    assert labels == ["False", "50.0%", "True", "50.0%"]


@pytest.mark.parametrize("name", ["weights.dot", "link.gv"])
def test_output_never_replaces_spec_or_loaded_file(name, tmp_path, run_draw):
    text = 'node a; param w[a] = load("weights.csv"); clique <a> energy = w[a];'
    (tmp_path / "weights.csv").write_text(weights := "u,v\n1,2\n")
    (tmp_path / "weights.dot").symlink_to("weights.csv")
    (tmp_path / "link.gv").symlink_to("model.pgm")
    status, path, err = run_draw(text, name)
    assert status == 1 and name in err
    with pytest.raises(FileExistsError):
        pgmc.read(tmp_path / "model.pgm").draw(path)
    assert path.read_text() in (text, weights)


def test_output_never_replaces_model_file(tmp_path):
    pgmc.parse(RAIN).write(tmp_path / "rain.bif")
    (tmp_path / "rain.dot").hardlink_to(tmp_path / "rain.bif")
    with pytest.raises(FileExistsError):
        pgmc.read(tmp_path / "rain.bif").draw().save(tmp_path / "rain.dot")


def test_unknown_suffix_is_usage_error(run_draw):
    with pytest.raises(SystemExit, match="2"):
        run_draw(RAIN, "a.bmp")
