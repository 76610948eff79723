"""Scoring gives each row the result that the model gives for that case alone."""

import lzma
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

import pgmc
from pgmc.data import open_data, parquet, predict, scoring
from pgmc.data.scoring import Scorer
from pgmc.tabular import csv_file
from pgmc_runtime import BadEvidence, ImpossibleEvidence

PAIR = "node a : {x, y}; node b; p(a) = [0.5, 0.5]; p(b | a) = [[0.75, 0.25], [0.25, 0.75]];"
CHAIN = """
    time t;
    node kind;
    node y[t] : {rain, sun};
    node x[t] : {"#", "\\"", "a,b", never};
    p(kind) = [0.3, 0.7];
    p(y[0]) = [0.6, 0.4];
    p(y[t] | y[t-1], kind) = [[[0.9, 0.1], [0.5, 0.5]], [[0.2, 0.8], [0.6, 0.4]]];
    p(x[t] | y[t]) = [[0.1, 0.4, 0.5, 0], [0.6, 0.3, 0.1, 0]];
"""


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(csv_file, "BLOCK_LENGTH", 50)
    monkeypatch.setattr(parquet, "_BATCH_CELL_COUNT", 1)
    monkeypatch.setattr(scoring, "MAX_CHUNK_ROWS", 30)


@pytest.fixture(scope="module")
def chain():
    return pgmc.parse(CHAIN).compile()


def make_steps(seed, order):
    """Sequences of unequal lengths: one after another, overlapping a little, or interleaved."""
    random = np.random.default_rng(seed)
    keys = np.repeat(random.permutation(12), random.integers(1, 25, 12))
    keys = keys[np.argsort(np.arange(len(keys)) + random.random(len(keys)) * order)]
    tokens = random.choice(["#", '"', "a,b", None], len(keys))
    return pd.DataFrame({"key": [f"k{key}" for key in keys], "x": tokens, "y": "rain"})


def query_each_sequence(chain, frame, query):
    results = np.empty(len(frame), object)
    for rows in frame.groupby("key").indices.values():
        results[rows] = query(chain.given(x=list(frame["x"][rows])))
    return results.tolist()


def test_frame_input_gives_frame_output():
    spec, cells = pgmc.parse(PAIR), {"a": ["x", "x", "y"], "b": [0, 1, None]}
    scores = predict(spec, pd.DataFrame(cells, index=[5, 5, 2]), "a", keep="a")
    assert list(scores) == ["a", "a=x", "a=y"] and list(scores.index) == [5, 5, 2]
    assert list(scores["a=y"]) == pytest.approx([0.25, 0.75, 0.5])
    scores = predict(spec, pl.DataFrame(cells), "a", keep="a", best=True)
    assert scores.to_dict(as_series=False) == {"a_given": ["x", "x", "y"], "a": ["x", "y", "x"]}
    assert list(predict(spec, [{"a": "x"}, {"a": "y"}], "a")["a=y"]) == [0.5, 0.5]
    predict(spec, pd.DataFrame(cells), "a", "out.parquet", keep="b")
    assert list(pd.read_parquet("out.parquet")["a=y"]) == pytest.approx([0.25, 0.75, 0.5])


def test_scorer_and_chunk_can_be_pickled(tmp_path):
    (tmp_path / "d.csv").write_text("a,b\nx,1\n")
    model = pgmc.parse(PAIR).compile()
    (chunk,) = open_data("d.csv", model.definition, hidden=["a"], keep=["a"]).iter_chunks(
        model.definition
    )
    scorer, chunk = pickle.loads(pickle.dumps((Scorer(model, ["a"]), chunk)))
    assert scorer(chunk)["a=y"] == pytest.approx([0.75])


@pytest.mark.parametrize("order", [0, 3, 1000])
@pytest.mark.parametrize("kind", ["csv", "parquet", "frame"])
def test_sequences_stay_whole_and_rows_keep_their_order(chain, kind, order):
    frame = make_steps(order, order)
    frame.to_csv("d.csv", index=False)
    frame.to_parquet("d.parquet")
    source = frame if kind == "frame" else f"d.{kind}"
    scores = predict(chain, source, ["y", "kind"], by="key")
    assert list(scores["key"]) == list(frame["key"])
    for column, query in [
        ("y=sun", lambda c: c.marginal("y")["sun"]),
        ("kind=1", get_kind_posterior),
    ]:
        np.testing.assert_allclose(scores[column], query_each_sequence(chain, frame, query))
    filtered = predict(chain, source, "y", by="key", filtered=True)["y=sun"]
    np.testing.assert_allclose(
        filtered, query_each_sequence(chain, frame, lambda c: c.filtered("y")["sun"])
    )
    best = predict(chain, source, ["y", "kind"], by="key", best=True)["y"]
    assert list(best) == query_each_sequence(chain, frame, lambda c: c.best("y", "kind")["y"])


