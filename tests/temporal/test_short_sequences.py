"""The lowering for one short HMM sequence, against the reference and the general scan."""

import numpy as np
import pytest
from temporal.reference_hmm import ReferenceHmm, assert_close

from pgmc_engine.temporal.scan import ForwardBackward

EMISSIONS = """
    time t; node y[t] : 0..2; node a[t] : 0..3; node b[t]; node n[t] : count; node x[t, 2] : real;
    param rate[y] = [1, 2, 5];
    p(y[0]) = [0.2, 0.3, 0.5];
    p(y[t] | y[t-1]) = [[0.6, 0.3, 0.1], [0.3, 0.4, 0.3], [0, 0.3, 0.7]];
    p(a[t] | y[t]) = [[0.1, 0.2, 0.3, 0.4], [0.4, 0.3, 0.2, 0.1], [0.3, 0.3, 0.1, 0.3]];
    p(b[t] | y[t]) = [[0.9, 0.1], [0.5, 0.5], [0.2, 0.8]];
    p(n[t] | y[t]) = poisson(rate[y[t]]);
    for i in 0..1 { p(x[t, i] | y[t]) = normal(rate[y[t]] - i, 2); }
"""


@pytest.mark.parametrize("length", [1, 2, 25])
@pytest.mark.parametrize("states", [2, 3, 8, 9, 40])
def test_short_sequence_matches_the_reference_without_a_scan(build, monkeypatch, states, length):
    hmm = ReferenceHmm(build, states, "mixing", 0.5)
    x = hmm.sample_observations(length)
    x[1::4] = np.nan
    log_likelihood, filtered, smoothed, score, _ = hmm.run_reference(x)
    monkeypatch.delattr(ForwardBackward, "run_forward")
    for _ in range(5):
        case = hmm.model.given(x=x)
        assert_close(case.log_evidence(), log_likelihood)
        assert_close(case.filtered("y").probs, filtered)
        assert_close(case.marginal("y").probs, smoothed)
        assert_close([case.best().log_weight, hmm.score_path(x, case.best().states["y"])], score)


@pytest.mark.parametrize("names", ["a", "ab", "aby", "abn", "abnxy", "x"])
def test_short_sequence_equals_a_batch_ties_included(build, names):
    model = build(EMISSIONS)
    for seed in range(8):
        samples = model.steps(24).sample(seed=seed)
        evidence = {name: samples[name][0].tolist() for name in names}
        for i, values in enumerate(evidence.values()):
            values[3 * i : 3 * i + 7] = [None] * 7
        case, batch = model.given(evidence), model.given_rows([evidence] * 2)
        assert_close(case.log_evidence(), batch.log_evidence()[0])
        for name, posterior in case.marginals().items():
            assert_close(posterior.probs, batch.marginal(name).probs[0])
        for targets in ((), ("y",)):
            actual, expected = case.best(*targets), batch.best(*targets)
            assert_close(actual.log_weight, expected.log_weight[0])
            for name, path in actual.states.items():
                assert path.tolist() == expected.states[name][0].tolist()


def test_underflow_falls_back_to_the_general_scan(build):
    hmm = ReferenceHmm(build, 3, "cycle", 30.0)
    x = np.array([0, 0, 60, 30, 30, 0, 60.0])
    log_likelihood, _, smoothed, *_ = hmm.run_reference(x)
    for _ in range(5):
        assert_close(hmm.model.given(x=x).marginal("y").probs, smoothed)
        assert_close(hmm.model.given(x=x).log_evidence(), log_likelihood)
