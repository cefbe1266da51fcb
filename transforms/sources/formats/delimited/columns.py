"""The cells of a block are sorted into its columns here, if every record has the same number of fields."""

from collections.abc import Sequence

import numpy as np

from recordmill.transforms.kernels.arrays import empty
from recordmill.transforms.kernels.intrinsics import LANES, load64, store64
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutInts, kernel
from recordmill.transforms.kernels.spans import Spans, copy_short

_MANY_COLUMNS, _SHORT_CELL = 8, 24


def columns_of(fields: Spans, stride: int, places: Sequence[int]) -> list[Spans]:
    """Return the cells at some places of records that have `stride` fields each.

    Many columns of short cells are copied apart in one sweep. Otherwise each column would fetch the whole block into
    the processor's cache again, for a few bytes of each line.
    """
    if len(places) < _MANY_COLUMNS or len(fields.data) > _SHORT_CELL * len(fields):
        return [fields[place::stride] for place in places]
    starts, ends, wanted = np.ascontiguousarray(fields.starts), np.ascontiguousarray(fields.ends), np.array(places)
    rows, sizes = len(fields) // stride, np.full(len(places), LANES)  # A copy may write past its column's last cell.
    _add_sizes(starts, ends, stride, wanted, sizes)
    data, offsets = empty(sizes.sum(), np.uint8), empty(len(places) * (rows + 1))
    offsets[:: rows + 1] = np.cumsum(sizes) - sizes
    _copy_apart(fields.data, starts, ends, stride, wanted, offsets, data)
    return [Spans(data, column[:-1], column[1:]) for column in offsets.reshape(len(places), -1)]


@kernel
def _add_sizes(starts: Ints, ends: Ints, stride: int, places: Ints, sizes: OutInts) -> None:
    for first in range(0, len(starts), stride):
        for column in range(len(places)):
            field = 8 * (first + load64(places, 8 * column))
            sizes[column] += load64(ends, field) - load64(starts, field)


@kernel
def _copy_apart(
    data: Bytes, starts: Ints, ends: Ints, stride: int, places: Ints, offsets: OutInts, out: OutBytes
) -> None:
    """Fill in each column's offsets after its first, and its bytes. A few rows at a time keep the text in the cache."""
    rows = len(starts) // stride
    for first in range(0, rows, 32):
        for column in range(len(places)):
            slot, place = 8 * (column * (rows + 1) + first), load64(places, 8 * column)
            at = load64(offsets, slot)
            for row in range(first, min(first + 32, rows)):
                start = load64(starts, 8 * (row * stride + place))
                size = load64(ends, 8 * (row * stride + place)) - start
                copy_short(out, at, data, start, size)
                at, slot = at + size, slot + 8
                store64(offsets, slot, at)
