"""The same table gives the same results and output types from every source."""

import csv
import datetime
import gzip
import subprocess
import sys
import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import pgmc
from pgmc.data import parquet, predict
from pgmc.tabular import csv_file
from pgmc.tabular.cells import escape_formula
from pgmc.tabular.dialect import Dialect
from pgmc_runtime import BadEvidence, likelihood

OPEN_PAIR = pgmc.parse("node a, b : ...; edge a -> b;")
MIXTURE = pgmc.parse("node k; node v : real; p(k) = uniform; p(v | k) = normal(k, 1);")
NAIVE_BAYES = pgmc.parse("""
    node label, word, number, flag, dose, day : ...; node size : real; node n : count;
    edge label -> word; edge label -> number; edge label -> flag; edge label -> dose;
    edge label -> day; edge label -> size; edge label -> n;
""")
WORDS = ["a,b", "x;y", 'say "hi"', "two\nlines", "=1+1", "'=x", "café", "007", "p|q", "1,000"]
ARROW_TYPES = {"number": pa.int64(), "flag": pa.bool_(), "dose": pa.float32(), "n": pa.int64()}


@pytest.fixture(autouse=True)
def small_batches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(csv_file, "BLOCK_LENGTH", 700)
    monkeypatch.setattr(parquet, "_BATCH_CELL_COUNT", 1)


def make_random_table(seed, row_count=90):
    generator = np.random.default_rng(seed)
    choices = {
        "label": [[3, 10], ["no", "yes"], [False, True]][seed % 3],
        "word": ["plain", *map(str, generator.permutation(WORDS)[:5])],
        "number": [-7, 0, 2**53 + 1 if seed % 2 else 1000, 2**53 if seed % 2 else 1],
        "flag": [False, True],
        "dose": [0.1, 0.7, 2.5],
        "day": [datetime.date(2031, 3, day) for day in (1, 2)],
        "size": (generator.normal(size=row_count) * 1000).round(3).tolist(),
        "n": [0, 1, 2, 1500],
    }
    table = {"id": [f"r{row}" for row in range(row_count)]}
    for name, values in choices.items():
        indices = generator.integers(len(values), size=row_count)
        is_null = generator.random(row_count) < 0.15 * (name != "label")
        table[name] = [None if null else values[i] for i, null in zip(indices, is_null)]
    return table


def write_text(table, name, delimiter=",", decimal=".", encoding="utf-8", **options):
    def format_cell(cell):
        if isinstance(cell, float):
            return str(cell).replace(".", decimal)
        return escape_formula(cell) if isinstance(cell, str) else cell

    with (gzip.open if name.endswith(".gz") else open)(
        name, "wt", encoding=encoding, newline=""
    ) as file:
        rows = (map(format_cell, row) for row in [table, *zip(*table.values())])
        csv.writer(file, delimiter=delimiter, **options).writerows(rows)
    return name


def iter_sources(table):
    """Yield (name, source, options) for each way to store `table`."""
    arrow = pa.table(
        {name: pa.array(cells, ARROW_TYPES.get(name)) for name, cells in table.items()}
    )
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    frame = arrow.to_pandas(types_mapper=nullable.get)
    yield "columns", table, {}
    yield "rows", [dict(zip(table, row)) for row in zip(*table.values())], {}
    yield "pyarrow", pa.concat_tables([arrow[:7], arrow[7:]]), {}
    yield "string view", arrow.set_column(2, "word", arrow["word"].cast(pa.string_view())), {}
    yield "pandas", frame, {}
    yield "pandas objects", pd.DataFrame(table, dtype=object), {}
    yield "pandas arrow", arrow.to_pandas(types_mapper=pd.ArrowDtype), {}
    yield "pandas categories", frame.astype({"word": "category", "label": "category"}), {}
    yield "pandas index", frame.set_index(["id", "label"]), {}
    yield "polars", pl.from_arrow(arrow), {}
    yield "polars categories", pl.from_arrow(arrow).cast({"word": pl.Categorical}), {}
    yield "csv", write_text(table, "d.csv"), {}
    yield "quoted csv", write_text(table, "q.csv.gz", quoting=csv.QUOTE_ALL), {}
    yield "tsv", write_text(table, "d.tsv", "\t", lineterminator="\n"), {}
    yield "spaces", write_text(table, "d.txt", " "), {}
    yield "semicolons", write_text(table, "s.csv", ";", ",", "cp1252"), {"encoding": "cp1252"}
    yield "utf-16", write_text(table, "u.csv", encoding="utf-16"), {"encoding": "utf-16"}
    pq.write_table(arrow, "d.parquet", row_group_size=40)
    yield "parquet", "d.parquet", {}
    Path("parts").mkdir()
    for part in range(12):
        pq.write_table(arrow[part * 8 : part * 8 + 8], f"parts/part.{part}.parquet")
    yield "parquet directory", "parts", {}
    if 2**53 not in table["number"]:  # a workbook has only float64
        workbook = pytest.importorskip("openpyxl").Workbook()
        for row in [list(table), *zip(*table.values())]:
            workbook.active.append(row)
        for cell in workbook.active["C"]:
            cell.data_type = "s"
        workbook.save("d.xlsx")
        yield "xlsx", "d.xlsx", {}
    dask_frame = pytest.importorskip("dask.dataframe").from_pandas(
        arrow.to_pandas(types_mapper=pd.ArrowDtype), 3
    )
    yield "dask", dask_frame, {}
    dask_frame.to_parquet("dask")
    yield "dask parquet", "dask", {}


