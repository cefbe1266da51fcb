"""The receiving side of the exchange turns the shares of all runs into buckets that fit in memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa

from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.shuffle import runs
from recordmill.transforms.shuffle.runs import KEY, Run, RunWriter, Sample, concat, key_sum
from recordmill.transforms.shuffle.shares import Share, Stretch, grouped, merged_runs
from recordmill.transforms.shuffle.spill import Spool, scratch_spool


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
            for bucket in divide([run for run, _ in made], Stretch.whole(bounds)):
                yield from bucket.ranges(side, columns[1:])


def open_buckets(element: tuple[int, Iterable[Share]], counter: RowCounter, stage: Stage) -> Iterator[Bucket]:
    """Yield the buckets in one output of an exchange, in key order, and count their rows as received by `stage`.

    Each bucket can be read until the next is asked for.
    """
    for bucket in _buckets(element[1]):
        for run in bucket.runs:
            counter.received(stage, len(run.block), run.key_sum)
        yield bucket


def divide(held: Iterable[Run], stretch: Stretch) -> Iterator[Bucket]:
    """Yield the buckets of runs that are all on this machine, in key order."""
    for _, received in grouped(held, stretch):
        yield from _buckets(received)


def _buckets(received: Iterable[Share]) -> Iterator[Bucket]:
    """Yield the buckets of one stretch. Shares that came as bytes wait on the disk, since they may be very many."""
    others = iter(received)
    first = next(others)
    stretch, folder, received = first.stretch, first.run.block.folder, chain([first], others)
    if stretch.buckets == 1 and folder:
        yield Bucket(stretch.first, [share.run for share in received], stretch.single_key)
        return
    with scratch_spool(folder) as spool:
        held = list(merged_runs(received, spool))
        if stretch.buckets == 1:
            yield Bucket(stretch.first, held, stretch.single_key)
        else:
            yield from divide(held, stretch)
