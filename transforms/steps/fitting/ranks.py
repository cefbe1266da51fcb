"""Quantiles: exact if there are few distinct numbers, and otherwise from a sample.

The sample is the values with the lowest random draws. A draw depends only on the seed and the row's position, so the
result does not depend on which worker saw which rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, numbers_of
from recordmill.transforms.steps.fitting.boundaries import boundaries_of

EXACT_VALUES = 262_144
SAMPLE_SIZE = 393_216
"""The chance that any rank in a sample of this size is off by 0.5% is below one in a hundred million."""

Numbers = NDArray[np.float64]


class Ranks:
    """A summary of finite numbers: a count of each while few are distinct, and a sample.

    Incremental datasets store pickles of this class, so its name and its attributes' names must stay.
    """

    needs_draws = True

    def __init__(self) -> None:
        self.count = 0
        self._counted: list[tuple[Numbers, Indices]] | None = []
        self._sampled: list[tuple[Numbers, Indices]] = []
        self._highest_draw = np.iinfo(np.int64).max

    def __getstate__(self) -> dict[str, Any]:
        if self._sampled:
            self._compact()
        return vars(self)

    @property
    def nbytes(self) -> int:
        return sum(2 * values.nbytes for values, _ in (*(self._counted or ()), *self._sampled))

    @property
    def is_exact(self) -> bool:
        self._compact()
        return self._counted is not None or self.count <= SAMPLE_SIZE

    def add(self, values: pa.Array, draws: Indices | None) -> None:
        assert draws is not None
        numbers = numbers_of(values, np.float64)
        self.count += len(numbers)
        if self._counted is not None:
            self._counted.append(np.unique(numbers, return_counts=True))
        low = draws <= self._highest_draw
        self._sampled.append((numbers[low], draws[low]))
        self._compact_if_large()

    def merge(self, other: "Ranks") -> None:
        self.count += other.count
        self._counted = None if self._counted is None or other._counted is None else self._counted + other._counted
        self._sampled += other._sampled
        self._compact_if_large()

    def quantile(self, share: float) -> float:
        """Return the value below which this share of the values lie. Between two values, it is their midpoint."""
        values, totals = self._sorted()
        rank = (int(totals[-1]) - 1) * share
        low, high = values[np.searchsorted(totals, [math.floor(rank), math.ceil(rank)], side="right")].tolist()
        middle = (low + high) / 2
        return middle if np.isfinite(middle) else low / 2 + high / 2

    def boundaries(self, buckets: int) -> list[float]:
        return boundaries_of(*self._sorted(), buckets)

    def _sorted(self) -> tuple[Numbers, Indices]:
        """Return the distinct values, sorted, and their cumulative counts."""
        self._compact()
        values, counts = self._counted[0] if self._counted else np.unique(self._sampled[0][0], return_counts=True)
        return values, np.cumsum(counts)

    def _compact_if_large(self) -> None:
        counted, sampled = (sum(len(values) for values, _ in held or ()) for held in (self._counted, self._sampled))
        if counted > 2 * EXACT_VALUES or sampled > 3 * SAMPLE_SIZE // 2:
            self._compact()

    def _compact(self) -> None:
        if self._counted:
            values, counts = _concatenate(self._counted)
            order = np.argsort(values, kind="stable")
            distinct, starts = np.unique(values[order], return_index=True)
            is_small = len(distinct) <= EXACT_VALUES
            self._counted = [(distinct, np.add.reduceat(counts[order], starts))] if is_small else None
        values, draws = _concatenate(self._sampled)
        if len(draws) > SAMPLE_SIZE:
            self._highest_draw = int(np.partition(draws, SAMPLE_SIZE - 1)[SAMPLE_SIZE - 1])
            low = draws <= self._highest_draw
            values, draws = values[low], draws[low]
        self._sampled = [(values, draws)]


def _concatenate(pairs: Sequence[tuple[Numbers, Indices]]) -> tuple[Numbers, Indices]:
    return np.concatenate([values for values, _ in pairs]), np.concatenate([others for _, others in pairs])
