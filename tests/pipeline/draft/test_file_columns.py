"""`init` suggests a `load` step for a column that names existing files."""

import io
import json
import os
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
    assert "Some files that 'file' names are missing" in draft.text()
    outcome = convert(mill, uncommented(draft))
    assert (outcome.column("file_data"), outcome.reasons) == ([[PHOTO], None, [PHOTO]], [(5, "unreadable_file")])


@pytest.mark.parametrize(("link", "target"), [("d/a.jpg", "disk/a.jpg"), ("d/images", "disk")])
def test_files_behind_a_link_are_loaded(mill, link, target):
    mill.write("disk/a.jpg", PHOTO)
    table = write_table(mill, "d/t.csv", ["a.jpg" if link.endswith(".jpg") else "images/a.jpg"])
    (mill.folder / link).symlink_to(mill.folder / target)
    draft = draft_spec(str(table))
    assert "only if you trust the table" in draft.text()
    assert convert(mill, uncommented(draft)).column("file_data") == [[PHOTO]]


@pytest.mark.parametrize(("prefix", "stray"), [("", "../c.jpg"), ("{}/d/", "/gone/c.jpg")])
def test_one_stray_name_does_not_widen_what_may_be_read(mill, prefix, stray):
    for name in ("d/a.jpg", "d/b.jpg", "c.jpg"):
        mill.write(name, PHOTO)
    names = [prefix.format(mill.folder) + name for name in ("a.jpg", "b.jpg")]
    [step] = draft_spec(str(write_table(mill, "d/t.csv", [*names, stray]))).steps
    assert (step.value["load"]["root"], step.value["load"].get("confine")) == (str(mill.folder / "d"), None)


@pytest.mark.parametrize(("table", "root"), [("train.csv", "train_images"), ("t.csv", "files")])
def test_the_same_names_in_several_folders(mill, table, root):
    for folder in ("a", root):
        mill.write(f"{folder}/0.jpg", PHOTO)
    draft = draft_spec(str(write_table(mill, table, ["0.jpg"])))
    assert draft.steps[0].value["load"]["root"] == str(mill.folder / root)
    assert "files with the same names are also in 'a'" in draft.text()


def test_tables_that_each_name_the_files_beside_them_get_no_single_root(mill):
    for split in ("train", "test"):
        mill.write(f"d/{split}/0.jpg", PHOTO)
        write_table(mill, f"d/{split}/metadata.csv", ["0.jpg"])
    assert "- load" not in draft_spec(f"{mill.folder}/d/*/metadata.csv").text()


def test_clips_of_several_rates_are_resampled(mill):
    for rate in (8000, 16000):
        soundfile.write(mill.folder / f"{rate}.wav", np.zeros(80), rate)
    draft = draft_spec(str(write_table(mill, "t.csv", ["8000.wav", "16000.wav"])))
    assert list(map(len, convert(mill, uncommented(draft)).column("file_data"))) == [160, 80]


def test_the_search_is_bounded_among_many_folders(mill, monkeypatch):
    for index in range(1000):
        (mill.folder / str(index)).mkdir()
    table, probed, isfile = write_table(mill, "t.csv", ["gone.jpg"]), [], os.path.isfile
    monkeypatch.setattr(os.path, "isfile", lambda path: probed.append(path) or isfile(path))
    draft_spec(str(table))
    assert sum(str(path).endswith("gone.jpg") for path in probed) < 110


@pytest.mark.parametrize(
    "names", [["gone.jpg"], ["a.jpg", "a cat", "a dog"], ["t.csv"], ["memory://a.jpg"], ["a\0.jpg"], ["bad.npy"]]
)
def test_other_texts_get_no_hint(mill, names):
    mill.write("a.jpg", PHOTO)
    mill.write("bad.npy", "text")
    assert "load" not in draft_spec(str(write_table(mill, "t.csv", names))).text()
