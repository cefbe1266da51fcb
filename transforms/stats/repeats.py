"""The statistics count a text or a source row once, however many records a fan-out has made of it."""

import numpy as np

from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.plan.passes import Repeats

EXACT_ITEMS = 1 << 16
"""Up to this many scattered items are counted exactly."""


class DistinctItems:
    """Takes items that may be repeated, as an id that is a hash and a value, and holds back those in doubt.

    Adjacent repeats can leave a batch only at its ends, so only the items there are held. Scattered ones may be
    anywhere, so all are held or, beyond `EXACT_ITEMS`, those with the smallest ids, as a sample of the rest.
    """

    def __init__(self, repeats: Repeats) -> None:
        self._capacity = EXACT_ITEMS if repeats is Repeats.SCATTERED else None
        self._parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        self._largest_id = np.iinfo(np.int64).max
        """Items with a larger id are not in the sample."""
        self._unsorted = 0

    def add(self, ids: Indices, values: Indices, positions: Indices) -> Indices:
        """Take a batch's items, with the positions of their rows. Return the values that can be counted at once."""
        if self._capacity is None and len(ids):
            held = (positions == positions[0]) | (positions == positions[-1])
            counted = values[~held][np.unique(ids[~held], return_index=True)[1]]
        else:
            held, counted = ids <= self._largest_id, values[:0]
        ids, values = ids[held], values[held]
        if not np.array_equal(ids, self._parts[-1][0]):
            self._hold(ids, values)
        return counted

    def merge(self, other: "DistinctItems") -> None:
        self._largest_id = min(self._largest_id, other._largest_id)
        for part in other._parts:
            self._hold(*part)

    def held(self) -> tuple[Indices, float]:
        """Return the values of the distinct items that were held, and how many items each stands for."""
        self._compact()
        share = (int(self._largest_id) + 2**63 + 1) / 2**64
        return self._parts[0][1], 1 / share

    def _hold(self, ids: Indices, values: Indices) -> None:
        self._parts.append((ids, values))
        self._unsorted += len(ids) + 16
        if self._unsorted > max(len(self._parts[0][0]), EXACT_ITEMS):
            self._compact()

    def _compact(self) -> None:
        ids, values = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        ids, firsts = np.unique(ids, return_index=True)
        count = int(np.searchsorted(ids, self._largest_id, side="right"))
        if self._capacity is not None and count > self._capacity:
            count, self._largest_id = self._capacity, ids[self._capacity - 1]
        self._parts, self._unsorted = [(ids[:count].copy(), values[firsts[:count]])], 0
