"""Kernels that write protobuf's wire format and TFRecord's framing, one feature at a time into one buffer.

    Example         1: Features                      Feature      1: BytesList | 2: FloatList | 3: Int64List
    SequenceExample 1: Features, 2: FeatureLists     FeatureList  1: Feature, repeated
    Features and FeatureLists  1: entry, repeated, of 1: name and 2: Feature or FeatureList
    A frame is the payload's size (8 bytes), its masked CRC (4), the payload, and the payload's masked CRC (4).

Stores may run up to 16 bytes past what they write. That is safe because each record is written from left to right,
and the 16 bytes of framing between two payloads are written last.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import (
    BINARY,
    Indices,
    Mask,
    data_of,
    empty,
    numbers_of,
    offsets_of,
    text_array,
)
from recordmill.transforms.kernels.crc import masked_crc
from recordmill.transforms.kernels.intrinsics import (
    leading_zeros,
    load64,
    prefetch,
    shift_right,
    store8,
    store32,
    store64,
)
from recordmill.transforms.kernels.jit import Bytes, Flags, Ints, OutBytes, OutInts, inline, kernel, outline
from recordmill.transforms.kernels.spans import as_bytes, copy_short

FRAMING = 16
"""The bytes that TFRecord adds to each record: its length and two checksums."""
_BYTES, _FLOATS, _INTS = 0x0A, 0x12, 0x1A
"""The protobuf tags of a Feature's three kinds."""
_FIELD_1, _FIELD_2 = 0x0A, 0x12
_NO_INTS, _NO_FLAGS = np.zeros(0, np.int64), np.zeros(0, np.bool_)


@dataclass(frozen=True)
class FeatureValues:
    """One feature of a batch of records, as flat arrays. A cell is the values of one Feature message."""

    name: str
    items: pa.Array
    """The values: int64, float32, strings or bytes."""
    cells: Indices | None = None
    """The offsets of each cell's items, or None for one item per cell."""
    steps: Indices | None = None
    """For a feature list, the offsets of each record's cells. None for one cell per record."""
    present: Mask | None = None
    """The records that have the feature, or None for all."""


class _Field:
    """A feature's arrays as the kernels take them, with room for the sizes that `_measure` finds."""

    def __init__(self, values: FeatureValues) -> None:
        items = values.items
        if items.type == pa.int64():
            source = _INTS, numbers_of(items, np.int64).view(np.uint8), _NO_INTS
        elif items.type == pa.float32():
            source = _FLOATS, numbers_of(items, np.float32).view(np.uint8), _NO_INTS
        else:
            source = _BYTES, data_of(items), offsets_of(items)
        name = values.name.encode()
        key = bytes([_FIELD_1, *_varint(len(name)), *name, _FIELD_2])
        self.key = as_bytes(key + bytes(16)), len(key)
        cells, steps = (_NO_INTS if offsets is None else offsets for offsets in (values.cells, values.steps))
        payloads = empty(len(items) if values.cells is None else len(cells) - 1)
        present = _NO_FLAGS if values.present is None else values.present
        self.arrays = (*source, cells, steps, present, payloads, empty(len(steps)))


class Encoder:
    """A batch of records, measured on construction so that the caller can refuse them before `write` allocates.

    `feature_lists` is None for Examples, and a sequence for SequenceExamples.
    """

    def __init__(
        self, rows: int, features: Sequence[FeatureValues], feature_lists: Sequence[FeatureValues] | None
    ) -> None:
        groups = [features] if feature_lists is None else [features, feature_lists]
        self._sections = [([_Field(values) for values in group], np.zeros(rows, np.int64)) for group in groups]
        self.sizes = np.full(rows, FRAMING)
        """The size of each record, with its framing."""
        for fields, totals in self._sections:
            for field in fields:
                _measure(*field.arrays, field.key[1], totals)
            _add_section(totals, self.sizes)

    def write(self) -> pa.Array:
        """Return the framed records. They lie end to end in the array's data, as in a TFRecord file."""
        offsets = np.concatenate([[0], np.cumsum(self.sizes)])
        out = empty(offsets[-1] + FRAMING, np.uint8)
        cursors = offsets[:-1] + 12
        for tag, (fields, totals) in zip((_FIELD_1, _FIELD_2), self._sections, strict=False):
            _open_section(tag, totals, cursors, out)
            for field in fields:
                _write_feature(*field.arrays, *field.key, cursors, out)
        _write_framing(offsets, out)
        return text_array(offsets, out[: offsets[-1]], BINARY)


def _varint(value: int) -> list[int]:
    return [value] if value < 0x80 else [value & 0x7F | 0x80, *_varint(value >> 7)]


@inline
def _varint_size(value: int) -> int:
    return (64 - leading_zeros(value | 1)) * 9 + 64 >> 6


@inline
def _field_size(size: int) -> int:
    """Return the size of a length-delimited field with `size` bytes of content."""
    return 1 + _varint_size(size) + size


@inline
def _list_size(kind: int, payload: int) -> int:
    """Return the size of a BytesList, FloatList or Int64List. Numbers are packed into one field, left out if empty."""
    return payload if kind == _BYTES or payload == 0 else _field_size(payload)


