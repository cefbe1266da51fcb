"""TFRecord files as a source."""

import base64

import numpy as np
import pytest

from recordmill.schemas.errors import InputError, SpecError
from support.builds import parse_record, raw_records
from support.direct import convert
from support.tfrecords import framed, record, write_records

LIST = {"type": "int64", "shape": [-1]}


def run(mill, records, features, source=None, **spec):
    mill.write("a.tfrecord", b"".join(framed(r if isinstance(r, bytes) else record(r)) for r in records))
    source = {"format": "tfrecord", "path": "*.tfrecord", **(source or {})}
    return convert(mill, {"source": source, "features": features, **spec})


def spec_for(records, is_feature_list):
    """The plainest features that hold the values: a shape only where some record has several."""
    features = {}
    for name in {name for found in records for name in found if (name in STEPPED) == is_feature_list}:
        cells = [c for found in records for c in (found.get(name, []) if is_feature_list else [found.get(name)]) if c]
        kind = {int: "int64", float: "float32", bytes: "bytes"}[type(cells[0][0])] if cells else "int64"
        features[name] = {"type": kind, "optional": True, "shape": [-1] * any(len(cell) > 1 for cell in cells)}
    return features


STEPPED = {"s", "x_byte_seq", "x_float_seq", "x_int_seq"}


@pytest.mark.parametrize(
    "name",
    [
        "datumaro_detection.tfrecord",
        "tfx_sequence.tfrecord.gz",
        "tfx_taxi.tfrecord.gz",
        "torchdata_example.tfrecord",
        "torchdata_sequence_example.tfrecord",
    ],
)
def test_real_files_keep_their_values(mill, data, name):
    path = data / "tfrecord" / name
    records = [parse_record(payload) for payload in raw_records([path], "gzip" if name.endswith(".gz") else None)]
    spec = {"source": {"format": "tfrecord", "path": str(path)}, "features": spec_for(records, False)}
    built = mill.build(spec | ({"feature_lists": lists} if (lists := spec_for(records, True)) else {}))
    assert built.records() == [{key: value for key, value in found.items() if value is not None} for found in records]


@pytest.mark.usefixtures("tiny_pieces")
def test_single_values_are_scalars_in_every_step(mill):
    records = [{"fare": [i - 1.5], "text": [b"a B"], "kind": [b"Cash"], "id": [i]} for i in range(40)]
    outcome = run(
        mill,
        [*records, {"fare": None}, {"fare": []}],
        {"fare": "float32", "kind": "string", "low": "string", "ids": LIST, "label": "int64", "id": "int64"},
        vocabularies={"words": {"tokenizer": "whitespace"}, "kinds": {}},
        steps=[
            {"filter": "FARE > 0"},
            {"derive": {"low": "lower(kind)"}},
            {"tokenize": {"from": "text", "to": "ids", "vocabulary": "words"}},
            {"lookup": {"from": "kind", "to": "label", "vocabulary": "kinds"}},
        ],
        splits={"fractions": {"train": 0.5, "test": 0.5}, "key": "id"},
    )
    assert all(outcome.splits.values())
    assert sorted(outcome.records + outcome.splits["test"], key=lambda found: found["id"]) == [
        {"fare": [i - 1.5], "kind": [b"Cash"], "low": [b"cash"], "ids": [3, 2], "label": [0], "id": [i]}
        for i in range(2, 40)
    ]


@pytest.mark.parametrize(
    ("features", "spec", "expected"),
    [
        ({"x": LIST}, {}, [[7], [8]]),
        ({"x": "int64"}, {"steps": [{"explode": "x"}]}, [[7], [8]]),
        ({"x": LIST}, {"steps": [{"group": {"by": "key"}}]}, [[7, 8]]),
        ({"x": "int64"}, {"steps": [{"derive": {"x": "len(x)"}}], "source": {"repeated": "x"}}, [[1], [1]]),
        (
            {"x": LIST},
            {"vocabularies": {"v": {}}, "steps": [{"lookup": {"from": "x", "to": "x", "vocabulary": "v"}}]},
            [[0], [1]],
        ),
    ],
)
def test_the_spec_can_distinguish_a_list_of_one_from_a_value(mill, features, spec, expected):
    assert run(mill, [{"x": [7], "key": [1]}, {"x": [8], "key": [1]}], features, **spec).column("x") == expected


def test_the_first_records_decide_the_types_that_the_spec_leaves_open(mill, monkeypatch):
    records = [{"x": [1], "unused": [1]}] * 30 + [{"x": [1, 2]}, {"x": [3], "unused": [1, 2]}]
    lengths = run(mill, records, {"n": "int64"}, steps=[{"derive": {"n": "len(x)"}}])
    assert lengths.values("n") == [1] * 30 + [2, 1]
    monkeypatch.setattr("recordmill.transforms.sources.formats.tfrecord._PEEK_BYTES", 100)
    outcome = run(mill, records, {"n": "int64"}, steps=[{"derive": {"n": "x"}}], splits={"fractions": {"train": 1}})
    assert outcome.values("n") == [1] * 30 + [3]
    assert outcome.reasons == [(31, "wrong_shape")]
    assert "`repeated`" in outcome.rejects[0]["message"]


