"""How sequences are passed, named and validated, and less common model structures."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from temporal.reference_hmm import assert_close, unroll_case

import pgmc
from pgmc_runtime import (
    BadEvidence,
    ImpossibleEvidence,
    Unfitted,
    codes,
    likelihood,
)

HMM = """
    time t;
    node site : {north, south};
    node y[t] : {calm, busy};
    node x[t] : {lo, mid, hi};
    node n[t] : count;
    param rate[y] = [1, 4];
    p(site) = [0.4, 0.6];
    p(y[0] | site) = [[0.8, 0.2], [0.3, 0.7]];
    p(y[t] | y[t-1]) = [[0.7, 0.3], [0.4, 0.6]];
    p(x[t] | y[t]) = [[0.5, 0.5, 0], [0, 0.4, 0.6]];
    p(n[t] | y[t]) = poisson(rate[y[t]]);
"""
SYMBOLS = ["mid", "lo", "mid", "hi"]
CRF = """
    time t;
    domain tags = {noun, verb};
    node y[t] : tags;
    input f[t] : features;
    param w[f, tags] = {"cap": [1, -1]; "ing": [-0.5, 2]}, v[tags, tags] = [[0.3, 1], [0.8, -1]];
    clique <y[t]> energy = -w[f[t], y[t]] - 0.5 * w[f[t-1], y[t]];
    clique <y[t-1], y[t]> energy = -v[y[t-1], y[t]];
