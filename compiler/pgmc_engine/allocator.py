"""Tunes the C allocator for work that frees and allocates many large arrays."""

from functools import cache

import numpy as np


@cache
def keep_freed_memory() -> None:
    """Make glibc keep freed blocks of up to 24 MiB for reuse.

    It does so for the rest of the process once it has freed a block of that size. Until then it
    returns them to the system after every chunk, and page faults take half the time.
    """
    np.empty(24 << 20, np.uint8)
