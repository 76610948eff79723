"""Escapes text for the DOT language, and runs Graphviz."""

import html
import os
import shutil
import subprocess
from collections.abc import Mapping

from pgmc.analysis.names import escape_controls
from pgmc_runtime import TooLarge
from pgmc_runtime.errors import truncate

MAX_LABEL_LENGTH = 60
TIMEOUT_SECONDS = 120
_PNG_OPTIONS = ["-Gdpi=144", "-Gsize=50,50"]  # inches: a larger picture is scaled down


class GraphvizError(OSError):
    """Graphviz is not installed, or could not draw the picture."""


class Markup(str):
    """One of Graphviz's HTML-like labels, whose text has been through `escape_label`."""


def escape_label(text: object, max_length: int = MAX_LABEL_LENGTH) -> str:
    """Return `text` for `Markup`, where a backslash would otherwise start an escape like \\N."""
    label = escape_controls(text)
    label = label if len(label) <= max_length else label[: max_length - 1] + "…"
    return html.escape(label, quote=False).replace("\\", "\\\\") or " "


def format_attributes(values: Mapping[str, object]) -> str:
    """Return a DOT attribute list. User text must be `Markup`; other values are not escaped."""
    pairs = [f"{k}=<{v}>" if isinstance(v, Markup) else f'{k}="{v}"' for k, v in values.items()]
    return f" [{', '.join(pairs)}]" if pairs else ""


def run_graphviz(dot: str, file_format: str) -> bytes:
    """Return the picture as "svg", "png" or "pdf".

    Raises:
        GraphvizError: Graphviz is missing or failed.
        TooLarge: Graphviz timed out.
    """
    program = shutil.which("dot")
    if program is None:
        raise GraphvizError(
            "drawing needs Graphviz, and its `dot` program is not on the PATH. Install it with "
            "`apt install graphviz`, `brew install graphviz` or `winget install graphviz` "
            "(https://graphviz.org/download/), or write a .dot file, which needs nothing"
        )
    command = [program, f"-T{file_format}", *_PNG_OPTIONS * (file_format == "png")]
    try:
        process = subprocess.run(
            command, input=dot.encode(), capture_output=True, timeout=TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        reason = f"Graphviz did not finish in {TIMEOUT_SECONDS} s"
        raise TooLarge(reason, "write a .dot file instead") from None
    if process.returncode:
        message = truncate(os.fsdecode(process.stderr).strip(), 400)
        raise GraphvizError(f"Graphviz failed: {message}")
    return process.stdout
