import numpy as np
import pytest

import pgmc
from pgmc_engine.backends.numba.features import NumbaFeatures
from pgmc_engine.backends.numba.names import NameTable
from pgmc_runtime.arrays import Features


@pytest.mark.parametrize("shape", [(), (3,), (4,), (17,), (2, 19)])
def test_products_with_features_are_those_of_the_dense_matrix(shape):
    random, width = np.random.default_rng(0), int(np.prod(shape))
    counts = random.integers(0, 7, 40)  # some rows are empty, and some repeat a feature
    positions, weights = random.integers(9, size=counts.sum()), random.normal(size=counts.sum())
    features = NumbaFeatures(positions, weights, np.append(0, counts.cumsum()))
    dense = np.zeros((40, 9))
    np.add.at(dense, (np.arange(40).repeat(counts), positions), weights)
    matrix, gradient = random.normal(size=(9, *shape)), random.normal(size=(40, width))
    np.testing.assert_allclose(features.multiply(matrix), np.tensordot(dense, matrix, 1))
    total = np.ones((9, width))
    features.add_transposed(gradient.T, -1.0, total)
    np.testing.assert_allclose(total, 1 - dense.T @ gradient)
    assert matrix.flags.writeable
    for rows in (slice(3, 30), slice(0, 0), random.integers(40, size=50)):
        for actual, plain in zip(features.take(rows), Features(*features).take(rows)):
            np.testing.assert_array_equal(actual, plain)


@pytest.mark.parametrize("tags", [3, 4, 6, 17, 20, 35])
def test_a_crf_has_the_same_answers_on_both_targets(tags):
    random = np.random.default_rng(tags)
    spec = pgmc.parse(f"""time t; node y[t] : 0..{tags - 1}; input f[t] : features;
        param w[f, y] = ..., v[y, y] = ...;
        clique <y[t]> energy = -w[f[t], y[t]];
        clique <y[t-1], y[t]> energy = -v[y[t-1], y[t]];""")
    data = [
        {"f": random.integers(99, size=(n, 8)).astype(str).tolist(), "y": random.choice(tags, n)}
        for n in random.integers(1, 30, 60)
    ]
    inputs, actual = [{"f": [[*tokens, "new"] for tokens in row["f"]]} for row in data], []
    for target in ("numpy", "numba"):
        fit = spec.fit(data, l2=0.1, max_iter=3, target=target)
        batch = fit.spec.compile(target).given_rows(inputs)
        best = np.concatenate(batch.best("y").states["y"]).astype(float)
        actual.append([*fit.history, *batch.log_evidence(), *best])
    np.testing.assert_allclose(*actual, atol=1e-7)


def test_names_are_found_as_in_a_dict():
    random, letters = np.random.default_rng(0), list("abc\xe9\u4e2d\U0001f600\ud800")
    names = ["".join(random.choice(letters, n)) for n in random.integers(0, 7, 6000)]
    known = {name: index for index, name in enumerate(dict.fromkeys(names[:3000]))}
    actual = NameTable(list(known)).find_indices([names[:9], [], names[9:], ()], len(names))
    assert actual.tolist() == [known.get(name, -1) for name in names]


@pytest.mark.parametrize("invalid", ["a\0b", 3, None, ["a"]])
def test_names_that_are_not_text_fall_back_to_the_dict(invalid):
    assert NameTable(["a", "b"]).find_indices([["a", invalid]], 2) is None
    assert NameTable(["a", invalid]).find_indices([["a", "b"]], 2) is None
