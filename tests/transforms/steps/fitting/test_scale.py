"""The `scale` step, against NumPy."""

import math

import numpy as np
import pytest

from support.fitting import FINITE, TEST, fitted, flat


@pytest.mark.parametrize(
    ("how", "offset", "spread"), [("z_score", FINITE.mean(), FINITE.std()), ("range", FINITE.min(), np.ptp(FINITE))]
)
def test_scale(mill, how, offset, spread):
    *numbers, missing, nan = flat(fitted(mill, "scale", how=how))
    assert numbers == pytest.approx([(x - offset) / spread for x in TEST[:3]], rel=1e-14)
    assert (missing, math.isnan(nan)) == (None, True)
    assert flat(fitted(mill, "scale", train=[3, 3], test=[5], how=how)) == [2]
