"""Writes files atomically, and keeps an output from replacing an input."""

import errno
import os
import stat
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
lazy from tempfile import mkstemp

_DISK_FULL_ERRORS = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` only if the block does not raise."""
    if path.exists() and not path.is_file():  # a device or a pipe cannot be replaced
        with _rename_errors(path, path):
            yield path
        return
    target = Path(os.path.realpath(path))
    temp_path = target.with_name(f".{os.urandom(4).hex()}.{target.name[-50:]}")
    with _rename_errors(path, temp_path):
        mode = target.stat().st_mode if target.exists() else None
        if mode is not None and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        try:
            if mode is not None:  # a private file stays private while it is written
                temp_path.touch(0o600)
                temp_path.chmod(mode)
            yield temp_path
            temp_path.replace(target)
        finally:
            temp_path.unlink(missing_ok=True)


@contextmanager
def _rename_errors(path: Path, temp_path: Path) -> Iterator[None]:
    """Make an `OSError` name `path` instead of `temp_path`."""
    try:
        yield
    except OSError as error:
        if error.filename == str(temp_path) or (
            error.filename is None and error.errno in _DISK_FULL_ERRORS
        ):
            error.filename = str(path)
        raise


class _TempPath(Path):
    """Unlike `Path`, it can have a finalizer."""


def create_temp_file() -> Path:
    """Return an empty private file, which is removed with the returned object or at exit."""
    handle, name = mkstemp(prefix="pgmc-")
    os.close(handle)
    weakref.finalize(path := _TempPath(name), Path(name).unlink, missing_ok=True)
    return path


def require_distinct(output: Path | None, inputs: Iterable[str | os.PathLike[str]]) -> None:
    """Check that `output` is none of `inputs`, under any name.

    Args:
        output: A path, or None for standard output, which may be redirected to a file.
        inputs: Paths; "-" is standard input, and a directory stands for the files in it.

    Raises:
        FileExistsError: Writing `output` would change an input.
    """
    target = _get_file_id(output or sys.stdout)
    for source in map(Path, inputs if target else ()):
        files = (
            source.rglob("*") if source.is_dir() else [sys.stdin if str(source) == "-" else source]
        )
        if target in map(_get_file_id, files):
            message = "this file is also read; choose another name for the output"
            raise FileExistsError(errno.EEXIST, message, str(output or source))


def _get_file_id(file: Any) -> tuple[int, int] | None:
    """Return the device and inode of a path or a stream, if it is a regular file."""
    with suppress(OSError, ValueError, AttributeError):
        status = os.stat(file if isinstance(file, Path) else file.fileno())
        return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None
    return None
