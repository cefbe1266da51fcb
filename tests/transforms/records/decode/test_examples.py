"""The decoder of Examples against protobuf, on ordinary, unusual and corrupted bytes."""

import random
import struct
from types import SimpleNamespace

import numpy as np
from google.protobuf.message import DecodeError

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.spans import Spans, as_bytes
from recordmill.transforms.records.decode.examples import ParsedRecords
from support.builds import parse_record
from support.tfrecords import record

KINDS = ("int64", "float32", "bytes")


def decode_records(payloads):
    """Read each feature as the first kind that it has."""
    records, sections = ParsedRecords(payloads), ({}, {})
    row_errors = list(records.row_errors)
    for name, is_feature_list in records.keys:
        feature = records.feature(name, is_feature_list=is_feature_list)
        kind = next(iter(feature.kinds()), None)
        sections[is_feature_list][name], found = feature.by_record(feature.cells(kind), feature.mismatches(kind))
        row_errors += [row_error.with_subject(name) for row_error in found]
    return SimpleNamespace(features=sections[0], feature_lists=sections[1], row_errors=row_errors)


def spans_of(payloads):
    bounds = np.cumsum([0, *map(len, payloads)])
    return Spans(as_bytes(b"".join(payloads)), bounds[:-1], bounds[1:])


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def sized(number, *parts):
    return varint(number << 3 | 2) + varint(sum(map(len, parts))) + b"".join(parts)


def noise(rng):
    """Fields that a reader must pass over: unknown numbers, and known ones of the wrong wire type."""
    group = b"\x4b" + sized(1, b"x") + b"\x53\x08\x01\x54" + b"\x4c"
    fields = [b"\x78" + varint(-1), b"\x09" + bytes(8), b"\x3d" + bytes(4), sized(300, b"\xff\xff"), group]
    return rng.choice(fields) if rng.random() < 0.15 else b""


def odd_list(rng):
    kind, parts = rng.randrange(1, 4), []
    for _ in range(rng.randrange(4)):
        if kind == 1:
            parts.append(sized(1, rng.randbytes(rng.choice([0, 1, 5, 200]))))
        else:
            lead, count = (b"\x0d", b"\x08")[kind - 2], rng.choice([0, 1, 3, 40])
            integers = [varint(rng.choice([-1, 1]) * rng.getrandbits(rng.randrange(1, 64))) for _ in range(count)]
            items = integers if kind == 3 else [struct.pack("<f", rng.gauss(0, 9)) for _ in range(count)]
            parts.append(sized(1, *items) if rng.random() < 0.5 else b"".join(lead + item for item in items))
        parts.append(noise(rng))
    return sized(kind, *parts)


def odd_record(rng, most_keys=2):
    """Valid, but as no ordinary writer would write it: with fields repeated, left out, unpacked and out of order."""

    def several(make):
        return [make() for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]

    def feature():
        return b"".join(several(lambda: odd_list(rng) + noise(rng)))

    def entry(section):
        value = feature if section == 1 else lambda: b"".join(several(lambda: sized(1, feature()) + noise(rng)))
        keys = [
            sized(1, f"{rng.choice(['a', 'é', 'long' * 40])}{section}".encode())
            for _ in range(rng.randint(1, most_keys))
        ]
        fields = keys + several(lambda: sized(2, value()))
        return sized(1, *rng.sample(fields, len(fields))) + noise(rng)

    sections = several(lambda: rng.choice([1, 2]))
    return b"".join(sized(section, *several(lambda s=section: entry(s))) + noise(rng) for section in sections)


def decoded_rows(payloads):
    """Each record as `parse_record` gives it, whatever the kinds of its neighbours; None if it is malformed."""

    def merged(*versions):
        return next((cell for cell in versions if cell is not None), None)

    records, rows = ParsedRecords(spans_of(payloads)), [{} for _ in payloads]
    for name, is_feature_list in sorted(records.keys):
        stored = records.feature(name, is_feature_list=is_feature_list)
        columns = [stored.by_record(stored.cells(kind), [])[0].to_pylist() for kind in KINDS]
        for row, versions in zip(rows, zip(*columns, strict=True), strict=True):
            if (value := merged(*versions)) is not None:
                row[name] = [merged(*step) for step in zip(*versions, strict=True)] if is_feature_list else value
    malformed = {row for row_error in records.row_errors for row in row_error.rows}
    return [None if index in malformed else row for index, row in enumerate(rows)]


def expected_row(payload):
    try:
        return {name: value for name, value in parse_record(payload).items() if value is not None}
    except DecodeError:
        return None


def test_unusual_encodings_read_as_protobuf_reads_them():
    rng = random.Random(1)
    payloads = [odd_record(rng) for _ in range(1500)]
    expected = [expected_row(payload) for payload in payloads]
    assert None not in expected
    assert decoded_rows(payloads) == expected


def test_corrupted_records_are_row_errors_where_protobuf_refuses_them():
    """One key per entry: unlike protobuf, the decoder does not check the UTF-8 of a key that another replaces."""
    rng, payloads = random.Random(2), []
    for _ in range(3000):
        payload = bytearray(odd_record(rng, most_keys=1) or b"\0")
        at = rng.randrange(len(payload))
        payload[at : at + rng.choice([0, 1, 1, 1, 999])] = rng.choice([b"", rng.randbytes(1), b"\xff" * 9 + b"\x01"])
        payloads.append(bytes(payload))
    pairs = list(zip(decoded_rows(payloads), map(expected_row, payloads), strict=True))
    assert sum(theirs is None for _, theirs in pairs) > 1000
    assert [ours is None for ours, _ in pairs] == [theirs is None for _, theirs in pairs]


def test_a_record_at_the_very_end_of_its_buffer_is_never_read_past():
    rng = random.Random(3)
    whole = record({"a": [1, 2**40], "b": [1.5], "c": [b"text"]}, {"d": [[1], [2]]})
    for payload in [whole[:size] for size in range(len(whole))] + [rng.randbytes(rng.randrange(9)) for _ in range(300)]:
        assert bool(decode_records(spans_of([payload])).row_errors) == (expected_row(payload) is None)


def test_columns_hold_lists_and_nulls():
    payloads = [
        record({"n": [1, -2], "x": None, "never": None}, {"steps": [[b"a"], None, [b"b", b""]]}),
        b"\x0a\x05",
        record({"n": [], "x": [0.5]}, {"steps": []}),
        record({"n": [0.5]}),
    ]
    decoded = decode_records(spans_of(payloads))
    assert {name: column.to_pylist() for name, column in decoded.features.items()} == {
        "n": [[1, -2], None, [], None],
        "x": [None, None, [0.5], None],
        "never": [None] * 4,
    }
    assert decoded.feature_lists["steps"].to_pylist() == [[[b"a"], None, [b"b", b""]], None, [], None]
    assert [(row_error.rows.tolist(), row_error.reason) for row_error in decoded.row_errors] == [
        ([1], Reason.BAD_RECORD),
        ([3], Reason.WRONG_TYPE),
    ]
    assert decoded.row_errors[1].describe(3) == "n: found float32 values where the feature has int64"
