"""Reports a last row that is the sum of the rows above it, as spreadsheets add."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from math import isclose
from typing import Any

import numpy as np

from pgmc.tabular.cells import PADDING, NumberFormat, fold_name, parse_float
from pgmc.tabular.dialect import TableError
from pgmc_runtime.arrays import Floats

# With one of these labels, one matching sum is proof. Any other label needs more arithmetic.
_TOTAL_LABEL = re.compile(
    r"(grand |sub)?(total(s|e|es|t)?|totaal|sum(s|me|ma|a)?|som(me|ma|a)?|razem|celkem"
    r"|(ins)?gesamt(summe|ergebnis)?|összesen|yhteensä|toplam|jumlah|итого|всего|σύνολο"
    r"|[合总總小]?[計计]|합계)\b.*"
)
_MIN_TERMS_TO_WARN, _MIN_TERMS_TO_RAISE = 3, 10  # nonzero cells in the sums


def check_totals(
    tail: Any,
    read_column: Callable[[int], Iterable[Any]],
    is_small: bool,
    delimiter: str,
    location: str,
) -> None:
    """Warn if the last row of `tail` may be a row of totals.

    Args:
        tail: The last rows of a file, as a pyarrow table of text.
        read_column: Returns a whole column by its index, as pyarrow arrays of text.
        is_small: Whether `read_column` is cheap. If not, it is called only for a suspicious row.
        delimiter: The file's delimiter.
        location: The file and line of the last row.

    Raises:
        TableError: The sums match, and that cannot be a coincidence.
    """
    cells = [column[-1].as_py().strip(PADDING) for column in tail.columns]
    has_total_label = any(_TOTAL_LABEL.fullmatch(fold_name(cell)) for cell in cells)
    last_row = np.array([_parse_numbers([cell], delimiter)[0] for cell in cells])
    columns = np.flatnonzero(np.nan_to_num(last_row)).tolist()

    def is_outlier(column: int) -> bool:
        windows = (tail[column][-size:-1].to_pylist() for size in (10, len(tail)))  # cheap first
        limit = abs(last_row[column]) / 2
        return not any((np.abs(_parse_numbers(w, delimiter)) >= limit).any() for w in windows)

    if not columns or not (is_small or has_total_label or any(map(is_outlier, columns))):
        return
    term_count = 0
    for column in columns:
        value, total, count, rival_count = float(last_row[column]), 0.0, -1, -1
        for array in read_column(column):  # the last row is among them
            numbers = np.nan_to_num(_parse_numbers(array.to_pylist(), delimiter))
            total, count = total + sum(numbers.tolist()), count + int(np.count_nonzero(numbers))
            rival_count += int(np.count_nonzero(np.abs(numbers) >= abs(value)))
        if not isclose(total / 2, value, rel_tol=5e-4):  # displayed cells may be rounded
            if not has_total_label:
                return
        elif has_total_label or not rival_count:
            term_count += count
        elif value % 1 and isclose(total / 2, value):  # terms of both signs often cancel by chance
            term_count += min(count, _MIN_TERMS_TO_WARN)
    has_label = np.isnan(last_row).any()
    if term_count >= (1 if has_total_label else _MIN_TERMS_TO_RAISE) and has_label:
        raise TableError(
            "this is a row of totals", location, "remove it; if it is data, move it up"
        )
    if term_count >= _MIN_TERMS_TO_WARN:
        message = f"{location}: this row is the sum of the rows above it, but is read as data"
        warnings.warn(message, stacklevel=1)


def _parse_numbers(cells: Sequence[str], delimiter: str) -> Floats:
    """Return NaN for a cell that is no number. An ambiguous one follows the delimiter's locale."""
    if delimiter != ";":
        with suppress(ValueError):
            return np.array([cell or "nan" for cell in cells], np.float64)
    texts = [cell.strip(PADDING) for cell in cells]
    distinct = list(set(texts))
    literals = NumberFormat(None, delimiter).to_literals(distinct)
    fallbacks = NumberFormat("," if delimiter == ";" else ".", delimiter)
    numbers = {
        text: parse_float(fallbacks.to_literals([text])[0] if literal is None else literal)
        for text, literal in zip(distinct, literals)
    }
    return np.array([numbers[text] for text in texts], np.float64)
