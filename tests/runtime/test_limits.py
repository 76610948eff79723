"""Calls whose arguments imply huge arrays raise `TooLarge` before they allocate them."""

import tracemalloc

import pytest

import pgmc
from pgmc_runtime import TooLarge

LIMIT = 1 << 20
CHAIN = "time t; node y[t] : 0..49; p(y[0]) = uniform; p(y[t] | y[t-1]) = uniform;"
WIDE = "node a, b : 0..4999; p(a) = uniform; p(b) = uniform;"
CALLS = {
    "forecast": (CHAIN, lambda model: model.given(y=[1]).forecast("y", steps=10**7)),
    "steps": (CHAIN, lambda model: model.steps(10**8).marginal("y")),
    "sample": (WIDE, lambda model: model.sample(10**9)),
    "set_column": (WIDE, lambda model: model.given_rows({"a": [{1, 2}] * 20_000}).log_evidence()),
    "set_steps": (
        CHAIN.replace("49", "499"),
        lambda model: model.given(y=[{1, 2}] * 20_000).log_evidence(),
    ),
    "batch_marginals": (WIDE, lambda model: model.given_rows({"a": [1] * 200_000}).marginal("b")),
    "information": (
        WIDE + "clique <a, b> energy = (a == b);",
        lambda model: model.information("a", ["b"]),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_too_large_is_raised_before_the_allocation(name):
    text, call = CALLS[name]
    model = pgmc.parse(text).compile().with_limit(LIMIT)
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            call(model)
        assert tracemalloc.get_traced_memory()[1] < 128 << 20
    finally:
        tracemalloc.stop()
