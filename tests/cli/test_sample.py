import io

import numpy as np
import pandas as pd
import pytest

import pgmc
from pgmc.cli import sample


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz", "a.parquet"])
def test_draws_follow_the_posterior_across_chunks(run_command, monkeypatch, name):
    monkeypatch.setattr(sample, "_BLOCK_CELL_COUNT", 9000)
    assert run_command(f"sample garden.pgm -n 8000 --seed 1 --given wet=1 -o {name}").status == 0
    separator = "\t" if "tsv" in name else ","
    frame = pd.read_parquet(name) if "parquet" in name else pd.read_csv(name, sep=separator)
    exact = pgmc.read("garden.pgm").compile().given(wet=1).marginal("sky")
    assert len(frame) == 8000 and (frame["wet"] == 1).all()
    assert dict(frame["sky"].value_counts(normalize=True)) == pytest.approx(dict(exact), abs=0.02)
    assert list(frame["sky"][1:101]) != list(frame["sky"][3001:3101])


def test_seed_makes_draws_reproducible(run_command):
    first, again, other = (
        run_command(f"sample garden.pgm -n 50 --seed {s}").out for s in (0, 0, 1)
    )
    assert first == again != other
    assert run_command("sample garden.pgm -n 0").out == "sky,hose,wet\n"


@pytest.mark.parametrize("draws", [100, 3000])
def test_states_with_special_characters_round_trip(run_command, draws):
    frame = pd.read_csv(io.StringIO(run_command(f"sample odd.pgm -n {draws} --seed 0").out))
    nodes = pgmc.read("odd.pgm").compile().nodes
    assert {name: set(frame[name]) for name in frame} == {n: set(s) for n, s in nodes.items()}


def test_gibbs_writes_a_column_for_each_element(run_command):
    result = run_command("sample grid.pgm -n 20 --seed 0 --method gibbs --given pixel=9,-9,9,9")
    frame = pd.read_csv(io.StringIO(result.out))
    assert list(frame) == ["s[0,0]", "s[0,1]", "s[1,0]", "s[1,1]"]
    assert frame.to_numpy().tolist() == [[1, -1, 1, 1]] * 20 and "approximate" in result.err


def test_sampled_sequences_can_be_scored(run_command):
    assert run_command("sample weather.pgm -n 3 --steps 4 --seed 0 -o a.csv").status == 0
    drawn = pd.read_csv("a.csv")
    assert list(drawn["sequence"]) == [0] * 4 + [1] * 4 + [2] * 4
    scored = pd.read_csv(io.StringIO(run_command("predict weather.pgm a.csv y --by sequence").out))
    last = pgmc.read("weather.pgm").compile().given(x=list(drawn["x"][8:])).marginal("y")
    np.testing.assert_allclose(scored["y=rain"][8:], last["rain"])


@pytest.mark.parametrize("row_count", [100, 3000])
@pytest.mark.parametrize("flag, prefix", [("", "'"), ("--no-escape", "")])
def test_formula_text_is_escaped(run_command, row_count, flag, prefix):
    with open("m.pgm", "w") as file:
        file.write('node `@a` : {"=1+1", "-", "-2"}; node b; p(`@a`) = uniform; p(b) = uniform;')
    output = run_command(f"sample m.pgm -n {row_count} --seed 0 {flag}").out
    frame = pd.read_csv(io.StringIO(output))
    assert set(frame[f"{prefix}@a"]) == {f"{prefix}=1+1", "-", "-2"}
