"""Report every error in one or more models, and check their assertions.

The exit status is 1 if any model has an error. A model with open tables is valid.

examples:
  pgmc check asia.pgm
  pgmc check specs/*.pgm
"""

import argparse
import json
import sys
from typing import Any

from pgmc.cli.options import add_json, add_model, load_spec
from pgmc.diagnostics import Diagnostic, SpecError, format_os_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser, nargs="+")
    add_json(parser)


def _convert_to_json(diagnostic: Diagnostic) -> dict[str, Any]:
    span = diagnostic.span
    location = (span.source.name, span.line, span.column) if span else (None, None, None)
    values = (*location, diagnostic.message, diagnostic.hint)
    return dict(zip(("file", "line", "column", "message", "hint"), values))


def run(args: argparse.Namespace) -> int:
    errors: dict[str, list[dict[str, Any]]] = {}
    for path in args.model:
        try:
            load_spec(path, args).check()
            errors[path], message = [], f"{path}: ok"
        except (SpecError, OSError) as error:
            if isinstance(error, OSError):
                error = SpecError.from_message(format_os_error(error))
            errors[path], message = list(map(_convert_to_json, error.diagnostics)), str(error)
        if not args.json:
            print(message, file=sys.stderr if errors[path] else sys.stdout, flush=True)
    if args.json:
        print(json.dumps(errors))
    return int(any(errors.values()))
