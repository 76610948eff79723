"""The runtime and the engine as plain source, for a module that must need numpy alone."""

import re
from importlib.resources import files
from pathlib import Path

_PACKAGES = ("pgmc_runtime", "pgmc_engine")
_ABSOLUTE_IMPORT = re.compile(
    rf"^(\s*(?:lazy )?from )(?=(?:{'|'.join(_PACKAGES)})\b)", re.MULTILINE
)


def collect_sources() -> dict[str, str]:
    """Return each file's path in the embedded package, and its source with relative imports.

    The numba back end is left out. A source is safe inside a raw, single-quoted, triple string.
    """
    sources = {}
    for package in _PACKAGES:
        root = Path(str(files(package)))
        for path in sorted(root.rglob("*.py")):
            relative = path.relative_to(root.parent)
            if "numba" not in relative.parts:
                text = path.read_text("utf-8")
                assert "'''" not in text, relative
                dots = "." * len(relative.parts)
                sources[relative.as_posix()] = _ABSOLUTE_IMPORT.sub(rf"\1{dots}", text)
    return sources
