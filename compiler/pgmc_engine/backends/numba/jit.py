"""Compiles and caches the kernels. This module is the first to import numba."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import Any, cast

try:
    numba = import_module("numba")
except ImportError as error:
    raise ImportError("the numba target needs numba: pip install 'pgmc[numba]'") from error

_caching: Any = import_module("numba.core.caching")
_MIN_THREAD_NS = 400_000  # the least work that is worth a thread


@cache
def _hash_sources(directory: Path) -> bytes:
    paths = sorted({*Path(__file__).parent.rglob("*.py"), *directory.glob("*.py")})
    return sha256(b"\0".join(map(Path.read_bytes, paths))).digest()


class _PackageStamp:
    """Keys the cache on this package and the kernel's directory: a kernel includes its callees."""

    _py_file: str

    def get_source_stamp(self) -> bytes:
        return _hash_sources(Path(self._py_file).parent)


class _UserProvidedLocator(_PackageStamp, _caching.UserProvidedCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        """Accept an existing directory even if it is read-only, which numba's locator does not."""
        os.makedirs(self.get_cache_path(), exist_ok=True)


class _CacheImpl(_caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_UserProvidedLocator] + [
        type(base.__name__, (_PackageStamp, base), {})
        for base in (_caching.InTreeCacheLocator, _caching.UserWideCacheLocator)
    ]


class _KernelCache(_caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _CacheImpl

    def save_overload(self, signature: Any, data: Any) -> None:
        with suppress(OSError):  # a read-only or full directory
            super().save_overload(signature, data)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile on first use and cache on disk. A kernel releases the GIL, and divides like numpy."""
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # no directory is available
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile as a part of each kernel that calls it."""
    return cast(Function, numba.njit(function, inline="always"))


def get_entry_point[Function: Callable[..., Any]](function: Function, *arguments: Any) -> Function:
    """Return the kernel's entry point for exactly these argument types, which skips dispatch."""
    return cast(Function, cast(Any, function).compile(tuple(map(numba.typeof, arguments))))


def count_cores() -> int:
    """Return the cores that this process may use, or NUMBA_NUM_THREADS if that is fewer."""
    return int(min(os.process_cpu_count() or 1, numba.config.NUMBA_NUM_THREADS))


def parallel_for(
    job: Callable[[int, int], object], count: int, item_ns: float, min_count: int = 1
) -> None:
    """Call `job(start, stop)` on parts of `range(count)`, in parallel if there is enough work.

    No thread outlives the call, so the process can fork afterwards.

    Args:
        item_ns: The estimated time of one item.
        min_count: The fewest items in a part.
    """
    parts = min(count // min_count, int(count * item_ns / _MIN_THREAD_NS))
    if parts < 2 or (parts := min(parts, count_cores())) < 2:
        job(0, count)
        return
    bounds = [count * part // parts for part in range(parts + 1)]
    with ThreadPoolExecutor(parts - 1) as pool:
        others = pool.map(job, bounds[1:-1], bounds[2:])
        job(0, bounds[1])
        list(others)
