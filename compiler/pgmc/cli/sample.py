"""Draw samples from a model, or from its posterior, as CSV or Parquet.

Each node has a column, and each element of an array has one: s[3,4]. A temporal model gives a row
for each step, with a column `sequence` that numbers the draws. Draws are exact and independent
unless --method gibbs is named.

examples:
  pgmc sample asia.pgm -n 1000 --seed 1 -o patients.csv
  pgmc sample asia.pgm -n 10 --given xray=yes --do smoke=no
  pgmc sample weather.pgm -n 5 --steps 30
  pgmc sample grid.pgm -n 4 --method gibbs -o grids.parquet
"""

import argparse
from collections.abc import Mapping
from typing import Any

import numpy as np

from pgmc.cli.inference import (
    add_case,
    add_method,
    check_method,
    open_method_options,
    print_diagnostics,
    read_case,
)
from pgmc.cli.options import (
    MAX_COUNT,
    add_model,
    add_table_output,
    get_output_path,
    parse_non_negative_integer,
    read_spec,
)
from pgmc.cli.progress import show_progress
from pgmc.data.columns import SEQUENCE, make_unique, split_array
from pgmc.data.writing import open_table_writer
from pgmc_engine.definition import Definition
from pgmc_engine.inputs.labels import list_cell_names

_BLOCK_CELL_COUNT = 1 << 21  # cells that are drawn at a time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument(
        "-n",
        metavar="N",
        type=parse_non_negative_integer,
        required=True,
        help="the number of draws",
    )
    add_case(parser)
    add_table_output(parser)
    add_method(parser, "gibbs")


def _make_columns(
    definition: Definition, draws: Mapping[str, Any], first_sequence: int
) -> dict[str, Any]:
    nodes = [node for node in definition.nodes if node.name in draws]
    count, steps = next((draws[n.name].shape[:2] for n in nodes if n.is_temporal), (0, 1))
    columns = {}
    if definition.is_temporal:
        columns[make_unique(SEQUENCE, draws)] = np.repeat(
            np.arange(first_sequence, first_sequence + count), steps
        )
    for node in nodes:
        values, names = draws[node.name], list_cell_names(node, node.name)
        if node.is_temporal:
            values = values.reshape(-1, len(names))
        elif steps != 1:
            values = values.repeat(steps, axis=0)
        columns.update(split_array(names, values))
    return columns


def run(args: argparse.Namespace) -> None:
    check_method(args)
    if args.method != "exact" and args.n > MAX_COUNT:
        args.usage_error(f"--method {args.method} holds its draws in memory; ask for fewer")
    definition, generator = read_spec(args).ir.definition, np.random.default_rng(args.seed)
    with open_table_writer(get_output_path(args), args.escape) as write:
        case = read_case(args)
        if args.method != "exact":  # in one call, since each would warm its chains up anew
            with open_method_options(args) as options:
                draws = case.sample(args.n, seed=generator, **options)
            print_diagnostics(draws.info)
            write(_make_columns(definition, draws, 0))
            return
        # The first draw shows how large a draw is, which evidence decides in a temporal model.
        drawn_count, size = 0, 1
        with show_progress("sample") as progress:
            while True:
                size = min(size, args.n - drawn_count)
                draws = case.sample(size, seed=generator)
                write(columns := _make_columns(definition, draws, drawn_count))
                drawn_count += size
                if drawn_count == args.n:
                    break
                progress(drawn_count, args.n)
                size = max(_BLOCK_CELL_COUNT * size // max(sum(map(len, columns.values())), 1), 1)
