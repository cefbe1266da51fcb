"""The `dedupe` step."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, number_array
from recordmill.transforms.kernels.hashing import combine, hash_keys
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import concat, keys_of
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.keys import ROWS, find_groups, key_columns, keyed, missing_keys
from recordmill.transforms.steps.base.step import Context, RowEffect, Step
from recordmill.transforms.steps.split_names import SPLIT_COLUMN


class Dedupe(Step):
    """Keep one row of each key: the first that is held out, or else the first. Rows without a key all stay.

    Each batch's own copies are filtered before the exchange.
    """

    effect = RowEffect.FEWER
    exchanges = True

    def __init__(self, options: list[str], at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = tuple(ColumnUse.column(name, *at) for name in options)
        self.key = tuple(name for name in options if name != SPLIT_COLUMN) or tuple(options)
        self._training = spec.training_split

    def send(self, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
        hashes = hash_keys(0, key_columns(batch, self.options))
        # Hashed by its place, a row without a key meets no other.
        missing = missing_keys(key_columns(batch, self.key))
        hashes[missing] = combine(1, *(index[missing] for index in (batch.split, batch.position, *batch.fan)))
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
        is_training = batch.split == self._training
        order_by = [is_training.astype(np.int64)] if is_training.any() and not is_training.all() else []
        order, offsets = find_groups(batch, hashes, key_columns(batch, self.options), order_by)
        context.counter.count(self.stage, Count.FILTERED, len(batch) - (len(offsets) - 1))
        return np.sort(order[offsets[:-1]])
