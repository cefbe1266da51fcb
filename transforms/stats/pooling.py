"""The statistics of several splits together, computed from those of each."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordmill.schemas.statistics import QUANTILES, Distribution, FeatureStatistics, Frequency
from recordmill.transforms.stats.numbers import COMMONEST


def pool_statistics(splits: Sequence[FeatureStatistics]) -> FeatureStatistics:
    """Combine one feature's statistics over several splits.

    Counts, extremes and moments are exact. Quantiles are interpolated. `distinct` and `commonest` may be too low.
    """
    fields = _pool_values(splits)
    for name in ("count", "missing", "defaulted"):
        fields[name] = sum(getattr(split, name) for split in splits)
    for name in ("lengths", "step_lengths"):
        if lengths := [found for split in splits if (found := getattr(split, name))]:
            fields[name] = Distribution(**_pool_values(lengths))
    return FeatureStatistics(**fields)


def _pool_values(splits: Sequence[Distribution]) -> dict[str, Any]:
    fields: dict[str, Any] = {"distinct": max(split.distinct or 0 for split in splits)}
    for name in ("values", "zeros", "nan", "positive_infinity", "negative_infinity"):
        fields[name] = sum(getattr(split, name) or 0 for split in splits)
    if any(split.mean_bytes is not None for split in splits):
        fields["mean_bytes"] = sum((split.mean_bytes or 0) * split.values for split in splits) / fields["values"]
    counts: Counter[Any] = Counter()
    for split in splits:
        counts.update({entry.value: entry.count for entry in split.commonest or ()})
    fields["commonest"] = [Frequency(value=value, count=count) for value, count in counts.most_common(COMMONEST)]
    numbers = [split for split in splits if split.quantiles]
    return fields | _pool_numbers(numbers) if numbers else fields


def _pool_numbers(splits: Sequence[Any]) -> dict[str, Any]:
    finite = [sum(split.histogram.counts) for split in splits]
    weighted = [(count / sum(finite), split) for count, split in zip(finite, splits, strict=True)]
    mean = sum(weight * split.mean for weight, split in weighted)
    deviations = (math.sqrt(weight) * math.hypot(split.deviation, split.mean - mean) for weight, split in weighted)
    marks = [np.array([split.min, *split.quantiles.values(), split.max], np.float64) for split in splits]
    values = np.unique(marks)
    shares = sum(
        weight * np.interp(values, own, [0, *QUANTILES, 1]) for (weight, _), own in zip(weighted, marks, strict=True)
    )
    picks = values[np.searchsorted(shares, np.array(QUANTILES) - 1e-9)].tolist()
    return {
        "min": min(split.min for split in splits),
        "max": max(split.max for split in splits),
        "mean": mean,
        "deviation": math.hypot(*deviations),
        "quantiles": {f"{share:g}": value for share, value in zip(QUANTILES, picks, strict=True)},
    }
