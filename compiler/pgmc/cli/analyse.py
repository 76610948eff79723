"""Print what a model's graph implies. The model needs no parameter values.

It lists the factorisation, the cliques, the local, pairwise and global Markov statements, the
junction tree, the elimination order and the cost of exact inference. Long lists are truncated,
with a count of the omitted items.
"""

import argparse
import json

from pgmc.analysis import MAX_LISTED
from pgmc.cli.options import add_json, add_model, add_steps, parse_positive_integer, read_spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    help_text = "the maximum length of each list (default: %(default)s)"
    parser.add_argument(
        "--most", metavar="N", type=parse_positive_integer, default=MAX_LISTED, help=help_text
    )
    add_steps(parser, "the steps of a temporal model to analyse (default: enough for its pattern)")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    analysis = read_spec(args).analyse(most=args.most, steps=args.steps)
    print(json.dumps(analysis.to_dict()) if args.json else analysis)
