"""Dispatch depends on earlier queries, from any thread; the results must not."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from oracle import KINDS, RandomModel, log_sum

from pgmc_runtime import ImpossibleEvidence, likelihood


@pytest.mark.parametrize("seed", range(6))
def test_recurring_patterns_from_several_threads(build, seed):
    oracle = RandomModel(seed, KINDS[seed % 3], nodes=6, extreme=seed % 2)
    names = oracle.names[-2:]
    model = build(f"{oracle.text}\nquery {', '.join(names)} | n0;")

    def check(job):
        given, table = job
        case = model.given(given)
        assert case.log_weight() == pytest.approx(log_sum(table), abs=1e-9)
        if log_sum(table) == -np.inf:
            with pytest.raises(ImpossibleEvidence):
                case.marginals(*names)
            return
        for name, marginal in [*case.marginals().items(), *case.marginals(*names).items()]:
            np.testing.assert_allclose(marginal.probs, oracle.posterior(table, name), atol=1e-10)
        np.testing.assert_allclose(
            case.joint(*names).probs, oracle.posterior(table, *names), atol=1e-10
        )
        assert table[oracle.position(case.best().states, oracle.names)] == pytest.approx(
            table.max()
        )

    jobs = [oracle.evidence(likelihood if i % 3 == 0 else None) for i in range(40)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(check, jobs + jobs[:4] * 4))
