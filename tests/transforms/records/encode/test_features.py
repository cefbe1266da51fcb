"""Fitting columns to features: types, shapes, defaults, NaN and infinities."""

import math

import numpy as np
import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import InputError, SpecError
from support.direct import convert
from support.specs import csv_source, jsonl_source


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