def get_kind_posterior(case):
    return case.marginal("kind")[1]


@pytest.mark.parametrize("order", [0, 1000])
def test_chunks_stay_small_in_any_order(chain, order):
    (frame := make_steps(0, order)).to_csv("d.csv", index=False)
    chunks = open_data("d.csv", chain.definition, by="key").iter_chunks(
        chain.definition, max_rows=10
    )
    records = [chunk.records for chunk in chunks]
    assert sorted(np.concatenate(records)) == list(range(2, len(frame) + 2))  # line numbers
    assert max(map(len, records)) < len(frame) / 2


def test_without_by_there_is_one_sequence(chain):
    frame = make_steps(0, 0).assign(key="k")
    frame.to_csv("d.csv", index=False)
    expected = query_each_sequence(chain, frame, lambda case: case.marginal("y")["sun"])
    for source in ("d.csv", frame):
        np.testing.assert_allclose(predict(chain, source, "y", ignore="key")["y=sun"], expected)


@pytest.mark.parametrize("separator", ["\n", "\n\n\n", " \n", "\t\n"])
@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_token_file_splits_sequences_at_blank_lines(chain, tmp_path, columns, separator):
    frame = make_steps(1, 0).fillna("#")
    lines = frame[columns].agg("\t".join, axis=1) + "\n"
    sentences = ["".join(part) for _, part in lines.groupby(frame["key"], sort=False)]
    (tmp_path / "d.txt").write_text(
        "\ufeff\n" + separator.join(sentences) + separator, "utf-8", newline="\r\n"
    )
    scores = predict(chain, "d.txt", "y", columns=columns, keep="x")
    assert list(scores["x"]) == list(frame["x"])
    assert list(scores["sequence"]) == list(pd.factorize(frame["key"])[0])
    np.testing.assert_allclose(
        scores["y=sun"], query_each_sequence(chain, frame, lambda case: case.marginal("y")["sun"])
    )


@pytest.mark.parametrize(
    "content, options, message",
    [
        ("x,y\n#,rain\n\n#,sun\n", {}, "(?s)d.csv:3: this blank line.*--columns x,y"),
        ("key,x\na,#\n,#\n", {"by": "key"}, "d.csv:3: key is empty"),
        ("key,x\na,#\nb,#\na,#\nb,never\n", {"by": "key"}, "d.csv:5: "),
        ("#\train\n\n \n#\tsun\nnevr\tsun\n", {"columns": "x,y"}, "d.csv:5: .*'never'"),
        ("#\train\n#\n", {"columns": "x,y"}, "d.csv:2: expected 2 columns"),
        ("#\train\nx\tsun\n", {}, "--columns"),
        ("key,kind,x\na,0,#\nb,0,#\nb,1,#\n", {"by": "key"}, "d.csv:[34]: .*kind"),
    ],
)
def test_sequence_error_names_the_line(chain, tmp_path, content, options, message):
    (tmp_path / "d.csv").write_text(content)
    with pytest.raises((BadEvidence, ImpossibleEvidence), match=message):
        predict(chain, "d.csv", "y", **options)


def test_quoted_empty_cell_is_a_step(chain, tmp_path):
    (tmp_path / "d.csv").write_text('x\n#\n""\n#\n\n')
    with pytest.warns(match="d.csv:3: this row has no values"):
        scores = predict(chain, "d.csv", "y")["y=sun"]
    np.testing.assert_allclose(scores, chain.given(x=["#", None, "#"]).marginal("y")["sun"])


def test_invalid_step_affects_only_its_sequence(chain, tmp_path):
    (tmp_path / "d.csv").write_text("key,x\na,#\nb,#\na,oops\nc,never\n")
    with pytest.warns(match="3 rows"):
        scores = predict(chain, "d.csv", "y", by="key", on_error="nan")["y=sun"]
    np.testing.assert_allclose(scores, [np.nan, 0.8, np.nan, np.nan])


