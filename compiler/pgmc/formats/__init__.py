"""Readers and writers of model files. Each format's module is imported on first use."""

import gzip
import zlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from importlib import import_module
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import BinaryIO

from pgmc.diagnostics import Source, Span, SpecError
from pgmc.files import replace_atomically, require_distinct
from pgmc.ir import IR
from pgmc_runtime.errors import format_value
from pgmc_runtime.nodes import State
lazy from pgmc.formats import evidence, xml_tree
lazy from pgmc.formats.reading import ModelFile
lazy from pgmc.formats.relocation import relocate_spec
lazy from pgmc.semantics import lower_source

MAX_FILE_BYTES = 256 << 20

# Each module has `write_model(ir, notes)` and, except for pgm, `read_model(file)`.
_MODULE_BY_SUFFIX = {f".{name}": name for name in ("pgm", "bif", "net", "xdsl", "uai")}
_MODULE_BY_SUFFIX |= dict.fromkeys((".xml", ".xmlbif", ".bifxml", ".xbif", ".xml03"), "xmlbif")
_ENCODING_HINT = "save it as UTF-8, or name its encoding: --encoding cp1252, or encoding='utf-16'"


def read_model(path: Path, const: Mapping[str, object], encoding: str | None = None) -> IR:
    """Read a model in the format that the suffix of `path` names.

    Args:
        const: Overrides for the consts of a spec.
        encoding: Text encoding. If None, the one that an XML file declares, or else UTF-8.

    Raises:
        SpecError: The file cannot be decoded, or is not a valid model.
    """
    module, data = get_model_format(path), _read_bytes(path)
    if module == "pgm":
        text = _decode_text(path, data, encoding, newline="")
        return lower_source(Source(str(path), text, path.absolute().parent, {}, encoding), const)
    if const:
        message = f"there is no const {next(iter(const))!r} in {path}: only specs have consts"
        raise SpecError.from_message(message)
    text = _decode_text(path, data, encoding or xml_tree.get_declared_encoding(data))
    reader = import_module(f"{__name__}.{module}")
    definition = reader.read_model(ModelFile(str(path), text))
    return IR(_strip_gzip_suffix(path).stem, definition, path=path.absolute())


def read_evidence(path: Path, ir: IR, encoding: str | None = None) -> dict[str, State]:
    """Read a UAI `.evid` file, which gives variables and states by index."""
    text = _decode_text(path, _read_bytes(path), encoding)
    return evidence.read_evidence(ModelFile(str(path), text), ir.definition)


def list_input_paths(ir: IR) -> list[Path]:
    """Return the file that `ir` was read from, those that it loads, and those it was fitted to."""
    paths = [ir.path] if ir.path else []
    if ir.source and ir.source.base:
        paths += [ir.source.base / name for name in (Path(ir.source.name).name, *ir.source.files)]
    return [*paths, *ir.data_paths]


def write_model(ir: IR, path: Path, markov: bool = False) -> list[str]:
    """Write a model atomically, in the format that the suffix of `path` names.

    Args:
        markov: Write a Bayesian network to a UAI file as an MRF with the same distribution.

    Returns:
        Notes about changed names, and about what other tools cannot load.

    Raises:
        SpecError: The format cannot represent the model.
        FileExistsError: `path` is one of the model's input files.
    """
    module = get_model_format(path)
    require_distinct(path, list_input_paths(ir))
    if markov and module != "uai":
        raise SpecError.from_message(f"only a .uai file can be MARKOV, not {path}")
    notes: list[str] = []
    data_files: dict[str, bytes] = {}
    if module == "pgm" and ir.source:
        text, data_files = relocate_spec(ir, path.parent, notes)
        chunks = [text]
    else:
        options = {"markov": True} if markov else {}
        chunks = import_module(f"{__name__}.{module}").write_model(ir, notes, **options)
    with ExitStack() as stack:  # exits in reverse, so the spec is renamed after its data files
        with stack.enter_context(replace_atomically(path)).open("wb") as file:
            _write_chunks(chunks, file, path)
        for name, content in data_files.items():
            stack.enter_context(replace_atomically(path.with_name(name))).write_bytes(content)
    return notes


def get_model_format(path: Path) -> str:
    """Return the module name for the suffix of `path`, or raise `SpecError` if it is unknown."""
    if module := _MODULE_BY_SUFFIX.get(_strip_gzip_suffix(path).suffix.lower()):
        return module
    hint = f"the suffixes are {', '.join(_MODULE_BY_SUFFIX)}; .gz may follow"
    raise SpecError.from_message(f"cannot determine the format of {path} from its name", hint)


def _write_chunks(chunks: Iterable[str], file: BinaryIO, path: Path) -> None:
    byte_count = 0
    # An empty name and a zero mtime in the gzip header make the output reproducible.
    with gzip.GzipFile("", "wb", 6, file, mtime=0) if _is_gzip(path) else file as stream:
        for chunk in chunks:
            byte_count += stream.write(chunk.encode())
            _check_file_size(path, byte_count)


def _check_file_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_FILE_BYTES:
        raise SpecError.from_message(f"{path} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB")


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _strip_gzip_suffix(path: Path) -> Path:
    return Path(path.stem) if _is_gzip(path) else path


def _read_bytes(path: Path) -> bytes:
    try:
        with gzip.open(path) if _is_gzip(path) else path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SpecError.from_message(f"{path} is not a complete gzip file: {error}") from None
    _check_file_size(path, len(data))
    return data


def _decode_text(path: Path, data: bytes, encoding: str | None, newline: str | None = None) -> str:
    encoding = encoding or "UTF-8"
    try:
        return TextIOWrapper(BytesIO(data), encoding, newline=newline).read().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        prefix = error.object[: error.start].decode(error.encoding)
        message = f"the file is not {encoding} text: {error.reason}"
    except LookupError, ValueError:
        prefix, message = "", f"{format_value(encoding)} is not a text encoding"
    span = Span(Source(str(path), prefix), len(prefix), len(prefix))
    raise SpecError.from_message(message, _ENCODING_HINT, span)
