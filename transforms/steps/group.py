"""The `group` step."""

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.base import format_size
from recordmill.schemas.errors import Location, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, list_array, number_array, offsets_from, ranges, sums_of
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.hidden_columns import SOURCE_ROWS
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import concat
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.keys import ROWS, keyed, split_hashes
from recordmill.transforms.steps.base.step import Keyed
from recordmill.transforms.steps.grouping import GroupingStep, gather_lists

_REJECTS_AT_ONCE = 16384


class Group(GroupingStep[models.Group]):
    """Make one row for each key and split, at its earliest row's position. Rows past `first` or `last` are filtered."""

    def __init__(self, options: models.Group, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self._max_rows = options.first or options.last
        self._max_bytes = spec.limits.max_group_size

    def partition(self, batch: Batch, context: StepContext) -> Iterator[Keyed]:
        batch = self.reject_missing_keys(batch, context)
        table = keyed(batch.to_table(), split_hashes(batch, self.key))
        yield ROWS, self._trim(table, context) if self._max_rows else table

    def merge(self, bucket: Bucket, context: StepContext) -> Iterator[Batch]:
        if self._max_rows:
            table = None
            for more in bucket.tables(ROWS):
                table = self._trim(more if table is None else concat([table, more]), context)
        elif bucket.single_key and self._size_of(bucket) > self._max_bytes:
            for piece in bucket.tables(ROWS):
                yield from self._reject(Batch.from_table(piece), np.arange(len(piece)), context)
            return
        else:
            table = bucket.table(ROWS)
        if table is None:
            return
        batch, order, offsets = self.sort_rows(table)
        sizes, lengths = batch.row_sizes(), np.diff(offsets)
        if sizes.sum() > self._max_bytes and (is_large := sums_of(sizes[order], offsets) > self._max_bytes).any():
            is_rejected = np.repeat(is_large, lengths)
            yield from self._reject(batch, np.sort(order[is_rejected]), context)
            order, offsets = order[~is_rejected], offsets_from(lengths[~is_large])
        context.count(Count.MERGED, (np.diff(offsets) - 1).sum())
        grouped = self._gather(batch, order, offsets, context)
        if context.makes_records and SOURCE_ROWS not in batch.hidden:
            # Where nothing fans out, the source rows are only counted, and their positions need not be fetched.
            rows = batch.position[order] if batch.child_indices or context.planned.fan_out_follows else order
            grouped = grouped.with_hidden({SOURCE_ROWS: list_array(offsets, number_array(rows))})
        del table, batch, order, sizes
        yield from grouped.slices(grouped.row_sizes())

    def _size_of(self, bucket: Bucket) -> int:
        return sum(int(Batch.from_table(table).row_sizes().sum()) for table in bucket.tables(ROWS))

    def _trim(self, table: pa.Table, context: StepContext) -> pa.Table:
        """Keep only the `first` or `last` rows of each key."""
        _, order, offsets = self.sort_rows(table)
        lengths = np.minimum(np.diff(offsets), self._max_rows or 0)
        kept = order[ranges(offsets[:-1] if self.options.first else offsets[1:] - lengths, lengths)]
        context.count(Count.FILTERED, len(table) - len(kept))
        return table.take(number_array(kept))

    def _gather(self, batch: Batch, order: Indices, offsets: Indices, context: StepContext) -> Batch:
        """Return one row for each group, with lists in all columns but the key."""
        keys = replace(batch.select(self.options.by), hidden={})
        if batch.child_indices:
            by_source = sort_order(batch.position, *batch.child_indices)
            ranks = np.empty_like(by_source)
            ranks[by_source] = np.arange(len(batch))
            grouped = keys.take(by_source[np.minimum.reduceat(ranks[order], offsets[:-1])])
        else:
            earliest = np.minimum.reduceat(batch.position[order], offsets[:-1])
            grouped = replace(keys.take(order[offsets[:-1]]), position=earliest)
        columns = {name: c for name, c in batch.select(context.keep).columns.items() if name not in self.options.by}
        grouped = grouped.with_columns(gather_lists(columns, order, offsets))
        return grouped.with_hidden(gather_lists(batch.hidden, order, offsets))

    def _reject(self, batch: Batch, rows: Indices, context: StepContext) -> Iterator[Batch]:
        """Reject the rows of oversized groups in chunks. An empty batch after each lets the caller flush them."""

        @functools.cache
        def message(*values: str) -> str:
            key = ", ".join(f"{name} = {value}" for name, value in zip(self.key, values, strict=True))
            return (
                f"the group with {key} is larger than {format_size(self._max_bytes)}; "
                "keep its `first` or `last` rows, or raise limits.max_group_size"
            )

        def describe(row: int) -> str:
            return message(*(excerpt(batch.columns[name][row].as_py()) for name in self.key))

        for start in range(0, len(rows), _REJECTS_AT_ONCE):
            row_errors = row_errors_at(rows[start : start + _REJECTS_AT_ONCE], Reason.GROUP_TOO_LARGE, describe)
            context.reject_to_mask(batch, row_errors)
            yield Batch.empty({})
