"""The source option `missing`."""

import pyarrow as pa
import pyarrow.parquet as pq

from support.direct import convert
from support.sources import read_source
from support.specs import csv_source


def test_missing_spellings_in_text(mill):
    path = mill.write("a.csv", 'n,s,t,l\n?,?,?,?\n -999 ,"?",2020-01-01,1|?\n3,why?,-999,\n')
    types = {"n": "int64", "t": "timestamp", "l": "int64"}
    read = read_source(path, format="csv", missing=["?", -999], types=types, lists={"l": "|"})
    assert (read["n"], read["s"], read["l"]) == ([None, None, 3], [None, None, "why?"], [None, [1, None], []])
    assert [time is None for time in read["t"]] == [True, False, True]
    assert read.rejects == []


def test_missing_spellings_in_json(mill):
    path = mill.write("p", '{"n": "?", "s": "?"}\n{"n": 2, "s": "x"}')
    read = read_source(path, ["n", "s"], format="jsonl", missing="?")
    assert (read.rows, read.rejects) == ([{"n": None, "s": None}, {"n": 2, "s": "x"}], [])


def test_missing_spellings_in_typed_columns(mill):
    rows = [
        {"n": -999, "f": -999.0, "s": "?", "b": b"?", "l": ["?", "a"], "o": {"v": -999}},
        {"n": 1, "f": 0.5, "s": "x", "b": b"\xff", "l": None, "o": None},
    ]
    pq.write_table(pa.Table.from_pylist(rows), mill.folder / "p")
    read = read_source(mill.folder / "p", format="parquet", missing=["?", -999])
    assert read.rows == [dict.fromkeys("nfsb") | {"l": [None, "a"], "o": {"v": None}}, rows[1]]


def test_a_missing_number_matches_by_spelling_and_by_value(mill):
    csv_source(mill, "text,x", [("-99.90", "-999.0"), ("-99.9", "2")])
    spec = """name: t
source: {format: csv, path: in.csv, missing: [-99.90, -999, 3]}
features: {text: {type: string, optional: true}, x: {type: float32, optional: true}, _line: int64}
"""
    assert convert(mill, spec).records == [{"_line": [2]}, {"text": [b"-99.9"], "x": [2], "_line": [3]}]
