from pathlib import Path

import pytest

import pgmc

SAMPLES = Path(__file__).parent / "samples"


@pytest.fixture
def load_sample():
    return lambda name: (SAMPLES / name).read_text("utf-8")


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file, and reads its IR."""

    def write_and_read(name, content, encoding=None):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return pgmc.read(path, encoding=encoding).ir

    return write_and_read


@pytest.fixture
def get_error(read_content):
    """Return a function that returns the `SpecError` from reading some content."""

    def read_and_catch(*args):
        with pytest.raises(pgmc.SpecError) as exc_info:
            read_content(*args)
        return exc_info.value

    return read_and_catch
