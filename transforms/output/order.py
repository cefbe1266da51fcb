"""Records are put into their final order here, as blocks that know their place in their split."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.output import Output
from recordmill.transforms.kernels.arrays import Indices, canonical, number_array, offsets_of, take
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.records.builder import EncodedRecords
from recordmill.transforms.rows.batch import FAN, LINE_BITS, Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import KEY, keys_of
from recordmill.transforms.shuffle.spill import Block, Spool

RECORD = "record"
_SIDE = "records"
_SALT = 0x73687566666C65
"""Keeps the shuffle independent of the other uses of the seed."""


@dataclass(frozen=True)
class Extent:
    """An extent is what the shard plan needs to know about a block of records."""

    split: int
    order: tuple[int, ...]
    """Blocks of a split follow one another by this."""
    file: int
    """For `shards: per_file`, the input of all its records."""
    weight: int
    heaviest: int


def weights_of(framed: pa.Array, output: Output) -> Indices:
    """Return what each record counts for when shards are cut: 1, or its size up to half a shard."""
    if output.shards is not None:
        return np.ones(len(framed), np.int64)
    return np.minimum(np.diff(offsets_of(framed)), max(output.shard_size // 2, 1))


@dataclass(frozen=True)
class Sink:
    """Takes encoded records. They become (`Extent`, `Block`) at once, or after the exchange if `sorts` is set."""

    outputs: tuple[Output, ...]
    """The output options as they apply to each split."""
    seed: int
    spool: Spool
    exchanged: bool
    """Whether a step has taken the rows out of source order."""

    @property
    def sorts(self) -> bool:
        return self.exchanged or self.outputs[0].shuffle

    def accept(self, records: EncodedRecords) -> Iterator[Any]:
        rows = records.rows
        if not self.sorts:
            yield from self._blocks(records.split, records.framed, rows.position, rows.place(0))
            return
        key = rows.position
        if self.outputs[0].shuffle:
            key = combine(self.seed ^ _SALT, rows.position, *rows.fan)
            if self.outputs[0].shards == "per_file":
                key = rows.position >> LINE_BITS << LINE_BITS | key & (1 << LINE_BITS) - 1
        table = Batch({}, rows.position, rows.split, rows.fan).to_table()
        yield _SIDE, table.append_column(KEY, number_array(key)).append_column(RECORD, records.framed)

    def sort(self, bucket: Bucket) -> Iterator[tuple[Extent, Block]]:
        """Yield the blocks of one bucket of the exchange."""
        fan = []
        if bucket.is_oversized(_SIDE) and not self.outputs[0].shuffle:
            # The key is the position, and the children of this one row are too many for one table.
            fan = [name for name in bucket.runs[0].block.load().column_names if name.startswith(FAN)]
        for number, table in enumerate(bucket.ranges(_SIDE, fan)):
            rows = Batch.from_table(table)
            keys = keys_of(table) if self.outputs[0].shuffle else rows.position
            order = sort_order(rows.split, keys, rows.position, *rows.fan)
            framed = take(canonical(table[RECORD]), order)
            del table
            for start, stop in _stretches(rows.split[order]):
                split, position = int(rows.split[order[start]]), rows.position[order[start:stop]]
                yield from self._blocks(split, framed[start:stop], position, (bucket.index, number))

    def _blocks(
        self, split: int, framed: pa.Array, position: Indices, order: tuple[int, ...]
    ) -> Iterator[tuple[Extent, Block]]:
        output = self.outputs[split]
        block, weights = self.spool.put(pa.table({RECORD: framed})), weights_of(framed, output)
        files = position >> LINE_BITS
        for start, stop in _stretches(files) if output.shards == "per_file" else [(0, len(framed))]:
            weight, heaviest = int(weights[start:stop].sum()), int(weights[start:stop].max())
            yield Extent(split, (*order, start), int(files[start]), weight, heaviest), block.slice(start, stop)


def output_of_split(output: Output, split: str) -> Output:
    """Return the output options with `shards` settled for one split."""
    return output.model_copy(update={"shards": output.shards.get(split)}) if isinstance(output.shards, dict) else output


def _stretches(values: Indices) -> Iterator[tuple[int, int]]:
    """Give the start and stop of each run of equal values."""
    return pairwise([0, *(np.flatnonzero(np.diff(values)) + 1).tolist(), len(values)])
