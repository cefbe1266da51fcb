"""Prefix sums over a shuffle: each row's offset in its split, when the rows are laid end to end.

Rows are ordered by key and then by source order, and each has the length in its `WEIGHT` column. Once the bounds are
known, the weights in each bucket are summed over all runs. So every bucket knows where it starts without waiting for
another, and no offset depends on where the bounds fall.
"""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, number_array, offsets_from
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import CHILD_INDEX, POSITION, SPLIT
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import KEY, Run, integers_of, keys_of, take_rows

STREAM = "stream"
"""The shuffle tag of such rows."""
WEIGHT, OFFSET = "weight", "offset"

BySplit = Mapping[int, Indices]
"""By split index, an array with a number for each bucket."""


def bucket_weights(run: Run, bounds: Indices) -> BySplit:
    """Return a run's total weight in each bucket."""
    table = run.block.load()
    cuts = np.concatenate([[0], np.searchsorted(keys_of(table), bounds), [len(table)]])
    splits, weights = integers_of(table, SPLIT), integers_of(table, WEIGHT)
    return {split: np.diff(offsets_from(weights * (splits == split))[cuts]) for split in np.unique(splits).tolist()}


def total_weights(partials: Iterable[BySplit]) -> BySplit:
    total: dict[int, Indices] = {}
    for partial in partials:
        for split, weights in partial.items():
            total[split] = total.get(split, 0) + weights
    return total


def add_offsets(bucket: Bucket, weights: BySplit) -> Iterator[pa.Table]:
    """Yield a bucket's rows in order, with `OFFSET` in place of `KEY` and `WEIGHT`. `weights` cover all runs."""
    next_offset = {split: int(each[: bucket.index].sum()) for split, each in weights.items()}
    names = bucket.runs[0].block.load().column_names if bucket.runs else []
    order_columns = [POSITION, *(name for name in names if name.startswith(CHILD_INDEX))]
    for table in bucket.ranges(STREAM, order_columns):
        table = take_rows(table, sort_order(*(integers_of(table, name) for name in (SPLIT, KEY, *order_columns))))
        splits, totals = integers_of(table, SPLIT), offsets_from(integers_of(table, WEIGHT))
        offsets = totals[:-1].copy()
        for split in np.unique(splits).tolist():
            start, stop = np.searchsorted(splits, [split, split + 1])
            before = next_offset.get(split, 0)
            offsets[start:stop] += before - totals[start]
            next_offset[split] = before + int(totals[stop] - totals[start])
        yield table.drop_columns([KEY, WEIGHT]).append_column(OFFSET, number_array(offsets))
