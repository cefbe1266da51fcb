"""The `bucketize` step and its boundaries."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from recordmill.loaders import open_dataset
from recordmill.transforms.steps.fitting import ranks
from support.direct import plan_of
from support.fitting import FINITE, TRAIN, fitted, flat
from support.specs import csv_source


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