@pytest.mark.parametrize("seed", range(6))
def test_random_table_gives_identical_results_from_every_source(seed):
    table, expected = make_random_table(seed), None
    for name, source, options in iter_sources(table):
        fit = NAIVE_BAYES.fit(source, prior=1, ignore=["id"], max_iter=2, **options)
        nodes = repr([(node.name, node.states) for node in fit.spec.ir.definition.nodes])
        model = expected["model"] if expected else fit.spec.compile()
        predict(model, source, "label", "scores.parquet", keep=["id"], **options)
        predict(
            model, source, ["label", "flag"], "best.parquet", best=True, ignore=["id"], **options
        )
        predict(model, source, "word", "best.csv", best=True, keep=["id"], **options)
        outputs = [
            *map(pq.read_table, ["scores.parquet", "best.parquet"]),
            Path("best.csv").read_bytes(),
        ]
        expected = expected or {"model": model, "nodes": nodes, "outputs": outputs, "fit": fit}
        assert nodes == expected["nodes"], name
        assert fit.log_likelihood == pytest.approx(expected["fit"].log_likelihood, rel=1e-9), name
        assert outputs[1:] == expected["outputs"][1:], name
        assert outputs[0].schema == expected["outputs"][0].schema, name
        scores = np.array(outputs[0].columns[1:]).T
        assert_allclose(scores, np.array(expected["outputs"][0].columns[1:]).T, 1e-12, err_msg=name)
        if isinstance(source, str) or name in ("columns", "rows", "pyarrow"):
            arrays = predict(model, source, "label", best=True, keep=["id"], **options)
            dtypes = expected.setdefault("dtypes", [array.dtype for array in arrays.values()])
            assert [array.dtype for array in arrays.values()] == dtypes, name
        if not isinstance(source, str) and name not in ("dask", "pandas index"):
            batch = model.given_rows(source, ignore=["id", "label"])
            assert_allclose(batch.marginal("label").probs, scores, 1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(20))
def test_block_parser_agrees_with_record_splitter(seed):
    generator = np.random.default_rng(seed)
    alphabet = np.array(list('ab ,"\n\r'))
    rows = [
        ["".join(generator.choice(alphabet[: 2 + seed % 6], 3)) for _ in "xy"] for _ in range(300)
    ]
    with open("d.csv", "w", newline="") as file:
        csv.writer(file).writerows([["x", "y"], *rows])
    file = csv_file.CsvFile(Path("d.csv"), "d.csv").find_header({"x", "y"}.__contains__)
    batches = list(file.iter_batches())
    assert [list(row.values()) for batch in batches for row in batch.table.to_pylist()] == rows
    with open("d.csv", newline="") as lines:
        expected_lines = [record.line for record in Dialect().iter_records(lines, "d.csv")][1:]
    assert [line for batch in batches for line in batch.records] == expected_lines


