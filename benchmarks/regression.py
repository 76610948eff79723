"""This checkout against another one, on the workloads of all the benchmarks, without peers.

    python benchmarks/regression.py CHECKOUT CORPUS [--only SCRIPT...] [--target numpy numba]

Each checkout gets one worker process, which imports pgmc from it through PYTHONPATH. Both run this
checkout's benchmark scripts on the same core, and take turns at each job, so that a change in the
machine's speed affects both. A time is CPU time per call, child processes included: the minimum of
--repeats rounds, after a warm-up. The two results of each job's first call are compared, except
random samples, generated source and what the commands of width.py print.

A ratio is CHECKOUT's time over this checkout's, so below 1 is a slowdown. The exit status is 1 if a
job fails, two results differ, or a geometric mean is below --min-ratio.
"""

import argparse
import gzip
import os
import pickle
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Mapping
from contextlib import chdir, contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import timing  # isort: skip

import numpy as np
lazy import pandas as pd
lazy import predict
lazy import reading

lazy import pgmc

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = "networks chains fields fitting building reading analysis predict width"
NETWORKS = ["asia", "alarm", "hailfinder", "win95pts", "andes", "pigs"]
SLOW_CALL_SECONDS = 0.4  # a slower job gets at most two rounds


def make_reading_jobs(options):
    for name in reading.NETWORKS if options.scale >= 1 else options.networks:
        path = Path(f"{name}.bif")
        path.write_bytes(gzip.decompress((options.corpus / f"networks/{path}.gz").read_bytes()))
        spec = pgmc.read(path)
        for suffix in reading.SUFFIXES:
            if suffix != "bif":
                spec.write(f"{name}.{suffix}")
            call = partial(pgmc.read, f"{name}.{suffix}")
            yield timing.Job("reading", f"{name}.{suffix}", call, lambda s: list(s.to_networkx()))


def make_predict_jobs(options):
    network, directory = options.corpus / "networks/alarm.bif.gz", options.shared_directory
    if not (directory / predict.FILES[0]).exists():  # samples may differ between checkouts
        predict.write_data_files(network, directory, int(200_000 * options.scale))
    for name in predict.FILES:
        suffix = "parquet" if "parquet" in name else "csv"
        command = [sys.executable, "-m", "pgmc", "predict", network, directory / name]
        command += [predict.TARGET, "-o", f"out.{suffix}", "--target", options.target]
        read_output = partial(getattr(pd, f"read_{suffix}"), f"out.{suffix}")
        column = f"{predict.TARGET}={predict.STATE}"
        call = partial(subprocess.run, command, check=True, capture_output=True)
        yield timing.Job(
            "predict", name, call, lambda _, f=read_output, c=column: f()[c].to_numpy()
        )


def flatten_result(result):
    """Yield the arrays in a result. An assignment gives its weight, since ties may differ."""
    for attribute in ("probs", "log_weight", "log_likelihood"):
        if (value := getattr(result, attribute, None)) is not None:
            return (yield from flatten_result(value))
    if isinstance(result, Mapping):
        result = [[key, result[key]] for key in sorted(result)]
    if isinstance(result, list | tuple):
        for item in result:
            yield from flatten_result(item)
    else:  # `independent` returns an object that has a trail, and a truth value
        yield np.asarray(bool(result) if hasattr(result, "trail") else result)


def results_agree(actual, expected, tolerance):
    return len(actual) == len(expected) and all(
        a.shape == b.shape and np.allclose(a, b, tolerance, tolerance)
        if a.dtype.kind == b.dtype.kind == "f"
        else np.array_equal(a, b)
        for a, b in zip(actual, expected)
    )


class Worker:
    """The methods that a worker process runs on request."""

    def start_script(self, script, options):
        assert Path(pgmc.__file__).is_relative_to(options.checkout), pgmc.__file__
        own_jobs = {"reading": make_reading_jobs, "predict": make_predict_jobs}
        self.jobs = (own_jobs.get(script) or import_module(script).make_jobs)(options)

    def prepare_job(self):
        """Return the next job's (benchmark, name, tolerance), or None after the last."""
        self.job = job = next(self.jobs, None)
        return job and (job.benchmark, job.name, job.tolerance)

    def warm_up(self):
        """Return the first call's result, as arrays."""
        arrays = [array.copy() for array in flatten_result(self.job.summarize(self.job.call()))]
        deadline = timing.get_cpu_time() + self.job.warm_up_seconds
        for index in range(timing.WARM_UP_CALLS if self.job.warm_up_seconds else 0):
            if index < 3 or timing.get_cpu_time() < deadline:  # the third call may plan
                self.job.call()
        return arrays

    def time_round(self, budget):
        return timing.time_call(self.job.call, budget, rounds=1)


