"""A mergeable summary of numbers."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.schemas.statistics import QUANTILES, Frequency, Histogram
from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.jit import Doubles, Floats, Ints, OutInts, inline, kernel
from recordmill.transforms.stats.sketches import DistinctKeys, StoredSample, ValueSample

COMMONEST = 20
"""How many of the most frequent values are listed."""
_BINS, _UNIT_BINS = 20, 64
_CHUNK = 1 << 18
_STORED_RANKS = 1024
"""A shrunk summary keeps the values at this many evenly spaced ranks, unless it knows all its values."""


class NumberSummary:
    """Counts, moments and sketches of numbers. Sums are fractions, so the order of merging cannot change them."""

    def __init__(self, capacity: int) -> None:
        self.finite = self.zeros = self.nan = self.positive_infinity = self.negative_infinity = 0
        self.low: int | float = math.inf
        self.high: int | float = -math.inf
        self.total = self.squares = Fraction(0)
        self.distinct: Any = DistinctKeys(capacity)
        self.sample: Any = ValueSample(4 * capacity)

    def add(self, values: NDArray[Any], seed: int) -> None:
        """Add int64, float32 or float64 values. `seed` must differ between calls, but not between builds."""
        if not len(values):
            return
        low, high = values.min().item(), values.max().item()
        if not (math.isfinite(low) and math.isfinite(high)):
            self.nan += int(np.isnan(values).sum())
            self.positive_infinity += int(np.isposinf(values).sum())
            self.negative_infinity += int(np.isneginf(values).sum())
            self.add(values[np.isfinite(values)], seed)
            return
        self.finite += len(values)
        self.low, self.high = min(self.low, low), max(self.high, high)
        # Centred on a value and scaled by a power of two, squares neither cancel nor overflow.
        centre, scale = float(values[0]), 2.0 ** -min(max(math.frexp(max(-low, high))[1], -1000), 1000)
        if values.dtype == np.int64:
            total, squares, zeros = _integer_moments(values, centre * scale, scale)
            self._add_integer_keys(values, low, high)
        else:
            moments = _float_moments if values.dtype == np.float32 else _double_moments
            total, squares, zeros = moments(values, centre * scale, scale)
            self._add_float_keys(values)
        offset, shifted = Fraction(centre), Fraction(total) / Fraction(scale)
        self.zeros += zeros
        self.total += shifted + len(values) * offset
        self.squares += Fraction(squares) / Fraction(scale) ** 2 + offset * (2 * shifted + len(values) * offset)
        self.sample.add(values, seed)

    def _add_integer_keys(self, values: Indices, low: int, high: int) -> None:
        """Count the distinct values, through a dense array first if their range is small."""
        if high - low < min(len(values) // 2, 1 << 20):
            counts = np.zeros(high - low + 1, np.int64)
            _count_small(values, low, counts)
            found = np.flatnonzero(counts)
            self.distinct.add(found + low, counts[found])
        else:
            self.distinct.add(values)

    def _add_float_keys(self, values: NDArray[Any]) -> None:
        keys = empty(min(len(values), _CHUNK), np.float64)
        for start in range(0, len(values), _CHUNK):
            chunk = values[start : start + _CHUNK]
            self.distinct.add(np.add(chunk, 0.0, out=keys[: len(chunk)]).view(np.int64))  # Adding 0 turns -0 into 0.

    def merge(self, other: "NumberSummary") -> None:
        for name in ("finite", "zeros", "nan", "positive_infinity", "negative_infinity", "total", "squares"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        if other.finite:
            self.low, self.high = min(self.low, other.low), max(self.high, other.high)
            self.distinct.merge(other.distinct)
            self.sample.merge(other.sample)

    def shrink(self, seed: int) -> None:
        """Shrink the summary for storage. Afterwards it can only be merged into another."""
        is_exact, self.distinct = self.distinct.exact, self.distinct.to_stored()
        if is_exact:
            values, weights = self._exact_counts()
        else:
            sample = np.sort(self.sample.values())
            middles = (2 * np.arange(_STORED_RANKS) + 1) * len(sample) // (2 * _STORED_RANKS)
            values, weights = np.unique(sample[middles], return_counts=True)
        self.sample = StoredSample(values, weights, self.finite, seed)

    def categories(self) -> list[int] | None:
        """Return the distinct integers, or None if there are too many to know them all."""
        return self.distinct.counts()[0].tolist() if self.distinct.exact else None

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `Distribution`."""
        fields: dict[str, Any] = {
            "values": self.finite + self.nan + self.positive_infinity + self.negative_infinity,
            **{name: getattr(self, name) for name in ("zeros", "nan", "positive_infinity", "negative_infinity")},
            "distinct": min(self.distinct.estimate(), self.finite),
        }
        if not self.finite:
            return fields
        is_integer = isinstance(self.low, int)
        if self.distinct.exact:
            values, counts = self._exact_counts()
        else:
            values, counts = np.unique(self.sample.values(), return_counts=True)
            fields["approximate"] = ["distinct", "quantiles", "histogram", *(["commonest"] if is_integer else [])]
        cumulative = np.concatenate([[0], np.cumsum(counts)])
        mean = self.total / self.finite
        unit = Fraction(max(-self.low, self.high) or 1)
        picks = np.searchsorted(cumulative, np.array(QUANTILES) * cumulative[-1] * (1 - 1e-15)) - 1
        fields |= {
            "min": self.low,
            "max": self.high,
            "mean": float(min(max(mean, self.low), self.high)),
            "deviation": math.sqrt(max(self.squares / self.finite - mean**2, Fraction(0)) / unit**2) * float(unit),
            "quantiles": {f"{share:g}": value for share, value in zip(QUANTILES, values[picks].tolist(), strict=True)},
            "histogram": self._histogram(values, cumulative, is_integer),
        }
        if is_integer:
            top = np.argsort(-counts, kind="stable")[:COMMONEST]
            fields["commonest"] = [
                Frequency(value=value, count=count * self.finite // int(cumulative[-1]))
                for value, count in zip(values[top].tolist(), counts[top].tolist(), strict=True)
            ]
        return fields

    def _exact_counts(self) -> tuple[NDArray[Any], Indices]:
        """Return the distinct values in ascending order, with their counts."""
        keys, counts = self.distinct.counts()
        values = keys if isinstance(self.low, int) else keys.view(np.float64)
        order = np.argsort(values)
        return values[order], counts[order]

    def _histogram(self, values: NDArray[Any], cumulative: Indices, is_integer: bool) -> Histogram:
        """Return a histogram with equal bins. For integers their width is whole, and is 1 if the range is small."""
        low, high = self.low, self.high
        if is_integer:
            width = 1 if high - low < _UNIT_BINS else -((low - high - 1) // _BINS)
            edges = [*range(int(low), int(high) + 1, int(width)), high + 1]
        else:
            shares = np.linspace(0, 1, _BINS + 1 if low < high else 2)
            edges = (low * (1 - shares) + high * shares).tolist()
        inner = np.array(edges[1:-1], np.int64 if is_integer else np.float64)
        marks = [0, *cumulative[np.searchsorted(values, inner)].tolist(), int(cumulative[-1])]
        return Histogram(edges=edges, counts=np.diff([mark * self.finite // marks[-1] for mark in marks]).tolist())


@inline
def _moments(values: Any, centre: float, scale: float) -> tuple[float, float, int]:
    """Return the sums of `value * scale - centre` and of its square, and the number of zeros.

    Four accumulators for each sum let the additions overlap in the CPU.
    """
    total0 = total1 = total2 = total3 = square0 = square1 = square2 = square3 = 0.0
    zeros = 0
    for index in range(len(values)):
        zeros += values[index] == 0
    for quarter in range(len(values) // 4):
        four = values[4 * quarter : 4 * quarter + 4]
        a, b, c, d = (
            four[0] * scale - centre,
            four[1] * scale - centre,
            four[2] * scale - centre,
            four[3] * scale - centre,
        )
        total0, total1, total2, total3 = total0 + a, total1 + b, total2 + c, total3 + d
        square0, square1, square2, square3 = square0 + a * a, square1 + b * b, square2 + c * c, square3 + d * d
    for index in range(len(values) // 4 * 4, len(values)):
        a = values[index] * scale - centre
        total0, square0 = total0 + a, square0 + a * a
    return total0 + total1 + total2 + total3, square0 + square1 + square2 + square3, zeros


@kernel
def _integer_moments(values: Ints, centre: float, scale: float) -> tuple[float, float, int]:
    return _moments(values, centre, scale)


@kernel
def _float_moments(values: Floats, centre: float, scale: float) -> tuple[float, float, int]:
    return _moments(values, centre, scale)


@kernel
def _double_moments(values: Doubles, centre: float, scale: float) -> tuple[float, float, int]:
    return _moments(values, centre, scale)


@kernel
def _count_small(values: Ints, low: int, counts: OutInts) -> None:
    for index in range(len(values)):
        counts[values[index] - low] += 1
