"""`pgmc predict` on a long file of the alarm network: rows per second, and peak memory.

    python benchmarks/predict.py CORPUS [ROWS]

The rows are samples of the network with a fifth of the cells emptied; 100,000 distinct ones are
repeated up to ROWS (default 1,000,000; ten million take 2 GB of disk). One node is predicted from
the other 36 columns. Each run is a new process on one core, so start-up and compiling count; the
time is its CPU time and the memory its peak resident size. The peer is pyAgrum's faster exact
engine on rows that are already in memory, so it is not charged for reading or writing. Its results
are compared with the first rows of each output.
"""

import argparse
import gzip
import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

from timing import format_duration, print_header, print_row

TARGET, STATE = "HYPOVOLEMIA", "TRUE"
DISTINCT_ROW_COUNT, COMPARED_ROW_COUNT = 100_000, 500
FILES = ("rows.csv", "rows.csv.gz", "rows.parquet")


def write_data_files(network_path, directory, row_count):
    """Write `FILES` into `directory`, and return a frame of the distinct rows."""
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    from pyarrow.parquet import ParquetWriter

    import pgmc

    samples = pgmc.read(network_path).compile().sample(min(DISTINCT_ROW_COUNT, row_count), seed=0)
    frame = pd.DataFrame(dict(samples))
    frame = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.2)
    header, *lines = frame.to_csv(index=False).encode().splitlines(keepends=True)
    table = pa.Table.from_pandas(frame)
    with (
        open(directory / FILES[0], "wb") as plain,
        gzip.open(directory / FILES[1], "wb", 1) as compressed,
        ParquetWriter(directory / FILES[2], table.schema) as parquet,
    ):
        for start in range(0, row_count, len(lines)):
            text = header * (not start) + b"".join(lines[: row_count - start])
            plain.write(text)
            compressed.write(text)
            parquet.write_table(table[: row_count - start])
    return frame


def prepare_benchmark(network_path, directory, row_count):
    """Write the files. Return pyAgrum's posteriors for the first rows, and its seconds per row."""
    import pyagrum as gum

    frame = write_data_files(network_path, directory, row_count)[:COMPARED_ROW_COUNT]
    (directory / "alarm.bif").write_bytes(gzip.decompress(network_path.read_bytes()))
    network = gum.loadBN(str(directory / "alarm.bif"))
    cases = [row.dropna().to_dict() for _, row in frame.drop(columns=TARGET).iterrows()]
    times = []
    for engine_type in (gum.LazyPropagation, gum.ShaferShenoyInference):
        engine, posteriors, start = engine_type(network), [], time.process_time()
        engine.setNumberOfThreads(1)
        engine.addTarget(TARGET)
        for case in cases:
            engine.setEvidence(case)
            posteriors.append(engine.posterior(TARGET)[{TARGET: STATE}])
        times.append((time.process_time() - start) / len(cases))
    return posteriors, min(times)


def check_output(output, row_count, expected):
    import numpy as np
    import pandas as pd

    read = pd.read_parquet if output.suffix == ".parquet" else pd.read_csv
    actual = read(output)[f"{TARGET}={STATE}"]
    assert len(actual) == row_count
    np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-5)


def run_command(*arguments):
    """Return the command's CPU seconds and peak bytes."""
    code = "import sys; from pgmc.cli import main; sys.exit(main())"
    process = subprocess.Popen([sys.executable, "-c", code, *map(str, arguments)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("rows", type=int, nargs="?", default=1_000_000)
    args = parser.parse_args()
    network = args.corpus / "networks" / "alarm.bif.gz"
    # A child's peak memory starts from its parent's, so this process stays small.
    with tempfile.TemporaryDirectory() as name, get_context("spawn").Pool(1) as pool:
        directory = Path(name)
        expected, peer_seconds = pool.apply(prepare_benchmark, (network, directory, args.rows))
        print_header(f"{args.rows:,} rows of alarm", "time", "rows/s", "memory", "against pyAgrum")
        for data in FILES:
            output = directory / ("out.parquet" if "parquet" in data else "out.csv")
            seconds, peak = run_command("predict", network, directory / data, TARGET, "-o", output)
            pool.apply(check_output, (output, args.rows, expected))
            print_row(
                f"{data.removeprefix('rows')} to {output.suffix}",
                format_duration(seconds),
                f"{args.rows / seconds:,.0f}",
                f"{peak / 1e6:,.0f} MB",
                f"{peer_seconds * args.rows / seconds:,.0f}x",
            )


if __name__ == "__main__":
    main()
