"""Files of one source that differ in their columns or types."""

import pickle
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import InputError, SpecError
from support.direct import convert
from support.specs import csv_source, jsonl_source
from support.tfrecords import framed, record

DEFAULT = {"type": "int64", "default": 0}


def files(mill, kind, *tables, **options):
    for name, rows in zip("abc", tables, strict=False):
        if kind == "jsonl":
            jsonl_source(mill, rows, f"{name}.jsonl")
        elif kind == "csv":
            csv_source(mill, ",".join(rows[0]), [tuple(row.values()) for row in rows], f"{name}.csv")
        elif kind == "pickle":
            mill.write(f"{name}.pickle", pickle.dumps(pa.Table.from_pylist(rows).to_pydict()))
        elif kind == "npz":
            np.savez(mill.folder / f"{name}.npz", **pa.Table.from_pylist(rows).to_pydict())
        else:
            pq.write_table(pa.Table.from_pylist(rows), mill.folder / f"{name}.parquet")
    return {"format": kind, "path": f"*.{kind}", **options}


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("lacking", [0, 1])
def test_a_used_column_that_a_file_lacks_is_refused_unless_declared(mill, kind, lacking):
    tables = [[{"id": 1, "score": 5}]]
    tables.insert(lacking, [{"id": 2, "quality": 1}])
    spec = {"source": files(mill, kind, *tables), "steps": [{"filter": "score > 0"}], "features": {"id": "int64"}}
    with pytest.raises(InputError, match=rf"{'ab'[lacking]}.{kind}: .*'score'.*`types: \{{score: int64\}}`"):
        convert(mill, spec)
    for change, ids in (
        ({"source": spec["source"] | {"types": {"score": "int64"}}}, [1]),
        ({"features": {"id": "int64", "score": DEFAULT}}, [1]),
        ({"steps": [{"derive": {"score": "coalesce(score, 1)"}}, *spec["steps"]]}, [1, 2]),
    ):
        built = convert(mill, spec | change)
        assert (sorted(built.values("id")), built.warnings) == (ids, [])


@pytest.mark.parametrize("kind", ["csv", "pickle", "npz"])
@pytest.mark.parametrize("lacking", [0, 1])
def test_a_file_of_any_format_may_lack_a_column_that_has_a_default(mill, kind, lacking):
    tables = [[{"id": 1, "score": 5}]]
    tables.insert(lacking, [{"id": 2, "quality": 1}])
    spec = {"source": files(mill, kind, *tables), "features": {"id": "int64", "score": DEFAULT}}
    built = mill.build(spec)
    assert sorted(zip(built.column("id"), built.column("score"), strict=True)) == [([1], [5]), ([2], [0])]
    spec |= {"steps": [{"filter": "score IS NULL OR score > 5"}], "features": {"id": "int64"}}
    spec["source"] |= {"types": {"score": "int64"}} if kind == "csv" else {}
    with pytest.raises(InputError, match=rf"{'ab'[lacking]}.{kind}: .*`derive: \{{score: coalesce\(score\)\}}`"):
        convert(mill, spec)
    spec["steps"].insert(0, {"derive": {"score": "coalesce(score)"}})
    assert convert(mill, spec).values("id") == [2]


@pytest.mark.parametrize("other", [{"id": 2, "Score": 1}, {"unrelated": 2}])
def test_a_default_does_not_hide_a_respelled_column_or_a_foreign_file(mill, other):
    source = files(mill, "pickle", [{"id": 1, "score": 5}], [other])
    with pytest.raises(InputError, match=r"b.pickle: a column that the spec needs is missing"):
        convert(mill, {"source": source, "features": {"id": DEFAULT, "score": DEFAULT}})


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize("lacking", [0, 1])
def test_a_nested_field_that_a_file_lacks_is_refused(mill, kind, lacking):
    tables = [[{"id": 1, "o": {"s": 5}}, {"id": 3, "o": {}}]]
    tables.insert(lacking, [{"id": 2, "o": {"t": 1}}])
    spec = {"source": files(mill, kind, *tables), "features": {"id": "int64"}}
    renamed = {"derive": {"s": "o.s"}}
    for steps in ([{"filter": "o.s > 0"}], [renamed, {"filter": "s > 0"}, {"derive": {"s": "coalesce(s, 0)"}}]):
        with pytest.raises(InputError, match=rf"{'ab'[lacking]}.{kind}: .*`coalesce\(o.s\)`"):
            convert(mill, spec | {"steps": steps})
    for steps in ([{"filter": "coalesce(o.s) > 0"}], [renamed, {"filter": "coalesce(s, 0) > 0"}]):
        assert convert(mill, spec | {"steps": steps}).values("id") == [1]
    assert sorted(convert(mill, spec | {"steps": [renamed], "features": {"s": DEFAULT}}).values("s")) == [0, 0, 5]
    source = files(mill, kind, [{"id": 1, "o": {"s": 5}}], [{"id": 2, "o": {"s": None}}])
    assert convert(mill, spec | {"source": source, "steps": [{"filter": "o.s > 0"}]}).values("id") == [1]


