"""A hash table from byte strings to integers, for counting tokens and for looking up their ids."""

from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING, Indices, empty, text_array
from recordmill.transforms.kernels.hashing import first_word, hash_bytes
from recordmill.transforms.kernels.intrinsics import load64
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutInts, Strided, inline, kernel
from recordmill.transforms.kernels.spans import Spans, copy_short

UNKNOWN = -1
_NO_WEIGHTS = np.zeros(0, np.int64)
_INDEX = 0xFFFFFFFF


class TokenTable:
    """Tokens in the order in which they were first added, each with the sum of its weights.

    A slot is two words: the token's first eight bytes, then its size above its index plus one. Short tokens are
    thus compared whole within the slot, and longer ones against the stored bytes.
    """

    def __init__(self, spans: Spans | None = None, weights: Indices = _NO_WEIGHTS, capacity: int = 64) -> None:
        self.size = 0
        self._data, self._offsets = empty(1024, np.uint8), np.zeros(1, np.int64)
        self._resize(max(capacity, len(spans or ())))
        if spans is not None:
            self.add(spans, weights)

    def __reduce__(self) -> tuple[Any, ...]:
        offsets = self._offsets[: self.size + 1].copy()
        return TokenTable, (Spans(self._data[: offsets[-1]].copy(), offsets[:-1], offsets[1:]), self.values.copy())

    @property
    def nbytes(self) -> int:
        """The size of the tokens."""
        return int(self._offsets[self.size])

    @property
    def spans(self) -> Spans:
        return Spans(self._data, self._offsets[: self.size], self._offsets[1 : self.size + 1])

    @property
    def tokens(self) -> pa.Array:
        return text_array(self._offsets[: self.size + 1], self._data[: self.nbytes], STRING)

    @property
    def values(self) -> Indices:
        return self._values[: self.size]

    def add(self, spans: Spans, weights: Indices = _NO_WEIGHTS) -> None:
        """Add each span's weight, by default 1, to its token."""
        done = 0
        while True:
            table = self._slots, self._data, self._offsets, self._values
            done, self.size = _add(spans.data, spans.starts, spans.ends, weights, done, *table, self.size)
            if done == len(spans):
                return
            if self.size == len(self._values):
                self._resize(4 * self.size if self.size < 1 << 16 else 2 * self.size)
            else:
                data = empty(2 * (len(self._data) + spans.ends[done] - spans.starts[done]), np.uint8)
                data[: self.nbytes] = self._data[: self.nbytes]
                self._data = data

    def lookup(self, spans: Spans) -> Indices:
        """Each span's value, or `UNKNOWN`."""
        out = empty(len(spans))
        _lookup(spans.data, spans.starts, spans.ends, self._slots, self._data, self._offsets, self._values, out)
        return out

    def _resize(self, capacity: int) -> None:
        capacity = 1 << (capacity - 1).bit_length()
        offsets, values = empty(capacity + 1), empty(capacity)
        offsets[: self.size + 1] = self._offsets[: self.size + 1]
        if self.size:
            values[: self.size] = self.values
        self._offsets, self._values, self._slots = offsets, values, empty(4 * capacity)
        self._slots.fill(0)
        if self.size:
            _rehash(self._slots, self._data, self._offsets, self.size)


@inline
def _same_tail(data: Bytes, start: int, stored: Bytes, at: int, size: int) -> bool:
    """Whether two strings of over eight bytes agree after the first eight."""
    offset = 8
    while offset < size - 8 and load64(data, start + offset) == load64(stored, at + offset):
        offset += 8
    return offset >= size - 8 and load64(data, start + size - 8) == load64(stored, at + size - 8)


@inline
def _probe(data: Bytes, start: int, size: int, word: int, slots: Ints, stored: Bytes, offsets: Ints) -> tuple[int, int]:
    """The byte offset of a token's slot and its index, or of the free slot where it belongs and -1."""
    mask = 8 * len(slots) - 16
    at = hash_bytes(data, start, size, word) & mask
    while True:
        entry = load64(slots, at + 8)
        index = (entry & _INDEX) - 1
        if entry == 0:
            return at, -1
        alike = (load64(slots, at) == word) & (entry >> 32 == size)
        if alike and (size <= 8 or _same_tail(data, start, stored, offsets[index], size)):
            return at, index
        at = at + 16 & mask


@kernel
def _add(
    data: Bytes,
    starts: Strided,
    ends: Strided,
    weights: Ints,
    first: int,
    slots: OutInts,
    stored: OutBytes,
    offsets: OutInts,
    values: OutInts,
    count: int,
) -> tuple[int, int]:
    """Add spans from `first` until the table is full. Returns the next span and the number of tokens."""
    for span in range(first, len(starts)):
        start, size = starts[span], ends[span] - starts[span]
        word = first_word(data, start, size)
        at, index = _probe(data, start, size, word, slots, stored, offsets)
        if index < 0:
            if count == len(values) or offsets[count] + size + 16 > len(stored):
                return span, count
            copy_short(stored, offsets[count], data, start, size)
            offsets[count + 1], values[count] = offsets[count] + size, 0
            slots[at >> 3], slots[(at >> 3) + 1] = word, size << 32 | count + 1
            index = count
            count += 1
        values[index] += weights[span] if len(weights) else 1
    return len(starts), count


@kernel
def _lookup(
    data: Bytes, starts: Strided, ends: Strided, slots: Ints, stored: Bytes, offsets: Ints, values: Ints, out: OutInts
) -> None:
    for span in range(len(starts)):
        start, size = starts[span], ends[span] - starts[span]
        _, index = _probe(data, start, size, first_word(data, start, size), slots, stored, offsets)
        out[span] = UNKNOWN if index < 0 else values[index]


@kernel
def _rehash(slots: OutInts, stored: Bytes, offsets: Ints, count: int) -> None:
    for index in range(count):
        start, size = offsets[index], offsets[index + 1] - offsets[index]
        word = first_word(stored, start, size)
        at, _ = _probe(stored, start, size, word, slots, stored, offsets)
        slots[at >> 3], slots[(at >> 3) + 1] = word, size << 32 | index + 1
