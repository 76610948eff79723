"""Every query on random temporal models, against enumeration."""

import os
from functools import cache

import numpy as np
import pytest
from temporal.random_chains import RandomChain, RandomSequence
from temporal.reference_hmm import count_batch

import pgmc
from pgmc_engine.factors.values import compute_log_table
from pgmc_engine.model import get_compiled_model
from pgmc_runtime import ImpossibleEvidence, likelihood

SEED_COUNT, LARGE = int(os.environ.get("PGMC_SEEDS", "12")), 10_000
# These have a summed parent of a missing value, a lag that no factor reads, and a tiny entry.
SEEDS = sorted({*range(SEED_COUNT), 53, 123, 143})
ALL_SEEDS = [*SEEDS, *range(LARGE, LARGE + SEED_COUNT)]  # with large terms


def assert_close(actual, expected, atol=1e-9):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=1e-9, atol=atol)


@cache
def make_example(seed, target):
    chain = RandomChain(seed, tiny=seed % 4 == 3, large=seed >= LARGE)
    lengths = [chain.max_length, 1, *chain.rng.integers(1, chain.max_length + 1, 2).tolist()]
    sequences = [RandomSequence(chain, length, likelihood) for length in lengths]
    return chain, pgmc.parse(chain.text).compile(target=target), sequences


def list_possible_cases(seed, target):
    chain, model, sequences = make_example(seed, target)
    return [(chain, model.given(s.evidence), s) for s in sequences if s.is_possible]


@pytest.mark.parametrize("seed", ALL_SEEDS)
def test_likelihood_smoothing_and_filtering(seed, target):
    chain, model, sequences = make_example(seed, target)
    for sequence in sequences:
        case = model.given(sequence.evidence)
        assert_close(case.log_weight(), sequence.log_weight)
        if not sequence.is_possible:
            first = next(t for t in range(9) if sequence.enumerate_prefix(t + 1)[2] == -np.inf)
            with pytest.raises(ImpossibleEvidence, match=f"step {first}:"):
                case.marginals()
            continue
        assert_close(case.log_evidence(), sequence.compute_log_evidence())
        marginals = case.marginals()
        for name in chain.sizes:
            assert_close(marginals[name].probs, sequence.compute_smoothed(name))
            assert_close(case.marginal(name).probs, sequence.compute_smoothed(name))
            assert_close(case.filtered(name).probs, sequence.compute_filtered(name))
        last = f"y0[{sequence.length - 1}]"
        assert_close(case.marginal(last).probs, sequence.compute_posterior(last))
        if chain.emission:
            probs, moments = sequence.compute_smoothed(chain.parent), case.marginal("x")
            is_missing, mean = np.equal(sequence.x, None), probs @ chain.means
            variance = (mean if chain.emission == "poisson" else 0.49) + probs @ chain.means**2
            assert_close(moments.mean, np.where(is_missing, mean, sequence.x).astype(float))
            assert_close(moments.variance, is_missing * (variance - mean**2), 1e-7)


@pytest.mark.parametrize("seed", ALL_SEEDS)
def test_viterbi_top_k_and_joints(seed, target):
    for chain, case, sequence in list_possible_cases(seed, target)[:2]:
        for names in ((), chain.temporal[:1], [chain.temporal[-1], *chain.static]):
            best = case.best(*names)
            score = sequence.marginalize(sequence.list_names(names or chain.sizes)).max()
            assert_close(sequence.score_states(best.states), score)
            assert_close(best.log_weight, sequence.max_log_weight + score)
            assert_close(best.log_joint, sequence.max_log_joint + score)
        ranked = np.sort(sequence.table.ravel())[::-1][:3]
        scores = [sequence.score_states(assignment.states) for assignment in case.top(3)]
        assert_close(scores, ranked[ranked > -np.inf])
        pair = sequence.names[-1:] + sequence.names[:-1][:1]
        assert_close(case.joint(*pair).probs, sequence.compute_posterior(*pair))


@pytest.mark.parametrize("seed", ALL_SEEDS)
def test_samples_follow_the_posterior(seed, target):
    for chain, case, sequence in list_possible_cases(seed, target)[:2]:
        samples = case.sample(3000, seed=seed)
        states = np.hstack([samples[name].reshape(3000, -1) for name in chain.sizes]).T
        assert sequence.table[tuple(states)].min() > -50
        for i in range(len(states) - 1):
            expected = sequence.compute_posterior(*sequence.names[i : i + 2])
            frequencies = np.zeros(expected.shape)
            np.add.at(frequencies, tuple(states[i : i + 2]), 1 / 3000)
            assert_close(frequencies, expected, 0.045)
        if chain.emission:
            means = chain.means[samples[chain.parent]]
            noise = (samples["x"] - means) / (means**0.5 if chain.emission == "poisson" else 0.7)
            for t, observed in enumerate(sequence.x):
                if observed is None:
                    assert_close([noise[:, t].mean(), noise[:, t].std()], [0, 1], 0.1)
                else:
                    assert (samples["x"][:, t] == observed).all()


