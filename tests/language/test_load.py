"""Files that a spec loads."""

import csv
import io

import numpy as np
import pytest
from language.lowering_helpers import (
    assert_close,
    assert_rejected,
    compute_weights,
    lower_params,
    lower_text,
)

from pgmc.diagnostics import Source
from pgmc.semantics import lower_source

GRAPH = """domain site = load("sites.csv"); node s[site];
    for u, v, w in load("edges.csv") { clique <s[u], s[v]> psi = 1 + w * s[u] * s[v]; }"""
EDGES = "u,v,w\nash,bay,1\ncove,bay,2.5\n"


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "sites.csv").write_text("site\nbay\nash\ncove\n")
    (tmp_path / "edges.csv").write_text(EDGES)
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        EDGES,
        "\ufeff" + EDGES.replace("\n", "\r\n"),
        EDGES.replace(",", ";"),
        "sep=;\n" + EDGES.replace(",", ";"),
        EDGES.replace(",", "\t"),
        EDGES.replace(",", " , "),
        EDGES.replace("\n", "\n\n") + ",,\n",
        EDGES.replace("\n", ",\n"),
        EDGES.replace(",", ";").replace(".", ","),
        '"u","v","w"\n"ash","bay","1"\n"cove","bay","2.5"',
        "W,note,v,u\n1,new,bay,ash\n2.5,old,bay,cove\n",
        ",u,v,w\n0,ash,bay,1.0\n1,cove,bay,2.5\n",
    ],
)
def test_edge_list_dialects_give_the_same_weights(directory, text):
    (directory / "edges.csv").write_bytes(text.encode())
    assert_close(compute_weights(GRAPH, base=directory), [np.ones((2, 2)), [[1, 3.5], [2, 7]]])


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "is empty"),
        (b"ash,bay,1\nash,cove,2\nbay,cove,1\n", "starts with data"),
        (EDGES.encode("utf-16"), "not UTF-8"),
        (b"u,v,w\nash,bay,1\nash,cove\n", "edges.csv:3: expected 3 columns"),
        (b"u,v,w\nash,bay,1\nash,,2\n", "nothing under 'v'"),
        (b"u;v;w\nash;bay;1.050\ncove;bay;950\n", "'1.050' may be a fraction or an integer"),
        (b"v,u,weight\nash,bay,1\n", "'v' may stand for 'v'"),
        (b"0,1,2\n2,3,1\n", "starts with data"),
        (b"u,v,w\nash,bay,1\nu,v,w\n", "edges.csv:3: this row repeats the header"),
        (b'u,w,v\nash,1,"ba', "edges.csv:2: a quotation mark"),
        (b"u,v,w\nash,bay,1\ncove,bay,2\nSumme,,3\n", "edges.csv:4: this is a row of totals"),
        (b"a;b,c\n1;2,3\n", "the delimiter may be"),
        (b"u,v,w\nash,bey,1\n", "no index 'bey'(.|\n)*did you mean 'bay'"),
        (b"u,v,w\nash,ash,1\n", "twice when u = 'ash', v = 'ash'"),
    ],
)
def test_invalid_edge_list_raises(directory, content, message):
    (directory / "edges.csv").write_bytes(content)
    assert_rejected(GRAPH, message, base=directory)


@pytest.mark.parametrize("text", ["Our sites\nsite\nbay\nash\n", "Our sites\n\nname\nbay\nash\n"])
def test_title_is_not_taken_as_header(directory, text):
    (directory / "sites.csv").write_text(text)
    assert_rejected(GRAPH, "title", base=directory)


def test_title_above_a_table_is_skipped_with_a_warning(directory):
    (directory / "edges.csv").write_text("Roads of 2020,,\n\n" + EDGES)
    with pytest.warns(match="edges.csv:3: the lines above"):
        assert_close(compute_weights(GRAPH, base=directory), [np.ones((2, 2)), [[1, 3.5], [2, 7]]])


@pytest.mark.parametrize(
    "text, states",
    [
        ("city,\nParis,\nRome,\nOslo,new\nBern,new\n", ("Paris", "Rome", "Oslo", "Bern")),
        ("x|y\nA|B\nC|D\n", ("A|B", "C|D")),
        ("name\na;b\nc;d\n", ("a;b", "c;d")),
        ("season,n,note\nwinter,2,x\nspring,1,y\nsummer,3,\n", ("winter", "spring", "summer")),
        ("name\n'=1+1\n'tis\n", ("=1+1", "'tis")),
    ],
)
def test_no_row_or_cell_is_lost(tmp_path, text, states):
    (tmp_path / "s.csv").write_text(text)
    assert lower_text('node a : load("s.csv");', base=tmp_path).definition.nodes[0].states == states


def test_null_marker_in_a_domain_is_reported(tmp_path):
    (tmp_path / "s.csv").write_text("a\nx\n#N/A\n")
    with pytest.warns(match="'#N/A' under 'a'"):
        lower_text('node a : load("s.csv");', base=tmp_path)


def test_load_is_confined_to_the_spec_directory(directory):
    inner = directory / "inner"
    inner.mkdir()
    (inner / "link.csv").symlink_to(directory / "sites.csv")
    for name in ("../sites.csv", "link.csv", directory / "sites.csv"):
        assert_rejected(f'node a : load("{name}");', "outside the spec's directory", base=inner)
    assert_rejected('node a : load("site.csv");', "did you mean 'sites.csv'", base=directory)


