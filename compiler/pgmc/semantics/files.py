"""Reads the files that a spec names in `load`."""

import io
from math import prod
from pathlib import PurePath
from typing import Any

import numpy as np

from pgmc.diagnostics import Source, Span
from pgmc.ir import MAX_AXES
from pgmc.semantics.csv_tables import read_csv_table
from pgmc.semantics.errors import SemanticError, suggest_name
from pgmc.semantics.limits import MAX_FILE_BYTES
from pgmc.semantics.values import Value, make_constant


class FileLoader:
    """Reads the files of one spec, and keeps them so that the spec can be written elsewhere."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.loaded: dict[str, bytes] = {}
        self.spans: dict[tuple[str, Span], None] = {}  # where each file is named
        self._values: dict[tuple[str, bool], Value] = {}

    def load_file(self, name: str, verbatim: bool = False) -> Value:
        """Return the content of a .npy or .csv file. If `verbatim`, CSV cells stay text.

        Raises:
            SemanticError: The file is missing, outside the spec's directory, or malformed.
        """
        if (name, verbatim) not in self._values:
            suffix = PurePath(name).suffix.lower()
            if suffix not in (".npy", ".csv"):
                hint = "`load` reads .npy and .csv files"
                raise SemanticError(t"cannot load {name!r}", hint=hint)
            if (content := self.source.files.get(name)) is None:
                content = self._read_bytes(name)
                content = content if suffix == ".npy" else self._transcode(name, content)
            self.loaded[name], is_csv = content, suffix == ".csv"
            value = read_csv_table(name, content, verbatim) if is_csv else _parse_npy(name, content)
            self._values[name, verbatim] = value
        return self._values[name, verbatim]

    def _transcode(self, name: str, content: bytes) -> bytes:
        """Return UTF-8, so that a copy that is written beside a spec has the spec's encoding."""
        encoding = self.source.encoding
        try:
            return content.decode(encoding).encode() if encoding else content
        except UnicodeError:
            raise SemanticError(t"{name!r} is not {encoding} text") from None

    def _read_bytes(self, name: str) -> bytes:
        if self.source.base is None:
            hint = "pass base=, the directory that it may load from"
            raise SemanticError(t"a spec given as text cannot load {name!r}", hint=hint)
        try:
            base = self.source.base.resolve()
            path = (base / name).resolve()
            if not path.is_relative_to(base):
                hint = "move the file into that directory, or one below it"
                raise SemanticError(t"{name!r} is outside the spec's directory", hint=hint)
            if not path.is_file():
                candidates = [*path.parent.glob("*.csv"), *path.parent.glob("*.npy")]
                hint = suggest_name(path.name, sorted(file.name for file in candidates))
                raise SemanticError(t"there is no file {name!r} beside the spec", hint=hint)
            if path.stat().st_size > MAX_FILE_BYTES:
                raise SemanticError(t"{name!r} is larger than {MAX_FILE_BYTES >> 20:,} MiB")
            return path.read_bytes()
        except (OSError, ValueError, RuntimeError) as error:
            reason = getattr(error, "strerror", error)
            raise SemanticError(t"cannot read {name!r}: {reason}") from None


def _parse_npy(name: str, content: bytes) -> Any:
    stream, npy = io.BytesIO(content), np.lib.format
    try:
        is_version_1 = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        if dtype.kind not in "biufU" or not dtype.itemsize:
            raise SemanticError(t"{name!r} holds neither real numbers nor text, but {dtype}")
        # numpy would allocate whatever the header claims.
        if prod(max(n, 1) for n in shape) * dtype.itemsize > len(content) or len(shape) > MAX_AXES:
            raise ValueError
        array = np.load(io.BytesIO(content), allow_pickle=False)
        if dtype.kind == "U":
            return array.tolist()
    except SemanticError:
        raise
    except Exception:  # numpy's reader of headers lets the errors of Python's parser through
        raise SemanticError(t"{name!r} is not a complete .npy file") from None
    return make_constant(array.astype(np.float64 if dtype.kind == "f" else np.int64, copy=False))
