"""What every build promises, for one case, a batch and a sequence, checked against enumeration."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from math import log, nan

import numpy as np
import pytest
from oracle import KINDS, LargeTermModel, RandomModel, log_sum
from runtime.examples import EXAMPLES, Reference
from scipy import stats
from temporal.random_chains import RandomChain, RandomSequence

DRAW_COUNT = 1000
STATIC_SEEDS, LARGE_TERM_SEEDS = range(9), range(4)
# Among them are lags of 2, numbered steps, static parents, inputs and cancelling energies.
CHAIN_SEEDS = [0, 1, 2, 3, 5, 53, 123, 143, 10_001, 10_009]

NETWORK = """
node sky : {sunny, stormy}; node hose, wet;
p(sky) = [0.7, 0.3]; p(hose | sky) = [[0.5, 0.5], [1, 0]];
p(wet | sky, hose) = {sunny, 0: [0.9, 0.1]; else: [0.2, 0.8]};
"""
HMM = """
time t; node y[t] : {low, high}; node x[t] : 0..2;
p(y[0]) = uniform; p(y[t] | y[t-1]) = [[0.9, 0.1], [0, 1]];
p(x[t] | y[t]) = [[0.6, 0.4, 0], [0, 0.4, 0.6]];
"""


class Weights(list):
    """Soft evidence, before a module's own `likelihood` wraps it."""


def wrap_likelihoods(module, value):
    if isinstance(value, dict):
        return {name: wrap_likelihoods(module, item) for name, item in value.items()}
    if isinstance(value, Weights):
        return module.likelihood(np.array(value))
    return [wrap_likelihoods(module, item) for item in value] if type(value) is list else value


def assert_close(actual, expected, atol=1e-9):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=1e-9, atol=atol)


def check_results(case, references, is_batch, has_best):
    """Compare each query of `case` with the reference of each row."""
    marginals, best = case.marginals(), case.best() if has_best else None
    samples, weights = case.sample(DRAW_COUNT, seed=0), (case.log_weight(), case.log_evidence())
    for row, reference in enumerate(references):
        select = (lambda value, row=row: value[row]) if is_batch else (lambda value: value)
        assert_close([*map(select, weights)], [reference.log_weight, reference.log_evidence])
        if reference.log_weight == -np.inf:
            for name in reference.nodes:
                assert np.isnan(select(marginals[name].probs)).all()
                assert {*np.ravel(select(best[name])), *np.ravel(select(samples[name]))} == {None}
            continue
        for name, (_, states) in reference.nodes.items():
            assert_close(
                select(marginals[name].probs), expected := reference.compute_marginal(name)
            )
            frequencies = np.stack([select(samples[name]) == s for s in states], -1).mean(axis=0)
            assert_close(frequencies, expected, 0.07)
        draws = {name: select(samples[name]) for name in reference.nodes}
        assert reference.compute_log_posterior(draws).min() > -30
        if not has_best:
            continue
        mode = {name: select(best[name]) for name in reference.nodes}
        maximum = reference.table.max() - log_sum(reference.table)
        assert_close(reference.compute_log_posterior(mode), [maximum])
        assert_close(select(best.log_weight), reference.log_weight + maximum)
        assert_close(select(best.log_joint), reference.log_evidence + maximum)


def check_model(module, model, references, has_best=True):
    """Check each reference as one case, and all of them as a batch."""
    rows = [wrap_likelihoods(module, reference.evidence) for reference in references]
    check_results(model.given_rows(rows, on_error="nan"), references, True, has_best)
    for row, reference in zip(rows, references):
        case = model.given(row)
        if reference.log_weight > -np.inf:
            check_results(case, [reference], False, has_best)
            tolerance = 1e-9 * (1 + abs(reference.log_weight))
            assert_close(case.log_z(), reference.log_weight - reference.log_evidence, tolerance)
            name = next(iter(reference.nodes))
            assert_close(case.marginal(name).probs, reference.compute_marginal(name))
            continue
        assert case.log_evidence() == -np.inf
        for query in (case.marginals, case.best, case.sample):
            with pytest.raises(module.ImpossibleEvidence):
                query()


def skip_exact_normalization(build_kind):
    if build_kind == "runtime_only":
        pytest.skip("where ln Z cancels the log weight, log_evidence needs the engine")


