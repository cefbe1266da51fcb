"""`Moments` are exact, and `Ranks` are close and independent of the order of the values."""

import statistics
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from recordmill.transforms.steps.fitting import ranks
from recordmill.transforms.steps.fitting.moments import Moments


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


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_quantiles_equal_numpys(count):
    values = np.random.default_rng(count).integers(0, 20, count).astype(float)
    summary = ranks.Ranks()
    summary.add(pa.array(values), np.arange(count))
    for share in (0, 0.1, 0.5, 0.99, 1):
        assert summary.quantile(share) == np.quantile(values, share, method="midpoint")
