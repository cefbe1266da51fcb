"""A stable sort of rows by several int64 keys.

It is a most-significant-digit radix sort that chooses the digits from each range's smallest and largest key.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import Indices, empty, is_text, numbers_of, take, valid_of
from recordmill.transforms.kernels.hashing import first_word
from recordmill.transforms.kernels.intrinsics import leading_zeros, shift_right, wrapping_subtract
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.spans import Spans

_SMALL = 16
_DIGIT_BITS = 11
_PREFIX_BYTES = 24


def sort_order(*keys: Indices) -> Indices:
    """Return the indices that sort rows by the first key, then the second, and so on. Ties keep their order."""
    rows = len(keys[0])
    order, starts = np.arange(rows), np.array([0, rows])
    sorted_keys, spare, spare_order = empty(rows), empty(rows), empty(rows)
    counts, pending = empty((1 << _DIGIT_BITS) + 1), empty(2 * (rows // _SMALL + 2))
    for index, key in enumerate(keys):
        _sort_ranges(np.ascontiguousarray(key), starts, order, sorted_keys, spare, spare_order, counts, pending)
        if index + 1 < len(keys):
            ties = empty(rows + 2)
            starts = ties[: _find_ties(sorted_keys, starts, ties)]
            if not len(starts):
                break
    return order


def sort_keys(column: pa.Array) -> Sequence[Indices]:
    """Return keys that order a column's values, with nulls last. Keys of text compare only within one call."""
    kind = column.type
    if kind == pa.int64() or pa.types.is_timestamp(kind):
        key = numbers_of(column, np.int64)
    elif pa.types.is_signed_integer(kind):
        key = numbers_of(column.cast(pa.int64()), np.int64)
    elif pa.types.is_floating(kind):
        numbers = numbers_of(column.cast(pa.float64()), np.float64) + 0.0
        bits = np.where(np.isnan(numbers), np.nan, numbers).view(np.int64)
        key = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    elif pa.types.is_null(kind):
        return []
    elif is_text(kind) and not column.null_count:
        return _text_keys(column)
    else:
        return [numbers_of(pc.rank(column, tiebreaker="dense"), np.int64)]
    valid = valid_of(column)
    return [key] if valid is None else [(~valid).astype(np.int64), key * valid]


def _text_keys(texts: pa.Array) -> list[Indices]:
    """Return keys that order texts.

    They are the first bytes as big-endian words, then the length or, for the few longer texts, their rank among those.
    """
    spans = Spans.of(texts)
    last = spans.ends - spans.starts
    keys = first_words(texts, -(-min(int(last.max(initial=0)), _PREFIX_BYTES) // 8))
    long = np.flatnonzero(last > _PREFIX_BYTES)
    last[long] = _PREFIX_BYTES + numbers_of(pc.rank(take(texts, long), tiebreaker="dense"), np.int64)
    return [*keys, last]


def first_words(texts: pa.Array, count: int) -> list[Indices]:
    """Return `count` keys that order texts by their first `8 * count` bytes."""
    spans = Spans.of(texts)
    keys = [empty(len(texts)) for _ in range(count)]
    for index, key in enumerate(keys):
        _load_words(spans.data, spans.starts, spans.ends, 8 * index, key)
        key.byteswap(inplace=True)
        key ^= np.iinfo(np.int64).min
    return keys


@kernel
def _load_words(data: Bytes, starts: Ints, ends: Ints, skip: int, out: OutInts) -> None:
    for index in range(len(out)):
        out[index] = first_word(data, starts[index] + skip, max(ends[index] - starts[index] - skip, 0))


@inline
def _insertion_sort(keys: OutInts, order: OutInts, start: int, end: int) -> None:
    for index in range(start + 1, end):
        key, row, at = keys[index], order[index], index
        while at > start and keys[at - 1] > key:
            keys[at], order[at] = keys[at - 1], order[at - 1]
            at -= 1
        keys[at], order[at] = key, row


@kernel
def _sort_ranges(
    key: Ints,
    bounds: Ints,
    order: OutInts,
    keys: OutInts,
    spare: OutInts,
    spare_order: OutInts,
    counts: OutInts,
    pending: OutInts,
) -> None:
    """Sort `order` by `key` within each (start, end) pair of `bounds`, and leave the sorted values in `keys`."""
    for pair in range(0, len(bounds), 2):
        for index in range(bounds[pair], bounds[pair + 1]):
            keys[index] = key[order[index]]
        pending[0], pending[1] = bounds[pair], bounds[pair + 1]
        top = 2
        while top:
            top -= 2
            start, end = pending[top], pending[top + 1]
            if end - start <= _SMALL:
                _insertion_sort(keys, order, start, end)
                continue
            low = high = keys[start]
            for index in range(start, end):
                low, high = min(low, keys[index]), max(high, keys[index])
            if low == high:
                continue
            spread = wrapping_subtract(high, low)
            shift = max(64 - leading_zeros(spread) - min(64 - leading_zeros(end - start), _DIGIT_BITS), 0)
            digits = shift_right(spread, shift) + 1
            for digit in range(digits + 1):
                counts[digit] = 0
            for index in range(start, end):
                spare[index], spare_order[index] = keys[index], order[index]
                counts[shift_right(wrapping_subtract(keys[index], low), shift) + 1] += 1
            counts[0] = start
            for digit in range(digits):
                counts[digit + 1] += counts[digit]
            for index in range(start, end):
                digit = shift_right(wrapping_subtract(spare[index], low), shift)
                keys[counts[digit]], order[counts[digit]] = spare[index], spare_order[index]
                counts[digit] += 1
            # Large digits wait for another round. The runs of small ones between them are nearly sorted.
            first = unsorted = start
            for digit in range(digits if shift else 0):
                if counts[digit] - first > _SMALL:
                    _insertion_sort(keys, order, unsorted, first)
                    pending[top], pending[top + 1] = first, counts[digit]
                    top += 2
                    unsorted = counts[digit]
                first = counts[digit]
            _insertion_sort(keys, order, unsorted, first)


@kernel
def _find_ties(keys: Ints, bounds: Ints, ties: OutInts) -> int:
    """Fill `ties` with the (start, end) pairs of the runs of equal keys within `bounds`."""
    count = 0
    for pair in range(0, len(bounds), 2):
        start, end = bounds[pair], bounds[pair + 1]
        for index in range(start + 1, end + 1):
            if index == end or keys[index] != keys[start]:
                if index - start > 1:
                    ties[count], ties[count + 1] = start, index
                    count += 2
                start = index
    return count
