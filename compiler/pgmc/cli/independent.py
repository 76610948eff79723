"""Test whether the graph implies that A and B are independent given C, and explain why.

A, B and C are names, with commas between several: a1,a2. A name may be an element such as s[3,4]
or y[3], or a whole array or sequence. The exit status is 0 for either result.

  pgmc independent asia.pgm tub smoke --given dysp
"""

import argparse
import json

from pgmc.cli.options import add_json, add_model, add_steps, read_spec, split_names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("left", metavar="A", help="one or more nodes")
    parser.add_argument("right", metavar="B", help="one or more nodes")
    parser.add_argument("--given", metavar="C", nargs="+", action="extend", help="observed nodes")
    add_steps(parser, "a sequence's length (default: the result for every length)")
    add_json(parser)


def run(args: argparse.Namespace) -> None:
    spec = read_spec(args)
    left, right = split_names(spec, args.left), split_names(spec, args.right)
    advice = "separation does not depend on the state, so name the node alone: --given {}"
    given = split_names(spec, *args.given or (), advice=advice)
    result = spec.independent(left, right, given, steps=args.steps)
    print(json.dumps(result.to_dict()) if args.json else result)
