"""Detection of well-formed records that are not data: repeated headers, and rows joined by a stray quote."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, Mask, empty
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, Flags, Ints, OutBytes, OutFlags, OutInts, Strided, inline, kernel
from recordmill.transforms.kernels.spans import Spans, find, starts_with
from recordmill.transforms.sources.formats.delimited.header import Fields
from recordmill.transforms.sources.formats.delimited.heuristics import is_missing, is_numeric
from recordmill.transforms.sources.formats.delimited.records import DelimitedRecords, Dialect
from recordmill.transforms.sources.formats.delimited.scanner import CR, QUOTE, SPACE

_BOM = 0xEF, 0xBB, 0xBF
_TAB, _COMMA, _UPPER_A, _UPPER_Z = b"\t,AZ"
_DATA, _SAME_ORDER, _OTHER_ORDER = range(3)


def find_repeated_headers(records: DelimitedRecords, fields: Fields) -> tuple[Mask, Mask] | None:
    """Return masks of the records that repeat the header in its order and in another, or None if none does."""
    if sum(map(bool, fields.header)) < 2:
        return None
    names, initials = _spellings(fields.header)
    cells, count, kinds = records.fields, len(fields.header), empty(len(records), np.uint8)
    taken = np.full(count, -1, np.int64)
    _find_headers(
        cells.data,
        cells.starts,
        cells.ends,
        records.offsets,
        names.data,
        names.starts,
        names.ends,
        initials,
        taken,
        kinds,
    )
    if not kinds.any():
        return None
    # Numbers in another order are an ordinary row.
    is_named = not all(is_numeric(name) for name in fields.header if name)
    return kinds == _SAME_ORDER, (kinds == _OTHER_ORDER) & is_named


@lru_cache(maxsize=64)
def _spellings(header: tuple[str, ...]) -> tuple[Spans, Mask]:
    """Return the header's spellings, and a mask of their first bytes.

    The kernel ignores only ASCII letter case, so other names are listed in each of their usual cases.
    """
    cases = [] if "".join(header).isascii() else [str.lower, str.upper, str.capitalize, str.title]
    names = [name.encode() for name in (*header, *(case(name) for case in cases for name in header))]
    initials = np.zeros(256, np.bool_)
    initials[[name.lower()[0] for name in names if name]] = True
    return Spans.of(pa.array(names, BINARY)), initials


def find_joined_rows(records: DelimitedRecords, line_count: int, dialect: Dialect) -> Mask:
    """Return a mask of the records with a multi-line quoted cell in which each line is really a whole row.

    The lines are not taken for rows if every delimiter in them looks like punctuation, or if at least half of them have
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
    """Return whether most lines of a record, read as rows, have numbers where the record has them."""
    newline, delimiter = chr(dialect.newline), dialect.delimiter.decode()
    text = delimiter.join(cell if newline in cell else cell.replace(delimiter, "_") for cell in cells)
    lines = [zip(cells, line.split(delimiter), strict=False) for line in text.split(newline)]
    agree = [all(is_numeric(value) or is_missing(value) for cell, value in line if is_numeric(cell)) for line in lines]
    return 2 * sum(agree) > len(agree)


@inline
def _is_padding(byte: int) -> bool:
    return byte in (SPACE, QUOTE)


@inline
def _to_lower(byte: int) -> int:
    return byte | 0x20 if _UPPER_A <= byte <= _UPPER_Z else byte


@inline
def _text_start(data: Bytes, at: int, end: int) -> int:
    """Skip a cell's padding, and the byte order mark that concatenating files leaves behind."""
    if end - at >= 3 and load8(data, at) == _BOM[0] and (load8(data, at + 1), load8(data, at + 2)) == _BOM[1:]:
        at += 3
    while at < end and _is_padding(load8(data, at)):
        at += 1
    return at


@inline
def _equals_name(data: Bytes, at: int, end: int, names: Bytes, name: int, name_end: int) -> bool:
    """Return whether a cell equals a name, ignoring ASCII letter case and trailing padding."""
    same = end - at >= name_end - name
    while same and name < name_end:
        same, at, name = _to_lower(load8(data, at)) == _to_lower(load8(names, name)), at + 1, name + 1
    while same and at < end:
        same, at = _is_padding(load8(data, at)), at + 1
    return same


@kernel
def _find_headers(
    data: Bytes,
    starts: Strided,
    ends: Strided,
    offsets: Ints,
    names: Bytes,
    name_starts: Strided,
    name_ends: Strided,
    initials: Flags,
    taken: OutInts,
    kinds: OutBytes,
) -> None:
    """Classify each record as data or a header. Most are ruled out by their first byte.

    `taken` holds the last row in which each name matched, so that no name matches twice in a row.
    """
    count, spellings = len(taken), len(name_starts)
    has_empty_name = False
    for name in range(count):
        has_empty_name |= name_starts[name] == name_ends[name]
    for row in range(len(kinds)):
        kind, field = _SAME_ORDER if offsets[row + 1] - offsets[row] >= count else _DATA, 0
        while kind != _DATA and field < count:
            end = ends[offsets[row] + field]
            at, found = _text_start(data, starts[offsets[row] + field], end), -1
            if has_empty_name if at == end else initials[_to_lower(load8(data, at))]:
                for step in range(spellings):
                    name = field + step - (spellings if field + step >= spellings else 0)
                    if (
                        _equals_name(data, at, end, names, name_starts[name], name_ends[name])
                        and taken[name % count] != row
                    ):
                        found = name % count
                        break
            if found < 0:
                kind = _DATA
            else:
                taken[found], kind = row, kind if found == field else _OTHER_ORDER
            field += 1
        kinds[row] = kind


@inline
def _count_delimiters(data: Bytes, at: int, end: int, delimiter: Bytes, may_end: bool) -> tuple[int, int]:
    """Count a line's delimiters, and those that look like punctuation.

    Punctuation is a delimiter before a space or, with `may_end`, a comma at the end of the line.
    """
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
    """Mark the `rows` in which every line has all the fields, if the quotes that span lines are ignored."""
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
                more, punctuation = _count_delimiters(data, at, stop, delimiter, has_last_cell)
                on_line, unlike_prose = on_line + more, unlike_prose or punctuation < more
                if stop < end:
                    whole, on_line = on_line == count, 1
                at = stop + 1
                stop = min(find(data, min(at, end), end, newline), end)
            if not whole:
                break
        found[row] = whole and unlike_prose and on_line == count
