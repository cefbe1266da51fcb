"""Input that could be meant in two ways is read in the likelier one, with a warning where that may lose rows."""

import zipfile

import pytest

from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas import InputError
from support.direct import convert
from support.specs import csv_source, jsonl_source, python_step


def test_a_file_of_crs_with_one_lf_is_warned_of(mill):
    mill.write("in.txt", "a\rb\rc\rd\n")
    outcome = convert(mill, {"source": {"format": "lines", "path": "in.txt"}, "features": {"text": "string"}})
    assert (len(outcome.records), ["holds CRs" in warning for warning in outcome.warnings]) == (1, [True])


@pytest.mark.parametrize(
    ("content", "warnings"),
    [
        ("Exported on,2024-05-01\n\nq,a\nx,1\ny,2\n", 0),
        ("# source: survey,v2\nq,a\nx,u\ny,v\n", 1),
        ("hello,world\n\nq,a\nx,u\ny,v\n", 1),
    ],
)
def test_titles_that_resemble_rows(mill, content, warnings):
    mill.write("in.csv", content)
    outcome = convert(mill, {"source": {"format": "csv", "path": "in.csv"}, "features": {"q": "string", "a": "string"}})
    assert (outcome.values("q"), len(outcome.warnings)) == (["x", "y"], warnings)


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


def test_archives_with_odd_members_lose_none_in_silence(mill):
    for name, member in (("a.zip", "../rows.csv"), ("b.zip", "rows.tsv")):
        with zipfile.ZipFile(mill.folder / name, "w") as archive:
            archive.writestr(member, "code\n1E5\n2E3\n")
    source = {"format": "csv", "path": "a.zip", "members": "**/*.csv"}
    assert convert(mill, {"source": source, "features": {"code": "string"}}).values("code") == ["1E5", "2E3"]
    with zipfile.ZipFile(mill.folder / "a.zip", "w") as archive:
        archive.writestr("rows.csv", "code\n1E5\n2E3\n")
    draft = draft_spec(str(mill.folder / "*.zip")).text()
    assert ("matches nothing in them: b.zip" in draft, "code: string" in draft) == (True, True)


def test_a_folders_column_gives_way_to_one_that_a_step_makes(mill):
    csv_source(mill, "k", [[1]], "data/y=1/a.csv")
    spec = {"source": {"format": "csv", "path": "data/*/a.csv"}, "features": {"y": "int64"}}
    function = python_step(mill, "return batch.append_column('y', pa.array([7] * len(batch)))")
    assert convert(mill, spec | {"steps": [function]}).values("y") == [7]
    csv_source(mill, "k", [[1]], "data/other/a.csv")
    join = {"join": {"source": csv_source(mill, "k,y", [(1, 8)], "right.csv"), "key": "k"}}
    assert convert(mill, spec | {"steps": [join]}).values("y") == [8, 8]


def test_a_default_is_no_label_outside_train(mill):
    source = csv_source(mill, "label,part", [(0, "train"), (1, "train"), ("", "test")])
    spec = {"source": source, "features": {"label": {"type": "int64", "default": -1}}}
    assert mill.build(spec | {"splits": {"column": "part", "names": ["train", "test"]}}).manifest["warnings"] == []


def test_a_json_key_in_another_letter_case_is_warned_of(mill):
    source = jsonl_source(mill, [{"word": "a", "Word": "x"}, {"ward": "c"}, {"WORD": "b"}])
    outcome = convert(mill, {"source": source, "features": {"word": {"type": "string", "optional": True}}})
    assert outcome.values("word") == ["a", None, None]
    assert outcome.warnings == ["some rows have the key 'WORD' in place of 'word', which is therefore missing in them"]
