"""The receiving end of a shuffle: turning the slices of all runs into buckets that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Stage
from recordmill.transforms.shuffle import runs
from recordmill.transforms.shuffle.runs import KEY, Run, RunWriter, Sample, concat, key_sum
from recordmill.transforms.shuffle.shares import Share, Stretch, group_slices, merged_runs
from recordmill.transforms.shuffle.spill import Spool, temporary_spill


@dataclass(frozen=True)
class Bucket:
    """All the rows in a range of keys, as runs. Only a bucket with a `single_key` may be too large for memory."""

    index: int
    """Its number among the shuffle's buckets, in key order."""
    runs: list[Run]
    single_key: bool = False

    @classmethod
    def of(cls, tables: Iterable[tuple[str, pa.Table]]) -> "Bucket":
        """Make a bucket from (tag, table) pairs that are already in memory."""
        return cls(0, [Run(side, Spool().put(table), key_sum(table)) for side, table in tables])

    def nbytes(self, side: str) -> int:
        return sum(run.block.nbytes for run in self.runs if run.side == side)

    def is_oversized(self, side: str) -> bool:
        """Return whether the bucket's single key has too many rows with this tag to load at once."""
        return self.single_key and self.nbytes(side) > 2 * runs.RUN_BYTES

    def table(self, side: str) -> pa.Table | None:
        """Return all the rows with a tag as one table, or None if there are none."""
        tables = [run.block.load() for run in self.runs if run.side == side]
        return concat(tables) if tables else None

    def tables(self, side: str) -> Iterator[pa.Table]:
        """Yield the rows with a tag in tables of bounded size, in no particular order."""
        pending, size = [], 0
        for run in self.runs:
            if run.side == side:
                pending.append(run.block.load())
                size += run.block.nbytes
                if size >= runs.RUN_BYTES:
                    yield concat(pending)
                    pending, size = [], 0
        if pending:
            yield concat(pending)

    def ranges(self, side: str, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield the rows with a tag in tables that fit in memory, and that cover ascending ranges.

        The rows within a table are not sorted. Usually there is only one table.

        Args:
            tag: Which rows to yield.
            columns: The int64 columns by which to split an oversized bucket, in order of priority. The column that is
                used replaces `KEY` in the tables.
        """
        if not columns or not self.is_oversized(side):
            if (table := self.table(side)) is not None:
                yield table
            return
        with temporary_spill() as spool:
            writer, written = RunWriter(spool), list[tuple[Run, Sample]]()
            for table in self.tables(side):
                written += writer.add(side, table.drop_columns(KEY).append_column(KEY, table[columns[0]]))
            written += writer.flush()
            bounds = Sample.merge(sample for _, sample in written).bounds()
            for bucket in local_buckets([run for run, _ in written], Stretch.whole(bounds)):
                yield from bucket.ranges(side, columns[1:])


def open_buckets(element: tuple[int, Iterable[Share]], counter: RowCounter, stage: Stage) -> Iterator[Bucket]:
    """Yield the buckets in one group of a shuffle, in key order, and count their rows as received by `stage`.

    A bucket can be read only until the next one is requested.
    """
    for bucket in _buckets(element[1]):
        for run in bucket.runs:
            counter.received(stage, len(run.block), run.key_sum)
        yield bucket


def local_buckets(local_runs: Iterable[Run], stretch: Stretch) -> Iterator[Bucket]:
    """Yield the buckets of runs that are all on this machine, in key order."""
    for _, received in group_slices(local_runs, stretch):
        yield from _buckets(received)


def _buckets(received: Iterable[Share]) -> Iterator[Bucket]:
    """Yield the buckets of one key range. Slices that arrive as bytes are spilled, since there may be very many."""
    others = iter(received)
    first = next(others)
    stretch, folder, received = first.stretch, first.run.block.folder, chain([first], others)
    if stretch.buckets == 1 and folder:
        yield Bucket(stretch.first, [share.run for share in received], stretch.single_key)
        return
    with temporary_spill(folder) as spool:
        merged = list(merged_runs(received, spool))
        if stretch.buckets == 1:
            yield Bucket(stretch.first, merged, stretch.single_key)
        else:
            yield from local_buckets(merged, stretch)