@pytest.mark.parametrize("by", [None, "key"])
@pytest.mark.parametrize("kind", ["list", "columns", "pandas", "polars", "parquet"])
def test_whole_sequences_give_a_row_for_each_step(chain, kind, by):
    rows = [{"key": "u", "x": ["#", None, '"'], "kind": 1}, {"key": "v", "x": ["a,b"], "kind": 0}]
    (frame := pd.DataFrame(rows)).to_parquet("d.parquet")
    sources = {"list": rows, "columns": frame.to_dict("list"), "pandas": frame}
    source = (sources | {"polars": pl.DataFrame(rows), "parquet": "d.parquet"})[kind]
    scores = predict(chain, source, "y", by=by, keep="key")
    assert list(scores["key"]) == list("uuuv") and list(scores["sequence"]) == [0, 0, 0, 1]
    expected = [chain.given(x=row["x"], kind=row["kind"]).marginal("y")["sun"] for row in rows]
    np.testing.assert_allclose(scores["y=sun"], np.concatenate(expected))
    assert list(predict(chain, source, "kind", ignore="key", best=True)["sequence"]) == [0, 0, 0, 1]
    fit = pgmc.parse(CHAIN).fit(source, ignore="key", max_iter=0)
    assert fit.log_likelihood == pytest.approx(
        chain.given_rows(rows, ignore=["key"]).log_evidence().sum()
    )


def test_missing_and_invalid_values_in_sequence_rows(chain):
    pd.DataFrame({"x": [["#"], ["?", "#"]]}).to_parquet("d.parquet")
    scores = predict(chain, "d.parquet", "y", missing="?")["y=sun"]
    np.testing.assert_allclose(scores[1:], chain.given(x=[None, "#"]).marginal("y")["sun"])
    with pytest.raises(BadEvidence, match="d.parquet, row 2: .*'\\?'"):
        predict(chain, "d.parquet", "y")


def test_kept_cells_are_unchanged(tmp_path):
    (tmp_path / "d.csv").write_bytes(b'id,n,b\n"a\rb",1,0\n"c\r\nd",2,1\n')
    predict(pgmc.parse(PAIR), "d.csv", "a", "out.csv", keep="id,n")
    assert pd.read_csv("out.csv")[["id", "n"]].values.tolist() == [["a\rb", 1], ["c\r\nd", 2]]


def test_unsupported_compression_raises(tmp_path):
    (tmp_path / "d.csv.xz").write_bytes(lzma.compress(b"b\n1\n"))
    with pytest.raises(BadEvidence, match="not by gzip"):
        predict(pgmc.parse(PAIR), "d.csv.xz", "a")


MIXTURE = "node k; node v : real; p(k) = uniform; p(v | k) = normal(k, 1);"


@pytest.mark.parametrize("marker", ["-999", -999])
def test_missing_number_matches_any_spelling(marker):
    (frame := pd.DataFrame({"v": [-999.0, 0.5]})).to_csv("d.csv", index=False)
    for source in (frame, "d.csv"):
        scores = pgmc.parse(MIXTURE).predict(source, ["k"], missing=marker)
        assert list(scores["k=1"]) == pytest.approx([0.5, 0.5])


def test_totals_row_raises(tmp_path):
    spec = pgmc.parse(MIXTURE)
    (tmp_path / "d.csv").write_text("id,v\na,1\nb,2\nTotal,3\n")
    with pytest.raises(BadEvidence, match="d.csv:4: this is a row of totals"):
        spec.fit("d.csv", ignore="id")
    for last in ("c,3", "Total,4"):
        (tmp_path / "d.csv").write_text(f"id,v\na,1\nb,2\n{last}\n")
        assert len(spec.predict("d.csv", "k", ignore="id")["k=1"]) == 3


def test_list_of_sequences_may_name_single_steps(chain):
    rows = [{"x": ["#", "#"], "y[1]": "sun"}, {"x": ["#"]}]
    expected = chain.given_rows(rows).marginal("kind")[1]
    np.testing.assert_allclose(predict(chain, rows, "kind")["kind=1"], expected[[0, 0, 1]])
    unconditioned = chain.given(x=["#", "#"]).marginal("y")["sun"]
    np.testing.assert_allclose(predict(chain, rows, "y")["y=sun"][:2], unconditioned)
    fit = pgmc.parse(CHAIN).fit(rows, max_iter=0)
    assert fit.log_likelihood == pytest.approx(chain.given_rows(rows).log_evidence().sum())


def test_kept_null_is_written_as_an_empty_cell(tmp_path):
    frame = pd.DataFrame({"id": ["u", None], "b": [0, 1]})
    predict(pgmc.parse(PAIR), frame, "a", "out.csv", keep="id", best=True)
    assert (tmp_path / "out.csv").read_text() == "id,a\nu,x\n,y\n"
