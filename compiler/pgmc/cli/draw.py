"""Draw a model with Graphviz, or write an HTML report with every view and the analysis.

The format follows FILE's suffix: .svg, .png, .pdf, .dot or .html. Only .dot needs no Graphviz.
`--given N=S` shades N and adds posterior bars to the other nodes; `--given N` only shades it.

  pgmc draw asia.pgm -o asia.svg --given xray=yes
  pgmc draw asia.pgm -o why.png --given dysp --trail tub smoke
"""

import argparse
import sys
from pathlib import Path
from typing import Any

from pgmc.cli import options
from pgmc.cli.options import REPEATABLE, split_names
from pgmc.draw import SUFFIXES, VIEWS
from pgmc.draw.annotations import SHADE_ONLY


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=_parse_output_path, required=True)
    add("--view", choices=VIEWS, default="graph", help="(default: %(default)s)")
    add("--given", metavar="N[=S]", help="an observed node, or evidence as in query", **REPEATABLE)
    add("--evidence", metavar="FILE", type=Path, help="a UAI .evid file")
    add("--bars", action="store_true", help="draw bars even without evidence")
    add("--trail", nargs=2, metavar=("A", "B"), help="highlight an active trail, or blocked ones")
    options.add_steps(parser, "the steps of a temporal model (default: enough for its pattern)")


def _parse_output_path(text: str) -> Path:
    if Path(text).suffix.lower() not in SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of: {', '.join(SUFFIXES)}")
    return Path(text)


def run(args: argparse.Namespace) -> None:
    spec = options.read_spec(args)
    declared = {node.name for node in spec.ir.definition.nodes}
    unvalued = [text for text in args.given if "=" not in text or text in declared]
    args.given = [text for text in args.given if text not in unvalued]
    names, evidence = split_names(spec, *unvalued), options.collect_evidence(args)
    given: Any = dict.fromkeys(names, SHADE_ONLY) | evidence if evidence or args.bars else names
    trail = args.trail and (split_names(spec, args.trail[0]), split_names(spec, args.trail[1]))
    path = options.get_output_path(args)
    picture = spec.draw(path, view=args.view, given=given, trail=trail, steps=args.steps)
    if picture.annotations.posterior_error:
        print(
            f"note: no posteriors are drawn: {picture.annotations.posterior_error}", file=sys.stderr
        )
