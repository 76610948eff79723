"""A Gaussian HMM with textbook log-domain recursions, and helpers for the temporal tests."""

import numpy as np
from oracle import log_sum, logs_of

from pgmc_engine.model import get_compiled_model
from pgmc_engine.temporal.engine import get_engine
from pgmc_engine.temporal.unrolled import UnrolledSolver
from pgmc_runtime import Case


def assert_close(actual, expected, atol=1e-9):
    np.testing.assert_allclose(np.asarray(actual, float), expected, rtol=1e-11, atol=atol)


def unroll_case(case):
    """Return the same evidence as a case of the unrolled static model."""
    solver = UnrolledSolver(get_compiled_model(case._state))
    return Case(*solver.unroll(case._evidence))


def count_batch(batch, params=None):
    """Return the log weights and the expected counts of a batch, under other `params` if given."""
    engine = get_engine(get_compiled_model(batch._state.replace_params(params or {})))
    return engine.compute_expected_counts(engine.prepare_sequences(batch._evidence))


class ReferenceHmm:
    """`kind` selects the transition matrix, and `spacing` is the distance between the means."""

    def __init__(self, build, states, kind, spacing=1.0):
        dense = np.random.default_rng(states).dirichlet(np.ones(states), states)
        identity = np.eye(states)
        ordered = 0.99 * identity + 0.01 * np.eye(states, k=1)
        ordered[-1, -1] = 1
        transitions = {
            "mixing": dense,
            "sticky": 0.002 * dense + 0.998 * identity,
            "ordered": ordered,
            "cycle": np.roll(identity, 1, axis=1),
        }[kind]
        self.log_transitions, self.means = logs_of(transitions), spacing * np.arange(states)
        self.model = build(f"""
            time t; node y[t] : 0..{states - 1}; node x[t] : real;
            param mu[y] = {self.means.tolist()};
            p(y[0]) = uniform; p(y[t] | y[t-1]) = ...; p(x[t] | y[t]) = normal(mu[y[t]], 1);
        """).with_params({"p(y[t]|y[t-1])": transitions})

    def sample_observations(self, length):
        return self.model.steps(length).sample(seed=length)["x"][0]

    def _compute_log_emissions(self, x):
        logs = np.nan_to_num(-0.5 * (x[:, None] - self.means) ** 2 - 0.5 * np.log(2 * np.pi))
        logs[0] -= np.log(len(self.means))  # the initial distribution
        return logs

    def run_reference(self, x):
        """Return (log likelihood, filtered, smoothed, Viterbi score, transition counts)."""
        emissions, transitions = self._compute_log_emissions(x), self.log_transitions
        alpha, beta, scores = emissions.copy(), np.zeros(emissions.shape), emissions[0]
        log_likelihood, counts = 0.0, np.zeros(transitions.shape)
        for t in range(len(x)):
            if t:
                alpha[t] += log_sum(alpha[t - 1, :, None] + transitions, 0)
                scores = (scores[:, None] + transitions).max(axis=0) + emissions[t]
            log_likelihood += (normalizer := log_sum(alpha[t]))
            alpha[t] -= normalizer
        for t in range(len(x) - 1, 0, -1):
            pairs = transitions + emissions[t] + beta[t]
            beta[t - 1] = (logs := log_sum(pairs, 1)) - logs.max()
            counts += np.exp((pairs := pairs + alpha[t - 1, :, None]) - log_sum(pairs))
        smoothed = np.exp(alpha + beta - log_sum(alpha + beta, 1)[:, None])
        return log_likelihood, np.exp(alpha), smoothed, scores.max(), counts

    def score_path(self, x, path):
        emissions = self._compute_log_emissions(x)[np.arange(len(x)), path]
        return self.log_transitions[path[:-1], path[1:]].sum() + emissions.sum()
