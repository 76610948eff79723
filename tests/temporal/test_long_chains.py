"""Sequences long enough to be split into segments and chunks, against a plain log-domain loop."""

import tracemalloc

import numpy as np
import pytest
from temporal.random_chains import RandomChain
from temporal.reference_hmm import ReferenceHmm, assert_close, count_batch, unroll_case

import pgmc
from pgmc_runtime import BadEvidence, ImpossibleEvidence, TooLarge, codes, likelihood


@pytest.mark.parametrize("kind", ["mixing", "sticky", "ordered", "cycle"])
@pytest.mark.parametrize(("states", "spacing"), [(2, 0.3), (3, 45.0), (7, 1.0), (19, 0.5)])
def test_segments_and_chunks_match_the_reference(build, states, kind, spacing):
    hmm = ReferenceHmm(build, states, kind, spacing)
    sequences = [hmm.sample_observations(length) for length in (900, 1, 350)]
    sequences[2] = sequences[2][::-1]  # so improbable in some models that it underflows
    model = hmm.model.with_limit(70_000 * states) if kind in ("mixing", "ordered") else hmm.model
    batch = model.given_rows([{"x": x} for x in sequences])
    log_likelihoods, filtered, smoothed, scores, counts = zip(*map(hmm.run_reference, sequences))
    assert_close(batch.log_evidence(), log_likelihoods)
    assert_close(np.vstack(batch.filtered("y").probs), np.vstack(filtered))
    assert_close(np.vstack(batch.marginal("y").probs), np.vstack(smoothed))
    assert_close(model.given(x=sequences[0]).marginal("y").probs, smoothed[0])
    best = batch.best()
    assert_close(best.log_joint, scores)
    assert_close(list(map(hmm.score_path, sequences, best.states["y"])), scores)
    assert_close(
        next(c.counts for c in count_batch(batch)[1] if c.template == 1)[..., 0, 0], sum(counts)
    )
    for x, paths, probs in zip(sequences, batch.sample(2, seed=0)["y"], smoothed):
        assert hmm.score_path(x, paths[0]) > -np.inf
        assert probs[np.arange(len(x)), paths].min() > 1e-9


def test_segmented_sampling_matches_expected_transition_counts(build):
    hmm = ReferenceHmm(build, 3, "mixing")
    x = hmm.sample_observations(4000)
    paths, frequencies = hmm.model.given(x=x).sample(5, seed=0)["y"], np.zeros((3, 3))
    np.add.at(frequencies, (paths[:, :-1], paths[:, 1:]), 1 / paths.size)
    assert_close(frequencies, hmm.run_reference(x)[-1] / len(x), 0.01)


@pytest.mark.parametrize("seed", range(102, 108))
def test_long_random_chain_equals_its_unrolled_model(build, seed):
    chain = RandomChain(seed)
    model, rng = build(chain.text), chain.rng
    inputs = {"u": rng.normal(size=160)} if chain.has_input else {}
    if model.given(inputs).steps(160).log_z() == -np.inf:
        return
    samples = model.given(inputs).steps(160).sample(seed=seed)
    evidence = {name: samples[name][0].tolist() for name in samples if name in ("y1", "y2", "x")}
    for name in evidence.keys() - {"y1"}:
        evidence[name][::3] = [None] * len(evidence[name][::3])
    soft = likelihood(rng.random((160, chain.sizes["y0"])))
    case = model.given(evidence | inputs, y0=soft)
    static = unroll_case(case)
    assert_close(case.log_evidence(), static.log_evidence())
    actual, expected = case.marginals(), static.marginals()
    for name in expected:
        assert_close(actual[name].probs, expected[name].probs)
    best = case.best()
    assert_close(best.log_weight, static.best().log_weight)
    assert_close(case.given(best.states).log_weight(), best.log_weight)


SYMMETRIC = """
    time t; node y[t], x[t]; p(y[0]) = uniform;
    p(y[t] | y[t-1]) = [[0.75, 0.25], [0.25, 0.75]];
    p(x[t] | y[t]) = [[0.875, 0.125], [0.125, 0.875]];
"""


