"""Records that are well formed but no row of data: repeated headers, and rows that a stray quote has joined."""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, Mask, empty
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, Ints, OutFlags, Strided, inline, kernel
from recordmill.transforms.kernels.spans import Spans, find, starts_with
from recordmill.transforms.read.formats.delimited.header import Fields
from recordmill.transforms.read.formats.delimited.rows import DelimitedRows, Dialect
from recordmill.transforms.read.formats.delimited.scanner import CR, QUOTE, SPACE
from recordmill.transforms.read.formats.delimited.titles import is_missing, is_numeric

_BOM = 0xEF, 0xBB, 0xBF
_COMMA, _UPPER_A, _UPPER_Z = b",AZ"


def repeated_headers(records: DelimitedRows, fields: Fields, *, any_case: bool) -> Mask | None:
    """Return a mask of the records that spell the header, or None if there are none."""
    if sum(map(bool, fields.header)) < 2:
        return None
    names = Spans.of(pa.array([name.encode() for name in fields.header], BINARY))
    cells, found = records.fields, empty(len(records), np.bool_)
    _find_headers(
        cells.data, cells.starts, cells.ends, records.offsets, names.data, names.starts, names.ends, any_case, found
    )
    return found if found.any() else None


def joined_rows(records: DelimitedRows, line_count: int, dialect: Dialect) -> Mask:
    """Return a mask of the records with a quoted cell that spans lines, each of which is a whole row.

    A line is no row if a space follows a delimiter in it, as in a sentence, or if it has text where the record has a
    number. Nor are lines that all end with their only comma, as a letter's greeting does.
    """
    cells, found = records.fields, np.zeros(len(records), np.bool_)
    if line_count == len(records) or dialect.runs:
        return found
    long = np.flatnonzero(np.diff(records.lines, append=line_count) > 1)
    _find_joined(cells.data, cells.starts, cells.ends, records.offsets, long, dialect.pattern, dialect.newline, found)
    for row in np.flatnonzero(found).tolist():
        found[row] = _numbers_agree([cell.decode(errors="replace") for cell in records.row(row)], dialect)
    return found


def _numbers_agree(cells: list[str], dialect: Dialect) -> bool:
    newline, delimiter = chr(dialect.newline), dialect.delimiter.decode()
    text = delimiter.join(cell if newline in cell else cell.replace(delimiter, "_") for cell in cells)
    return all(
        is_numeric(value) or is_missing(value)
        for line in text.split(newline)
        for cell, value in zip(cells, line.split(delimiter), strict=False)
        if is_numeric(cell)
    )


@inline
def _is_padding(byte: int) -> bool:
    return byte in (SPACE, QUOTE)


@inline
def _folded(byte: int, any_case: bool) -> int:
    return byte | 0x20 if any_case and _UPPER_A <= byte <= _UPPER_Z else byte


@kernel
def _find_headers(
    data: Bytes,
    starts: Strided,
    ends: Strided,
    offsets: Ints,
    names: Bytes,
    name_starts: Strided,
    name_ends: Strided,
    any_case: bool,
    found: OutFlags,
) -> None:
    """Compare each record's cells with the names. Files that were concatenated leave their byte order marks."""
    count = len(name_starts)
    for row in range(len(found)):
        same, field = offsets[row + 1] - offsets[row] >= count, 0
        while same and field < count:
            at, end = starts[offsets[row] + field], ends[offsets[row] + field]
            if end - at >= 3 and load8(data, at) == _BOM[0] and (load8(data, at + 1), load8(data, at + 2)) == _BOM[1:]:
                at += 3
            while at < end and _is_padding(load8(data, at)):
                at += 1
            name = name_starts[field]
            while same and name < name_ends[field]:
                same = at < end and _folded(load8(data, at), any_case) == _folded(load8(names, name), any_case)
                at, name = at + 1, name + 1
            while same and at < end:
                same, at = _is_padding(load8(data, at)), at + 1
            field += 1
        found[row] = same


@inline
def _delimiters_in(data: Bytes, at: int, end: int, delimiter: Bytes) -> int:
    """Return the number of delimiters in a line, or -1 if a space follows one."""
    count = 0
    at = find(data, at, end, load8(delimiter, 0))
    while at < end:
        step = 1
        if starts_with(data, at, end, delimiter):
            count, step = count + 1, len(delimiter)
            if at + step < end and load8(data, at + step) == SPACE:
                return -1
        at = find(data, at + step, end, load8(delimiter, 0))
    return count


@kernel
def _find_joined(
    data: Bytes,
    starts: Strided,
    ends: Strided,
    offsets: Ints,
    rows: Ints,
    delimiter: Bytes,
    newline: int,
    found: OutFlags,
) -> None:
    """Mark the `rows` whose every line has all the fields, once the quotes that span lines are ignored."""
    for row in rows:
        first, count = offsets[row], offsets[row + 1] - offsets[row]
        whole, unlike_prose, on_line = count > 1, False, 0
        for field in range(first, first + count):
            at, end = starts[field], ends[field]
            on_line += 1
            stop = find(data, at, end, newline)
            if stop >= end:
                continue
            while whole and at <= end:
                more = _delimiters_in(data, at, stop, delimiter)
                on_line += more
                whole = more >= 0 and (stop == end or on_line == count)
                if stop < end:
                    last = stop - 1 - (load8(data, stop - 1) == CR)
                    on_line, unlike_prose = 1, unlike_prose or more != 1 or load8(data, last) != _COMMA
                at = stop + 1
                stop = min(find(data, min(at, end), end, newline), end)
            if not whole:
                break
        found[row] = whole and unlike_prose and on_line == count
