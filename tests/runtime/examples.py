"""Specs that use each feature of the language, with their joint distributions in plain Python.

Nothing here uses pgmc.
"""

from collections.abc import Callable
from itertools import pairwise, product
from math import exp, inf, log, prod
from typing import NamedTuple

import numpy as np
from oracle import log_sum
from scipy import stats

BINARY = (0, 1)


class Reference(NamedTuple):
    """The exact results for one case or sequence.

    Attributes:
        nodes: Name -> (shape, states). The shape of a temporal node starts with its length.
        table: Unnormalized log posterior, with an axis for each element of `nodes`, in order.
    """

    evidence: dict
    nodes: dict
    table: np.ndarray
    log_weight: float
    log_evidence: float

    def compute_marginal(self, name):
        owners = [n for n, (shape, _) in self.nodes.items() for _ in range(prod(shape))]
        probs, axes = np.exp(self.table - log_sum(self.table)), set(range(len(owners)))
        marginals = [probs.sum(tuple(axes - {i})) for i in sorted(axes) if owners[i] == name]
        return np.reshape(marginals, (*self.nodes[name][0], -1))

    def compute_log_posterior(self, assignment):
        """Return ln P(assignment | evidence). Its values may have a leading axis of draws."""
        index = []
        for name, (shape, states) in self.nodes.items():
            indices = np.vectorize(list(states).index)(np.asarray(assignment[name], object))
            index += [*np.reshape(indices, (-1, prod(shape))).T]
        return self.table[tuple(index)] - log_sum(self.table)


class Example(NamedTuple):
    """A spec with rows of evidence.

    Attributes:
        nodes: Name -> (shape, states) of the discrete nodes; "t" stands for the length.
        compute_weight: The product of the discrete factors, from states, inputs and params by name.
        compute_density: The density of the observed real and count nodes, likewise.
        params: Replacements to try with `with_params`.
    """

    text: str
    nodes: dict
    rows: list
    compute_weight: Callable
    compute_density: Callable = lambda **_: 1.0
    params: dict = {}

    def make_reference(self, row, **params):
        length = max((len(value) for value in row.values() if isinstance(value, list)), default=0)
        nodes = {
            name: (tuple(length if size == "t" else size for size in shape), states)
            for name, (shape, states) in self.nodes.items()
        }
        prior, posterior = [], []
        for flat in product(*(product(s, repeat=prod(shape)) for shape, s in nodes.values())):
            states = {n: np.reshape(own, nodes[n][0])[()] for n, own in zip(nodes, flat)}
            prior.append(weight := self.compute_weight(**row | states | params))
            is_consistent = all(
                observed in (None, state)
                for name in nodes.keys() & row.keys()
                for observed, state in zip(np.ravel(row[name]), np.ravel(states[name]))
            )
            posterior.append(is_consistent and weight * self.compute_density(**row | states))
        sizes = [len(states) for shape, states in nodes.values() for _ in range(prod(shape))]
        table = np.reshape([log(weight) if weight else -inf for weight in posterior], sizes)
        return Reference(row, nodes, table, log_sum(table), log_sum(table) - log(sum(prior)))


def bernoulli(state, probability):
    return probability if state else 1 - probability


def compute_noisy_or_weight(x, y, q=0.6, **_):
    off = 0.95 * prod(1 - q * cause / (i + 1) for i, cause in enumerate(x))
    return prod(bernoulli(cause, 0.3) for cause in x) * bernoulli(y, 1 - off)


def compute_noisy_max_weight(x, y, q=0.5, **_):
    cumulative = np.cumsum([0.9, 0.07, 0.03]) * np.cumsum([1 - q, q / 4, 3 * q / 4]) ** x.sum()
    return prod(bernoulli(cause, 0.3) for cause in x) * np.diff(cumulative, prepend=0)[y]


