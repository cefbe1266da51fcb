"""Versions read by the real tensorflow-datasets."""

import numpy as np
import pytest

RAW_TYPES = ["bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint64", "float16", "float32", "float64"]
ROWS = """n,x,text,four,many,maybe,part
7,0.5,café,1|0|1|1,1|2,3,train
-8,-2,,0|0|1|0,,,train
9,1,z,1|1|1|1,3|4|5|6,4,Dev-1
10,1,z,1|1|1|1,,4,all
11,1,z,1|1|1|1,,4,v1.0
"""
SOURCE = {
    "format": "csv",
    "path": "rows.csv",
    "lists": {"four": "|", "many": "|"},
    "types": {"four": "int64", "many": "int64", "maybe": "int64"},
}


@pytest.fixture
def open_builder(monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    return lambda built: tfds.builder_from_directory(built.folder)


def columns(builder, split):
    records = list(builder.as_dataset(split=split).as_numpy_iterator())
    return {name: [np.asarray(record[name]).tolist() for record in records] for name in builder.info.features}


def test_every_kind_of_feature_reads_with_equal_values(mill, open_builder):
    mill.write("rows.csv", ROWS)
    features = {
        "n": "int64",
        "x": "float32",
        "text": "string",
        "Body Mass (g)": {"type": "int64", "from": "n"},
        "image/class-name": {"type": "bytes", "from": "text"},
        "image": {"type": "int64", "from": "n", "shape": [1]},
        "square": {"type": "float32", "from": "four", "shape": [2, 2]},
        "many": {"type": "int64", "shape": [-1]},
        "pairs": {"type": "int64", "from": "many", "shape": [-1, 2]},
        "words": {"type": "string", "from": "many", "shape": [-1]},
        "maybe": {"type": "int64", "optional": True},
        "maybe_text": {"type": "string", "from": "maybe", "optional": True},
        "maybe_texts": {"type": "string", "from": "maybe", "optional": True, "shape": [1]},
        "maybe_float": {"type": "float32", "from": "maybe", "optional": True, "shape": [1]},
        "maybe_list": {"type": "int64", "from": "listed", "optional": True, "shape": [-1]},
        "maybe_raw": {"raw": "uint8", "from": "maybe", "optional": True},
        "raw_one": {"raw": "float64", "from": "x"},
        "raw_many": {"raw": "int16", "from": "many", "shape": [-1]},
        "uint32": {"raw": "uint32", "from": "four", "shape": [4]},
        "quantized": {"quantize": [0, 1], "from": "four", "shape": [4]},
        **{f"raw_{kind}": {"raw": kind, "from": "four", "shape": [2, 2]} for kind in RAW_TYPES},
    }
    built = mill.build(
        {
            "name": "2024.My-Data",
            "source": SOURCE,
            "steps": [{"derive": {"listed": "if(maybe is null, null, [maybe])"}}],
            "features": features,
            "splits": {"column": "part", "names": ["train", "Dev-1", "empty", "all", "v1.0"]},
            "checks": {"min_records": 0},
            "output": {"shards": 4},
        }
    )
    builder = open_builder(built)
    squares = [[[1, 0], [1, 1]], [[0, 0], [1, 0]]]
    assert columns(builder, "train") == {
        "n": [7, -8],
        "x": [0.5, -2],
        "text": ["café".encode(), b""],
        "Body Mass (g)": [7, -8],
        "image/class-name": ["café".encode(), b""],
        "image": [[7], [-8]],
        "square": squares,
        "many": [[1, 2], []],
        "pairs": [[[1, 2]], []],
        "words": [[b"1", b"2"], []],
        "maybe": [3, -(2**63)],
        "maybe_text": [b"3", b""],
        "maybe_texts": [[b"3"], [b""]],
        "maybe_float": [[3], [float(np.finfo(np.float32).min)]],
        "maybe_list": [[3], []],
        "maybe_raw": [b"\3", b""],
        "raw_one": [0.5, -2],
        "raw_many": [[1, 2], []],
        "uint32": [np.array(four, "<u4").tobytes().rstrip(b"\0") for four in squares],
        "quantized": [[255, 0, 255, 255], [0, 0, 255, 0]],
        **{f"raw_{kind}": squares for kind in RAW_TYPES},
    }
    assert {name: split.num_examples for name, split in builder.info.splits.items()} == {
        "train": 2,
        "Dev-1": 1,
        "all_": 1,
        "v1_0": 1,
    }
    assert columns(builder, "Dev-1+all_+v1_0")["n"] == [9, 10, 11]
    assert set(builder.as_dataset()) == set(builder.info.splits)
    assert columns(builder, "train[1:]")["n"] == [-8]


@pytest.mark.parametrize(
    "change", [{"output": {"compression": "gzip"}}, {"feature_lists": {"many": "int64"}}], ids=["gzip", "sequence"]
)
def test_what_tfds_cannot_read_is_not_described(mill, change):
    mill.write("rows.csv", ROWS)
    built = mill.build({"source": SOURCE, "features": {"n": "int64"}, **change})
    assert not {"dataset_info.json", "features.json"} & {path.name for path in built.folder.iterdir()}
