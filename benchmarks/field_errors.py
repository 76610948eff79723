"""Errors of approximate inference against reference results on UAI competition instances.

    python benchmarks/field_errors.py DIR [--target numba]

DIR has NAME.uai.gz and NAME.answers.json.gz, with the evidence, ln Z, the marginals and the best
known log weight. Every method runs with its defaults through the public calls (Gibbs with seed 0).
A variable's error is the largest difference in the probability of one of its states; the table has
the mean and the worst over the variables that are not observed. A star marks a result that came
with a warning. Where the treewidth is too high for exact inference ("wide"), the references are the
published ones, which could not be verified, and the best known assignment may not be optimal.
"""

import argparse
import gzip
import json
from pathlib import Path

from timing import format_duration, print_header, print_row, time_once

# isort: split
import numpy as np

import pgmc


def format_errors(result, reference, observed):
    marker = "*" * bool(result.info.warnings)
    if not reference:
        return f"no reference{marker}"
    errors = [
        np.abs(result[f"x{variable}"].probs - probs).max()
        for variable, probs in enumerate(reference)
        if f"x{variable}" not in observed and len(probs) > 1
    ]
    return f"{np.mean(errors):.3f} / {np.max(errors):.3f}{marker}"


def measure_instance(path, target):
    name = path.name.removesuffix(".uai.gz")
    answers = json.loads(gzip.decompress(path.with_name(f"{name}.answers.json.gz").read_bytes()))
    observed = {f"x{variable}": state for variable, state in dict(answers["evidence"]).items()}
    case = pgmc.read(path).compile(target=target).given(observed)
    reference, log_z = answers["marginals"], answers["log_z"]
    if not answers["exact"]:
        name += " (wide)"
        reference = answers["published"].get("marginals")
        log_z = answers["published"]["log10_z"] * np.log(10)
    bp_time, bp = time_once(lambda: case.marginals(method="bp"))
    gibbs_time, gibbs = time_once(lambda: case.marginals(method="gibbs", seed=0))
    best_time, best = time_once(lambda: case.best(method="approx"))
    assert best.info.upper_bound >= answers["map_log_value"] - 1e-6
    return (
        name,
        format_errors(bp, reference, observed),
        f"{bp.info.log_weight - log_z:+.2f}",
        format_errors(gibbs, reference, observed),
        f"{gibbs.info.r_hat:.2f}",
        f"{round(answers['map_log_value'] - best.log_weight, 2) + 0:.2f}",
        f"{best.info.gap:.2f}",
        " / ".join(map(format_duration, (bp_time, gibbs_time, best_time))),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("directory", type=Path)
    parser.add_argument("--target", default="numpy", choices=["numpy", "numba"])
    args = parser.parse_args()
    print_header(
        "instance",
        "bp: mean / worst error",
        "bp: error in ln Z",
        "Gibbs: mean / worst error",
        "R-hat",
        "best: short by",
        "its gap",
        "time: bp / Gibbs / best",
    )
    for path in sorted(args.directory.glob("*.uai.gz")):
        print_row(*measure_instance(path, args.target))


if __name__ == "__main__":
    main()
