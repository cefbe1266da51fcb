"""The receiving side of the exchange turns the shares of all runs into buckets that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.exchange import runs
from recordmill.transforms.exchange.runs import KEY, Run, RunWriter, Sample, concat, cut, key_sum
from recordmill.transforms.exchange.spool import Spool, scratch_spool
from recordmill.transforms.kernels.arrays import Indices


@dataclass(frozen=True)
class Share:
    """A share holds a run's rows in a stretch of buckets, the first of which is bucket number `first`."""

    run: Run
    first: int
    bounds: Indices
    """The bounds within the stretch."""
    single: tuple[bool, ...]
    """For each of its buckets, whether it holds a single key."""


@dataclass(frozen=True)
class Bucket:
    """A bucket holds all the rows of a range of keys. Only one with a `single_key` may be too large for memory."""

    index: int
    runs: list[Run]
    single_key: bool = False

    @classmethod
    def of(cls, tables: Iterable[tuple[str, pa.Table]]) -> "Bucket":
        """Make one bucket of tables that are already in memory, each with its side."""
        return cls(0, [Run(side, Spool().put(table), key_sum(table)) for side, table in tables])

    def nbytes(self, side: str) -> int:
        return sum(run.block.nbytes for run in self.runs if run.side == side)

    def is_oversized(self, side: str) -> bool:
        """Return whether a side has too many rows of the bucket's one key to load them at once."""
        return self.single_key and self.nbytes(side) > 2 * runs.RUN_BYTES

    def table(self, side: str) -> pa.Table | None:
        tables = [run.block.load() for run in self.runs if run.side == side]
        return concat(tables) if tables else None

    def tables(self, side: str) -> Iterator[pa.Table]:
        """Yield the rows of a side, a bounded piece at a time."""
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

    def ranges(self, side: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield a side as tables that fit in memory and follow one another by the key, and then by `columns`.

        The caller sorts each table. Where an oversized bucket is divided, a column takes the place of its one key.
        """
        if not columns or not self.is_oversized(side):
            if (table := self.table(side)) is not None:
                yield table
            return
        with scratch_spool() as spool:
            writer, made = RunWriter(spool), list[tuple[Run, Sample]]()
            for table in self.tables(side):
                made += writer.add(side, table.drop_columns(KEY).append_column(KEY, table[columns[0]]))
            made += writer.flush()
            bounds = Sample.merge(sample for _, sample in made).bounds()
            for bucket in _divide([run for run, _ in made], 0, bounds, _single_keys(bounds).tolist()):
                yield from bucket.ranges(side, columns[1:])


def shares(run: Run, bounds: Indices) -> Iterator[tuple[int, Share]]:
    """Cut a run for the shuffle, into at most `FAN_OUT` shares."""
    stride, single = len(bounds) // runs.FAN_OUT + 1, _single_keys(bounds)
    for index, part in cut(run, bounds[stride - 1 :: stride]):
        first = index * stride
        inner = bounds[first : first + stride - 1].copy()
        yield index, Share(part, first, inner, tuple(single[first : first + stride].tolist()))


def open_buckets(element: tuple[int, Iterable[Share]], counter: RowCounter, stage: Stage) -> Iterator[Bucket]:
    """Yield the buckets in one output of an exchange, in key order, and count their rows as received by `stage`.

    Each bucket can be read until the next is asked for.
    """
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
        for bucket in _divide(held, share.first, share.bounds, share.single):
            for run in bucket.runs:
                counter.received(stage, len(run.block), run.key_sum)
            yield bucket


def _divide(held: list[Run], first: int, bounds: Indices, single: Sequence[bool]) -> Iterator[Bucket]:
    divided: dict[int, list[Run]] = {}
    for run in held:
        parts = cut(run, bounds) if len(bounds) else [(0, run)]
        for index, part in parts:
            divided.setdefault(index, []).append(part)
    for index in sorted(divided):
        yield Bucket(first + index, divided[index], single[index])


def _single_keys(bounds: Indices) -> np.ndarray:
    """Return for each bucket whether its bounds leave room for only one key."""
    return np.concatenate([[False], np.diff(bounds) == 1, [False]])
