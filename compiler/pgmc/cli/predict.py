"""Score each row of a data file: the posteriors of the named nodes, in columns node=state.

The named nodes are never used as evidence, so a labelled file can be scored as it is. Rows keep
their order, and the file is read a part at a time. A temporal model takes a row for each step.

examples:
  pgmc predict asia.pgm patients.csv lung tub --keep id -o risks.csv
  pgmc predict votes.pgm votes.csv party --missing '?' --best --keep party
  pgmc predict regimes.pgm prices.parquet regime --by ticker --filtered -o regimes.parquet
  pgmc predict tagger.pgm test.tsv.gz y --columns x,y --keep x --best
"""

import argparse

from pgmc.cli.options import (
    add_data,
    add_engine,
    add_model,
    add_scheduler,
    add_table_output,
    build_model,
    get_data_options,
    get_output_path,
    read_spec,
    split_names,
)
from pgmc.cli.progress import show_progress
from pgmc.data import predict


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    parser.add_argument("nodes", metavar="NODE", nargs="+", help="the nodes to predict")
    add_table_output(parser)
    add_mode = parser.add_mutually_exclusive_group().add_argument
    add_mode("--best", action="store_true", help="the nodes' MAP assignment")
    add_mode("--filtered", action="store_true", help="condition each step on the steps so far")
    parser.add_argument(
        "--keep",
        metavar="COL",
        action="append",
        default=[],
        help="a column to copy to the output, or several with commas between them",
    )
    parser.add_argument(
        "--on-error",
        choices=["raise", "nan"],
        default="raise",
        help="whether an invalid or impossible row stops the run (default), or is scored as nan",
    )
    computation = parser.add_argument_group("how the result is computed")
    add_engine(computation)
    add_scheduler(computation)


def run(args: argparse.Namespace) -> None:
    output, nodes = get_output_path(args), split_names(read_spec(args), *args.nodes)
    if not nodes:
        args.usage_error("name a NODE to predict")
    with show_progress("predict") as progress:
        predict(
            build_model(args),
            args.data,
            nodes,
            output or "-",
            best=args.best,
            filtered=args.filtered,
            on_error=args.on_error,
            keep=args.keep,
            escape=args.escape,
            progress=progress,
            scheduler=args.scheduler,
            **get_data_options(args),
        )
