"""`init` turns `train`, `validation` and `test` in the names of folders and files into splits."""

import io
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recordmill.pipeline.draft import listing
from recordmill.pipeline.draft.document import to_dict
from recordmill.pipeline.draft.draft import draft_spec
from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import read_budget
from support.direct import convert


def tables(names):
    return {name: f"n\n{number}\n" for number, name in enumerate(names)}


def written(mill, files, target="d"):
    """Put files into a folder or a zip archive, and return its path."""
    if target.endswith(".zip"):
        with zipfile.ZipFile(mill.write(target, b""), "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        for name, content in files.items():
            mill.write(f"{target}/{name}", content)
    return str(mill.folder / target)


def splits_of(mill, draft):
    """Return the split of each of the `tables`, in their order."""
    outcome = convert(mill, draft.text())
    found = sorted((record["n"], split) for split, records in outcome.splits.items() for record in records)
    return [split for _, split in found]


def array():
    np.save(content := io.BytesIO(), np.arange(3))
    return content.getvalue()


@pytest.mark.parametrize("target", ["d", "d.zip"])
@pytest.mark.parametrize(
    "expected",
    [
        {"train.csv": "train", "dev.csv": "validation", "test.csv": "test"},
        {"Train/a.csv": "train", "Train/b.csv": "train", "val2017/a.csv": "validation"},
        {"wnut17train.csv": "train", "emerging.dev.csv": "validation"},
        {"en/train-1.csv": "train", "en/test-1.csv": "test", "de/train-2.csv": "train"},
        {"split=train/0.csv": "train", "split=test/0.csv": "test"},
        {"train/train.csv": "train", "train/valid.csv": "validation", "test/x/train.csv": "test"},
        {"test_data/train.csv": "train", "test_data/test.csv": "test"},
        {"a [1].csv": "train", "b.csv": "train", "test.csv": "test"},
        {"train.csv": "train", "test.csv": "test", "unsupervised.csv": "other"},
        {"1_train.csv": "train", "2_test.csv": "test"},
        {"ptb.train": "train", "ptb.test": "test"},
        {"latest.csv": "train", "contest.csv": "train", "values.csv": "train", "train.csv": "train"},
        {"test-1.csv": "train", "test-2.csv": "train"},
    ],
    ids=lambda expected: " ".join(expected),
)
def test_paths_name_the_splits(mill, target, expected):
    draft = draft_spec(written(mill, tables(expected), target), "csv")
    assert splits_of(mill, draft) == list(expected.values())
    assert ("# splits:" in draft.text()) == (set(expected.values()) == {"train"})


@pytest.mark.parametrize("seed", range(10))
def test_every_file_is_read_once_and_no_test_file_is_trained_on(mill, seed):
    chance = random.Random(seed)
    words = ["train", "test", "val", "x", "y1", "x_test_2", "train[1]"]
    names = sorted({"/".join(chance.choices(words, k=2 + seed % 2 * chance.randrange(2))) + ".csv" for _ in range(12)})
    found = splits_of(mill, draft_spec(written(mill, tables(names))))
    assert [split == "test" for split in found] == ["test" in name for name in names]


def test_the_shards_of_a_hub_repository_get_a_glob_for_each_split(mill):
    sizes = {"train": 20, "validation": 5, "test": 4}
    for split, size in sizes.items():
        pq.write_table(pa.table({"n": range(size)}), mill.write(f"hub/data/{split}-00000-of-00001.parquet", b""))
    draft = draft_spec(str(mill.folder / "hub"))
    assert to_dict(draft.source)["path"] == {split: f"{mill.folder}/hub/*/{split}-*.parquet" for split in sizes}
    built = mill.build(draft.text())
    assert {split: len(built.records(split)) for split in sizes} == sizes


def test_a_glob_is_not_widened(mill):
    written(mill, tables(["train_1.csv", "test_1.csv", "test_2.csv"]))
    assert splits_of(mill, draft_spec(f"{mill.folder}/d/*_1.csv")) == ["train", "test"]


def test_a_column_that_the_test_files_lack_is_optional(mill):
    draft = draft_spec(written(mill, {"train.jsonl": '{"n": 0, "y": 1, "t": "a"}', "test.jsonl": '{"n": 1}'}))
    assert convert(mill, draft.text()).splits == {"train": [{"n": [0], "y": [1], "t": [b"a"]}], "test": [{"n": [1]}]}


@pytest.mark.parametrize("target", ["d", "d.zip"])
@pytest.mark.parametrize(
    ("folders", "labels"),
    [
        ("train/cat train/dog test/dog", {"train": [[0], [1]], "test": [[1]]}),
        ("train/car train/train test/train", {"train": [[0], [1]], "test": [[1]]}),
        ("train/cat train/dog test", {"train": [[0], [1]], "test": [None]}),
        ("train test", {"train": [None], "test": [None]}),
        ("cat dog test_tube train", {"train": [[0], [1], [2], [3]]}),
    ],
)
def test_split_folders_and_class_folders_are_not_confused(mill, target, folders, labels):
    draft = draft_spec(written(mill, {f"{folder}/1.npy": array() for folder in folders.split()}, target))
    splits = convert(mill, draft.text()).splits
    assert {split: [record.get("label") for record in records] for split, records in splits.items()} == labels


def test_a_large_split_does_not_hide_another(mill, monkeypatch):
    monkeypatch.setattr(listing, "_MAX_FILES", 3)
    names = [f"{split}/{number}/a.csv" for split in ("train", "val") for number in range(6)]
    assert splits_of(mill, draft_spec(written(mill, tables(names)))) == ["train"] * 6 + ["validation"] * 6


def test_an_archive_whose_head_shows_one_split_must_be_seen_whole(mill, monkeypatch):
    monkeypatch.setattr(read_budget, "HEAD_MEMBERS", 3)
    names = [*(f"train/{number}.csv" for number in range(9)), "test/0.csv"]
    path = written(mill, tables(names), "d.zip")
    with pytest.raises(InputError, match=r"other splits may follow\. Add --whole"):
        draft_spec(path)
    assert splits_of(mill, draft_spec(path, whole=True)) == ["train"] * 9 + ["test"]


def test_archive_names_name_the_splits(mill):
    for number, split in enumerate(["train", "test"]):
        written(mill, {"a.csv": f"n\n{number}\n"}, f"d/{split}-0.zip")
    assert splits_of(mill, draft_spec(str(mill.folder / "d"))) == ["train", "test"]
