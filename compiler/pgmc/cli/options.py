"""The options that several commands share."""

import argparse
import re
from pathlib import Path
from typing import Any

from pgmc import Spec, read
from pgmc.data.columns import split_at_commas
from pgmc.files import require_distinct
from pgmc.formats import list_input_paths, read_evidence
from pgmc_engine.variables import VariableIndex
from pgmc_runtime import BadEvidence
from pgmc_runtime.errors import format_value
lazy from pgmc.cli.evidence import find_node, parse_evidence, strip_backticks
lazy from pgmc.data.writing import get_table_suffix
lazy from pgmc_engine.model import make_model

MAX_COUNT = 2_000_000_000  # steps, iterations or list items
REPEATABLE: dict[str, Any] = {"action": "append", "default": []}

_SIZE = re.compile(r"(\d+\.?\d*(?:e\d\d?)?) *(?:([kmgt])i?)?b?", re.IGNORECASE)


def _make_type_error(expected: str, text: str) -> Exception:
    return argparse.ArgumentTypeError(f"expected {expected}, got {format_value(text)}")


def check_assignment(text: str) -> str:
    """Validate `NAME=VALUE`. It is split later, because a name may contain `=`."""
    if text.find("=") < 1:
        raise _make_type_error("NAME=VALUE", text)
    return text


def parse_positive_integer(text: str) -> int:
    """Parse an integer from 1 to MAX_COUNT."""
    if not text.isdecimal() or not 1 <= int(text) <= MAX_COUNT:
        raise _make_type_error(f"an integer from 1 to {MAX_COUNT:,}", text)
    return int(text)


def parse_non_negative_integer(text: str) -> int:
    """Parse a non-negative integer."""
    if not text.isdecimal():
        raise _make_type_error("a non-negative integer", text)
    return int(text)


def _parse_size(text: str) -> int:
    """Parse a byte count such as `512M` or `1.5GiB`."""
    match = _SIZE.fullmatch(text.strip())
    size = match and int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))
    if not size:
        raise _make_type_error("a size such as 512M or 8G", text)
    return size


def add_model(parser: argparse.ArgumentParser, metavar: str = "MODEL", **options: Any) -> None:
    """Add the model argument, with `options` for argparse, and the flags for reading it."""
    add = parser.add_argument
    add("model", metavar=metavar, help="a .pgm spec or a model file, plain or .gz", **options)
    add("-D", metavar="N=V", type=check_assignment, help="override a const", **REPEATABLE)
    add("--encoding", metavar="NAME", help="of the data file, if any, else the model: cp1252, ...")


def load_spec(path: str, args: argparse.Namespace) -> Spec:
    """Read the model at `path` with the flags of `add_model`."""
    const = {name.strip(): value.strip() for name, value in (d.split("=", 1) for d in args.D)}
    return read(path, const, None if "data" in args else args.encoding)


def read_spec(args: argparse.Namespace) -> Spec:
    """Return the model that `args.model` names. It is cached in `args`."""
    spec: Spec = args.spec if "spec" in args else load_spec(args.model, args)
    args.spec = spec
    return spec


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def collect_evidence(args: argparse.Namespace) -> dict[str, Any]:
    """Return `--evidence` and `--given` as the mapping that `model.given` takes."""
    ir = read_spec(args).ir
    initial = read_evidence(args.evidence, ir, args.encoding) if args.evidence else {}
    return parse_evidence(args.given, ir.definition, initial)


def add_steps(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--steps", metavar="T", type=parse_positive_integer, help=help_text)


def split_names(
    spec: Spec, *texts: str, advice: str = "each piece of evidence needs a --given"
) -> list[str]:
    """Split lists of node names at commas, except within brackets, backticks or a declared name.

    Raises:
        BadEvidence: An item is `node=state`. The message ends with `advice.format(node)`.
    """
    variables = VariableIndex(spec.ir.definition)
    lists = ([text] if text in variables.nodes else split_at_commas(text) for text in texts)
    names = [strip_backticks(name, variables) for items in lists for name in items]
    for name in names:
        prefix = name.partition("=")[0]
        if prefix != name and find_node(prefix, variables) and not find_node(name, variables):
            raise BadEvidence(f"there is no node {format_value(name)}; {advice.format(prefix)}")
    return [name for name in names if name]


def add_target(parser: argparse._ActionsContainer) -> None:
    help_text = "the back end (default: %(default)s)"
    parser.add_argument("--target", choices=["numpy", "numba"], default="numpy", help=help_text)


def add_engine(parser: argparse._ActionsContainer) -> None:
    add_target(parser)
    help_text = "the memory limit of exact inference, such as 512M (default: 4G)"
    parser.add_argument("--limit", metavar="SIZE", type=_parse_size, help=help_text)


def add_scheduler(parser: argparse._ActionsContainer) -> None:
    help_text = "run on this Dask cluster, as in tcp://HOST:8786"
    parser.add_argument("--scheduler", metavar="ADDRESS", help=help_text)


def build_model(args: argparse.Namespace) -> Any:
    """Return the model, configured by the flags of `add_engine`.

    No module is generated: planning one query is faster than planning for any evidence.
    """
    spec = read_spec(args)
    spec.check()
    model = make_model(spec.ir.definition, target=args.target)
    return model.with_limit(args.limit) if args.limit else model


def require_temporal(args: argparse.Namespace, flag: str) -> None:
    if not read_spec(args).ir.definition.is_temporal:
        raise BadEvidence(f"{flag} needs a temporal model, and {args.model} is static")


def add_table_output(parser: argparse.ArgumentParser) -> None:
    help_text = "a .csv, .tsv or .parquet file; .gz may follow (default: CSV on standard output)"
    parser.add_argument("-o", "--output", metavar="FILE", type=_check_table_suffix, help=help_text)
    help_text = "do not put an apostrophe before text that a spreadsheet would take for a formula"
    parser.add_argument("--no-escape", dest="escape", action="store_false", help=help_text)


def _check_table_suffix(text: str) -> str:
    try:
        get_table_suffix(Path(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def get_output_path(args: argparse.Namespace) -> Path | None:
    """Return `args.output`, or None for standard output. Raise if it is one of the inputs."""
    output = None if args.output in (None, "-") else Path(args.output)
    inputs = [getattr(args, "data", None), getattr(args, "evidence", None)]
    require_distinct(output, filter(None, inputs + list_input_paths(read_spec(args).ir)))
    return output


def add_data(parser: argparse.ArgumentParser) -> None:
    help_text = "CSV, TSV, Parquet, xlsx, CoNLL-U or token file, plain or .gz; - for standard input"
    parser.add_argument("data", metavar="DATA", help=help_text)
    add = parser.add_argument_group("reading the data").add_argument
    add("--by", metavar="COL", help="the column that identifies each sequence")
    add("--ignore", metavar="COL", help="columns to ignore, separated by commas", **REPEATABLE)
    add("--missing", metavar="TEXT", help="a marker of missing values, such as NA", **REPEATABLE)
    help_text = "the columns of a file that has no header; there a blank line ends a sequence"
    add("--columns", metavar="A,B", type=split_at_commas, help=help_text)
    add("--decimal", choices=[".", ","], metavar="MARK", help="the decimal mark, if ambiguous")


def get_data_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags of `add_data` as keyword arguments for `pgmc.data.open_data`."""
    names = ("by", "missing", "columns", "decimal", "encoding")
    ignore = [name for text in args.ignore for name in (text, *split_at_commas(text))]
    return {name: getattr(args, name) for name in names} | {"ignore": ignore}
