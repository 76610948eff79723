"""Hidden Markov models against hmmlearn and dynamax, through the public calls.

    python benchmarks/chains.py [--target numpy numba] [--dynamax PYTHON] [--states 2 4 ...]

Each model has random dense transitions (or left-to-right ones, with --jobs ordered) and either
32 symbols or one Gaussian value per step. The data is sampled from the model and passed as arrays.
"Smoothing" gives every posterior and "Viterbi" the MAP path; both are timed from the observations
to the result, emission densities included, after the results have been checked. hmmlearn runs with
implementation="scaling". dynamax runs jitted in float64 in its own interpreter, pinned to one
core, with its data already on the device and its compilation not timed. Times are CPU time per
step. A ratio is the peer's time over ours: hmmlearn's for numpy, and the faster one's for numba.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from bisect import bisect
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import timing  # isort: skip

import numpy as np

SYMBOL_COUNT, SHORT_LENGTH, EMISSION_SD = 32, 20, 1.0
STATE_COUNTS = [2, 4, 16, 64, 256]
JOBS = {"long": "one long sequence", "short": "many short sequences", "ordered": "left to right"}
QUERIES = {
    "smoothing": lambda case: case.marginal("y").probs,
    "Viterbi": lambda case: case.best().states["y"],
}


class Workload(NamedTuple):
    initial: np.ndarray  # (state_count,)
    transition: np.ndarray  # (state_count, state_count)
    emission: np.ndarray  # means (state_count,), or probabilities (state_count, symbol_count)
    observations: np.ndarray  # (sequence_count, step_count)


def sample_observations(rng, initial, transition, emission, shape):
    state, path, cdfs = 0, [], transition.cumsum(axis=1)[:, :-1].tolist()
    for t, uniform in enumerate(rng.random(shape).ravel().tolist()):
        state = bisect(cdfs[state], uniform) if t % shape[1] else rng.choice(len(cdfs), p=initial)
        path.append(state)
    path = np.reshape(path, shape)
    if emission.ndim == 1:
        return rng.normal(emission[path], EMISSION_SD)
    return (emission.cumsum(axis=1)[path][..., :-1] < rng.random((*shape, 1))).sum(axis=-1)


def make_workload(rng, state_count, is_gaussian, shape, is_left_to_right=False):
    identity, initial = np.eye(state_count), np.full(state_count, 1 / state_count)
    transition = 0.5 * rng.dirichlet(np.ones(state_count), state_count) + 0.5 * identity
    if is_left_to_right:
        initial, exit_rate = identity[0], min(state_count / shape[1], 0.5)
        transition = (1 - exit_rate) * identity + exit_rate * np.eye(state_count, k=1)
        transition[-1, -1] = 1
    emission = rng.dirichlet(np.ones(SYMBOL_COUNT), state_count)
    if is_gaussian:
        emission = rng.permutation(np.linspace(-1, 1, state_count)) * np.log2(state_count)
    params = initial, transition, emission
    return Workload(*params, sample_observations(rng, *params, shape))


def make_workloads(job, state_counts, scale=1):
    for state_count, kind in product(state_counts, ("symbols", "Gaussian")):
        steps = scale * min(4e8 / state_count**2, 100_000) / (5 if job == "ordered" else 1)
        count = max(int(steps) // SHORT_LENGTH, 1)
        shape = (count, SHORT_LENGTH) if job == "short" else (1, count * SHORT_LENGTH)
        rng = np.random.default_rng(state_count)
        workload = make_workload(rng, state_count, kind == "Gaussian", shape, job == "ordered")
        yield f"{state_count} states, {kind}", workload


def compile_model(workload, target):
    import pgmc

    text = f"time t; node y[t] : 0..{len(workload.initial) - 1};"
    text += "p(y[0]) = ...; p(y[t] | y[t-1]) = ...;"
    if is_gaussian := workload.emission.ndim == 1:
        text += "node x[t] : real; param mu[y] = ...;"
        text += f"p(x[t] | y[t]) = normal(mu[y[t]], {EMISSION_SD});"
    else:
        text += f"node x[t] : 0..{SYMBOL_COUNT - 1}; p(x[t] | y[t]) = ...;"
    names = "p(y[0])", "p(y[t]|y[t-1])", "mu" if is_gaussian else "p(x[t]|y[t])"
    return pgmc.parse(text).compile(target).with_params(dict(zip(names, workload)))


def make_pgmc_calls(workload, target):
    model, rows = compile_model(workload, target), [{"x": x} for x in workload.observations]
    for query in QUERIES.values():  # planning is not timed
        query(model.given(x=rows[0]["x"][:SHORT_LENGTH]))
    bind = partial(model.given_rows, rows) if len(rows) > 1 else partial(model.given, rows[0])
    return {name: lambda query=query: query(bind()) for name, query in QUERIES.items()}


def make_hmmlearn_queries(initial, transition, emission):
    """Return functions of (observations, lengths=None), keyed as in `QUERIES`."""
    from hmmlearn import hmm

    if emission.ndim == 1:
        model = hmm.GaussianHMM(len(initial), implementation="scaling")
        model.means_, model.covars_ = emission[:, None], np.full((len(initial), 1), EMISSION_SD**2)
    else:
        model = hmm.CategoricalHMM(len(initial), implementation="scaling")
        model.emissionprob_ = emission
    model.startprob_, model.transmat_ = initial, transition
    return {"smoothing": model.predict_proba, "Viterbi": lambda *data: model.decode(*data)[1]}


def time_query(call):
    """Return CPU seconds per call, and the result. A slow call is not repeated."""
    seconds, result = timing.time_once(call)
    return seconds if seconds > 0.3 else timing.time_call(call, 0.06), result


def time_dynamax(directory):
    """Time each saved workload and save the results. Runs in dynamax's interpreter."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.hidden_markov_model import hmm_posterior_mode, hmm_smoother

    def score(emission, observations):
        if emission.ndim == 1:
            return jax.scipy.stats.norm.logpdf(observations[:, None], emission, EMISSION_SD)
        return jax.numpy.log(emission).T[observations]

    functions = (
        jax.jit(lambda p, a, b, x: hmm_smoother(p, a, score(b, x)).smoothed_probs),
        jax.jit(lambda p, a, b, x: hmm_posterior_mode(p, a, score(b, x))),
    )
    times = {}
    for path in sorted(Path(directory).glob("*.npz")):
        *params, observations = map(jax.numpy.asarray, np.load(path).values())
        for name, function in zip(QUERIES, functions):
            call = partial(function.lower(*params, observations[0]).compile(), *params)
            seconds, result = time_query(lambda f=call, x=observations[0]: f(x).block_until_ready())
            times[f"{path.stem}.{name}"] = seconds
            np.save(path.with_suffix(f".{name}.npy"), result)
    print(json.dumps(times))


