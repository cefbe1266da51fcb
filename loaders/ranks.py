"""Division of an epoch between ranks: which records each reads, and in batches of what sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from recordmill.loaders.options import RecordRange, Selection, slice_ranges
from recordmill.schemas.errors import SpecError

_BLOCKS = 32
"""A shard that several ranks read is divided between them in this many blocks."""


@dataclass(frozen=True)
class RankSlice:
    """One rank's slice of an epoch: `records` records in `batches` batches."""

    selection: Selection
    size: int
    """The size of a full batch."""
    batches: int
    records: int

    @classmethod
    def whole(cls, selection: Selection, size: int) -> "RankSlice":
        """Return a slice with all the selected records, in as few batches as possible."""
        return cls(selection, size, -(-len(selection) // size), len(selection))

    @classmethod
    def balanced(cls, selection: Selection, ranks: int, size: int, drop_remainder: bool) -> "RankSlice":
        """Return a slice with as many batches as every other rank's, so that no rank waits forever for another."""
        fewest, spare = divmod(selection.total, ranks)
        if drop_remainder:
            return cls(selection, size, fewest // size, fewest // size * size)
        batches = -(-(fewest + bool(spare)) // size)
        if batches > fewest:
            raise SpecError(
                f"{selection.total:,} records, read {size:,} at a time, cannot give each of {ranks:,} ranks the same "
                f"number of batches; pass `drop_remainder=True`{', or a `batch_size` above 1' * bool(fewest)}"
            )
        return cls(selection, size, batches, len(selection))

    def start_of(self, batch: int) -> int:
        """Return how many records precede a batch. If the last would be empty, it takes half of the one before."""
        if batch >= self.batches:
            return self.records
        return batch * self.size if batch * self.size < self.records else self.records - self.size // 2

    def sizes(self, first: int, stop: int) -> Iterator[int]:
        """Yield the sizes of the batches from `first` up to `stop`."""
        return (end - start for start, end in pairwise(map(self.start_of, range(first, stop + 1))))

    def ranges(self, seed: int | None) -> list[RecordRange]:
        """Return the rank's records, in stored order. Each seed assigns them to ranks anew; None does so in order.

        A rank gets whole shards, except at the two ends of its slice, so it reads little that it does not use.
        """
        selection, start, stop = self.selection, self.selection.start, self.selection.start + self.records
        shards = [RecordRange(shard, 0, shard.records) for shard in selection.shards]
        if seed is None or self.records in (0, selection.total):
            return slice_ranges(shards, start, stop)
        random = np.random.default_rng(seed % 2**64)
        shuffled = [shards[at] for at in random.permutation(len(shards))]
        offset, blocks = int(random.integers(selection.total)), random.permutation(_BLOCKS).tolist()
        assigned = [
            each
            for record_range in slice_ranges(shuffled * 2, offset + start, offset + stop)
            for each in _permute_blocks(record_range, blocks)
        ]
        shard_order = {shard.path: at for at, shard in enumerate(selection.shards)}
        return sorted(assigned, key=lambda each: (shard_order[each.shard.path], each.start))


def _permute_blocks(record_range: RecordRange, blocks: Sequence[int]) -> list[RecordRange]:
    """Return the records that a range would cover if its shard's blocks were in the given order."""
    shard = record_range.shard
    if len(record_range) == shard.records:
        return [record_range]
    bounds = [shard.records * at // _BLOCKS for at in range(_BLOCKS + 1)]
    return slice_ranges(
        [RecordRange(shard, bounds[at], bounds[at + 1]) for at in blocks], record_range.start, record_range.stop
    )
