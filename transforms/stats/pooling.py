"""This module gives the statistics of several splits taken together, from the figures of each."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from recordmill.schemas.statistics import QUANTILES, Distribution, FeatureStatistics, Frequency
from recordmill.transforms.stats.numbers import COMMONEST


def pooled(splits: Sequence[FeatureStatistics]) -> FeatureStatistics:
    """Counts, extremes and moments are exact, and quantiles interpolated. `distinct` and `commonest` err low."""
    fields = _pooled_values(splits)
    for name in ("count", "missing", "defaulted"):
        fields[name] = sum(getattr(split, name) for split in splits)
    for name in ("lengths", "step_lengths"):
        if parts := [part for split in splits if (part := getattr(split, name))]:
            fields[name] = Distribution(**_pooled_values(parts))
    return FeatureStatistics(**fields)


def _pooled_values(parts: Sequence[Distribution]) -> dict[str, Any]:
    fields: dict[str, Any] = {"distinct": max(part.distinct or 0 for part in parts)}
    for name in ("values", "zeros", "nan", "positive_infinity", "negative_infinity"):
        fields[name] = sum(getattr(part, name) or 0 for part in parts)
    if any(part.mean_bytes is not None for part in parts):
        fields["mean_bytes"] = sum((part.mean_bytes or 0) * part.values for part in parts) / fields["values"]
    counts: Counter[Any] = Counter()
    for part in parts:
        counts.update({entry.value: entry.count for entry in part.commonest or ()})
    fields["commonest"] = [Frequency(value=value, count=count) for value, count in counts.most_common(COMMONEST)]
    numbers = [part for part in parts if part.quantiles]
    return fields | _pooled_numbers(numbers) if numbers else fields


def _pooled_numbers(parts: Sequence[Any]) -> dict[str, Any]:
    finite = [sum(part.histogram.counts) for part in parts]
    weighted = [(count / sum(finite), part) for count, part in zip(finite, parts, strict=True)]
    mean = sum(weight * part.mean for weight, part in weighted)
    deviations = (math.sqrt(weight) * math.hypot(part.deviation, part.mean - mean) for weight, part in weighted)
    marks = [np.array([part.min, *part.quantiles.values(), part.max], np.float64) for part in parts]
    values = np.unique(marks)
    shares = sum(
        weight * np.interp(values, own, [0, *QUANTILES, 1]) for (weight, _), own in zip(weighted, marks, strict=True)
    )
    picks = values[np.searchsorted(shares, np.array(QUANTILES) - 1e-9)].tolist()
    return {
        "min": min(part.min for part in parts),
        "max": max(part.max for part in parts),
        "mean": mean,
        "deviation": math.hypot(*deviations),
        "quantiles": {f"{share:g}": value for share, value in zip(QUANTILES, picks, strict=True)},
    }
