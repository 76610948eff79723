"""Random specs have the same semantics as their text has in Python."""

import math
import random
from itertools import combinations, product

import networkx
import numpy as np
import pytest
from language.lowering_helpers import assert_close, compute_weights, enumerate_weights, lower_text

from pgmc.diagnostics import SpecError
from pgmc_engine.definition import CausalIndependence

NODES = 'node a; node b : {-1, 2, 0.5}; node c : 1..3; node w : {x, y, "z z"};'
DOMAINS = [(0, 1), (-1, 2, 0.5), (1, 2, 3), ("x", "y", "z z")]
CONSTS = "const K = 2, V = [0.5, -1, 3]; param g = 0.25, u[c] = [1, 2, 4];"
PYTHON = {"K": 2, "V": [0.5, -1, 3], "g": 0.25, "u": {1: 1, 2: 2, 3: 4}, "exp": math.exp}
LEAVES = ["a", "b", "c", "K", "g", "u[c]", "V[a+1]", "V[c-1]", "2", "0", "0.5", '(w == "y")']
FORMS = [
    "{} + {}",
    "{} - {} - {}",
    "{} * {}",
    "({}) / 4",
    "({}) // 2",
    "({}) % 3",
    "-{}",
    "-({}) ** 2",
    "({} < {})",
    "({} >= {} != {})",
    "({} == {})",
    "({} and {})",
    "({} or {} or {})",
    "(not {})",
    "({} if {} else {})",
    "abs({})",
    "min({}, {})",
    "max([{}, {}, {}])",
    "any([{}, {}])",
    "({} in (0, 1, 2))",
    '({} if w not in ["x", "z z"] else {})',
    '(("x" if {} else "y") == w)',
    "sum({} * k for k in range(3) if k != a)",
    "all(k < {} for k in V)",
    "[{}, {}][a]",
    "(V[2*c-2] if c < 3 else {})",
]


def make_expression(rng, depth):
    if not depth:
        return rng.choice(LEAVES)
    form = rng.choice(FORMS)
    return form.format(
        *[make_expression(rng, rng.randrange(depth)) for _ in range(form.count("{}"))]
    )


@pytest.mark.parametrize("seed", range(10))
def test_expressions_match_python(seed):
    rng = random.Random(seed)
    for _ in range(25):
        text = make_expression(rng, 3)

        def compute_expected(a, b, c, w, text=text):
            return math.exp(-eval(text, {**PYTHON, "a": a, "b": b, "c": c, "w": w}) / 1e3)

        actual = compute_weights(f"{NODES} {CONSTS} clique <a, b, c, w> energy = ({text}) / 1e3;")
        assert_close(actual, enumerate_weights(DOMAINS, compute_expected))


INDICES = ["i", "j", "i+1", "j-1", "2-i", "(i+j)%3", "i//2", "1", "min(i, j)"]
CONDITIONS = ["1", "i < j", "i+1 < 3 and j > 0", "(i + j) % 2", "i == 1 or j == 2", "not i"]


@pytest.mark.parametrize("seed", range(6))
def test_loop_is_rejected_only_if_an_instance_is_invalid(seed):
    rng = random.Random(seed)
    for _ in range(50):
        (x, y, z), test = rng.choices(INDICES, k=3), rng.choice(CONDITIONS)
        first = rng.choice(["0", "i", "2-i"])
        text = f"""node s[3, 3];
            for i in 0..2, j in {first}..2 {{ if {test} {{
              clique <s[{x}, j], s[{y}, {z}]> psi = 1 + i * s[{x}, j] + (j + 1) * s[{y}, {z}];
            }} }}
            for v in s {{ clique <v> psi = 1; }}"""
        instances = [
            (i, j, *eval(f"({x}, j), ({y}, {z})", {"i": i, "j": j}))
            for i in range(3)
            for j in range(eval(first, {"i": i}), 3)
            if eval(test, {"i": i, "j": j})
        ]
        if any(u == v or not {*u, *v} <= {0, 1, 2} for _, _, u, v in instances):
            with pytest.raises(SpecError):
                lower_text(text)
            continue
        s = np.indices([2] * 9).reshape(3, 3, *[2] * 9)
        assert_close(
            compute_weights(text),
            math.prod(1 + i * s[u] + (j + 1) * s[v] for i, j, u, v in instances),
        )