def serve_requests():
    worker, replies = Worker(), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a job's output must not corrupt the replies
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        while sys.stdin.buffer.peek(1):
            method, *arguments = pickle.load(sys.stdin.buffer)
            try:
                reply = getattr(worker, method)(*arguments)
            except Exception:
                reply = RuntimeError(traceback.format_exc(-3))
            replies.write(pickle.dumps(reply))
            replies.flush()


@contextmanager
def start_worker(checkout):
    """Yield a function that calls a `Worker` method in a new process; it raises RuntimeError."""
    path = os.pathsep.join(str(checkout / name) for name in ("compiler", "runtime", "grammar"))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "0"}
    command, pipe = [sys.executable, __file__, "--worker"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:

        def request(*message):
            process.stdin.write(pickle.dumps(message))
            process.stdin.flush()
            if isinstance(reply := pickle.load(process.stdout), RuntimeError):
                raise RuntimeError(f"failed in {checkout}:\n{reply}")
            return reply

        yield request


def compare_job(workers, tolerance, args):
    """Return the current job's seconds per call in each worker."""
    if not results_agree(*(request("warm_up") for request in workers), tolerance):
        raise RuntimeError("the results differ")
    times = dict.fromkeys(workers, np.inf)
    for repeat in range(args.repeats):
        if repeat < 2 or min(times.values()) < SLOW_CALL_SECONDS:
            for request in workers[:: -1 if repeat % 2 else 1]:
                times[request] = min(times[request], request("time_round", args.budget))
    return times.values()


def compare_script(workers, args, ratios, errors):
    """Print a row for each job. `ratios` (by benchmark, then job) and `errors` are updated."""
    while descriptor := [request("prepare_job") for request in workers][0]:
        benchmark, name, tolerance = descriptor
        try:
            before, after = compare_job(workers, tolerance, args)
        except RuntimeError as error:
            errors.append(f"{benchmark}, {name}: {error}")
            continue
        ratios.setdefault(benchmark, {})[name] = before / after
        times = map(timing.format_duration, (before, after))
        timing.print_row(f"{benchmark}, {name}", *times, f"{before / after:.2f}x")


def compare_checkouts(target, args):
    """Print the tables for one target, and return the errors."""
    ratios, errors = {}, []
    timing.print_header(f"job ({target})", "other checkout", "this checkout", "ratio")
    with start_worker(args.checkout) as other, start_worker(ROOT) as this:
        for script in args.only:
            try:
                for request, checkout in ((other, args.checkout), (this, ROOT)):
                    options = vars(args) | {"target": target, "checkout": checkout}
                    request("start_script", script, argparse.Namespace(**options))
                compare_script((other, this), args, ratios, errors)
            except RuntimeError as error:
                errors.append(f"the set-up of {script} {error}")
    timing.print_header(f"benchmark ({target})", "jobs", "geometric mean", "worst", "worst job")
    for benchmark, by_job in ratios.items():
        mean, worst = geometric_mean(by_job.values()), min(by_job, key=by_job.get)
        timing.print_row(benchmark, len(by_job), f"{mean:.2f}x", f"{by_job[worst]:.2f}x", worst)
        if mean < args.min_ratio:
            errors.append(f"{benchmark}: the geometric mean is below {args.min_ratio}")
    return [f"{target}: {error}" for error in errors]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("checkout", "corpus"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(strict=True))
    parser.add_argument("--only", nargs="+", choices=SCRIPTS.split(), default=SCRIPTS.split())
    parser.add_argument("--target", nargs="+", default=["numpy", "numba"])
    parser.add_argument("--networks", nargs="+", default=NETWORKS, help="for networks and building")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the workloads' sizes")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--budget", type=float, default=0.02, help="seconds for each round")
    parser.add_argument("--min-ratio", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0, help="for the inputs of width.py")
    args = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):  # the workers inherit it
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as directory:
        args.shared_directory = Path(directory)
        errors = [error for target in args.target for error in compare_checkouts(target, args)]
    sys.exit("\n".join(errors) or None)


if __name__ == "__main__":
    serve_requests() if sys.argv[1:] == ["--worker"] else main()
