import json
import runpy
from pathlib import Path

import pytest

import pgmc
from pgmc.cli import COMMANDS
from pgmc.cli.build import make_module_name


def test_module_is_written_beside_model(run_command, directory):
    (directory / "sub").mkdir()
    (directory / "garden.pgm").rename("sub/my garden.pgm")
    assert run_command("build", "sub/my garden.pgm").status == 0
    model = runpy.run_path("sub/my_garden.py")["model"]
    assert model.marginal("sky")["sunny"] == pytest.approx(0.6)


@pytest.mark.parametrize(
    "file, module",
    [
        ("alarm.bif.gz", "alarm"),
        ("water-2.0.pgm", "water_2_0"),
        ("3doors.pgm", "model_3doors"),
        ("class.pgm", "class_model"),
        ("random.pgm", "random_model"),
        ("numpy.pgm", "numpy_model"),
        ("__init__.pgm", "model___init__"),
        ("西瓜.pgm", "西瓜"),
    ],
)
def test_default_name_is_importable(file, module):
    assert make_module_name(Path(file)) == module


def test_const_override_and_standard_output(run_command):
    expected = pgmc.read("grid.pgm", {"N": 3}).source(standalone=True)
    assert run_command("build grid.pgm -D N=3 --standalone -o -").out == expected


def test_minimal_build(run_command):
    expected = pgmc.read("garden.pgm").source(minimal=True)
    assert run_command("build garden.pgm --minimal -o -").out == expected


def test_only_generated_file_is_replaced(run_command, directory):
    module = directory / "garden.py"
    assert run_command("build garden.pgm").status == 0
    built = module.read_bytes()
    module.write_bytes(b"\xef\xbb\xbf" + built.replace(b"\n", b"\r\n"))
    assert run_command("build garden.pgm").status == 0
    assert module.read_bytes() == built
    for content in (b"edited = True\n", b"\xff\xfe", b"", b"import os\n" + built):
        module.write_bytes(content)
        result = run_command("build garden.pgm")
        assert (result.status, module.read_bytes()) == (1, content)
        assert "did not write" in result.err


def test_build_and_convert_do_not_replace_inputs(run_command, directory):
    (directory / "t.csv").write_text("site\nnorth\nsouth\n")
    (directory / "m.pgm").write_text('domain d = load("t.csv"); node a : d; p(a) = uniform;')
    (directory / "link.bif").symlink_to("t.csv")
    for command_line in ("build m.pgm -o t.csv", "convert m.pgm m.pgm", "convert m.pgm link.bif"):
        result = run_command(command_line)
        assert result.status == 1 and "also read" in result.err


@pytest.mark.parametrize("command_line", ["check m.pgm", "query m.pgm", "convert m.pgm m.net"])
def test_encoding_flag(run_command, directory, command_line):
    (directory / "m.pgm").write_text("node café; p(café) = uniform;", "cp1252")
    result = run_command(command_line)
    assert result.status == 1 and "--encoding" in result.err
    assert run_command(f"{command_line} --encoding cp1252").status == 0


def test_false_assertion_fails_build(run_command, directory):
    (directory / "m.pgm").write_text("node a, b; edge a -> b; assert a _||_ b;")
    assert run_command("build m.pgm").status == run_command("check m.pgm").status == 1
    assert not (directory / "m.py").exists()


def test_check_continues_after_error(run_command, directory):
    (directory / "bad.pgm").write_text("node a;\np(a) = [0.5, 0.9];")
    result = run_command("check bad.pgm absent.pgm garden.pgm")
    assert (result.status, result.out) == (1, "garden.pgm: ok\n")
    assert "bad.pgm:2:" in result.err and "absent.pgm" in result.err
    errors = json.loads(run_command("check bad.pgm garden.pgm --json").out)
    assert errors["garden.pgm"] == [] and errors["bad.pgm"][0]["line"] == 2


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run_command, command):
    assert command in run_command("--help").out
    result = run_command(f"{command} --help")
    assert result.status == 0 and result.out.startswith(f"usage: pgmc {command}")


@pytest.mark.parametrize(
    "command_line, message",
    [
        ("", "commands:"),
        ("analyze garden.pgm", "did you mean 'analyse'"),
        ("--nonsense", "--nonsense"),
        ("build garden.pgm --standalone --target numba", "only numpy"),
        ("build garden.pgm --minimal --target numba", "--minimal needs only numpy"),
        ("build garden.pgm --minimal --standalone", "not allowed"),
        ("query garden.pgm --given sky", "NAME=VALUE"),
        ("query garden.pgm --best --top 2", "not allowed"),
        ("query garden.pgm --best --method bp", "exact or approx"),
        ("query garden.pgm --iterations 5", "--method"),
        ("query garden.pgm --joint", "needs a NODE"),
        ("query garden.pgm --limit lots", "512M"),
        ("sample garden.pgm -n -1", "integer"),
        ("sample garden.pgm -n 1 -o a.xlsx", ".parquet"),
        ("predict garden.pgm d.csv sky --best --filtered", "not allowed"),
    ],
)
def test_usage_errors(run_command, command_line, message):
    result = run_command(command_line)
    assert (result.status, result.out) == (2, "") and message in result.err
