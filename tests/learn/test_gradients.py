"""Gradients against finite differences."""

import numpy as np
import pytest
from oracle import RandomModel

import pgmc
from pgmc.learn import _close_domains
from pgmc.learn.autodiff import DERIVATIVE_RULES, GradientAccumulator
from pgmc.learn.coordinates import Coordinates
from pgmc.learn.initialization import generate_initial_params
from pgmc.learn.problem import FitProblem
from pgmc.learn.roles import ParamRoles
from pgmc.learn.shards import WorkerContext
from pgmc.learn.sources import LocalSource
from pgmc.learn.statistics import Request
from pgmc_engine.factors.expressions import ELEMENTWISE, call
from pgmc_engine.factors.formulas import Frame, evaluate

UNARY = ["neg", "abs", "exp", "log", "sqrt", "sigmoid", "log_sigmoid", "expm1", "not"]
VARIADIC = ["+", "*", "min", "max", "any", "all"]


def compute_finite_differences(function, x, step=1e-6):
    return np.array([function(x + d) - function(x - d) for d in step * np.eye(len(x))]) / (2 * step)


@pytest.mark.parametrize("op", sorted({*ELEMENTWISE, *DERIVATIVE_RULES, "stack", "component"}))
def test_operation_gradient_matches_finite_differences(op):
    rng = np.random.default_rng(1)
    state, loop = call("state", 0), call("loop", "i")
    a, b = call("param", "w", state, loop), call("param", "w", 2, call("%", call("+", loop, 1), 2))
    c, vector = call("*", a, call("param", "w", 0, 1)), call("param", "w", state)
    args = {
        "if": (call("<", a, b), b, c),
        "choose": (state, a, 2.0, c),
        "stack": (a, 1.0, c),
        "component": (call("exp", vector), loop),
    }.get(op, (c,) if op in UNARY else (a, 1.1, b, c) if op in VARIADIC else (c, b))
    term, x = call(op, *args), rng.uniform(0.5, 2, 6)

    def frame(x):
        return Frame({"i": np.arange(2)}, {"w": x.reshape(3, 2)}, (3,))

    seed = rng.normal(size=np.broadcast_shapes(np.shape(evaluate(term, frame(x))), (3, 2, 1)))
    gradient = GradientAccumulator(frame(x).params, {"w"})
    gradient.add_term(term, frame(x), seed)
    actual = gradient.compute_totals().get("w", np.zeros(6)).ravel()
    expected = compute_finite_differences(lambda x: (seed * evaluate(term, frame(x))).sum(), x)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert expected.any() == (op in DERIVATIVE_RULES or op in ("stack", "component"))


def check_gradient(text, rows, pseudo=False):
    ir = pgmc.parse(text).ir
    source = LocalSource(rows, ir.definition, {})
    roles = ParamRoles(_close_domains(ir, source, 1)[0].definition)
    problem = FitProblem(
        roles, source.load_shards(WorkerContext(roles, "numpy", 1 << 30), None), 0.3, 0.2, 4
    )
    coordinates = Coordinates(
        problem, next(generate_initial_params(problem, 0, 0)), list(roles.free)
    )

    def objective(x):
        params = coordinates.to_params(x)
        actual = source.compute_statistics(
            Request(params, "gradient", frozenset(roles.free), pseudo)
        )
        bonus, gradient = coordinates.compute_gradient(x, params, actual.gradients)
        return actual.log_likelihood + bonus, gradient

    rng = np.random.default_rng(0)
    objective(coordinates.initial)  # fills the caches, which must be valid elsewhere too
    x = coordinates.initial + rng.normal(0, 0.05, len(coordinates.initial))
    directions = np.eye(len(x)) if len(x) <= 12 else rng.normal(size=(6, len(x)))
    expected = compute_finite_differences(
        lambda t: objective(x + t @ directions)[0], np.zeros(len(directions))
    )
    np.testing.assert_allclose(directions @ objective(x)[1], expected, rtol=1e-5, atol=1e-5)
    params = coordinates.to_params(x)
    squares = source.compute_statistics(
        Request(params, "curvature", frozenset(roles.free), pseudo)
    ).gradients
    assert (coordinates.compute_curvature(x, params, squares) >= 0).all()
    reference = source.compute_statistics(
        Request(params, "updates", frozenset(), pseudo)
    ).log_likelihood
    bonus = coordinates.compute_gradient(x, params, {})[0]
    assert reference + bonus == pytest.approx(objective(x)[0])