def test_ten_million_steps_keep_their_accuracy_in_constant_memory(build):
    model = build(SYMMETRIC)
    model.given(x=[0] * 9).log_evidence()
    case = model.given(x=codes(np.zeros(10**7, np.int8)))
    tracemalloc.start()
    total, peak = case.log_evidence(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All steps are identical, so all but the first few add the log of the largest eigenvalue.
    log_eigenvalue = np.log(
        np.linalg.eigvals(np.array([[0.75, 0.25], [0.25, 0.75]]) * [0.875, 0.125]).max()
    )
    expected = model.given(x=[0] * 100).log_evidence() + (10**7 - 100) * log_eigenvalue
    assert total == pytest.approx(expected, rel=1e-13)
    assert peak < 40e6  # the messages alone would take 160 MB


def test_stream_memory_is_constant(build):
    stream = build(SYMMETRIC).stream()
    sizes = []
    tracemalloc.start()
    for _ in range(3):
        for step in range(1000):
            stream.observe(x=step % 2)
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[2] - sizes[1] < 2000
    assert_close(stream.log_evidence(), build(SYMMETRIC).given(x=[0, 1] * 1500).log_evidence())


def test_static_parent_posterior_survives_underflow(build):
    case = build("""
        time t; node c; node y[t], x[t]; p(c) = uniform; p(y[0]) = uniform;
        p(y[t] | y[t-1]) = [[0.6, 0.4], [0.3, 0.7]];
        p(x[t] | c, y[t]) = {0, *: [0.9, 0.1]; 1, *: [0.1, 0.9]};
    """).given(x=[0] * 2000 + [1] * 2001)
    assert_close(case.marginal("c").probs, [0.1, 0.9])
    assert_close(case.filtered("c").probs[[1999, 3999]], [[1, 0], [0.5, 0.5]])
    assert case.best().states["c"] == 1


def test_error_names_the_first_impossible_step(build):
    model = build(SYMMETRIC.replace("[[0.75, 0.25], [0.25, 0.75]]", "[[0.75, 0.25], [0, 1]]"))
    case = model.given({"y[700]": 1, "y[2500]": 0}, x=[0] * 3000)
    assert case.log_evidence() == -np.inf
    for call in (case.marginals, case.best, case.sample):
        with pytest.raises(ImpossibleEvidence, match="step 2500: .* y=0"):
            call()


def test_large_vocabulary_is_indexed_not_expanded(build):
    emissions = np.random.default_rng(0).dirichlet(np.ones(200_000), 2)
    text = SYMMETRIC.replace("y[t], x[t];", "y[t]; node x[t] : 1..200000;")
    model = build(text.replace("[[0.875, 0.125], [0.125, 0.875]]", "..."))
    case = model.with_params({"p(x[t]|y[t])": emissions}).with_limit(5e7).given(x=[7, None] * 5000)
    best = case.best().states
    assert (best["x"][1::2] == 1 + emissions.argmax(axis=1)[best["y"][1::2]]).all()
    assert case.marginal("y").probs.shape == (10_000, 2)
    assert len(set(case.sample(seed=0)["x"][0])) > 4000
    with pytest.raises(TooLarge, match="with_limit"):
        case.marginal("x")


def test_wide_separator_falls_back_to_the_unrolled_model():
    model = pgmc.parse("""
        time t; node y[t, 40];
        for i in 0..39 { p(y[0, i]) = [1, 0]; p(y[t, i] | y[t-1, i]) = [[0.5, 0.5], [0, 1]]; }
    """).compile()
    assert_close(model.steps(3).marginal("y").probs[:, 7, 0], [1, 0.5, 0.25])
    assert model.steps(3).sample(2)["y"].shape == (2, 3, 40)
    with pytest.raises(TooLarge):
        model.steps(10**9).marginals()


@pytest.mark.parametrize("step", [0, 3, 19])
@pytest.mark.parametrize("value", [-1e15, 1e15])
def test_value_beyond_float_precision_raises_at_any_step(build, step, value):
    x = np.where(np.arange(20) % 2, 0.5, np.nan)
    x[step] = value
    case = ReferenceHmm(build, 2, "mixing").model.given(x=x)
    for query in (case.best, case.marginals):
        with pytest.raises(BadEvidence, match=f"step {step}: .*standard deviations"):
            query()


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("states", [2, 3, 8, 9])
def test_viterbi_path_has_states_not_indices(build, first, states):
    domain, x = f"{first}..{first + states - 1}", np.arange(700) * 5 // 3 % states + first
    model = build(f"""
        time t; node y[t] : {domain}; node x[t] : {domain};
        p(y[0]) = uniform; p(y[t] | y[t-1]) = uniform; p(x[t] | y[t]) = ...;
    """).with_params({"p(x[t]|y[t])": 0.5 * np.eye(states) + 0.5 / states})
    assert model.given(x=x).best().states["y"].tolist() == x.tolist()
    assert model.steps(700).best().states["y"].tolist() == [first] * 700  # all paths tie
