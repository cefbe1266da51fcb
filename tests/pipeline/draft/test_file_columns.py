"""`init` suggests a `load` step for a column that names existing files."""

import io
import json
import re

import numpy as np
import pytest
import soundfile

from recordmill.pipeline.draft.draft import draft_spec
from support.direct import convert
from support.pictures import palette, saved

PHOTO = saved(np.zeros((4, 4, 3), np.uint8), "JPEG")


def uncommented(draft):
    return re.sub(r"(?m)^# (?=  |vocabularies:|steps:)", "", draft.text())


def write_table(mill, name, files):
    if name.endswith(".csv"):
        return mill.write(name, "file,n\n" + "".join(f"{file},1\n" for file in files))
    return mill.write(name, "".join(json.dumps({"file": file}) + "\n" for file in files))


@pytest.mark.parametrize("relative", [True, False])
@pytest.mark.parametrize(
    ("table", "folder", "prefix"),
    [
        ("t.csv", "images", "images/"),
        ("t.jsonl", "images", ""),
        ("d/t.csv", "d/my images", "my images/"),
        ("d/e/t.jsonl", "images", "images/"),
        ("d/labels/t.csv", "d/images", "images/"),
        ("d/labels/t.csv", "d/images", "../images/"),
        ("d/t.csv", "images", "{}/images/"),
    ],
)
def test_the_hint_finds_the_files(mill, monkeypatch, table, folder, prefix, relative):
    monkeypatch.chdir(mill.folder)
    for index in range(3):
        mill.write(f"{folder}/{index}.jpg", PHOTO)
    path = write_table(mill, table, [f"{prefix.format(mill.folder)}{index}.jpg" for index in range(3)])
    draft = draft_spec(table if relative else str(path))
    assert "tokenize" not in draft.text() and not draft.warnings
    assert convert(mill, draft.text()).column("file_data") == [None] * 3
    assert convert(mill, uncommented(draft)).column("file_data") == [[PHOTO]] * 3


def test_audio_masks_arrays_and_lists_of_images(mill):
    soundfile.write(sound := io.BytesIO(), np.zeros(5), 8000, format="WAV")
    np.save(array := io.BytesIO(), np.arange(3))
    files = {"a.wav": sound.getvalue(), "a.png": saved(palette([[1]])), "a.npy": array.getvalue(), "a.jpg": PHOTO}
    for name, content in files.items():
        mill.write(name, content)
    row = {"clip": {"path": "a.wav"}, "mask": "a.png", "array": "a.npy", "photos": ["a.jpg"] * 2}
    draft = draft_spec(str(mill.write("t.jsonl", json.dumps(row))))
    assert re.findall(r"- load: .*?as: (\w+)", draft.text()) == ["audio", "mask", "npy", "image"]
    [record] = convert(mill, uncommented(draft)).records
    assert (record["clip_path_data"], record["array_data"]) == ([0] * 5, [0, 1, 2])
    assert record["photos_data"] == [PHOTO] * 2


def test_empty_names_and_a_few_missing_files(mill):
    for name in ("a.jpg", "b.jpg"):
        mill.write(name, PHOTO)
    draft = draft_spec(str(write_table(mill, "t.csv", ["a.jpg", "", "b.jpg", "gone.jpg"])))
    assert "some files are missing" in draft.text()
    outcome = convert(mill, uncommented(draft))
    assert (outcome.column("file_data"), outcome.reasons) == ([[PHOTO], None, [PHOTO]], [(5, "unreadable_file")])


@pytest.mark.parametrize(
    "names", [["gone.jpg"], ["a.jpg", "a cat", "a dog"], ["t.csv"], ["memory://a.jpg"], ["a\0.jpg"], ["bad.npy"]]
)
def test_other_texts_get_no_hint(mill, names):
    mill.write("a.jpg", PHOTO)
    mill.write("bad.npy", "text")
    assert "load" not in draft_spec(str(write_table(mill, "t.csv", names))).text()
