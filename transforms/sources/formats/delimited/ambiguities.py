"""Checks for signs that a delimited file uses quotes, dots or its header differently than the defaults assume."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError, excerpt
from recordmill.transforms.kernels.arrays import BINARY, Indices, Mask, empty, mask_of
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, OutBytes, Strided, kernel
from recordmill.transforms.kernels.spans import Spans, find
from recordmill.transforms.rows.batch import LINE_BITS, file_and_line
from recordmill.transforms.rows.cells.convert import TextLists, split_lists
from recordmill.transforms.sources.batches import matches_spelling
from recordmill.transforms.sources.file_checks import FileCheck, check_files
from recordmill.transforms.sources.formats.delimited.heuristics import is_numeric
from recordmill.transforms.sources.formats.delimited.records import DelimitedRecords
from recordmill.transforms.sources.formats.delimited.scanner import QUOTE, SPACE
from recordmill.transforms.sources.reader import ReadPlan, Rows

_FEW_NAMES = 5
_ALL_QUOTED = "quotes in every row"
_PLUS, _COMMA, _MINUS, _DOT, _ZERO, _NINE = b"+,-.09"
_NO_DOT, _THOUSANDS, _DECIMAL = range(3)


def check_quotes(records: DelimitedRecords, used: Mapping[str, Spans], position: Indices) -> list[FileCheck]:
    """Fail a file that is read without quoting if its used cells look quoted, and no cell violates RFC 4180.

    They look quoted if a quoted cell contains doubled quotes, or if every row has a quoted cell. A few cells in quotes
    are ordinary text.
    """
    not_rfc = np.zeros(len(records), np.bool_)
    broken = np.flatnonzero(_match_quoted(records.fields, r'^"(?:[^"]|"")*"[^"]'))
    not_rfc[np.searchsorted(records.offsets, broken, side="right") - 1] = True
    enclosed, doubled = np.zeros_like(not_rfc), np.zeros_like(not_rfc)
    for cells in used.values():
        enclosed |= _match_quoted(cells, r'^"(?:[^"]|"")*"$')
        doubled |= _match_quoted(cells, r'^"[^"]*(?:""[^"]*)+"$')

    def describe(row: int) -> str:
        cells = next(cells for cells in used.values() if cells.item(row).startswith(b'"'))
        return (
            f"{_cite(cells, position, row)} looks quoted as in a CSV file; set `quoted: true` if quotes enclose "
            "cells, or `quoted: false` if they are part of the text"
        )

    return [
        *check_files("doubled quotes", position, doubled, not_rfc, describe),
        *check_files(_ALL_QUOTED, position, enclosed, not_rfc | ~enclosed, describe, needs_whole_file=True),
    ]


def pass_quote_check(position: Indices) -> list[FileCheck]:
    """Pass the quote check for the files of rows that contain no quote."""
    every = np.ones(len(position), np.bool_)
    return check_files(_ALL_QUOTED, position, ~every, every, str)


def check_numeric_header(header: Sequence[str], repeated: Mask, position: Indices) -> list[FileCheck]:
    """Fail a file that repeats a header of a few numbers, such as pandas' `0,1`, since that line may be data."""
    if len(header) > _FEW_NAMES or not all(is_numeric(name) for name in header if name):
        return []
    files, firsts = np.unique(position[repeated] >> LINE_BITS, return_index=True)
    return [
        FileCheck(
            file,
            "a header of numbers",
            f"line {file_and_line(first)[1]} equals the header, whose names are numbers, so it may be a row; if it is, "
            "give other names under `columns`, with `skip_rows: 1` for the header, and otherwise remove it",
        )
        for file, first in zip(files.tolist(), position[repeated][firsts].tolist(), strict=True)
    ]


def reordered_header_error(position: int) -> InputError:
    """Return the error for a line that repeats the header's names in another order."""
    return InputError(
        "this line has the header's names in another order, so the rows after it would be misread; start a new file "
        "here or, if it is a row, give other names under `columns`, with `skip_rows: 1` for a header",
        position,
    )


def check_dots(name: str, rows: Rows, read_plan: ReadPlan) -> list[FileCheck]:
    """Fail a file if every dot in a column could be a thousands separator. Skip headers and `missing` values."""
    column, position, options = rows.columns[name], rows.position, read_plan.options
    if isinstance(column, pa.Array):  # The file lacks it.
        return []
    skipped = np.zeros(len(position), np.bool_) if rows.skipped is None else rows.skipped
    if isinstance(column, Spans) and name in options.lists:
        column = split_lists(column, options.lists[name])
    if isinstance(column, TextLists):
        lengths = np.diff(column.offsets)
        position, skipped = np.repeat(position, lengths), np.repeat(skipped, lengths)
    cells = column.items if isinstance(column, TextLists) else column
    kinds = empty(len(cells), np.uint8)
    _classify_dots(cells.data, cells.starts, cells.ends, kinds)
    kinds[skipped] = _NO_DOT
    if any("." in spelling for spelling in options.missing):
        kinds[matches_spelling(cells.to_array(), options.missing)] = _NO_DOT
    # SQL casts do not support a decimal comma.
    for_sql = "" if name in read_plan.types else f" and, for SQL, `types: {{{name}: float64}}`"

    def describe(row: int) -> str:
        if options.decimal == ",":
            return (
                f"SQL casts the column {name!r}, and would take the dot of {_cite(cells, position, row)} for the "
                f'decimal mark in spite of `decimal: ","`; declare it with `types: {{{name}: float64}}`'
            )
        return (
            f"{_cite(cells, position, row)}, like every number with a dot in the column {name!r}, can be read in two "
            f'ways; set `decimal: ","`{for_sql} if the dot marks thousands, or `decimal: "."` if it is the decimal mark'
        )

    return check_files(f"dots in {name}", position, kinds == _THOUSANDS, kinds == _DECIMAL, describe)


def _cite(cells: Spans, position: Indices, row: int) -> str:
    return f"{excerpt(cells.item(row))} on line {file_and_line(int(position[row]))[1]}"


def _match_quoted(cells: Spans, pattern: str) -> Mask:
    """Return a mask of the cells that start with a quote and match a pattern. Only the former are searched."""
    found = (cells.data.take(cells.starts, mode="clip") == QUOTE) & (cells.ends > cells.starts)
    if found.any():
        found[found] = mask_of(pc.match_substring_regex(cells[found].to_array(BINARY), pattern))
    return found


@kernel
def _classify_dots(data: Bytes, starts: Strided, ends: Strided, kinds: OutBytes) -> None:
    """Classify each cell's dot: it could mark thousands (15.000, 1.234.567,8), or it cannot (0.076, 1.5)."""
    for row in range(len(starts)):
        at, end = starts[row], ends[row]
        dot = find(data, at, end, _DOT)
        kinds[row] = _NO_DOT
        if dot >= end or end - at == 1:  # A lone dot stands for a missing number.
            continue
        while load8(data, at) in (SPACE, _PLUS, _MINUS):
            at += 1
        end = min(find(data, dot, end, _COMMA), end)
        while load8(data, end - 1) == SPACE:
            end -= 1
        grouped = 0 < dot - at <= 3 and load8(data, at) != _ZERO and (end - dot) % 4 == 0
        while grouped and at < end:
            byte = load8(data, at)
            grouped = byte == _DOT if (end - at) % 4 == 0 else _ZERO <= byte <= _NINE
            at += 1
        kinds[row] = _THOUSANDS if grouped else _DECIMAL
