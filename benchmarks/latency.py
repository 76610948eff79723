"""Latency of one small query: a short HMM sequence and one row of naive Bayes.

    python benchmarks/latency.py [--target numpy numba] [--jobs hmm bayes] [--seed N] [--shapes N]

`hmm`: smoothing and Viterbi on one sequence of 15 to 30 steps with 3 to 40 states, with categorical
and Gaussian emissions, against hmmlearn with implementation="scaling". `bayes`: the class posterior
given 30 named real nodes, against scikit-learn's GaussianNB. Shapes and values depend on --seed.

Each call goes from the observations to the result through the public calls, and successive calls
get different observations. Every result is checked first. Times are CPU time per call on one core,
and a ratio is the peer's time over ours.
"""

import argparse
from functools import partial
from itertools import product

import timing  # isort: skip

import chains
import numpy as np
lazy from sklearn.naive_bayes import GaussianNB

import pgmc

CASE_COUNT, FEATURE_COUNT = 8, 30


def make_hmm_workloads(rng, shape_count):
    for states, steps in sorted(rng.integers((3, 15), (41, 31), (shape_count, 2)).tolist()):
        for kind in ("categorical", "Gaussian"):
            workload = chains.make_workload(rng, states, kind == "Gaussian", (CASE_COUNT, steps))
            yield f"{states} states, {steps} steps, {kind}", workload


def make_hmm_call(workload, query, target):
    model, run_query = chains.compile_model(workload, target), chains.QUERIES[query]
    return timing.cycle_cases(lambda x: run_query(model.given(x=x)), list(workload.observations))


def make_hmm_comparisons(rng, args):
    """Yield (title, the peer's call and then one for each target, a check of two results)."""
    for (key, workload), query in product(make_hmm_workloads(rng, args.shapes), chains.QUERIES):
        peer = chains.make_hmmlearn_queries(*workload[:3])[query]
        peer_call = timing.cycle_cases(peer, list(workload.observations[..., None]))
        calls = [make_hmm_call(workload, query, target) for target in args.target]
        yield f"{key}, {query}", [peer_call, *calls], partial(chains.results_agree, query, workload)


def make_bayes_call(prior, means, sds, rows, target):
    """`means` and `sds` have shape (class_count, FEATURE_COUNT)."""
    text = f"node label : 0..{len(prior) - 1}; p(label) = {prior.tolist()};"
    for i, (mean, sd) in enumerate(zip(means.T.tolist(), sds.T.tolist())):
        text += f"""node x{i} : real; param mean{i}[label] = {mean}, sd{i}[label] = {sd};
            p(x{i} | label) = normal(mean{i}[label], sd{i}[label]);"""
    model = pgmc.parse(text).compile(target)
    cases = [{f"x{i}": value for i, value in enumerate(row)} for row in rows.tolist()]
    return timing.cycle_cases(lambda case: model.given(case).marginal("label").probs, cases)


def make_bayes_comparisons(rng, args):
    for class_count in sorted(rng.choice(range(2, 11), min(args.shapes, 3), replace=False)):
        labels = np.arange(500) % class_count
        data = rng.normal(rng.normal(0, 0.3, (class_count, FEATURE_COUNT))[labels])
        peer, rows = GaussianNB().fit(data, labels), data[:CASE_COUNT]
        params = peer.class_prior_, peer.theta_, np.sqrt(peer.var_)
        peer_call = timing.cycle_cases(lambda x, p=peer: p.predict_proba(x)[0], list(rows[:, None]))
        calls = [make_bayes_call(*params, rows, target) for target in args.target]
        yield f"{class_count} classes", [peer_call, *calls], partial(np.allclose, rtol=0, atol=1e-9)


JOBS = {"hmm": ("hmmlearn", make_hmm_comparisons), "bayes": ("GaussianNB", make_bayes_comparisons)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target", nargs="+", default=["numpy", "numba"])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shapes", type=int, default=5, help="the number of model shapes")
    parser.add_argument("--budget", type=float, default=0.06, help="seconds for each figure")
    args = parser.parse_args()
    for job in args.jobs:
        (peer_name, make_comparisons), rng, ratios = JOBS[job], np.random.default_rng(args.seed), []
        timing.print_header(job, peer_name, *args.target, *(f"{t} ratio" for t in args.target))
        for title, calls, agree in make_comparisons(rng, args):
            expected, *actual = ([call() for _ in range(CASE_COUNT)] for call in calls)
            assert all(agree(results, expected) for results in actual), title
            times = np.array([timing.time_call(call, args.budget) for call in calls])
            ratios.append(times[0] / times[1:])
            cells = *map(timing.format_duration, times), *(f"{r:.2f}x" for r in ratios[-1])
            timing.print_row(title, *cells)
        means = (timing.format_ratios(column, 2) for column in zip(*ratios))
        timing.print_row("geometric mean", *[""] * len(times), *means)


if __name__ == "__main__":
    main()
