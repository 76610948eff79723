"""Opens any source of rows."""

from os import PathLike
from pathlib import Path
from typing import Any

from pgmc.data.columns import split_at_commas
from pgmc.data.rows import Data, DataOptions, MemoryData
from pgmc_engine.definition import Definition
from pgmc_runtime import BadEvidence
lazy from pgmc.data.reading import open_file_data


def to_list(value: Any) -> list[Any]:
    """Return a collection as a list; a single name or number stands for a list of it."""
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, str) else [value]


def open_data(source: Any, definition: Definition, **keywords: Any) -> Data:
    """Match a path, or what `given_rows` takes, with a model whose domains may be open.

    `keywords` are the fields of `DataOptions`.

    Raises:
        BadEvidence: The header is invalid, or a column matches no node.
        ValueError: An option is invalid, or does not apply to this source.
    """
    options = DataOptions(**keywords)
    options = options._replace(
        by=None if options.by is None else str(options.by),
        ignore=list(map(str, to_list(options.ignore))),
        keep=list(map(str, to_list(options.keep))),
        missing=to_list(options.missing),
    )
    if options.by is not None and not definition.is_temporal:
        raise BadEvidence(f"by={options.by!r} groups rows into sequences, but the model is static")
    if options.decimal not in (None, ".", ","):
        raise ValueError(f'decimal must be "." or ",", not {options.decimal!r}')
    if not isinstance(source, str | PathLike):
        if options.columns:
            raise ValueError("columns= applies only to a file that has no header")
        return MemoryData(source, definition, options)
    if isinstance(options.columns, str):
        options = options._replace(columns=split_at_commas(options.columns))
    return open_file_data(Path(source), definition, options)
