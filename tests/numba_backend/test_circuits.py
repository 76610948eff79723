"""Circuit compilation: dropped zeros, shared sums, dense steps, SIMD lanes and threads."""

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

import pgmc
from pgmc_engine.backends.numba import binding, circuit, jit
from pgmc_engine.model import get_compiled_model, make_model
from pgmc_engine.queries.expectation import compute_expected_counts
from pgmc_runtime import ImpossibleEvidence, codes, likelihood

CHAIN = """
node a, b, c : {0, 1, 2};
p(a) = [0.5, 0.5, 0];
p(b | a) = [[1, 0, 0], [0.2, 0.2, 0.6], [0.2, 0.2, 0.6]];
p(c | b) = [[0.5, 0.5, 0], [0.5, 0.5, 0], [0, 0, 1]];
"""


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-12)


def compile_both(text):
    spec = pgmc.parse(text)
    return spec.compile(), spec.compile(target="numba")


@pytest.fixture
def circuits(monkeypatch):
    """Every circuit that is built."""
    built = []

    def build(*arguments):
        built.append(circuit.Circuit(*arguments))
        return built[-1]

    monkeypatch.setattr(binding, "Circuit", build)
    return built


def make_random_rows(model, names, rows, seed=0, has_missing=True):
    random = np.random.default_rng(seed)
    return {n: codes(random.integers(-has_missing, len(model.nodes[n]), rows)) for n in names}


def compute_chain_posterior(model, state):
    a, b, c = (model.params[name] for name in ("p(a)", "p(b|a)", "p(c|b)"))
    weights = a * (b @ c[:, state])
    return weights / weights.sum()


def test_new_params_may_fill_zeros_and_separate_equal_entries():
    model, random = compile_both(CHAIN)[1], np.random.default_rng(0)
    models = [model]
    for name in random.choice(list(model.params), 12):
        table = model.params[name].copy()
        table.flat[random.integers(table.size)] += 0.5
        models.append(model.with_params({name: table / table.sum(axis=-1, keepdims=True)}))
    for changed in models * 4:
        for state in range(3):
            assert_close(
                changed.given(c=state).marginal("a").probs, compute_chain_posterior(changed, state)
            )
        actual = changed.given_rows({"c": [0, 1, 2] * 4}).marginal("a").probs
        assert_close(actual, [compute_chain_posterior(changed, state) for state in range(3)] * 4)
        joint = np.einsum("a,ab,bc->abc", *changed.params.values())
        assert_close(changed.best().log_joint, np.log(joint.max()))


def test_params_that_keep_changing_reuse_their_circuit(circuits):
    model, random = compile_both(CHAIN)[1], np.random.default_rng(0)
    for _ in range(10):
        model.given_rows({"c": [0, 1, 2] * 8}).marginals()
        model = model.with_params(
            {name: random.dirichlet([1] * 3, t.shape[:-1]) for name, t in model.params.items()}
        )
    assert len(circuits) == 2


def test_zeros_and_equal_rows_cost_nothing(circuits):
    def terms(table):
        text = f"node a, b, c : 1..40; p(a) = {[1 / 40] * 40}; p(b|a) = {table}; p(c|b) = {table};"
        model = compile_both(text)[1]
        for _ in range(4):  # a large plan is compiled once its pattern has recurred
            model.given(c=1).marginal("a")
        runs = circuits[-1].run.runs
        return (runs[:, 3] * runs[:, 4] * np.maximum(runs[:, 5] * runs[:, 6], 1)).sum()

    random = np.random.default_rng(0)
    assert terms(random.dirichlet([1] * 40, 40).tolist()) >= 1600
    assert terms(np.eye(40).tolist()) <= 160
    assert terms([random.dirichlet([1] * 40).tolist()] * 40) <= 160


@pytest.mark.parametrize("scale", [1, 400], ids=["plain", "underflowing"])
@pytest.mark.parametrize("max_terms", [circuit.MAX_TERMS, 0], ids=["by cost", "all dense"])
def test_dense_steps(circuits, monkeypatch, scale, max_terms):
    monkeypatch.setattr(circuit, "MAX_TERMS", max_terms)
    random = np.random.default_rng(1)
    energies = random.normal(0, scale, (3, 24, 24))
    observed = random.normal(0, 1, (24, 24, 2))
    is_allowed = random.random((24, 24)) < 0.9
    is_allowed[3] = False
    text = "node a, b, c : 1..24; node e : {0, 1};"
    for scope, energy in zip(("a, b", "b, c", "a, c", "a, b, e"), (*energies, observed)):
        text += f"clique <{scope}> energy = {energy.tolist()};"
    model = compile_both(text + f"clique <b, c> psi = {is_allowed.astype(int).tolist()};")[1]
    table = -energies[0][:, :, None] - energies[1] - energies[2][:, None]
    table = np.where(is_allowed, table, -np.inf)[None] - np.moveaxis(observed, 2, 0)[..., None]
    rows = np.arange(19) % 2
    table, batch = table[rows], model.given_rows({"e": rows})
    weights = np.array([log_sum(row) for row in table])
    assert_close(batch.log_weight(), weights)
    posterior = np.exp(table - weights[:, None, None, None])
    assert_close(batch.marginals()["c"].probs, posterior.sum(axis=(1, 2)))
    assert_close(batch.best().log_weight, table.max(axis=(1, 2, 3)))
    for _ in range(4):
        assert_close(model.given(e=1).marginals()["b"].probs, posterior[1].sum(axis=(0, 2)))
    assert any(built.run.runs[:, 5].any() for built in circuits)


