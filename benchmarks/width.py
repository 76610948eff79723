"""Every feature through every interface, on generated inputs, at two sizes.

    python benchmarks/width.py [JOB...] [--on INPUT...] [--seed N] [--target numba]

Each job runs at its usual size and at ten times that, so a growth near 10 is linear. The size
counts nodes, causes, sites, steps, or a file's rows or columns. A fifth of a network's nodes is
observed, with values sampled from it; in the `changing` jobs it is another fifth at every call.
Long banded and layered networks have wider cliques, so there the work itself grows faster.

Each figure comes from a forked process with a newly loaded model. "First" is the first call, which
plans. The times after it are CPU time per call, after a warm-up. Memory is how far the
larger job raises that process's peak. A `pgmc` job is the whole command, start-up included, and its
memory is that of the whole process. The last column is the peer's time over ours at both sizes
(pyAgrum's lazy propagation, or hmmlearn), and is given only once the results have agreed.
"""

import argparse
import gc
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from functools import cached_property, partial
from pathlib import Path

import timing  # isort: skip

import numpy as np
from networks import query_peer, sample_network, to_pyagrum
lazy import pyagrum as gum
lazy from hmmlearn.hmm import CategoricalHMM

import pgmc
from pgmc_runtime import codes, likelihood

CASE_COUNT, ROW_COUNT, TIMEOUT_SECONDS = 1000, 1000, 60
PARENTS = {  # the parents of node i; r is a random generator
    "tree": lambda i, r: [r.integers(i)],
    "polytree": lambda i, r: [] if i % 2 else [i - 1, r.integers(i - 1)],
    "layered": lambda i, r: i // 6 * 6 - 1 - r.choice(6, 2 * (i > 5), replace=False),
    "banded": lambda i, r: i - 1 - r.choice(min(i, 7), min(i, 3), replace=False),
    "star": lambda i, r: [0],
    "many-state": lambda i, r: [r.integers(max(i - 3, 0), i)],
}


class Workload:
    """A generated spec and its compiled model. `prepare` adds the evidence and data files."""

    def __init__(self, kind, size, args):
        self.kind, self.size, self.target = kind, size, args.target
        self.rng = np.random.default_rng([args.seed, size, *kind.encode()])
        self.text = self.make_text()
        self.spec = pgmc.parse(self.text)
        self.model = self.spec.compile(self.target)

    def make_cpt(self, *shape):
        return self.rng.dirichlet(np.ones(shape[-1]), shape[:-1]).tolist()


