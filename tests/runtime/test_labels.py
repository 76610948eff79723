"""Labeled values are aligned by label on the way in, and keep their labels on the way out."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

import pgmc
from pgmc_runtime import BadEvidence

TEXT = """
domain sites = {north, south}; domain shifts = {day, night, late};
node sky : {sunny, rainy}; node grass : {dry, damp, wet};
node on[sites], busy[sites, shifts]; node heat : real;
p(sky) = uniform; p(grass | sky) = uniform; p(heat | sky) = normal(1, 2);
for s in sites { p(on[s]) = uniform; for k in shifts { p(busy[s, k]) = uniform; } }
"""
TABLE = pd.DataFrame(
    [[0.7, 0.2, 0.1], [0.0, 0.4, 0.6]],
    pd.Index(["sunny", "rainy"], name="sky"),
    pd.Index(["dry", "damp", "wet"], name="grass"),
)
BUSY = pd.DataFrame([[1, 0, 0], [1, 1, 0]], ["north", "south"], ["day", "night", "late"])
REORDERINGS = {
    "frame": lambda frame: frame.iloc[::-1, ::-1],
    "multi_index": lambda frame: frame.stack().iloc[::-1],
    "nested_dict": lambda frame: frame.iloc[::-1, ::-1].to_dict("index"),
    "tuple_keys": lambda frame: frame.stack().iloc[::-1].to_dict(),
    "dict_of_series": lambda frame: dict(frame.iloc[::-1, ::-1].iterrows()),
}


@pytest.fixture(scope="module")
def model():
    return pgmc.parse(TEXT).compile()


@pytest.mark.parametrize("form", REORDERINGS)
def test_table_and_array_are_aligned_by_label(model, form):
    changed = model.with_params({"p(grass | sky)": REORDERINGS[form](TABLE)})
    np.testing.assert_allclose(changed.params["p(grass|sky)"], TABLE)
    np.testing.assert_allclose(model.given(busy=REORDERINGS[form](BUSY)).marginal("busy")[1], BUSY)


def test_crosstab_is_aligned_in_either_orientation(model):
    data = (10 * TABLE).stack().round().astype(int)
    data = data.index.repeat(data).to_frame(index=False)
    for crosstab in (
        pd.crosstab(data.sky, data.grass, normalize="index"),
        pd.crosstab(data.grass, data.sky, normalize="columns"),
        TABLE.T.stack(),
    ):
        changed = model.with_params({"p(grass|sky)": crosstab})
        np.testing.assert_allclose(changed.params["p(grass|sky)"], TABLE)


def test_square_crosstab_is_aligned_by_its_axis_names():
    model = pgmc.parse("node a, b; p(a) = uniform; p(b | a) = uniform;").compile()
    table = pd.DataFrame(
        [[0.9, 0.1], [0.3, 0.7]], pd.Index([0, 1], name="a"), pd.Index([0, 1], name="b")
    )
    for value in (table, table.T, table.T.stack()):
        np.testing.assert_allclose(model.with_params({"p(b|a)": value}).params["p(b|a)"], table)


def test_vector_is_aligned_by_label(model):
    other = pgmc.parse("node sky : {rainy, sunny}; p(sky) = [0.2, 0.8];").compile()
    prior = {"rainy": 0.2, "sunny": 0.8}
    for value in (prior, pd.Series(prior), other.marginal("sky"), pd.Series([0.8, 0.2])):
        np.testing.assert_allclose(
            model.with_params({"p(sky)": value}).params["p(sky)"], [0.8, 0.2]
        )
    for value in ({"south": 1}, pd.Series({"south": 1, "north": None})):
        np.testing.assert_allclose(model.given(on=value).marginal("on")[1], [0.5, 1])


def test_struct_column_is_aligned_by_label(model):
    cells = [{"south": 1, "north": 0}, {"south": None, "north": 1}, None]
    for rows in ({"on": cells}, pl.DataFrame({"on": cells}), pd.DataFrame({"on": cells})):
        probs = model.given_rows(rows).marginal("on")[1]
        np.testing.assert_allclose(probs, [[0, 1], [1, 0.5], [0.5, 0.5]])


@pytest.mark.parametrize(
    "value",
    [
        {"sunny": 0.5, "snowy": 0.5},
        {"sunny": 1},
        pd.Series({"sunny": 0.5, "snowy": 0.5}),
        pd.Series([0.5, 0.5], ["sunny", "sunny"]),
        pd.Series([0.5, 0.5], [1, 0]),
    ],
)
def test_unknown_missing_or_repeated_label_is_rejected(model, value):
    with pytest.raises(BadEvidence, match=r"p\(sky\)"):
        model.with_params({"p(sky)": value})


def test_results_keep_their_labels(model):
    assert dict(model.marginal("heat")) == pytest.approx({"mean": 1, "variance": 4})
    assert all(label in str(model.marginal("busy")) for label in ("south", "night"))
    frame = model.given(on={"south": 1}).sample(5, seed=0).to_pandas()
    assert frame.shape == (5, 11) and set(frame["on[south]"]) == {1} and "busy[north,late]" in frame
    assert np.isfinite(model.given_rows(frame).log_evidence()).all()
    batch = model.given_rows({"sky": ["rainy", "sunny"]}).sample(2, seed=0).to_pandas()
    assert batch.sky.tolist() == ["rainy", "rainy", "sunny", "sunny"]


def test_temporal_samples_have_a_row_for_each_step():
    model = pgmc.parse("time t; node c, y[t]; p(c) = uniform; p(y[t] | c) = uniform;").compile()
    frame = model.given(y=[1, None, 0]).sample(2, seed=0).to_pandas()
    assert frame.sequence.tolist() == [0, 0, 0, 1, 1, 1] and frame.y[[0, 2, 3]].tolist() == [
        1,
        0,
        1,
    ]
    assert len(model.given_rows(frame, by="sequence")) == 2
