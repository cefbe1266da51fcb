"""The receiving side of the exchange: the shares of all runs, as buckets that fit in memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.transforms.exchange import runs
from recordmill.transforms.exchange.runs import Run, RunWriter, concat, cut
from recordmill.transforms.exchange.spool import Spool, scratch_spool
from recordmill.transforms.kernels.arrays import Indices


@dataclass(frozen=True)
class Share:
    """A run's rows in a stretch of buckets, the first of which is bucket number `first`."""

    run: Run
    first: int
    bounds: Indices
    """The bounds within the stretch."""
    single: tuple[bool, ...]
    """For each of its buckets, whether it holds a single key."""


@dataclass(frozen=True)
class Bucket:
    """All the rows of a range of keys. Only a bucket with a `single_key` may be too large for memory."""

    index: int
    runs: list[Run]
    single_key: bool = False

    @classmethod
    def of(cls, tables: Iterable[tuple[str, pa.Table]]) -> "Bucket":
        """One bucket of tables that are already in memory."""
        return cls(0, [Run(side, Spool().put(table)) for side, table in tables])

    def table(self, side: str) -> pa.Table | None:
        tables = [run.block.load() for run in self.runs if run.side == side]
        return concat(tables) if tables else None

    def tables(self, side: str) -> Iterator[pa.Table]:
        """The rows of a side, a bounded piece at a time."""
        held, size = [], 0
        for run in self.runs:
            if run.side == side:
                held.append(run.block.load())
                size += run.block.nbytes
                if size >= runs.RUN_BYTES:
                    yield concat(held)
                    held, size = [], 0
        if held:
            yield concat(held)


def shares(run: Run, bounds: Indices) -> Iterator[tuple[int, Share]]:
    """Cut a run for the shuffle, into at most `FAN_OUT` shares."""
    stride = len(bounds) // runs.FAN_OUT + 1
    single = np.concatenate([[False], np.diff(bounds) == 1, [False]])
    for index, part in cut(run, bounds[stride - 1 :: stride]):
        first = index * stride
        inner = bounds[first : first + stride - 1].copy()
        yield index, Share(part, first, inner, tuple(single[first : first + stride].tolist()))


def open_buckets(element: tuple[int, Iterable[Share]]) -> Iterator[Bucket]:
    """The buckets in one output of `Exchange`, in key order. Each can be read until the next is asked for."""
    with scratch_spool() as spool:
        writer, held, share = RunWriter(spool), [], None
        for share in element[1]:
            if isinstance(share.run.block.place, str) and not len(share.bounds):
                held.append(share.run)
            else:
                held += [run for run, _ in writer.add(share.run.side, share.run.block.load())]
        held += [run for run, _ in writer.flush()]
        if share is None:
            return
        divided: dict[int, list[Run]] = {}
        for run in held:
            for index, part in cut(run, share.bounds) if len(share.bounds) else [(0, run)]:
                divided.setdefault(index, []).append(part)
        for index in sorted(divided):
            yield Bucket(share.first + index, divided[index], share.single[index])
