"""Reads a sheet of an Excel workbook as the CSV text that it would be saved as."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, CellError

from pgmc.tabular.cells import escape_formula
from pgmc.tabular.csv_file import CsvFile, format_rows
from pgmc.tabular.dialect import Dialect
from pgmc_runtime import BadEvidence
from pgmc_runtime.errors import format_list
from pgmc_runtime.states import list_spellings


def open_workbook(
    path: Path, label: str, columns: Sequence[str] | None, is_expected: Callable[[str], bool]
) -> CsvFile:
    """Return the first sheet whose header has the most expected names.

    Raises:
        BadEvidence: The file is no workbook, or all its sheets are empty.
    """
    try:
        with path.open("rb") as stream:
            workbook = CalamineWorkbook.from_filelike(stream)
        contents = {
            name: _format_sheet(workbook.get_sheet_by_name(name, load_merged_cells=True))
            for name in workbook.sheet_names
        }
    except CalamineError as error:
        raise BadEvidence(f"{label} is an archive or a damaged workbook: {error}") from None
    files = {
        name: CsvFile(content, label)
        for name, content in contents.items()
        if content.strip(b'",\n')
    }
    if not files:
        raise BadEvidence(f"{label} is empty: it needs a header that names the columns")
    for file in files.values():
        file.assume_columns(columns, Dialect()) if columns else file.find_header(is_expected, ",")
    scores = {name: sum(map(is_expected, file.names)) for name, file in files.items()}
    best, *ties = (name for name in files if scores[name] == max(scores.values()))
    if ties and scores[best]:
        message = f"{label}: only the sheet {best!r} is read, and not {format_list(ties)}"
        warnings.warn(message, stacklevel=1)
    return files[best]


def _format_sheet(sheet: Any) -> bytes:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1]:  # a merged cell applies to each of its rows
            row[left : left + 1] = rows[top][left : left + 1]
    return format_rows(map(_format_cell, row) for row in rows)


def _format_cell(cell: Any) -> str:
    if isinstance(cell, str | CellError):
        return escape_formula(cell) if isinstance(cell, str) else cell.value
    return list_spellings(cell)[isinstance(cell, float)]  # 1.0 is 1, as the sheet shows it
