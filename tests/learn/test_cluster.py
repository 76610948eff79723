"""Dask gives the results of a single process. The cluster is local, on the loopback address."""

import numpy as np
import pytest

import pgmc
from pgmc.cli import main
from pgmc_runtime import BadEvidence

pd = pytest.importorskip("pandas")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

MIXTURE = """
node z; node colour : ...; node x : real; node y;
edge z -> colour, z -> x, colour -> y;
"""
CHAIN = """
time t; node z[t]; node colour[t] : ...; node x[t] : real;
edge z[t-1] -> z[t] -> colour[t], z[t] -> x[t];
"""
FIELD = """
node colour : ...; node y; input x : real; param w[colour] = ...;
clique <colour, y> energy = w[colour] * y * x;
"""


@pytest.fixture(scope="module")
def client():
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=50,
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture(scope="module")
def table():
    rng, rows = np.random.default_rng(0), 300
    z = rng.random(rows) < 0.4
    colour = np.where(rng.random(rows) < 0.8, np.where(z, "red", "blue"), "green")
    columns = {
        "colour": np.where(rng.random(rows) < 0.2, None, colour),
        "x": rng.normal(4 * z, 1),
        "y": rng.integers(2, size=rows),
        "key": rng.integers(7, size=rows),
    }
    return pd.DataFrame(columns, index=rng.permutation(rows))


def assert_same(fit, other):
    assert (fit.stopped, fit.rows, fit.method) == (other.stopped, other.rows, other.method)
    np.testing.assert_allclose(fit.history, other.history, rtol=1e-9)
    params = other.spec.compile().params
    for name, value in fit.spec.compile().params.items():
        np.testing.assert_allclose(value, params[name], atol=1e-7)


@pytest.mark.parametrize(
    "text, options",
    [
        (MIXTURE, {"ignore": ["key"]}),
        (FIELD, {"ignore": ["key"], "l2": 0.5}),
        (CHAIN, {"ignore": ["y"], "by": "key"}),
        (CHAIN, {"ignore": ["y", "key"]}),
    ],
    ids=["mixture", "field", "sequences", "one sequence"],
)
def test_partitioned_frame_matches_local_fit(client, table, text, options):
    spec, frame = pgmc.parse(text), dd.from_pandas(table, npartitions=4, sort=False)
    frame = dd.concat([frame, frame[frame.x > 100].partitions[0]])  # one partition is empty
    fit = spec.fit(table, max_iter=3, **options)
    assert_same(fit, spec.fit(frame, max_iter=3, scheduler=client, **options))
    options.pop("l2", None)
    scores = fit.spec.predict(frame, "colour", **options).compute(scheduler=client)
    expected = fit.spec.predict(table, "colour", **options)
    pd.testing.assert_frame_equal(scores, expected, check_dtype=False, check_column_type=False)


def test_dask_frame_fits_without_cluster(table, tmp_path):
    spec, frame = pgmc.parse(MIXTURE), dd.from_pandas(table, npartitions=3, sort=False)
    fit = spec.fit(frame, ignore=["key"], max_iter=3)
    assert_same(fit, spec.fit(table, ignore=["key"], max_iter=3))
    for name, data in (("one.csv", table), ("many.csv", frame)):
        fit.spec.predict(data, "colour", keep=["key"], best=True, output=tmp_path / name)
    assert (tmp_path / "one.csv").read_text() == (tmp_path / "many.csv").read_text()


def test_error_names_partition_and_row(client, table):
    bad = table.assign(y=np.where(np.arange(len(table)) == 160, 7, table.y))
    frame = dd.from_pandas(bad, npartitions=2, sort=False)
    with pytest.raises(BadEvidence, match="partition 1, row 10: y has no state 7"):
        pgmc.parse(MIXTURE).fit(frame, ignore=["key"], scheduler=client)


def test_commands_match_with_and_without_scheduler(client, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.pgm").write_text(MIXTURE)
    table.drop(columns="key").to_csv("d.csv", index=False)
    for name, extra in (("one", []), ("many", ["--scheduler", client.scheduler.address])):
        assert not main(["fit", "m.pgm", "d.csv", "-o", f"{name}.pgm", "--max-iter=3", *extra])
        assert not main(["predict", f"{name}.pgm", "d.csv", "z", "-o", f"{name}.csv", *extra])
    pd.testing.assert_frame_equal(pd.read_csv("one.csv"), pd.read_csv("many.csv"))


def test_fit_survives_worker_loss(client, table):
    spec, frame = pgmc.parse(CHAIN), dd.from_pandas(table, npartitions=4, sort=False)
    options, lost = {"ignore": ["y"], "by": "key", "max_iter": 4}, []

    def kill_worker(done, total, note):
        if note == "iteration 2":
            keys_by_worker = client.has_what()
            lost.append(max(keys_by_worker, key=lambda worker: len(keys_by_worker[worker])))
            workers = client.cluster.workers.values()
            nanny = next(one for one in workers if one.worker_address == lost[0])
            nanny.process.process._process.kill()

    fit = spec.fit(frame, scheduler=client, progress=kill_worker, **options)
    assert lost and lost[0] not in client.nthreads()
    assert_same(fit, spec.fit(table, **options))
