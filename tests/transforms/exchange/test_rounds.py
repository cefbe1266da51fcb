"""Rows reach the bucket of their key however many rounds that takes, on one machine and through Beam's shuffle."""

import pickle

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from recordmill.schemas import RecordmillError
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import transfer
from recordmill.transforms.exchange import shares
from recordmill.transforms.exchange.buckets import divide, open_buckets
from recordmill.transforms.exchange.runs import KEY, RunWriter
from recordmill.transforms.exchange.shares import Stretch
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.exchange import Exchange, _cut_for_lanes
from recordmill.transforms.runtime.monitor import Monitor
from recordmill.transforms.write.order import Sink
from support.specs import csv_source

LEAST, MOST = np.iinfo(np.int64).min, np.iinfo(np.int64).max
STAGE = transfer("a test")


def runs_of(keys, spool, count):
    """Return about `count` runs on two sides. Each row carries its place among the keys."""
    made = []
    for index, rows in enumerate(np.array_split(np.arange(len(keys)), count)):
        writer = RunWriter(spool)
        made += [*writer.add("ab"[index % 2], pa.table({KEY: keys[rows], "row": rows})), *writer.flush()]
    return [run for run, _ in made]


def rows_of(bucket):
    return sorted(row for run in bucket.runs for row in run.block.load()["row"].to_pylist())


def case(seed, buckets):
    """Return keys with repeats and both extremes, and bounds among them."""
    random = np.random.default_rng(seed)
    values = np.concatenate([[LEAST, LEAST + 1, MOST - 1, MOST], np.arange(-buckets, buckets)])
    return random.choice(values, 2000), np.sort(random.choice(values, buckets - 1, replace=False))


def expected_buckets(keys, bounds):
    places = np.searchsorted(bounds, keys, side="right")
    return [(index, np.flatnonzero(places == index).tolist()) for index in np.unique(places).tolist()]


@pytest.mark.parametrize("buckets", [1, 2, 3, 4, 9, 10, 28, 100])
@pytest.mark.parametrize("on_disk", [True, False])
def test_every_row_reaches_the_bucket_of_its_key(tiny_pieces, tmp_path, buckets, on_disk):
    keys, bounds = case(buckets, buckets)
    runs, found = runs_of(keys, Spool(str(tmp_path) if on_disk else None), 12), []
    before = set(tmp_path.iterdir())
    for bucket in divide(runs, Stretch.whole(bounds)):
        found.append((bucket.index, rows_of(bucket)))
        assert not bucket.single_key or len(set(keys[found[-1][1]])) == 1
    assert found == expected_buckets(keys, bounds)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("buckets", "parts"), [(160, 160), (161, 13), (25_600, 160), (25_601, 30)])
def test_a_run_is_cut_into_few_shares(buckets, parts):
    [run] = runs_of(np.arange(buckets), Spool(), 1)
    cut = [share for _, share in shares.shares(run, Stretch.whole(np.arange(1, buckets)))]
    assert len(cut) == parts
    assert [len(share.run.block) for share in cut] == [share.stretch.buckets for share in cut]


def save_buckets(element, folder):
    found = [(bucket.index, rows_of(bucket)) for bucket in open_buckets(element, RowCounter(), STAGE)]
    (folder / f"{element[0]:05}").write_bytes(pickle.dumps(found))


@pytest.mark.parametrize(("buckets", "receivers"), [(3, 3), (9, 9), (81, 9)])
def test_a_second_shuffle_spreads_the_stretches_over_more_workers(tiny_pieces, tmp_path, buckets, receivers):
    keys, bounds = np.random.default_rng(1).integers(0, 10 * buckets, 2000), 10 * np.arange(1, buckets)
    runs = runs_of(keys, Spool(), 12)
    with beam.Pipeline(FnApiRunner()) as pipeline:
        inputs = [pipeline | f"Runs {half}" >> beam.Create(runs[half::2]) for half in (0, 1)]
        Exchange(STAGE, None, Spool())._grouped(inputs, bounds) | beam.Map(save_buckets, tmp_path)
    outputs = sorted(tmp_path.iterdir())
    assert len(outputs) == receivers
    assert [bucket for path in outputs for bucket in pickle.loads(path.read_bytes())] == expected_buckets(keys, bounds)


@pytest.mark.parametrize("during", ["merging", "buckets"])
def test_a_stop_does_not_wait_for_the_end_of_a_stretch(mill, tiny_pieces, monkeypatch, during):
    monitors, done, check, merged, sort = [], [], Monitor.check, shares.merged_runs, Sink.sort

    def stop(item):
        done.append(item)
        monitors[-1].fail(RecordmillError("stopped"))
        return item

    monkeypatch.setattr(Monitor, "check", lambda monitor: (monitors.append(monitor), check(monitor)))
    if during == "merging":
        merge = "recordmill.transforms.exchange.buckets.merged_runs"
        monkeypatch.setattr(merge, lambda received, spool: merged(map(stop, received), spool))
    else:
        monkeypatch.setattr(Sink, "sort", lambda sink, bucket: sort(sink, stop(bucket)))
    source = csv_source(mill, "x", [[row] for row in range(1000)])
    with pytest.raises(RecordmillError, match="stopped"):
        mill.build({"source": source, "features": {"x": "int64"}, "output": {"shuffle": True}}, "out", workers=1)
    assert len(done) == 1
    assert not list(mill.folder.rglob("*.arrows"))


@pytest.mark.parametrize(("workers", "receivers"), [(1, 13), (16, 54), (64, 81)])
def test_a_local_build_has_stretches_for_all_its_workers(tmp_path, workers, receivers):
    keys, bounds, spool, runner = np.arange(161), np.arange(1, 161), Spool(str(tmp_path / "spool")), FnApiRunner()
    runner.local_workers = workers
    with beam.Pipeline(runner) as pipeline:
        runs = pipeline | beam.Create(runs_of(keys, spool, 1))
        Exchange(STAGE, None, spool)._grouped([runs], bounds) | beam.Map(save_buckets, tmp_path)
    outputs = sorted(tmp_path.glob("0*"))
    assert len(outputs) == receivers
    assert [bucket for path in outputs for bucket in pickle.loads(path.read_bytes())] == expected_buckets(keys, bounds)


def test_runs_of_evenly_spaced_positions_take_every_lane():
    runs = runs_of(np.arange(64 * 256), Spool(), 64)
    lanes = {each.value[0] for run in runs for each in _cut_for_lanes(run, np.arange(1, 256) << 20)}
    assert lanes == {(0, 0), (0, 1), (0, 2), (0, 3)}


def test_shares_have_one_coder_whichever_way_they_take():
    pipeline = beam.Pipeline(FnApiRunner())
    Exchange(STAGE, None, Spool())._grouped([pipeline | beam.Create(runs_of(np.arange(1), Spool(), 1))], np.arange(1))
    graph = pipeline.to_runner_api().components
    [flatten] = [each for each in graph.transforms.values() if each.unique_name == "Shares"]
    assert len({graph.pcollections[each].coder_id for each in flatten.inputs.values()}) == 1
