"""`window`, `resample` and `stratify` choose the rows that plain Python would."""

import random
from collections import Counter

import pytest

from recordmill.schemas import CheckError, SpecError
from support.direct import convert
from support.specs import HALVES, INTS, csv_source, lookup, tokenize


def series(mill, keys, rows=400, kind="int64"):
    rng = random.Random(keys)
    made = [(n, rng.randrange(keys), rng.randrange(10_000)) for n in range(rows)]
    spelled = [(n, key, f"{time:05}") for n, key, time in made]
    return made, csv_source(mill, "n,k,t", spelled, types={"t": kind})


def windows_of(rows, size, every):
    found = []
    for key in {row[1] for row in rows}:
        run = [row[0] for row in sorted(rows, key=lambda row: row[2]) if row[1] == key]
        found += [run[start : start + size] for start in range(0, len(run) - size + 1, every)]
    return sorted(found)


@pytest.mark.parametrize(("size", "every"), [(1, 1), (5, 1), (5, 2), (5, 5), (3, 7), (500, 1)])
@pytest.mark.parametrize("keys", [1, 30])
def test_windows(mill, keys, size, every):
    rows, source = series(mill, keys)
    steps = [{"window": {"by": "k", "order_by": "t", "size": size, "every": every}}]
    outcome = convert(mill, {"source": source, "steps": steps, "features": {"n": INTS, "k": "int64"}})
    expected = windows_of(rows, size, every)
    assert outcome.column("n") == expected
    covered = len({n for window in expected for n in window})
    assert (outcome.stages["steps[0] window"].filtered, outcome.statistics["train"]["source_rows"]) == (
        400 - covered,
        covered,
    )


@pytest.mark.parametrize(
    ("size", "every", "kind"), [(90, 1, "int64"), (4, 3, "string"), (3, 7, "float64"), (4, 1, None)]
)
def test_a_series_that_is_too_large_for_memory_is_taken_in_stretches(mill, tiny_pieces, size, every, kind):
    rows, source = series(mill, 1, 1500, kind or "int64")
    steps = [{"window": {"order_by": ["t"] if kind else [], "size": size, "every": every}}]
    built = mill.build({"source": source, "steps": steps, "features": {"n": INTS}}, workers=2)
    assert built.column("n") == windows_of(rows if kind else [(n, 0, n) for n, _, _ in rows], size, every)


def test_windows_stay_within_a_split(mill):
    _, source = series(mill, 30)
    spec = {"source": source, "steps": [{"window": {"by": "k", "size": 2}}], "features": {"k": "int64"}}
    train, test = ({r["k"][0] for r in rows} for rows in convert(mill, {**spec, "splits": HALVES}).splits.values())
    assert (len(train | test), train & test) == (30, set())
    with pytest.raises(SpecError, match=r"splits\.column"):
        convert(mill, {**spec, "steps": [{"window": {"size": 2}}], "splits": HALVES})


SIZES = {"a": 3000, "b": 300, "c": 12}


def labelled(mill):
    labels = [label for label, size in SIZES.items() for _ in range(size)]
    random.Random(0).shuffle(labels)
    return csv_source(mill, "n,label", list(enumerate(labels)), types={"n": "int64"})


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


@pytest.mark.parametrize("key", [None, "user"])
@pytest.mark.parametrize("column", ["label", "y"])
def test_stratify_divides_each_value_to_within_one_key(mill, key, column):
    fractions = {"train": 0.7, "validation": 0.2, "test": 0.1}
    spec = {
        "source": labelled(mill),
        "vocabularies": {"labels": {"unknown": "token"}},
        "steps": [{"derive": {"user": "n // 3"}}, lookup("label", "y", "labels")],
        "features": {"n": "int64", "label": "string"},
        "splits": {"fractions": fractions, "stratify": column, "key": key},
    }
    outcome = convert(mill, spec)
    for split, records in outcome.splits.items():
        firsts = Counter(r["label"][0] for r in records if not key or r["n"][0] % 3 == 0)
        everywhere = Counter(
            r["label"][0] for rs in outcome.splits.values() for r in rs if not key or r["n"][0] % 3 == 0
        )
        assert all(abs(firsts[label] - count * fractions[split]) <= 1 for label, count in everywhere.items())
    where = outcome.split_of("n")
    assert not key or all(where[n] == where[n - n % 3] for n in where)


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


def test_stratify_counts_the_rows_that_a_filter_leaves(mill):
    spec = {"source": labelled(mill), "steps": [{"filter": "n % 7 = 0"}], "features": {"label": "string"}}
    splits = convert(mill, spec | {"splits": {**HALVES, "stratify": "label"}}).splits
    train, test = (Counter(record["label"][0] for record in records) for records in splits.values())
    assert {train[label] - test[label] for label in train} <= {0, 1}


def test_a_split_that_is_decided_after_overlapping_windows_is_refused(mill):
    steps = [{"window": {"by": "k", "size": 2}}, {"derive": {"first": "n[1]"}}]
    spec = {"source": series(mill, 3)[1], "steps": steps, "features": {"k": "int64"}}
    with pytest.raises(SpecError, match=r"decided after steps.0. window.*`splits.key: .k.`"):
        mill.build(spec | {"splits": {**HALVES, "key": "first"}})


def test_stratify_keeps_the_fractions_when_every_value_is_rare(mill):
    source = csv_source(mill, "n,label", [(n, f"c{n}") for n in range(100)])
    splits = {"fractions": {"train": 0.8, "test": 0.2}, "stratify": "label"}
    built = mill.build({"source": source, "features": {"n": "int64"}, "splits": splits})
    assert (len(built.records()), len(built.records("test"))) == (80, 20)
