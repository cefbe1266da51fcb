"""One rank's share of an epoch: which records it reads, and in batches of what sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from recordmill.loaders.options import Selection, Stretch, cut
from recordmill.schemas.errors import SpecError

_BLOCKS = 32
"""A shard that ranks share is dealt to them in this many runs of records."""


@dataclass(frozen=True)
class Share:
    selection: Selection
    size: int
    """Of a full batch."""
    batches: int
    records: int

    @classmethod
    def whole(cls, selection: Selection, size: int) -> "Share":
        """Return all the selected records in as few batches as hold them."""
        return cls(selection, size, -(-len(selection) // size), len(selection))

    @classmethod
    def level(cls, selection: Selection, ranks: int, size: int, drop_remainder: bool) -> "Share":
        """Return a share with as many batches as every other rank's, so that none waits for another forever."""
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

    def stretches(self, seed: int | None) -> list[Stretch]:
        """Return the records in stored order. Each `seed` deals them to the ranks anew, and None deals them in order.

        A rank gets whole shards but for the two at the ends of its share, so it reads little that it does not use.
        """
        selection, start, stop = self.selection, self.selection.start, self.selection.start + self.records
        shards = [Stretch(shard, 0, shard.records) for shard in selection.shards]
        if seed is None or self.records in (0, selection.total):
            return cut(shards, start, stop)
        random = np.random.default_rng(seed % 2**64)
        shuffled = [shards[at] for at in random.permutation(len(shards))]
        turn, blocks = int(random.integers(selection.total)), random.permutation(_BLOCKS).tolist()
        dealt = [run for part in cut(shuffled * 2, turn + start, turn + stop) for run in _scattered(part, blocks)]
        places = {shard.path: at for at, shard in enumerate(selection.shards)}
        return sorted(dealt, key=lambda run: (places[run.shard.path], run.start))


def _scattered(part: Stretch, blocks: Sequence[int]) -> list[Stretch]:
    """Return the records that would be in a part of a shard if the shard's blocks were in this order."""
    shard = part.shard
    if len(part) == shard.records:
        return [part]
    bounds = [shard.records * at // _BLOCKS for at in range(_BLOCKS + 1)]
    return cut([Stretch(shard, bounds[at], bounds[at + 1]) for at in blocks], part.start, part.stop)
