"""Kernels that read protobuf's wire format. `encode/wire.py` describes the messages.

`index_records` validates every byte of each record and fills three tables, from which `collect` copies a column:

    entry   a feature or feature list of one record   row, whether a list, start and end of the key, range of cells
    cell    the values of one Feature message         kind, number of items, range of runs
    run     a byte string, or adjacent numbers        start, end

No other code reads a length from the input. An Example reads as a SequenceExample with only a context.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Mask, empty
from recordmill.transforms.kernels.intrinsics import copy, load8, shift_right, store64
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutFlags, OutInts, Strided, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans

NO_KIND, BYTES, FLOATS, INTS = 0, 0x0A, 0x12, 0x1A
"""The protobuf tags of a Feature's kinds."""
_FIELD_1, _FIELD_2, _ONE_INT, _ONE_FLOAT = 0x0A, 0x12, 0x08, 0x0D
_VARINT, _FIXED_64, _LENGTH_DELIMITED, _GROUP, _GROUP_END, _FIXED_32 = range(6)
_MALFORMED = -1
_TABLE_WIDTHS = (6, 4, 2)


@dataclass(frozen=True)
class Index:
    """The three tables of a batch, and a mask of its malformed records."""

    entries: NDArray[np.int64]
    cells: NDArray[np.int64]
    runs: NDArray[np.int64]
    malformed: Mask


