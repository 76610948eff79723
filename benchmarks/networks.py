"""Exact inference on Bayesian networks, against the fastest of the peers' exact engines.

    python benchmarks/networks.py DIR [NETWORK...] [--jobs JOB...] [--target numba] [--ck PYTHON]

DIR holds NAME.bif.gz files. A random fifth of the nodes is observed, with values sampled from the
network for each case and passed as state names. Both sides go through their public calls and read
every requested posterior; pyAgrum keeps its engine and updates the evidence. Results are compared
before anything is timed, and planning is excluded on both sides.

Jobs: `all` marginals of one case; the same for `rows` of a batch; `one` target node; the `best`
(MAP) assignment; and all marginals when the observed nodes are `changing` with every call.

The peers are pyAgrum's two engines and, with --ck, compiled-knowledge, under an interpreter that
has it. That one runs `all`, `rows` and `changing`; neither peer takes a batch. A cell ends in CK
where it was the faster, and a note lists where it was wrong or timed out.
"""

import argparse
import json
import re
import subprocess
from functools import cached_property, partial
from graphlib import TopologicalSorter
from pathlib import Path

import timing  # isort: skip

import numpy as np
lazy import pyagrum as gum

import pgmc

JOBS = ("all", "rows", "one", "best", "changing")
MAX_PEER_ENTRIES = 2e8  # pyAgrum's Shafer-Shenoy engine allocates its whole junction tree


def read_cpts(model):
    """Return {child: (parents, CPT)} from the params, which are named `p(child|parent,...)`."""
    scopes = {name: re.findall(r"[^|,`]+", name[2:-1]) for name in model.params}
    return {child: (parents, model.params[name]) for name, (child, *parents) in scopes.items()}


def sample_network(model, row_count, rng):
    """Return {node: state names}. Unlike `model.sample`, it is the same in every pgmc version."""
    cpts, indices = read_cpts(model), {}
    for name in TopologicalSorter({name: cpt[0] for name, cpt in cpts.items()}).static_order():
        parents, table = cpts[name]
        cdf = table.cumsum(axis=-1)[tuple(map(indices.get, parents))]
        indices[name] = (cdf < rng.random((row_count, 1)) * cdf[..., -1:]).sum(axis=-1)
    return {name: np.array(states)[indices[name]] for name, states in model.nodes.items()}


def to_pyagrum(model):
    """Copy the model's CPTs: pyAgrum's own reader keeps 7 digits, and rejects `child`."""
    network = gum.BayesNet()
    for name, states in model.nodes.items():
        network.add(gum.LabelizedVariable(name, "", list(map(str, states))))
    for child, (parents, table) in read_cpts(model).items():
        for parent in reversed(parents):
            network.addArc(parent, child)
        network.cpt(child).fillWith(table.ravel().tolist())
    return network


def make_peer_engines(network, case):
    for engine_type in (gum.LazyPropagation, gum.ShaferShenoyInference):
        engine = engine_type(network)
        engine.setNumberOfThreads(1)
        engine.setEvidence(case)
        tree = engine.junctionTree()
        shapes = ([network.variable(v).domainSize() for v in tree.clique(c)] for c in tree.nodes())
        entry_count = sum(np.prod(shape, dtype=float) for shape in shapes)
        if engine_type is gum.LazyPropagation or entry_count < MAX_PEER_ENTRIES:
            yield engine


def query_peer(engine, names, case, same_nodes=True):
    engine.updateEvidence(case) if same_nodes else engine.setEvidence(case)
    engine.makeInference()
    return [engine.posterior(name) for name in names]


def query_marginals(model, names, case):
    marginals = model.given(case).marginals(*names[: len(names) == 1])
    return [marginals[name].probs for name in names]


