"""Choose the boundaries of buckets with about equal counts. A value that would fill several gets one of its own."""

import heapq
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices

Range = tuple[int, int]
"""The start and stop of a range of the sorted, distinct values."""
_ABOVE_ZERO = float(np.finfo(np.float64).tiny)
"""The boundary after a bucket of zeros. A smaller one would be subnormal, which TensorFlow reads as 0."""


def boundaries_of(values: NDArray[np.float64], totals: Indices, buckets: int) -> list[float]:
    """Return the boundaries of at most `buckets` buckets.

    Args:
        values: The distinct values, sorted.
        totals: Their cumulative counts.
        buckets: The most buckets to make.
    """
    before = np.concatenate([[0], totals])
    firsts: list[int] = []
    alone: set[int] = set()
    pending = [((0, len(values)), buckets)]
    while pending:
        (start, stop), count = pending.pop()
        ranks = before[start] + np.arange(count) * (before[stop] - before[start]) // count
        found, repeats = np.unique(np.searchsorted(totals, ranks, side="right"), return_counts=True)
        frequent = found[repeats > 1].tolist()
        firsts += frequent or found.tolist()
        if frequent:
            alone.update(frequent)
            ranges = [(low + 1, high) for low, high in pairwise([start - 1, *frequent, stop]) if high > low + 1]
            pending += zip(ranges, _allocate_buckets(ranges, before, count - len(frequent)), strict=True)
    # A bucket of one value ends just above that value, so that larger unseen values do not fall into it.
    return [
        min(_just_above(values[first - 1]), float(values[first]))
        if first - 1 in alone and first not in alone
        else float(values[first])
        for first in sorted(firsts)[1:]
    ]


def _allocate_buckets(ranges: list[Range], before: Indices, buckets: int) -> list[int]:
    """Return each range's number of buckets: one each, and every further one to the fullest that can be divided."""
    sizes, counts = [int(before[stop] - before[start]) for start, stop in ranges], [1] * len(ranges)
    fullest = sorted((-float(size), index) for index, size in enumerate(sizes))
    spare = buckets - len(ranges)
    while spare and fullest:
        _, index = heapq.heappop(fullest)
        if counts[index] < ranges[index][1] - ranges[index][0]:
            counts[index] += 1
            spare -= 1
            heapq.heappush(fullest, (-sizes[index] / counts[index], index))
    return counts


def _just_above(value: float) -> float:
    return float(np.nextafter(value, np.inf)) if value else _ABOVE_ZERO
