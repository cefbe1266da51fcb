"""A dataset of each released format version opens whole. The fixtures are never rebuilt."""

import csv
from pathlib import Path

import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas.manifest import FORMAT_VERSION

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_dataset_opens(mill, version):
    if version == 2:
        pytest.importorskip("array_record")
    folder = FIXTURES / f"format-{version}"
    dataset = open_dataset(folder)
    assert (dataset.manifest.format_version, dataset.splits) == (version, {"train": 3})
    rows = [row for batch in dataset.arrow_batches("train") for row in batch.to_pylist()]
    assert [(row["text"], row["label"], row["score"], row["exact"]) for row in rows] == [
        ("The cat sat.", 0, 1.5, [0, 1]),
        ("A dog ran", 0, None, [-2, 2]),
        ("The sea", 1, 3, [1, 1]),
    ]
    assert rows[1]["coarse"] == [-2 + 4 / 512, 2 + 4 / 512]
    tokenizer = dataset.tokenizer("ids")
    assert [tokenizer.decode(row["ids"]) for row in rows] == ["the cat sat", "a dog ran", "the sea"]
    assert [list(tokenizer.encode(row["text"])) for row in rows] == [row["ids"] for row in rows]
    assert [record["ids"].numpy().tolist() for record in dataset.tf_dataset("train")] == [row["ids"] for row in rows]
    request = {"text": "A dog ran", "label": dataset.tokenizer("label").decode(0), "score": None, "vector": "-2|2"}
    assert dataset.transform(request) == rows[1]
    assert [mill.run(command, folder).returncode for command in ("verify", "stats")] == [0, 0]


def test_a_version_is_served_by_the_defaults_of_its_release():
    """Release 0.2.0 stored NaN, empty labels, zone abbreviations, `hash(_seed)` and PNGs as no build does now."""
    folder = FIXTURES / "old-defaults"
    dataset = open_dataset(folder)
    stored = [row for batch in dataset.arrow_batches("train") for row in batch.to_pylist()]
    served = [dataset.transform(row) for row in csv.DictReader((folder / "in.csv").read_text().splitlines())]
    assert (dataset.manifest.release, len(stored)) == ("0.2.0", 3)
    assert repr(served) == repr(stored)
