"""Counting each text or source row once in the statistics, however many records a fan-out made of it."""

import numpy as np

from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.plan.passes import Repeats

EXACT_ITEMS = 1 << 16
"""Up to this many scattered items are counted exactly."""


class DistinctItems:
    """A filter for repeated items, each a hash as its id and a value. It holds those that other batches may repeat.

    Adjacent repeats can cross into another batch only at a batch's ends, so only the items there are held. Scattered
    repeats may be anywhere, so all items are held. Beyond `EXACT_ITEMS`, the smallest ids are kept as a sample.
    """

    def __init__(self, repeats: Repeats) -> None:
        self._capacity = EXACT_ITEMS if repeats is Repeats.SCATTERED else None
        self._chunks = [(np.zeros(0, np.int64), np.zeros(0, np.int64))]
        self._largest_id = np.iinfo(np.int64).max
        """Items with a larger id are not in the sample."""
        self._unsorted = 0

    def add(self, ids: Indices, values: Indices, positions: Indices) -> Indices:
        """Add a batch's items, with their rows' positions. Return the values that no other batch can repeat."""
        if self._capacity is None and len(ids):
            held = (positions == positions[0]) | (positions == positions[-1])
            counted = values[~held][np.unique(ids[~held], return_index=True)[1]]
        else:
            held, counted = ids <= self._largest_id, values[:0]
        ids, values = ids[held], values[held]
        if not np.array_equal(ids, self._chunks[-1][0]):
            self._hold(ids, values)
        return counted

    def merge(self, other: "DistinctItems") -> None:
        self._largest_id = min(self._largest_id, other._largest_id)
        for chunk in other._chunks:
            self._hold(*chunk)

    def held(self) -> tuple[Indices, float]:
        """Return the values of the distinct items that were held, and how many items each stands for."""
        self._compact()
        sampled_fraction = (int(self._largest_id) + 2**63 + 1) / 2**64
        return self._chunks[0][1], 1 / sampled_fraction

    def _hold(self, ids: Indices, values: Indices) -> None:
        self._chunks.append((ids, values))
        self._unsorted += len(ids) + 16
        if self._unsorted > max(len(self._chunks[0][0]), EXACT_ITEMS):
            self._compact()

    def _compact(self) -> None:
        ids, values = (np.concatenate(arrays) for arrays in zip(*self._chunks, strict=True))
        ids, firsts = np.unique(ids, return_index=True)
        count = int(np.searchsorted(ids, self._largest_id, side="right"))
        if self._capacity is not None and count > self._capacity:
            count, self._largest_id = self._capacity, ids[self._capacity - 1]
        self._chunks, self._unsorted = [(ids[:count].copy(), values[firsts[:count]])], 0
