"""What `query` and `sample` share: the evidence flags, and the choice of inference method."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pgmc.cli import options
from pgmc.cli.evidence import parse_interventions
from pgmc.cli.options import REPEATABLE, parse_non_negative_integer, parse_positive_integer
from pgmc.cli.progress import show_progress
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence

_ASSIGNMENT_FLAGS = {
    "--given": "evidence or an input: a state, a set {a,b}, a list a,b,,c for an array or a "
    "temporal node (an empty item is a missing value), or FILE.npy",
    "--do": "an intervention: set a node and remove its incoming edges",
}


def add_case(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `read_case` reads."""
    add = parser.add_argument
    for flag, help_text in _ASSIGNMENT_FLAGS.items():
        add(flag, metavar="N=S", type=options.check_assignment, help=help_text, **REPEATABLE)
    add("--evidence", metavar="FILE", type=Path, help="a UAI .evid file")
    options.add_steps(parser, "the sequence length of a temporal model (default: the evidence's)")


def add_method(parser: argparse.ArgumentParser, *methods: str) -> None:
    """Add `--method`, with `methods` as the approximate choices, and its related flags."""
    group = parser.add_argument_group("inference method")
    add = group.add_argument
    add("--method", choices=["exact", *methods], default="exact", help="(default: %(default)s)")
    add(
        "--iterations",
        metavar="N",
        type=parse_positive_integer,
        help="the sweeps of an approximate method",
    )
    add(
        "--seed",
        metavar="S",
        type=parse_non_negative_integer,
        help="the random seed, for repeatable results",
    )
    options.add_engine(group)


def check_method(args: argparse.Namespace) -> None:
    if args.iterations and args.method == "exact":
        args.usage_error("--iterations needs an approximate --method")


def read_case(args: argparse.Namespace, targets: list[str] | None = None) -> Any:
    """Return the case that the flags describe. A step in `targets` can set the sequence length."""
    evidence, definition = options.collect_evidence(args), options.read_spec(args).ir.definition
    model, interventions = options.build_model(args), parse_interventions(args.do, definition)
    if definition.is_temporal and not (evidence or args.steps or getattr(args, "forecast", None)):
        variables, names = VariableIndex(definition), [*interventions, *(targets or ())]
        has_list = any(isinstance(value, list | np.ndarray) for value in interventions.values())
        if not has_list and all(variables.parse_name(name).step is None for name in names):
            raise BadEvidence(f"{args.model} is temporal: pass --steps T, or --given N=a,b,c")
    if args.steps:
        options.require_temporal(args, "--steps")
        model = model.steps(args.steps)
    return (model.do(interventions) if interventions else model).given(evidence)


@contextmanager
def open_method_options(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments that select `--method`, and show its progress bar."""
    if args.method == "exact":
        yield {}
        return
    with show_progress(args.method) as progress:
        yield {"method": args.method, "iterations": args.iterations, "progress": progress}


def print_diagnostics(info: Any) -> None:
    """Print the diagnostics of an approximate result to standard error."""
    if info is not None:
        print(info, file=sys.stderr)
