"""Parquet and npz."""

import datetime
import gzip
import io

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import InputError
from support.direct import convert
from support.sources import read_source


def parquet(columns, **options):
    pq.write_table(pa.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def read(mill, content, use=(), name="in", **source):
    return read_source(mill.write(name, content), use, **source)


def test_parquet_values(mill):
    columns = {
        "id": [9007199254740993, None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "vector": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "meta": [{"tags": ["x"]}, None],
        "meta.tags": [b"\xff", b""],
        "day": [datetime.date(2024, 1, 2), None],
    }
    assert read(mill, parquet(columns), format="parquet").rows == pa.table(columns).to_pylist()
    assert read(mill, parquet(columns), ["meta.tags"], format="parquet").rows == [
        {"meta.tags": v} for v in (b"\xff", b"")
    ]


def test_parquet_row_groups_are_split_among_tasks_with_true_row_numbers(mill, tiny_pieces):
    values = [str(row) if row != 777 else "x" for row in range(1, 1001)]
    found = read(
        mill, parquet({"a": values, "b": values}, row_group_size=90), ["a"], format="parquet", types={"a": "int64"}
    )
    assert found["a"] == found.lines == [row for row in range(1, 1001) if row != 777]
    assert found.reasons == [(777, "bad_number")]
    assert max(map(len, found.batches)) < 90


def test_a_dictionary_of_long_strings_still_gives_small_batches(mill):
    found = read(mill, parquet({"a": ["x" * 2000] * 8000}), format="parquet")
    assert max(batch.columns["a"].nbytes for batch in found.batches) < 5 << 20


def test_an_unnamed_pandas_index_is_no_column(mill):
    content = pd.DataFrame({"a": [1, 2]}, index=[5, 3]).to_parquet()
    assert read(mill, content, format="parquet").rows == [{"a": 1}, {"a": 2}]


def test_a_column_of_nulls_keeps_the_first_files_type(mill):
    mill.write("1.parquet", parquet({"a": [[1]]}))
    mill.write("2.parquet", parquet({"a": [None]}))
    mill.write("3.parquet", b"")
    found = read_source(mill.folder / "*", ["a"], format="parquet")
    assert [batch.columns["a"].type for batch in found.batches] == [pa.large_list(pa.int64())] * 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_values(mill, tiny_pieces, save):
    numbers = np.arange(600).reshape(50, 4, 3)
    arrays = {
        "grid": numbers.astype(">i2"),
        "by_column": np.asfortranarray(numbers / 4, np.float16),
        "none": np.zeros((50, 0, 2)),
        "flag": numbers[:, 0, 0] > 99,
        "text": np.array(["李", "a\0b"] * 25),
        "raw": np.array([b"\xff\0a", b""] * 25),
    }
    found = read(mill, npz(save, **arrays), format="npz")
    assert {name: found[name] for name in arrays} == {name: array.tolist() for name, array in arrays.items()}
    assert found.lines == list(range(1, 51))
    assert len(found.batches) > 10


def test_npz_dates_and_records(mill):
    content = npz(day=np.array(["2024-01-02", "NaT"], "M8[D]"), pair=np.array([(1, 0.5), (2, 1.5)], "i1,f4"))
    assert read(mill, content, format="npz").rows == [
        {"day": datetime.datetime(2024, 1, 2), "pair": {"f0": 1, "f1": 0.5}},
        {"day": None, "pair": {"f0": 2, "f1": 1.5}},
    ]


def test_npz_arrays_that_are_not_used_may_be_anything(mill):
    mill.write("in.npz", npz(x=np.ones((2, 2, 2), np.uint8), x_test=np.ones(5), version=3, meta=np.array([{}, {}])))
    spec = {"source": {"format": "npz", "path": "in.npz"}, "features": {"x": {"type": "int64", "shape": [2, 2]}}}
    assert convert(mill, spec).column("x") == [[1, 1, 1, 1]] * 2


SAMPLES = {"parquet": parquet({"a": [1, 2], "b": [3, 4]}), "npz": npz(a=[1, 2], b=[3, 4])}


@pytest.mark.parametrize("kind", SAMPLES)
def test_compressed_remote_and_misnamed_files(mill, kind):
    assert read(mill, gzip.compress(SAMPLES[kind]), name="packed.gz", format=kind)["a"] == [1, 2]
    assert read(mill, SAMPLES[kind], name="plain.gz", format=kind)["a"] == [1, 2]
    fsspec.filesystem("memory").pipe(f"/tables/{kind}", SAMPLES[kind])
    assert read_source(f"memory://tables/{kind}", format=kind)["a"] == [1, 2]


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("parquet", SAMPLES["parquet"][:-9], "truncated or damaged"),
        ("parquet", SAMPLES["npz"], "not a Parquet file"),
        ("parquet", parquet({"c": [1]}), "missing: unknown column 'a'"),
        ("parquet", parquet(pa.table([[1], [2], [3]], names=["a", "b", "a"])), "2 columns are named 'a'"),
        ("parquet", parquet({"a": pa.array([b"\xff"]).view(pa.string()), "b": [1]}), "UTF8"),
        ("npz", SAMPLES["npz"][:-9], "truncated or damaged"),
        ("npz", SAMPLES["npz"].replace(b"\x04" + bytes(7), b"\x05" + bytes(7)), "CRC"),
        ("npz", npz(np.save, arr=[1]), "single .npy array"),
        ("npz", npz(c=[1]), "missing: unknown column 'a'"),
        ("npz", npz(a=[1], b=[1, 2]), "a has 1, b has 2"),
        ("npz", npz(a=[1], b=np.array([{}])), "'b' holds pickled objects"),
        ("npz", npz(a=[1], b=[1j]), "complex128"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_later_file_stops_the_build(mill, kind, content, message):
    mill.write("1", SAMPLES[kind])
    mill.write("2", content)
    with pytest.raises(InputError, match=f"/2.*{message}"):
        read_source(mill.folder / "*", ["a", "b"], format=kind)


def test_int96_times_keep_far_years_and_nanoseconds(mill):
    def texts(times):
        pq.write_table(pa.table({"t": times}), mill.folder / "a", use_deprecated_int96_timestamps=True)
        spec = {"source": {"format": "parquet", "path": "a"}, "steps": [{"derive": {"v": "t::VARCHAR"}}]}
        return convert(mill, spec | {"features": {"v": "string"}}).values("v")

    assert texts([datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)]) == [
        "9999-12-31 00:00:00",
        "0001-01-01 00:00:00",
    ]
    assert texts(pa.array([123456789], pa.timestamp("ns"))) == ["1970-01-01 00:00:00.123456789"]
