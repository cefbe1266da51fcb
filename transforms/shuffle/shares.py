"""Cutting runs into slices for their buckets, in as many rounds as keep the slices per run few.

Cutting every run for every bucket would cost the square of the data. So with more than `MAX_SLICES` buckets, a run is
cut into key ranges of several buckets. The receiver of a key range merges its slices into new runs, and cuts those for
the next round.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.shuffle.runs import Run, RunWriter, cut_run
from recordmill.transforms.shuffle.spill import Spool

FAN_OUT = 160
"""The most slices that a run is cut into. Handling this many costs about as much as merging them for another round."""


@dataclass(frozen=True)
class Stretch:
    """Consecutive buckets, starting with bucket number `first`."""

    first: int
    edges: tuple[int, ...]
    """The first key of each bucket, and then the key after the last bucket."""

    @classmethod
    def whole(cls, bounds: Indices) -> "Stretch":
        """Return the range of all the buckets of a shuffle."""
        return cls(0, (-(1 << 63), *bounds.tolist(), 1 << 63))

    @property
    def buckets(self) -> int:
        """The number of buckets."""
        return len(self.edges) - 1

    @property
    def single_key(self) -> bool:
        return self.edges[-1] - self.edges[0] == 1


@dataclass(frozen=True)
class Share:
    """The rows of one run that lie in one key range."""

    run: Run
    stretch: Stretch


def shares(run: Run, stretch: Stretch, wanted: int = 1) -> Iterator[tuple[int, Share]]:
    """Cut a run into slices for subranges of `key_range`, and yield each with the number of its first bucket.

    Args:
        run: Rows that all lie in `key_range`.
        key_range: The buckets to divide.
        wanted: Make about this many subranges, if the rounds alone would need fewer.
    """
    stride = -(-stretch.buckets // max(parts_of(stretch.buckets), min(wanted, FAN_OUT)))
    for index, piece in cut_run(run, np.array(stretch.edges[stride:-1:stride], np.int64)):
        start = index * stride
        inner = Stretch(stretch.first + start, stretch.edges[start : start + stride + 1])
        yield inner.first, Share(piece, inner)


def merged_runs(received: Iterable[Share], spool: Spool) -> Iterator[Run]:
    """Merge many small slices into a few runs."""
    writer = RunWriter(spool)
    for share in received:
        for run, _ in writer.add(share.run.side, share.run.block.load()):
            yield run
    for run, _ in writer.flush():
        yield run


def group_slices(runs: Iterable[Run], stretch: Stretch) -> list[tuple[int, list[Share]]]:
    """Cut runs and group the slices by subrange, in key order, as an engine's group-by-key would."""
    groups: dict[int, list[Share]] = {}
    for run in runs:
        for first, share in shares(run, stretch):
            groups.setdefault(first, []).append(share)
    return sorted(groups.items())


def parts_of(buckets: int) -> int:
    """Return how many slices to cut a run into, so that every round cuts about equally many."""
    rounds = 1
    while FAN_OUT**rounds < buckets:
        rounds += 1
    return min(math.ceil(buckets ** (1 / rounds)), FAN_OUT)
