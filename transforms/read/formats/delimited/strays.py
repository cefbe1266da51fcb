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
_TAB, _COMMA, _UPPER_A, _UPPER_Z = b"\t,AZ"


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

    They are no rows if the cell is prose, in which every delimiter is punctuation, or if at least half of them have
    text where the record has a number.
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
    lines = [zip(cells, line.split(delimiter), strict=False) for line in text.split(newline)]
    agree = [all(is_numeric(value) or is_missing(value) for cell, value in line if is_numeric(cell)) for line in lines]
    return 2 * sum(agree) > len(agree)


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
def _delimiters_in(data: Bytes, at: int, end: int, delimiter: Bytes, may_end: bool) -> tuple[int, int]:
    """Count a line's delimiters, and those that are punctuation: before a space or, with `may_end`, a last comma."""
    count, punctuation, mark = 0, 0, load8(delimiter, 0)
    if end > at and load8(data, end - 1) == CR:
        end -= 1
    at = find(data, at, end, mark)
    while at < end:
        step = 1
        if starts_with(data, at, end, delimiter):
            count, step = count + 1, len(delimiter)
            if at + step < end:
                punctuation += mark != _TAB and load8(data, at + step) == SPACE
            else:
                punctuation += may_end and mark == _COMMA
        at = find(data, at + step, end, mark)
    return count, punctuation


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
        has_last_cell = ends[first + count - 1] > starts[first + count - 1]
        for field in range(first, first + count):
            at, end = starts[field], ends[field]
            on_line += 1
            stop = find(data, at, end, newline)
            if stop >= end:
                continue
            while whole and at <= end:
                more, punctuation = _delimiters_in(data, at, stop, delimiter, has_last_cell)
                on_line, unlike_prose = on_line + more, unlike_prose or punctuation < more
                if stop < end:
                    whole, on_line = on_line == count, 1
                at = stop + 1
                stop = min(find(data, min(at, end), end, newline), end)
            if not whole:
                break
        found[row] = whole and unlike_prose and on_line == count
