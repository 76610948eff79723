"""Fitting, against pyAgrum's EM, hmmlearn's Baum-Welch and CRFsuite; and the taggers' accuracy.

    python benchmarks/fitting.py CORPUS [--jobs JOB...] [--target numba]

CORPUS holds networks/alarm.bif.gz and text/en_ewt-{train,test}.tsv.gz. Every time is CPU time on
one core for a whole public call: reading the data in memory, every iteration and, for pgmc, writing
the fitted spec. Both sides start from the same params, and their results are compared before a
time is shown.

Jobs: `em` on samples of alarm with a fifth of the values missing, per row and iteration (pyAgrum
gets fewer rows, or it would take an hour); `hmm` on sequences of 5 to 45 steps sampled from random
models; `tagger`, an HMM counted from the treebank; and `crf` on the same, with the first letter
and, in lower case, the word, its suffixes of one and three letters, and both neighbours. The CRFs
have l2 = 0.1. CRFsuite runs 100 iterations, and pgmc also stops at 20, to show its accuracy by
then. pgmc has a weight for every feature and tag, and CRFsuite only for the pairs that occur.
"""

import argparse
import gzip
import tempfile
from functools import partial
from pathlib import Path

import timing  # isort: skip

import chains
import networks
import numpy as np
lazy import pandas as pd
lazy import pyagrum as gum
lazy import pycrfsuite
lazy from hmmlearn.hmm import CategoricalHMM, GaussianHMM

import pgmc

EM_ROW_COUNTS, EM_ITERATIONS, HMM_ITERATIONS = (200, 20_000), 10, 20
TAGGER = """
time t;
domain tags = ...;
domain words = ... else "<unk>";
node y[t] : tags;
node x[t] : words;
p(y[0]) = ...;
p(y[t] | y[t-1]) = ...;
p(x[t] | y[t]) = ...;
"""
CRF = """
time t;
domain tags = ...;
node y[t] : tags;
input f[t] : features;
param w[f, tags] = ..., v[tags, tags] = ...;
clique <y[t]> energy = -w[f[t], y[t]];
clique <y[t-1], y[t]> energy = -v[y[t-1], y[t]];
"""


def make_fit_call(spec, data, iterations, target, **options):
    def call():
        fit = spec.fit(data, max_iter=iterations, tol=0, target=target, **options)
        assert len(fit.history) == iterations
        return fit

    return call


def make_em_workload(corpus):
    spec, rng = pgmc.read(corpus / "networks/alarm.bif.gz"), np.random.default_rng(0)
    frame = pd.DataFrame(networks.sample_network(spec.compile(), max(EM_ROW_COUNTS), rng))
    return spec, frame.mask(rng.random(frame.shape) < 0.2)


def make_hmm_workloads(scale=1):
    """Yield (title, spec, its initial, transition and emission params, sequences)."""
    rng = np.random.default_rng(0)
    for states, kind in ((4, "symbols"), (16, "symbols"), (64, "symbols"), (4, "reals")):
        initial, transition = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), states)
        text = f"""time t; node y[t] : 0..{states - 1}; p(y[0]) = {initial.tolist()};
            p(y[t] | y[t-1]) = {transition.tolist()};"""
        if kind == "symbols":
            emission = rng.dirichlet(np.ones(50), states)
            text += f"node x[t] : 0..49; p(x[t] | y[t]) = {emission.tolist()};"
        else:
            emission = np.arange(float(states))
            text += f"""node x[t] : real; p(x[t] | y[t]) = normal(mu[y[t]], sd[y[t]]);
                param mu[y] = {emission.tolist()}, sd[y] = {[chains.EMISSION_SD] * states};"""
        lengths = rng.integers(5, 46, max(int(scale * (500 if states > 16 else 2000)), 50))
        params = initial, transition, emission
        samples = chains.sample_observations(rng, *params, (len(lengths), 45))
        sequences = [{"x": row[:length]} for row, length in zip(samples, lengths)]
        yield f"Baum-Welch, {states} states, {kind}", pgmc.parse(text), params, sequences


