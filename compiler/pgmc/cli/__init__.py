"""The `pgmc` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import NoReturn

from pgmc.version import __version__
lazy from pgmc.diagnostics import SpecError, format_os_error
lazy from pgmc_runtime import ModelError, TooLarge
lazy from pgmc_runtime.errors import RAISE_LIMIT, USE_APPROXIMATION, format_suggestion

COMMANDS = {
    "build": "write a model as a numpy module",
    "check": "report the errors in models, and check their assertions",
    "query": "print posteriors, or the most probable assignment",
    "sample": "draw samples from a model",
    "predict": "score the rows of a data file",
    "fit": "learn a spec's parameters from data",
    "independent": "test a conditional independence by graph separation",
    "analyse": "print the factorisation, cliques, separators, Markov properties and cost",
    "draw": "draw a model, or write an HTML report",
    "convert": "convert a model to another format",
}

INTERNAL_ERROR_STATUS = 70  # EX_SOFTWARE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n  hint: see `{self.prog} --help`\n")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    """Parse `argv`. Only the chosen command is imported, to keep the start-up time low."""
    if not argv or argv[0] not in COMMANDS:
        _exit_without_command(argv)
    module = import_module(f"pgmc.cli.{argv[0]}")
    parser = _Parser(
        prog=f"pgmc {argv[0]}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    module.add_arguments(parser)
    parser.set_defaults(command=argv[0], run=module.run, usage_error=parser.error)
    return parser.parse_intermixed_args(argv[1:])


def _exit_without_command(argv: Sequence[str]) -> NoReturn:
    parser = _Parser(
        prog="pgmc",
        usage="pgmc [-h] [--version] COMMAND ...",
        description="Compile and query probabilistic graphical models.\n\ncommands:\n"
        + "\n".join(f"  {name:13}{summary}" for name, summary in COMMANDS.items()),
        epilog="`pgmc COMMAND --help` has each command's options, with examples.\n"
        "Exit status: 0 done, 1 invalid model, data or evidence, 2 usage.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"pgmc {__version__}")
    if not argv:
        parser.exit(2, parser.format_help())
    if argv[0].startswith("-"):
        parser.parse_args(argv[:1])
    parser.error(f"there is no command {argv[0]!r}; {format_suggestion(argv[0], COMMANDS)}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (default: `sys.argv[1:]`), and return the exit status."""
    argv = sys.argv[1:] if argv is None else argv
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # the descriptor was closed at start-up
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with _exit_on_signals(), warnings.catch_warnings():
            warnings.showwarning = lambda text, *_: print(f"warning: {text}", file=sys.stderr)
            args = _parse_arguments(argv)
            status: int | None = args.run(args)
            sys.stdout.flush()
            return status or 0
    except BrokenPipeError:  # the consumer closed the pipe
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        return _report_error(error, argv[0])
    finally:
        for stream in (sys.stdout, sys.stderr):
            try:
                stream.flush()
            except OSError:  # otherwise Python would retry at exit and print an error
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Raise `SystemExit` on SIGTERM and SIGHUP, so that temporary files are removed."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    numbers = [n for n in numbers if is_main_thread and signal.getsignal(n) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _translate_advice(error: TooLarge, command: str) -> TooLarge:
    """Replace the advice that names library arguments with this command's flags, if it has any."""
    has_limit_flag = command in ("query", "sample", "predict", "fit")
    query_methods = "use --method bp or gibbs for posteriors, or --method approx with --best"
    flags = {
        RAISE_LIMIT: "raise the limit with --limit SIZE" if has_limit_flag else None,
        USE_APPROXIMATION: {"query": query_methods, "sample": "use --method gibbs"}.get(command),
    }
    return TooLarge(error.reason, *filter(None, [flags.get(item, item) for item in error.advice]))


def _report_error(error: Exception, command: str) -> int:
    if os.environ.get("PGMC_TRACEBACK"):
        raise error
    status, message = 1, f"error: {error}"
    if isinstance(error, SpecError):
        message = str(error)
    elif isinstance(error, OSError):
        message = f"error: {format_os_error(error)}"
    elif isinstance(error, MemoryError):
        message = "error: out of memory" + f": {error}" * bool(str(error))
    elif isinstance(error, TooLarge):
        message = f"error: {_translate_advice(error, command)}"
    elif not isinstance(error, ModelError | ImportError):
        status = INTERNAL_ERROR_STATUS
        message = (
            f"internal error: {type(error).__name__}: {error}\n"
            f"  This is a bug in pgmc {__version__}. Please report it,\n"
            "  with what the command prints when PGMC_TRACEBACK=1 is set."
        )
    with suppress(OSError):
        print(message, file=sys.stderr)
    return status
