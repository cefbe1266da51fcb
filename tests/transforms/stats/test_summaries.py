"""Summaries against NumPy and `Counter`."""

import math
import pickle
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from recordmill.schemas.statistics import QUANTILES, Distribution
from recordmill.transforms.kernels.arrays import BINARY, STRING
from recordmill.transforms.stats.numbers import NumberSummary
from recordmill.transforms.stats.strings import StringSummary


def summarise(values, order=range(6), capacity=4096):
    """Six batches, added by two workers whose summaries are pickled and merged."""
    workers = [NumberSummary(capacity), NumberSummary(capacity)]
    batches = np.array_split(values, 6)
    for turn, index in enumerate(order):
        workers[turn < 2].add(batches[index], index)
    workers[0].merge(pickle.loads(pickle.dumps(workers[1])))
    return Distribution(**workers[0].describe())


RNG = np.random.default_rng(0)
FEW = {
    "labels": RNG.integers(-2, 5, 5000),
    "timestamps": 1_700_000_000 + RNG.integers(0, 3000, 5000),
    "extremes": np.array([-(2**63), 2**63 - 1, 0, 9007199254740993] * 3),
    "float32": RNG.normal(41.9, 0.01, 3000).astype(np.float32),
    "one value": np.full(7, 2.5),
}


@pytest.mark.parametrize("values", FEW.values(), ids=FEW)
def test_few_distinct_numbers_are_exact(values):
    found = summarise(values)
    wide = values.astype(np.float64)
    assert (found.values, found.min, found.max, found.approximate) == (len(values), values.min(), values.max(), [])
    assert (found.distinct, found.zeros) == (len(set(values.tolist())), (values == 0).sum())
    assert found.mean == pytest.approx(wide.mean(), abs=1e-12 * abs(wide).max())
    assert found.deviation == pytest.approx(wide.std(), rel=1e-9)
    ordered = sorted(values.tolist())
    assert list(found.quantiles.values()) == [ordered[math.ceil(round(q * len(values), 6)) - 1] for q in QUANTILES]
    assert found.histogram.counts == np.histogram(wide, found.histogram.edges)[0].tolist()


@pytest.mark.parametrize("values", [RNG.lognormal(0, 2, 200_000).astype(np.float32), RNG.integers(0, 50_000, 200_000)])
def test_many_distinct_numbers_are_estimated_whatever_the_order(values):
    found = summarise(values)
    assert found == summarise(values, [4, 1, 5, 0, 3, 2])
    assert {"distinct", "quantiles", "histogram"} <= set(found.approximate)
    assert found.distinct == pytest.approx(len(np.unique(values)), rel=0.05)
    assert [(values <= value).mean() for value in found.quantiles.values()] == pytest.approx(QUANTILES, abs=0.015)
    assert sum(found.histogram.counts) == len(values)
    assert found.deviation == pytest.approx(values.astype(np.float64).std(), rel=1e-9)


def test_nan_and_infinities_are_counted_apart():
    found = summarise(np.array([math.nan, math.inf, -math.inf, math.inf, 1e308, -1e308, 0.0, -0.0]))
    assert (found.nan, found.positive_infinity, found.negative_infinity, found.values) == (1, 2, 1, 8)
    assert (found.min, found.max, found.mean, found.distinct) == (-1e308, 1e308, 0, 3)
    assert found.deviation == pytest.approx(1e308 / math.sqrt(2))
    assert summarise(np.array([math.nan], np.float32)).mean is None


def test_counters_hold_more_than_32_bits():
    numbers, strings = NumberSummary(64), StringSummary(64)
    numbers.add(np.array([1, 3]), 0)
    strings.add(pa.array(["a"], STRING))
    for summary in (numbers, strings):
        for _ in range(40):
            summary.merge(pickle.loads(pickle.dumps(summary)))
    found = numbers.describe()
    assert (found["values"], found["mean"], found["histogram"].counts) == (2**41, 2, [2**40, 0, 2**40])
    assert strings.describe()["commonest"][0].count == 2**40


@pytest.mark.parametrize(("capacity", "approximate"), [(4096, []), (256, ["distinct", "commonest"])])
def test_commonest_strings(capacity, approximate):
    rng = random.Random(1)
    words = [f"w{int(rng.paretovariate(0.15))}" for _ in range(40_000)]
    workers = [StringSummary(capacity), StringSummary(capacity)]
    for start in range(0, len(words), 5000):
        workers[start % 2000 == 0].add(pa.array(words[start : start + 5000], STRING))
    workers[0].merge(pickle.loads(pickle.dumps(workers[1])))
    found = Distribution(**workers[0].describe())
    assert [(common.value, common.count) for common in found.commonest[:5]] == Counter(words).most_common(5)
    assert found.approximate == approximate
    assert found.distinct == pytest.approx(len(set(words)), rel=0.2 if approximate else 0)


def test_bytes_are_sized_but_not_shown():
    summary = StringSummary(64)
    summary.add(pa.array([b"\xff", b"\xff", b"abcd"], BINARY))
    assert summary.describe() == {"values": 3, "mean_bytes": 2, "distinct": 2, "approximate": []}