CAUSES = ", ".join(f"c[{i}]: q[{i}]" for i in range(11))

STATIC = {
    "logistic": """node y; input u[2] : real; input g : {a, b, c};
        param w[2] = [0.3, -0.2], b[g] = [0, 0.1, 0.2];
        p(y | u[0], u[1], g) = bernoulli(sigmoid(sum(w[i] * u[i] for i in 0..1) + b[g]));""",
    "probabilities": """node a, b, d; param q = 0.3, r[a] = [0.2, 0.6], s = 0.1;
        p(a) = [q, 1 - q]; p(b | a) = bernoulli(r[a]);
        p(d | a, b) = {0, 0: [s, 1 - s]; 1, 1: [1 - q*s, q*s]; else: [0.5, 0.5]};""",
    "tied rows": """node a, b, d : 0..2;
        param T[a, a] = [[0.5, 0.5, 0], [0.2, 0.3, 0.5], [0.1, 0.1, 0.8]];
        p(a) = T[1]; p(b | a) = T[a]; p(d | b) = T[b];""",
    "small noisy or": """node a, b, e; param q = 0.7, leak = 0.1; p(a) = uniform; p(b) = uniform;
        p(e | a, b) = noisy_or(a: q, b: q * q, else: leak);""",
    "large noisy or": f"""node c[11], e; param q[11] = {[0.3] * 11}, leak = 0.1;
        for i in 0..10 {{ p(c[i]) = [0.8, 0.2]; }}
        p(e | c[i] for i in 0..10) = noisy_or({CAUSES}, else: leak);""",
    "unordered causes": """node a, b, e; node d : 0..2; input u[2] : real; param q = 0.3, w = 0.4;
        p(a) = uniform; p(b) = uniform; p(d) = uniform;
        p(e | a, d, b, u[0]) = noisy_or(b: sigmoid(w * u[0]), a: q * sigmoid(w), else: q / 3);""",
    "softmax": """node y : 0..1; input u[2] : real; param a = 0.3, b = -0.2;
        p(y | u[0]) = [exp(a) / (exp(a) + exp(b * u[0])),
          exp(b * u[0]) / (exp(a) + exp(b * u[0]))];""",
    "noisy max": """node a, b; node e : 0..2; param T[a, e] = [[1, 0, 0], [0.2, 0.3, 0.5]], s = 0.2;
        p(a) = uniform; p(b) = uniform;
        p(e | a, b) = noisy_max(a: T[a],
          b: [[1, 0, 0], [s, s, 1 - 2*s]], else: [0.8, 0.1, 0.1]);""",
    "densities": """node z; node x, y : real; node n : count; input u[2] : real;
        param mu[z] = [0, 2], sd[z] = [1, 2], a = 0.5, v = 2, rate[z] = [1, 3];
        p(z) = [0.4, 0.6]; p(x | z) = normal(mu[z], sd[z]);
        p(y | z, u[0]) = normal(a * u[0] + mu[z], sqrt(v));
        p(n | z, u[1]) = poisson(rate[z] * exp(a * u[1]));""",
    "vectors": """node z; node v, w : real[2]; param m[z, 2] = [[0, 1], [2, 0]], a = 1, b = 0.2;
        param S[z, 2, 2] = [[[1, 0.3], [0.3, 2]], [[2, 0], [0, 1]]];
        p(z) = [0.4, 0.6]; p(v | z) = normal(m[z], S[z]);
        p(w | z) = normal([a * z, b], [[a, b], [b, 2]]);""",
    "grid": """node s[2, 3] : {-1, 1}; input u[2] : real; param J = 0.3, h = 0.2;
        for i in 0..1, j in 0..2 {
          clique <s[i,j]> energy = -h * s[i,j] * u[i];
          if i < 1 { each clique <s[i,j], s[i+1,j]> psi = [[2, 1], [1, 2]]; }
          if j < 2 { clique <s[i,j], s[i,j+1]> energy = -J * s[i,j] * s[i,j+1]; }
        }""",
    "mixed": """node a, b, d; node x : real; param k = 2, e = 0.3;
        p(a) = [0.3, 0.7]; p(b | a) = bernoulli(sigmoid(e * a)); p(x | b) = normal(b, k);
        clique <b, d> psi = k if b == d else 1; clique <a, d> energy = [[0, 1], [inf, 0.5]];""",
    "features": """node y : 0..2; input f : features; input g : {a, b, c};
        param w[f, y] = {"p": [0.1, 0, 0.3]; "q": [0, 0.2, 0]}, v[f, g] = {"p": [0.1, 0.2, 0.3]};
        clique <y> energy = -w[f, y] + y * v[f, g] ** 2;""",
}


