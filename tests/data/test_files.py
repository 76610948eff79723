"""Each dialect of a file gives the clean file's results, or an error that names the cause."""

import gzip
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pgmc
from pgmc.data import open_data, predict
from pgmc.tabular import csv_file
from pgmc_runtime import BadEvidence, ImpossibleEvidence

MODEL = pgmc.parse("""
    node label : {ham, spam};
    node link;
    node flag : {true, false};
    node size : real;
    node n : count;
    param mu[label] = [0.5, 2];
    p(label) = [0.6, 0.4];
    p(link | label) = [[0.8, 0.2], [0.3, 0.7]];
    p(flag | label, link) = {*, 0: [0.1, 0.9]; ham, 1: [0, 1]; spam, 1: [0, 1]};
    p(size | label) = normal(mu[label], 1);
    p(n | label) = poisson(mu[label]);
""").compile()

CLEAN = "id,link,flag,size,n\na,0,true,0.25,1\nb,1,false,,3\nc,,false,1.5,\n"
CELLS = {
    "link": [0, 1, None],
    "flag": ["true", "false", "false"],
    "size": [0.25, None, 1.5],
    "n": [1, 3, None],
}
EXPECTED = MODEL.given_rows(CELLS).marginal("label")["spam"]


@pytest.fixture
def write_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(content, name="d.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


VARIANTS = {
    "clean": CLEAN,
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "gzipped": gzip.compress(CLEAN.encode()),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": CLEAN.replace("0.25", '"0,25"').replace("1.5", '"1,5"'),
    "blank rows": "\n" + CLEAN.replace("\nb", "\n\n  \n,,,,\nb") + ",,,,\n\n",
    "title": "Mail, May\n\n" + CLEAN,
    "padded title": "\ufeffsize,,,,\n,,,,\n" + CLEAN,
    "spaces": CLEAN.replace(",", " , "),
    "space before quotes": CLEAN.replace(",true", ', "true"'),
    "capitals": CLEAN.replace("true", "TRUE").replace("link", "Link").replace("id", "ID"),
    "floats": CLEAN.replace("b,1", "b,1.0").replace(",3", ",3.0"),
    "truth for numbers": CLEAN.replace("b,1", "b,TRUE"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "row labels": "".join(f"{i or ''},{row}\n" for i, row in enumerate(CLEAN.split())),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "single spaces": CLEAN.replace(",", " "),
    "aligned": CLEAN.replace(",,", ',"",').replace(",\n", ',""\n').replace(",", "   "),
    "all quoted": "".join('"' + row.replace(",", '","') + '"\n' for row in CLEAN.split()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_dialect_variant_gives_the_clean_result(write_file, variant):
    with pytest.warns(match="lines above") if "title" in variant else nullcontext():
        scores = predict(MODEL, write_file(VARIANTS[variant]), "label", keep=["id"])
    np.testing.assert_allclose(scores["label=spam"], EXPECTED)
    assert list(scores["id"]) == ["a", "b", "c"]


@pytest.mark.parametrize(
    "content, message",
    [
        (CLEAN.replace("link", "lnik"), "d.csv:1: the column 'lnik' .* did you mean 'link'"),
        (CLEAN.replace("size", "link"), "d.csv:1: two columns hold link"),
        (CLEAN.replace("size", ""), "column 4 has values but no name"),
        (CLEAN.replace("id", "key"), "there is no column 'id'"),
        (CLEAN + "d,0,flase,,\n", "d.csv:5: flag has no state 'flase'; did you mean 'false'"),
        (CLEAN + '\n"d\n\nd",0,,,\n \ne,2,,,\n', "d.csv:10: link has no state '2'"),
        (CLEAN + "d,?,,,\n", r"(?s)d.csv:5: .*--missing '\?'"),
        (CLEAN + "d,0,,nan,\n", "(?s)d.csv:5: size must be a finite number.*--missing"),
        (CLEAN + "d,0,,,-1\ne,7,,,\n", "d.csv:5: n must be a count"),
        (CLEAN + 'd,0,,"1,234",\n', "(?s)d.csv:5: .*--decimal"),
        (CLEAN.replace(",", ";") + "d;0;;;1.000\n", "(?s)d.csv:5: .*--decimal"),
        (CLEAN + "d,0,true\n", "d.csv:5: expected 5 columns, found 3"),
        ('link,id\n0,"a\n1,b\n0,c\n', "d.csv:2: a quotation mark"),
        ('id\tlink\n"\t0\nb\t1\n"\t0\n', "d.csv:2: a quotation mark"),
        (CLEAN.encode("utf-16"), "d.csv:1: this is not UTF-8"),
        (CLEAN.encode() + b"a,0,,,\n" * 99 + b"caf\xe9,0,,,\n", "d.csv:104: this is not UTF-8"),
        (gzip.compress(CLEAN.encode() + b"a,0,,,\n" * 9999)[:-20], "damaged gzip"),
        (CLEAN + "a" * (1 << 24) + ",0,,,\n", "a line has over"),
        (CLEAN + 'd,0,,,"1', "d.csv:5: a quotation mark"),
        (CLEAN + CLEAN, "d.csv:5: this row repeats the header"),
        (CLEAN + "\ufeff" + CLEAN, "d.csv:5: this row repeats the header"),
        (CLEAN + "d,0,,#N/A,\n", "(?s)d.csv:5: size must be a finite number.*--missing '#N/A'"),
        (CLEAN + "d,0,,1_0,\n", "d.csv:5: size must be a finite number"),
        (CLEAN + 'd,"1,000",,,\n', "(?s)d.csv:5: link has '1,000'.*--decimal"),
        ("id;size\na;950\nb;1.050\n", "(?s)d.csv:3: size has '1.050'.*--decimal"),
        ("id\tsize\na\t950\nb\t1.050\n", "(?s)d.csv:3: size has '1.050'.*--decimal"),
        ('id,size\na,"0,5"\nb,1.050\n', "(?s)d.csv:3: size has '1.050'.*--decimal"),
        (b"PK\x03\x04", "workbook"),
        ("\n", "is empty"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_error_names_the_line_and_cause(write_file, content, message):
    with pytest.raises(BadEvidence, match=message):
        predict(MODEL, write_file(content), "label", keep="id")


def test_missing_and_decimal_options(write_file):
    content = CLEAN.replace(",,", ",?,").replace("1.5,", '"1,500",NA').replace("0.25", '"0,25"')
    scores = predict(
        MODEL, write_file(content), "label", ignore="id", missing=["?", "NA"], decimal=","
    )
    np.testing.assert_allclose(scores["label=spam"], EXPECTED)


def test_row_of_missing_values_is_kept_with_a_warning(write_file):
    for content in ("link,flag\n0,\n,\n1,\n", "link\n0\n\n1\n\n\n", 'link\n0\n""\n1\n'):
        with pytest.warns(match="d.csv:3: this row has no values"):
            scores = predict(MODEL, write_file(content), "label")["label=spam"]
        np.testing.assert_allclose(scores, [0.2, 0.4, 0.7])


def test_file_without_rows_gives_a_header(write_file, tmp_path):
    with pytest.warns(match="no rows"):
        predict(MODEL, write_file("id,link,size"), "label", "out.csv", keep="id")
    assert (tmp_path / "out.csv").read_text() == "id,label=ham,label=spam\n"


@pytest.mark.parametrize("name", ["d.parquet", "d.parquet.gz"])
def test_parquet_column_types(write_file, name):
    frame = pd.DataFrame(CELLS, index=[7, 3, 5]).astype({"size": "float32"})
    for flag in (frame["flag"], frame["flag"] == "true", frame["flag"].astype("category")):
        content = frame.assign(flag=flag, label=None).to_parquet()
        path = write_file(gzip.compress(content) if "gz" in name else content, name)
        np.testing.assert_allclose(predict(MODEL, path, "label")["label=spam"], EXPECTED)
    with pytest.raises(BadEvidence, match="row 2: link has no state 2"):
        predict(MODEL, write_file(frame.assign(link=[0, 2, 1]).to_parquet(), name), "label")
    with pytest.raises(BadEvidence, match="cannot read"):
        predict(MODEL, write_file(content[:-9], name), "label")


def test_error_in_a_later_block_has_its_line_and_leaves_no_output(
    write_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(csv_file, "BLOCK_LENGTH", 100)
    path = write_file("link,flag\n" + "0,true\n\n" * 300 + "1,true\n" + "0,x\n" * 99)
    with pytest.raises(BadEvidence, match="d.csv:603: flag"):
        predict(MODEL, path, "label", "out.csv")
    with pytest.raises(ImpossibleEvidence, match="d.csv:602: "):
        predict(MODEL, path, "label", "out.csv", missing="x")
    assert [file.name for file in tmp_path.iterdir()] == ["d.csv"]
    with pytest.warns(match="100 rows"):
        predict(MODEL, path, "n", "out.csv", on_error="nan")
    assert pd.read_csv("out.csv")["n.mean"].isna().tolist() == [False] * 300 + [True] * 100


def test_whitespace_line_in_a_later_block_loses_no_row(write_file, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_LENGTH", 100)
    rows = "".join(f"{i},0\n" + "  \n" * (i in (300, 350)) for i in range(400))
    for content in ("id,link\n" + rows, gzip.compress(f"id,link\n{rows}".encode())):
        scores = predict(MODEL, write_file(content), "label", keep="id")
        assert list(map(int, scores["id"])) == list(range(400))


def test_parquet_output_keeps_one_type_when_rows_fail(write_file, monkeypatch):
    monkeypatch.setattr(csv_file, "BLOCK_LENGTH", 100)
    path = write_file("flag\n" + "x\n" * 200 + "true\n" * 200)
    with pytest.warns(match="200 rows"):
        predict(MODEL, path, ["link", "label"], "out.parquet", best=True, on_error="nan")
    assert pq.read_table("out.parquet").to_pydict() == {
        "link": [None] * 200 + [0] * 200,
        "label": [None] * 200 + ["ham"] * 200,
    }


def test_arrays_vectors_and_features(write_file):
    model = pgmc.parse("""
        node c, s[2, 2];
        input v : real[2];
        input f : features;
        param w[f, c] = {"cap": [0, 1]; "a b": [0.5, 0]};
        clique <c> energy = -w[f, c] - c * (v[0] - 2 * v[1]);
        for i in 0..1, j in 0..1 { clique <c, s[i,j]> energy = -(i + 2*j + 1) * c * s[i,j] / 4; }
    """).compile()
    cells = {
        "s": [[[None, 1], [0, None]], [[None, 0], [None, None]]],
        "v": [[0.5, 1.0], [2.0, 0.0]],
        "f": [{"cap": 1.0, "new": 1.0}, {"a b": 2.0}],
    }
    expected = model.given_rows(cells).marginal("c")[1]
    content = 's[0,1],"s[1,0]",v[1],v[0],f\n1,0,1,0.5,cap new\n0,,0,2,"{""a b"": 2}"\n'
    pq.write_table(pa.table(cells), "d.parquet")
    for path in (write_file(content), "d.parquet"):
        np.testing.assert_allclose(predict(model, path, "c")["c=1"], expected)
    assert list(predict(model, "d.csv", "s"))[:3] == ["s[0,0]=0", "s[0,0]=1", "s[0,1]=0"]
    assert 0 < predict(model, "d.csv", "s[0,1]")["s[0,1]=1"][0] < 1
    with pytest.raises(BadEvidence, match="to be predicted"):
        predict(model, "d.parquet", "s[0,1]")
    with pytest.raises(BadEvidence, match=r"no column v\[1\]"):
        predict(model, write_file("v[0],f\n1,cap\n"), "c")
    with pytest.raises(BadEvidence, match=r"the columns of s are s\[0,0\]"):
        predict(model, write_file("s[2,0],f\n1,cap\n"), "c")


def test_open_domains_are_counted_as_written(write_file):
    definition = pgmc.parse("node w[2] : ...; input f : features; node k;").ir.definition
    cells = {"w[0]": ["NA", "01", None], "w[1]": ["The", "NA", "?"], "f": [["a", "b"], ["a"], []]}
    expected = {"w": {"NA": 2, "01": 1, "The": 1}, "f": {"a": 2, "b": 1}}
    for source in (
        write_file("w[0],w[1],f\nNA,The,a b\n01, NA ,a\n,?,\n"),
        cells,
        pd.DataFrame(cells),
    ):
        data = open_data(source, definition, missing=["?"])
        assert data.count_values(["w", "f"]) == expected


def test_else_state_disables_loose_matching(write_file):
    model = pgmc.parse("""
        domain words = {the, cat} else "<unk>";
        node w : words; node c;
        p(w) = uniform; p(c | w) = [[0.9, 0.1], [0.8, 0.2], [0.7, 0.3]];
    """).compile()
    scores = predict(model, write_file("w\nthe\nThe\n cat\n"), "c")
    np.testing.assert_allclose(scores["c=1"], [0.1, 0.3, 0.2])
