"""The `resample` step."""

from collections import Counter

import pytest

from recordmill.schemas import CheckError
from support.direct import convert
from support.specs import HALVES, lookup, tokenize
from support.steps import SIZES, labelled


def resampled(mill, before=(), after=(), more=None, **options):
    steps = [*before, {"resample": {"by": "label", **options}}, *after]
    spec = {"source": labelled(mill), "steps": steps, "features": {"n": "int64", "label": "string"}}
    return convert(mill, spec | (more or {}))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"shares": "equal"}, [12, 12, 12]),
        ({"shares": "equal", "total": 3000}, [1000, 1000, 1000]),
        ({"shares": {"a": 0.75, "b": 0.25, "c": 0}}, [900, 300, 0]),
        ({"shares": {"temperature": 2}}, [189.7, 60, 12]),
        ({"shares": {"temperature": 1}}, [3000, 300, 12]),
    ],
)
def test_resample(mill, options, expected):
    outcome = resampled(mill, **options)
    rows = Counter(zip(outcome.values("label"), outcome.values("n"), strict=True))
    for label, count in zip(SIZES, expected, strict=True):
        repeats = [times for (each, _), times in rows.items() if each == label]
        assert abs(sum(repeats) - count) <= max(1, count / 100)
        repeats += [0] * (SIZES[label] - len(repeats))
        assert max(repeats) - min(repeats) <= 1


def test_resample_by_weight_leaves_other_splits_alone(mill):
    more = {"splits": {"fractions": {"train": 0.9, "test": 0.1}}}
    outcome = resampled(mill, more=more, shares={"a": 0.5, "b": 0.4, "c": 0.1}, weight="n % 10", total=20_000)
    weights = Counter()
    for label, n in zip(outcome.values("label"), outcome.values("n"), strict=True):
        weights[label] += n % 10
    assert weights == pytest.approx({"a": 10_000, "b": 8000, "c": 2000}, rel=0.01)
    plain = convert(mill, {"source": labelled(mill), "features": {"n": "int64", "label": "string"}, **more})
    assert outcome.splits["test"] == plain.splits["test"]


def test_later_fits_count_the_repeats(mill):
    more = {"vocabularies": {"labels": {}, "words": {"tokenizer": "words"}}}
    before, after = [lookup("label", "y", "labels")], [tokenize("label", "ids", "words")]
    outcome = resampled(mill, before, after, more, by="y", shares={"0": 0.1, "1": 0.3, "2": 0.6}, total=100)
    assert (outcome.tokens("words")[2:], outcome.vocabularies["words"].counts[2:].tolist()) == (
        list("cba"),
        [60, 30, 10],
    )


@pytest.mark.parametrize(
    ("shares", "message"),
    [({"a": 0.5, "b": 0.5}, "unknown value 'c'"), ({"a": 1, "b": 0, "c": 0, "d": 0}, "lists 'd'")],
)
def test_shares_must_list_the_values_that_occur(mill, shares, message):
    with pytest.raises(CheckError, match=message):
        resampled(mill, shares=shares)


def test_sampling_gives_the_same_bytes_however_the_work_is_divided(mill, request):
    spec = {
        "source": labelled(mill),
        "steps": [
            {"filter": "n < 600"},
            {"resample": {"by": "label", "shares": "equal", "weight": "n / 7", "total": 9e3}},
        ],
        "features": {"n": "int64", "split": {"type": "string", "from": "_split"}},
        "splits": {**HALVES, "stratify": "label"},
    }
    whole = mill.build(spec)
    assert {value for [value] in whole.column("split", "test")} == {b"test"}
    request.getfixturevalue("tiny_pieces")
    assert mill.build(spec, workers=3).content() == whole.content()