def list_static_references(oracle):
    nodes, references = {name: ((), oracle.states[name]) for name in oracle.names}, []
    shift = getattr(oracle, "add_large_terms", lambda table: (table, 0))
    prior, prior_offset = shift(oracle.log_table)
    for likelihood in (None, None, Weights, Weights):
        evidence, table = oracle.evidence(likelihood)
        table, offset = shift(table)
        total = log_sum(table)
        normalized = total + (offset - prior_offset) - log_sum(prior) if total > -np.inf else total
        references.append(Reference(evidence, nodes, table, total + offset, normalized))
    return references


@cache
def make_chain(seed):
    chain = RandomChain(seed, tiny=seed % 4 == 3, large=seed >= 10_000)
    lengths = [chain.max_length, 1, chain.rng.integers(1, chain.max_length + 1)]
    return chain, [RandomSequence(chain, int(length), Weights) for length in lengths]


@cache
def list_example_references(name, has_new_params=False):
    example = EXAMPLES[name]
    params = example.params if has_new_params else {}
    return [example.make_reference(row, **params) for row in example.rows]


@pytest.mark.parametrize("seed", STATIC_SEEDS)
def test_static_model(load_module, seed):
    oracle = RandomModel(seed, KINDS[seed % 3], extreme=seed % 4 == 3)
    check_model(module := load_module(oracle.text), module.model, list_static_references(oracle))


@pytest.mark.parametrize("seed", LARGE_TERM_SEEDS)
def test_large_energies(load_module, build_kind, seed):
    skip_exact_normalization(build_kind)
    oracle = LargeTermModel(seed)
    check_model(module := load_module(oracle.text), module.model, list_static_references(oracle))