@pytest.mark.parametrize(
    "column, states",
    [
        (pd.period_range("2020-01", periods=2, freq="M"), ("2020-01", "2020-02")),
        (pd.interval_range(0, 2), ("(0, 1]", "(1, 2]")),
        (
            pd.to_datetime(["2020-01-01 00:00", "2020-01-01 10:30"]),
            ("2020-01-01", "2020-01-01 10:30:00"),
        ),
        ([uuid.UUID(int=1), uuid.UUID(int=2)], (str(uuid.UUID(int=1)), str(uuid.UUID(int=2)))),
        ([Decimal("0.10"), Decimal("2.00")], (0.1, 2)),
        (np.uint64([1, 2**64 - 1]), (1, 2**64 - 1)),
        (pd.Categorical(["z", "a"], ["z", "m", "a"]), ("z", "m", "a")),
        (["1", "2"], ("1", "2")),
    ],
    ids=lambda value: str(value[0]),
)
def test_column_type_gives_the_same_states_from_frame_and_parquet(column, states):
    frame = pd.DataFrame({"a": column, "b": [0, 1]})
    frame.to_parquet("d.parquet")
    for source in (frame, "d.parquet", pq.read_table("d.parquet")):
        model = OPEN_PAIR.fit(source).spec.compile()
        assert model.nodes["a"] == states
        assert list(predict(model, source, "b", best=True)["b"]) == [0, 1]
    assert model.given(a=frame["a"][1]).marginal("b")[1] == 1


def test_parquet_periods_are_read_without_a_prior_pandas_import():
    pd.DataFrame({"a": pd.period_range("2020-01", periods=2, freq="M")}).to_parquet("d.parquet")
    code = (
        "import pgmc; print(pgmc.parse('node a : ...;').fit('d.parquet').spec.compile().nodes['a'])"
    )
    assert "('2020-01', '2020-02')" in subprocess.check_output(
        [sys.executable, "-c", code], text=True
    )