@pytest.mark.parametrize("seed", range(6))
def test_directed_loop_is_rejected_only_for_a_cycle_or_a_duplicate_cpd(seed):
    rng = random.Random(seed)
    for _ in range(40):
        text, graph, children = "node s[3, 3];", networkx.DiGraph(), []
        for test in rng.sample(CONDITIONS, rng.randint(1, 2)):
            x, y, z = (f"({index}) % 3" for index in rng.choices(INDICES, k=3))
            x = rng.choice(["i", "i", x])
            text += (
                f"for i in 0..2, j in 0..2 {{ if {test} {{ p(s[{x}, j] | s[{y}, {z}]) = ... }} }}"
            )
            for i, j in product(range(3), repeat=2):
                if eval(test, {"i": i, "j": j}):
                    child, parent = eval(f"({x}, j), ({y}, {z})", {"i": i, "j": j})
                    graph.add_edge(parent, child)
                    children.append(child)
        if networkx.is_directed_acyclic_graph(graph) and len(set(children)) == len(children):
            implied = lower_text(text).definition.params[-1]
            assert implied.axes[0].size == 9 - len(children) or len(children) == 8
        else:
            with pytest.raises(SpecError, match="cycle|twice|one p|already"):
                lower_text(text)


@pytest.mark.parametrize("seed", range(4))
def test_first_matching_row_applies(seed):
    rng = random.Random(seed)
    for _ in range(40):
        keys = [[rng.choice([*d, "*"]) for d in DOMAINS[1:]] for _ in range(rng.randint(1, 5))]
        probabilities = [rng.randrange(101) / 100 for _ in keys]

        def find_first_match(assignment, keys=keys):
            matches = (all(k in ("*", s) for k, s in zip(row, assignment)) for row in keys)
            return next((index for index, match in enumerate(matches) if match), -1)

        forms = ["[{0:.2f}, {1}]", "{{1: {1}, 0: {0:.2f}}}", "[1 - {1}, {1}]", "[1 - {1}*g*4, {1}]"]
        rows = [
            ", ".join("*" if key == "*" else repr(key) for key in row)
            + ": "
            + rng.choice(forms).format(1 - probability, probability)
            for row, probability in zip(keys, probabilities)
        ]
        text = f"""{NODES} {CONSTS} clique <b, c, w> psi = 1;
            p(a | b, c, w) = {{ {"; ".join(rows)}; else: uniform }};"""
        if {find_first_match(s) for s in product(*DOMAINS[1:])} >= set(range(len(keys))):
            on = enumerate_weights(
                DOMAINS[1:], lambda *s, c=probabilities: [*c, 0.5][find_first_match(s)]
            )
            assert_close(compute_weights(text), [1 - on, on])
        else:
            with pytest.raises(SpecError, match="never used"):
                lower_text(text)


@pytest.mark.parametrize(
    "formula, structured",
    [
        ("any(v == 2 for v in x)", True),
        ("all(x)", True),
        ("max(x)", True),
        ("min(x[0], x[1] + 1, 1, x[3])", True),
        ("sum(x)", True),
        ("x[0] + x[1] - x[2] + 2", True),
        ("x[0] == 1 or x[1] == 2 or x[3] > 0", True),
        ("sum(x) >= 3", True),
        ("2 if sum(x) > 5 else 1 if sum(x) > 2 else 0", True),
        ("2 < sum(x) <= 5", True),
        ("sum(x[i] == x[i+1] for i in range(3))", True),
        ("sum(0.5 * v for v in x) > 1", True),
        ("sum(x) % 2", True),
        ("sum(0.1 * v for v in x) > 0.3", False),
        ("max(x) - min(x)", False),
        ("x[0] * x[1]", False),
    ],
)
def test_exactly_matches_python(formula, structured):
    text = f"node x[4] : 0..2; node y : 0..8; clique <x> psi = 1; p(y | x) = exactly({formula});"
    expected = enumerate_weights(
        [range(3)] * 4 + [range(9)], lambda *s: eval(formula, {"x": s[:4]}) == s[4]
    )
    assert_close(compute_weights(text), expected)
    assert (
        isinstance(lower_text(text).definition.templates[0].body, CausalIndependence) == structured
    )


@pytest.mark.parametrize("name, wins", [("noisy_max", max), ("noisy_min", min)])
def test_noisy_max_and_min(name, wins):
    rng = np.random.default_rng(0)
    by_a, by_b, (by_c, leak) = (rng.dirichlet([1] * 3, size) for size in (2, 3, 2))
    text = f"""node a; node b : {{x, y, z}}; node c; node d : {{none, mild, bad}};
        clique <a, b, c> psi = 1;
        p(d | a, b, c) = {name}(
          a: {by_a.tolist()},
          b: {{z: {by_b[2].tolist()}; x: {by_b[0].tolist()}; else: {by_b[1].tolist()}}},
          c == 0: {by_c.tolist()},
          else: {leak.tolist()});"""

    def compute_expected(a, b, c, d):
        rows = [by_a[a], by_b[b], leak] + [by_c] * (c == 0)
        levels = (one for one in product(range(3), repeat=len(rows)) if wins(one) == d)
        return sum(math.prod(row[k] for row, k in zip(rows, one)) for one in levels)

    assert_close(
        compute_weights(text),
        enumerate_weights([range(2), range(3), range(2), range(3)], compute_expected),
    )


