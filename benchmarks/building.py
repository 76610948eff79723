"""Building and importing modules, and how the cost of a noisy_or scales with its parent count.

    python benchmarks/building.py --pgmpy PYTHON DIR [NETWORK...]

DIR holds NAME.bif.gz files. Commands are timed as whole processes, by CPU time, with bytecode
cached. pgmpy's time to read a file is given both with its import and without. It runs under
PYTHON, since it does not install on Python 3.15.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
from contextlib import chdir
from functools import partial
from pathlib import Path

import timing  # isort: skip

import numpy as np

import pgmc

PGMPY_SCRIPT = """
import sys, time
from pgmpy.readwrite import BIFReader
start = time.process_time()
BIFReader(sys.argv[1]).get_model()
print(time.process_time() - start)
"""
IMPORT_SCRIPT = """
import sys, time, numpy
start = time.process_time()
model = __import__(sys.argv[1]).model
imported = time.process_time()
model.marginals()
print(imported - start, time.process_time() - imported)
"""


def run_python(*arguments, python=sys.executable):
    """Run an interpreter, and return the numbers that it prints."""
    process = subprocess.run([python, *arguments], capture_output=True, check=True)
    return [float(word) for word in process.stdout.split()]


def make_build_calls(directory, name, target="numpy"):
    """Unzip a network into the working directory, and return the calls that build and import it."""
    path = Path(f"{name}.bif")
    path.write_bytes(gzip.decompress((directory / f"{name}.bif.gz").read_bytes()))
    return {
        "command": partial(run_python, "-m", "pgmc", "build", path, "--target", target),
        "source": lambda: pgmc.read(path).source(target),
        "import": partial(run_python, "-c", IMPORT_SCRIPT, name),
    }


def make_noisy_or_case(parent_count, target="numpy"):
    """Compile a noisy_or model, and run its first query."""
    loop = f"for i in 0..{parent_count - 1}"
    text = f"""
        node cause[{parent_count}], sign;
        {loop} {{ p(cause[i]) = [0.999, 0.001]; }}
        p(sign | cause[i] {loop}) = noisy_or(cause[i]: (i + 1) / {2 * parent_count} {loop});
    """
    case = pgmc.parse(text).compile(target).given(sign=1)
    case.marginals()
    return case


def make_jobs(options):
    for name in options.networks:
        calls = make_build_calls(options.corpus / "networks", name, options.target)
        for job, call in calls.items():
            yield timing.Job(f"building {job}", name, call, summarize=bool)
    for count in (100, 1000):
        call = partial(make_noisy_or_case, int(count * options.scale) + 1, options.target)
        job = partial(timing.Job, "building noisy_or")
        yield job(f"{count} parents, first query", call, lambda case: case.log_evidence())
        yield job(f"{count} parents, all marginals", call().marginals, warm_up_seconds=0.1)


def measure_network(directory, name, pgmpy_python):
    calls = make_build_calls(directory, name)
    command_time = timing.time_call(calls["command"], 0, rounds=2)
    source_time = timing.time_call(calls["source"], 0.1, rounds=2)
    peer_call = partial(run_python, "-c", PGMPY_SCRIPT, f"{name}.bif", python=pgmpy_python)
    peer_time, (peer_read_time,) = timing.time_once(peer_call)
    import_times = np.min([calls["import"]() for _ in range(3)], axis=0)
    return command_time, peer_time, source_time, peer_read_time, *import_times


def measure_noisy_or(parent_count):
    first_time, case = timing.time_once(partial(make_noisy_or_case, parent_count))
    all_off = np.prod(1 - 0.001 * np.arange(1, parent_count + 1) / (2 * parent_count))
    np.testing.assert_allclose(case.log_evidence(), np.log(1 - all_off))
    for _ in range(3):
        case.marginals()
    return first_time, timing.time_call(case.marginals)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=lambda text: Path(text).absolute())
    parser.add_argument("networks", nargs="*")
    parser.add_argument("--pgmpy", metavar="PYTHON", type=os.path.abspath, required=True)
    args = parser.parse_args()
    titles = "pgmc build", "pgmpy reads", "build, no imports", "pgmpy, no imports"
    timing.print_header("network", *titles, "import module", "first prior marginals")
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for name in args.networks or sorted(p.name[:-7] for p in args.directory.glob("*.bif.gz")):
            times = measure_network(args.directory, name, args.pgmpy)
            timing.print_row(name, *map(timing.format_duration, times))
    timing.print_header("noisy_or", "100 parents", "1,000 parents", "ratio")
    _, *results = map(measure_noisy_or, (20, 100, 1000))  # the first is a warm-up
    for job, *times in zip(("text to first result", "all marginals"), *results):
        timing.print_row(job, *map(timing.format_duration, times), f"{times[1] / times[0]:.1f}x")


if __name__ == "__main__":
    main()