def test_reading_files_does_not_import_pandas():
    Path("d.csv").write_text("id,v\n" + "a,0.5\nb,\nc,NA\n" * 1000)
    pq.write_table(pa.table({"id": ["a", None], "v": [1, None]}), "d.parquet")
    code = """if True:
        import sys, pgmc
        spec = pgmc.parse("node k : {x, y}; node v : real; p(k) = uniform; p(v) = normal(0, 1);")
        for name in "d.csv", "d.parquet":
            spec.predict(name, "k", output="out.csv", keep="id", missing="NA", best=True)
        print("pandas" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow", "numpy", "parquet"])
def test_duration_is_rejected_for_a_real_node(library):
    table = pa.table({"v": pa.array([1, 2], pa.duration("ns" if library != "pyarrow" else "s"))})
    pq.write_table(table, "d.parquet")
    sources = {"pandas": table.to_pandas(), "polars": pl.from_arrow(table), "pyarrow": table}
    sources |= {"numpy": {"v": np.array([1, 2], "m8[ns]")}, "parquet": "d.parquet"}
    with pytest.raises(BadEvidence, match="v must be a finite number"):
        MIXTURE.predict(sources[library], "k")


def test_integer_and_multiindex_labels_name_columns():
    model = pgmc.parse("""node `0`, s[2]; p(`0`) = uniform;
    for i in 0..1 { p(s[i] | `0`) = [[0.9, 0.1], [0.1, 0.9]]; }""").compile()
    frame = pd.DataFrame([[1, 1]], columns=pd.MultiIndex.from_tuples([("s", 0), ("s", 1)]))
    assert predict(model, frame, "0")["0=1"][0] == pytest.approx(81 / 82)
    assert predict(model, pd.DataFrame([[1, 7]]), "s", ignore=[1])["s[0]=1"][0] == pytest.approx(
        0.9
    )


def test_map_and_struct_features_match_mappings():
    model = pgmc.parse("""node c; input f : features;
        param w[f, c] = {"cap": [0, 1]; "word:owl": [0, 2]};
        clique <c> energy = -w[f, c];""").compile()
    maps = pa.array([[("cap", 2.0)], [("word:owl", 1.0)], None], pa.map_(pa.string(), pa.float64()))
    for column in (maps, pa.array([{"cap": 2.0}, {"word": "owl"}, None])):
        pq.write_table(table := pa.table({"f": column}), "d.parquet")
        for source in (table, table.to_pandas(), pl.from_arrow(table), "d.parquet"):
            assert_allclose(predict(model, source, "c")["c=1"], 1 / (1 + np.exp([-2, -2, 0])))
        assert_allclose(
            model.given_rows(table[:2].to_pandas()).marginal("c")[1], 1 / (1 + np.e**-2)
        )


def test_likelihood_series_is_aligned_by_label():
    model = pgmc.parse("node a : {x, y, z}; p(a) = uniform;").compile()
    case = model.given(a=likelihood(pd.Series({"z": 3, "x": 1})))
    assert_allclose(case.marginal("a").probs, [0.25, 0, 0.75])
    with pytest.raises(BadEvidence, match="no state 'w'"):
        model.given(a=likelihood(pd.Series({"w": 1, "y": 1, "x": 1})))


def test_failed_row_keeps_integer_states_exact():
    spec = pgmc.parse(f"node a : {{{2**53 + 1}, 0}}; node b; p(a) = [1, 0]; p(b) = uniform;")
    for frame in (pd.DataFrame({"b": [0, 7]}), pl.DataFrame({"b": [0, 7]})):
        with pytest.warns(match="1 row"):
            column = spec.predict(frame, "a", best=True, on_error="nan")["a"]
        assert int(column[0]) == 2**53 + 1 and pd.isna(column[1])


def test_hive_partitions_are_columns():
    pq.write_to_dataset(pa.table({"a": ["x", "y", "y"], "b": [0, 1, 1]}), "hive", ["a"])
    assert OPEN_PAIR.fit("hive").spec.compile().marginal("a")["y"] == pytest.approx(2 / 3)
    pq.write_table(pa.table({"c": [1]}), "hive/a=x/other.parquet")
    with pytest.raises(BadEvidence, match="different columns"):
        OPEN_PAIR.fit("hive")


def test_workbook_errors_merged_cells_and_later_sheets():
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["Read me"])
    sheet = workbook.create_sheet("data")
    for row in [["a", "b"], ["x", 0], [None, 1], ["y", "#N/A"]]:
        sheet.append(row)
    sheet.merge_cells("A2:A3")
    workbook.save("d.xlsx")
    fit = OPEN_PAIR.fit("d.xlsx")
    assert fit.spec.compile().marginal("a")["x"] == pytest.approx(2 / 3)
    assert any("'#N/A' is a state of b" in note for note in fit.notes)


@pytest.mark.parametrize("state_count", [3, 300])
@pytest.mark.parametrize("marker", ["NULL", "#N/A", "#ЗНАЧ!"])
def test_null_marker_among_open_states_is_reported(state_count, marker):
    Path("d.csv").write_text(
        "a\n" + "".join(f"s{i}\n" for i in range(state_count)) + marker, "utf-8"
    )
    assert any(marker in note for note in pgmc.parse("node a : ...;").fit("d.csv").notes)
    spec = pgmc.parse(
        "domain d = {s0} else other; node a : d; node b; p(a) = uniform; p(b) = uniform;"
    )
    with pytest.warns(match=f"d.csv:{state_count + 2}: .* else state"):
        spec.predict("d.csv", "b")


@pytest.mark.parametrize("cell", ['"?"', ' "?"', "'?'", " ? "])
def test_quoted_missing_marker_matches(cell):
    Path("d.csv").write_text(f"id,v\na,{cell}\n")
    assert MIXTURE.predict("d.csv", "k", ignore="id", missing="?")["k=1"][0] == 0.5


@pytest.mark.parametrize(
    "label, row_count", [("Gesamt", 3), ("合計", 3), ("Kokku", 12), ("", 9000)]
)
def test_totals_row_is_reported_at_any_size_and_language(label, row_count):
    rows = "".join(f"r{i},{i % 7 + 1}\n" for i in range(row_count))
    total = sum(i % 7 + 1 for i in range(row_count))
    Path("d.csv").write_text(f"id,v\n{rows}{label},{total}\n\n", "utf-8")
    with pytest.raises(BadEvidence, match=f"d.csv:{row_count + 2}: this is a row of totals"):
        MIXTURE.predict("d.csv", "k", ignore="id")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[2, 1, 3], [1, -1] * 20 + [1, 1]])
def test_coincidental_sum_is_data(values):
    Path("d.csv").write_text("id,v\n" + "".join(f"summer,{value}\n" for value in values))
    assert len(MIXTURE.predict("d.csv", "k", ignore="id")["k=1"]) == len(values)


def test_token_delimiter_is_not_taken_from_the_first_line():
    Path("d.txt").write_text(", PUNCT\nowls NOUN\n")
    nodes = OPEN_PAIR.fit("d.txt", columns=["a", "b"]).spec.compile().nodes
    assert nodes["a"] == (",", "owls")
    Path("d.txt").write_text("1,5 NUM\n")
    with pytest.raises(BadEvidence, match="the delimiter may be"):
        OPEN_PAIR.fit("d.txt", columns=["a", "b"])


def test_kept_interval_categories_keep_their_nulls():
    frame = pd.DataFrame({"v": [1.0, 2.0], "age": pd.cut([1, np.nan], [0, 5])})
    MIXTURE.predict(frame, "k", output="out.parquet", keep="age")
    assert pq.read_table("out.parquet")["age"].to_pylist() == ["(0, 5]", None]


def test_decimal_option_reads_a_single_column_of_decimal_commas():
    Path("d.csv").write_text("v\n0,5\n")
    assert MIXTURE.predict("d.csv", "k", decimal=",")["k=1"][0] == pytest.approx(0.5)


def test_conllu_keeps_sentences_and_line_numbers():
    words = ["1-2 ab _ _", "1 # _ X", "2 _ _ Y", "2.1 e _ Z", None, "1 # _ _"]
    lines = [word.replace(" ", "\t") + "\t_" * 6 if word else "" for word in words]
    Path("d.conllu").write_text("# text = a\tb\n" + "\n".join(lines) + "\n\n")
    chain = "time t; node form[t] : {states}; node upos[t] : ...; edge upos[t] -> form[t];"
    spec = pgmc.parse(chain.format(states="...")).fit("d.conllu", prior=1).spec
    assert spec.compile().nodes["upos"] == ("X", "Y")
    scores = spec.predict("d.conllu", "upos", keep="form")
    assert list(zip(scores["sequence"], scores["form"])) == [(0, "#"), (0, "_"), (1, "#")]
    with pytest.raises(BadEvidence, match="d.conllu:4: "):
        pgmc.parse(chain.format(states='{"#", z}')).fit("d.conllu")


def test_long_cell_leaves_the_csv_limit_unchanged():
    limit = csv.field_size_limit()
    Path("d.csv").write_text(f'id,v\n"{"x" * 200_000}\ny",1\n')
    assert len(MIXTURE.predict("d.csv", "k", keep="id")["id"][0]) == 200_002
    assert csv.field_size_limit() == limit


def test_output_never_replaces_an_input(monkeypatch):
    Path("t.csv").write_text("0,1\n0.5,0.5\n")
    Path("d.csv").write_text("a\n0\n")
    Path("parts").mkdir()
    pq.write_table(pa.table({"a": [0]}), "parts/p.parquet")
    spec = pgmc.parse('node a, b; p(a) = uniform; p(b) = load("t.csv");', base=".")
    with open("d.csv") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        for source, output in [("d.csv", "t.csv"), ("-", "d.csv"), ("parts", "parts/p.parquet")]:
            with pytest.raises(FileExistsError):
                spec.predict(source, "b", output=output)
    with (
        open("d.csv", "a") as stdout,
        monkeypatch.context() as patch,
        pytest.raises(FileExistsError),
    ):
        patch.setattr(sys, "stdout", stdout)
        spec.predict("d.csv", "b", output="-")


def test_dask_numbers_sequence_rows_across_partitions():
    dask_dataframe = pytest.importorskip("dask.dataframe")
    spec = pgmc.parse("""time t; node y[t], x[t]; p(y[t]) = uniform;
        p(x[t] | y[t]) = [[0.7, 0.3], [0.1, 0.9]];""")
    Path("parts").mkdir()
    for index, rows in enumerate([[[0, 1], [1]], [[0, 0, 1]]]):
        pq.write_table(pa.table({"x": rows}), f"parts/{index}.parquet")
    scores = spec.predict(dask_dataframe.read_parquet("parts"), "y").compute()
    assert list(scores["sequence"]) == [0, 0, 1, 2, 2, 2]
    assert_allclose(scores["y=1"], spec.predict("parts", "y")["y=1"])
