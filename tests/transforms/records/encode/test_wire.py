"""The encoder against protobuf's own."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.records.encode.batches import encode_batch
from recordmill.transforms.rows.batch import Batch
from support.builds import raw_records

INTEGERS = [0, 1, -1, 127, 128, 2**14, 2**28 - 1, 2**35, 2**56 - 1, 2**56, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 1.5, math.nan, math.inf, -math.inf, 3.4e38, 1e-45]
TYPES = {"int64": pa.int64(), "float32": pa.float32(), "string": pa.string(), "bytes": pa.binary()}
SHAPES = [[], [1], [3], [-1], [2, 2], [-1, 2]]


def random_value(rng, kind, shape):
    if shape:
        length = rng.choice([0, 1, 2, 40]) if shape[0] == -1 else shape[0]
        return [random_value(rng, kind, shape[1:]) for _ in range(length)]
    if kind == "int64":
        return rng.choice([*INTEGERS, rng.getrandbits(rng.randint(1, 63))])
    if kind == "float32":
        return rng.choice([*FLOATS, rng.random()])
    size = rng.choice([0, 1, 15, 16, 17, 121, 128] + [17_000] * (rng.random() < 0.02))
    return rng.randbytes(size) if kind == "bytes" else "".join(rng.choices("aé中😀\0", k=size))


def flat(value):
    return [item for inner in value for item in flat(inner)] if isinstance(value, list) else [value]


def fill(feature, kind, value):
    values = getattr(feature, {"int64": "int64_list", "float32": "float_list"}.get(kind, "bytes_list"))
    values.SetInParent()
    values.value.extend(item.encode() if isinstance(item, str) else item for item in flat(value))


@pytest.mark.parametrize("seed", range(30))
def test_records_equal_protobufs_own(seed, tmp_path):
    from tensorflow.core.example.example_pb2 import Example, SequenceExample

    rng = random.Random(seed)
    sequences, rows, skipped = seed % 2, rng.choice([1, 2, 25]), rng.choice([0, 3])
    sections, data, columns = {"features": {}, "feature_lists": {}}, {}, {}
    for index, (kind, shape) in enumerate(rng.sample([(k, s) for k in TYPES for s in SHAPES], rng.choice([1, 8, 24]))):
        name = rng.choice(["f", "名/ ", "n" * 130]) + str(index)
        is_feature_list, optional = sequences and rng.random() < 0.6, rng.random() < 0.4
        sections["feature_lists" if is_feature_list else "features"][name] = {
            "type": kind,
            "shape": shape,
            "optional": optional,
            "finite": False,
        }
        dimensions = [-1] * is_feature_list + shape
        values = [random_value(rng, kind, dimensions) for _ in range(skipped + rows + 2)]
        values = [None if optional and rng.random() < 0.3 else value for value in values]
        arrow = TYPES[kind]
        for _ in dimensions:
            arrow = pa.list_(arrow)
        data[name], columns[name] = values[skipped:], canonical(pa.array(values, arrow)).slice(skipped, rows)
    if not sequences:
        del sections["feature_lists"]
    spec = resolve_spec({"name": "x", "source": {"format": "parquet", "path": "x"}, **sections})
    [records] = encode_batch(Batch(columns, np.arange(rows), np.zeros(rows, np.int64)), spec, RowCounter())
    (tmp_path / "shard").write_bytes(b"".join(records.framed.to_pylist()))
    payloads = raw_records([tmp_path / "shard"])
    assert len(payloads) == rows
    message = SequenceExample if sequences else Example
    for row, payload in enumerate(payloads):
        expected = message()
        context = expected.context if sequences else expected.features
        context.SetInParent()
        if sequences:
            expected.feature_lists.SetInParent()
        for name, feature in spec.all_features.items():
            if (value := data[name][row]) is not None and name in spec.features:
                fill(context.feature[name], feature.type, value)
            elif value is not None:
                steps = expected.feature_lists.feature_list[name]
                for step in value:
                    fill(steps.feature.add(), feature.type, step)
        assert message.FromString(payload).SerializeToString(deterministic=True) == expected.SerializeToString(
            deterministic=True
        )
        assert len(payload) == expected.ByteSize()