def index_records(payloads: Spans) -> Index:
    """Validate records and return their tables. If the guessed table sizes are too small, it runs a second time."""
    malformed = empty(len(payloads), np.bool_)
    capacity = (min(int((payloads.ends - payloads.starts).sum()) // 10, 1 << 20),) * 3
    while True:
        entries, cells, runs = (empty((rows + 1) * width) for rows, width in zip(capacity, _TABLE_WIDTHS, strict=True))
        used = _index(payloads.data, payloads.starts, payloads.ends, entries, cells, runs, malformed)
        if all(count <= rows for count, rows in zip(used, capacity, strict=True)):
            tables = zip((entries, cells, runs), used, _TABLE_WIDTHS, strict=True)
            entries, cells, runs = (table.reshape(-1, width)[:count] for table, count, width in tables)
            return Index(entries, cells, runs, malformed)
        capacity = used


@inline
def _read_varint(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return a varint and the offset after it, which is past `end` if it is cut off or longer than ten bytes."""
    value = shift = 0
    while at < end and shift < 64:
        byte = load8(data, at)
        value |= (byte & 0x7F) << shift
        at, shift = at + 1, shift + 7
        if byte < 0x80:
            return value, at
    return 0, end + 1


@outline
def _any_field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Do what `_field` does, for a field of any wire type.

    A group is skipped whole. `path` is a reversible hash of the open groups' numbers, in place of a stack.
    """
    depth = path = 0
    while True:
        tag, start = _read_varint(data, at, end)
        wire_type, stop = tag & 7, start
        if start > min(end, at + 5) or tag < 8 or tag >> 32 or wire_type > _FIXED_32:
            return _MALFORMED, end, end
        if wire_type == _VARINT:
            stop = _read_varint(data, start, end)[1]
        elif wire_type == _LENGTH_DELIMITED:
            size, start = _read_varint(data, start, end)
            stop = start + size if 0 <= size <= end else end + 1
        elif wire_type == _GROUP:
            depth, path = depth + 1, (path << 29 | shift_right(path, 35)) ^ tag >> 3
        elif wire_type == _GROUP_END:
            path ^= tag >> 3
            depth, path = depth - 1, path << 35 | shift_right(path, 29)
        else:
            stop += 8 if wire_type == _FIXED_64 else 4
        if stop > end or depth < 0 or (depth == 0 and path != 0):
            return _MALFORMED, end, end
        if depth == 0:
            return tag, start, stop
        at = stop


@inline
def _field(data: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """Return the tag of the field at `at`, and the bounds of its content. A malformed field reaches to `end`."""
    if at + 2 <= end:
        tag, size = load8(data, at), load8(data, at + 1)
        if tag & 0x87 == _LENGTH_DELIMITED and tag >= 8 and size < 0x80 and at + 2 + size <= end:
            return tag, at + 2, at + 2 + size
    return _any_field(data, at, end)


@inline
def _count_varints(data: Bytes, start: int, end: int) -> int:
    """Return how many varints fill a span, or -1 if one is cut off or too long."""
    count = streak = longest = 0
    for at in range(start, end):
        more = load8(data, at) >> 7
        count += 1 - more
        streak = (streak + 1) * more
        longest = max(longest, streak)
    return -1 if streak or longest >= 10 else count


@inline
def _merge_feature(
    data: Bytes, at: int, end: int, cell: tuple[int, int, int, int], runs: OutInts
) -> tuple[tuple[int, int, int, int], bool]:
    """Merge a Feature into a cell: a list of the same kind adds to it, and one of another kind replaces it."""
    kind, count, first, last = cell
    bad = False
    while at < end:
        tag, inner, at = _field(data, at, end)
        bad |= tag == _MALFORMED
        if tag != BYTES and tag != FLOATS and tag != INTS:
            continue
        if tag != kind:
            kind, count, first = tag, 0, last
        while inner < at:
            tag, start, inner = _field(data, inner, at)
            bad |= tag == _MALFORMED
            if kind == INTS and tag in (_FIELD_1, _ONE_INT):
                items = _count_varints(data, start, inner)
            elif kind == FLOATS and tag in (_FIELD_1, _ONE_FLOAT):
                items = -1 if inner - start & 3 else inner - start >> 2
            elif tag == _FIELD_1:
                items = 1
            else:
                continue
            bad |= items < 0
            slot = min(2 * last, len(runs) - 2)
            runs[slot], runs[slot + 1] = start, inner
            count, last = count + items, last + 1
    return (kind, count, first, last), bad


@inline
def _put_cell(cells: OutInts, index: int, cell: tuple[int, int, int, int]) -> None:
    slot = min(4 * index, len(cells) - 4)
    cells[slot], cells[slot + 1], cells[slot + 2], cells[slot + 3] = cell


@kernel
def _index(
    data: Bytes, starts: Strided, ends: Strided, entries: OutInts, cells: OutInts, runs: OutInts, malformed: OutFlags
) -> tuple[int, int, int]:
    """Fill the tables, and return the rows that each needs. Rows that do not fit overwrite its last row."""
    entry_count = cell_count = run_count = 0
    for row in range(len(starts)):
        at, end, bad = starts[row], ends[row], False
        while at < end:
            section, in_map, at = _field(data, at, end)
            bad |= section == _MALFORMED
            is_feature_list = section == _FIELD_2
            while in_map < at and (is_feature_list or section == _FIELD_1):
                tag, in_entry, in_map = _field(data, in_map, at)
                bad |= tag == _MALFORMED
                if tag != _FIELD_1:
                    continue
                key_start, key_end, first_cell = in_entry, in_entry, cell_count
                cell = (NO_KIND, 0, run_count, run_count)
                while in_entry < in_map:
                    tag, start, in_entry = _field(data, in_entry, in_map)
                    bad |= tag == _MALFORMED
                    if tag == _FIELD_1:
                        key_start, key_end = start, in_entry
                    while tag == _FIELD_2 and start < in_entry:
                        step, left, start = (
                            _field(data, start, in_entry) if is_feature_list else (_FIELD_1, start, in_entry)
                        )
                        bad |= step == _MALFORMED
                        if step == _FIELD_1:
                            cell, broken = _merge_feature(data, left, start, cell, runs)
                            bad, run_count = bad | broken, cell[3]
                            if is_feature_list:
                                _put_cell(cells, cell_count, cell)
                                cell_count, cell = cell_count + 1, (NO_KIND, 0, run_count, run_count)
                if not is_feature_list:
                    _put_cell(cells, cell_count, cell)
                    cell_count += 1
                slot = min(6 * entry_count, len(entries) - 6)
                entries[slot], entries[slot + 1], entries[slot + 2] = row, is_feature_list, key_start
                entries[slot + 3], entries[slot + 4], entries[slot + 5] = key_end, first_cell, cell_count
                entry_count += 1
        malformed[row] = bad
    return entry_count, cell_count, run_count


@kernel
def collect(data: Bytes, cells: Ints, runs: Ints, chosen: Ints, kind: int, out: OutBytes) -> None:
    """Write the items of the chosen cells that are of `kind`: numbers, or the start and end of each byte string.

    The cells must be from records that are not malformed. A negative index is skipped.
    """
    at = 0
    for cell in chosen:
        if cell < 0 or cells[4 * cell] != kind:
            continue
        for run in range(cells[4 * cell + 2], cells[4 * cell + 3]):
            start, end = runs[2 * run], runs[2 * run + 1]
            if kind == BYTES:
                store64(out, at, start)
                store64(out, at + 8, end)
                at += 16
            elif kind == FLOATS:
                copy(out, at, data, start, end - start)
                at += end - start
            else:
                while start < end:
                    value, start = _read_varint(data, start, end)
                    store64(out, at, value)
                    at += 8