def test_rows_and_splits_do_not_depend_on_the_batches(mill, request):
    records = [{"id": [i], "x": [[i], [i + 0.5], None][i // 7 % 3], f"extra{i // 9}": [b"e"]} for i in range(90)]
    arguments = mill, records, {"id": "int64", "x": {"type": "float32", "optional": True}}
    whole = run(*arguments, splits={"fractions": {"train": 0.5, "test": 0.5}})
    request.getfixturevalue("tiny_pieces")
    assert run(*arguments, splits={"fractions": {"train": 0.5, "test": 0.5}}).splits == whole.splits
    found = {row["id"][0]: row.get("x") for rows in whole.splits.values() for row in rows}
    assert found == {row["id"][0]: row["x"] for row in records}


def test_bad_records_are_rejected_and_their_neighbours_survive(mill):
    good = {"n": [1], "s": [b"ok"]}
    bad = [b"\x0a\x7f", good | {"n": [b"1"]}, good | {"n": [1, 2]}, good | {"n": None}, good | {"s": [b"\xff"]}]
    outcome = run(mill, [good, *bad, good], {"n": "int64", "s": "string"})
    assert outcome.records == [good, good]
    reasons = ["bad_record", "wrong_type", "wrong_shape", "missing_value", "bad_encoding"]
    assert outcome.reasons == list(enumerate(reasons, 2))
    assert base64.b64decode(outcome.rejects[0]["row"]["record"]["base64"]) == b"\x0a\x7f"


def test_types_and_lists_read_byte_strings_as_text(mill):
    records = [{"n": [b"12"], "tags": [b"a|b"]}, {"n": [3], "tags": [b""]}, {"n": [4.0]}]
    features = {"n": "int64", "tags": {"type": "string", "shape": [-1], "optional": True}}
    outcome = run(mill, records, features, {"types": {"n": "int64"}, "lists": {"tags": "|"}})
    assert outcome.records == [{"n": [12], "tags": [b"a", b"b"]}, {"n": [3], "tags": []}, {"n": [4]}]


def test_decode_gives_frames_of_numbers(mill):
    halves = np.array([1.5, -2], "<f2").tobytes()
    records = [
        record({"h": [halves]}, {"rgb": [[bytes([0, 255])], [bytes([128, 1])]]}),
        record({"h": [b"odd"]}, {"rgb": []}),
        record({"h": [b""]}, {"rgb": []}),
    ]
    outcome = run(
        mill,
        records,
        {"h": {"type": "float32", "shape": [-1]}, "frames": "int64"},
        {"decode": {"rgb": {"quantize": [-2, 2]}, "h": {"raw": "float16"}}},
        steps=[{"derive": {"frames": "len(rgb)"}}],
        feature_lists={"rgb": {"type": "float32", "shape": [2]}},
    )
    frames = np.float32(np.array([[0, 255], [128, 1]]) * 4 / 255 + 4 / 512 - 2).tolist()
    assert outcome.records == [{"h": [1.5, -2], "frames": [2], "rgb": frames}, {"h": [], "frames": [0], "rgb": []}]
    assert outcome.reasons == [(2, "wrong_shape")]


@pytest.mark.parametrize("source", [{"decode": {"rbg": {"raw": "uint8"}}}, {"repeated": "rbg"}])
def test_a_misspelt_name_is_a_spec_error(mill, source):
    with pytest.raises(SpecError, match="did you mean 'rgb'"):
        run(mill, [{"rgb": [b"x"]}], {"rgb": "bytes"}, source)


def test_a_name_that_is_both_a_feature_and_a_feature_list(mill):
    both = record({"x": [1], "y": [2]}, {"x": [[3]]})
    assert run(mill, [both], {"y": "int64"}).records == [{"y": [2]}]
    with pytest.raises(InputError, match="'x' is both a feature and a feature list"):
        run(mill, [both], {"x": "int64"})


@pytest.mark.parametrize(("cut", "message"), [(b"", "the file is truncated"), (b"!", "CRC does not match")])
def test_damage_stops_the_build(mill, cut, message):
    path = write_records(mill.folder / "a.tfrecord", [record({"n": [i], "s": [bytes(9000)]}) for i in range(200)])
    mill.write("a.tfrecord", path.read_bytes()[:-1] + cut)
    with pytest.raises(InputError, match=rf"a\.tfrecord: record 200, byte offset \d+: .*{message}"):
        mill.build({"source": {"format": "tfrecord", "path": "a.tfrecord"}, "features": {"n": "int64"}}, "out")
    assert not (mill.folder / "out" / "CURRENT").exists()
