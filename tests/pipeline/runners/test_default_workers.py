"""The default number of local workers."""

import gzip

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline import launcher
from recordmill.pipeline.runners import local
from recordmill.pipeline.runners.workers import default_workers
from support.direct import plan_of
from support.specs import python_step

KIB = 1 << 10
SPEC = {"source": {"format": "csv", "path": "in/*"}, "features": {"a": "int64"}}


def rows(size):
    """Return CSV text of about `size` bytes."""
    return "a,b\n" + "".join(f"{row:09},x.txt\n" for row in range(size // 16))


@pytest.mark.parametrize(
    ("sizes", "cores", "workers"),
    [
        ([10], 32, 2),
        ([10], 1, 1),
        ([2150], 32, 9),
        ([2150], 4, 4),
        ([300, 300, 1], 32, 5),
        ([1] * 40, 32, 32),
    ],
)
def test_a_plain_input_gets_workers_by_its_size(mill, sizes, cores, workers):
    for index, size in enumerate(sizes):
        mill.write(f"in/{index}.csv", rows(size * KIB))
    steps = [{"derive": {"c": "a + 1"}}, {"filter": "c > 1"}]
    assert default_workers(plan_of(mill, SPEC | {"steps": steps}), cores) == workers


def test_each_partition_of_an_incremental_build_gets_a_worker(mill):
    for index in range(7):
        mill.write(f"in/{index}.csv", rows(KIB))
    assert default_workers(plan_of(mill, SPEC | {"output": {"incremental": "file"}}), 32) == 7


def test_every_aligned_file_counts(mill):
    mill.write("short.txt", "1\n" * KIB)
    mill.write("long.txt", ("x" * 1023 + "\n") * KIB)
    source = {"format": "lines", "path": "{column}.txt", "columns": ["short", "long"]}
    assert default_workers(plan_of(mill, {"source": source, "features": {"long": "string"}}), 32) == 5


def test_a_compressed_input_gets_every_core(mill):
    mill.write("in/0.csv.gz", gzip.compress(rows(KIB).encode()))
    assert default_workers(plan_of(mill, SPEC), 32) == 32
    pq.write_table(pa.table({"a": [1]}), mill.folder / "in.parquet")
    assert default_workers(plan_of(mill, SPEC | {"source": {"format": "parquet", "path": "in.parquet"}}), 32) == 32


@pytest.mark.parametrize("kind", ["load", "python", "join", "explode", "group"])
def test_a_step_that_can_multiply_the_work_gets_every_core(mill, kind):
    mill.write("in/0.csv", rows(KIB))
    mill.write("media/x.txt", "text")
    mill.write("other.csv", "a,c\n1,2\n")
    steps = {
        "load": [{"load": {"from": "b", "to": "c", "root": "media"}}],
        "python": [python_step(mill, "return batch")],
        "join": [{"join": {"source": {"format": "csv", "path": "other.csv"}, "key": "a"}}],
        "explode": [{"derive": {"c": "range(1000)"}}, {"explode": "c"}],
        "group": [{"group": {"by": "a"}}],
    }
    assert default_workers(plan_of(mill, SPEC | {"steps": steps[kind]}), 32) == 32


def test_a_build_uses_the_default_unless_told_and_writes_the_same_bytes(mill, monkeypatch):
    used = []

    def run_locally(program, build, workers, beam_args, real=local.run_locally):
        used.append(workers)
        real(program, build, workers, beam_args)

    monkeypatch.setattr(local, "run_locally", run_locally)
    monkeypatch.setattr(launcher, "available_cores", lambda: 32)
    mill.write("in/0.csv", rows(1200 * KIB))
    spec = SPEC | {"output": {"shuffle": True, "shards": 3}}
    default, one, many = (mill.build(spec, workers=workers).content() for workers in (None, 1, 8))
    assert used == [5, 1, 8]
    assert default == one == many
