"""Drift: how far a feature's distribution has moved between two versions, computed from their statistics alone.

The distance is the largest change in any of these fractions:

- values up to some number (Kolmogorov-Smirnov)
- values in some set of categories (total variation)
- values that are not finite
- lists up to some length
- records without the feature

Statistics keep only quantiles, a histogram and the most frequent values, so a fraction may be known only as a range.
The change is then the gap between the two ranges, which overstates the true change by sampling noise at most.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from recordmill.schemas.errors import excerpt
from recordmill.schemas.statistics import Distribution, FeatureStatistics

_Range = tuple[float, float]
_Threshold = tuple[float, bool]
"""A threshold, and whether it is inclusive."""
_Cdf = list[tuple[_Threshold, float, float]]
"""Thresholds, each with a lower and an upper bound on the fraction of values below it."""


@dataclass(frozen=True)
class Drift:
    """The fraction of something in the old version and in the new. `subject` says of what."""

    subject: str
    before: float
    after: float

    @property
    def distance(self) -> float:
        return round(abs(self.after - self.before), 9)

    def __str__(self) -> str:
        return f"the share of {self.subject} went from {self.before:.1%} to {self.after:.1%}"


@dataclass(frozen=True)
class FeatureProfile:
    """A feature's statistics in one version, for each split."""

    splits: Sequence[FeatureStatistics]
    categorical: bool
    tokens: Sequence[str] | None = None
    """The vocabulary, if the feature holds ids. Ids are compared by token, since they can differ between versions."""


def measure_drift(old: FeatureProfile, new: FeatureProfile) -> Drift:
    """Return the fraction that has changed most. Splits are pooled, since a small one is noisy."""
    drifts = [Drift("records that lack it", _missing_fraction(old.splits), _missing_fraction(new.splits))]
    if old.categorical and new.categorical:
        drifts += _category_drifts(old, new)
    else:
        drifts += [
            Drift("values that are not finite", _not_finite_fraction(old.splits), _not_finite_fraction(new.splits))
        ]
        drifts += _number_drifts("values", old.splits, new.splits)
    lengths = ([split.lengths for split in each.splits if split.lengths] for each in (old, new))
    drifts += _number_drifts("lengths", *lengths)
    return max(drifts, key=lambda drift: drift.distance)


def _missing_fraction(splits: Sequence[FeatureStatistics]) -> float:
    return sum(s.missing + s.defaulted for s in splits) / max(sum(s.missing + s.count for s in splits), 1)


def _not_finite_fraction(splits: Sequence[Distribution]) -> float:
    return sum(s.values - _finite_count(s) for s in splits) / max(sum(s.values for s in splits), 1)


def _finite_count(distribution: Distribution) -> int:
    return (
        distribution.values
        - (distribution.nan or 0)
        - (distribution.positive_infinity or 0)
        - (distribution.negative_infinity or 0)
    )


def _closest_pair(old: _Range, new: _Range) -> _Range:
    """Return the closest pair of fractions, one from each range."""
    before = min(max(new[0], old[0]), old[1])
    return before, min(max(before, new[0]), new[1])


def _number_drifts(kind: str, old: Sequence[Distribution], new: Sequence[Distribution]) -> Iterator[Drift]:
    """Yield the change in the cumulative distribution at each threshold that either side knows."""
    sides = [[(_finite_count(split), _known_cdf(split)) for split in side if split.quantiles] for side in (old, new)]
    if not all(sides):
        return
    for threshold in sorted({threshold for side in sides for _, cdf in side for threshold, _, _ in cdf}):
        value, inclusive = threshold
        ranges = [_fraction_below(threshold, side) for side in sides]
        yield Drift(f"{kind} {'up to' if inclusive else 'below'} {value:.6g}", *_closest_pair(*ranges))


def _fraction_below(threshold: _Threshold, splits: Sequence[tuple[int, _Cdf]]) -> _Range:
    """Return bounds on the fraction of values below a threshold, given each split's number of values and its CDF."""
    total = sum(count for count, _ in splits)
    low = sum(count * max((lower for at, lower, _ in cdf if at <= threshold), default=0) for count, cdf in splits)
    high = sum(count * min((upper for at, _, upper in cdf if at >= threshold), default=1) for count, cdf in splits)
    return min(low, high) / total, max(low, high) / total


def _known_cdf(distribution: Distribution) -> _Cdf:
    """Return what the quantiles and the histogram show of a cumulative distribution."""
    assert (
        distribution.quantiles
        and distribution.histogram
        and distribution.min is not None
        and distribution.max is not None
    )
    is_integer = isinstance(distribution.min, int)

    def below(value: float) -> _Threshold:
        return (value - 1, True) if is_integer else (value, False)

    thresholds = [(below(distribution.min), 0.0, 0.0), ((distribution.max, True), 1.0, 1.0)]
    for fraction, value in distribution.quantiles.items():
        thresholds += [(below(value), 0, float(fraction)), ((value, True), float(fraction), 1)]
    total = _finite_count(distribution)
    for edge, count in zip(distribution.histogram.edges[1:-1], accumulate(distribution.histogram.counts), strict=False):
        thresholds.append((below(edge), count / total, count / total))
    return thresholds


def _category_drifts(old: FeatureProfile, new: FeatureProfile) -> Iterator[Drift]:
    """Yield one drift for all the values that certainly became rarer, and one for those that became more frequent."""
    sides = [[_frequent_counts(split, each.tokens) for split in each.splits] for each in (old, new)]
    totals = [sum(split.values for split in each.splits) for each in (old, new)]
    if not all(totals):
        return
    changes = {}
    for value in sorted({value for side in sides for counts, _ in side for value in counts}):
        ranges = [
            (sum(counts[value] for counts, _ in side) / total, sum(c[value] or most for c, most in side) / total)
            for side, total in zip(sides, totals, strict=True)
        ]
        changes[value] = _closest_pair(*ranges)
    for sign in (1, -1):
        moved = {value: pair for value, pair in changes.items() if sign * (pair[0] - pair[1]) > 0}
        if moved:
            most = max(moved, key=lambda value: abs(moved[value][0] - moved[value][1]))
            name = excerpt(most, 40) + (f" and {len(moved) - 1} more" if len(moved) > 1 else "")
            yield Drift(name, *(math.fsum(fractions) for fractions in zip(*moved.values(), strict=True)))


def _frequent_counts(split: Distribution, tokens: Sequence[str] | None) -> tuple[Counter[str], int]:
    """Return the counts of the most frequent values, and an upper bound on the count of any other value."""
    counts: Counter[str] = Counter()
    for entry in split.commonest or ():
        if tokens and isinstance(entry.value, int) and 0 <= entry.value < len(tokens):
            counts[tokens[entry.value]] += entry.count
        else:
            counts[str(entry.value)] += entry.count
    rest = split.values - counts.total()
    return counts, min(rest, *(entry.count for entry in split.commonest)) if split.commonest else rest
