"""A bounded sample of each split's row hashes, from which overlap and moved rows are measured.

A split keeps its smallest hashes. Below the largest of those it is known completely, so two samples can be compared
exactly on the range that both cover.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.notes import items_of_note
from recordmill.transforms.rows.shared import is_shared, value_numbers

CAPACITY = 1 << 16
"""A split with fewer different rows is known exactly."""
_EVERY_HASH = np.iinfo(np.int64).max
_FEWEST_SAMPLED, _FEWEST_FOUND = 100, 5
"""Fewer sampled rows say too little about a split, unless this many of them are of the kind that is looked for."""
_LEAST_SHARE = 200
"""A sampled row is at most one in this many of the sample, since a frequent row is sampled only by chance."""


def _nothing() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class RowSample:
    hashes: Indices = field(default_factory=_nothing)
    """Ascending and distinct."""
    counts: Indices = field(default_factory=_nothing)
    """How often each row went into a record."""
    largest: int = _EVERY_HASH
    """Rows with a larger hash were left out."""

    @property
    def is_exact(self) -> bool:
        return self.largest == _EVERY_HASH

    def holds(self, hashes: Indices) -> Mask:
        return np.isin(hashes, self.hashes, assume_unique=True)

    def comparable_with(self, others: Iterable["RowSample"]) -> "RowSample":
        """Return the rows about which all the other samples can tell."""
        largest = min(each.largest for each in (self, *others))
        if largest == _EVERY_HASH:
            return self
        size = int(np.searchsorted(self.hashes, largest, side="right"))
        return RowSample(self.hashes[:size], np.minimum(self.counts[:size], max(size // _LEAST_SHARE, 1)), largest)

    def share(self, chosen: Mask) -> float | None:
        """Return the share of some rows, or None if the sample is too small to tell."""
        if not self.is_exact and len(self.hashes) < _FEWEST_SAMPLED and chosen.sum() < _FEWEST_FOUND:
            return None
        return int(self.counts[chosen].sum()) / max(int(self.counts.sum()), 1)


class RowSampler:
    """The summary that collects one split's sample."""

    def __init__(self) -> None:
        self._parts = [(_nothing(), _nothing())]
        self._largest = _EVERY_HASH
        self._unsorted = 0

    def add(self, note: pa.Array) -> None:
        hashes, rows = items_of_note(note)
        counts = np.ones(len(hashes), np.int64)
        if is_shared(note):
            numbers = value_numbers(note)
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
            counts = np.diff(firsts, append=len(numbers))[np.searchsorted(firsts, rows)]
        self._hold(hashes, counts)

    def merge(self, other: "RowSampler") -> None:
        self._largest = min(self._largest, other._largest)
        for part in other._parts:
            self._hold(*part)

    def pack(self, seed: int) -> None:
        self._compact()

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `RowSample`."""
        self._compact()
        [(hashes, counts)] = self._parts
        return {"hashes": hashes, "counts": counts, "largest": self._largest}

    def _hold(self, hashes: Indices, counts: Indices) -> None:
        kept = np.flatnonzero(hashes <= self._largest)
        self._parts.append((hashes[kept], counts[kept]))
        self._unsorted += len(kept) + 16
        if self._unsorted > CAPACITY:
            self._compact()

    def _compact(self) -> None:
        hashes, counts = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        hashes, places = np.unique(hashes, return_inverse=True)
        counts = np.bincount(places, counts).astype(np.int64)
        size = int(np.searchsorted(hashes, self._largest, side="right"))
        if size > CAPACITY:
            size, self._largest = CAPACITY, int(hashes[CAPACITY - 1])
        self._parts, self._unsorted = [(hashes[:size].copy(), counts[:size].copy())], 0


def overlap(held_out: RowSample, training: RowSample, *, only_long: bool = False) -> float | None:
    """Return the share of a held-out split whose rows also occur in the training split, or None if it is unknown."""
    rows = held_out.comparable_with([training])
    is_repeated = training.holds(rows.hashes)
    return rows.share(is_repeated & (rows.hashes & 1 == 1) if only_long else is_repeated)


def moved_share(
    held_out: RowSample, training: RowSample, earlier: Mapping[str, RowSample], earlier_training: str
) -> float | None:
    """Return the share of a held-out split that an earlier version had only in training, and this one does not.

    None means that the samples are too small to tell.
    """
    rows = held_out.comparable_with([training, *earlier.values()])
    has_moved = ~training.holds(rows.hashes)
    for name, sample in earlier.items():
        has_moved &= sample.holds(rows.hashes) == (name == earlier_training)
    return rows.share(has_moved)
