"""Fitting temporal models."""

import numpy as np
import pytest

import pgmc
from pgmc_runtime import BadEvidence

HMM = """time t; node y[t]; node x[t] : 0..2;
    p(y[0]) = {}; p(y[t] | y[t-1]) = {}; p(x[t] | y[t]) = {};"""
TRUTH = [[0.3, 0.7], [[0.9, 0.1], [0.2, 0.8]], [[0.7, 0.2, 0.1], [0.05, 0.25, 0.7]]]


def make_sequences(count, length, labeled_fraction):
    samples = pgmc.parse(HMM.format(*TRUTH)).compile().steps(length).sample(count, seed=0)
    is_labeled = np.random.default_rng(0).random((count, length)) < labeled_fraction
    return [
        {"x": x, "y": y} for x, y in zip(samples["x"], np.where(is_labeled, samples["y"], np.nan))
    ]


@pytest.mark.parametrize("labeled_fraction", [0, 0.1, 1])
def test_baum_welch_recovers_model_at_any_labeled_fraction(labeled_fraction):
    data = make_sequences(800, 20, labeled_fraction)
    fit = pgmc.parse(HMM.format("...", "...", "...")).fit(data)
    assert fit.stopped == "converged" and np.diff(fit.history).min(initial=0) > -1e-8
    assert (len(fit.history) == 1) == (labeled_fraction == 1)
    model = fit.spec.compile()
    assert fit.log_likelihood == pytest.approx(model.given_rows(data).log_evidence().sum())
    start, transitions, emissions = model.params.values()
    order = np.argsort(-emissions[:, 0]) if not labeled_fraction else [0, 1]
    for actual, expected in zip(
        (start[order], transitions[order][:, order], emissions[order]), TRUTH
    ):
        np.testing.assert_allclose(actual, expected, atol=0.05)


def test_em_iteration_matches_unrolled_model():
    data = make_sequences(30, 4, 0.3)
    static = """node y[4]; node x[4] : 0..2; p(y[0]) = {};
        for t in 1..3 {{ p(y[t] | y[t-1]) = {}; }} for t in 0..3 {{ p(x[t] | y[t]) = {}; }}"""
    fits = [pgmc.parse(template.format(*TRUTH)).fit(data, max_iter=2) for template in (HMM, static)]
    np.testing.assert_allclose(fits[0].history, fits[1].history, rtol=1e-12)


def test_edges_alone_give_gaussian_hmm(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([0, 5] * 10, 20), 1)
    lines = [f"{'ab'[i % 2]},{value}" for i, value in enumerate(x)]
    (tmp_path / "d.csv").write_text("\n".join(["key,x", *lines]))
    spec = pgmc.parse("time t; node y[t]; node x[t] : real; edge y[t-1] -> y[t] -> x[t]")
    fit = spec.fit(tmp_path / "d.csv", by="key")
    np.testing.assert_allclose(sorted(fit.spec.compile().params["x_mean"]), [0, 5], atol=0.2)
    assert (fit.rows, fit.parameters) == (400, 7)


def test_chain_mrf_matches_pair_frequencies():
    text = "time t; node y[t]; clique <y[t-1], y[t]> psi = ...;"
    data = [{"y": y} for y in ([0, 0], [0, 0], [0, 1], [1, 0], [1, 1])]
    model = pgmc.parse(text).fit(data, tol=1e-12).spec.compile()
    assert model.given(y=[0, 0]).log_evidence() == pytest.approx(np.log(0.4), abs=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        HMM.format("...", "...", "..."),
        "time t; node y[t]; node x[t] : 0..2; edge y[t-1] -- y[t] -- x[t];",
        "node y[5]; node x[5] : 0..2; for i in 0..3 { edge x[i] <- y[i] -> y[i+1]; }",
    ],
    ids=["hmm", "chain field", "static"],
)
def test_numba_fit_matches_numpy(text):
    pytest.importorskip("numba")
    data, spec = make_sequences(40, 5, 0.5), pgmc.parse(text)
    reference, compiled = (
        spec.fit(data, max_iter=3, target=target) for target in ("numpy", "numba")
    )
    np.testing.assert_allclose(compiled.history, reference.history, rtol=1e-9)


def test_impossible_data_error_names_step_or_line(tmp_path):
    spec = pgmc.parse(HMM.format([0.5, 0.5], [[0.5, 0.5], [0, 1]], "..."))
    with pytest.raises(BadEvidence, match="sequence 1, step 2"):
        spec.fit([{"y": [0, 1]}, {"y": [0, 1, 0, 0]}])
    (tmp_path / "d.txt").write_text("0\t0\n1\t1\n\n0\t0\n0\t1\n2\t0\n")
    with pytest.raises(BadEvidence, match=r"d.txt\D+6: the spec rules"):
        spec.fit(tmp_path / "d.txt", columns=["x", "y"])
