"""The fitted steps agree with NumPy and TensorFlow, and their values do not depend on how the rows were divided."""

import math
import random
import statistics
from collections import Counter
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from recordmill.loaders import open_dataset
from recordmill.schemas import CheckError, SpecError
from recordmill.transforms.steps.fitting import ranks
from recordmill.transforms.steps.fitting.moments import Moments
from support.direct import convert, plan_of
from support.specs import HALVES, INTS, csv_source, jsonl_source, lookup, tokenize

EXACT = {"raw": "float64", "optional": True, "finite": False}
rng = random.Random(0)
TRAIN = [round(rng.lognormvariate(0, 1), 1) for _ in range(200)] + [None, math.nan, math.inf]
TEST = [-5.0, 1.0, 100.0, None, math.nan]
FINITE = np.array(TRAIN[:200])


def fitted(mill, step, feature=EXACT, train=TRAIN, test=TEST, **options):
    """Return what a step makes of the test split's column."""
    for name, values in (("train", train), ("test", test)):
        jsonl_source(mill, [{"n": n, "x": x} for n, x in enumerate(values)], f"{name}.jsonl")
    source = {"format": "jsonl", "path": {"test": "test.jsonl", "train": "train.jsonl"}}
    spec = {"source": source, "steps": [{step: {"from": "x", **options}}], "features": {"n": "int64", "x": feature}}
    found = [record.get("x") for record in convert(mill, spec).splits["test"]]
    return [values and (np.frombuffer(values[0]).tolist() if "raw" in feature else values) for values in found]


def flat(found):
    return [values and values[0] for values in found]


@pytest.mark.parametrize(
    ("how", "value"),
    [("mean", FINITE.mean()), ("median", np.median(FINITE)), ("commonest", min(statistics.multimode(FINITE)))],
)
def test_fill(mill, how, value):
    assert flat(fitted(mill, "fill", **{"with": how})) == pytest.approx([-5, 1, 100, value, value], rel=1e-14)


def test_fill_with_the_commonest_text_takes_the_least_of_a_tie(mill):
    found = fitted(mill, "fill", {"type": "string"}, [*"bbaac", None], ["z", None], **{"with": "commonest"})
    assert flat(found) == [b"z", b"a"]


def test_fill_takes_empty_text_for_missing(mill):
    source = csv_source(mill, "n,city", enumerate(["Oslo", "", "", "", "Oslo", "Rome"]))
    steps = [{"fill": {"from": "city", "with": "commonest"}}]
    built = mill.build({"source": source, "steps": steps, "features": {"city": "string"}})
    assert (built.column("city"), built.manifest["warnings"]) == ([[b"Oslo"]] * 5 + [[b"Rome"]], [])
    assert open_dataset(built.dataset).transform([{"city": ""}, {"city": None}]) == [{"city": "Oslo"}] * 2


@pytest.mark.parametrize(
    ("how", "offset", "spread"), [("z_score", FINITE.mean(), FINITE.std()), ("range", FINITE.min(), np.ptp(FINITE))]
)
def test_scale(mill, how, offset, spread):
    *numbers, missing, nan = flat(fitted(mill, "scale", how=how))
    assert numbers == pytest.approx([(x - offset) / spread for x in TEST[:3]], rel=1e-14)
    assert (missing, math.isnan(nan)) == (None, True)
    assert flat(fitted(mill, "scale", train=[3, 3], test=[5], how=how)) == [2]


