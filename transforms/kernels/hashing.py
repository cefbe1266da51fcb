"""64-bit hashes of values and rows.

Splits and the random order of records follow from these hashes, so they must never change.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    empty,
    fields_of,
    is_list,
    is_text,
    items_of,
    numbers_of,
    ranges,
    sums_of,
    valid_of,
)
from recordmill.transforms.kernels.intrinsics import fold, load8, load64, shift_right, wrapping_multiply
from recordmill.transforms.kernels.jit import Bytes, OutInts, Strided, inline, kernel
from recordmill.transforms.kernels.spans import Spans, as_bytes

_A, _B, _C = 0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3, 0x5851F42D4C957F2D
EXACT_FLOATS = 2.0**53
"""The magnitude from which a float64 cannot hold every integer, so that long ids may collide."""


@inline
def scramble(value: int) -> int:
    """Return a one-to-one mix of all 64 bits of a value."""
    value = wrapping_multiply(value ^ shift_right(value, 32) ^ _C, _A)
    value = wrapping_multiply(value ^ shift_right(value, 29), _B)
    return value ^ shift_right(value, 32)


@inline
def first_word(data: Bytes, start: int, size: int) -> int:
    """Return up to eight bytes from `start` as a little-endian integer."""
    if start + 8 <= len(data):
        half = 4 * min(size, 8)
        return load64(data, start) & ~(-1 << half << half)
    word = 0
    for index in range(min(size, 8)):
        word |= load8(data, start + index) << 8 * index
    return word


@inline
def hash_bytes(data: Bytes, start: int, size: int, word: int) -> int:
    """Return the hash of a span whose `first_word` is `word`."""
    state = fold(word ^ _A, _B ^ size << 1)
    if size > 8:
        for at in range(start + 8, start + size - 8, 8):
            state = fold(state ^ load64(data, at), _C)
        state = fold(state ^ load64(data, start + size - 8), _C)
    return state


@kernel
def _hash_spans(data: Bytes, starts: Strided, ends: Strided, out: OutInts) -> None:
    for index in range(len(starts)):
        start, size = starts[index], ends[index] - starts[index]
        out[index] = scramble(hash_bytes(data, start, size, first_word(data, start, size)))


@kernel
def _mix_in(state: Strided, values: Strided, out: OutInts) -> None:
    for index in range(len(values)):
        out[index] = scramble(wrapping_multiply(state[index], _C) ^ values[index])


def hash_spans(spans: Spans) -> Indices:
    out = empty(len(spans))
    _hash_spans(spans.data, spans.starts, spans.ends, out)
    return out


def combine(state: Indices | int, *columns: Indices) -> Indices:
    """Return one hash for each row of several integer columns.

    Args:
        state: A seed, or an earlier hash of each row to continue from.
        columns: The columns to mix in. Their order matters.
    """
    for column in columns:
        out = empty(len(column))
        _mix_in(np.broadcast_to(np.int64(state), len(column)) if isinstance(state, int) else state, column, out)
        state = out
    return np.asarray(state)


def hash_values(array: pa.Array) -> Indices:
    """Return a hash for each value. It ignores a number's type and a time's unit, and null has 0."""
    hashes = _hash_valid(array)
    valid = valid_of(array)
    return hashes if valid is None else hashes * valid


def hash_keys(state: Indices | int, columns: Iterable[pa.Array]) -> Indices:
    """Return one hash for each row of some key columns. `state` is as for `combine`."""
    return combine(state, *(hash_values(column) for column in columns))


def hash_named(columns: Mapping[str, pa.Array], rows: int) -> Indices:
    """Return a hash of each row. It ignores the order and letter case of the names, and the row's null columns."""
    total = np.zeros(rows, np.int64)
    for name, column in columns.items():
        data = as_bytes(name.strip().casefold().encode())
        salt = int(hash_spans(Spans(data, np.zeros(1, np.int64), np.full(1, len(data))))[0])
        hashes = hash_values(column)
        total += combine(salt, hashes) * (hashes != 0)
    return total


def _hash_valid(array: pa.Array) -> Indices:
    kind = array.type
    if pa.types.is_null(kind):
        return np.zeros(len(array), np.int64)
    if is_text(kind):
        return hash_spans(Spans.of(array))
    if is_list(kind):
        offsets, items = items_of(array)
        lengths = np.diff(offsets)
        item_indices = ranges(np.zeros_like(lengths), lengths)
        return combine(lengths, sums_of(combine(item_indices, hash_values(items)), offsets))
    if pa.types.is_struct(kind):
        return combine(2, hash_named(fields_of(array), len(array)))
    if pa.types.is_floating(kind):
        return _hash_floats(numbers_of(array.cast(pa.float64()), np.float64))
    if pa.types.is_decimal(kind):
        return _hash_decimals(array)
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        array = array.cast(pa.time64("us") if pa.types.is_time(kind) else pa.duration("us"), safe=False)
    if pa.types.is_timestamp(kind):
        array = array.cast(pa.timestamp("us"), safe=False)
    elif not (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        return hash_spans(Spans.of(array.cast(STRING)))
    return combine(0, numbers_of(array.cast(pa.int64(), safe=False), np.int64))


def _hash_floats(numbers: np.ndarray) -> Indices:
    whole = (np.abs(numbers) < 2.0**63) & (numbers == np.floor(numbers))
    bits = np.where(np.isnan(numbers), np.nan, numbers).view(np.int64)
    return combine(np.where(whole, 0, 1), np.where(whole, np.where(whole, numbers, 0).astype(np.int64), bits))


def _hash_decimals(array: pa.Array) -> Indices:
    """Hash a decimal as the nearest float or, where floats skip whole numbers, as the low 64 bits of an integer."""
    numbers = numbers_of(array.cast(STRING).cast(pa.float64()), np.float64)  # A direct cast rounds by the scale.
    hashes, large = _hash_floats(numbers), np.abs(numbers) >= EXACT_FLOATS
    if large.any():
        integers = numbers_of(array.filter(large).cast(pa.decimal256(76, 0), safe=False), "V32")
        hashes[large] = combine(0, integers.view(np.int64)[::4].copy())
    return hashes