"""
WORDS = [["cap"], {"ing": 2.0, "new": 1.0}, [], ["cap", "ing"]]


@pytest.fixture(scope="module")
def hmm():
    return pgmc.parse(HMM).compile()


def test_all_sequence_input_formats_give_the_same_results(hmm):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    expected = [hmm.given(x=SYMBOLS, site="south"), hmm.given(x=["hi", None])]
    table = {
        "who": ["a", "b", "a", "a", "b", "a"],
        "x": ["mid", "hi", "lo", "mid", None, "hi"],
        "site": [None, None, "south", "south", None, None],
        "note": [0] * 6,
    }
    sites = ["south", None]
    batches = [
        *(
            hmm.given_rows(convert(table), by="who", ignore="note")
            for convert in (dict, pandas.DataFrame)
        ),
        hmm.given_rows(polars.DataFrame(table), by="who", ignore=["note"]),
        hmm.given_rows([{"x": SYMBOLS, "site": "south"}, {"x": np.array(["hi", None])}]),
        hmm.given_rows({"x": [codes([1, 0, 1, 2]), codes([2, -1])], "site": sites}),
        hmm.given_rows(
            [{"x": pandas.Series(SYMBOLS), "site": "south"}, {"x[0]": "hi", "y": [None] * 2}]
        ),
    ]
    assert (batches[0].keys, batches[0].order.tolist()) == (["a", "b"], [0, 2, 3, 5, 1, 4])
    for batch in batches:
        assert_close(batch.log_evidence(), [case.log_evidence() for case in expected])
        assert_close(batch.marginal("y").probs[1], expected[1].marginal("y").probs)
        assert_close(
            batch.marginal("y[1]").probs, [case.marginal("y").probs[1] for case in expected]
        )
        assert_close(batch.marginal("site").probs[1], expected[1].marginal("site").probs)
        assert_close(batch.forecast("n", steps=2).mean[1], expected[1].forecast("n", steps=2).mean)
    assert_close(
        hmm.given_rows({"x": SYMBOLS}).log_evidence(), [hmm.given(x=SYMBOLS).log_evidence()]
    )
    assert hmm.given_rows([]).marginal("y").probs == []


def test_named_step_sets_the_minimum_length(hmm):
    case = hmm.given({"y[2]": "busy"})
    assert case.marginal("y").probs.shape == (3, 2)
    assert_close(case.marginal("y[4]").probs, case.forecast("y", steps=2).probs[-1])
    labeled = hmm.given(x=SYMBOLS, y=[None, None, "busy", None])
    assert_close(case.given(x=SYMBOLS).log_evidence(), labeled.log_evidence())
    assert_close(hmm.marginal("site").probs, [0.4, 0.6])
    assert hmm.given(x=SYMBOLS).best("y[1]").states == {"y[1]": "calm"}


@pytest.mark.parametrize(
    ("sequence", "message"),
    [
        ({"x": SYMBOLS, "n": [1, 2]}, "step 2: n has 2 steps, but x has 4"),
        ({"x": ["lo", "mdi"]}, "step 1: x has no state 'mdi'; did you mean 'mid'"),
        ({"n": [1, 2, -1]}, "step 2: n must be a count"),
        ({"n": [np.inf]}, "step 0: n must be a count"),
        ({"x": ["lo", likelihood([1, -1, 0])]}, "step 1: a likelihood for x must be finite"),
        ({"x": likelihood([[1, 1, 1], [1, np.nan, 0]])}, "step 1: a likelihood for x"),
        ({"x": SYMBOLS, "y[4]": "calm"}, r"step 4: y\[4\] is past the end"),
        ({"x": "lo"}, "x is temporal, so it takes a list"),
        ({"x": []}, "the sequence has no steps"),
        ({"x": SYMBOLS, "site": "east"}, "site has no state 'east'"),
        ({"x": SYMBOLS, "y": [None, "busy", None, None]}, "step 1: .* probability 0: y=busy, x=lo"),
    ],
)
def test_error_names_its_sequence_and_step(hmm, sequence, message):
    error_types = BadEvidence, ImpossibleEvidence
    with pytest.raises(error_types, match=f"^{message}"):
        hmm.given(sequence).marginals()
    rows = [{"x": SYMBOLS}, sequence, {"x": ["hi"]}]
    with pytest.raises(error_types, match=f"^sequence 1[,:] {message}") as caught:
        hmm.given_rows(rows).marginals()
    assert caught.value.rows == [1]
    batch = hmm.given_rows(rows, on_error="nan")
    assert np.isnan(batch.marginal("site").probs).any(axis=1).tolist() == [False, True, False]
    assert np.isnan(batch.joint("site", "y[0]").probs[1]).all()
    assert batch.best().states["y"][2].tolist() == ["busy"]
    assert batch.sample(2)["site"][1].tolist() == [None, None]


@pytest.mark.parametrize(
    ("query", "message"),
    [
        (lambda m: m.given({"y[-1]": "calm"}), "needs a step number"),
        (lambda m: m.given(z=[1]), "there is no node 'z'"),
        (lambda m: m.steps(3).given(x=SYMBOLS), "two lengths, 3 and 4"),
        (lambda m: m.given(x=SYMBOLS).marginal("y[9]"), "only 4 steps"),
        (lambda m: m.sample(3), r"steps\(n\)"),
        (lambda m: m.given(x=SYMBOLS).forecast("site"), "a temporal node"),
        (lambda m: m.given_rows({"x": SYMBOLS}, by="who"), "no column 'who'"),
        (lambda m: m.given_rows({"x": SYMBOLS, "k": [1, None, 1, 1]}, by="k"), "row 1: k is empty"),
        (lambda m: m.given_rows({"site": ["north", "south"]}), "cannot change within a sequence"),
        (lambda m: m.stream().marginal("y"), "no step yet"),
    ],
)
def test_invalid_query_raises_and_names_the_cause(hmm, query, message):
    with pytest.raises(BadEvidence, match=message):
        query(hmm)


def test_do_cuts_edges_at_some_steps_or_all(hmm):
    prior = hmm.steps(4).marginal("y").probs
    for model in (hmm.do({"y[2]": "busy"}), hmm.do(y=[None, None, "busy", None])):
        assert_close(model.steps(4).marginal("y").probs, [*prior[:2], [0, 1], [0.4, 0.6]])
    assert_close(hmm.do(y="busy").steps(2).marginal("x").probs, [[0, 0.4, 0.6]] * 2)
    assert_close(hmm.do(y="busy").given(x=["hi"]).marginal("site").probs, [0.4, 0.6])
    assert_close(hmm.do(site="north").marginal("y[0]").probs, [0.8, 0.2])
    assert_close(
        hmm.given_rows([{"x": SYMBOLS}]).do(y="calm").do({"y[3]": "busy"}).log_evidence(),
        np.log(0.075),
    )
    assert hmm.do(y="busy").given(x=["lo"]).log_evidence() == -np.inf


def test_queries_that_span_steps(hmm):
    case, batch = hmm.given(x=["mid"] * 3), hmm.given_rows([{"x": ["mid"] * 3}, {"x": ["hi"]}])
    pair = case.joint("y[0]", "y[1]").probs
    nats = (pair * np.log(pair / np.outer(pair.sum(1), pair.sum(0)))).sum()
    assert_close(case.information("y[0]")["y[1]"], nats)
    assert_close(batch.information("y[0]")["y[1]"], [nats, np.nan])
    assert_close(case.marginal("y", method="bp").probs, case.marginal("y").probs, 1e-6)
    approximate = batch.marginal("y", method="bp")
    assert [len(probs) for probs in approximate.probs] == [3, 1]
    assert approximate.info[1].approximate
    assert [a.states["y"][1].tolist() for a in batch.top(2, "y")] == [["busy"], [None]]


def test_linear_chain_crf_with_features(build):
    model = build(CRF)
    case = model.given(f=WORDS)
    paths = case.top(20)
    assert_close(np.exp([path.log_joint for path in paths]).sum(), 1)
    assert_close(paths[0].log_joint, case.best().log_joint)
    assert_close(paths[5].log_joint, case.given(paths[5].states).log_evidence())
    assert_close(case.joint("y[1]").probs, case.marginal("y").probs[1])
    shorter = model.given(f=WORDS[:2])
    assert_close(shorter.forecast("y", steps=2, f=WORDS[2:]).probs, case.marginal("y").probs[2:])
    stream = shorter.stream()
    stream.observe(f=WORDS[2], y="verb")
    assert_close(stream.log_evidence(), np.log(model.given(f=WORDS[:3]).marginal("y[2]")["verb"]))
    for query in (lambda: shorter.forecast("y"), stream.observe, model.steps(2).marginals):
        with pytest.raises(BadEvidence, match="input f"):
            query()


def test_arrays_noisy_or_vectors_and_inputs_equal_the_unrolled_model(build):
    model = build("""
        time t;
        input load[t] : {light, heavy};
        input heat[t] : real;
        node worn[t], fault[t, 11], alarm[t];
        node z[t] : real[2];
        param mu[worn, 2] = [[0, 1], [2, -1]], cov[2, 2] = [[1, 0.3], [0.3, 2]];
        p(worn[0]) = [0.7, 0.3];
        p(worn[t] | worn[t-1], load[t]) =
            bernoulli(sigmoid(2 * worn[t-1] - heat[t] * (load[t] == "heavy")));
        for i in 0..10 { p(fault[t, i] | worn[t]) = bernoulli(0.02 + 0.07 * i * worn[t]); }
        p(alarm[t] | fault[t, i] for i in 0..10) =
            noisy_or(fault[t, i]: 0.3 + i / 20 for i in 0..10);
        p(z[t] | worn[t]) = normal(mu[worn[t]], cov);
    """)
    case = model.given(
        {"fault[1,3]": 1, "fault[2]": [0] * 10 + [None]},
        load=["light", "heavy", "heavy", "light"],
        heat=[0.1, 2.0, -1.0, 0.5],
        alarm=[1, 1, None, 0],
        z=[[0.5, 0.2], None, [1.5, None], [2.0, -2.0]],
    )
    static = unroll_case(case)
    assert_close(case.log_evidence(), static.log_evidence())
    for name in ("worn", "fault", "alarm", "fault[3,2]"):
        assert_close(case.marginal(name).probs, static.marginal(name).probs)
    assert_close(case.marginal("z").mean, static.marginal("z").mean)
    assert_close(case.marginal("z").covariance, static.marginal("z").covariance)
    for names in ((), ("worn",), ("worn", "alarm")):
        best = case.best(*names)
        assert_close(
            [best.log_weight, case.given(best.states).log_weight()], static.best(*names).log_weight
        )
    samples = case.sample(4000, seed=0)
    assert_close(samples["fault"].mean(axis=0), static.marginal("fault").probs[..., 1], 0.04)
    assert_close(samples["z"].mean(axis=0), static.marginal("z").mean, 0.1)


def test_invalid_input_error_names_its_sequence_and_step(build):
    model = build("time t; node y[t]; input u[t] : real; p(y[t]) = bernoulli(u[t]);")
    rows = [{"u": [0.5]}, {"u": [0.1, 0.2, 1.5]}, {"u": [0.5, None]}]
    with pytest.raises(BadEvidence, match="sequence 1, step 2: .* negative"):
        model.given_rows(rows[:2]).marginals()
    with pytest.raises(BadEvidence, match="sequence 2, step 1: the input u has a missing value"):
        model.given_rows(rows).marginals()
    assert_close(model.given_rows(rows, on_error="nan").marginal("y[0]")[1], [0.5, np.nan, np.nan])


def test_rejected_step_leaves_the_stream_unchanged_and_copy_forks(hmm):
    stream = hmm.stream()
    stream.observe(x="mid", site="south")
    fork = copy.copy(stream)
    with pytest.raises(ImpossibleEvidence, match="step 1"):
        stream.observe(x="lo", y="busy")
    with pytest.raises(BadEvidence, match="step 1: a static node"):
        stream.observe(site="north")
    stream.observe(n=3)
    case = hmm.given(x=["mid", None], n=[None, 3], site="south")
    assert_close(stream.marginal("y").probs, case.marginal("y[1]").probs)
    assert_close(stream.marginal("n").mean, 3)
    assert (fork.steps, pickle.loads(pickle.dumps(stream)).steps) == (1, 2)


def test_params_pickles_and_threads(build):
    model = build(HMM.replace("[[0.7, 0.3], [0.4, 0.6]]", "..."))
    with pytest.raises(Unfitted, match=r"p\(y\[t\]\|y\[t-1\]\)"):
        model.given(x=SYMBOLS).marginals()
    frozen = model.with_params({"p(y[t]|y[t-1])": np.eye(2)})
    assert frozen.given(x=SYMBOLS).log_evidence() == -np.inf
    updated = frozen.with_params({"p(y[t]|y[t-1])": [[0.7, 0.3], [0.4, 0.6]]})
    expected = build(HMM).given(x=SYMBOLS * 60).marginal("y").probs
    batch = pickle.loads(pickle.dumps(updated.given_rows([{"x": SYMBOLS * 60}])))
    assert_close(batch.marginal("y").probs[0], expected)
    restored = pickle.loads(pickle.dumps(updated))
    with ThreadPoolExecutor(4) as pool:
        for posterior in pool.map(lambda _: restored.given(x=SYMBOLS * 60).marginal("y"), range(8)):
            assert_close(posterior.probs, expected)


def test_normals_with_missing_values_outliers_and_several_parents(build):
    model = build("""
        time t;
        node a[t] : 0..2;
        node b[t];
        node x[t, 2] : real;
        param mu[b, a] = [[0, 1, 2], [3, 4, 5]], sd[a] = [1, 0.5, 2];
        p(a[0]) = uniform;
        p(b[0]) = uniform;
        p(a[t] | a[t-1]) = [[0.8, 0.1, 0.1], [0.2, 0.7, 0.1], [0.3, 0.3, 0.4]];
        p(b[t] | b[t-1]) = [[0.9, 0.1], [0.3, 0.7]];
        for i in 0..1 { p(x[t, i] | b[t], a[t]) = normal(mu[b[t], a[t]] - i, sd[a[t]]); }
    """)
    values = np.random.default_rng(0).normal(2, 2, (70, 2))
    values[::5, 0], values[33, 1] = np.nan, 110
    case = model.given(x=values)
    static = unroll_case(case)
    assert_close(case.log_evidence(), static.log_evidence())
    assert_close(case.marginal("a").probs, static.marginal("a").probs)
    assert_close(case.best().log_joint, static.best().log_joint)
    values[40, 0] = 1e200
    with pytest.raises(BadEvidence, match="step 40"):
        model.given(x=values).marginals()


def test_gaussian_mixture_emissions(build):
    model = build("""
        time t;
        node y[t] : 0..2;
        node m[t], k[t];
        node x[t] : real;
        param mu[y, m] = [[0, 1], [2, 5], [-1, 3]];
        p(y[0]) = uniform;
        p(y[t] | y[t-1]) = [[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]];
        p(k[t] | y[t]) = [[0.5, 0.5], [0.1, 0.9], [0.7, 0.3]];
        p(m[t] | k[t]) = [[0.8, 0.2], [0.4, 0.6]];
        p(x[t] | y[t], m[t]) = normal(mu[y[t], m[t]], 1);
    """)
    case = model.given({"y[7]": 1}, x=model.steps(90).sample(seed=0)["x"][0])
    static = unroll_case(case)
    assert_close(case.log_evidence(), static.log_evidence())
    assert_close(case.marginal("m").probs, static.marginal("m").probs)
    for names in ((), ("y",), ("y", "k")):
        best = case.best(*names)
        assert_close(
            [best.log_weight, case.given(best.states).log_weight()], static.best(*names).log_weight
        )