def make_rows(text, missing_rate):
    model, rng, rows = pgmc.parse(text).compile(), np.random.default_rng(2), []
    for number in range(12):
        inputs = {
            "u": rng.normal(size=2),
            "g": "abc"[number % 3],
            "f": [{"p": 0.5, "r": 2.0}, ["q"], [], ["p", "q"]][number % 4],
        }
        row = {name: inputs[name] for name in model.inputs}
        for name, (value,) in model.given(row).sample(1, seed=number).items():
            lost = rng.random(np.shape(value)) < missing_rate
            row[name] = np.where(lost, None, value).tolist()
        rows.append(row)
    return rows


@pytest.mark.parametrize("missing_rate", [0, 0.3])
@pytest.mark.parametrize("name", STATIC)
def test_static_model_gradients(name, missing_rate):
    check_gradient(STATIC[name], make_rows(STATIC[name], missing_rate))


@pytest.mark.parametrize("name", ["grid", "mixed", "features"])
def test_pseudo_likelihood_gradients(name):
    check_gradient(STATIC[name], make_rows(STATIC[name], 0), pseudo=True)


def test_random_mixed_model_gradients():
    for seed in range(8):
        oracle = RandomModel(seed, "mixed", nodes=4, zeros=False)
        rows = dict(pgmc.parse(oracle.text).compile().sample(10, seed=seed))
        check_gradient(oracle.text, rows, pseudo=True)
        del rows["n1"]
        check_gradient(oracle.text, rows)


TEMPORAL = {
    "chain field": """time t; node y[t] : 0..2; input f[t] : features;
        param w[f, y] = {"p": [0.1, 0, 0.3]; "q": [0, 0.2, 0]}, k = 0.5;
        clique <y[t]> energy = -w[f[t], y[t]];
        clique <y[t-1], y[t]> psi = [[2, 1, 0], [1, 2, 1], [1, 1, 3]];
        clique <y[t-2], y[t]> energy = k * (y[t-2] == y[t]);""",
    "driven": """time t; node g; node y[t]; node x[t] : real; input u[t] : real;
        param a[y] = [0.5, -0.5], mu[y] = [0, 2], sd[g] = [1, 2];
        p(g) = [0.4, 0.6]; p(y[0]) = [0.3, 0.7];
        p(y[t] | y[t-1], u[t]) = bernoulli(sigmoid(a[y[t-1]] * u[t]));
        p(x[t] | y[t], g) = normal(mu[y[t]], sd[g]);""",
    "mixed": """time t; node a[t], b[t]; node n[t] : count; param r[b] = [1, 3], q = 0.6;
        p(a[0]) = [0.5, 0.5];
        p(a[t] | a[t-1], b[t-1]) = noisy_or(a[t-1]: q, b[t-1]: 0.3, else: 0.2);
        clique <a[t], b[t]> psi = [[2, 1], [1, 3]]; p(n[t] | b[t]) = poisson(r[b[t]]);""",
}


@pytest.mark.parametrize("missing_rate", [0, 0.3])
@pytest.mark.parametrize("name", TEMPORAL)
def test_temporal_model_gradients(name, missing_rate):
    model, rng, rows = pgmc.parse(TEMPORAL[name]).compile(), np.random.default_rng(3), []
    for length in (1, 2, 7, 4, 4):
        inputs = {"u": rng.normal(size=length), "f": [["p"], {"q": 2.0}, [], ["p", "q"]] * 2}
        row = {name: inputs[name][:length] for name in model.inputs}
        for node, (value,) in model.steps(length).given(row).sample(1, seed=length).items():
            row[node] = np.where(rng.random(np.shape(value)) < missing_rate, None, value).tolist()
        rows.append(row)
    check_gradient(TEMPORAL[name], rows)
