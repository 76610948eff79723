"""Pins the costs of plans, and checks the passes over ops against the reference interpreter."""

from random import Random

import numpy as np
import pytest

from pgmc_engine.backends.numpy import printer
from pgmc_engine.backends.numpy.interpreter import interpret
from pgmc_engine.plan.liveness import find_last_uses, hoist_constants
from pgmc_engine.plan.ordering import find_order
from pgmc_engine.plan.passes import OutputSpec, build_ops
from pgmc_engine.plan.tree import make_plan
from pgmc_runtime.semirings import LogSemiring


def make_grid(side):
    edges = [(i, i + 1) for i in range(side * side) if (i + 1) % side]
    return edges + [(i, i + side) for i in range(side * side - side)], [2] * side * side


def make_network(count):
    random = Random(0)
    scopes = [(*random.sample(range(i), min(i, 2)), i) for i in range(count)]
    return scopes, [random.choice([2, 3, 5]) for _ in range(count)]


def plan_graph(scopes, sizes, **options):
    return make_plan(scopes, sizes, find_order(scopes, sizes, **options).variables)


@pytest.mark.parametrize(
    ("graph", "expected"),
    [(make_grid(4), 316), (make_grid(16), 7_325_700), (make_network(70), 13_415_400)],
    ids=["small grid", "grid", "network"],
)
def test_operation_count(graph, expected):
    assert plan_graph(*graph, budget=10).operations == expected


@pytest.mark.parametrize("graph", [make_grid(16), make_network(70)], ids=["grid", "network"])
def test_order_search_beats_the_first_greedy_order(graph):
    assert 1.4 * plan_graph(*graph, budget=10).operations < plan_graph(*graph, budget=0).operations


def test_all_marginals_cost_a_small_multiple_of_the_forward_pass():
    scopes, sizes = make_grid(8)
    plan = plan_graph(scopes, sizes)
    ops = build_ops(plan, OutputSpec(marginals=tuple(range(64))), range(len(scopes)))
    assert sum(ops.list_clique_sizes()) < 3 * plan.operations


CHAIN = make_plan([(0,), (0, 1), (1, 2), (2, 3)], [3] * 4, [3, 2, 1, 0])


def test_barren_conditionals_are_folded_away():
    ops = build_ops(CHAIN, OutputSpec(marginals=(0,)), [0], {1: 1, 2: 2, 3: 3})
    assert [op.operands for op in ops.contractions] == [ops.inputs[:1]]


def test_constants_are_hoisted_and_only_temporaries_are_freed():
    ops = build_ops(CHAIN, OutputSpec(), [0])
    constant, dynamic = hoist_constants(ops)
    assert (len(constant), len(dynamic)) == (3, 1)
    assert set(find_last_uses(ops)) == {op.result.id for op in constant[:2]}


@pytest.mark.parametrize("block_lines", [4000, 7])
@pytest.mark.parametrize("log_domain", [False, True])
def test_printed_code_agrees_with_the_interpreter(log_domain, block_lines, monkeypatch):
    monkeypatch.setattr(printer, "_MAX_BLOCK_LINES", block_lines)
    (scopes, sizes), rng = make_network(25), np.random.default_rng(0)
    spec = OutputSpec(marginals=(0, 9, 24), beliefs=(3, 20), adjoints=(7,))
    ops = build_ops(plan_graph(scopes, sizes), spec, range(0, 25, 2), rows=5)
    logs = [
        rng.normal(size=[*(sizes[v] for v in x.axes), 5 if x.is_dynamic else 1]) for x in ops.inputs
    ]
    arrays = logs if log_domain else list(map(np.exp, logs))
    run = printer.compile_ops(ops, 5, log_domain)(*(array[..., 0] for array in arrays[1::2]))
    for actual, expected in zip(run(*arrays[::2]), interpret(ops, logs, LogSemiring())):
        for a, b in zip(actual, expected, strict=True):
            np.testing.assert_allclose(a if log_domain else np.log(a), b, atol=1e-11)


def test_linear_code_reads_no_global_but_numpy():
    scopes, sizes = make_network(40)
    ops = build_ops(
        plan_graph(scopes, sizes), OutputSpec(marginals=tuple(range(40))), range(0, 40, 2)
    )
    code = printer.print_ops(ops, 64)
    inputs = {
        x.id: np.ones([*(sizes[v] for v in x.axes), *[64] * x.is_dynamic]) for x in ops.inputs
    }
    namespace = {"__builtins__": {}, "np": np} | {f"t{i}": array for i, array in inputs.items()}
    exec("\n".join([*code.prepare, *code.run, f"total = {code.roots[0]}"]), namespace)
    np.testing.assert_allclose(namespace["total"], np.prod(sizes, dtype=float))
