"""`source.last` keeps a rolling window of files or folders."""

import logging

import pytest

from recordmill.pipeline import build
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


def test_a_new_file_that_sorts_before_the_window_is_warned_of(mill, caplog):
    spec = mill.spec({"source": {"format": "csv", "path": "day_*", "last": {"files": 1}}, "features": {"n": "int64"}})
    mill.write("day_9", "n\n9\n")
    assert build(spec, mill.folder / "out", workers=1).manifest.warnings == []
    mill.write("day_11", "n\n11\n")
    with caplog.at_level(logging.WARNING):
        assert build(spec, mill.folder / "out", workers=1).status == "unchanged"
    assert "day_11 comes before day_9" in caplog.text
