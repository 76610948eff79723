"""Every example in the README and docs/ runs, in a directory that holds a copy of specs/."""

import doctest
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import pgmc

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)(?: title=\"([^\"]+)\")?\n(.*?)^```$", re.M | re.S)
FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def run_python(text, namespace, page):
    if ">>>" not in text:
        exec(text, namespace)
        return
    test = doctest.DocTestParser().get_doctest(text, {}, page.name, str(page), 0)
    test.globs, report = namespace, []
    doctest.DocTestRunner(optionflags=FLAGS).run(test, out=report.append, clear_globs=False)
    assert not report, "".join(report)


def run_console(text):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    for session in re.split(r"^\$ ", text, flags=re.M)[1:]:
        command, _, expected = session.replace("\\\n", "").partition("\n")
        if re.search(r"draw .*\.(svg|png|html)", command) and not shutil.which("dot"):
            continue
        process = subprocess.run(
            command,
            shell=True,
            env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        report = f"$ {command}\n{process.stdout}"
        assert process.returncode == 0 or expected.strip(), report
        if expected.strip():
            assert doctest.OutputChecker().check_output(expected, process.stdout, FLAGS), report


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    namespace = {"__name__": "example"}
    try:
        for language, title, text in BLOCK.findall(page.read_text("utf-8")):
            file_comment = re.match(r"# (\S+\.pgm)\n", text) if language == "pgm" else None
            if title or file_comment:
                Path(title or file_comment[1]).write_text(text, "utf-8")
            if language == "pgm":
                pgmc.parse(text, base=tmp_path).check()
            elif language == "python":
                run_python(text, namespace, page)
            elif language == "console":
                run_console(text)
    finally:
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[name]


def read_prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def link_exists(page, path, anchor):
    target = page.parent / path if path else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", read_prose(target), re.M)
    return anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_exist(page):
    prose = re.sub(r"`[^`\n]*`", "", read_prose(page))
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", prose)
    assert [link for link in links if not link_exists(page, *link)] == []
