"""This module measures how far a feature's distribution has moved between two versions, from their statistics alone.

The distance is the largest change in any of these shares: values up to some number (Kolmogorov-Smirnov), values in
some set of categories (total variation), values that are not finite, lists up to some length, and records without the
feature. Statistics keep only quantiles, a histogram and the commonest values, so a share may be known only to lie in
a range; the change is then the gap between the two ranges, which overstates it only by the noise of a sample.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from recordmill.schemas.errors import excerpt
from recordmill.schemas.statistics import Distribution, FeatureStatistics

_Range = tuple[float, float]
_Cut = tuple[float, bool]
"""The values below a number, and whether those equal to it count too."""


@dataclass(frozen=True)
class Drift:
    """A drift gives the share of something in the old version and in the new."""

    of: str
    before: float
    after: float

    @property
    def distance(self) -> float:
        return round(abs(self.after - self.before), 9)

    def __str__(self) -> str:
        return f"the share of {self.of} went from {self.before:.1%} to {self.after:.1%}"


@dataclass(frozen=True)
class Observed:
    """This holds the statistics of a feature in one version."""

    splits: Sequence[FeatureStatistics]
    categorical: bool
    tokens: Sequence[str] | None = None
    """For ids, their vocabulary. The same token may have another id in the other version."""


def measure_drift(old: Observed, new: Observed) -> Drift:
    """Return the share that has changed most. All splits are taken together, since a small one is noisy."""
    drifts = [Drift("records that lack it", _missing_share(old.splits), _missing_share(new.splits))]
    if old.categorical and new.categorical:
        drifts += _category_drifts(old, new)
    else:
        drifts += [Drift("values that are not finite", _not_finite_share(old.splits), _not_finite_share(new.splits))]
        drifts += _number_drifts("values", old.splits, new.splits)
    lengths = ([split.lengths for split in each.splits if split.lengths] for each in (old, new))
    drifts += _number_drifts("lengths", *lengths)
    return max(drifts, key=lambda drift: drift.distance)


def _missing_share(splits: Sequence[FeatureStatistics]) -> float:
    return sum(s.missing + s.defaulted for s in splits) / max(sum(s.missing + s.count for s in splits), 1)


def _not_finite_share(splits: Sequence[Distribution]) -> float:
    return sum(s.values - _finite_count(s) for s in splits) / max(sum(s.values for s in splits), 1)


def _finite_count(part: Distribution) -> int:
    return part.values - (part.nan or 0) - (part.positive_infinity or 0) - (part.negative_infinity or 0)


def _closest_shares(old: _Range, new: _Range) -> _Range:
    """Return the two shares, one from each range, that lie closest together."""
    before = min(max(new[0], old[0]), old[1])
    return before, min(max(before, new[0]), new[1])


def _number_drifts(kind: str, old: Sequence[Distribution], new: Sequence[Distribution]) -> Iterator[Drift]:
    sides = [[(_finite_count(part), _cuts_with_shares(part)) for part in side if part.quantiles] for side in (old, new)]
    if not all(sides):
        return
    for cut in sorted({cut for side in sides for _, cuts in side for cut, _, _ in cuts}):
        ranges = []
        for side in sides:
            total = sum(weight for weight, _ in side)
            low = sum(w * max((least for at, least, _ in cuts if at <= cut), default=0) for w, cuts in side)
            high = sum(w * min((most for at, _, most in cuts if at >= cut), default=1) for w, cuts in side)
            ranges.append((min(low, high) / total, max(low, high) / total))
        yield Drift(f"{kind} {'up to' if cut[1] else 'below'} {cut[0]:.6g}", *_closest_shares(*ranges))


def _cuts_with_shares(part: Distribution) -> list[tuple[_Cut, float, float]]:
    """Return cuts through a distribution, each with the least and the most that its share of the values can be."""
    assert part.quantiles and part.histogram and part.min is not None and part.max is not None
    whole = isinstance(part.min, int)

    def below(value: float) -> _Cut:
        return (value - 1, True) if whole else (value, False)

    cuts = [(below(part.min), 0.0, 0.0), ((part.max, True), 1.0, 1.0)]
    for share, value in part.quantiles.items():
        cuts += [(below(value), 0, float(share)), ((value, True), float(share), 1)]
    total = _finite_count(part)
    for edge, count in zip(part.histogram.edges[1:-1], accumulate(part.histogram.counts), strict=False):
        cuts.append((below(edge), count / total, count / total))
    return cuts


def _category_drifts(old: Observed, new: Observed) -> Iterator[Drift]:
    """Yield one drift for all the values that surely became rarer, and one for all that surely became commoner."""
    sides = [[_counts(split, each.tokens) for split in each.splits] for each in (old, new)]
    totals = [sum(split.values for split in each.splits) for each in (old, new)]
    if not all(totals):
        return
    changes = {}
    for value in sorted({value for side in sides for counts, _ in side for value in counts}):
        ranges = [
            (sum(counts[value] for counts, _ in side) / total, sum(c[value] or most for c, most in side) / total)
            for side, total in zip(sides, totals, strict=True)
        ]
        changes[value] = _closest_shares(*ranges)
    for sign in (1, -1):
        moved = {value: pair for value, pair in changes.items() if sign * (pair[0] - pair[1]) > 0}
        if moved:
            most = max(moved, key=lambda value: abs(moved[value][0] - moved[value][1]))
            name = excerpt(most, 40) + (f" and {len(moved) - 1} more" if len(moved) > 1 else "")
            yield Drift(name, *(math.fsum(shares) for shares in zip(*moved.values(), strict=True)))


def _counts(split: Distribution, tokens: Sequence[str] | None) -> tuple[Counter[str], int]:
    """Return the counts of the commonest values, and the highest count that any other value can have."""
    counts: Counter[str] = Counter()
    for entry in split.commonest or ():
        known = tokens and isinstance(entry.value, int) and 0 <= entry.value < len(tokens)
        counts[tokens[entry.value] if known else str(entry.value)] += entry.count  # type: ignore[index]
    rest = split.values - counts.total()
    return counts, min(rest, *(entry.count for entry in split.commonest)) if split.commonest else rest
