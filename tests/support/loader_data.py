"""A dataset with every kind of feature, and the values that the loaders should read from it."""

import random

import numpy as np
import pyarrow as pa

from recordmill.loaders import open_dataset
from recordmill.pipeline import build

ROWS = 23
HOSTILE = "a\"'\\ b\n\x1b)]/é"


def _source_row(index):
    rng = random.Random(index)

    def numbers(*shape):
        return [numbers(*shape[1:]) for _ in range(shape[0])] if shape else rng.randrange(-8, 9) / 4

    there, length = index % 3 != 1, index * 5 % 7
    return {
        "id": index,
        "text": " ".join(rng.choices(["a", "b", "Σ"], k=length)),
        "big": 2**62 + index if there else None,
        "real": numbers() if there else None,
        "word": f"é{index}" if there else None,
        "blob": bytes([255, index, 0]),
        "words": [f"w{at}" for at in range(length)],
        "grid": numbers(2, 3) if there else None,
        "pairs": numbers(length, 2),
        "some": numbers(length) if there else None,
        "flags": [index % 2, 1],
        "wide": 2**63 - 1 - index,
        "rows": [numbers(at % 3) for at in range(length)],
        "boxes": [numbers(at % 3, 2) for at in range(length)],
    }


FEATURES = {
    "id": {"type": "int64"},
    "tokens": {"type": "int64", "shape": [-1]},
    "big": {"type": "int64", "optional": True},
    "real": {"type": "float32", "optional": True},
    "word": {"type": "string", "optional": True},
    "blob": {"type": "bytes"},
    "words": {"type": "string", "shape": [-1]},
    "grid": {"type": "float32", "shape": [2, 3], "optional": True},
    "pairs": {"type": "float32", "shape": [-1, 2]},
    "some": {"type": "float32", "shape": [-1], "optional": True},
    "flags": {"raw": "bool", "shape": [2]},
    "wide": {"raw": "uint64"},
    "raw_grid": {"from": "grid", "raw": "float16", "shape": [2, 3], "optional": True},
    "raw_pairs": {"from": "pairs", "raw": "float64", "shape": [-1, 2]},
    HOSTILE: {"from": "some", "quantize": [-2, 2], "shape": [-1], "optional": True},
}
FEATURE_LISTS = {
    "token_steps": {"from": "tokens", "type": "int64"},
    "word_steps": {"from": "words", "type": "string"},
    "some_steps": {"from": "some", "type": "float32", "optional": True},
    "pair_steps": {"from": "pairs", "type": "float32", "shape": [2]},
    "rows": {"type": "float32", "shape": [-1]},
    "boxes": {"type": "float32", "shape": [-1, 2]},
    "frames": {"from": "pairs", "quantize": [-2, 2], "shape": [2]},
    "raw_rows": {"from": "rows", "raw": "float32", "shape": [-1]},
}
ALL = FEATURES | FEATURE_LISTS
TOKENS = ["a", "b", "Σ", "<pad>", "<unk>"]
PAD = 3


def build_everything(folder, *, sequence, **output):
    spec = {
        "name": "everything",
        "source": pa.Table.from_pylist([_source_row(index) for index in range(ROWS)]),
        "vocabularies": {"v": {"tokenizer": "whitespace", "tokens": TOKENS}},
        "steps": [{"tokenize": {"from": "text", "to": "tokens", "vocabulary": "v"}}],
        "features": FEATURES,
        "output": {"shards": 3, **output},
    }
    build(spec | ({"feature_lists": FEATURE_LISTS} if sequence else {}), folder, workers=1)
    return open_dataset(folder)


def expected_rows(dataset):
    """Compute the expected rows from the source rows alone. An absent feature is None."""

    def quantized(value):
        if isinstance(value, list):
            return [quantized(item) for item in value]
        return None if value is None else float(np.float32(round((value + 2) * 255 / 4) * 4 / 255 + 4 / 512 - 2))

    rows = []
    for source in map(_source_row, range(ROWS)):
        source["tokens"] = [TOKENS.index(word) for word in source["text"].split()]
        row = {name: source[ALL[name].get("from", name)] for name in dataset.manifest.all_features}
        rows.append({name: quantized(value) if "quantize" in ALL[name] else value for name, value in row.items()})
    return rows


def varies(name):
    return name in FEATURE_LISTS or ALL[name].get("shape", [])[:1] == [-1]


def filled(name, value):
    """Return an expected value as an array holds it, with a fill value for an absent feature."""
    if value is not None:
        return value
    absent = {"big": -1, "word": ""}.get(name, np.nan)
    return [] if varies(name) else np.full(ALL[name].get("shape", []), absent).tolist()


def padding_of(name):
    return PAD if "token" in name else "" if "word" in name else 0


def padded(values, padding):
    """Pad nested lists, each to the length of the longest at its depth."""
    shape, level = [], [values]
    while level and isinstance(level[0], list):
        shape.append(max(map(len, level)))
        level = [item for items in level for item in items]

    def fill(value, dimensions):
        if not dimensions:
            return padding if value is None else value
        return [fill(item, dimensions[1:]) for item in [*(value or []), *[None] * dimensions[0]][: dimensions[0]]]

    return fill(values, shape)


def plain(value):
    """Convert a tensor or array to nested lists that compare exactly, with text as UTF-8 and NaN as "nan"."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    for method in ("to_list", "numpy", "tolist"):
        if hasattr(value, method):
            return plain(getattr(value, method)())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.encode() if isinstance(value, str) else "nan" if value != value else value


def expected_batches(dataset, size, *, pad):
    rows = expected_rows(dataset)
    batches = [
        {name: [filled(name, row[name]) for row in rows[at : at + size]] for name in rows[0]}
        for at in range(0, ROWS, size)
    ]
    return plain([{name: padded(v, padding_of(name)) if pad else v for name, v in batch.items()} for batch in batches])


def expected_records(dataset, *, pad):
    return [{name: values[0] for name, values in batch.items()} for batch in expected_batches(dataset, 1, pad=pad)]
