"""A hash table from byte strings to integers, for counting tokens and looking up their ids."""

from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.kernels.arrays import STRING, Indices, empty, text_array
from recordmill.transforms.kernels.hashing import first_word, hash_bytes
from recordmill.transforms.kernels.intrinsics import fold, load32, load64, prefetch, shift_right, store64
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutInts, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans, copy_short

UNKNOWN = -1
_NO_WEIGHTS = np.zeros(0, np.int64)
_MAX_INLINE_SIZE, _LONG, _KEY_BITS = 12, 15, 36
_MAX_TOKENS = 1 << 63 - _KEY_BITS
_SALTS = (0x2D358DCCAA6C78A5, 0x4B33A62ED433D4A3)
_PREFETCH_COUNT = 64
_MASKS = (np.arange(16) < np.arange(_MAX_INLINE_SIZE + 1)[:, None]).astype(np.uint8).ravel() * np.uint8(255)
"""For each token size, a 16-byte mask that keeps that many bytes."""


class TokenTable:
    """Tokens in insertion order, each with the sum of its weights.

    A slot is 16 bytes: 12 bytes of the token, 4 bits for its size, and its index plus one. A short token is therefore
    compared within the slot. A longer one has its hash and size there, and is then compared with the stored bytes.

    Incremental datasets store pickles of this class, so its name and module must not change.
    """

    def __init__(self, spans: Spans | None = None, weights: Indices = _NO_WEIGHTS, capacity: int = 64) -> None:
        self.size = 0
        self._data, self._offsets, self._slots = empty(1024, np.uint8), np.zeros(1, np.int64), _NO_WEIGHTS
        self._resize(max(capacity, len(spans or ())))
        if spans is not None:
            self.add(spans, weights)

    def __reduce__(self) -> tuple[Any, ...]:
        offsets = self._offsets[: self.size + 1].copy()
        return TokenTable, (Spans(self._data[: offsets[-1]].copy(), offsets[:-1], offsets[1:]), self.values.copy())

    @property
    def nbytes(self) -> int:
        """The total size of the tokens."""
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
            table = empty(4 * _PREFETCH_COUNT), self._slots, self._data, self._offsets, self._values
            done, self.size = _add(*_contiguous(spans), weights, done, *table, self.size)
            if done == len(spans):
                return
            if self.size == len(self._values):
                self._resize(4 * self.size if self.size < 1 << 16 else 2 * self.size)
            else:
                data = empty(2 * (len(self._data) + spans.ends[done] - spans.starts[done]), np.uint8)
                data[: self.nbytes] = self._data[: self.nbytes]
                self._data = data

    def lookup(self, spans: Spans) -> Indices:
        """Return each span's value, or `UNKNOWN` for one that is not in the table."""
        out = empty(len(spans))
        table = empty(4 * _PREFETCH_COUNT), self._slots, self._data, self._offsets, self._values
        _lookup(*_contiguous(spans), *table, out)
        return out

    def _resize(self, capacity: int) -> None:
        capacity = 1 << (capacity - 1).bit_length()
        if capacity > _MAX_TOKENS:
            raise RecordmillError(
                f"a vocabulary cannot hold more than {_MAX_TOKENS:,} tokens; set its `size` or `min_count`"
            )
        offsets, values = empty(capacity + 1), empty(capacity)
        offsets[: self.size + 1] = self._offsets[: self.size + 1]
        if self.size:
            values[: self.size] = self.values
        slots = empty(2 * capacity * (4 if capacity <= 1 << 18 else 2))  # Emptier tables mispredict fewer branches.
        slots.fill(0)
        if self.size:
            _rehash(self._slots, slots)
        self._offsets, self._values, self._slots = offsets, values, slots


def _contiguous(spans: Spans) -> tuple[Bytes, Ints, Ints]:
    return spans.data, np.ascontiguousarray(spans.starts), np.ascontiguousarray(spans.ends)


@outline
def _slow_key(data: Bytes, start: int, size: int) -> tuple[int, int]:
    """Return a slot's two words, without the index, for a token that is long or at the very end of its buffer."""
    if size > _MAX_INLINE_SIZE:
        return hash_bytes(data, start, size, load64(data, start)), size & 0xFFFFFFFF | _LONG << 32
    return first_word(data, start, size), first_word(data, start + 8, max(size - 8, 0)) | size << 32


@inline
def _home_slot(first: int, second: int, slots: Ints) -> int:
    """Return the byte offset of the slot at which a key's search starts."""
    return fold(first ^ _SALTS[0], second ^ _SALTS[1]) >> 8 & 8 * len(slots) - 16