@pytest.mark.parametrize("kind", KINDS)
def test_any_number_of_rows_agrees_with_numpy(kind):
    for rows in (2, 7, 8, 9, 23):
        oracle = RandomModel([rows, 1], kind, nodes=7, extreme=rows % 2)
        plain, circuit_model = (
            m.given_rows(make_random_rows(m, oracle.names[:3], rows), on_error="nan")
            for m in compile_both(oracle.text)
        )
        for name, marginal in plain.marginals().items():
            assert_close(circuit_model.marginals()[name].probs, marginal.probs)
        assert_close(circuit_model.best().log_weight, plain.best().log_weight)
        assert_close(circuit_model.joint("n6", "n0").probs, plain.joint("n6", "n0").probs)


@pytest.mark.parametrize("kind", KINDS)
def test_expected_counts_agree_with_numpy(kind):
    for seed in range(10):
        oracle, actual = RandomModel([seed, 2], kind, nodes=6, extreme=seed % 2), []
        for model in compile_both(oracle.text):
            batch, weights = (
                model.given_rows(make_random_rows(model, oracle.names[:3], 21)),
                np.zeros(21),
            )
            counts = compute_expected_counts(
                get_compiled_model(model._state).engine,
                batch._evidence,
                np.arange(21.0) % 3,
                weights,
            )
            actual.append({c.template: c.counts for c in counts} | {"weights": weights})
        assert actual[0].keys() == actual[1].keys()
        for key, counts in actual[0].items():
            assert_close(actual[1][key], counts)


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_gives_a_case_the_same_draws_on_both_back_ends(kind):
    for seed in range(10):
        oracle = RandomModel([seed, 3], kind, nodes=7, zeros=False, extreme=seed % 2)
        given, _ = oracle.evidence(likelihood)
        definition = pgmc.parse(oracle.text).compile().definition
        models = (make_model(definition, target) for target in ("numpy", "numba"))
        plain, circuit_model = (model.given(given).sample(300, seed=seed) for model in models)
        for name in oracle.names:
            assert plain[name].tolist() == circuit_model[name].tolist()


def test_results_do_not_depend_on_the_cores(monkeypatch):
    oracle = RandomModel(5, "mixed", nodes=7, zeros=False)
    model = compile_both(oracle.text)[1]
    batch, actual, targets = (
        model.given_rows(make_random_rows(model, oracle.names[:3], 101)),
        [],
        [],
    )
    monkeypatch.setattr(jit, "_MIN_THREAD_NS", 1)
    for cores in (1, 2, 5):
        monkeypatch.setattr(jit, "count_cores", lambda cores=cores: targets.append(cores) or cores)
        arrays = batch.marginal("n5").probs, batch.log_weight(), batch.sample(3, seed=1)["n5"]
        actual.append([array.tolist() for array in (*arrays, batch.best()["n5"])])
    assert actual[0] == actual[1] == actual[2]
    assert 5 in targets


@pytest.mark.parametrize("extreme", [False, True], ids=["plain", "extreme"])
@pytest.mark.parametrize("kind", KINDS)
def test_evidence_that_changes_with_every_call(kind, extreme):
    for seed in range(4):
        oracle, answers = RandomModel([seed, 4], kind, nodes=6, extreme=extreme), []
        model = compile_both(oracle.text)[1]
        for call in range(40):
            given, table = oracle.evidence(likelihood if call % 4 == 0 else None)
            case = model.given(given)
            if log_sum(table) == -np.inf:
                with pytest.raises(ImpossibleEvidence):
                    case.marginals()
            else:
                answers.append((case.marginals(), case.marginal("n2"), table))
        for every, one, table in answers:  # later calls have left these alone
            assert_close(one.probs, oracle.posterior(table, "n2"))
            for name in oracle.names:
                assert_close(every[name].probs, oracle.posterior(table, name))
