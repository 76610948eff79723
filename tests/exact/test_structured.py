"""Structured nodes equal their full tables on every call, and `do` equals the cut network."""

from itertools import product

import numpy as np
import pytest

from pgmc_runtime import BadEvidence, ImpossibleEvidence

PARENTS = 11  # enough that the node runs as a chain rather than as its full table


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


def structured(form, seed):
    """A spec with the child y, and P(y | x) with an axis for each parent and then y."""
    random = np.random.default_rng(seed)
    x = np.indices((2,) * PARENTS)
    each = f"for i in 0..{PARENTS - 1}"
    if form == "noisy_or":
        strength = random.uniform(0.05, 0.9, PARENTS)
        quiet = 0.95 * np.prod(1 - strength.reshape(-1, *[1] * PARENTS) * x, axis=0)
        causes = ", ".join(f"x[{i}]: {q}" for i, q in enumerate(strength))
        return f"noisy_or({causes}, else: 0.05)", np.stack([quiet, 1 - quiet], -1)
    if form == "noisy_max":
        probabilities = random.dirichlet([4, 1, 1], (PARENTS, 2))
        below = np.prod([probabilities[i].cumsum(-1)[x[i]] for i in range(PARENTS)], axis=0)
        causes = ", ".join(f"x[{i}]: {table.tolist()}" for i, table in enumerate(probabilities))
        return f"noisy_max({causes})", np.diff(below, prepend=0)
    value = {"sum": np.sum, "max": np.max, "min": np.min, "any": np.max, "all": np.min}[form](x, 0)
    return f"exactly({form}(x[i] {each}))", np.eye(value.max() + 1)[value]


@pytest.mark.parametrize("form", ["noisy_or", "noisy_max", "sum", "max", "min", "any", "all"])
@pytest.mark.parametrize("seed", range(2))
def test_causal_independence_equals_its_full_table(build, form, seed):
    body, table = structured(form, seed)
    random, size = np.random.default_rng(seed), table.shape[-1]
    prior, noise = random.dirichlet([6, 2], PARENTS), random.dirichlet([1, 1], size)
    priors = "".join(f"p(x[{i}]) = {row.tolist()};" for i, row in enumerate(prior))
    model = build(f"""
        node x[{PARENTS}], z; node y : 0..{size - 1}; {priors}
        p(y | x[i] for i in 0..{PARENTS - 1}) = {body}; p(z | y) = {noise.tolist()};
    """)
    for i, row in enumerate(prior):
        table = table * row.reshape(2, *[1] * (PARENTS - i))
    table = table[..., None] * noise
    for given, allowed in [({"y": 1}, np.eye(size)[1][:, None]), ({"z": 0}, np.eye(2)[0])]:
        case, joint = model.given(given), table * allowed
        marginals = case.marginals()
        assert list(marginals) == ["x", "z", "y"]
        assert_close(case.log_evidence(), np.log(joint.sum()))
        ups = [joint.take(1, i).sum() / joint.sum() for i in range(PARENTS)]
        assert_close(marginals["x"][1], ups)
        ranked = [case.best(), *case.top(3)]
        actual = [joint[(*one["x"], one["y"], one["z"])] for one in ranked]
        expected = np.sort(joint[joint > 0])[::-1][:3]
        assert_close(actual, [expected[0], *expected])
        assert_close(np.exp([one.log_joint for one in ranked]), actual)
        assert_close(np.exp(case.best("x").log_joint), joint.sum((-1, -2)).max())
        draws = case.sample(4000, seed=1)
        assert set(draws) == {"x", "y", "z"}
        assert joint[(*draws["x"].T, draws["y"], draws["z"])].all()
        np.testing.assert_allclose(draws["x"].mean(0), ups, atol=0.04)


def test_the_best_explanation_among_a_hundred_causes(build):
    model = build("""
        node cause[100], sign;
        for i in 0..99 { p(cause[i]) = [0.98, 0.02]; }
        p(sign | cause[i] for i in 0..99) = noisy_or(cause[i]: (i + 1) / 200 for i in 0..99);
    """)
    top = model.given(sign=1).top(2)
    assert [np.flatnonzero(one["cause"]).tolist() for one in top] == [[99], [98]]
    assert_close(top[0].log_joint, np.log(0.98**99 * 0.02 * 0.5))
    assert not model.best()["cause"].any()


def test_new_strengths_for_a_hundred_causes(build):
    model = build("""
        node cause[100], sign; param q = 0.5;
        for i in 0..99 { p(cause[i]) = [0.98, 0.02]; }
        p(sign | cause) = noisy_or(cause[i]: q for i in 0..99);
    """)
    assert_close(model.with_params(q=0.25).marginal("sign")[0], 0.995**100)
    with pytest.raises(BadEvidence):
        model.with_params(q=2)


def test_the_best_of_sixty_coins_with_a_known_sum(build):
    best = (
        build("""
        node coin[60]; node total : 0..60;
        for i in 0..59 { p(coin[i]) = bernoulli((i + 1) / 100); }
        p(total | coin[i] for i in 0..59) = exactly(sum(coin[i] for i in 0..59));
    """)
        .given(total=45)
        .best()
    )
    assert best["coin"].tolist() == [0] * 15 + [1] * 45


def test_marginal_map_of_many_children_of_one_hidden_node(build):
    best = build("""
        node kind, word[60];
        p(kind) = [0.6, 0.4];
        for i in 0..59 { p(word[i] | kind) = [[0.7, 0.3], [0.2, 0.8]]; }
    """).best("word")
    assert best["word"].all()
    assert_close(best.log_joint, np.log(0.6 * 0.3**60 + 0.4 * 0.8**60))


@pytest.mark.parametrize("seed", range(6))
def test_do_equals_the_network_with_its_edges_cut(build, seed):
    random = np.random.default_rng(seed)
    first, link, last = (random.dirichlet([1, 1], shape) for shape in [(), (2,), (2, 2)])
    model = build(f"""
        node c[3], y;
        p(c[0]) = {first.tolist()};
        for i in 1..2 {{ p(c[i] | c[i-1]) = {link.tolist()}; }}
        p(y | c[0], c[2]) = {last.tolist()};
    """)
    names = ["c[0]", "c[1]", "c[2]", "y"]
    fixed = {int(i): int(random.integers(2)) for i in random.permutation(4)[: 1 + seed % 3]}
    joint = np.zeros((2,) * 4)
    for s in product((0, 1), repeat=4):
        terms = [first[s[0]], link[s[0], s[1]], link[s[1], s[2]], last[s[0], s[2], s[3]]]
        joint[s] = np.prod([s[i] == fixed[i] if i in fixed else p for i, p in enumerate(terms)])
    cut = model.do({names[i]: state for i, state in fixed.items()})
    assert_close(cut.joint(*names).probs, joint)
    assert_close(np.exp(cut.given_rows({"y": [0, 1]}).log_evidence()), joint.sum((0, 1, 2)))
    node, state = next(iter(fixed.items()))
    with pytest.raises(ImpossibleEvidence):
        cut.given({names[node]: 1 - state}).marginals()


def test_do_rejects_potentials_and_soft_assignments(build):
    with pytest.raises(BadEvidence, match="directed"):
        build("node a; clique <a> psi = [1, 2];").do(a=1)
    with pytest.raises(BadEvidence, match="one state"):
        build("node a; p(a) = uniform;").do(a={0, 1})
