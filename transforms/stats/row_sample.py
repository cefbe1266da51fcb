"""A bounded sample of each split's row hashes, for measuring overlap between splits and rows that changed split.

A split keeps its smallest hashes. Below the largest of those it is known completely, so two samples can be compared
exactly on the range that both cover.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.hidden_columns import flatten_hidden_column
from recordmill.transforms.rows.shared import dictionary_indices, is_shared

CAPACITY = 1 << 16
"""The size of a sample. A split with fewer distinct rows is known exactly."""
_EVERY_HASH = np.iinfo(np.int64).max
_MIN_SAMPLED, _MIN_FOUND = 100, 5
"""The fewest sampled rows from which to report a fraction, unless at least `_MIN_FOUND` of them match."""
_COUNT_CAP_DIVISOR = 200
"""A row's count is capped at the sample's size over this, since a frequent row is sampled only by chance."""


def _empty() -> Indices:
    return np.zeros(0, np.int64)


@dataclass(frozen=True)
class RowSample:
    """The smallest row hashes of one split."""

    hashes: Indices = field(default_factory=_empty)
    """Ascending and distinct."""
    counts: Indices = field(default_factory=_empty)
    """How often each row went into a record."""
    largest: int = _EVERY_HASH
    """Rows with a larger hash were left out."""

    @property
    def is_exact(self) -> bool:
        return self.largest == _EVERY_HASH

    def contains(self, hashes: Indices) -> Mask:
        """Return which of some distinct hashes are in the sample."""
        return np.isin(hashes, self.hashes, assume_unique=True)

    def common_range(self, others: Iterable["RowSample"]) -> "RowSample":
        """Restrict the sample to the range of hashes that all the other samples cover too."""
        largest = min(each.largest for each in (self, *others))
        if largest == _EVERY_HASH:
            return self
        size = int(np.searchsorted(self.hashes, largest, side="right"))
        return RowSample(
            self.hashes[:size], np.minimum(self.counts[:size], max(size // _COUNT_CAP_DIVISOR, 1)), largest
        )

    def share(self, chosen: Mask) -> float | None:
        """Return the fraction of the split that the `chosen` hashes make up, or None if the sample is too small."""
        if not self.is_exact and len(self.hashes) < _MIN_SAMPLED and chosen.sum() < _MIN_FOUND:
            return None
        return int(self.counts[chosen].sum()) / max(int(self.counts.sum()), 1)


class RowSampler:
    """The summary that collects one split's sample."""

    def __init__(self) -> None:
        self._chunks = [(_empty(), _empty())]
        self._largest = _EVERY_HASH
        self._unsorted = 0

    def add(self, column: pa.Array) -> None:
        """Add a batch's `ROW_HASH` hidden column."""
        hashes, rows = flatten_hidden_column(column)
        counts = np.ones(len(hashes), np.int64)
        if is_shared(column):
            indices = dictionary_indices(column)
            firsts = np.flatnonzero(np.diff(indices, prepend=-1))
            counts = np.diff(firsts, append=len(indices))[np.searchsorted(firsts, rows)]
        self._append(hashes, counts)

    def merge(self, other: "RowSampler") -> None:
        self._largest = min(self._largest, other._largest)
        for chunk in other._chunks:
            self._append(*chunk)

    def shrink(self, seed: int) -> None:
        self._compact()

    def describe(self) -> dict[str, Any]:
        """Return the fields of a `RowSample`."""
        self._compact()
        [(hashes, counts)] = self._chunks
        return {"hashes": hashes, "counts": counts, "largest": self._largest}

    def _append(self, hashes: Indices, counts: Indices) -> None:
        kept = np.flatnonzero(hashes <= self._largest)
        self._chunks.append((hashes[kept], counts[kept]))
        self._unsorted += len(kept) + 16
        if self._unsorted > CAPACITY:
            self._compact()

    def _compact(self) -> None:
        hashes, counts = (np.concatenate(arrays) for arrays in zip(*self._chunks, strict=True))
        hashes, inverse = np.unique(hashes, return_inverse=True)
        counts = np.bincount(inverse, counts).astype(np.int64)
        size = int(np.searchsorted(hashes, self._largest, side="right"))
        if size > CAPACITY:
            size, self._largest = CAPACITY, int(hashes[CAPACITY - 1])
        self._chunks, self._unsorted = [(hashes[:size].copy(), counts[:size].copy())], 0


def overlap(held_out: RowSample, training: RowSample, *, only_long: bool = False) -> float | None:
    """Return the fraction of a held-out split whose rows also occur in the training split, or None if unknown.

    With `only_long`, count only long rows, which the lowest bit of their hash marks.
    """
    rows = held_out.common_range([training])
    is_repeated = training.contains(rows.hashes)
    return rows.share(is_repeated & (rows.hashes & 1 == 1) if only_long else is_repeated)


def moved_share(
    held_out: RowSample, training: RowSample, earlier: Mapping[str, RowSample], earlier_training: str
) -> float | None:
    """Return the fraction of a held-out split that an earlier version had only in training, and this one does not.

    Args:
        held_out: The sample of the held-out split.
        training: The sample of this version's training split.
        earlier: The samples of the earlier version, by split name.
        earlier_training: The name of its training split.

    Returns:
        The fraction, or None if the samples are too small.
    """
    rows = held_out.common_range([training, *earlier.values()])
    has_moved = ~training.contains(rows.hashes)
    for name, sample in earlier.items():
        has_moved &= sample.contains(rows.hashes) == (name == earlier_training)
    return rows.share(has_moved)