def test_source_retains_loaded_files(directory):
    source = lower_text(GRAPH, base=directory).source
    assert set(source.files) == {"sites.csv", "edges.csv"}
    moved = lower_source(Source("m.pgm", GRAPH, None, source.files), {})
    assert moved.definition.nodes[0].axes[0].states == ("bay", "ash", "cove")


@pytest.mark.parametrize(
    "cells, mode, states",
    [
        (["10", "2", "1.5"], "", (10, 2, 1.5)),
        (["10", "007"], "", ("10", "007")),
        (["10", "2"], ", text", ("10", "2")),
        (
            [" a", "", "x;y", 'q"', "two\r\nlines"],
            ", text",
            (" a", "", "x;y", 'q"', "two\r\nlines"),
        ),
    ],
)
def test_domain_states_from_csv(tmp_path, cells, mode, states):
    with open(tmp_path / "s.csv", "w", newline="") as file:
        csv.writer(file).writerows([["state"], *([cell] for cell in cells)])
    assert (
        lower_text(f'node a : load("s.csv"{mode});', base=tmp_path).definition.nodes[0].states
        == states
    )


@pytest.mark.parametrize(
    "text",
    [
        "no,yes\n0.9,0.1\n0.33,0.66\n",
        "yes,no\n0.1,0.9\n0.66,0.33\n",
        "Yes,NO\n0.1,0.9\n0.66,0.33\n",
        "b=yes,P(b=no)\n0.1,0.9\n0.66,0.33\n",
        "no,yse\n0.9,0.1\n0.33,0.66\n",
        "no;yes\n0,9;0,1\n0,33;0,66\n",
        'no,yes\n"0,9","0,1"\n"0,33","0,66"\n',
        "yes,no,a\n0.66,0.33,1\n0.1,0.9,0\n",
        "p,b,a\n0.9,no,0\n0.1,yes,0\n0.66,yes,1\n0.33,no,1\n",
        "a,no,yes\n1,0.33,0.66\n0,0.9,0.1\n",
        "b,a,p\nno,0,0.9\nyes,0,0.1\nyes,1,0.66\nno,1,0.33\n",
    ],
)
def test_table_columns_are_aligned_by_title(tmp_path, text):
    (tmp_path / "b.csv").write_text(text)
    actual = lower_params('node a; node b : {no, yes}; p(b | a) = load("b.csv");', base=tmp_path)
    assert_close(actual["p(b|a)"].value, [[0.9, 0.1], [1 / 3, 2 / 3]])


def test_npy_array_loads_in_every_position(tmp_path):
    rows = np.array([[0.25, 0.75], [0.5, 0.5]], np.float32)
    np.save(tmp_path / "t.npy", rows)
    (tmp_path / "f.csv").write_text("feature\n1\nb\n")
    actual = lower_params(
        """node s[2], a, b; input f : features; const T = load("t.npy");
        param w[f, a] = load("t.npy", "f.csv"), v[f] = {c: 3}, u = load("t.npy");
        p(b | a) = load("t.npy"); clique <a, b> energy = T;
        for i in 0..1 { each p(s[i]) = load("t.npy"); }""",
        base=tmp_path,
    )
    for name in ("u", "p(b|a)", "clique<a,b>", "p(s[i])"):
        assert_close(actual[name].value, rows)
    assert actual["w"].axes[0].states == ("1", "b", "c")
    assert_close(actual["w"].value, [*rows, [0, 0]])
    assert_close(actual["v"].value, [0, 0, 3])


@pytest.mark.parametrize(
    "text, message",
    [
        ("no,yes\n", "no rows below its header"),
        ("0.9,0.1\n0.5,0.5\n", "has 1 row of 2 cells"),
        ("no,yes\n0.9,#N/A\n0.5,0.5\n", "'#N/A' where a number belongs"),
        ("yse,nope\n0.9,0.1\n0.5,0.5\n", "'yse' may stand for 'yes'"),
        ("other,no\n0.9,0.1\n0.5,0.5\n", "'no' may stand for 'no'"),
    ],
)
def test_invalid_csv_table_raises(tmp_path, text, message):
    (tmp_path / "b.csv").write_text(text)
    assert_rejected('node a; node b : {no, yes}; p(b | a) = load("b.csv");', message, base=tmp_path)


def to_npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(
    "content, message",
    [
        (to_npy_bytes(np.array([{}, {}])), "neither real numbers nor text"),
        (to_npy_bytes(np.ones(2))[:-3], "not a complete .npy"),
        (
            to_npy_bytes(np.ones(2)).replace(b"(2,), }         ", b"(9999999999,), }"),
            "not a complete",
        ),
        (b"0.5,0.5", "not a complete .npy"),
        (to_npy_bytes([0.5, np.nan]), "cannot be nan"),
        (to_npy_bytes([0.5, 0.49]), "sums to 0.99"),
        (to_npy_bytes(np.ones(3) / 3), r"shape \[3\]"),
    ],
)
def test_invalid_npy_raises(tmp_path, content, message):
    (tmp_path / "a.npy").write_bytes(content)
    assert_rejected('node a; p(a) = load("a.npy");', message, base=tmp_path)
