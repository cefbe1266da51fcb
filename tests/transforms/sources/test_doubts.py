"""Input that could be meant in two ways, of which only one is likely."""

import zipfile

import pytest

from recordmill.schemas import InputError
from support.direct import convert
from support.specs import csv_source


def test_a_missing_number_goes_by_its_spelling_and_by_its_value(mill):
    csv_source(mill, "text,x", [("-99.90", "-999.0"), ("-99.9", "2")])
    spec = """name: t
source: {format: csv, path: in.csv, missing: [-99.90, -999, 3]}
features: {text: {type: string, optional: true}, x: {type: float32, optional: true}, _line: int64}
"""
    assert convert(mill, spec).records == [{"_line": [2]}, {"text": [b"-99.9"], "x": [2], "_line": [3]}]


def test_a_pattern_may_spell_the_start_of_a_marker(mill):
    mill.write("_metadata/a.txt", "text\n")
    spec = {"source": {"format": "lines", "path": "_meta*/*.txt"}, "features": {"text": "string"}}
    assert convert(mill, spec).values("text") == ["text"]


def test_an_xz_file_of_zeros_is_damaged(mill):
    mill.write("in.txt.xz", bytes(4096))
    with pytest.raises(InputError, match="truncated or damaged"):
        convert(mill, {"source": {"format": "lines", "path": "in.txt.xz"}, "features": {"text": "string"}})


def test_a_member_may_lie_above_the_archives_root(mill):
    with zipfile.ZipFile(mill.folder / "a.zip", "w") as archive:
        archive.writestr("../rows.csv", "code\n1E5\n2E3\n")
    source = {"format": "csv", "path": "a.zip", "members": "**/*.csv"}
    assert convert(mill, {"source": source, "features": {"code": "string"}}).values("code") == ["1E5", "2E3"]


def test_a_default_is_no_label_outside_train(mill):
    source = csv_source(mill, "label,part", [(0, "train"), (1, "train"), ("", "test")])
    spec = {"source": source, "features": {"label": {"type": "int64", "default": -1}}}
    assert mill.build(spec | {"splits": {"column": "part", "names": ["train", "test"]}}).manifest["warnings"] == []
