"""Values from numpy, pandas and polars, and the conversion of results to their types."""

import copy
import json
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import pgmc
from pgmc_runtime import BadEvidence, codes, likelihood

TEXT = """
node dose : {0.1, 0.2, 1};
node x : real;
p(dose) = [0.3, 0.6, 0.1];
p(x | dose) = normal(dose, 1);
"""


@pytest.fixture(scope="module")
def model():
    return pgmc.parse(TEXT).compile()


@pytest.mark.parametrize("repeat_count", [1, 50, 1500])
@pytest.mark.parametrize(
    "make_column",
    [
        lambda cells: np.array(cells, np.float32),
        lambda cells: np.array(cells, np.float16),
        lambda cells: pd.Series(cells, dtype="Float32"),
        lambda cells: pd.Series(cells, dtype="float32").astype("category"),
        lambda cells: pl.Series(cells, dtype=pl.Float32),
        lambda cells: [cell and Decimal(str(cell)) for cell in cells],
        lambda cells: np.ma.masked_equal([cell or 0.2 for cell in cells], 0.2),
        lambda cells: codes(np.ma.masked_equal([0 if cell else 1 for cell in cells], 1)),
    ],
)
def test_narrow_floats_and_masks(model, make_column, repeat_count):
    actual = model.given_rows({"dose": make_column([0.1, None] * repeat_count)}).log_evidence()
    np.testing.assert_allclose(np.exp(actual), [0.3, 1] * repeat_count)


def test_masked_real_is_missing(model):
    actual = model.given_rows({"x": np.ma.array([1.0, 9.0], mask=[0, 1])}).log_evidence()
    np.testing.assert_allclose(actual, [model.given(x=1).log_evidence(), 0], atol=1e-12)


def test_unsigned_code_does_not_overflow(model):
    with pytest.raises(BadEvidence, match="codes of dose"):
        model.given_rows({"dose": codes(np.array([2**64 - 1], np.uint64))})


def test_labelled_weights_are_read_by_label(model):
    weights = {1: 0.1, 0.1: 0.3, 0.2: 0.6}
    expected = pytest.approx(np.log(0.46))
    for evidence in (pd.Series(weights), pd.Series([0.3, 0.6, 0.1]), model.marginal("dose")):
        assert model.given(dose=likelihood(evidence)).log_evidence() == expected
    for evidence in (pd.DataFrame([weights] * 2), model.given_rows([{}, {}]).marginal("dose")):
        assert model.given_rows({"dose": likelihood(evidence)}).log_evidence() == expected


def test_results_convert_to_numpy_pandas_and_json(model):
    dose = model.marginal("dose")
    np.testing.assert_allclose(np.asarray(dose), [0.3, 0.6, 0.1])
    assert pd.Series(dose)[0.2] == pytest.approx(0.6)
    as_json = json.loads(json.dumps(model.marginals(), default=dict))
    assert as_json["dose"]["0.2"] == pytest.approx(0.6)
    assert dict(model.best()) == {"dose": 0.2}
    assert model.given(model.best()).log_evidence() == pytest.approx(np.log(0.6))


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_results_can_be_copied(model, duplicate):
    rows = model.given_rows({"x": [0, 1]})
    for case in (model, rows):
        for result in (case.marginals("dose", "x"), case.joint("dose"), case.best(), case.sample()):
            assert repr(duplicate(result)) == repr(result)
    estimates = rows.log_weight(method="bp")
    assert duplicate(estimates).tolist() == estimates.tolist()
    assert len(duplicate(estimates).info) == 2
