"""Which files a source's `path`, `members` and `last` select."""

import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.schemas import InputError, SpecError
from support.direct import convert


def numbers(mill, path, last):
    built = mill.build({"source": {"format": "csv", "path": path, "last": last}, "features": {"n": "int64"}})
    return {split: [n for (n,) in built.column("n", split)] for split in built.manifest["splits"]}


def test_files_and_folders_are_counted_for_each_split_apart(mill):
    for number, name in enumerate(["a/1/x", "a/1/y", "a/2/x", "a/3/x", "a/3/y", "b/1/x"]):
        mill.write(f"{name}.csv", f"n\n{number}\n")
    paths = {"train": "a/*/*.csv", "test": "b/*/*.csv"}
    assert numbers(mill, paths, {"files": 2}) == {"train": [3, 4], "test": [5]}
    assert numbers(mill, paths, {"folders": 2}) == {"train": [2, 3, 4], "test": [5]}
    with pytest.raises(SpecError, match="either `files` or `folders`"):
        numbers(mill, paths, {"files": 1, "folders": 1})


@pytest.mark.parametrize("last", [{"files": 2}, {"folders": 2}])
def test_runs_of_digits_sort_by_value(mill, last):
    for day in (8, 9, 10, 11):
        mill.write(f"day_{day}/a.csv", f"n\n{day}\n")
    assert numbers(mill, "day_*/a.csv", last) == {"train": [10, 11]}


def test_wildcards_in_a_members_path_point_to_members(mill):
    with zipfile.ZipFile(mill.folder / "a.zip", "w") as archive:
        archive.writestr("d/a.csv", "x\n1\n")
    with pytest.raises(InputError, match=r'write `path: "a.zip"` and `members: "d/\*.csv"`'):
        convert(mill, {"source": {"format": "csv", "path": "a.zip!/d/*.csv"}, "features": {"x": "int64"}})


def test_a_glob_may_select_metadata_folders_by_their_prefix(mill):
    mill.write("_metadata/a.txt", "text\n")
    spec = {"source": {"format": "lines", "path": "_meta*/*.txt"}, "features": {"text": "string"}}
    assert convert(mill, spec).values("text") == ["text"]


def test_a_member_may_lie_above_the_archives_root(mill):
    with zipfile.ZipFile(mill.folder / "a.zip", "w") as archive:
        archive.writestr("../rows.csv", "code\n1E5\n2E3\n")
    source = {"format": "csv", "path": "a.zip", "members": "**/*.csv"}
    assert convert(mill, {"source": source, "features": {"code": "string"}}).values("code") == ["1E5", "2E3"]


def test_an_archive_without_a_matching_member_is_refused(mill):
    for name, member in (("day1.zip", "a.jsonl"), ("day2.zip", "export/a.jsonl")):
        with zipfile.ZipFile(mill.folder / name, "w") as archive:
            archive.writestr(member, '{"n": 1}\n')
    source, features = {"format": "jsonl", "path": "*.zip", "members": "*.jsonl"}, {"n": "int64"}
    with pytest.raises(InputError, match=r"no member of day2.zip matches \*.jsonl; it holds export/a.jsonl"):
        convert(mill, {"source": source, "features": features})
    assert convert(mill, {"source": source | {"members": "**/*.jsonl"}, "features": features}).values("n") == [1, 1]


@pytest.mark.parametrize("folder", ["", "day=1/", "day=1/hour=2/", "x7/"])
def test_a_glob_in_a_delta_table_is_refused(mill, folder):
    pq.write_table(pa.table({"n": [1]}), mill.write(f"table/{folder}part-0.parquet", ""))
    spec = {"source": {"format": "parquet", "path": f"table/{folder}*.parquet"}, "features": {"n": "int64"}}
    assert convert(mill, spec).values("n") == [1]
    mill.write("table/_delta_log/00000000000000000000.json", "{}")
    with pytest.raises(InputError, match="table is a Delta table"):
        convert(mill, spec)