@pytest.mark.parametrize("seed", CHAIN_SEEDS)
def test_temporal_model(load_module, build_kind, seed):
    (chain, sequences), references = make_chain(seed), []
    if chain.large:
        skip_exact_normalization(build_kind)
    module = load_module(chain.text)
    for s in sequences:
        nodes = {n: ((s.length,) * (n in chain.temporal), range(k)) for n, k in chain.sizes.items()}
        log_evidence = s.compute_log_evidence() if s.is_possible else -np.inf
        references.append(Reference(s.evidence, nodes, s.table, s.log_weight, log_evidence))
    check_model(module, module.model, references)
    possible = [sequence for sequence in sequences if sequence.is_possible]
    rows = [wrap_likelihoods(module, sequence.evidence) for sequence in possible]
    for name in chain.sizes:
        filtered = module.model.given_rows(rows).filtered(name).probs
        for row, probs, sequence in zip(rows, filtered, possible):
            assert_close(probs, expected := sequence.compute_filtered(name))
            assert_close(module.model.given(row).filtered(name).probs, expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_language_feature(load_module, build_kind, name):
    module, params = load_module(EXAMPLES[name].text), EXAMPLES[name].params
    has_best = not (build_kind in ("runtime_only", "minimal") and re.match("noisy.*11", name))
    check_model(module, module.model, list_example_references(name), has_best)
    if params:
        references = list_example_references(name, has_new_params=True)
        check_model(module, module.model.with_params(params), references, has_best)
    if not has_best:  # the best explanation of a wide noisy node needs the engine's search
        with pytest.raises(Exception, match="--standalone"):
            module.model.best()


@pytest.mark.parametrize("seed", range(6))
def test_declared_query(load_module, seed):
    oracle = RandomModel(seed, KINDS[seed % 3], nodes=6)
    evidence, table = oracle.evidence()
    targets = [name for name in oracle.names if name not in evidence][:2]
    query = f"query {', '.join(targets)} {'|' * bool(evidence)} {', '.join(evidence)};"
    model, is_possible = load_module(oracle.text + query).model, table.max() > -np.inf
    batch = model.given_rows([evidence] * 2, on_error="nan").marginals(*targets)
    for name in targets:
        expected = oracle.posterior(table, name) if is_possible else nan
        assert_close(batch[name].probs[1], expected)
        if is_possible:
            assert_close(model.given(evidence).marginal(name).probs, expected)
    assert_close(model.given(evidence).log_weight(), log_sum(table))


def test_declared_query_detects_impossible_evidence(load_module):
    module = load_module(
        "node a, b, c; p(a) = uniform; p(b) = uniform; p(c) = [1, 0]; query a|b, c;"
    )
    for model, c in ((module.model, 1), (module.model.with_params({"p(b)": [1, 0]}), 0)):
        with pytest.raises(module.ImpossibleEvidence, match="probability 0"):
            model.given(b=1, c=c).marginal("a")


def test_moments_and_draws_of_numeric_nodes(load_module):
    model = load_module(EXAMPLES["mixture"].text).model
    row = {"u": 2, "v": [None, 0.0], "x": [None, 2.0]}
    z = EXAMPLES["mixture"].make_reference(row).compute_marginal("z")
    means = {"x": [2 * z[1], 2], "v": [z @ [-0.25, 3.5], 0], "n": z @ [1, 4]}
    case, batch = model.given(row), model.given_rows([{"u": 0}, row])
    draws = case.sample(20_000, seed=0)
    assert draws["n"].dtype.kind == "i" and (draws["v"][:, 1] == 0).all()
    for name, mean in means.items():
        assert_close(case.marginal(name).mean, mean)
        assert_close(batch.marginal(name).mean[1], mean)
        assert_close(batch.marginal(name).variance[1], case.marginal(name).variance)
        assert_close(draws[name].mean(axis=0), mean, 0.06)
        assert_close(draws[name].var(axis=0), case.marginal(name).variance, 0.25)


def test_repeated_evidence_multiplies(load_module):
    module = load_module(NETWORK)
    model, soft, rows = module.model, module.likelihood({"sunny": 2}), {"hose": [0, 1, None]}
    assert_close(model.given(sky=soft).given(sky=soft).log_evidence(), log(2.8))
    assert_close(model.given(sky={"sunny", "stormy"}).given(sky="sunny").log_evidence(), log(0.7))
    assert model.given(sky=set()).log_evidence() == -np.inf
    for batch in (model.given(hose=1).given_rows(rows), model.given_rows(rows).given(hose=1)):
        assert_close(batch.log_evidence(), [-np.inf, log(0.35), log(0.35)])
    with pytest.raises(module.ImpossibleEvidence):
        model.given(sky="sunny").given(sky="stormy").marginal("wet")
    module = load_module(HMM)
    case = module.model.given(x=[1, 1]).given({"y[1]": "low"})
    assert_close(case.log_evidence(), log(0.5 * 0.4 * 0.9 * 0.4))
    with pytest.raises(module.ImpossibleEvidence):
        case.given(y=[None, "high"]).best()


@pytest.mark.parametrize(
    ("text", "name", "rows", "location"),
    [
        (NETWORK, "sky", [{"hose": 1}, {"hose": 7}, {"sky": "stormy", "hose": 1}], "row 2"),
        (HMM, "y", [{"x": [0]}, {"x": [0, 7]}, {"x": [1, 2, 0, 1]}], "sequence 2, step 2"),
    ],
    ids=["static", "temporal"],
)
def test_invalid_and_impossible_rows(load_module, build_kind, text, name, rows, location):
    location = location.split(",")[0] if build_kind == "runtime_only" else location
    model = (module := load_module(text)).model
    with pytest.raises(module.BadEvidence, match="no state 7") as error:
        model.given_rows(rows)
    assert error.value.rows == [1]
    with pytest.raises(module.ImpossibleEvidence, match=location) as error:
        model.given_rows([rows[0], rows[0], rows[2]]).marginal(name)
    assert error.value.rows == [2]
    batch = model.given_rows(rows, on_error="nan")
    assert_close(batch.log_evidence(), [model.given(rows[0]).log_evidence(), nan, -np.inf])
    assert_close([np.sum(probs) for probs in batch.marginal(name).probs], [1, nan, nan])
    assert [None in np.ravel(states) for states in batch.best()[name]] == [False, True, True]
    assert np.isnan(model.given_rows(rows[1:2], on_error="nan").marginal(name).probs[0]).all()


def test_invalid_inputs_and_params(load_module):
    module = load_module("input u : real; param k = 1; node y; p(y | u) = bernoulli(k * u);")
    model, rows = module.model, {"u": [0.2, 7, None, 1]}
    assert_close(model.given_rows(rows, on_error="nan").marginal("y")[1], [0.2, nan, nan, 1])
    for case in (model, model.given(u=7), model.with_params(k=-1).given(u=0.5)):
        with pytest.raises(module.BadEvidence, match="input"):
            case.marginal("y")
    module = load_module("param k = 1; node y; clique <y> psi = k + y;")
    with pytest.raises(module.BadEvidence, match="negative"):
        module.model.with_params(k=-2)


@pytest.mark.parametrize(
    ("text", "name"), [(NETWORK, "sky"), (HMM, "y")], ids=["static", "temporal"]
)
def test_empty_batch_and_zero_draws(load_module, text, name):
    model = load_module(text).model
    batch = model.given_rows([])
    results = [batch.log_evidence(), batch.log_z(), batch.marginal(name).probs]
    results += [batch.best()[name], batch.best().log_joint, batch.sample(3)[name]]
    assert [len(result) for result in results] == [0] * 6
    assert len((model.steps(2) if text is HMM else model).sample(0)[name]) == 0


def test_product_of_many_tiny_factors(load_module):
    model = load_module("""
        node kind, f[400]; p(kind) = [0.5, 0.5];
        for i in 0..399 { p(f[i] | kind) = [[1, 1e-30], [1, 1.001e-30]]; }
    """).model
    logs = log(0.5) + 400 * np.log([1e-30, 1.001e-30])
    for case in (model.given(f=[1] * 400), model.given_rows({"f": np.ones((2, 400), int)})):
        assert_close(case.log_evidence(), log_sum(logs))
        assert_close(case.marginal("kind")[1], np.exp(logs[1] - log_sum(logs)))
        assert_close(case.best().log_joint, logs[1])


def test_long_sequence_does_not_underflow(load_module):
    model = load_module("""
        time t; node y[t]; node x[t] : real; p(y[0]) = uniform;
        p(y[t] | y[t-1]) = [[1, 0], [0, 1]]; p(x[t] | y[t]) = normal(10 * y[t], 1);
    """).model
    x = [0.0] * 100 + [10.0] * 100 + [5.1]
    case, logs = model.given(x=x), log(0.5) + stats.norm([[0], [10]]).logpdf(x).sum(axis=1)
    assert_close(case.log_evidence(), log_sum(logs))
    assert_close(case.marginal("y")[1], 1 / (1 + np.exp(-1)))
    assert_close(case.filtered("y")[1][[99, 199]], [0, 0.5])
    assert case.best()["y"].all()


TIES = {
    "static": (
        "node a, b, c : 0..2; clique <a, b> psi = 1 + (a != b); clique <b, c> psi = 1 + (b != c);",
        {"c": 1},
    ),
    "temporal": (
        "time t; node a[t] : 0..2; clique <a[t-1], a[t]> psi = 1 + (a[t-1] != a[t]);",
        {"a": [None, 1, None, None]},
    ),
}


@pytest.mark.parametrize("kind", TIES)
def test_results_do_not_depend_on_earlier_calls(load_module, kind):
    text, evidence = TIES[kind]
    model = load_module(text).model
    for case in (model.given(evidence), model.given_rows([evidence] * 2)):
        expected, results = (case.marginal("a").probs, case.log_evidence()), set()
        for _ in range(30):
            assert_close(case.marginal("a").probs, expected[0])
            assert_close(case.log_evidence(), expected[1])
            results.add(repr([case.best().states, dict(case.sample(5, seed=0))]))
            case.sample(1)
        assert len(results) == 1


@pytest.mark.parametrize("name", ["each_and_discrete_input", "crf"])
def test_threads_share_a_model(load_module, name):
    model = load_module(EXAMPLES[name].text).model
    references = [r for r in list_example_references(name) if r.log_weight > -np.inf] * 20

    def run_queries(reference):
        case = model.given(reference.evidence)
        return case.log_evidence(), case.marginal("y").probs, case.best()

    with ThreadPoolExecutor(8) as pool:
        for reference, results in zip(references, pool.map(run_queries, references)):
            assert_close(results[0], reference.log_evidence)
            assert_close(results[1], reference.compute_marginal("y"))
            maximum = reference.table.max() - log_sum(reference.table)
            assert_close(reference.compute_log_posterior(results[2]), [maximum])