@pytest.mark.parametrize("order", [1, -1])
def test_a_coalesce_does_not_excuse_a_filter_on_the_bare_column(mill, order):
    source = files(mill, "jsonl", [{"id": 1, "score": 5}], [{"id": 2}])
    steps = [{"filter": "score > 0"}, {"derive": {"filled": "coalesce(score, 0)"}}][::order]
    with pytest.raises(InputError, match=r"b.jsonl: .*'score'"):
        convert(mill, {"source": source, "steps": steps, "features": {"filled": "int64"}})


def test_unrelated_types_are_refused_on_their_way_to_a_feature(mill):
    source = files(mill, "parquet", [{"t": 1704067200000}], [{"t": datetime(2024, 1, 1)}])
    with pytest.raises(InputError, match=r"t holds numbers in some of the input and timestamps elsewhere"):
        convert(mill, {"source": source, "features": {"t": "int64"}})


def test_a_timestamp_cannot_be_declared_float32(mill):
    source = files(mill, "parquet", [{"t": datetime(2024, 1, 1)}], types={"t": "float32"})
    with pytest.raises(SpecError, match=r"types.t: float32 would round"):
        convert(mill, {"source": source, "features": {"t": "float32"}})


def test_one_row_shows_that_a_json_file_has_a_key(mill, tiny_pieces):
    rows = [{"id": 1}] * 200
    source = files(mill, "jsonl", [*rows, {"id": 1, "spam": True}], [{"id": 1, "spam": None}, *rows])
    spec = {"source": source, "steps": [{"filter": "spam IS NULL"}], "features": {"id": "int64"}}
    assert len(convert(mill, spec).records) == 401


def test_a_json_source_that_lacks_a_used_column_is_refused(mill):
    sources = {"web": jsonl_source(mill, [{"id": 1, "score": 5}], "a"), "books": jsonl_source(mill, [{"id": 2}] * 9000)}
    with pytest.raises((InputError, SpecError), match=r"(?s)(books|in.jsonl).*'score'"):
        convert(mill, {"sources": sources, "steps": [{"filter": "score > 0"}], "features": {"id": "int64"}})


AS_TEXT = {"steps": [{"derive": {"t": "v::VARCHAR"}}], "features": {"t": {"type": "string", "optional": True}}}


@pytest.mark.parametrize("padding", [0, 600_000])
def test_pickles_of_unrelated_types_are_refused(mill, padding):
    for name, value in (("a", 1), ("b", None), ("c", 1.5), ("d", "1")):
        mill.write(f"{name}.pkl", pickle.dumps([{"v": value, "unused": value, "padding": "x" * padding}]))
    source = {"format": "pickle", "path": "*.pkl"}
    with pytest.raises(InputError, match=r"v holds numbers in some of the input and text elsewhere.*`types: \{v:"):
        convert(mill, {"source": source, **AS_TEXT})
    declared = convert(mill, {"source": source | {"types": {"v": "float64"}}, **AS_TEXT})
    assert declared.values("t") == ["1.0", None, "1.5", "1.0"]
    assert convert(mill, {"source": source | {"path": "[abc].pkl"}, **AS_TEXT}).values("t") == ["1", None, "1.5"]


def test_tfrecords_that_differ_in_a_late_feature_are_refused(mill):
    for number, found in enumerate([{"k": [1]}] * 16 + [{"v": [1]}, {"v": [b"1"]}]):
        mill.write(f"{number:02}.tfrecord", framed(record(found)))
    with pytest.raises(InputError, match="v holds numbers in some of the input and text elsewhere"):
        mill.build({"source": {"format": "tfrecord", "path": "*.tfrecord"}, **AS_TEXT}, "out")
    assert not (mill.folder / "out/CURRENT").exists()