def run_dynamax(python, workloads):
    with tempfile.TemporaryDirectory() as directory:
        for key, workload in workloads.items():
            np.savez(Path(directory, key), *workload)
        output = subprocess.check_output([python, __file__, "--peer", directory])
        times = json.loads(output.splitlines()[-1])
        return {key: (t, np.load(Path(directory, f"{key}.npy"))) for key, t in times.items()}


def summarize_result(query, workload, result):
    """Return the posteriors, or the Viterbi path's log weight, since ties may break differently."""
    if query == "smoothing":
        return np.ravel(result)
    initial, transition, emission, x = workload
    path = np.reshape(result, x.shape)
    fit = np.log(emission[path, x]) if emission.ndim > 1 else -((x - emission[path]) ** 2) / 2
    with np.errstate(divide="ignore"):
        transitions = np.log(transition[path[:, :-1], path[:, 1:]])
        return np.log(initial[path[:, 0]]).sum() + transitions.sum() + fit.sum()


def results_agree(query, workload, *results):
    actual, expected = (summarize_result(query, workload, result) for result in results)
    return np.allclose(actual, expected, rtol=1e-11, atol=1e-7)


def make_jobs(options):
    for job in JOBS:
        for key, workload in make_workloads(job, STATE_COUNTS, options.scale / 4):
            for query, call in make_pgmc_calls(workload, options.target).items():
                summarize = partial(summarize_result, query, workload)
                yield timing.Job(f"chains {job}", f"{key}, {query}", call, summarize)


def compare_peers(job, args):
    workloads = dict(make_workloads(job, args.states))
    dynamax = run_dynamax(args.dynamax, workloads) if args.dynamax and job != "short" else {}
    ratios = {target: [] for target in args.target}
    titles = [f"{t} vs {'fastest' if t == 'numba' and dynamax else 'hmmlearn'}" for t in ratios]
    timing.print_header(JOBS[job], "hmmlearn", *["dynamax"] * bool(dynamax), *ratios, *titles)
    for key, workload in workloads.items():
        calls, x = [make_pgmc_calls(workload, t) for t in args.target], workload.observations
        for query, peer in make_hmmlearn_queries(*workload[:3]).items():
            times, results = zip(*(time_query(by_query[query]) for by_query in calls))
            agrees = partial(results_agree, query, workload, results[0])
            assert all(map(agrees, results)), (key, query)
            try:
                peers = [time_query(partial(peer, x.reshape(-1, 1), [x.shape[1]] * len(x)))]
            except ValueError:  # its forward pass has underflowed
                peers = [(np.inf, np.nan)]
            peers += [dynamax[f"{key}.{query}"]] if dynamax else []
            peer_times = [seconds if agrees(result) else np.inf for seconds, result in peers]
            assert min(peer_times) < np.inf or job == "ordered", (key, query)
            step_times = np.array([*peer_times, *times]) / x.size
            cells = [timing.format_duration(t) if t < np.inf else "wrong" for t in step_times]
            for target, seconds in zip(args.target, times):
                ratio = (min(peer_times) if target == "numba" else peer_times[0]) / seconds
                ratios[target] += [ratio] * int(ratio < np.inf)
                cells.append(f"{ratio:.1f}x" if ratio < np.inf else "")
            timing.print_row(f"{key}, {query}", *cells)
    means = map(timing.format_ratios, ratios.values())
    timing.print_row("geometric mean", *[""] * len(step_times), *means)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", default=["numpy", "numba"])
    parser.add_argument("--dynamax", metavar="PYTHON", help="an interpreter that has dynamax")
    parser.add_argument("--states", nargs="+", type=int, default=STATE_COUNTS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peer:
        sys.exit(time_dynamax(args.peer))
    for job in args.jobs:
        compare_peers(job, args)


if __name__ == "__main__":
    main()