def make_causal_examples(count):
    causes = f"node x[{count}]; for i in 0..{count - 1} {{ p(x[i]) = [0.7, 0.3]; }}"
    x, loop = {"x": ((count,), BINARY)}, f"for i in 0..{count - 1}"
    rows = [{"y": 1}, {"y": 0, "x": [1] + [None] * (count - 1)}, {}]
    strengths = f"noisy_or(x[i]: Q / (i + 1) {loop}, else: 0.05)"
    noisy_or = Example(
        f"{causes} node y; const Q = 0.6; p(y | x) = {strengths};",
        x | {"y": ((), BINARY)},
        rows,
        compute_noisy_or_weight,
    )
    return {
        f"noisy_or_{count}": noisy_or,
        f"noisy_or_params_{count}": noisy_or._replace(
            text=noisy_or.text.replace("const", "param").replace("Q", "q"), params={"q": 0.2}
        ),
        f"noisy_max_params_{count}": Example(
            f"""{causes} node y : 0..2; param q = 0.5; p(y | x) =
                noisy_max(x[i] == 1: [1 - q, q / 4, 3 * q / 4] {loop}, else: [0.9, 0.07, 0.03]);""",
            x | {"y": ((), range(3))},
            rows,
            compute_noisy_max_weight,
            params={"q": 0.9},
        ),
        f"exactly_{count}": Example(
            f"{causes} node y; p(y | x) = exactly(1 if sum(x) > 1 else 0);",
            x | {"y": ((), BINARY)},
            rows,
            lambda x, y: prod(bernoulli(cause, 0.3) for cause in x) * (y == (x.sum() > 1)),
        ),
    }


def compute_mixture_density(z, x=(None, None), v=(None, None), n=None, u=0, **_):
    density = prod(stats.norm.pdf(x[i], z * u + i, 1 + z) for i in BINARY if x[i] is not None)
    if known := [i for i in BINARY if v[i] is not None]:
        mean, covariance = np.array([[0, 1], [3, -2]][z]), np.array([[1, 0.5], [0.5, 2]])
        normal = stats.multivariate_normal(mean[known], covariance[np.ix_(known, known)])
        density *= normal.pdf([v[i] for i in known])
    return density * (1 if n is None else stats.poisson.pmf(n, 1 + 3 * z))


def compute_grid_weight(s, pixel, mode, J=0.4, **_):
    pairs = (s[0] * s[1]).sum() + (s[:, 0] * s[:, 1]).sum()
    return exp(J * pairs + (2 if mode == "strong" else 1) * (s * np.array(pixel)).sum())


def compute_crf_weight(y, f, v=((0.43, 0), (-1, 1.7)), **_):
    w = {"capital": [1.5, 0], "suffix": [-0.5, 2]}
    weighted = [step if isinstance(step, dict) else dict.fromkeys(step, 1) for step in f]
    energy = sum(w[n][s] * x for s, step in zip(y, weighted) for n, x in step.items() if n in w)
    return exp(energy + sum(v[a][b] for a, b in pairwise(y)))


def compute_factorial_weight(h, alarm, q=0.8, **_):
    transitions = [[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.2, 0.8]]]
    weight = prod(transitions[k][a][b] for k in BINARY for a, b in pairwise(h[:, k])) / 4
    return weight * prod(bernoulli(a, 1 - 0.9 * (1 - q) ** s.sum()) for a, s in zip(alarm, h))


