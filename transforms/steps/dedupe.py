"""The `dedupe` step."""

from collections.abc import Iterator

import numpy as np

from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, number_array
from recordmill.transforms.kernels.hashing import combine, hash_keys
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import concat, keys_of
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import ROWS, find_groups, key_columns, keyed, missing_keys
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import Keyed, KeyedStep, RowEffect
from recordmill.transforms.steps.internal.splits import SPLIT_COLUMN


class Dedupe(KeyedStep[list[str]]):
    """Keep one row for each key: the first held-out row, or else the first row. Rows with a missing key all stay.

    Duplicates within a batch are dropped before the shuffle.
    """

    effect = RowEffect.FEWER

    def __init__(self, options: list[str], at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.key = [name for name in options if name != SPLIT_COLUMN] or options
        self._training_split = spec.training_split

    def bind(self, scope: Scope) -> None:
        for name in self.options:
            scope.read(name, how=ReadAs.KEY if name in self.key else ReadAs.VALUE)

    def partition(self, batch: Batch, context: StepContext) -> Iterator[Keyed]:
        hashes = hash_keys(0, key_columns(batch, self.options))
        # A row without a key is hashed by its position, so that it matches no other row.
        missing = missing_keys(key_columns(batch, self.key))
        hashes[missing] = combine(1, *(index[missing] for index in (batch.split, batch.position, *batch.child_indices)))
        kept = self._rows_to_keep(batch, hashes, context)
        yield ROWS, keyed(context.counter.to_table(batch.take(kept)), hashes[kept])

    def merge(self, bucket: Bucket, context: StepContext) -> Iterator[Batch]:
        kept = None
        for table in bucket.tables(ROWS):
            table = table if kept is None else concat([kept, table])
            kept = table.take(number_array(self._rows_to_keep(Batch.from_table(table), keys_of(table), context)))
        if kept is not None:
            batch = Batch.from_table(kept)
            yield from batch.slices(batch.row_sizes())

    def _rows_to_keep(self, batch: Batch, hashes: Indices, context: StepContext) -> Indices:
        """Return the index of the row to keep for each key, and count the others as filtered."""
        is_training = batch.split == self._training_split
        order_by = [is_training.astype(np.int64)] if is_training.any() and not is_training.all() else []
        order, offsets = find_groups(batch, hashes, key_columns(batch, self.options), order_by)
        context.count(Count.FILTERED, len(batch) - (len(offsets) - 1))
        return np.sort(order[offsets[:-1]])
