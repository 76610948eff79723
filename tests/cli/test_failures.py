"""Full disks, signals, closed pipes and wrong paths give an error message or a clean exit."""

import os
import signal
import subprocess
import sys
import time

import pytest

from pgmc.cli import INTERNAL_ERROR_STATUS, progress, query

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and signals")

PGMC = [sys.executable, "-c", "import sys; from pgmc.cli import main; sys.exit(main())"]
INFINITE_SAMPLE = ["sample", "garden.pgm", "-n", "1000000000000"]
WRITERS = {
    "build garden.pgm -o": "out.py",
    "sample garden.pgm -n 300 -o": "out.csv",
    "sample garden.pgm -n 30 -o": "out.parquet",
    "predict garden.pgm d.csv sky -o": "out.csv",
    "fit garden.pgm d.csv -o": "out.pgm",
    "convert garden.pgm": "out.bif",
    "draw garden.pgm -o": "out.dot",
}


@pytest.fixture(autouse=True)
def write_data(directory):
    (directory / "d.csv").write_text("hose,wet\n0,0\n1,1\n0,1\n")


@pytest.mark.parametrize("command_line", WRITERS)
def test_full_disk_keeps_old_output(run_command, directory, command_line):
    import resource

    output = directory / WRITERS[command_line]
    assert run_command(command_line, output.name).status == 0
    before, files = output.read_bytes(), set(directory.iterdir())
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
    try:
        result = run_command(command_line, output.name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert result.status == 1 and f"{output.name}: File too large" in result.err
    assert (output.read_bytes(), set(directory.iterdir())) == (before, files)


@pytest.mark.parametrize("command_line", WRITERS)
def test_unwritable_output(run_command, directory, command_line):
    (directory / WRITERS[command_line]).mkdir()
    for output in (WRITERS[command_line], f"absent/{WRITERS[command_line]}"):
        result = run_command(command_line, output)
        assert result.status == 1 and output.partition("/")[0] in result.err


@pytest.mark.parametrize(
    "command_line",
    [
        "build {}",
        "check {}",
        "query {}",
        "query garden.pgm --evidence {}",
        "sample {} -n 1",
        "predict {} d.csv sky",
        "predict garden.pgm {} sky",
        "fit garden.pgm {} -o f.pgm",
        "independent {} a b",
        "analyse {}",
        "draw {} -o a.dot",
        "convert {} a.bif",
    ],
)
def test_unreadable_input(run_command, directory, command_line):
    (directory / "directory.pgm").mkdir()
    for path in ("directory.pgm", "absent.pgm"):
        result = run_command(command_line.format(path))
        assert result.status == 1 and path in result.err


def test_output_never_replaces_input(run_command, directory):
    (directory / "link.csv").symlink_to("d.csv")
    (directory / "sites.csv").write_text("site\nnorth\nsouth\n")
    (directory / "m.pgm").write_text('domain d = load("sites.csv"); node a : d; p(a) = uniform;')
    before = {path: path.read_bytes() for path in directory.iterdir()}
    for command_line in (
        "predict garden.pgm d.csv sky -o ./link.csv",
        "build garden.pgm -o garden.pgm",
        "sample m.pgm -n 1 -o sites.csv",
    ):
        result = run_command(command_line)
        assert result.status == 1 and "also read" in result.err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_replaced_file_keeps_mode(run_command, directory):
    (directory / "out.csv").touch(0o600)
    assert run_command("sample garden.pgm -n 1 -o out.csv").status == 0
    assert (directory / "out.csv").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_removes_temporary_file(directory, signal_number):
    files = set(directory.iterdir())
    with subprocess.Popen(
        [*PGMC, *INFINITE_SAMPLE, "-o", "out.csv"],
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not any(
            path.stat().st_size for path in set(directory.iterdir()) - files
        ):
            time.sleep(0.02)
        process.send_signal(signal_number)
        assert (process.wait(30), process.stderr.read()) == (128 + signal_number, b"")
    assert set(directory.iterdir()) == files


def test_closed_pipe_is_not_an_error():
    with subprocess.Popen([*PGMC, *INFINITE_SAMPLE], stdout=-1, stderr=-1) as process:
        assert process.stdout.readline() == b"sky,hose,wet\n"
        process.stdout.close()
        assert (process.wait(30), process.stderr.read()) == (0, b"")


def test_standard_output_on_full_disk():
    with open("/dev/full", "w") as full:
        result = subprocess.run([*PGMC, "query", "garden.pgm"], stdout=full, stderr=subprocess.PIPE)
    assert (result.returncode, result.stderr) == (1, b"error: No space left on device\n")


def test_non_utf8_console():
    options = {"env": os.environ | {"PYTHONIOENCODING": "ascii"}, "capture_output": True}
    assert b"\\u6674" in subprocess.run([*PGMC, "query", "odd.pgm"], **options).stdout
    # Data is for programs, so it is always UTF-8, also through a pipe.
    command_line = ["predict", "odd.pgm", "-", "a", "--keep", "a=b"]
    result = subprocess.run([*PGMC, *command_line], input="a=b\n晴\n".encode(), **options)
    assert result.stdout.decode().endswith("晴,0.5,0.5\n")


def test_internal_error_is_reported_as_bug(run_command, monkeypatch):
    monkeypatch.setattr(query, "run", lambda args: {}["oops"])
    result = run_command("query garden.pgm")
    assert (
        result.status == INTERNAL_ERROR_STATUS
        and "bug in pgmc" in result.err
        and "Traceback" not in result.err
    )
    monkeypatch.setenv("PGMC_TRACEBACK", "1")
    with pytest.raises(KeyError):
        run_command("query garden.pgm")


def test_small_job_does_not_import_pyarrow():
    command = [sys.executable, "-X", "importtime", "-m", "pgmc", "sample", "garden.pgm", "-n", "3"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (
        result.stdout.count("\n") == 4
        and "numpy" in result.stderr
        and "pyarrow" not in result.stderr
    )


@pytest.mark.parametrize(
    "command_line", ["fit garden.pgm d.csv -o f.pgm", "predict garden.pgm d.csv sky"]
)
def test_missing_dask_names_the_extra(run_command, monkeypatch, command_line):
    monkeypatch.delitem(sys.modules, "pgmc.learn.cluster", raising=False)
    for name in ("dask", "distributed"):
        monkeypatch.setitem(sys.modules, name, None)
    result = run_command(command_line, "--scheduler", "inproc://unused")
    assert result.status == 1 and "pgmc[dask]" in result.err


def test_progress_shows_only_in_terminal(run_command, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    assert run_command("predict garden.pgm d.csv sky -o a.csv").err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    output = run_command("predict garden.pgm d.csv sky -o a.csv").err
    assert output.startswith("\rpredict ") and "%|" in output and output.endswith(" \r")
