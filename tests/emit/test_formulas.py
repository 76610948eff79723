"""A printed formula has the value that the tree evaluator gives."""

import numpy as np
import pytest

from pgmc.emit.formulas import Scope, print_formula
from pgmc_engine.factors import kernels
from pgmc_engine.factors.expressions import ELEMENTWISE, call
from pgmc_engine.factors.formulas import Frame
from pgmc_runtime.nodes import Domain, Param

SIZES, LOOPS = (2, 3), {"i": np.array([0, 2, 1, 0])}
PARAMS = {"k": np.array(-1.5), "w": np.array([[0.0, 2, -3], [1e-3, 0.5, 7]])}
DECLARED = {
    name: Param(name, value, tuple(Domain(range(size)) for size in value.shape))
    for name, value in PARAMS.items()
}
LEAVES = [0, 1, 2, -3, 2**40, 0.5, -0.25, 1e200, np.inf, call("param", "k"), call("loop", "i")]
LEAVES += [call("state", 0), call("state", 1)] * 3
ARITIES = dict.fromkeys([*ELEMENTWISE, "logaddexp"], [2]) | {"if": [3]}
ARITIES |= dict.fromkeys(["neg", "abs", "exp", "log", "sqrt", "sigmoid", "log_sigmoid", "not"], [1])
ARITIES |= dict.fromkeys(["+", "*", "min", "max", "any", "all"], [2, 3, 6])


def make_term(rng, depth):
    if not depth or rng.random() < 0.1:
        return LEAVES[rng.integers(len(LEAVES))]
    op = rng.choice([*ARITIES, "choose", "param", "index", "component", *"+-*/"]).item()
    count = rng.choice(ARITIES.get(op, [3]))
    args = [make_term(rng, depth - 1) for _ in range(count)]
    index = call("state", 0) if rng.random() < 0.5 else call("<", args[0], call("state", 1))
    if op == "choose":
        return call(op, index, *args[1:])
    if op == "component":
        return call(op, call("stack", *args[1:]), index)
    if op in ("param", "index"):
        array = "w" if op == "param" else np.array([[1, 0, -2], [5, 3, 4]])
        return call(op, array, index, [call("state", 1), call("loop", "i"), 2][rng.integers(3)])
    return call(op, *args)


@pytest.mark.parametrize("seed", range(10))
@np.errstate(all="ignore")
def test_printed_formula_equals_its_tree(seed):
    rng, frame = np.random.default_rng(seed), Frame(LOOPS, PARAMS, SIZES)
    for _ in range(100):
        term = call("+", make_term(rng, rng.integers(1, 5)), 0)
        printed = print_formula(term, Scope(["a", "b"], SIZES), DECLARED)
        namespace = dict(vars(kernels))
        for name, (op, key) in printed.arguments.items():
            is_array = op in ("constant", "param")
            namespace[name] = call(op, key).evaluate(frame) if not is_array else key
            namespace |= {name: PARAMS[key]} if op == "param" else {}
        exec(source := "\n".join([*printed.statements, f"result = {printed.result}"]), namespace)
        actual, expected = np.broadcast_arrays(namespace["result"], term.evaluate(frame))
        np.testing.assert_allclose(1.0 * actual, 1.0 * expected, rtol=1e-12, err_msg=source)
