"""Spans: byte ranges in a buffer, which parsers and tokenizers find without copying any text."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import STRING, Indices, Mask, data_of, empty, offsets_of, text_array
from recordmill.transforms.kernels.intrinsics import (
    LANES,
    above_mask,
    copy,
    count_ones,
    load8,
    load64,
    match_mask,
    store64,
    trailing_zeros,
)
from recordmill.transforms.kernels.jit import Bytes, OutBytes, OutFlags, OutInts, Strided, inline, kernel


def as_bytes(content: bytes | bytearray | memoryview) -> NDArray[np.uint8]:
    return np.frombuffer(content, np.uint8)


@dataclass(frozen=True)
class Spans:
    """Byte ranges in one buffer. Span `i` is `data[starts[i]:ends[i]]`."""

    data: NDArray[np.uint8]
    starts: Indices
    ends: Indices

    @classmethod
    def of(cls, array: pa.Array) -> "Spans":
        """Return the spans of the values of a string or bytes array. The span of a null is arbitrary."""
        offsets = offsets_of(array)
        return cls(data_of(array), offsets[:-1], offsets[1:])

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, selection: slice | NDArray[Any]) -> "Spans":
        return Spans(self.data, self.starts[selection], self.ends[selection])

    def item(self, index: int) -> bytes:
        return self.data[self.starts[index] : self.ends[index]].tobytes()

    def to_array(self, kind: pa.DataType = STRING, valid: Mask | None = None) -> pa.Array:
        """Copy the spans into an array, without checking their encoding."""
        offsets = empty(len(self) + 1)
        size = _fill_offsets(self.starts, self.ends, offsets)
        data = empty(size + LANES, np.uint8)
        _gather(self.data, self.starts, offsets, data)
        return text_array(offsets, data[:size], kind, valid)

    def split(self, separator: bytes) -> tuple[Indices, "Spans"]:
        """Cut each span at `separator`, and return the offsets and the items. An empty span has no items."""
        pattern = as_bytes(separator)
        most = len(self) + _count_in_spans(self.data, self.starts, self.ends, separator[0])
        offsets, starts, ends = empty(len(self) + 1), empty(most), empty(most)
        count = _split(self.data, self.starts, self.ends, pattern, offsets, starts, ends)
        return offsets, Spans(self.data, starts[:count], ends[:count])

    def not_utf8(self) -> Indices:
        """Return the indices of the spans that are not valid UTF-8."""
        bad = empty(len(self), np.bool_)
        _flag_not_utf8(self.data, self.starts, self.ends, bad)
        return np.flatnonzero(bad)


@inline
def find_either(data: Bytes, at: int, end: int, first: int, second: int) -> int:
    """Return the offset of the next byte that is `first` or `second`, or else `end`."""
    while at < end and at + LANES <= len(data):
        mask = match_mask(data, at, first) | match_mask(data, at, second)
        if mask:
            return min(at + trailing_zeros(mask), end)
        at += LANES
    while at < end and load8(data, at) != first and load8(data, at) != second:
        at += 1
    return min(at, end)


@inline
def find(data: Bytes, at: int, end: int, byte: int) -> int:
    return find_either(data, at, end, byte, byte)


@inline
def count_between(data: Bytes, at: int, end: int, byte: int) -> int:
    """Return how often `byte` occurs in `data[at:end]`."""
    count = 0
    while at + LANES <= end:
        count += count_ones(match_mask(data, at, byte))
        at += LANES
    for rest in range(at, end):
        count += load8(data, rest) == byte
    return count


@inline
def starts_with(data: Bytes, at: int, end: int, pattern: Bytes) -> bool:
    if at + len(pattern) > end:
        return False
    index = 0
    while index < len(pattern) and load8(data, at + index) == load8(pattern, index):
        index += 1
    return index == len(pattern)


@inline
def copy_short(target: OutBytes, at: int, source: Bytes, start: int, size: int) -> None:
    """Copy bytes, faster where there are few. It may overwrite anything in the 16 bytes from `at`."""
    if size <= 16 and start + 16 <= len(source):
        # The compiler would merge a second `copy` with the one below, into a slow call.
        store64(target, at, load64(source, start))
        store64(target, at + 8, load64(source, start + 8))
    else:
        copy(target, at, source, start, size)


@kernel
def count_byte(data: Bytes, byte: int) -> int:
    return count_between(data, 0, len(data), byte)


@kernel
def _count_in_spans(data: Bytes, starts: Strided, ends: Strided, byte: int) -> int:
    count = 0
    for index in range(len(starts)):
        count += count_between(data, starts[index], ends[index], byte)
    return count


@kernel
def _fill_offsets(starts: Strided, ends: Strided, offsets: OutInts) -> int:
    size = 0
    offsets[0] = 0
    for index in range(len(starts)):
        size += ends[index] - starts[index]
        offsets[index + 1] = size
    return size


@kernel
def _gather(data: Bytes, starts: Strided, offsets: Strided, out: OutBytes) -> None:
    for index in range(len(starts)):
        copy_short(out, offsets[index], data, starts[index], offsets[index + 1] - offsets[index])


@kernel
def _split(
    data: Bytes, starts: Strided, ends: Strided, separator: Bytes, offsets: OutInts, firsts: OutInts, lasts: OutInts
) -> int:
    count = 0
    offsets[0] = 0
    lead, width = load8(separator, 0), len(separator)
    for index in range(len(starts)):
        start, end = starts[index], ends[index]
        if start < end:
            at = start
            while width == 1 and at + LANES <= end:
                mask = match_mask(data, at, lead)
                while mask:
                    firsts[count], lasts[count] = start, at + trailing_zeros(mask)
                    start = lasts[count] + 1
                    count += 1
                    mask &= mask - 1
                at += LANES
            at = find(data, at, end, lead)
            while at < end:
                if starts_with(data, at, end, separator):
                    firsts[count], lasts[count] = start, at
                    start = at + width
                    count += 1
                at = find(data, max(at + 1, start), end, lead)
            firsts[count], lasts[count] = start, end
            count += 1
        offsets[index + 1] = count
    return count


@inline
def _character_size(data: Bytes, at: int, end: int) -> int:
    """Return the size of the UTF-8 character at `at`, or 0 if it is not valid."""
    lead = load8(data, at)
    if lead < 0x80:
        return 1
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    if lead < 0xC2 or lead > 0xF4 or at + size > end:
        return 0
    low = 0xA0 if lead == 0xE0 else 0x90 if lead == 0xF0 else 0x80
    high = 0x9F if lead == 0xED else 0x8F if lead == 0xF4 else 0xBF
    if not low <= load8(data, at + 1) <= high:
        return 0
    for index in range(2, size):
        if load8(data, at + index) & 0xC0 != 0x80:
            return 0
    return size


@kernel
def _flag_not_utf8(data: Bytes, starts: Strided, ends: Strided, bad: OutFlags) -> None:
    for index in range(len(starts)):
        at, end, size = starts[index], ends[index], 1
        while at < end and size:
            if load8(data, at) < 0x80 and at + LANES <= len(data):
                at += trailing_zeros(above_mask(data, at, 0x7F) | 1 << LANES)
            else:
                size = _character_size(data, at, end)
                at += size
        bad[index] = size == 0