EXAMPLES = {
    **make_causal_examples(3),
    **make_causal_examples(11),  # too many parents for a full table
    "mixture": Example(
        """node z; node x[2] : real; node v : real[2]; node n : count; input u : real;
        param mu[z, 2] = [[0, 1], [3, -2]]; const cov = [[1, 0.5], [0.5, 2]];
        p(z) = [0.75, 0.25]; p(v | z) = normal(mu[z], cov); p(n | z) = poisson(1 + 3 * z);
        for i in 0..1 { p(x[i] | z, u) = normal(z * u + i, 1 + z); }""",
        {"z": ((), BINARY)},
        [
            {"u": 2, "x": [1.5, None], "n": 2},
            {"u": -1, "v": [1, -1], "x": [0, 0]},
            {"u": 0, "v": [None, 0.5], "z": 1},
            {"u": 1},
        ],
        lambda z, **_: bernoulli(z, 0.25),
        compute_mixture_density,
    ),
    "grid_with_inputs": Example(
        """node s[2, 2] : {-1, 1}; input pixel[2, 2] : real; input mode : {weak, strong};
        param J = 0.4;
        for i in 0..1, j in 0..1 {
          clique <s[i,j]> energy = -(2 if mode == "strong" else 1) * s[i,j] * pixel[i,j];
          if i == 0 { clique <s[i,j], s[i+1,j]> energy = -J * s[i,j] * s[i+1,j]; }
          if j == 0 { clique <s[i,j], s[i,j+1]> energy = -J * s[i,j] * s[i,j+1]; }
        }""",
        {"s": ((2, 2), (-1, 1))},
        [
            {"pixel": [[0.3, -1], [0.2, 0.9]], "mode": "weak"},
            {"pixel": [[1, 0], [-2, 0.1]], "mode": "strong", "s": [[None, -1], [1, None]]},
        ],
        compute_grid_weight,
        params={"J": -1.5},
    ),
    "each_and_discrete_input": Example(
        """input mode : {off, on}; node c[2], lone : {a, b, c}; node y;
        for i in 0..1 { each p(c[i]) = [[0.2, 0.3, 0.5], [0.6, 0, 0.4]]; }
        p(lone | c[1]) = {c: [0, 0, 1]; else: [0.5, 0.3, 0.2]};
        p(y | mode, c[0]) = {on, a: [0.1, 0.9]; off, *: [0.55, 0.45]; else: [0.7, 0.3]};""",
        {"c": ((2,), "abc"), "lone": ((), "abc"), "y": ((), BINARY)},
        [{"mode": "on", "y": 1}, {"mode": "off", "lone": "b"}, {"mode": "on", "c": [None, "b"]}],
        lambda c, lone, y, mode: (
            [0.2, 0.3, 0.5]["abc".index(c[0])]
            * [0.6, 0, 0.4]["abc".index(c[1])]
            * (lone == "c" if c[1] == "c" else [0.5, 0.3, 0.2]["abc".index(lone)])
            * bernoulli(y, 0.45 if mode == "off" else 0.9 if c[0] == "a" else 0.3)
        ),
    ),
    "formula_of_a_discrete_input": Example(
        "input gear : 1..2; node y; param k = 0.4; p(y | gear) = bernoulli(k * gear);",
        {"y": ((), BINARY)},
        [{"gear": 1, "y": 1}, {"gear": 2}],
        lambda y, gear, k=0.4: bernoulli(y, k * gear),
        params={"k": 0.1},
    ),
    "crf": Example(
        """time t; node y[t]; input f[t] : features;
        param w[f, y] = {"capital": [1.5, 0]; "suffix": [-0.5, 2]};
        param v[y, y] = [[0.43, 0], [-1, 1.7]];
        clique <y[t]> energy = -w[f[t], y[t]];
        clique <y[t-1], y[t]> energy = -v[y[t-1], y[t]];""",
        {"y": (("t",), BINARY)},
        [
            {"f": [["capital"], [], ["suffix", "unknown"], {"capital": 0.5, "suffix": -2}]},
            {"f": [["suffix", "capital"], ["capital"]], "y": [None, 1]},
            {"f": [["suffix"]]},
        ],
        compute_crf_weight,
        params={"v": [[0, 2], [1, -3]]},
    ),
    "factorial_hmm": Example(
        """time t; node h[t, 2], alarm[t]; param q = 0.8;
        for k in 0..1 {
          p(h[0, k]) = uniform;
          each p(h[t, k] | h[t-1, k]) = [[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.2, 0.8]]];
        }
        p(alarm[t] | h[t, 0], h[t, 1]) = noisy_or(h[t, 0]: q, h[t, 1]: q, else: 0.1);""",
        {"h": (("t", 2), BINARY), "alarm": (("t",), BINARY)},
        [{"alarm": [0, None, 1]}, {"alarm": [1, 0], "h": [[None, 1], [0, None]]}],
        compute_factorial_weight,
        params={"q": 0.3},
    ),
    "vector_hmm": Example(
        """time t; node z[t]; node v[t] : real[2]; input u[t] : real; input gain : real;
        param mu[z, 2] = [[0, 1], [3, -2]]; const cov = [[1, 0.5], [0.5, 2]];
        p(z[0]) = [0.75, 0.25]; p(v[t] | z[t]) = normal(mu[z[t]], cov);
        p(z[t] | z[t-1]) = bernoulli(sigmoid(z[t-1] + gain * u[t-1]));""",
        {"z": (("t",), BINARY)},
        [
            {"gain": 2, "u": [0.5, -1, 0], "v": [[1, 0], [None, None], [None, -1]]},
            {"gain": -1, "u": [1, 1], "v": [[2, -1], [0, 0]]},
        ],
        lambda z, u, gain, **_: (
            bernoulli(z[0], 0.25)
            * prod(bernoulli(b, 1 / (1 + exp(-a - gain * x))) for (a, b), x in zip(pairwise(z), u))
        ),
        lambda z, v, **_: prod(compute_mixture_density(s, v=x) for s, x in zip(z, v)),
    ),
}
