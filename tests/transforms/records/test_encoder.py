"""The encoder against protobuf's own, and features from columns."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from recordmill.pipeline.specs import resolve_spec
from recordmill.schemas import InputError, SpecError
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.kernels.arrays import canonical
from recordmill.transforms.records.builder import encode_batch
from recordmill.transforms.rows.batch import Batch
from support.builds import raw_records
from support.direct import convert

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
        stepped, optional = sequences and rng.random() < 0.6, rng.random() < 0.4
        sections["feature_lists" if stepped else "features"][name] = {
            "type": kind,
            "shape": shape,
            "optional": optional,
            "finite": False,
        }
        dimensions = [-1] * stepped + shape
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


def derived(mill, expression, feature, section="features", **more):
    """The outcome for the rows n = 1 and n = 2."""
    mill.write("in.csv", "n\n1\n2\n")
    source = {"format": "csv", "path": "in.csv", "types": {"n": "int64"}}
    return convert(mill, {"source": source, "steps": [{"derive": {"x": expression}}], section: {"x": feature}, **more})


@pytest.mark.parametrize(
    ("expression", "feature", "expected"),
    [
        ("nullif(n, 1)", {"type": "int64", "default": -1}, [[-1], [2]]),
        ("nullif(n, 1)", {"type": "float32", "optional": True}, [None, [2.0]]),
        ("nullif(n, 1)", {"type": "string", "default": ""}, [[b""], [b"2"]]),
        ("if(n = 1, NULL, [n, n])", {"type": "int64", "shape": [2], "default": 0}, [[0, 0], [2, 2]]),
        ("if(n = 1, NULL, [n, n])", {"type": "int64", "shape": [-1], "default": []}, [[], [2, 2]]),
        ("[n, nullif(n, 1)]", {"type": "int64", "shape": [2], "default": 9}, [[1, 9], [2, 2]]),
        ("NULL", {"type": "int64", "shape": [-1], "optional": True}, [None, None]),
        ("[]", {"type": "string", "shape": [-1]}, [[], []]),
        ("n > 1", "int64", [[0], [1]]),
        ("n * 0.5", "float32", [[0.5], [1.0]]),
        ("n / 1", "int64", [[1], [2]]),
        ("[n]", "int64", [[1], [2]]),
        ("n", {"type": "int64", "shape": [1]}, [[1], [2]]),
        ("[[n, 0], [0, n]]", {"type": "int64", "shape": [4]}, [[1, 0, 0, 1], [2, 0, 0, 2]]),
        ("DATE '1970-01-01' + n::INT", "int64", [[86400], [172800]]),
        ("[n, 255]", {"raw": "uint8", "shape": [2]}, [[b"\1\xff"], [b"\2\xff"]]),
        ("[n]", {"type": "float32", "raw": "float16", "shape": [-1]}, [[b"\0\x3c"], [b"\0\x40"]]),
        ("[-9, n - 1, 9]", {"quantize": [-2, 2], "shape": [3]}, [[bytes([0, 128, 255])], [bytes([0, 191, 255])]]),
    ],
)
def test_feature_values(mill, expression, feature, expected):
    assert derived(mill, expression, feature).column("x") == expected


@pytest.mark.parametrize(
    ("expression", "feature", "reason", "message"),
    [
        ("nullif(n, 1)", "int64", "missing_value", "set `optional: true`"),
        ("[nullif(n, 1)]", {"type": "int64", "shape": [1], "optional": True}, "missing_value", "an item"),
        ("n / 2", "int64", "bad_number", "0.5 is not a whole number"),
        ("if(n = 1, 1e39::DOUBLE, 0)", "float32", "out_of_range", "range of float32"),
        ("if(n = 1, 9223372036854775808, 0)", "int64", "out_of_range", "range of int64"),
        ("range(n)", {"type": "int64", "shape": [2]}, "wrong_shape", "found 1 values, but shape [2] takes 2"),
        ("[range(n), range(4 - n)]", {"type": "int64", "shape": [2, 2]}, "wrong_shape", "shape [2, 2]"),
        ("range(n + 2)", {"type": "int64", "shape": [-1, 2]}, "wrong_shape", "a multiple of 2"),
        ("257 - n", {"raw": "uint8"}, "out_of_range", "256 is outside the range of uint8"),
        ("if(n = 1, 'nan'::DOUBLE, 0)", {"quantize": [0, 1], "finite": False}, "out_of_range", "NaN"),
        ("if(n = 1, '\\xff'::BLOB, 'a'::BLOB)", "string", "bad_encoding", "not UTF-8"),
    ],
)
def test_a_value_that_does_not_fit_rejects_its_row_alone(mill, expression, feature, reason, message):
    outcome = derived(mill, expression, feature)
    assert outcome.reasons == [(2, reason)]
    assert message in outcome.rejects[0]["message"]
    assert outcome.rejects[0]["row"] == "1"
    assert len(outcome.records) == 1


def test_a_default_fills_missing_steps(mill):
    flat_steps = derived(mill, "[n, NULL]", {"type": "int64", "default": 7}, "feature_lists")
    shaped = derived(mill, "[[n, n], NULL]", {"type": "int64", "shape": [2], "default": 7}, "feature_lists")
    assert (flat_steps.column("x")[0], shaped.column("x")[0]) == ([[1], [7]], [[1, 1], [7, 7]])


def test_steps_are_checked_against_the_shape(mill):
    outcome = derived(mill, "[[1, 2], range(n)]", {"type": "int64", "shape": [2]}, "feature_lists")
    assert (outcome.reasons, outcome.column("x")) == ([(2, "wrong_shape")], [[[1, 2], [0, 1]]])


@pytest.mark.parametrize(
    ("expression", "feature", "message"),
    [
        ("n", {"type": "int64", "shape": [-1]}, "holds single values"),
        ("[[n]]", {"type": "int64", "shape": [-1]}, "holds list of list of int64"),
        ("{'a': n}", "int64", "struct of a cannot become int64"),
        ("INTERVAL 1 DAY", "string", "cannot become string"),
        ("n", {"type": "int64", "default": "abc"}, "the default 'abc' does not fit"),
        ("[n]", {"type": "int64", "shape": [2], "default": [1]}, "the default [1] does not fit"),
    ],
)
def test_a_column_that_can_never_fit_is_a_spec_error(mill, expression, feature, message):
    with pytest.raises(SpecError, match=r"features\.x") as caught:
        derived(mill, expression, feature)
    assert message in str(caught.value)


def test_a_record_over_the_limit_stops_the_build(mill):
    with pytest.raises(InputError, match=r"in.csv, line 3: .* limits.max_record_size"):
        derived(mill, "repeat('x', n * 600)", "string", limits={"max_record_size": "1KiB"})
