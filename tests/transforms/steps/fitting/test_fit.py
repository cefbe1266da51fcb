"""What the fitted steps share: lists, passes, splits, and having nothing to fit on."""

import math

import numpy as np
import pytest

from recordmill.schemas import CheckError, SpecError
from support.direct import convert, plan_of
from support.fitting import EXACT, fitted
from support.specs import HALVES, csv_source, lookup


def table_spec(mill, **more):
    rows = [(n % 2, n % 17 if n % 5 else "", n * n % 31, f"c{n % 7}") for n in range(300)]
    each = [
        {"fill": {"from": "$column", "with": "median"}},
        {"derive": {"$column": "log1p($column)"}},
        {"scale": {"from": "$column", "how": "z_score"}},
    ]
    return {
        "source": csv_source(mill, "label,I1,I2,C", rows),
        "vocabularies": {"C": {"unknown": {"buckets": 2}}},
        "steps": [{"each": {"column": "I1..I2", "steps": each}}, lookup("C", "C", "C")],
        "features": {"label": "int64", "I1..I2": {"raw": "float64"}, "C": "int64"},
        "splits": HALVES,
        **more,
    }


def test_lists_are_fitted_whole_or_by_position(mill):
    train, feature = np.random.default_rng(0).normal([0, 10, -3], [1, 5, 2], (50, 3)), {**EXACT, "shape": [-1]}
    options = {"feature": feature, "train": train.tolist(), "test": [[1.0, 2.0, 3.0], [4.0]]}
    whole, apart = (fitted(mill, "scale", how="z_score", elementwise=each, **options) for each in (False, True))
    assert whole[0] == pytest.approx((np.arange(1, 4) - train.mean()) / train.std())
    assert apart[0] == pytest.approx((np.arange(1, 4) - train.mean(axis=0)) / train.std(axis=0))
    assert apart[1] == pytest.approx([(4 - train[:, 0].mean()) / train[:, 0].std()])
    options["test"] = [[None, 2.0, None], [0.0] * 4]
    filled = fitted(mill, "fill", elementwise=True, **{"with": "median"}, **options)
    assert filled == [[np.median(train[:, 0]), 2, np.median(train[:, 2])]], "the longer list is rejected"


@pytest.mark.parametrize("train", [[], [None, math.nan]])
def test_a_fit_on_nothing_is_an_error(mill, train):
    with pytest.raises(CheckError, match=r"line 1: steps.0..scale: 'x' has no finite value in the split train"):
        fitted(mill, "scale", train=train, how="range")


def test_a_fit_on_text_shows_a_value_that_is_no_number(mill):
    steps = [{"scale": {"from": "city", "how": "range"}}]
    with pytest.raises(CheckError, match=r"has no finite value in the split train to fit on; .*'Oslo'"):
        convert(mill, {"source": csv_source(mill, "city", [["Oslo"]]), "steps": steps, "features": {"city": "float32"}})


@pytest.mark.parametrize("max_rejected", [0, "1%"])
def test_independent_fits_share_a_pass(mill, max_rejected):
    passes = plan_of(mill, table_spec(mill, checks={"max_rejected": max_rejected})).passes
    assert [len(each.makes) for each in passes] == [3, 2, 0]


def test_fits_give_the_same_bytes_however_the_work_is_divided(mill, request):
    spec = table_spec(mill)
    spec["steps"] += [{"fill": {"from": "label", "with": "commonest"}}, {"bucketize": {"from": "I2", "buckets": 5}}]
    whole = mill.build(spec)
    request.getfixturevalue("tiny_pieces")
    assert mill.build(spec, workers=3).content() == whole.content()


@pytest.mark.parametrize("to", ["I2", "scaled"])
def test_a_split_uses_a_column_from_before_its_fit(mill, to):
    spec = table_spec(mill, features={"n": "int64"}, vocabularies={})
    plain = [{"derive": {"n": "I2"}}]
    scaled = [*plain, {"scale": {"from": "I2", "to": to, "how": "range"}}, {"derive": {to: f"{to} * 2"}}]
    before, after = (
        convert(mill, {**spec, "steps": steps, "splits": {**HALVES, "key": key}}).split_of("n")
        for steps, key in ((plain, "I2"), (scaled, to))
    )
    assert before == after
    with pytest.raises(SpecError, match="scale would be fitted on held-out rows"):
        convert(mill, {**spec, "steps": [*scaled, {"derive": {"k": to + " > 1"}}], "splits": {**HALVES, "key": "k"}})


def test_a_filter_on_a_fitted_value_counts_for_later_fits(mill):
    source = csv_source(mill, "x", [[1], [2], [3], [1000]])
    steps = [
        {"scale": {"from": "x", "to": "z", "how": "z_score"}},
        {"filter": "z < 1"},
        {"scale": {"from": "x", "how": "range"}},
    ]
    assert convert(mill, {"source": source, "steps": steps, "features": {"x": "float32"}}).values("x") == [0, 0.5, 1]


@pytest.mark.parametrize(
    ("row", "message"), [("1,word", "1 of 1 rows were rejected"), (",2", r"steps.2..fill: 'x' has no finite value")]
)
def test_a_fit_on_nothing_that_another_fit_needs_fails_for_its_true_cause(mill, row, message):
    mill.write("in.csv", f"x,text\n{row}\n")
    spec = {
        "source": {"format": "csv", "path": "in.csv", "types": {"x": "float64"}},
        "steps": [
            {"derive": {"n": "text::INT"}},
            {"fill": {"from": "n", "with": "mean"}},
            {"fill": {"from": "x", "with": "mean"}},
            {"bucketize": {"from": "x", "buckets": 2}},
            {"scale": {"from": "x", "how": "range"}},
            {"resample": {"by": "text", "shares": {row.split(",")[1]: 1}}},
        ],
        "features": {"n": "float32", "x": "float32"},
    }
    with pytest.raises(CheckError, match=message):
        mill.build(spec)