class Workload:
    """A compiled network and seeded evidence for it."""

    def __init__(self, path, target, seed=0):
        self.model, self.rng = pgmc.read(path).compile(target=target), np.random.default_rng(seed)
        self.nodes = list(self.model.nodes)
        self.samples = sample_network(
            self.model, 20_000 if len(self.nodes) < 300 else 2000, self.rng
        )
        self.observed = self.choose_observed()
        self.hidden = [name for name in self.nodes if name not in self.observed]
        self.targets = self.rng.choice(self.hidden, 3, replace=False).tolist()
        self.cases = [self.get_case(row, self.observed) for row in range(200)]

    def choose_observed(self):
        count = max(1, round(len(self.nodes) / 5))
        return self.rng.choice(self.nodes, count, replace=False).tolist()

    def get_case(self, row, names):
        return {name: str(self.samples[name][row]) for name in names}

    @cached_property
    def changing_cases(self):
        return [self.get_case(row, self.choose_observed()) for row in range(2000)]

    def make_marginals_call(self, names, cases):
        return timing.cycle_cases(partial(query_marginals, self.model, names), cases)

    def make_rows_call(self, row_count):
        batch = {
            name: self.samples[name][:row_count].astype(str).tolist() for name in self.observed
        }
        return lambda: self.model.given_rows(batch).marginals()

    def make_best_call(self):
        return timing.cycle_cases(lambda case: self.model.given(case).best(), self.cases)


def make_jobs(options):
    for network in options.networks:
        work = Workload(options.corpus / "networks" / f"{network}.bif.gz", options.target)
        row_count = 1 + int(options.scale * min(100_000 / len(work.nodes), 5000))
        for job, title, call in (
            ("all", "", work.make_marginals_call(work.hidden, work.cases)),
            ("rows", "", work.make_rows_call(row_count)),
            *(("one", f", {t}", work.make_marginals_call([t], work.cases)) for t in work.targets),
            ("best", "", work.make_best_call()),
            ("changing", "", work.make_marginals_call(work.nodes, work.changing_cases)),
        ):
            limit = 3 if job == "changing" else 0.2
            yield timing.Job(f"networks {job}", network + title, call, warm_up_seconds=limit)


def time_marginals(work, peer, names, cases, budget):
    call, same_nodes, peer_times = work.make_marginals_call(names, cases), cases is work.cases, []
    actual, *_ = [call() for _ in range(4 if same_nodes else timing.WARM_UP_CALLS)]
    for engine in make_peer_engines(peer, cases[0]):
        if len(names) == 1:
            engine.setTargets(set(names))
        peer_call = timing.cycle_cases(
            partial(query_peer, engine, names, same_nodes=same_nodes), cases
        )
        for probs, expected in zip(actual, peer_call()):
            np.testing.assert_allclose(probs, expected.toarray(), atol=1e-9)
        peer_times.append(timing.time_call(peer_call, budget, rounds=2))
    return timing.time_call(call, budget), min(peer_times)


def time_rows(work, case_seconds, budget):
    row_count = int(np.clip(15 * budget / case_seconds, 20, len(work.samples[work.nodes[0]])))
    call = work.make_rows_call(row_count)
    marginals = call()
    for row, case in enumerate(work.cases[:3]):
        for name, expected in zip(work.hidden, query_marginals(work.model, work.hidden, case)):
            np.testing.assert_allclose(marginals[name].probs[row], expected, atol=1e-12)
    return timing.time_call(call, budget, rounds=2) / row_count


def time_best(work, peer, budget):
    engine = gum.LazyPropagation(peer)  # the only engine that has mpe
    engine.setNumberOfThreads(1)
    peer_call = timing.cycle_cases(lambda c: engine.updateEvidence(c) or engine.mpe(), work.cases)
    call = work.make_best_call()
    log_joint = call().log_joint
    try:
        shortfall = log_joint - work.model.given(peer_call().todict(withLabels=True)).log_evidence()
        assert shortfall >= -1e-9
        peer_time = timing.time_call(peer_call, budget, rounds=1) if shortfall <= 1e-9 else None
    except gum.GumException, MemoryError:  # "Empty tensor", on all but the smallest networks
        peer_time = None
    return timing.time_call(call, budget), peer_time


