"""`source.last` keeps a rolling window of files or folders."""

import pytest

from recordmill.schemas import SpecError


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
