"""Encoding a batch: the checks on timestamps, and the size of batches with very wide values."""

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import SpecError
from support.direct import batch_sizes, convert, plan_of
from support.specs import csv_source, python_step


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
    monkeypatch.setattr("recordmill.transforms.rows.duckdb_queries._CHUNK_ROWS", 64)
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
