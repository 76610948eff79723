"""Write a model as a Python module. The module needs numpy and pgmc_runtime, not the compiler.

A file that pgmc did not write is never replaced. A false assertion fails the build.

examples:
  pgmc build asia.pgm                      writes asia.py beside it
  pgmc build grid.pgm -D H=512 -D W=512 -o app/grid.py
  pgmc build alarm.bif.gz --standalone     one file that needs only numpy
  pgmc build alarm.bif.gz --minimal        the same, but smaller, with the basic queries only
"""

import argparse
import errno
import keyword
import sys
import unicodedata
from codecs import BOM_UTF8
from pathlib import Path

from pgmc.cli.options import add_model, add_target, get_output_path, read_spec
from pgmc.emit import MARK
from pgmc.files import replace_atomically

# A module with one of these names would shadow an import.
_RESERVED_NAMES = {
    *sys.stdlib_module_names,
    "numpy",
    "numba",
    "pgmc",
    "pgmc_engine",
    "pgmc_runtime",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    help_text = "the file to write, or - for standard output (default: NAME.py beside the model)"
    parser.add_argument("-o", "--output", metavar="FILE", help=help_text)
    add_target(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    add("--standalone", action="store_true", help="embed the runtime, so that numpy is enough")
    add("--minimal", action="store_true", help="one small numpy-only file, for the basic queries")


def make_module_name(model: Path) -> str:
    """Return the importable name that is closest to the file name of `model`."""
    stem = (model.with_suffix("") if model.suffix.lower() == ".gz" else model).stem
    stem = unicodedata.normalize("NFKC", stem)  # as Python normalizes identifiers
    name = "".join(char if f"_{char}".isidentifier() else "_" for char in stem)
    if not name.isidentifier() or name.startswith("__"):
        name = f"model_{name}"
    return f"{name}_model" if keyword.iskeyword(name) or name in _RESERVED_NAMES else name


def _require_generated(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file:
            if not file.read(256).removeprefix(BOM_UTF8).startswith(MARK.encode()):
                message = "pgmc did not write this file; remove it, or name another with -o"
                raise FileExistsError(errno.EEXIST, message, str(path))


def run(args: argparse.Namespace) -> None:
    if (args.standalone or args.minimal) and args.target != "numpy":
        flag = "--minimal" if args.minimal else "--standalone"
        args.usage_error(f"{flag} needs only numpy, so it cannot use --target {args.target}")
    spec, model = read_spec(args), Path(args.model)
    if args.output is None:
        args.output = model.with_name(f"{make_module_name(model)}.py")
    if path := get_output_path(args):
        _require_generated(path)
    source = spec.source(args.target, args.standalone, minimal=args.minimal).encode()
    if path is None:
        sys.stdout.buffer.write(source)
        return
    with replace_atomically(path) as temp_path:
        temp_path.write_bytes(source)
    if path.is_file():
        # Cached bytecode would stay valid for a source of equal size and mtime in seconds.
        for cached in (path.parent / "__pycache__").glob("*.pyc"):
            if cached.name.startswith(f"{path.stem}."):
                cached.unlink(missing_ok=True)
    print(f"wrote {path}", file=sys.stderr)
