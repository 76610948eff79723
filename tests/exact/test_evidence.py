"""The forms that evidence and params take, and the errors for invalid ones."""

import copy
import pickle
from math import log, nan

import numpy as np
import pandas as pd
import polars as pl
import pytest

from pgmc_runtime import BadEvidence, ImpossibleEvidence, Unfitted, codes, likelihood

TEXT = """
node sky : {sunny, cloudy, stormy};
node level : {2, 1, 3};
node c[2, 2];
p(sky) = [0.6, 0.3, 0.1];
p(level | sky) = [[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.1, 0.1, 0.8]];
for i in 0..1, j in 0..1 { p(c[i,j]) = [0.75, 0.25]; }
"""


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-12, atol=1e-12)


@pytest.fixture
def model(build):
    return build(TEXT)


SKY, LEVEL = ["cloudy", None, "stormy"] * 30, [3, 1, None] * 30
TABLES = {
    "lists": lambda: {"sky": SKY, "level": LEVEL},
    "mappings": lambda: ({"sky": s, "level": v} for s, v in zip(SKY, LEVEL)),
    "arrays": lambda: {"sky": np.array(SKY, object), "level": np.array(LEVEL, float)},
    "texts": lambda: {"sky": SKY, "level": ["3.0", "1", None] * 30},
    "codes": lambda: {"sky": codes([1, -1, 2] * 30), "level": codes([2, 1, -1] * 30)},
    "pandas": lambda: pd.DataFrame({"sky": SKY, "level": LEVEL}, index=range(90, 0, -1)),
    "pandas categories": lambda: pd.DataFrame({"sky": SKY, "level": LEVEL}).astype("category"),
    "pandas nullable": lambda: pd.DataFrame({"sky": SKY, "level": LEVEL}).convert_dtypes(),
    "pandas objects": lambda: pd.DataFrame({"sky": SKY, "level": LEVEL}, dtype=object),
    "pandas arrow": lambda: TABLES["pandas"]().convert_dtypes(dtype_backend="pyarrow"),
    "polars": lambda: pl.DataFrame({"sky": SKY, "level": LEVEL}),
    "polars categories": lambda: TABLES["polars"]().cast({"sky": pl.Categorical}),
}


@pytest.mark.parametrize("form", TABLES)
def test_every_form_of_rows(model, form):
    assert_close(model.given_rows(TABLES[form]()).log_evidence(), np.log([0.15, 0.4, 0.1] * 30))


def test_null_columns_and_batches_of_zero_rows_or_one(model):
    nulls = pl.DataFrame({"sky": pl.Series([None] * 2, dtype=str)})
    assert_close(model.given_rows(nulls).log_evidence(), [0, 0])
    empty = model.given_rows({"sky": []})
    assert empty.marginal("c").probs.shape == (0, 2, 2, 2) and empty.log_evidence().shape == (0,)
    assert empty.best()["c"].shape == (0, 2, 2) and empty.sample(3)["sky"].shape == (0, 3)
    assert empty.joint("sky", "level").probs.shape == (0, 3, 3) and empty.top(2) == []
    assert_close(model.given_rows([{"sky": None}]).marginal("sky").probs, [[0.6, 0.3, 0.1]])


def test_arrays_and_their_elements(model):
    for evidence in (
        {"c": [[1, None], None]},
        {"c": np.array([[1, nan], [nan, nan]])},
        {"c": codes([[1, -1], [-1, -1]])},
        {"c[0, 0]": "1"},
        {"c": [[{1}, None], [None, {0, 1}]]},
        {"c": [[1, None], None], "c[0,0]": 1},
        {"c": likelihood([[[0, 1], [1, 1]], [[1, 1], [1, 1]]])},
    ):
        assert_close(model.given(evidence).log_evidence(), log(0.25))
        assert_close(
            model.given_rows([evidence, {}]).marginal("c")[1][:, 0], [[1, 0.25], [0.25, 0.25]]
        )


def test_evidence_given_twice_multiplies(model):
    soft = likelihood({"sunny": 2, "stormy": 4})
    assert_close(model.given(sky=soft).given(sky=soft).log_evidence(), log(0.6 * 4 + 0.1 * 16))
    assert_close(model.given({"sky": soft}, sky="sunny").log_evidence(), log(1.2))
    assert model.given(sky="sunny").given(sky="cloudy").log_evidence() == -np.inf
    rows = {"sky": ["sunny", "cloudy", None]}
    for batch in (
        model.given(sky="sunny").given_rows(rows),
        model.given_rows(rows).given(sky="sunny"),
    ):
        assert_close(batch.log_evidence(), [log(0.6), -np.inf, log(0.6)])
    batch = model.given_rows({"sky": likelihood([[1, 0, 0], [1, 1, 3]])})
    assert_close(batch.log_evidence(), np.log([0.6, 1.2]))


@pytest.mark.parametrize(
    "evidence, message",
    [
        ({"skye": "sunny"}, "did you mean 'sky'"),
        ({"skye": None}, "did you mean 'sky'"),
        ({"sky": "Sunny"}, "did you mean 'sunny'"),
        ({"sky": 0}, "no state 0"),
        ({"sky": ["sunny"]}, "takes one state"),
        ({"sky": {"sunny", "suny"}}, "did you mean 'sunny'"),
        ({"sky": codes(3)}, "from -1 to 2"),
        ({"sky": likelihood([1, 2])}, "needs 3 weights"),
        ({"sky": likelihood([1, -2, 0])}, "not negative"),
        ({"sky": likelihood([1, nan, 0])}, "finite"),
        ({"level": 1.5}, "no state 1.5"),
        ({"c": 1}, r"shape \(2, 2\)"),
        ({"c": np.zeros(4)}, r"shape \(2, 2\), not \(4,\)"),
        ({"c": [[0, 1], [2, 0]]}, r"c\[1,0\] has no state 2"),
        ({"c[2,0]": 1}, "outside"),
        ({"c[-1,0]": 1}, "outside"),
        ({3: 1}, "no node 3"),
    ],
)
def test_invalid_evidence_message_names_the_cause(model, evidence, message):
    with pytest.raises(BadEvidence, match=message):
        model.given(evidence)


