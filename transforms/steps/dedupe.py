"""This is the `dedupe` step."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.exchange.runs import concat, keys_of
from recordmill.transforms.kernels.arrays import Indices, number_array
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.keys import ROWS, find_groups, keyed, split_hashes
from recordmill.transforms.steps.step import Context, RowEffect, Step


class Dedupe(Step):
    """Keeps the first row of each key in each split. The others are filtered, each batch's own before the exchange."""

    effect = RowEffect.FEWER
    exchanges = True

    def __init__(self, options: list[str], at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = tuple(ColumnUse.column(name, *at) for name in options)
        self.key = tuple(options)

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        hashes = split_hashes(batch, self.options)
        firsts = self._firsts(batch, hashes, context)
        yield ROWS, keyed(context.counter.to_table(batch.take(firsts)), hashes[firsts])

    def merge(self, bucket: Bucket, context: Context) -> Iterator[Batch]:
        kept = None
        for table in bucket.tables(ROWS):
            table = table if kept is None else concat([kept, table])
            kept = table.take(number_array(self._firsts(Batch.from_table(table), keys_of(table), context)))
        if kept is not None:
            batch = Batch.from_table(kept)
            yield from batch.slices(batch.row_sizes())

    def _firsts(self, batch: Batch, hashes: Indices, context: Context) -> Indices:
        order, offsets = find_groups(batch, hashes, self.options)
        context.counter.count(self.stage, Count.FILTERED, len(batch) - (len(offsets) - 1))
        return np.sort(order[offsets[:-1]])
