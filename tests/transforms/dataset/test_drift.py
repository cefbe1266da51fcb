"""Drift computed from statistics, against the exact distance between the values."""

import numpy as np
import pytest

from recordmill.schemas.statistics import FeatureStatistics, Frequency
from recordmill.transforms.dataset.drift import FeatureProfile, measure_drift
from recordmill.transforms.stats.numbers import NumberSummary


def profile_of(values):
    """Return the statistics of the values, as two uneven splits."""
    splits = []
    for split in np.split(values, [len(values) * 9 // 10]):
        summary = NumberSummary(4096)
        summary.add(split, 0)
        splits.append(FeatureStatistics(count=len(split), missing=0, **summary.describe()))
    return FeatureProfile(splits, categorical=False)


@pytest.mark.parametrize("shift", [0, 0.3, 1, 9])
@pytest.mark.parametrize("kind", ["normal", "skewed", "stars", "counts"])
def test_drift_is_close_to_kolmogorov_smirnov_and_never_above_it(kind, shift):
    random = np.random.default_rng(7)
    shape = {
        "normal": lambda x: x,
        "skewed": lambda x: np.exp(3 * x),
        "stars": lambda x: np.round(x * 2) / 2,
        "counts": lambda x: np.exp(2 * x).astype(np.int64),
    }[kind]
    old, new = shape(random.normal(0, 1, 3000)), shape(random.normal(shift, 1, 2000))
    points = np.concatenate([old, new])
    exact = np.abs(np.subtract(*(np.searchsorted(np.sort(x), points, "right") / len(x) for x in (old, new)))).max()
    assert exact - 0.1 <= measure_drift(profile_of(old), profile_of(new)).distance <= exact + 1e-9


def test_drift_sees_missing_values_but_not_a_reordering_of_rare_ones():
    def strings(common, missing=0):
        commonest = [Frequency(value=value, count=10) for value in common]
        return FeatureProfile([FeatureStatistics(count=1000, missing=missing, values=1000, commonest=commonest)], True)

    assert measure_drift(strings("abc"), strings("xyz")).distance == 0
    assert str(measure_drift(strings("abc"), strings("abc", 1000))).endswith("lack it went from 0.0% to 50.0%")
