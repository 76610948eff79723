"""A progress bar on standard error, shown only in a terminal and only for long runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from tqdm import tqdm

DELAY_SECONDS = 0.5
_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"


@contextmanager
def show_progress(label: str) -> Iterator[Callable[..., None]]:
    """Yield the callback `update(done, total, note="")`, and clear the bar on exit."""
    if not sys.stderr.isatty():  # importing tqdm would only delay the start
        yield lambda done, total, note="": None
        return
    with tqdm(
        desc=label, total=1, delay=DELAY_SECONDS, leave=False, miniters=0, bar_format=_FORMAT
    ) as bar:

        def update(done: float, total: float, note: str = "") -> None:
            bar.set_postfix_str(note, refresh=False)
            bar.update(min(done / (total or 1), 1) - bar.n)

        yield update