@pytest.mark.parametrize("seed", ALL_SEEDS)
def test_batch_equals_its_sequences(seed, target):
    chain, model, sequences = make_example(seed, target)
    batch = model.given_rows([s.evidence for s in sequences], on_error="nan")
    assert_close(batch.log_weight(), [s.log_weight for s in sequences])
    marginals, best, top = batch.marginals(), batch.best(), batch.top(2)
    filtered, samples = batch.filtered("y0"), batch.sample(5, seed=1)
    for i, sequence in enumerate(sequences):
        if not sequence.is_possible:
            assert np.isnan(marginals["y0"].probs[i]).all()
            assert best.states["y0"][i].tolist() == [None] * sequence.length
            continue
        for name in chain.sizes:
            assert_close(marginals[name].probs[i], sequence.compute_smoothed(name))
        assert_close(filtered.probs[i], sequence.compute_filtered("y0"))
        for result in (best, top[0]):
            assert_close(result.log_weight[i], sequence.max_log_weight)
            assert_close(sequence.score_states({n: x[i] for n, x in result.states.items()}), 0)
        assert sequence.score_states({name: samples[name][i][4] for name in chain.sizes}) > -50


@pytest.mark.parametrize("seed", ALL_SEEDS)
def test_stream_filters_and_forecasts(seed, target):
    model = make_example(seed, target)[1]
    for chain, case, sequence in list_possible_cases(seed, target)[:2]:
        static = {name: x for name, x in sequence.evidence.items() if name in chain.static}
        steps = {name: x for name, x in sequence.evidence.items() if name not in static}
        stream = model.given(static).stream()
        for t in range(sequence.length):
            stream.observe({name: values[t] for name, values in steps.items()})
            assert_close(stream.log_evidence(), sequence.compute_log_evidence(t + 1))
            for name in chain.sizes:
                expected = sequence.compute_filtered(name)[t]
                assert_close(stream.marginal(name).probs, expected)
        inputs = {"u": [0.3, -1.0]} if chain.has_input else {}
        longer = {name: values + inputs.get(name, [None] * 2) for name, values in steps.items()}
        if model.given(static | longer).log_weight() > -np.inf:
            expected = model.given(static | longer).marginal("y0").probs[-2:]
            assert_close(stream.forecast("y0", 2, inputs).probs, expected)
            assert_close(case.forecast("y0", steps=2, **inputs).probs, expected)


@pytest.mark.parametrize("seed", ALL_SEEDS[::3])
def test_repeated_calls_give_the_same_results(seed, target):
    chain, _, sequences = make_example(seed, target)
    model = pgmc.parse(chain.text).compile(target=target)
    for sequence in [s for s in sequences if s.is_possible][:2]:
        paths, draws = set(), set()
        for _ in range(12):
            case = model.given(sequence.evidence)
            assert_close(case.marginal("y0").probs, sequence.compute_smoothed("y0"))
            assert_close(case.log_evidence(), sequence.compute_log_evidence())
            paths.add(repr(case.best().states))
            draws.add(case.sample(4, seed=0)["y0"].tobytes())
        assert len(paths) == len(draws) == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_expected_counts_are_the_gradient_of_the_log_weight(seed, target):
    _, model, sequences = make_example(seed, target)
    batch = model.given_rows([s.evidence for s in sequences])
    weights, counts = count_batch(batch)
    assert_close(weights, [s.log_weight for s in sequences])
    rng, compiled, params = np.random.default_rng(seed), get_compiled_model(model._state), {}
    for param in get_compiled_model(model._state).definition.params:
        value = param.value * np.exp(1e-6 * rng.normal(size=param.value.shape))
        params[param.name] = value / value.sum(-1, keepdims=True) if param.role == "p" else value
    perturbed, predicted = get_compiled_model(model._state.replace_params(params)), 0.0
    for table in counts:
        template = get_compiled_model(model._state).definition.templates[table.template]
        old, new = (
            compute_log_table(template, m.variable_index, m.params, table.read)
            for m in (compiled, perturbed)
        )
        with np.errstate(invalid="ignore"):
            predicted += np.where(old > -np.inf, table.counts * (new - old), 0).sum()
    is_possible = weights > -np.inf
    changes = count_batch(batch, params)[0][is_possible] - weights[is_possible]
    assert changes.sum() == pytest.approx(predicted, 1e-3, 1e-9)


@pytest.mark.parametrize("seed", ALL_SEEDS[len(SEEDS) :])
def test_expected_counts_survive_large_terms(seed, target):
    chain, model, sequences = make_example(seed, target)
    for sequence in (s for s in sequences if s.is_possible and "x" in s.evidence):
        counts = count_batch(model.given_rows([sequence.evidence]))[1]
        tables = [
            c.counts
            for c in counts
            if get_compiled_model(model._state).definition.templates[c.template].scope[-1].node
            == "x"
        ]
        actual = sum(table.reshape(len(table), -1).sum(axis=1) for table in tables)
        assert_close(actual, sequence.compute_smoothed(chain.parent).sum(axis=0))
