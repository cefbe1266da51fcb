"""Choose the boundaries of buckets with about equal counts. A value that would start several gets one of its own."""

import heapq
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices

Run = tuple[int, int]
"""The start and stop of a range of the sorted, distinct values."""
_ABOVE_ZERO = float(np.finfo(np.float64).tiny)
"""The boundary after a bucket of zeros. A smaller one would be subnormal, which TensorFlow reads as 0."""


def boundaries_of(values: NDArray[np.float64], totals: Indices, buckets: int) -> list[float]:
    """Return the boundaries of at most `buckets` buckets.

    `values` are sorted and distinct, and `totals` says how many numbers there are up to and including each.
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
            runs = [(low + 1, high) for low, high in pairwise([start - 1, *frequent, stop]) if high > low + 1]
            pending += zip(runs, _share_out(runs, before, count - len(frequent)), strict=True)
    # A bucket of one value ends right above it, so that it takes no larger value that the fit has not seen.
    return [
        min(_just_above(values[first - 1]), float(values[first]))
        if first - 1 in alone and first not in alone
        else float(values[first])
        for first in sorted(firsts)[1:]
    ]


def _share_out(runs: list[Run], before: Indices, buckets: int) -> list[int]:
    """Give each run a bucket, and each further one to the run with the fullest buckets that can still be divided."""
    sizes, shares = [int(before[stop] - before[start]) for start, stop in runs], [1] * len(runs)
    fullest = sorted((-float(size), index) for index, size in enumerate(sizes))
    spare = buckets - len(runs)
    while spare and fullest:
        _, index = heapq.heappop(fullest)
        if shares[index] < runs[index][1] - runs[index][0]:
            shares[index] += 1
            spare -= 1
            heapq.heappush(fullest, (-sizes[index] / shares[index], index))
    return shares


def _just_above(value: float) -> float:
    return float(np.nextafter(value, np.inf)) if value else _ABOVE_ZERO