@outline
def _put_long_varint(out: OutBytes, at: int, value: int) -> int:
    while value & ~0x7F:
        store8(out, at, value & 0x7F | 0x80)
        value = shift_right(value, 7)
        at += 1
    store8(out, at, value)
    return at + 1


@inline
def _put_varint(out: OutBytes, at: int, value: int) -> int:
    """Write a varint, and return the offset after it. Below 2**56, there is no branch on the size."""
    if shift_right(value, 56):
        return _put_long_varint(out, at, value)
    size = _varint_size(value)
    word = value & 0xFFFFFFF | (value & 0xFFFFFFF0000000) << 4
    word = word & 0x00003FFF00003FFF | (word & 0x0FFFC0000FFFC000) << 2
    word = word & 0x007F007F007F007F | (word & 0x3F803F803F803F80) << 1
    store64(out, at, word | 0x0080808080808080 >> 64 - 8 * size)
    return at + size


@inline
def _put_header(out: OutBytes, at: int, tag: int, size: int) -> int:
    if size < 0x80:
        store32(out, at, tag | size << 8)
        return at + 2
    store8(out, at, tag)
    return _put_varint(out, at + 1, size)


@inline
def _span(offsets: Ints, index: int) -> tuple[int, int]:
    """Return entries `index` and `index + 1` of the offsets. Empty offsets stand for 0, 1, 2 and so on."""
    if len(offsets):
        return load64(offsets, 8 * index), load64(offsets, 8 * index + 8)
    return index, index + 1


@kernel
def _measure(
    kind: int,
    data: Bytes,
    string_offsets: Ints,
    cells: Ints,
    steps: Ints,
    present: Flags,
    payloads: OutInts,
    bodies: OutInts,
    key_size: int,
    totals: OutInts,
) -> None:
    """Compute the size of each cell's payload and of each FeatureList, and add each record's map entry to its total."""
    for cell in range(len(payloads)):
        first, last = _span(cells, cell)
        payload = 4 * (last - first) if kind == _FLOATS else 0
        if kind == _INTS:
            for item in range(first, last):
                payload += _varint_size(load64(data, 8 * item))
        elif kind == _BYTES:
            for item in range(first, last):
                payload += _field_size(load64(string_offsets, 8 * item + 8) - load64(string_offsets, 8 * item))
        payloads[cell] = payload
    for row in range(len(totals)):
        if len(steps):
            body = 0
            for cell in range(steps[row], steps[row + 1]):
                body += _field_size(_field_size(_list_size(kind, load64(payloads, 8 * cell))))
            bodies[row] = body
        else:
            body = _field_size(_list_size(kind, payloads[row]))
        if len(present) == 0 or present[row]:
            totals[row] += _field_size(key_size - 1 + _field_size(body))


@kernel
def _write_feature(
    kind: int,
    data: Bytes,
    string_offsets: Ints,
    cells: Ints,
    steps: Ints,
    present: Flags,
    payloads: Ints,
    bodies: Ints,
    key: Bytes,
    key_size: int,
    cursors: OutInts,
    out: OutBytes,
) -> None:
    """Write one feature's map entry at each record's cursor, and advance the cursors."""
    for row in range(len(cursors)):
        prefetch(out, cursors[min(row + 16, len(cursors) - 1)] + 32)
        if len(present) and not present[row]:
            continue
        body = bodies[row] if len(steps) else _field_size(_list_size(kind, payloads[row]))
        at = _put_header(out, cursors[row], _FIELD_1, key_size - 1 + _field_size(body))
        copy_short(out, at, key, 0, key_size)
        at = _put_header(out, at + key_size - 1, _FIELD_2, body)
        first_cell, last_cell = _span(steps, row)
        for cell in range(first_cell, last_cell):
            payload = load64(payloads, 8 * cell)
            size = _list_size(kind, payload)
            if len(steps):
                at = _put_header(out, at, _FIELD_1, _field_size(size))
            at = _put_header(out, at, kind, size)
            first, last = _span(cells, cell)
            if kind == _BYTES:
                for item in range(first, last):
                    start, end = load64(string_offsets, 8 * item), load64(string_offsets, 8 * item + 8)
                    at = _put_header(out, at, _FIELD_1, end - start)
                    copy_short(out, at, data, start, end - start)
                    at += end - start
            elif payload:
                at = _put_header(out, at, _FIELD_1, payload)
                if kind == _FLOATS:
                    copy_short(out, at, data, 4 * first, payload)
                    at += payload
                else:
                    for item in range(first, last):
                        at = _put_varint(out, at, load64(data, 8 * item))
        cursors[row] = at


@kernel
def _add_section(totals: Ints, sizes: OutInts) -> None:
    for row in range(len(totals)):
        sizes[row] += _field_size(totals[row])


@kernel
def _open_section(tag: int, totals: Ints, cursors: OutInts, out: OutBytes) -> None:
    for row in range(len(totals)):
        cursors[row] = _put_header(out, cursors[row], tag, totals[row])


@kernel
def _write_framing(offsets: Ints, out: OutBytes) -> None:
    """Write the length and both checksums of each record."""
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1] - 4
        store64(out, start, end - start - 12)
        store32(out, start + 8, masked_crc(out, start, start + 8))
        store32(out, end, masked_crc(out, start + 12, end))
