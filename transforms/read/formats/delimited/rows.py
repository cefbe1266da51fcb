"""These kernels find the records and fields of delimited text.

A quote opens a quoted field only as a field's first character, so `5" nail` is plain text. The cutter and the field
scanner walk a record by the same two helpers, and so cannot disagree on where it ends.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, Mask, empty
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, OutBytes, OutFlags, OutInts, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans, as_bytes, count_byte, find, find_either, starts_with

LF, CR, QUOTE = 0x0A, 0x0D, 0x22


@dataclass(frozen=True)
class Dialect:
    delimiter: bytes = b""
    """It is empty where a line is one field."""
    quoted: bool = False
    newline: int = LF
    """The byte that ends a line: CR only in a file that has no LF."""

    @property
    def pattern(self) -> NDArray[np.uint8]:
        return as_bytes(self.delimiter or bytes([self.newline]))

    def boundaries(self, data: NDArray[np.uint8], inside: bool = False) -> tuple[int, int]:
        """Return the first and last offsets at which a record may start, or -1 and -1. The data ends with a line.

        `inside` says that the data starts within a quoted field. If the last is not the data's end, it ends in one.
        """
        if not (self.quoted and count_byte(data, QUOTE)):
            return (-1, -1) if inside else (0, len(data))
        return _boundaries(data, self.pattern, self.newline, inside)


@dataclass(frozen=True)
class DelimitedRows:
    """Record `i` has the fields from `offsets[i]` to `offsets[i + 1]`."""

    fields: Spans
    offsets: Indices
    bounds: Indices
    """Each record's start and end in the text, without its line break, one pair after another."""
    lines: Indices
    """The line on which each record starts, from 0."""
    misquoted: Mask

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def texts(self) -> Spans:
        return Spans(self.fields.data, self.bounds[0::2], self.bounds[1::2])

    def row(self, index: int) -> list[bytes]:
        return [self.fields.item(field) for field in range(self.offsets[index], self.offsets[index + 1])]


def scan_records(data: NDArray[np.uint8], dialect: Dialect, keep_blank: bool = False) -> DelimitedRows:
    """Split whole records into fields. Records with nothing but empty cells and spaces are left out."""
    most_rows = count_byte(data, dialect.newline) + 1
    most_fields = most_rows + (count_byte(data, dialect.delimiter[0]) if dialect.delimiter else 0)
    starts, ends = empty(most_fields), empty(most_fields)
    offsets, bounds, lines = empty(most_rows + 1), empty(2 * most_rows), empty(most_rows)
    misquoted, unescaped = empty(most_rows, np.bool_), empty(len(data) if dialect.quoted else 0, np.uint8)
    outputs = starts, ends, offsets, bounds, lines, misquoted, unescaped
    rows, used = _scan(data, dialect.pattern, dialect.newline, dialect.quoted, keep_blank, *outputs)
    fields = Spans(np.concatenate([data, unescaped[:used]]) if used else data, starts, ends)
    return DelimitedRows(
        fields[: offsets[rows]], offsets[: rows + 1], bounds[: 2 * rows], lines[:rows], misquoted[:rows]
    )


@inline
def _next_break(data: Bytes, at: int, delimiter: Bytes, newline: int) -> int:
    """Return the offset of the next delimiter or line break, or of the end."""
    end, lead = len(data), load8(delimiter, 0)
    at = find_either(data, at, end, lead, newline)
    while len(delimiter) > 1 and at < end and load8(data, at) != newline and not starts_with(data, at, end, delimiter):
        at = find_either(data, at + 1, end, lead, newline)
    return at


@inline
def _closing_quote(data: Bytes, at: int) -> tuple[int, bool]:
    """Return the offset of a field's closing quote, or of the end, and whether doubled quotes came before it."""
    doubled = False
    at = find(data, at, len(data), QUOTE)
    while at + 1 < len(data) and load8(data, at + 1) == QUOTE:
        doubled = True
        at = find(data, at + 2, len(data), QUOTE)
    return at, doubled


@kernel
def _boundaries(data: Bytes, delimiter: Bytes, newline: int, inside: bool) -> tuple[int, int]:
    first = last = -1 if inside else 0
    at, end = 0, len(data)
    while at < end:
        if inside or load8(data, at) == QUOTE:
            at, _ = _closing_quote(data, at + (not inside))
            if at == end:
                return first, last
            at, inside = at + 1, False
        at = _next_break(data, at, delimiter, newline)
        if at < end and load8(data, at) != newline:
            at += len(delimiter)
            last = end if at == end else last
        else:
            at = last = min(at + 1, end)
        first = last if first < 0 else first
    return first, last


@outline
def _is_blank(data: Bytes, start: int, end: int) -> bool:
    while start < end and (load8(data, start) == 0x20 or 0x09 <= load8(data, start) <= 0x0D):
        start += 1
    return start == end


@outline
def _unescape(data: Bytes, start: int, end: int, out: OutBytes, used: int) -> int:
    while start < end:
        out[used] = load8(data, start)
        start += 1 + (load8(data, start) == QUOTE)
        used += 1
    return used


@kernel
def _scan(
    data: Bytes,
    delimiter: Bytes,
    newline: int,
    quoted: bool,
    keep_blank: bool,
    starts: OutInts,
    ends: OutInts,
    offsets: OutInts,
    bounds: OutInts,
    lines: OutInts,
    misquoted: OutFlags,
    unescaped: OutBytes,
) -> tuple[int, int]:
    """Split `data` into rows and fields, and return the number of rows and of bytes used in `unescaped`.

    Spans past the end of `data` point into `unescaped`.
    """
    size = len(data)
    at = rows = fields = line = used = 0
    offsets[0] = 0
    while at < size:
        bounds[2 * rows], lines[rows], misquoted[rows] = at, line, False
        first, last, enclosed = fields, False, False
        while not last:
            start = tail = at
            enclosed = quoted and at < size and load8(data, at) == QUOTE
            if enclosed:
                close, doubled = _closing_quote(data, at + 1)
                inner = find(data, at, close, newline)
                while inner < close:
                    line += 1
                    inner = find(data, inner + 1, close, newline)
                starts[fields], ends[fields] = at + 1, close
                if doubled:
                    starts[fields] = size + used
                    used = _unescape(data, at + 1, close, unescaped, used)
                    ends[fields] = size + used
                misquoted[rows] |= close == size
                tail = min(close + 1, size)
            end = at = _next_break(data, tail, delimiter, newline)
            last = at == size or load8(data, at) == newline
            while last and end > tail and load8(data, end - 1) == CR:
                end -= 1
            if not enclosed:
                starts[fields], ends[fields] = start, end
            elif end > tail and not _is_blank(data, tail, end):
                misquoted[rows] = True
            fields += 1
            at += 1 if last else len(delimiter)
        bounds[2 * rows + 1] = end
        line += 1
        # A lone "" is how a one-column file spells an empty cell.
        blank = not (keep_blank or misquoted[rows] or (enclosed and fields == first + 1))
        field = first
        while blank and field < fields:
            blank = ends[field] <= size and _is_blank(data, starts[field], ends[field])
            field += 1
        if blank:
            fields = first
        else:
            rows += 1
            offsets[rows] = fields
    return rows, used