def read_sentences(corpus, split):
    with gzip.open(corpus / f"text/en_ewt-{split}.tsv.gz", "rt", encoding="utf-8") as file:
        blocks = file.read().strip("\n").split("\n\n")
    pairs = (zip(*(line.split("\t") for line in block.split("\n"))) for block in blocks)
    return [(list(words), list(tags)) for words, tags in pairs]


def extract_features(words):
    lower = [word.lower() for word in words]
    windows = zip(words, ["<s>", *lower], lower, [*lower[1:], "</s>"])
    return [
        [f"w={w}", f"first={word[0]}", f"s1={w[-1]}", f"s3={w[-3:]}", f"-1={left}", f"+1={right}"]
        for word, left, w, right in windows
    ]


def make_crf_workload(corpus):
    """Return the training sequences, and the test sequences without their tags."""
    train = [{"f": extract_features(x), "y": y} for x, y in read_sentences(corpus, "train")]
    return train, [{"f": extract_features(x)} for x, _ in read_sentences(corpus, "test")]


def fit_tagger(corpus, target):
    options = {"columns": ["x", "y"], "prior": 0.01, "min_count": 2, "target": target}
    return pgmc.parse(TAGGER).fit(corpus / "text/en_ewt-train.tsv.gz", **options)


def make_tagging_call(fit, rows, target):
    model = fit.spec.compile(target)
    return lambda: model.given_rows(rows).best("y").states["y"]


def make_jobs(options):
    job, target = partial(timing.Job, "fitting"), options.target
    spec, frame = make_em_workload(options.corpus)
    for count in EM_ROW_COUNTS:
        rows = frame[: max(int(count * options.scale / 2), min(EM_ROW_COUNTS))]
        yield job(f"EM, {len(rows):,} rows", make_fit_call(spec, rows, EM_ITERATIONS, target))
    for title, spec, _, sequences in make_hmm_workloads(options.scale / 2):
        yield job(title, make_fit_call(spec, sequences, HMM_ITERATIONS, target))
    yield job("HMM tagger", partial(fit_tagger, options.corpus, target))
    train, test = make_crf_workload(options.corpus)
    call = make_fit_call(pgmc.parse(CRF), train[: int(3000 * options.scale)], 10, target, l2=0.1)
    yield job("CRF training", call, tolerance=1e-5)
    yield job("CRF tagging", make_tagging_call(call(), test, target), summarize=len)


def time_best_of(rounds, call):
    return min((timing.time_once(call) for _ in range(rounds)), key=lambda pair: pair[0])


def print_comparison(job, seconds, peer, peer_seconds, note=""):
    ours, theirs = map(timing.format_duration, (seconds, peer_seconds))
    timing.print_row(job, ours, peer, theirs, f"{peer_seconds / seconds:,.1f}x", note)


def format_accuracy(predictions, corpus):
    pairs = zip(predictions, read_sentences(corpus, "test"))
    return f"{np.mean([a == b for actual, (_, tags) in pairs for a, b in zip(actual, tags)]):.2%}"


def compare_em(corpus, target):
    spec, frame = make_em_workload(corpus)
    model, rows = spec.compile(), frame[: min(EM_ROW_COUNTS)]
    network = networks.to_pyagrum(model)

    def fit_peer():
        learner = gum.BNLearner(rows.fillna("?"), network, ["?"])
        learner.setNumberOfThreads(1)
        learner.useEMWithDiffCriterion(1e-30, 0.0)
        learner.useSmoothingPrior(1e-9)
        learner.EMsetMaxIter(3)
        return learner.learnParameters(network), learner.EMnbrIterations()

    peer_seconds, (learned, iterations) = timing.time_once(fit_peer)
    params = {}
    for name, (child, (parents, _)) in zip(model.params, networks.read_cpts(model).items()):
        table = learned.cpt(child)
        params[name] = table.toarray().transpose([*map(table.names[::-1].index, [*parents, child])])
    expected = model.with_params(params).given_rows(rows).log_evidence().sum()
    # pgmc sums out a missing leaf instead of imputing it, so it converges slightly faster.
    actual = make_fit_call(spec, rows, iterations, target)().log_likelihood
    assert -1e-6 < actual - expected < 0.01 * abs(expected), (actual, expected)
    for count in EM_ROW_COUNTS:
        seconds, _ = time_best_of(2, make_fit_call(spec, frame[:count], EM_ITERATIONS, target))
        times = seconds / count / EM_ITERATIONS, "pyAgrum", peer_seconds / len(rows) / iterations
        print_comparison(f"EM, alarm, {count:,} rows", *times, "per row and iteration")