@pytest.mark.parametrize("buckets", [2, 7])
def test_bucketize(mill, buckets):
    boundaries = np.unique([np.sort(FINITE)[i * 200 // buckets] for i in range(1, buckets)])
    found = fitted(mill, "bucketize", {"type": "int64", "optional": True}, test=TRAIN, buckets=buckets)
    assert flat(found) == [np.searchsorted(boundaries, x, side="right") for x in FINITE] + [None, None, buckets - 1]


def test_a_frequent_value_has_a_bucket_of_its_own(mill):
    steps = [{"bucketize": {"from": "x", "buckets": 4}}]
    source = csv_source(mill, "x", [[0]] * 9 + [[5], [900]])
    built = mill.build({"source": source, "steps": steps, "features": {"x": "int64"}})
    assert built.column("x") == [[0]] * 9 + [[1], [2]]
    assert open_dataset(built.dataset).transform({"x": 0.001}) == {"x": 1}


def test_the_other_values_share_the_remaining_buckets(mill):
    train = [*range(-10, 0), *[0] * 200, *range(1, 31)]
    found = flat(fitted(mill, "bucketize", {"type": "int64"}, train, train, buckets=5))
    assert np.bincount(found).tolist() == [10, 200, 10, 10, 10]


@pytest.mark.parametrize("seed", range(100))
def test_boundaries_of_repeated_values(seed):
    generator = np.random.default_rng(seed)
    numbers = np.sort(generator.zipf(generator.uniform(1.05, 3), generator.integers(1, 300)) * 7 % 101 - 50.0)
    buckets, ranked = int(generator.integers(2, 30)), ranks.Ranks()
    ranked.add(pa.array(numbers), generator.integers(2**63, size=len(numbers)))
    boundaries = ranked.boundaries(buckets)
    found = np.searchsorted(boundaries, numbers, side="right")
    assert len(boundaries) < buckets and set(found) == set(range(len(boundaries) + 1)), "no bucket is empty"
    quantiles = Counter(numbers[np.arange(buckets) * len(numbers) // buckets])
    for value in (value for value, count in quantiles.items() if count > 1):
        assert set(numbers[found == found[numbers == value][0]]) == {value}
    if len(quantiles) == buckets:
        assert boundaries == list(quantiles)[1:]


def test_given_boundaries_need_no_pass(mill):
    assert flat(fitted(mill, "bucketize", {"type": "int64", "default": -1}, boundaries=[0, 1])) == [0, 2, 2, -1, -1]
    assert len(plan_of(mill, (mill.folder / "spec.yaml").read_text()).passes) == 1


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


@pytest.mark.parametrize("seed", range(5))
def test_moments_are_exact(seed):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=300) * 10.0 ** generator.integers(-320, [0, 20, 150, 300, 307][seed], 300) + seed
    total = Moments()
    for part in np.array_split(values, 7):
        moments = Moments()
        moments.add(pa.array(part), None)
        total.merge(moments)
    exact = list(map(Fraction, values))
    assert (total.mean(), total.deviation()) == (float(sum(exact) / 300), statistics.pstdev(exact))


def test_many_different_values_are_ranked_closely_and_alike_in_any_order():
    generator = np.random.default_rng(0)
    values, draws = generator.lognormal(size=900_000), generator.integers(-(2**63), 2**63, 900_000)
    found = []
    for parts in (3, 11):
        total = ranks.Ranks()
        for rows in np.array_split(generator.permutation(len(values)), parts):
            part = ranks.Ranks()
            part.add(pa.array(values[rows]), draws[rows])
            total.merge(part)
        found.append((total.boundaries(100), total.is_exact))
    assert found[0] == found[1] == (found[0][0], False)
    assert np.abs(np.searchsorted(np.sort(values), found[0][0]) / len(values) - np.arange(1, 100) / 100).max() < 0.005


def test_hash_and_unknown_buckets_are_tensorflows(mill):
    import tensorflow as tf

    words = ["a", "b", "", "é" * 40, "zebra"]
    source = jsonl_source(mill, [{"word": word, "n": -n, "text": f"a {word} c"} for n, word in enumerate(words)])
    vocabulary = {"tokens": ["b", "a"], "unknown": {"buckets": 50}, "tokenizer": "whitespace"}
    steps = [lookup("word", "id", "v"), tokenize("text", "ids", "v"), {"derive": {"size": "vocabulary_size('v')"}}]
    steps += [{"hash": {"from": name, "buckets": 1000}} for name in ("word", "n")]
    features = {**dict.fromkeys(["word", "n", "id", "size"], "int64"), "ids": INTS}
    outcome = convert(mill, {"source": source, "vocabularies": {"v": vocabulary}, "steps": steps, "features": features})
    table = tf.lookup.StaticVocabularyTable(
        tf.lookup.KeyValueTensorInitializer(["b", "a"], tf.constant([0, 1], tf.int64)), 50
    )
    assert outcome.values("word") == tf.strings.to_hash_bucket_fast(words, 1000).numpy().tolist()
    assert outcome.values("n") == tf.strings.to_hash_bucket_fast([str(-n) for n in range(5)], 1000).numpy().tolist()
    assert outcome.values("id") == table.lookup(tf.constant(words)).numpy().tolist()
    assert outcome.column("ids")[4] == table.lookup(tf.constant(["a", "zebra", "c"])).numpy().tolist()
    assert outcome.values("size") == [52] * 5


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
