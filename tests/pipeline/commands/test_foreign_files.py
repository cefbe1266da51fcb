"""`head`, `stats`, `verify` and `export` on TFRecord files without a manifest, against TensorFlow's reader."""

import json
import random
import re

import numpy as np
import pyarrow.parquet as pq
import pytest

from recordmill.loaders import record_files
from support import commands
from support.builds import parse_record, raw_records
from support.loader_data import plain
from support.tfrecords import record, write_records

run = commands.run
REAL = [
    "datumaro_detection.tfrecord",
    "tfx_sequence.tfrecord.gz",
    "tfx_taxi.tfrecord.gz",
    "torchdata_example.tfrecord",
    "torchdata_sequence_example.tfrecord",
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def flat(value):
    if isinstance(value, list):
        return [leaf for item in value for leaf in flat(item)]
    return [] if value is None else [plain(value)]


def assert_exported_and_counted(run, target, expected):
    """Every value must be in its record and step, whatever shape its column got."""
    assert run("export", target, "--output", "all.parquet")[0] == 0
    rows, found = pq.read_table("all.parquet").to_pylist(), json.loads(run("stats", target, "--json")[1])
    statistics, names = found["splits"]["all"], {name for each in expected for name in each}
    assert (statistics["records"], set(rows[0]), set(statistics["features"])) == (len(expected), names, names)
    for name in names:
        ours, theirs = [row[name] for row in rows], [each.get(name) for each in expected]
        if name in found["feature_lists"]:
            ours, theirs = ([steps and list(map(flat, steps)) for steps in side] for side in (ours, theirs))
            assert ours == theirs
        assert list(map(flat, ours)) == list(map(flat, theirs))
        values, figures = flat(theirs), statistics["features"][name]
        assert (figures["values"], figures["missing"]) == (len(values), ours.count(None))
        if numbers := [value for value in values if isinstance(value, int | float)]:
            assert (figures["max"], figures["mean"]) == pytest.approx((max(numbers), np.mean(numbers)))


@pytest.mark.parametrize("name", REAL)
def test_real_files(data, run, name):
    path = data / "tfrecord" / name
    expected = list(map(parse_record, raw_records([path], "gzip" if name.endswith(".gz") else None)))
    assert_exported_and_counted(run, path, expected)
    assert run("verify", path) == (0, f"{path} is intact: {len(expected):,} records\n", "")
    assert run("stats", path)[1].startswith(f"{len(expected):,} records in {path}\n\nFeatures\n")
    assert run("export", path, "--output", "all.npz")[0] == 0
    assert {len(array) for array in np.load("all.npz").values()} == {len(expected)}


@pytest.mark.parametrize("seed", range(12))
def test_no_value_is_lost_however_the_files_differ(run, seed):
    draw, expected = random.Random(seed), []
    makers = [
        lambda: draw.randrange(-99, 99),
        lambda: draw.randrange(99) / 8,
        lambda: draw.choice([b"", b"a", b"\xff"]),
    ]
    kinds = {name: draw.choice(makers) for name in "abcdxyz"}
    for number in range(3):
        lengths = {name: draw.choice([[1], [1], [2], [0], [0, 1], [None, 1], [0, 1, 3]]) for name in kinds}

        def cell(name, lengths=lengths):
            length = draw.choice(lengths[name])
            return None if length is None else [kinds[name]() for _ in range(length)]

        payloads = []
        for _ in range(draw.choice([1, 5])):
            lists = {name: [cell(name) for _ in range(draw.randrange(3))] for name in draw.sample("xyz", 2)}
            payloads.append(record({name: cell(name) for name in draw.sample("abcd", draw.randint(3, 4))}, lists))
        write_records(f"part-{number}", payloads, draw.choice(["", "GZIP", "ZLIB"]))
        expected += map(parse_record, payloads)
    assert_exported_and_counted(run, "part-*", expected)
    assert run("export", "part-*", "--output", "all.npz")[0] == 0


def test_types_and_shapes_follow_from_all_the_records(run):
    first = {"one": [1], "late": [1], "pair": [1.0, 2.0], "text": ["é".encode()], "packed": [b"\1\0"], "gap": [1]}
    write_records("a", [record(first, {"steps": [[1], [2]]})])
    write_records("b", [record(first | {"late": [1, 2], "gap": []}, {"steps": []})])
    found = json.loads(run("stats", "a", "b", "--json")[1])
    infos = found["features"] | found["feature_lists"]
    assert {name: (info["type"], info["shape"], info["optional"]) for name, info in infos.items()} == {
        "gap": ("int64", [], True),
        "late": ("int64", [-1], False),
        "one": ("int64", [], False),
        "packed": ("bytes", [], False),
        "pair": ("float32", [2], False),
        "text": ("string", [], False),
        "steps": ("int64", [], False),
    }
    assert "2 records to" in run("export", "[ab]", "--output", "out", "--feature", "late")[1]
    assert pq.read_table("out/records.parquet").to_pylist() == [{"late": [1]}, {"late": [1, 2]}]
    assert "did you mean 'late'" in run("export", "a", "--output", "out", "--feature", "lat")[2]


def test_each_kind_of_a_mixed_feature_has_a_column(run):
    write_records("a", [record({"x": [2**60 + 1]}, {"x": [[1], [b"a"]]}), record({"x": [0.5]})])
    assert "'x' holds int64 and float32 values" in run("export", "a", "--output", "a.parquet")[2]
    assert pq.read_table("a.parquet").to_pydict() == {
        "x (int64)": [2**60 + 1, None],
        "x (float32)": [None, 0.5],
        "x (feature list) (int64)": [[[1], []], None],
        "x (feature list) (bytes)": [[[], ["a"]], None],
    }
    assert re.search(r"x \(float32\) +float32 +1 +1 ", run("stats", "a")[1])


def test_head_goes_through_the_files_in_order(run, tmp_path):
    for name in ("b[1]", "a1", "a2"):
        write_records(name, [record({"name": [name.encode()]})])
    shown = run("head", "b[1]", "a*", "a1", "--json")[1]
    assert [json.loads(line)["name"] for line in shown.splitlines()] == [["b[1]"], ["a1"], ["a2"]]
    assert f"{tmp_path}/a2, record 1" in run("head", "a*")[1]


def test_verify_names_every_damaged_file(run, tmp_path):
    content = write_records(tmp_path / "good", [record({"n": [n]}) for n in range(3)]).read_bytes()
    (tmp_path / "cut").write_bytes(content[:-1])
    (tmp_path / "flipped").write_bytes(content[:-5] + b"\x7f" + content[-4:])
    (tmp_path / "text").write_bytes(b"this is no record file")
    status, out, messages = run("verify", "*")
    assert (status, out) == (1, "")
    assert re.search(r"cut: record 3.*truncated.*\n.*flipped: record 3.*CRC.*\n.*text: .*not a TFRecord", messages)
    assert messages.endswith("found 3 damaged files among 4\n")
    for command in (["stats"], ["export", "--output", "out.parquet"]):
        assert run(*command, "good", "cut")[0] == 1
    assert not (tmp_path / "out.parquet").exists()


def test_intact_records_that_are_not_examples(run):
    write_records("other", [record({"n": [1]}), b"\xff\xff"])
    write_records("empty", [])
    status, out, messages = run("verify", "other", "empty")
    assert (status, out) == (0, "2 files are intact: 2 records\n")
    assert "1 of 2 records are neither" in messages and "empty has no records" in messages
    assert re.search(r"other: record 2, byte offset \d+: the record is neither", run("stats", "other")[2])
    assert run("stats", "empty")[1].startswith("0 records")
    assert "nothing to export" in run("export", "empty", "--output", "out")[2]


def test_wrong_arguments(run, monkeypatch):
    write_records("a", [record({"x": [1], "y": [1]})])
    assert run("verify", "b*")[::2] == (1, "error: no file matches b*\n")
    assert run("stats", "a", ".")[0] == run("stats", "a", "--split", "train")[0] == 2
    monkeypatch.setattr(record_files, "MAX_FEATURES", 1)
    assert "more than 1 different features" in run("stats", "a")[2]