@pytest.mark.parametrize("causes", [4, 40])
def test_computed_scopes(causes):
    strengths = np.zeros((3, causes))
    strengths[:, :4] = [[0.5, 0, 0.25, 0], [0, 0, 0, 0], [0.1, 0.2, 0, 0.9]]
    text = f"""const Q = {strengths.tolist()}, N = {causes};
        node cause[4], sign[3];
        for i in 0..3 {{ each p(cause[i]) = [0.9, 0.1]; }}
        for j in 0..2 {{
          p(sign[j] | cause[i] for i in 0..N-1 if Q[j,i] > 0) =
            noisy_or(cause[i]: Q[j,i] for i in 0..N-1 if Q[j,i] > 0, else: 0.01 * j);
        }}"""

    def compute_expected(*s):
        off = (1 - strengths[:, :4] * s[:4]).prod(axis=1) * (1 - 0.01 * np.arange(3))
        return np.where(s[4:], 1 - off, off).prod() * np.where(s[:4], 0.1, 0.9).prod()

    assert_close(compute_weights(text), enumerate_weights([(0, 1)] * 7, compute_expected))


@pytest.mark.parametrize("word", ["cliques", "maximal_cliques"])
@pytest.mark.parametrize("seed", range(5))
def test_clique_loops_match_enumeration(word, seed):
    names = ["a", "s[0]", "s[1]", "s[2]", "s[3]", "b"]
    edges = random.Random(seed).sample(list(combinations(range(6), 2)), 9)
    text = f"""node a, s[4], b; clique <a> psi = 1; clique <b> psi = 1;
        edge {", ".join(f"{names[u]} -- {names[v]}" for u, v in edges)};
        for v in s {{ clique <v> psi = 1; }}
        for Q in {word} {{
          clique Q energy = sum(u*v for u, v in pairs(Q)) - 0.3 * len(Q) * Q[0]; }}"""
    used = sorted({end for edge in edges for end in edge})
    subsets = (set(q) for size in range(1, 7) for q in combinations(used, size))
    cliques = [q for q in subsets if set(combinations(sorted(q), 2)) <= set(edges)]
    if word == "maximal_cliques":
        cliques = [q for q in cliques if not any(q < other for other in cliques)]

    def compute_expected(*s):
        pairs = sum(s[u] * s[v] for q in cliques for u, v in combinations(q, 2))
        return math.exp(-pairs + sum(0.3 * len(q) * s[min(q)] for q in cliques))

    assert_close(compute_weights(text), enumerate_weights([(0, 1)] * 6, compute_expected))


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_temporal_factors_match_enumeration(length):
    text = """time t; node c, y[t, 2];
        p(c) = [0.4, 0.6];
        for k in 0..1 {
          p(y[0, k]) = bernoulli(0.2 + 0.1 * k);
          p(y[t+1, k] | y[t, 1-k], c) = bernoulli(0.1 + 0.3 * y[t, 1-k] + 0.2 * c);
        }
        p(y[2, 1] | y[0, 0]) = bernoulli(0.5 + 0.4 * y[0, 0]);
        clique <y[t-2, 0], y[t, 0]> psi = 1 + y[t-2, 0] + 2 * y[t, 0];
        clique <y[0, 1], y[t, 1]> psi = 1 + y[0, 1] * y[t, 1];
        for n in [1, 3] { clique <y[n, 0]> psi = [1, 5]; }"""

    def compute_expected(c, *flat):
        y = np.reshape(flat, (length, 2))
        on = np.vstack([[0.2, 0.3], 0.1 + 0.3 * y[:-1, ::-1] + 0.2 * c])
        on[2:3, 1] = 0.5 + 0.4 * y[0, 0]
        weight = [0.4, 0.6][c] * np.where(y, on, 1 - on).prod()
        weight *= (1 + y[:-2, 0] + 2 * y[2:, 0]).prod() * (1 + y[0, 1] * y[1:, 1]).prod()
        return weight * 5 ** y[1:4:2, 0].sum()

    assert_close(
        compute_weights(text, length),
        enumerate_weights([(0, 1)] * (1 + 2 * length), compute_expected),
    )