def time_ck(model, jobs, args):
    """Return seconds for each of `jobs`, which maps to (names, cases), and an error or None."""
    tables = [
        ([child, *parents], np.moveaxis(table, -1, 0).ravel().tolist())
        for child, (parents, table) in read_cpts(model).items()
    ]
    nodes = {name: list(map(str, states)) for name, states in model.nodes.items()}
    request = json.dumps({"nodes": nodes, "tables": tables, "jobs": jobs, "budget": args.budget})
    command = [args.ck, Path(__file__).with_name("compiled_knowledge.py")]
    try:
        process = subprocess.run(
            command, input=request, text=True, capture_output=True, timeout=args.ck_seconds
        )
    except subprocess.TimeoutExpired:
        return {}, f"not finished in {args.ck_seconds:g} s"
    if process.returncode:
        return {}, f"failed ({(process.stderr.splitlines() or [process.returncode])[-1]})"
    results = json.loads(process.stdout)
    for job, (names, cases) in jobs.items():
        for expected, actual in zip(query_marginals(model, names, cases[0]), results[job][0]):
            if not np.allclose(actual, expected, rtol=0, atol=1e-9):
                return {}, "wrong"
    return {job: seconds for job, (_, seconds) in results.items()}, None


def measure_network(path, args):
    work, times, ck_jobs = Workload(path, args.target, args.seed), {}, {}
    peer = to_pyagrum(work.model)
    if {"all", "rows"} & set(args.jobs):
        times["all"] = time_marginals(work, peer, work.hidden, work.cases, args.budget)
        ck_jobs["all"] = work.hidden, work.cases
    if "rows" in args.jobs:
        times["rows"] = time_rows(work, times["all"][0], args.budget), times["all"][1]
    if "one" in args.jobs:
        pairs = [time_marginals(work, peer, [t], work.cases, args.budget / 3) for t in work.targets]
        times["one"] = tuple(np.mean(pairs, axis=0))
    if "best" in args.jobs:
        times["best"] = time_best(work, peer, args.budget)
    if "changing" in args.jobs:
        times["changing"] = time_marginals(work, peer, work.nodes, work.changing_cases, args.budget)
        ck_jobs["changing"] = work.nodes, work.changing_cases[:200]
    ck_times, error = time_ck(work.model, ck_jobs, args) if args.ck and ck_jobs else ({}, None)
    return times, ck_times | {"rows": ck_times.get("all")}, error


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--target", default="numpy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--budget", type=float, default=0.3, help="seconds for each figure")
    parser.add_argument("--ck", metavar="PYTHON", help="an interpreter with compiled-knowledge")
    parser.add_argument("--ck-seconds", type=float, default=8, help="its timeout for each network")
    args = parser.parse_args()
    networks_by_error, ratios = {}, {job: [] for job in args.jobs}
    timing.print_header("network", *args.jobs)
    for name in args.networks or sorted(p.name[:-7] for p in args.directory.glob("*.bif.gz")):
        times, ck_times, error = measure_network(args.directory / f"{name}.bif.gz", args)
        if error:
            networks_by_error.setdefault(error, []).append(name)
        cells = []
        for job in args.jobs:
            seconds, peer_time = times[job]
            suffix = " CK" if ck_times.get(job) and ck_times[job] < peer_time else ""
            peer_time = ck_times[job] if suffix else peer_time
            ratios[job] += [peer_time / seconds] if peer_time else []
            ratio = f"{peer_time / seconds:,.1f}x" if peer_time else "peer fails"
            cells.append(f"{timing.format_duration(seconds)}, {ratio}{suffix}")
        timing.print_row(name, *cells)
    means = (timing.format_ratios(column) if column else "" for column in ratios.values())
    timing.print_row("geometric mean", *means)
    for error, names in networks_by_error.items():
        print(f"\ncompiled-knowledge, {error}: {', '.join(names)}.")


if __name__ == "__main__":
    main()
