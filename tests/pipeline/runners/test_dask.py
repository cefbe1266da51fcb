"""A real cluster of two worker processes, on 127.0.0.1."""

import os

import dask
import pytest
from distributed import LocalCluster

from recordmill.pipeline import build
from recordmill.pipeline.runners.dask import run_on_dask
from recordmill.schemas import CheckError, RecordmillError, SpecError
from recordmill.transforms.dataset import history
from support.builds import read_rejects
from support.days import check_nights
from support.emulators import SPEC, outcome, write_workload
from support.programs import EXPECTED, sample_program
from support.specs import HALVES, INTS, csv_source


@pytest.fixture(scope="module")
def flags():
    settings = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    # A worker would otherwise try for half a minute to reach one that has died.
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "10s"}),
        LocalCluster(n_workers=2, threads_per_worker=2, processes=True, **settings) as cluster,
    ):
        yield ["--runner", "DaskRunner", "--dask_client_address", cluster.scheduler_address]


@pytest.fixture
def small_tasks(monkeypatch):
    monkeypatch.setattr("recordmill.transforms.sources.tasks.TASK_BYTES", (6000, 6000))


def test_a_cluster_gives_the_local_bytes_counts_statistics_and_rejects(flags, tmp_path, small_tasks):
    spec = write_workload(tmp_path)
    local, remote = build(spec, tmp_path / "local", workers=1), build(spec, tmp_path / "dask", beam_args=flags)
    assert remote.manifest.rows.rejected == 9
    assert outcome(remote.path) == outcome(local.path)
    assert sorted(os.listdir(tmp_path / "dask")) == [remote.version, "CURRENT"]


def test_a_cluster_fits_and_samples_as_local_workers_do(flags, mill, small_tasks):
    rows = [(n, n % 7, n * n % 1013 / 7 if n % 11 else "", f"c{n % 5 // 2}") for n in range(3000)]
    steps = [
        {"fill": {"from": "x", "with": "median"}},
        {"scale": {"from": "x", "to": "z", "how": "z_score"}},
        {"bucketize": {"from": "x", "buckets": 9}},
        {"resample": {"by": "kind", "shares": "equal", "total": 2000}},
        {"window": {"by": "k", "size": 3}},
    ]
    spec = {
        "source": csv_source(mill, "n,k,x,kind", rows),
        "steps": steps,
        "features": {"z": {"raw": "float64", "shape": [3]}, "x": INTS},
        "splits": {**HALVES, "stratify": "kind"},
    }
    builds = [mill.build(spec, workers=count) for count in (1, 2, 3)] + [
        mill.build(spec, workers=None, beam_args=flags)
    ]
    results = [(built.content(), (built.folder / "fitted.json").read_text()) for built in builds]
    assert results[1:] == results[:-1]


def test_a_cluster_runs_a_program(flags, tmp_path):
    run_on_dask(sample_program(tmp_path / "report"), {"address": flags[-1]})
    assert (tmp_path / "report").read_text() == EXPECTED


def test_a_failed_check_reaches_the_launcher_and_keeps_its_rejects(flags, tmp_path):
    with pytest.raises(CheckError, match=r"9 of 1,200 rows were rejected"):
        build(write_workload(tmp_path, checks={}), tmp_path / "out", beam_args=flags)
    (folder,) = (tmp_path / "out").iterdir()
    assert (os.listdir(folder), len(read_rejects(folder))) == (["rejected"], 9)


def test_a_spec_error_on_a_worker_names_its_line(flags, tmp_path):
    (tmp_path / "step.py").write_text("def run(batch):\n    return batch.drop_columns(['text'])\n")
    spec = write_workload(tmp_path, steps=[{"python": "step.py:run"}, *SPEC["steps"]])
    with pytest.raises(SpecError, match=r"spec.yaml, line 1: steps\[3\].*unknown column 'text'"):
        build(spec, tmp_path / "out", beam_args=flags)
    assert [each.removed for each in history.prune(str(tmp_path / "out"), 1)] == [True]
    assert os.listdir(tmp_path / "out") == []


def test_a_worker_that_dies_changes_nothing(flags, tmp_path, small_tasks):
    """It takes results with it, which Dask computes again."""
    (tmp_path / "step.py").write_text(
        "import os\n"
        "def run(batch):\n"
        "    try:\n"
        f"        os.remove({str(tmp_path / 'die')!r})\n"
        "    except FileNotFoundError:\n"
        "        return batch\n"
        "    os._exit(9)\n"
    )
    spec = write_workload(tmp_path, steps=[*SPEC["steps"], {"python": "step.py:run"}])
    local = build(spec, tmp_path / "local", workers=1)
    (tmp_path / "die").touch()
    remote = build(spec, tmp_path / "dask", beam_args=flags)
    assert not (tmp_path / "die").exists()
    assert outcome(remote.path) == outcome(local.path)


def test_a_scheduler_that_is_not_there_is_one_message(tmp_path):
    flags = ["--runner=DaskRunner", "--dask_client_address=tcp://127.0.0.1:1", "--dask_connection_timeout=1"]
    with pytest.raises(RecordmillError, match="cannot reach the Dask scheduler"):
        build(write_workload(tmp_path), tmp_path / "out", beam_args=flags)


def test_a_cluster_reuses_and_adopts_partitions(flags, tmp_path):
    check_nights(tmp_path, lambda spec, output: build(spec, output, beam_args=flags), tmp_path / "local")
