"""Convert a model to another format. Each file's suffix names its format; .gz may follow.

  .pgm                            a pgmc spec
  .bif                            BIF
  .net                            Hugin NET
  .xdsl                           GeNIe XDSL
  .xml .xmlbif .bifxml .xbif      XMLBIF (also .xml03)
  .uai                            UAI

Numbers keep their full precision. Names that the new format does not allow are changed, and listed.

example:
  pgmc convert alarm.bif.gz alarm.pgm
"""

import argparse
import sys
from pathlib import Path

from pgmc.cli.options import add_model, read_spec
from pgmc.formats import get_model_format


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, "IN")
    parser.add_argument("output", metavar="OUT", type=Path, help="the file to write")
    parser.add_argument("--markov", action="store_true", help="write UAI as MARKOV, not BAYES")


def run(args: argparse.Namespace) -> None:
    get_model_format(args.output)  # report an unknown suffix before reading the model
    for note in read_spec(args).write(args.output, markov=args.markov):
        print(f"note: {note}", file=sys.stderr)