def test_invalid_rows_raise_or_give_nan(model):
    rows = {"sky": ["sunny", "suny", "sunny", "cloudy"], "level": [1, 1, 3, 7], "id": range(4)}
    with pytest.raises(BadEvidence, match="'id'"):
        model.given_rows(rows)
    with pytest.raises(BadEvidence, match="row 1.*suny") as error:
        model.given_rows(rows, ignore=["id"])
    assert pickle.loads(pickle.dumps(error.value)).rows == [1, 3]
    batch = model.given_rows(rows, ignore=["id"], on_error="nan")
    assert_close(batch.log_evidence(), [log(0.3), nan, -np.inf, nan])
    assert batch.best()["level"].tolist() == [1, None, None, None]
    assert batch.sample(1)["level"][:, 0].tolist() == [1, None, None, None]
    with pytest.raises(BadEvidence, match="differ in length"):
        model.given_rows({"sky": ["sunny"], "level": [1, 2]})


def test_evidence_and_params_are_copied(model):
    column, table = np.array([0, 1]), np.array([0.2, 0.3, 0.5])
    batch = model.with_params({"p(sky)": table}).given_rows({"sky": codes(column)})
    column[:], table[:] = 2, 0
    batch.marginal("c").probs[:] = 9
    model.marginal("sky").probs[:] = 9
    assert_close(batch.log_evidence(), np.log([0.2, 0.3]))
    assert_close(model.marginal("sky").probs, [0.6, 0.3, 0.1])
    with pytest.raises(ValueError, match="read-only"):
        copy.deepcopy(model).params["p(sky)"][0] = 1


@pytest.mark.parametrize(
    "params, message",
    [
        ({"p(skye)": [1, 0, 0]}, r"did you mean 'p\(sky\)'"),
        ({"p(sky)": [1, 0]}, r"shape \(3,\)"),
        ({"p(sky)": [0.5, 0.6, 0]}, "sums to 1.1"),
        ({"p(sky)": [2, -1, 0]}, "not negative"),
        ({"k": nan}, "NaN"),
        ({"k": -1}, "negative"),
    ],
)
def test_invalid_params_are_rejected(build, params, message):
    with pytest.raises(BadEvidence, match=message):
        build(TEXT + "param k = 1; clique <level> psi = k * level;").with_params(params)


def test_with_params_fills_open_tables(build):
    model = build("node a, b; edge a -> b;")
    with pytest.raises(Unfitted, match=r"p\(b\|a\), p\(a\)"):
        model.given(a=1).sample(1)
    filled = model.with_params({"p(a)": [0.5, 0.5], "p(b | a)": [[1, 0], [0.5, 0.5]]})
    assert_close(filled.marginal("b")[1], 0.25)


def test_inputs_are_required_and_checked_by_row(build):
    model = build("""
        input u : real; input mode : {off, on}; node y;
        p(y | u, mode) = bernoulli(u if mode == "on" else 0.5);
    """)
    with pytest.raises(BadEvidence, match="input u"):
        model.given(mode="on").marginal("y")
    rows = {"u": [0.2, 7, 7, None], "mode": ["on", "off", "on", "on"]}
    assert_close(model.given_rows(rows, on_error="nan").marginal("y")[1], [0.2, 0.5, nan, nan])
    with pytest.raises(BadEvidence) as error:
        model.given_rows({name: column[:3] for name, column in rows.items()}).marginal("y")
    assert error.value.rows == [2]


def test_missing_values_in_a_wide_naive_bayes(build):
    model = build("""
        node kind, f[2000]; p(kind) = [0.5, 0.5];
        for i in 0..1999 { p(f[i] | kind) = [[0.9, 0.1], [0.8, 0.2]]; }
    """)
    indices = np.random.default_rng(0).choice([-1, 0, 1], (20, 2000), p=[0.1, 0.45, 0.45])
    logs = np.log([[0.9, 0.1, 1], [0.8, 0.2, 1]])[:, indices].sum(axis=-1) + log(0.5)
    np.testing.assert_allclose(
        model.given_rows({"f": codes(indices)}).log_evidence(), np.logaddexp(*logs)
    )


def test_numpy_error_state_has_no_effect(build):
    model = build("node a, b; clique <a, b> energy = 900 * (a + b); clique <a> psi = [0, 1];")
    with np.errstate(all="raise"):
        assert_close(model.given(b=likelihood([0, 1e-300])).log_evidence(), -900 + log(1e-300))


def test_results_print_as_tables(model):
    case = model.given(level=3)
    assert str(case.marginal("sky")).splitlines()[2].split() == ["cloudy", "0.6522"]
    assert "<td>cloudy</td>" in case.best()._repr_html_()
    assert dict(case.marginal("level")) == {2: 0, 1: 0, 3: 1}
    assert_close(case.joint("level", "sky")[3, "cloudy"], 0.15 / 0.23)
    with pytest.raises(ImpossibleEvidence, match="sky=sunny, level=3"):
        case.given(sky="sunny").marginal("c")
