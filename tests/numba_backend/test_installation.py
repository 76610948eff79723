"""The numba target where numba is missing, or nothing can be written."""

import os
import pickle
import subprocess
import sys

import pytest

import pgmc

SPEC = "node a, b : {0, 1}; p(a) = [0.5, 0.5]; p(b | a) = [[0.9, 0.1], [0.2, 0.8]]; query a | b;"
NO_NUMBA = "import sys; sys.modules['numba'] = None; "


def run_python(code, directory, **variables):
    return subprocess.run(
        [sys.executable, "-c", code],
        cwd=directory,
        env=os.environ | variables,
        text=True,
        capture_output=True,
    )


def test_the_module_omits_the_numpy_plans_and_its_model_pickles():
    spec = pgmc.parse(SPEC)
    assert spec.source(target="numba").count("def ") < spec.source().count("def ")
    model = pickle.loads(pickle.dumps(spec.compile(target="numba")))
    assert model.given(b=1).marginal("a")[1] == pytest.approx(8 / 9)


def test_without_numba_a_module_builds_and_its_import_says_what_to_install(tmp_path):
    (tmp_path / "m.pgm").write_text(SPEC)
    build = "from pgmc.cli import main; main(['build', 'm.pgm', '--target', 'numba'])"
    assert run_python(NO_NUMBA + build, tmp_path).returncode == 0
    assert "pip install 'pgmc[numba]'" in run_python(NO_NUMBA + "import m", tmp_path).stderr


def write_kernels(directory, factor=2):
    """Write a module `main`, whose kernel calls one in another file."""
    header = "from pgmc_engine.backends.numba.jit import kernel\n"
    (directory / "callee.py").write_text(f"{header}@kernel\ndef scale(x): return {factor} * x\n")
    caller = "from callee import scale\n@kernel\ndef run(x): return scale(x)\n"
    (directory / "main.py").write_text(header + caller)


def call_kernel(directory, setup="", argument=21, **variables):
    """Return the kernel's result and its number of cache hits, from a new process."""
    code = f"{setup}\nfrom main import run; print(run({argument}), run.stats.cache_hits.total())"
    process = run_python(code, directory, PYTHONDONTWRITEBYTECODE="1", **variables)
    assert not process.returncode, process.stderr
    return process.stdout.strip()


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    # Files at the paths of the directories block root too.
    for name in ("__pycache__", "home"):
        (tmp_path / name).touch()
    write_kernels(tmp_path)
    variables = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(tmp_path / "home"))
    assert call_kernel(tmp_path, **variables) == "42 0"


def test_a_change_to_an_imported_kernel_invalidates_the_cache(tmp_path):
    write_kernels(tmp_path)
    assert [call_kernel(tmp_path), call_kernel(tmp_path)] == ["42 0", "42 1"]
    write_kernels(tmp_path, factor=3)
    assert call_kernel(tmp_path) == "63 0"


# File permissions do not bind root, so an audit hook makes the file system read-only instead.
READ_ONLY = """import os, sys
def reject_writes(event, args):
    if event == "os.mkdir" or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
        raise OSError(30, "Read-only file system")
sys.addaudithook(reject_writes)"""


def test_a_warm_read_only_cache_loads_without_compiling(tmp_path):
    write_kernels(tmp_path)
    cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    assert call_kernel(tmp_path, **cache) == "42 0"
    assert call_kernel(tmp_path, READ_ONLY, **cache) == "42 1"
    assert call_kernel(tmp_path, READ_ONLY, 0.5, **cache) == "1.0 0"
