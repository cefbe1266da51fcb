"""Times, UUIDs and other values at the edges of their types are exact, or are rejected."""

import datetime
import pickle
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import InputError, SpecError
from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.rows.cells.convert import convert as convert_cells
from support.direct import convert
from support.sources import read_source

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TICKS = [0, 1, -1, 1_588_291_200_123, -(10**15) - 1, 2**62, -(2**62)]


def converted(column, kind, **options):
    values, row_errors = convert_cells(column, kind, **options)
    values = values.cast(pa.int64()) if kind == "timestamp" else values
    return values.to_pylist(), {int(row): row_error.reason for row_error in row_errors for row in row_error.rows}


def built_from(mill, columns, features, steps=(), source=(), **options):
    pq.write_table(pa.table(columns), mill.folder / "in.parquet", **options)
    source = {"format": "parquet", "path": "in.parquet", **dict(source)}
    return convert(mill, {"source": source, "steps": list(steps), "features": features})


@pytest.mark.parametrize("unit", PER_SECOND)
@pytest.mark.parametrize("family", [pa.timestamp, pa.duration])
def test_times_of_every_unit_become_exact_seconds(family, unit):
    column = pa.array([*TICKS, None], family(unit))
    assert converted(column, "int64") == ([*(ticks // PER_SECOND[unit] for ticks in TICKS), None], {})
    seconds = [pytest.approx(ticks / PER_SECOND[unit], abs=1e-6) for ticks in TICKS]
    assert converted(column, "float64") == ([*seconds, None], {})


@pytest.mark.parametrize("unit", PER_SECOND)
def test_a_timestamp_beyond_microseconds_is_rejected(unit):
    micros = [ticks * 10**6 // PER_SECOND[unit] for ticks in TICKS]
    outside = {row: "out_of_range" for row, value in enumerate(micros) if abs(value) >= 2**63}
    wanted = [None if row in outside else value for row, value in enumerate(micros)]
    assert converted(pa.array(TICKS, pa.timestamp(unit)), "timestamp") == (wanted, outside)


def test_far_dates():
    days = pa.array([2_932_896, 2 * 10**9], pa.date32())
    assert converted(days, "int64") == ([2_932_896 * 86400, 2 * 10**9 * 86400], {})
    assert converted(days, "string") == (["9999-12-31", None], {1: "out_of_range"})


def test_what_sql_gives_does_not_wrap(mill):
    built = built_from(mill, {"t": ["1970-01-02", "infinity"]}, {"v": "int64"}, [{"derive": {"v": "t::TIMESTAMP"}}])
    assert (built.values("v"), built.reasons) == ([86400], [(2, "out_of_range")])
    with pytest.raises(SpecError, match="would wrap"):
        built_from(mill, {"t": [str(2**128 - 1)]}, {"v": "int64"}, [{"derive": {"v": "t::UHUGEINT"}}])


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("01/02/24", "%d/%m/%Y"),
        ("01/02/124", "%d/%m/%Y"),
        ("01/02/0024", "%d/%m/%Y"),
        ("01/02/24", "%d/%m/%y"),
        ("2023-12-31 01+9900", "%Y-%m-%d %H%z"),
        ("2023-12-31 01+0190", "%Y-%m-%d %H%z"),
        ("2023-12-31 01-23:59", "%Y-%m-%d %H%z"),
        ("2024-01-25T00:00:00+25:00", None),
        ("2024-01-25T00:00:00-2400", None),
        ("2024-01-25T00:00:00.5+19:59", None),
        ("2024-01-25", None),
    ],
)
def test_years_and_offsets_are_read_as_python_reads_them(text, pattern):
    try:
        time = datetime.datetime.strptime(text, pattern) if pattern else datetime.datetime.fromisoformat(text)
    except ValueError:
        wanted = [None], {0: "bad_timestamp"}
    else:
        since = time.replace(tzinfo=time.tzinfo or datetime.UTC) - datetime.datetime.fromtimestamp(0, datetime.UTC)
        wanted = [since // datetime.timedelta(microseconds=1)], {}
    assert converted(pa.array([text], STRING), "timestamp", date_format=pattern) == wanted


@pytest.mark.parametrize("store_schema", [False, True])
def test_int96_outside_the_years_of_nanoseconds(mill, store_schema):
    seconds = [253402214400, 1588291200, -62135596800]
    times = pa.array(seconds, pa.timestamp("s"))
    columns = {"t": times, "list": pa.ListArray.from_arrays([0, 1, 2, 3], times)}
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    for features in ({"t": "int64"}, {"list": {"type": "int64", "shape": [1]}}):
        [name] = features
        built = built_from(mill, columns, features, **options)
        assert (built.values(name), built.reasons) == (seconds, [])
        assert (
            built_from(mill, columns, features, source={"types": {name: "timestamp"}}, **options).values(name)
            == seconds
        )


def test_a_parquet_duration_is_whole_seconds(mill):
    assert built_from(mill, {"wait": pa.array([90_500], pa.duration("ms"))}, {"wait": "int64"}).values("wait") == [90]


@pytest.mark.parametrize("kind", ["npz", "pickle"])
def test_numpy_days_too_far_for_microseconds(mill, kind):
    days = np.array([2_932_896, 1_588_291_200_000], "M8[D]")
    np.savez(mill.folder / "in.npz", day=days)
    mill.write("in.pickle", pickle.dumps({"day": days}))
    built = convert(mill, {"source": {"format": kind, "path": f"in.{kind}"}, "features": {"day": "int64"}})
    assert (built.values("day"), built.reasons) == ([253402214400], [(2, "out_of_range")])


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_a_pickled_frame_of_any_unit(mill, unit):
    times = np.array(["9999-12-31", "0001-01-01"], f"M8[{unit}]")
    mill.write("in.pickle", pickle.dumps(pd.DataFrame({"t": times, "wait": times - times[1]})))
    built = convert(
        mill, {"source": {"format": "pickle", "path": "in.pickle"}, "features": {"t": "int64", "wait": "int64"}}
    )
    assert (built.values("t"), built.values("wait")) == ([253402214400, -62135596800], [315537811200, 0])


def test_pickled_numpy_times_one_by_one(mill):
    times = [
        np.datetime64("9999-12-31"),
        np.datetime64(5 * 10**9, "ns"),
        np.datetime64("12000"),
        np.datetime64(2**50, "s"),
    ]
    for column, shape in ((times, []), ([np.array([time]) for time in times], [1])):
        mill.write("in.pickle", pickle.dumps({"t": column}))
        features = {"t": {"type": "int64", "shape": shape}}
        built = convert(mill, {"source": {"format": "pickle", "path": "in.pickle"}, "features": features})
        assert (built.values("t"), [line for line, _ in built.reasons]) == ([253402214400, 5], [3, 4])


def test_parquet_uuids_are_text(mill):
    ids = [uuid.UUID(int=3**80), None, uuid.UUID(int=0)]
    column = pa.array([each and each.bytes for each in ids], pa.uuid())
    nested = pa.ListArray.from_arrays([0, 1, 2, 3], pa.StructArray.from_arrays([column], ["id"]))
    pq.write_table(pa.table({"id": column, "nested": nested}), mill.folder / "in", store_schema=False)
    texts = [each and str(each) for each in ids]
    assert read_source(mill.folder / "in", format="parquet").rows == [{"id": t, "nested": [{"id": t}]} for t in texts]


@pytest.mark.parametrize("empty", [32, 9000])
@pytest.mark.parametrize("nested", [False, True])
def test_short_first_rows_do_not_make_parquet_batches_large(mill, monkeypatch, empty, nested):
    monkeypatch.setattr("recordmill.transforms.sources.reader.BLOCK_BYTES", 100_000)
    column = pa.DictionaryArray.from_arrays([0] * empty + [1] * 5000, ["", "word " * 400])
    column = pa.ListArray.from_arrays(np.arange(len(column) + 1), column) if nested else column
    pq.write_table(pa.table({"t": column}), mill.folder / "in", store_schema=False)
    batches = read_source(mill.folder / "in", format="parquet").batches
    assert sum(map(len, batches)) == empty + 5000
    assert max(batch.nbytes for batch in batches) < 2_000_000


def test_a_sparse_matrix_is_named(mill):
    arrays = {"indices": [1, 3], "indptr": [0, 2], "data": [5.0, 1.0], "shape": [1, 4], "format": b"csr"}
    np.savez(mill.folder / "in.npz", **arrays)
    with pytest.raises(InputError, match="is a SciPy sparse matrix"):
        read_source(mill.folder / "in.npz", ["data"], format="npz")