def compare_hmm(corpus, target):
    options = {"n_iter": HMM_ITERATIONS, "tol": -np.inf, "init_params": ""}
    for title, spec, (initial, transition, emission), sequences in make_hmm_workloads():
        if emission.ndim > 1:
            peer = CategoricalHMM(len(initial), n_features=50, implementation="scaling", **options)
            peer.emissionprob_ = emission
        else:
            peer = GaussianHMM(len(initial), covars_prior=0, implementation="scaling", **options)
            peer.means_, peer.covars_ = emission[:, None], np.ones((len(initial), 1))
        peer.startprob_, peer.transmat_ = initial, transition
        columns = [sequence["x"] for sequence in sequences]
        data = np.concatenate(columns)[:, None], list(map(len, columns))
        peer_seconds, _ = timing.time_once(partial(peer.fit, *data))
        seconds, fit = time_best_of(2, make_fit_call(spec, sequences, HMM_ITERATIONS, target))
        np.testing.assert_allclose(fit.log_likelihood, peer.score(*data), rtol=1e-8)
        note = f"{len(sequences):,} sequences, {HMM_ITERATIONS} iterations"
        print_comparison(title, seconds, "hmmlearn", peer_seconds, note)


def measure_tagger(corpus, target):
    seconds, fit = time_best_of(2, partial(fit_tagger, corpus, target))
    rows = [{"x": words} for words, _ in read_sentences(corpus, "test")]
    note = f"accuracy {format_accuracy(make_tagging_call(fit, rows, target)(), corpus)}"
    timing.print_row("HMM tagger, from the file", timing.format_duration(seconds), "", "", "", note)


def compare_crf(corpus, target):
    train, test = make_crf_workload(corpus)

    def fit_peer(path):
        trainer = pycrfsuite.Trainer(verbose=False)
        for row in train:
            trainer.append(row["f"], row["y"])
        trainer.set_params({"c1": 0, "c2": 0.1, "max_iterations": 100, "delta": 0, "epsilon": 0})
        trainer.train(path)
        assert len(trainer.logparser.iterations) == 100

    with tempfile.TemporaryDirectory() as directory:
        peer_seconds, _ = timing.time_once(lambda: fit_peer(f"{directory}/model"))
        tagger = pycrfsuite.Tagger()
        with tagger.open(f"{directory}/model"):
            peer_tagging, peer_tags = time_best_of(10, lambda: [tagger.tag(s["f"]) for s in test])
    for count in (20, 100):
        seconds, fit = timing.time_once(
            make_fit_call(pgmc.parse(CRF), train, count, target, l2=0.1)
        )
        tagging, tags = time_best_of(10, make_tagging_call(fit, test, target))
        title = f"CRF training, {count} iterations against 100"
        note = (
            f"accuracy {format_accuracy(tags, corpus)} against {format_accuracy(peer_tags, corpus)}"
        )
        print_comparison(title, seconds, "CRFsuite", peer_seconds, note)
    print_comparison("CRF tagging", tagging, "CRFsuite", peer_tagging)


JOBS = {"em": compare_em, "hmm": compare_hmm, "tagger": measure_tagger, "crf": compare_crf}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--target", choices=["numpy", "numba"], default="numpy")
    args = parser.parse_args()
    timing.print_header("job", "pgmc", "peer", "its time", "ratio", "")
    for job in args.jobs:
        JOBS[job](args.corpus, args.target)


if __name__ == "__main__":
    main()
