"""Hash the source values that each row's records are made from, so that splits can be compared."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.kernels.arrays import (
    Indices,
    is_list,
    is_text,
    items_of,
    number_array,
    offsets_of,
    row_sizes,
    sums_of,
)
from recordmill.transforms.kernels.hashing import hash_named
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.parts import LINE_COLUMN
from recordmill.transforms.read.reader import FILE_COLUMN
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.notes import ROW_HASH
from recordmill.transforms.steps.step import Context, Step

LONG_BYTES = 32
"""A text or list of this size is unlikely to repeat by chance."""


class SampleRows(Step):
    """Leaves a hash of the used columns in a hidden column. Its lowest bit is set if the row holds a long value."""

    statistics_notes = (ROW_HASH,)

    def __init__(self, uses: Sequence[ColumnUse], *, all_columns: bool) -> None:
        """`all_columns` is for specs with a `python` step, which may use any column."""
        self.options, self.at, self.stage = None, ("splits",), Stage(StageKind.STEP, "row sample")
        self.reads, self.reads_whole_row = tuple(uses), all_columns

    def columns_among(self, available: Sequence[str]) -> list[str]:
        """Return the columns to hash. A row stays the same row when lines are added above it."""
        present = set(available)
        used = {name for use in self.reads for name in use.resolve(present)}
        if self.reads_whole_row:
            used |= present - {FILE_COLUMN}
        return sorted(used & present - {LINE_COLUMN})

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        columns = {name: batch.column(name) for name in self.columns_among(list(batch.columns))}
        is_long = np.zeros(len(batch), bool)
        for column in columns.values():
            is_long |= _value_bytes(column) >= LONG_BYTES
        yield batch.with_notes({ROW_HASH: number_array(hash_named(columns, len(batch)) & ~1 | is_long)})


def _value_bytes(column: pa.Array) -> Indices:
    """Return the size of each value's content."""
    if is_text(column.type):
        return np.diff(offsets_of(column))
    if is_list(column.type):
        offsets, items = items_of(column)
        return sums_of(np.ascontiguousarray(_value_bytes(items)), offsets)
    if pa.types.is_struct(column.type):
        return np.max([np.zeros(len(column), np.int64), *map(_value_bytes, column.flatten())], axis=0)
    return np.broadcast_to(np.int64(row_sizes(column)), len(column))
