"""A feature's own `fill`, in every loader."""

import math

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.loaders.tf_source import parser_source
from recordmill.pipeline.export import export_splits
from recordmill.schemas import SpecError
from support.builds import Mill
from support.direct import plan_of
from support.loader_data import build_everything, expected_batches, plain

ROWS = '{"n": [1, 2], "text": "a b", "words": ["a", "b"], "one": 1}\n{"n": [0], "text": "a", "words": ["a"]}\n'
SPEC = {
    "source": {"format": "jsonl", "path": "a.jsonl"},
    "vocabularies": {"v": {"tokenizer": "whitespace", "tokens": ["<pad>", "<unk>", "a", "b"]}},
    "steps": [{"tokenize": {"from": "text", "to": "ids", "vocabulary": "v"}}],
    "features": {
        "ids": {"type": "int64", "shape": [-1], "fill": -100},
        "reals": {"from": "n", "type": "float32", "shape": [-1], "fill": "NAN"},
        "halves": {"from": "n", "raw": "float16", "shape": [-1], "fill": "-INF"},
        "small": {"from": "n", "raw": "uint8", "shape": [-1], "fill": 255},
        "words": {"type": "string", "shape": [-1], "fill": "é'\\"},
        "blobs": {"from": "words", "type": "bytes", "shape": [-1], "fill": "é"},
        "one": {"type": "int64", "optional": True, "fill": 0},
        "real": {"from": "one", "type": "float32", "optional": True, "fill": "-INF"},
    },
    "feature_lists": {"steps": {"from": "n", "type": "float32", "fill": 7}},
    "output": {"index": True},
}
EXPECTED = {
    "ids": [[2, 3], [2, -100]],
    "reals": [[1, 2], [0, math.nan]],
    "halves": [[1, 2], [0, -math.inf]],
    "small": [[1, 2], [0, 255]],
    "words": [["a", "b"], ["a", "é'\\"]],
    "blobs": [["a", "b"], ["a", "é"]],
    "one": [1, 0],
    "real": [1, -math.inf],
    "steps": [[1, 2], [0, 7]],
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    mill = Mill(tmp_path_factory.mktemp("fill"))
    mill.write("a.jsonl", ROWS)
    return open_dataset(
        mill.build(mill.spec(SPEC).read_text().replace('"NAN"', ".nan").replace('"-INF"', "-.inf")).dataset
    )


def printed_batches(dataset, size):
    import tensorflow as tf

    printed = {}
    exec(parser_source(dataset.manifest), printed)
    records = tf.data.TFRecordDataset(dataset.files())
    return list(records.map(printed["parse"]).ragged_batch(size).map(printed["pad"]))


def test_every_loader_pads_with_it(dataset):
    source = dataset.random_access()
    assert plain(source.collate(list(source))) == plain(EXPECTED)
    for batches in (dataset.numpy_batches(), dataset.tf_dataset("train", 2), printed_batches(dataset, 2)):
        assert plain(list(batches)) == [plain(EXPECTED)]


def test_an_npz_file_is_padded_with_it(dataset, tmp_path):
    [(path, _)] = export_splits(dataset, str(tmp_path), "npz", None, ["ids", "one"])
    assert (np.load(path)["ids"].tolist(), np.load(path)["one"].tolist()) == (EXPECTED["ids"], EXPECTED["one"])


def test_a_readers_fill_wins(dataset):
    for loader in (dataset.numpy_batches, dataset.tf_dataset):
        assert plain(next(iter(loader("train", 2, fill={"ids": 9})))["ids"]) == [[2, 3], [2, 9]]


def test_the_rows_that_fill_a_final_batch_hold_it(dataset):
    [batch] = dataset.tf_dataset("train", 3, pad_final_batch=True)
    assert plain([batch[name][2] for name in ("ids", "one", "blobs")]) == [[-100, -100], 0, ["é".encode()] * 2]


def test_the_printed_pad_takes_every_kind_of_feature(tmp_path):
    dataset = build_everything(tmp_path, sequence=True)
    for found, expected in zip(printed_batches(dataset, 5), expected_batches(dataset, 5, pad=True), strict=True):
        assert plain(found | {"raw_grid": found["raw_grid"][:, 0]}) == expected


@pytest.mark.parametrize(
    ("feature", "wanted"),
    [
        ({"type": "int64", "fill": 0.5}, "an integer"),
        ({"type": "int64", "fill": True}, "an integer"),
        ({"type": "int64", "fill": 2**63}, "an integer"),
        ({"raw": "uint16", "fill": -100}, "an integer from 0 to 65535"),
        ({"raw": "float16", "fill": 1e6}, "a number within the range of float16"),
        ({"type": "float32", "fill": "0"}, "a number"),
        ({"raw": "bool", "fill": 2}, "true or false"),
        ({"type": "string", "fill": 0}, "text"),
        ({"type": "int64", "fill": [0]}, "one number"),
    ],
)
def test_a_fill_that_the_type_cannot_hold_is_refused(mill, feature, wanted):
    with pytest.raises(SpecError, match=f"features.n.fill.*give {wanted}"):
        plan_of(mill, {"source": SPEC["source"], "features": {"n": feature}})