class Network(Workload):
    def make_text(self):
        self.names, lines = [f"n{i}" for i in range(self.size)], []
        sizes = self.rng.integers(*(40, 80) if self.kind == "many-state" else (2, 5), self.size)
        for i, name in enumerate(self.names):
            parents = PARENTS.get(self.kind, PARENTS["tree"])(i, self.rng) if i else []
            given = " | " * bool(len(parents)) + ", ".join(f"n{p}" for p in parents)
            lines.append(f"node {name} : {{{', '.join(f's{k}' for k in range(sizes[i]))}}};")
            lines.append(f"p({name}{given}) = {self.make_cpt(*sizes[[*parents, i]])};")
        return "\n".join(lines)

    def prepare(self, rows=ROW_COUNT):
        self.samples = sample_network(self.model, rows, self.rng)
        self.observed = self.choose_observed()
        self.hidden = [name for name in self.names if name not in self.observed]
        self.targets = self.rng.choice(self.hidden, 3, replace=False).tolist()
        self.cases = [self.get_case(row, self.observed) for row in range(CASE_COUNT)]
        self.changing = [self.get_case(row, self.choose_observed()) for row in range(CASE_COUNT)]
        self.columns = {name: self.samples[name].tolist() for name in self.observed}

    def choose_observed(self):
        return self.rng.choice(self.names, len(self.names) // 5, replace=False).tolist()

    def get_case(self, row, names):
        return {name: self.samples[name][row] for name in names}

    @cached_property
    def engine(self):
        engine = gum.LazyPropagation(to_pyagrum(self.model))
        engine.setNumberOfThreads(1)
        return engine


class Data(Network):
    """A tree, and a file of samples from it with `size` columns or rows."""

    def __init__(self, kind, size, args):
        self.rows = size if kind == "long file" else 2000
        super().__init__(kind, 15 if kind == "long file" else size, args)

    def prepare(self):
        super().prepare(max(self.rows, CASE_COUNT))
        for path, missing_rate in (("data.csv", 0), ("missing.csv", 0.2)):
            cells = np.array([self.samples[name] for name in self.names]).T
            cells[self.rng.random(cells.shape) < missing_rate] = ""
            with open(path, "w") as file:
                file.writelines(",".join(row) + "\n" for row in [self.names, *cells.tolist()])


class NoisyOr(Workload):
    def make_text(self):
        self.hidden = [f"c{i}" for i in range(self.size)]
        strengths, priors = self.rng.uniform(0.01, 0.9, (2, self.size)).round(3)
        causes = ", ".join(f"{name}: {p}" for name, p in zip(self.hidden, strengths))
        lines = [f"node {n}; p({n}) = bernoulli({p / 9});" for n, p in zip(self.hidden, priors)]
        head = f"node sign; p(sign | {', '.join(self.hidden)})"
        return "\n".join([*lines, f"{head} = noisy_or({causes}, else: 0.001);"])

    def prepare(self):
        self.cases, self.targets = [{"sign": 1}], self.hidden[:3]


class Field(Workload):
    """A strip of `size` sites, 8 wide, with a real input at each."""

    def make_text(self):
        coupling = self.rng.uniform(0.2, 0.5)
        return f"""const H = {self.size // 8}; node s[H, 8] : {{-1, 1}}; input x[H, 8] : real;
            for i in 0..H-1, j in 0..7 {{
              clique <s[i,j]> energy = -s[i,j] * x[i,j];
              if i+1 < H {{ clique <s[i,j], s[i+1,j]> energy = -{coupling} * s[i,j] * s[i+1,j]; }}
              if j < 7 {{ clique <s[i,j], s[i,j+1]> energy = -{coupling} * s[i,j] * s[i,j+1]; }}
            }}"""

    def prepare(self):
        self.cases = [{"x": self.rng.normal(size=(self.size // 8, 8))} for _ in range(5)]


class Chain(Workload):
    def make_text(self):
        self.tables = self.make_cpt(7), self.make_cpt(7, 7), self.make_cpt(7, 23)
        return """time t; node y[t] : 0..6; node x[t] : 0..22;
            p(y[0]) = {}; p(y[t] | y[t-1]) = {}; p(x[t] | y[t]) = {};""".format(*self.tables)

    def prepare(self):
        self.observations = self.rng.integers(23, size=self.size)
        self.cases = [{"x": self.observations}]
        np.savetxt("data.csv", self.observations, "%d", header="x", comments="")

    @cached_property
    def peer(self):
        peer = CategoricalHMM(7, implementation="scaling")
        peer.startprob_, peer.transmat_, peer.emissionprob_ = map(np.array, self.tables)
        return peer


SHAPES = tuple(PARENTS)
BASIC, FILES = ("polytree", "banded"), ("long file", "wide file")
STATIC_INPUTS = *SHAPES, "noisy-or", "field"
INPUTS = dict.fromkeys(SHAPES, (Network, 50)) | {
    "star": (Network, 20),
    "many-state": (Network, 20),
    "noisy-or": (NoisyOr, 20),
    "field": (Field, 80),
    "chain": (Chain, 10_000),
    "long file": (Data, 20_000),
    "wide file": (Data, 50),
}


def query_cases(query, cases="cases"):
    """Return a job that calls `query(case, workload)` on successive cases."""
    return lambda w: timing.cycle_cases(lambda c: query(w.model.given(c), w), getattr(w, cases))


def read_posterior(case, work):
    return [case.marginal(work.targets[0]).probs]


def read_posteriors(case, work):
    marginals = case.marginals()
    return [marginals[name].probs for name in getattr(work, "hidden", marginals)]


def query_peer_cases(cases, targets="hidden"):
    def job(work):
        names = getattr(work, targets)[: 1 if targets == "targets" else None]
        work.engine.setTargets(set(names))
        work.engine.setEvidence(work.cases[0])
        query = partial(query_peer, work.engine, names, same_nodes=cases == "cases")
        return timing.cycle_cases(query, getattr(work, cases))

    return job


def query_rows(query, convert=lambda work, name, column: column):
    def job(work):
        columns = {name: convert(work, name, column) for name, column in work.columns.items()}
        return lambda: query(work.model.given_rows(columns))

    return job


def to_codes(work, name, column):
    return codes(np.array(list(map(work.model.nodes[name].index, column))))


def add_missing(work, name, column):
    return np.where(work.rng.random(len(column)) < 0.3, None, column)


def make_soft_call(work):
    case = {
        name: likelihood(work.rng.random(len(work.model.nodes[name]))) for name in work.observed
    }
    return lambda: read_posteriors(work.model.given(case), work)


def make_stream_call(work):
    def job():
        stream = work.model.stream()
        for symbol in work.observations[::20].tolist():
            stream.observe(x=symbol)
        return stream.marginal("y")

    return job


def make_read_bif_call(work):
    work.spec.write("model.bif")
    return lambda: pgmc.read("model.bif")


def run_module(line):
    """Return a job that gives argv for `python -m LINE`; {0} is a node and {given} evidence."""

    def job(work):
        Path("model.pgm").write_text(work.text)
        Path("built.py").write_text(work.spec.source(work.target))
        observed, targets = getattr(work, "observed", ()), getattr(work, "targets", "y")
        given = " ".join(f"--given {name}={work.cases[0][name]}" for name in observed)
        words = line.format(*targets, given=given, target=f"--target {work.target}")
        return [sys.executable, "-m", *words.split()]

    return job


# Each job: the inputs that it runs on, the factory of our call, and that of the peer's.
# c is a case, and w a workload.
JOBS = {
    "all": (STATIC_INPUTS, query_cases(read_posteriors), query_peer_cases("cases")),
    "one": (SHAPES, query_cases(read_posterior), query_peer_cases("cases", "targets")),
    "all-changing": (
        SHAPES,
        query_cases(read_posteriors, "changing"),
        query_peer_cases("changing"),
    ),
    "one-changing": (
        SHAPES,
        query_cases(read_posterior, "changing"),
        query_peer_cases("changing", "targets"),
    ),
    "soft": (BASIC, make_soft_call),
    "evidence": ((*BASIC, "field", "chain"), query_cases(lambda c, w: c.log_evidence())),
    "joint": (BASIC, query_cases(lambda c, w: c.joint(*w.targets))),
    "best": (STATIC_INPUTS, query_cases(lambda c, w: c.best())),
    "best-changing": (BASIC, query_cases(lambda c, w: c.best(), "changing")),
    "marginal-map": (BASIC, query_cases(lambda c, w: c.best(*w.targets))),
    "top-10": ((*BASIC, "field"), query_cases(lambda c, w: c.top(10))),
    "sample": ((*BASIC, "many-state", "field", "chain"), query_cases(lambda c, w: c.sample(1))),
    "samples": ((*BASIC, "many-state", "star"), query_cases(lambda c, w: c.sample(ROW_COUNT))),
    "sample-changing": (BASIC, query_cases(lambda c, w: c.sample(1), "changing")),
    "information": ((*BASIC, "many-state"), query_cases(lambda c, w: c.information(w.targets[0]))),
    "do": (BASIC, query_cases(lambda c, w: c.do({w.targets[1]: "s0"}).marginal(w.targets[0]))),
    "new-params": (
        BASIC,
        lambda w: lambda: w.model.with_params({"p(n0)": w.model.params["p(n0)"]}).marginals(),
    ),
    "rows-strings": (SHAPES, query_rows(lambda rows: rows.marginals())),
    "rows-codes": (BASIC, query_rows(lambda rows: rows.marginals(), to_codes)),
    "rows-missing": (BASIC, query_rows(lambda rows: rows.marginals(), add_missing)),
    "rows-best": (BASIC, query_rows(lambda rows: rows.best())),
    "bp": (("layered", "field"), query_cases(lambda c, w: c.marginals(method="bp"))),
    "gibbs": (("field",), query_cases(lambda c, w: c.marginals(method="gibbs", iterations=100))),
    "approx-best": (("field",), query_cases(lambda c, w: c.best(method="approx"))),
    "smooth": (
        ("chain",),
        query_cases(lambda c, w: [c.marginal("y").probs]),
        lambda w: lambda: [w.peer.predict_proba(w.observations[:, None])],
    ),
    "viterbi": (
        ("chain",),
        query_cases(lambda c, w: [c.best().log_joint]),
        lambda w: lambda: w.peer.decode(w.observations[:, None])[:1],
    ),
    "filter": (("chain",), query_cases(lambda c, w: c.filtered("y"))),
    "stream": (("chain",), make_stream_call),
    "parse": ((*BASIC, "many-state", "noisy-or", "field"), lambda w: partial(pgmc.parse, w.text)),
    "compile": (STATIC_INPUTS, lambda w: partial(w.spec.compile, w.target)),
    "read-bif": (("banded",), make_read_bif_call),
    "independent": (BASIC, lambda w: partial(w.spec.independent, *w.targets[:2], w.observed)),
    "fit": (FILES, lambda w: partial(w.spec.fit, "data.csv", target=w.target)),
    "fit-missing": (
        FILES,
        lambda w: lambda: w.spec.fit("missing.csv", max_iter=3, target=w.target),
    ),
    "predict": (FILES, lambda w: partial(w.spec.predict, "missing.csv", "n0", target=w.target)),
    "import": (("banded", "field"), run_module("built")),
    "pgmc-build": (("banded", "field"), run_module("pgmc build model.pgm -o out.py {target}")),
    "pgmc-query": (("banded",), run_module("pgmc query model.pgm {0} {given} {target}")),
    "pgmc-analyse": (("banded",), run_module("pgmc analyse model.pgm")),
    "pgmc-draw": (("banded",), run_module("pgmc draw model.pgm -o out.dot")),
    "pgmc-convert": (("banded",), run_module("pgmc convert model.pgm out.xdsl")),
    "pgmc-sample": (("banded",), run_module("pgmc sample model.pgm -n 5000 -o out.csv {target}")),
    "pgmc-fit": (FILES, run_module("pgmc fit model.pgm data.csv -o out.pgm {target}")),
    "pgmc-predict": (
        (*FILES, "chain"),
        run_module("pgmc predict model.pgm data.csv {0} -o out.csv {target}"),
    ),
}
UNCOMPARED_JOBS = "sample", "gibbs", "parse", "compile", "read-bif"  # random, or not numeric
PEAK_UNIT = 1 if sys.platform == "darwin" else 1024
# A process inherits the peak of the one that starts it, so a small launcher starts it.
LAUNCHER_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(*resource.getrusage(resource.RUSAGE_CHILDREN)[:3])"""


def make_jobs(options):
    for kind, (workload_type, size) in INPUTS.items():
        work = workload_type(kind, max(int(size * options.scale), 20), options)
        work.prepare()
        for name, (kinds, make_call, *_) in JOBS.items():
            if kind in kinds:
                work.model = work.spec.compile(work.target)  # with no cached plans
                call = make_call(work)
                job = timing.Job("width", f"{kind}: {name}", call, lambda result: None)
                if isinstance(call, list):
                    call = partial(subprocess.run, call, check=True, capture_output=True)
                    yield job._replace(benchmark="width commands", call=call)
                    continue
                job = job if name.startswith(UNCOMPARED_JOBS) else timing.Job(*job[:3])
                yield job._replace(warm_up_seconds=3 if "changing" in name else 0.1)


def measure_job(work, budget, make_call, make_peer_call=None):
    """Return seconds for the first call and a later one, peak bytes, and the peer's seconds."""
    job = make_call(work)
    if isinstance(job, list):
        output = subprocess.check_output([sys.executable, "-S", "-c", LAUNCHER_SCRIPT, *job])
        user, system, peak = map(float, output.split())
        return None, user + system, peak * PEAK_UNIT, None
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    result = job()
    first = time.process_time() - start
    for call in range(timing.WARM_UP_CALLS):  # the third call with a pattern plans it
        spent = time.process_time() - start
        if spent > (5 if call > 1 else 30) * budget:
            break
        job()
    later = timing.time_call(job, budget, rounds=3 if first < budget else 1)
    peak = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * PEAK_UNIT
    if not make_peer_call or work.kind in ("noisy-or", "field"):
        return first, later, peak, None
    job, start = make_peer_call(work), time.process_time()
    expected, once = job(), time.process_time() - start
    for actual, other in zip(result, expected, strict=True):
        other = other.toarray() if hasattr(other, "toarray") else other
        np.testing.assert_allclose(actual, other, atol=1e-9)
    return first, later, peak, timing.time_call(job, budget, rounds=3 if once < budget else 1)


def run_forked(function, *arguments):
    """Return the function's result from a forked process, or an error message."""
    read_fd, write_fd = os.pipe()
    gc.freeze()  # or each collection would walk the peers' objects too
    if not (child := os.fork()):
        signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
        try:
            result = function(*arguments)
        except BaseException as error:
            result = f"{type(error).__name__}: {' '.join(str(error).split())[:100]}"
        os.write(write_fd, json.dumps(result).encode())
        os._exit(0)
    os.close(write_fd)
    with open(read_fd) as pipe:
        text = pipe.read()
    os.waitpid(child, 0)
    return json.loads(text) if text else f"stopped, or took over {TIMEOUT_SECONDS} s"


def format_cells(small, large):
    if errors := [result for result in (small, large) if isinstance(result, str)]:
        return errors[0], *[""] * 6
    times = [
        timing.format_duration(t) if t else "" for pair in zip(small[:2], large[:2]) for t in pair
    ]
    ratios = ", ".join(f"{run[3] / run[1]:,.1f}x" for run in (small, large) if run[3])
    return *times, f"{large[1] / small[1]:.1f}", f"{large[2] / 2**20:,.0f} MiB", ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--on", nargs="+", choices=INPUTS, default=INPUTS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="numpy")
    parser.add_argument("--budget", type=float, default=0.06, help="seconds for each figure")
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(JOBS):
        parser.error(f"no such job: {', '.join(unknown)}")
    titles = "first", "first, 10x", "later", "later, 10x", "growth", "memory, 10x", "against peer"
    timing.print_header("input, size: job", *titles)
    failed = False
    for kind in args.on:
        (workload_type, size), results = INPUTS[kind], {}
        jobs = [job for job in args.jobs or JOBS if kind in JOBS[job][0]]
        for scale in (1, 10) if jobs else ():
            with tempfile.TemporaryDirectory() as directory, chdir(directory):
                work = workload_type(kind, size * scale, args)
                work.prepare()
                for job in jobs:
                    result = run_forked(measure_job, work, args.budget, *JOBS[job][1:])
                    results.setdefault(job, []).append(result)
                    failed |= isinstance(result, str)
        for job, pair in results.items():
            timing.print_row(f"{kind}, {size:,}: {job}", *format_cells(*pair))
    sys.exit(failed)


if __name__ == "__main__":
    main()
