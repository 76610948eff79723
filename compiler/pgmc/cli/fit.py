"""Learn a spec's open states and its numbers from data, and write the fitted spec.

Complete data is counted. Missing values and latent nodes (without a column) use EM. Potentials
and params inside formulas are fitted by L-BFGS. Written numbers are starting values, and the
fitted spec keeps your comments and layout; large tables go into files beside it.

examples:
  pgmc fit votes.pgm votes.csv --missing '?' --prior 1 -o fitted.pgm
  pgmc fit regimes.pgm prices.parquet --by ticker --restarts 5 -o fitted.pgm
  pgmc fit tagger.pgm train.tsv.gz --columns x,y --prior 0.01 --min-count 2 -o fitted.pgm
"""

import argparse
import sys
from math import inf
from pathlib import Path
lazy import json

from pgmc.cli.options import (
    add_data,
    add_engine,
    add_json,
    add_model,
    add_scheduler,
    get_data_options,
    get_output_path,
    parse_non_negative_integer,
    parse_positive_integer,
    read_spec,
)
from pgmc.cli.progress import show_progress
from pgmc.formats import get_model_format


def _parse_nonnegative(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = -1
    if not 0 <= value < inf:
        raise argparse.ArgumentTypeError(f"expected a number from 0 up, got {text!r}")
    return value


_LEARNING_OPTIONS = {
    "prior": (_parse_nonnegative, "a pseudo-count for each cell of a p table (default: 0)"),
    "l2": (_parse_nonnegative, "the penalty on the sum of squared weights (default: 0)"),
    "min_count": (
        parse_non_negative_integer,
        "rarer values go to the else state, and rarer features are dropped",
    ),
    "restarts": (parse_positive_integer, "how many starts to try, keeping the best (default: 1)"),
    "max_iter": (
        parse_non_negative_integer,
        "the maximum number of iterations from one start (default: 200)",
    ),
    "tol": (_parse_nonnegative, "stop at this gain for each observed value (default: 1e-6)"),
    "seed": (parse_non_negative_integer, "for the starting values (default: 0)"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    parser.add_argument(
        "-o", "--output", metavar="FITTED", required=True, help="a .pgm spec, or any model format"
    )
    add_json(parser)
    learning = parser.add_argument_group("learning")
    for name, (parse, help_text) in _LEARNING_OPTIONS.items():
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        learning.add_argument(
            *flags, metavar="X" if parse is _parse_nonnegative else "N", type=parse, help=help_text
        )
    learning.add_argument(
        "--method",
        choices=["likelihood", "pseudo"],
        help="pseudo-likelihood fits a field whose treewidth is too high for the likelihood",
    )
    computation = parser.add_argument_group("how it is computed")
    add_engine(computation)
    add_scheduler(computation)


def run(args: argparse.Namespace) -> None:
    output = get_output_path(args) or args.usage_error("the fitted spec needs a file, not -")
    get_model_format(output)  # a wrong suffix or directory should not wait for a long fit
    output.absolute().parent.stat()
    names = (*_LEARNING_OPTIONS, "method", "target", "limit", "scheduler")
    options = {name: value for name in names if (value := getattr(args, name)) is not None}
    with show_progress("fit") as progress:
        stem = Path(output.name.removesuffix(".gz")).stem
        options |= get_data_options(args)
        fit = read_spec(args).fit(args.data, name=stem, progress=progress, **options)
    notes = fit.spec.write(output)
    if args.json:
        fields = ("log_likelihood", "aic", "bic", "parameters", "rows", "method", "stopped")
        fields += ("history", "unseen", "notes")  # type: ignore[assignment]
        print(json.dumps({name: getattr(fit, name) for name in fields}))
    else:
        print(fit.summary)
    if args.json and fit.stopped != "converged":
        print(fit.summary, file=sys.stderr)
    for note in (*fit.notes, *notes):
        print(f"note: {note}", file=sys.stderr)
