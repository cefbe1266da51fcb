"""Runs reach their buckets as shares, in as many rounds as keep the number of shares of each run small.

Cutting every run for every bucket would cost the square of the data. So with more than `FAN_OUT` buckets, a run is cut
for stretches of buckets. The receiver of a stretch merges its shares into new runs, and cuts those for the next round.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.shuffle.runs import Run, RunWriter, cut
from recordmill.transforms.shuffle.spill import Spool

FAN_OUT = 160
"""The most shares that a run is cut into. Handling about this many costs as much as merging them for another round."""


@dataclass(frozen=True)
class Stretch:
    """A stretch is some neighbouring buckets, the first of which is bucket number `first`."""

    first: int
    edges: tuple[int, ...]
    """The first key of each bucket, and then the key after the last bucket."""

    @classmethod
    def whole(cls, bounds: Indices) -> "Stretch":
        """Return all the buckets of an exchange."""
        return cls(0, (-(1 << 63), *bounds.tolist(), 1 << 63))

    @property
    def buckets(self) -> int:
        return len(self.edges) - 1

    @property
    def single_key(self) -> bool:
        return self.edges[-1] - self.edges[0] == 1


@dataclass(frozen=True)
class Share:
    """A share holds a run's rows in a stretch."""

    run: Run
    stretch: Stretch


def shares(run: Run, stretch: Stretch, wanted: int = 1) -> Iterator[tuple[int, Share]]:
    """Cut a run for the parts of a stretch. Each share comes with the number of its first bucket.

    The parts are made smaller than the rounds need if there would otherwise be fewer than about `wanted`.
    """
    stride = -(-stretch.buckets // max(parts_of(stretch.buckets), min(wanted, FAN_OUT)))
    for index, part in cut(run, np.array(stretch.edges[stride:-1:stride], np.int64)):
        start = index * stride
        inner = Stretch(stretch.first + start, stretch.edges[start : start + stride + 1])
        yield inner.first, Share(part, inner)


def merged_runs(received: Iterable[Share], spool: Spool) -> Iterator[Run]:
    """Yield the rows of many small shares as few runs."""
    writer = RunWriter(spool)
    for share in received:
        for run, _ in writer.add(share.run.side, share.run.block.load()):
            yield run
    for run, _ in writer.flush():
        yield run


def grouped(runs: Iterable[Run], stretch: Stretch) -> list[tuple[int, list[Share]]]:
    """Cut runs, and bring the shares of each part of the stretch together in key order, as a shuffle would."""
    groups: dict[int, list[Share]] = {}
    for run in runs:
        for first, share in shares(run, stretch):
            groups.setdefault(first, []).append(share)
    return sorted(groups.items())


def parts_of(buckets: int) -> int:
    """Return the number of parts to cut a stretch into, so that all rounds cut about equally many shares."""
    rounds = 1
    while FAN_OUT**rounds < buckets:
        rounds += 1
    return min(math.ceil(buckets ** (1 / rounds)), FAN_OUT)
