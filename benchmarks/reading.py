"""Reading model files, against pyAgrum.

    python benchmarks/reading.py CORPUS [NETWORK...]

CORPUS/networks holds NAME.bif.gz files. Each is unzipped, converted to the other formats, and read
from a plain file by `pgmc.read` and by `pyagrum.loadBN`, in one process on one core. Times are CPU
time, the best of three rounds, after a first read. Before timing, each format's tables must equal
the BIF file's, and those must match pyAgrum's to its seven digits. pyAgrum cannot read .pgm, so
that form is compared with its time for the BIF file.
"""

import argparse
import gzip
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from timing import format_duration, format_ratios, print_header, print_row, time_call

# isort: split
import numpy as np
lazy import pyagrum

import pgmc

NETWORKS = ["asia", "alarm", "hailfinder", "link", "barley", "munin", "diabetes"]
SUFFIXES = ["bif", "net", "xdsl", "bifxml", "pgm"]


def check_tables(path, definition):
    actual = {param.name: param.value for param in pgmc.read(path).ir.definition.params}
    for param in definition.params:
        np.testing.assert_allclose(actual[param.name], param.value, rtol=1e-14)


def check_peer(path, definition):
    network = pyagrum.loadBN(str(path))
    for template, param in zip(definition.templates, definition.params):
        table = network.cpt(template.scope[-1].node)
        axes = [table.names[::-1].index(ref.node) for ref in template.scope]
        np.testing.assert_allclose(table.toarray().transpose(axes), param.value, atol=1e-6)


def time_formats(gzip_path, directory):
    """Return (pgmc's time, pyAgrum's time) for each suffix."""
    bif = directory / gzip_path.stem
    bif.write_bytes(gzip.decompress(gzip_path.read_bytes()))
    spec = pgmc.read(bif)
    check_peer(bif, spec.ir.definition)
    times = {}
    for suffix in SUFFIXES:
        path = bif.with_suffix(f".{suffix}")
        if path != bif:
            spec.write(path)
            check_tables(path, spec.ir.definition)
        peer_time = (
            times["bif"][1] if suffix == "pgm" else time_call(partial(pyagrum.loadBN, str(path)))
        )
        times[suffix] = time_call(partial(pgmc.read, path)), peer_time
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    parser.add_argument("networks", nargs="*", default=NETWORKS)
    args = parser.parse_args()
    print("Time to read, and how many times faster that is than pyAgrum.")
    print_header("network", "pyAgrum .bif", *[f".{suffix}" for suffix in SUFFIXES])
    ratios = {suffix: [] for suffix in SUFFIXES}
    for name in args.networks:
        with TemporaryDirectory() as directory:
            times = time_formats(args.corpus / "networks" / f"{name}.bif.gz", Path(directory))
        cells = [
            f"{format_duration(pgmc_time)} ({peer_time / pgmc_time:.1f}x)"
            for pgmc_time, peer_time in times.values()
        ]
        print_row(name, format_duration(times["bif"][1]), *cells)
        for suffix, (pgmc_time, peer_time) in times.items():
            ratios[suffix].append(peer_time / pgmc_time)
    print_row("geometric mean", "", *map(format_ratios, ratios.values()))


if __name__ == "__main__":
    main()