@inline
def _prefetch_slots(data: Bytes, starts: Ints, ends: Ints, begin: int, slots: Ints, staged: OutInts) -> int:
    """Write the key and home slot of the next few spans to `staged`, and prefetch the slots. Return the count."""
    count = min(len(starts) - begin, _PREFETCH_COUNT)
    for item in range(count):
        start = load64(starts, 8 * (begin + item))
        size = load64(ends, 8 * (begin + item)) - start
        if size <= _MAX_INLINE_SIZE and start + _MAX_INLINE_SIZE <= len(data):
            first = load64(data, start) & load64(_MASKS, 16 * size)
            second = load32(data, start + 8) & load64(_MASKS, 16 * size + 8) | size << 32
        else:
            first, second = _slow_key(data, start, size)
        home = _home_slot(first, second, slots)
        store64(staged, 32 * item, first)
        store64(staged, 32 * item + 8, second)
        store64(staged, 32 * item + 16, home)
        prefetch(slots, home)
    return count


@outline
def _same_bytes(data: Bytes, start: int, end: int, stored: Bytes, offsets: Ints, index: int) -> bool:
    """Return whether a span of over eight bytes equals the stored token at `index`."""
    at, size, done = offsets[index], end - start, 0
    if offsets[index + 1] - at != size:
        return False
    while done < size - 8 and load64(data, start + done) == load64(stored, at + done):
        done += 8
    return done >= size - 8 and load64(data, end - 8) == load64(stored, at + size - 8)


@inline
def _probe(
    staged: Ints, item: int, data: Bytes, start: int, end: int, slots: Ints, stored: Bytes, offsets: Ints
) -> tuple[int, int]:
    """Return the byte offset of a token's slot and its index, or that of the free slot where it belongs and -1."""
    first, second, at = load64(staged, 32 * item), load64(staged, 32 * item + 8), load64(staged, 32 * item + 16)
    while True:
        entry = load64(slots, at + 8)
        index = shift_right(entry, _KEY_BITS) - 1
        other = load64(slots, at) ^ first | (entry ^ second) << 64 - _KEY_BITS
        # One branch covers both a match and a free slot, since the CPU cannot predict which it is.
        if other & ~(index >> 63) == 0 and (
            second >> 32 != _LONG or index < 0 or _same_bytes(data, start, end, stored, offsets, index)
        ):
            return at, index
        at = at + 16 & 8 * len(slots) - 16


@kernel
def _add(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    weights: Ints,
    begin: int,
    staged: OutInts,
    slots: OutInts,
    stored: OutBytes,
    offsets: OutInts,
    values: OutInts,
    count: int,
) -> tuple[int, int]:
    """Add spans from `begin` until the table is full. Return the next span's index and the number of tokens."""
    for block in range(begin, len(starts), _PREFETCH_COUNT):
        found = ready = _prefetch_slots(data, starts, ends, block, slots, staged)
        for item in range(ready):
            start, end = load64(starts, 8 * (block + item)), load64(ends, 8 * (block + item))
            at, index = _probe(staged, item, data, start, end, slots, stored, offsets)
            if index < 0:
                if count == len(values) or offsets[count] + end - start + 16 > len(stored):
                    found = item
                    break
                copy_short(stored, offsets[count], data, start, end - start)
                offsets[count + 1], values[count] = offsets[count] + end - start, 0
                slots[at >> 3], slots[(at >> 3) + 1] = staged[4 * item], staged[4 * item + 1] | count + 1 << _KEY_BITS
                index = count
                count += 1
            store64(staged, 32 * item + 24, 8 * index)
            prefetch(values, 8 * index)
        # In a separate loop, these stores do not stall the loads of the search.
        for item in range(found):
            at = load64(staged, 32 * item + 24)
            store64(values, at, load64(values, at) + (weights[block + item] if len(weights) else 1))
        if found < ready:
            return block + found, count
    return len(starts), count


@kernel
def _lookup(
    data: Bytes,
    starts: Ints,
    ends: Ints,
    staged: OutInts,
    slots: Ints,
    stored: Bytes,
    offsets: Ints,
    values: Ints,
    out: OutInts,
) -> None:
    for block in range(0, len(starts), _PREFETCH_COUNT):
        for item in range(_prefetch_slots(data, starts, ends, block, slots, staged)):
            start, end = load64(starts, 8 * (block + item)), load64(ends, 8 * (block + item))
            _, index = _probe(staged, item, data, start, end, slots, stored, offsets)
            store64(out, 8 * (block + item), load64(values, 8 * max(index, 0)) | index >> 63)


@kernel
def _rehash(old: Ints, slots: OutInts) -> None:
    for item in range(0, len(old), 2):
        if old[item + 1]:
            at = _home_slot(old[item], old[item + 1] & (1 << _KEY_BITS) - 1, slots)
            while load64(slots, at + 8):
                at = at + 16 & 8 * len(slots) - 16
            slots[at >> 3], slots[(at >> 3) + 1] = old[item], old[item + 1]
