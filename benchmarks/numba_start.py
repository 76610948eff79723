"""The numba target's time to its first result, and a batch's speed-up on two cores.

    python benchmarks/numba_start.py DIR [NETWORK...]

DIR holds NAME.bif.gz files. Start: a new process imports a built module and computes all
marginals of one case, with bytecode cached; the time is its CPU time, and the minimum of three.
The cold run has an empty cache of kernels. It is made once, with the first network, so the other
networks' warm runs also show that a new model compiles nothing.

Cores: all marginals of a batch in which a fifth of the nodes is observed, by the wall clock, in a
process that may use one core and in one that may use two. The evidence is encoded beforehand,
which always takes one core. It needs an otherwise idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import timing  # isort: skip

import pgmc

FIRST_QUERY_SCRIPT = "from {} import model; model.given({!r}).marginals()"
BATCH_SCRIPT = """
import timeit
from {} import model
samples = model.sample({}, seed=0)
batch = model.given_rows({{name: samples[name] for name in list(model.nodes)[::5]}})
print(min(timeit.repeat(batch.marginals, number=1, repeat=8)) / len(batch))
"""


def run_script(code, directory, threads=1):
    """Return the CPU seconds of a new process, and its output."""
    environment = {"NUMBA_CACHE_DIR": str(directory / "kernels"), "NUMBA_NUM_THREADS": str(threads)}
    options = {"cwd": directory, "env": os.environ | environment}
    return timing.time_once(
        lambda: subprocess.check_output([sys.executable, "-c", code], **options)
    )


def measure_network(path, directory, cold):
    spec, name, start_times = pgmc.read(path), path.name.split(".")[0], {}
    sample = spec.compile().sample(1, seed=0)
    case = {node: sample[node].tolist()[0] for node in list(sample)[::5]}
    for target in ("numpy", "numba"):
        (directory / f"{name}_{target}.py").write_text(spec.source(target), "utf-8")
        code = FIRST_QUERY_SCRIPT.format(f"{name}_{target}", case)
        start_times["cold"] = run_script(code, directory)[0]
        start_times[target] = min(run_script(code, directory)[0] for _ in range(3))
    code = BATCH_SCRIPT.format(f"{name}_numba", 100_000 if len(sample) < 100 else 2000)
    one_core, two_cores = (float(run_script(code, directory, threads)[1]) for threads in (1, 2))
    timing.print_row(
        name,
        timing.format_duration(start_times["numpy"]),
        timing.format_duration(start_times["cold"]) if cold else "",
        *map(timing.format_duration, (start_times["numba"], one_core, two_cores)),
        f"{one_core / two_cores:.1f}x",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("networks", nargs="*", default=["alarm", "andes", "munin"])
    args = parser.parse_args()
    titles = "start, numpy", "numba, cold", "numba, warm"
    timing.print_header("network", *titles, "a row, one core", "two cores", "speed-up")
    with tempfile.TemporaryDirectory() as directory:
        for i, name in enumerate(args.networks):
            measure_network(args.directory / f"{name}.bif.gz", Path(directory), cold=i == 0)


if __name__ == "__main__":
    main()
