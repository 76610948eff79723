"""Print the posteriors of some nodes, or of all, given evidence. Flags select other queries.

A NODE may be an element of an array, s[3,4], or one step of a temporal node, y[3]. Inference is
exact unless a --method is named.

examples:
  pgmc query asia.pgm lung tub --given xray=yes --given smoke=no
  pgmc query asia.pgm dysp --do smoke=no
  pgmc query asia.pgm --given xray=yes --best
  pgmc query asia.pgm lung --given smoke=yes --information
  pgmc query weather.pgm y --given x=walk,shop,,clean --filtered
  pgmc query denoise.pgm s --given pixel=@noisy.npy --method bp --json
"""

import argparse
from contextlib import suppress
from typing import Any

from pgmc.cli import options
from pgmc.cli.inference import (
    add_case,
    add_method,
    check_method,
    open_method_options,
    print_diagnostics,
    read_case,
)
from pgmc.cli.results import format_json, format_text
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import TooLarge

_QUERY_FLAGS = {
    "best": "the MAP assignment of the nodes, with any others summed out",
    "top": "the K most probable assignments",
    "joint": "the joint posterior of the nodes",
    "information": "the mutual information of the first NODE with each other node, in nats",
    "filtered": "each step's posterior given the steps up to it",
    "forecast": "the posteriors of the K steps after the evidence",
}
_APPROXIMATE_METHODS = {"marginals": ("bp", "gibbs"), "best": ("approx",)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("nodes", metavar="NODE", nargs="*", help="(default: every discrete node)")
    add_case(parser)
    options.add_json(parser)
    group = parser.add_argument_group("other queries").add_mutually_exclusive_group()
    for name, help_text in _QUERY_FLAGS.items():
        if name in ("top", "forecast"):
            group.add_argument(
                f"--{name}", metavar="K", type=options.parse_positive_integer, help=help_text
            )
        else:
            group.add_argument(f"--{name}", action="store_true", help=help_text)
    add_method(parser, "bp", "gibbs", "approx")


def _select_query(args: argparse.Namespace) -> str:
    """Return the name of the query, after checking that the flags are compatible."""
    check_method(args)
    query = next((name for name in _QUERY_FLAGS if getattr(args, name)), "marginals")
    if args.method not in (methods := ("exact", *_APPROXIMATE_METHODS.get(query, ()))):
        label = "posteriors" if query == "marginals" else f"--{query}"
        args.usage_error(f"the --method for {label} is {' or '.join(methods)}, not {args.method}")
    if query in ("joint", "information") and not args.nodes:
        args.usage_error(f"--{query} needs a NODE")
    return query


def _run_query(case: Any, query: str, names: list[str], args: argparse.Namespace) -> Any:
    if query == "top":
        return case.top(args.top, *names)
    if query == "information":
        return case.information(names[0], among=names[1:] or None)
    if query in ("filtered", "forecast"):
        options.require_temporal(args, f"--{query}")
        nodes = options.read_spec(args).ir.definition.nodes
        names = names or [node.name for node in nodes if node.is_temporal and not node.is_input]
        steps = {"steps": args.forecast} if args.forecast else {}
        return {name: getattr(case, query)(name, **steps) for name in names}
    with open_method_options(args) as keywords:
        return getattr(case, query)(*names, **(keywords and keywords | {"seed": args.seed}))


def run(args: argparse.Namespace) -> None:
    query, spec = _select_query(args), options.read_spec(args)
    case = read_case(args, names := options.split_names(spec, *args.nodes))
    result, log_evidence = _run_query(case, query, names, args), None
    print_diagnostics(info := getattr(result, "info", None))
    if info is None and (args.json or args.given or args.evidence):
        with suppress(TooLarge):
            log_evidence = case.log_evidence()
    if args.json:
        print(format_json(query, result, log_evidence))
    else:
        print(format_text(query, result, log_evidence, VariableIndex(spec.ir.definition)))
