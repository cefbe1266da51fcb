"""NaN, infinities and timestamps as features, and the size of batches whose values are far wider than their source."""

import math

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import InputError, SpecError
from support.direct import batch_sizes, convert, plan_of
from support.specs import csv_source, jsonl_source, python_step

FLOATS = {"type": "float32", "shape": [-1]}


def test_nan_is_missing_and_an_infinity_rejects_its_row(mill):
    rows = [(1, 2, 1), (0, 0, 1), (1, 0, 1), (2, 1, "NaN"), (2, 1, "-inf")]
    spec = {
        "source": csv_source(mill, "a,b,x", rows, types={"a": "float64", "b": "float64"}),
        "steps": [{"derive": {"ratio": "a / b"}}],
        "features": {"ratio": "float32", "x": {"type": "float32", "default": 0}},
        "checks": {"max_rejected": 3},
    }
    built = mill.build(spec)
    assert built.records() == [{"ratio": [0.5], "x": [1]}, {"ratio": [2], "x": [0]}]
    reasons = [(reject["line"], reject["reason"]) for reject in built.rejects]
    assert reasons == [(3, "missing_value"), (4, "not_finite"), (6, "not_finite")]
    dataset = open_dataset(built.dataset)
    assert dataset.transform({"a": 1, "b": 1, "x": math.nan}) == {"ratio": 1, "x": 0}
    with pytest.raises(InputError, match="ratio: inf is not finite"):
        dataset.transform({"a": 1, "b": 0, "x": 0})


@pytest.mark.parametrize(
    ("value", "feature", "expected"),
    [
        (math.nan, {"type": "float32", "optional": True}, None),
        (math.nan, {"type": "float32", "default": "nan"}, [math.nan]),
        (math.nan, {"type": "string", "default": "none"}, [b"none"]),
        (math.nan, {"raw": "float16", "default": 2}, [np.float16(2).tobytes()]),
        (math.nan, {"quantize": [0, 1], "default": 1}, [b"\xff"]),
        ("nan", {"type": "float32", "default": 2}, [2]),
        ([1.5, math.nan], {**FLOATS, "default": 2}, [1.5, 2]),
        ([1.5, math.nan], {**FLOATS, "default": "nan"}, [1.5, math.nan]),
        ([[1.5], [math.nan]], {"type": "float32", "shape": [2, 1], "default": 2}, [1.5, 2]),
        ([-math.inf, math.nan], {**FLOATS, "finite": False}, [-math.inf, math.nan]),
        (None, {"type": "float32", "default": "inf"}, [math.inf]),
    ],
)
def test_what_is_stored(mill, value, feature, expected):
    outcome = convert(mill, {"source": jsonl_source(mill, [{"x": value}]), "features": {"x": feature}})
    np.testing.assert_equal(outcome.column("x"), [expected])


@pytest.mark.parametrize(
    ("section", "value", "feature", "reason"),
    [
        ("features", [1.5, math.nan], {**FLOATS, "optional": True}, "missing_value"),
        ("features", [1.5, math.inf], {**FLOATS, "default": "nan"}, "not_finite"),
        ("features", [math.inf], {"quantize": [0, 1], "shape": [-1]}, "not_finite"),
        ("features", [math.inf], {"raw": "float64", "shape": [-1]}, "not_finite"),
        ("feature_lists", [1.5, math.nan], "float32", "missing_value"),
        ("feature_lists", [1.5, -math.inf], "float32", "not_finite"),
    ],
)
def test_what_is_rejected(mill, section, value, feature, reason):
    source = jsonl_source(mill, [{"x": [0.5]}, {"x": value}, {"x": [0.5]}])
    outcome = convert(mill, {"source": source, section: {"x": feature}})
    assert (outcome.reasons, len(outcome.records)) == ([(2, reason)], 2)


@pytest.mark.parametrize("feature", ["float32", {"raw": "float32"}])
@pytest.mark.parametrize("after_function", [False, True])
def test_a_timestamp_is_refused_as_float32(mill, feature, after_function):
    source = csv_source(mill, "t", [["2024-01-01T00:00:01"]], types={"t": "timestamp"})
    steps = [python_step(mill, "return batch")] if after_function else []
    with pytest.raises(SpecError, match=r"features.t: float32 would round .* `type: int64`"):
        mill.build({"source": source, "steps": steps, "features": {"t": feature}})


def test_a_timestamp_fits_wider_types_and_a_duration_fits_float32(mill):
    source = csv_source(mill, "t", [["2024-01-01T00:00:01.5"]], types={"t": "timestamp"})
    features = {"t": "int64", "exact": {"from": "t", "raw": "float64"}, "age": "float32"}
    steps = [{"derive": {"age": "epoch(t - TIMESTAMP '2024-01-01')"}}]
    [record] = convert(mill, {"source": source, "steps": steps, "features": features}).records
    assert record == {"t": [1704067201], "exact": [np.float64(1704067201.5).tobytes()], "age": [1.5]}


@pytest.mark.parametrize(
    ("expression", "feature", "expected"),
    [
        ("multi_hot([n % 50], 50)", {"type": "int64", "shape": [50]}, lambda n: [n % 50 == at for at in range(50)]),
        ("range(if(n < 20, 0, 50))", {"type": "int64", "shape": [-1]}, lambda n: list(range(50 * (n >= 20)))),
        ("repeat('x', 400) || n", "string", lambda n: [b"x" * 400 + b"%d" % n]),
        ("if(n < 0, [n], NULL)", {"type": "int64", "shape": [50], "default": 3}, lambda n: [3] * 50),
    ],
)
def test_wide_values_come_in_batches_of_a_bounded_size(mill, monkeypatch, expression, feature, expected):
    monkeypatch.setattr("recordmill.transforms.rows.batch.BATCH_BYTES", 20_000)
    monkeypatch.setattr("recordmill.transforms.rows.duck._CHUNK_ROWS", 64)
    spec = {
        "source": csv_source(mill, "n", [[n] for n in range(2000)], types={"n": "int64"}),
        "steps": [{"derive": {"x": expression, "m": "n + 1"}}],
        "features": {"x": feature, "m": "int64"},
    }
    assert max(batch_sizes(plan_of(mill, spec))) <= 200
    assert convert(mill, spec).records == [{"x": expected(n), "m": [n + 1]} for n in range(2000)]


def test_a_version_is_served_even_if_a_build_would_now_refuse_its_spec(mill):
    source = csv_source(mill, "t,n", [["2024-01-01", 1]], types={"t": "timestamp", "n": "int64"})
    steps = [{"derive": {"first": "[n][1]", "drawn": "hash(n) * 0"}}]
    features = {"t": {"raw": "float64"}, "first": {"type": "int64", "default": -1}, "drawn": "int64"}
    built = mill.build({"source": source, "steps": steps, "features": features})
    for path in (built.folder / "spec.yaml", built.folder / "manifest.json"):
        text = path.read_text().replace("[n][1]", "[n][0]").replace("hash(n)", "hash(_seed + n)")
        path.write_text(text.replace("float64", "float32"))
    assert open_dataset(built.dataset).transform({"t": "2024-01-01", "n": 1}) == {
        "t": 1704067200,
        "first": -1,
        "drawn": 0,
    }
