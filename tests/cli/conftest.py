from types import SimpleNamespace

import pytest

from pgmc.cli import main

MODELS = {
    "garden.pgm": """
        node sky : {sunny, cloudy, stormy};
        node hose, wet;
        p(sky) = [0.6, 0.3, 0.1];
        p(hose | sky) = [[0.5, 0.5], [0.8, 0.2], [1, 0]];
        p(wet | sky, hose) = {stormy, *: [0.1, 0.9]; *, 1: [0.2, 0.8]; else: [0.95, 0.05]};
    """,
    "grid.pgm": """
        const N = 2;
        node s[N, N] : {-1, 1};
        input pixel[N, N] : real;
        for i in 0..N-1, j in 0..N-1 {
          clique <s[i,j]> energy = -s[i,j] * pixel[i,j];
          if i+1 < N { clique <s[i,j], s[i+1,j]> energy = -0.3 * s[i,j] * s[i+1,j]; }
          if j+1 < N { clique <s[i,j], s[i,j+1]> energy = -0.3 * s[i,j] * s[i,j+1]; }
        }
    """,
    "weather.pgm": """
        time t;
        node y[t] : {rain, sun};
        node x[t] : {walk, shop, clean};
        p(y[0]) = [0.6, 0.4];
        p(y[t] | y[t-1]) = [[0.7, 0.3], [0.4, 0.6]];
        p(x[t] | y[t]) = [[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]];
    """,
    "odd.pgm": """
        node `a=b` : {"<=50K", "x,y", "=", "{z}", "晴"};
        node a : {"b=c", "two\\nlines"};
        p(`a=b`) = uniform;
        p(a) = uniform;
    """,
}


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    for name, text in MODELS.items():
        (tmp_path / name).write_text(text, "utf-8")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def run_command(capsys):
    """Return a function that runs the command in process; its first argument is split at spaces."""

    def run_command(command_line, *extra_args):
        try:
            status = main([*command_line.split(), *extra_args])
        except SystemExit as system_exit:
            status = system_exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run_command
