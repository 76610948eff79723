"""Every example spec builds, and its module runs."""

from pathlib import Path

import numpy as np
import pytest

import pgmc

SPECS = sorted((Path(__file__).parent.parent / "specs").glob("*.pgm"))


def generate_inputs(model):
    random = np.random.default_rng(0)
    for node in model.definition.nodes:
        if node.is_input:
            shape = (4,) * node.is_temporal + node.shape + (node.width,) * bool(node.width)
            if node.kind == "features":
                yield node.name, [[name] for name in random.choice(node.domain.states, 4)]
            else:
                yield node.name, random.choice(node.states or [0.0, 1.0], shape)


@pytest.mark.parametrize("path", SPECS, ids=lambda path: path.stem)
def test_spec_builds_and_samples(path):
    model = pgmc.read(path).compile()
    is_wide = sum(node.element_count for node in model.definition.nodes) > 50
    case = (model.steps(4) if model.definition.is_temporal else model).given(
        dict(generate_inputs(model))
    )
    draws = case.sample(2, seed=0, **({"method": "gibbs", "iterations": 2} if is_wide else {}))
    assert set(draws) == set(model.nodes)
    if not is_wide:
        first = case.given({name: values[0] for name, values in draws.items()})
        assert np.isfinite(first.log_evidence())
