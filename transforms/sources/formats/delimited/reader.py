"""The reader of the `csv` and `tsv` formats."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from recordmill.transforms.kernels.arrays import Indices, Mask, empty, offsets_from, ranges
from recordmill.transforms.kernels.intrinsics import LANES, load64, store64
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutInts, kernel
from recordmill.transforms.kernels.spans import Spans, copy_short, count_byte
from recordmill.transforms.rows.cells.convert import Cells, TextLists
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.sources.file_checks import FileCheck
from recordmill.transforms.sources.formats.delimited.ambiguities import (
    check_dots,
    check_numeric_header,
    check_quotes,
    pass_quote_check,
    reordered_header_error,
)
from recordmill.transforms.sources.formats.delimited.header import Fields, find_layout
from recordmill.transforms.sources.formats.delimited.malformed import reject_malformed
from recordmill.transforms.sources.formats.delimited.records import DelimitedRecords, scan_records
from recordmill.transforms.sources.formats.delimited.scanner import QUOTE
from recordmill.transforms.sources.formats.delimited.stray_records import find_joined_rows, find_repeated_headers
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_lengths
from recordmill.transforms.sources.input_files import InputFile
from recordmill.transforms.sources.reader import Rows

_MANY_COLUMNS, _SHORT_CELL = 8, 24


class DelimitedReader(LineReader):
    """The reader of `csv` and `tsv`. Each file has its own delimiter and header."""

    untyped = True
    has_headers = True

    _last_header: tuple[bytes, Layout] | None = None
    """The previous file's plain header and its layout, cached because many small files tend to share one."""

    def layout(self, text: TextFile) -> Layout | None:
        if self._last_header and self._has_plain_header(text, *self._last_header):
            return self._last_header[1]
        layout = find_layout(text, self.read_plan)
        if layout and not self.options.columns and self._has_plain_header(text, text.head[: layout.start], layout):
            self._last_header = text.head[: layout.start], layout
        return layout

    def check_layout(self, file: InputFile, layout: Layout) -> None:
        self.check_columns(file, (name for name, _, _ in layout.fields.columns))

    @staticmethod
    def _has_plain_header(text: TextFile, header: bytes, layout: Layout) -> bool:
        """Return whether a file starts with `header`, and its data cannot affect the layout."""
        mark, newline = layout.dialect.delimiter, layout.dialect.newline
        if layout.line != 2 or layout.fields.trailing or text.newline != newline or not text.head.startswith(header):
            return False
        row = text.head[len(header) : text.head.find(newline, len(header)) + 1]
        ends = [line.rstrip(b'\r\n" ') for line in (header, row)]
        return all(end and not end.endswith(mark) for end in ends) and b", " not in header and b"; " not in header

    def parse(self, block: Block, layout: Layout) -> Rows:
        fields: Fields = layout.fields
        records = scan_records(block.data, layout.dialect)
        counts = np.diff(records.offsets)
        fits = _has_field_count(records, counts, fields)
        row_errors: list[RowError] = []
        stray = np.zeros(len(records), np.bool_)
        # `quoted: true` confirms that quotes may span lines, except with tabs, where any quoting needs it.
        trusts_quotes = self.options.quoted and layout.dialect.delimiter != b"\t"
        if layout.dialect.quoted and not trusts_quotes:
            stray = find_joined_rows(records, block.line_count, layout.dialect)
        if records.misquoted.any() or stray.any() or not fits.all():
            check_lengths(records.texts, block.positions(records.lines), self.read_plan)
            records, fits, row_errors = reject_malformed(records, fits, stray, block, layout)
            counts = np.diff(records.offsets)
        stride = int(counts[0]) if len(counts) and not row_errors and (counts == counts[0]).all() else None
        columns = self._columns(records, fields, counts, fits, stride)
        skipped, reordered = find_repeated_headers(records, fields) or (None, None)
        rows = replace(self.make_rows(block, records, columns, row_errors), skipped=skipped)
        if reordered is not None and reordered.any():
            raise reordered_header_error(int(rows.position[reordered][0]))
        return replace(rows, checks=self._file_checks(rows, records, block, layout))

    def _columns(
        self, records: DelimitedRecords, fields: Fields, counts: Indices, fits: Mask, stride: int | None
    ) -> dict[str, Cells]:
        """Return the wanted columns. `stride` is the number of fields, if all records are valid and agree on it."""
        wanted = [(name, first, width) for name, first, width in fields.columns if self.wants(name)]
        scalars = [first for _, first, width in wanted if width is None]
        regular = dict(zip(scalars, _extract_columns(records.fields, stride, scalars), strict=True)) if stride else {}
        columns: dict[str, Cells] = {}
        for name, first, width in wanted:
            if width is None:
                columns[name] = regular[first] if stride else _field_cells(records, first, fits)
            else:
                lengths = (width if isinstance(width, int) else counts - first) * fits
                items = records.fields[ranges(records.offsets[:-1] + first, lengths)]
                columns[name] = TextLists(offsets_from(lengths), items)
        return columns | self.absent_columns(columns, len(records))

    def _file_checks(self, rows: Rows, records: DelimitedRecords, block: Block, layout: Layout) -> list[FileCheck]:
        """Run the whole-file checks for the options that the spec leaves at their defaults."""
        options, read_plan = self.options, self.read_plan
        checks = [] if rows.skipped is None else check_numeric_header(layout.fields.header, rows.skipped, rows.position)
        used = {
            name: cells
            for name, cells in rows.columns.items()
            if isinstance(cells, Spans) and (name in read_plan.required or read_plan.has_user_function)
        }
        if options.quoted is None and not (layout.dialect.quoted or options.escape):
            has_quotes = count_byte(block.data, QUOTE) > 0
            checks += check_quotes(records, used, rows.position) if has_quotes else pass_quote_check(rows.position)
        if options.stated_decimal is None and layout.dialect.delimiter.strip() == b";":
            for name in rows.columns:
                if name in read_plan.required and read_plan.types.get(name) not in ("string", "timestamp"):
                    checks += check_dots(name, rows, read_plan)
        elif options.decimal == ",":
            for name in sorted(read_plan.cast & rows.columns.keys()):
                checks += check_dots(name, rows, read_plan)
        return checks


def _has_field_count(records: DelimitedRecords, counts: Indices, fields: Fields) -> Mask:
    """Return a mask of the records that have the right number of fields."""
    if fields.rest:
        return counts >= fields.count
    if not fields.trailing:
        return counts == fields.count
    # A record may omit the trailing delimiter only if its last cell is filled. Otherwise it may be a field short.
    filled = offsets_from(records.fields.ends > records.fields.starts)
    ends = records.offsets[1:]
    padded = (counts == fields.count + fields.trailing) & (
        filled[ends] == filled[np.maximum(ends - fields.trailing, 0)]
    )
    return padded | ((counts == fields.count) & (filled[ends] > filled[ends - 1]))


def _field_cells(records: DelimitedRecords, field: int, fits: Mask) -> Spans:
    """Return one field of each record, with an empty cell for the records that do not fit."""
    cells = records.fields[(records.offsets[:-1] + field) * fits]
    return Spans(cells.data, cells.starts * fits, cells.ends * fits)


def _extract_columns(fields: Spans, stride: int, indices: Sequence[int]) -> list[Spans]:
    """Return the columns at some field indices, of records that all have `stride` fields.

    Many columns of short cells are copied into a buffer each, in one sweep. Otherwise each column would pull the whole
    block through the CPU cache again, for a few bytes of each line.
    """
    if len(indices) < _MANY_COLUMNS or len(fields.data) > _SHORT_CELL * len(fields):
        return [fields[index::stride] for index in indices]
    starts, ends, wanted = np.ascontiguousarray(fields.starts), np.ascontiguousarray(fields.ends), np.array(indices)
    rows, sizes = len(fields) // stride, np.full(len(indices), LANES)  # A copy may write past its column's last cell.
    _add_sizes(starts, ends, stride, wanted, sizes)
    data, offsets = empty(sizes.sum(), np.uint8), empty(len(indices) * (rows + 1))
    offsets[:: rows + 1] = np.cumsum(sizes) - sizes
    _transpose(fields.data, starts, ends, stride, wanted, offsets, data)
    return [Spans(data, column[:-1], column[1:]) for column in offsets.reshape(len(indices), -1)]


@kernel
def _add_sizes(starts: Ints, ends: Ints, stride: int, indices: Ints, sizes: OutInts) -> None:
    for first in range(0, len(starts), stride):
        for column in range(len(indices)):
            field = 8 * (first + load64(indices, 8 * column))
            sizes[column] += load64(ends, field) - load64(starts, field)


@kernel
def _transpose(
    data: Bytes, starts: Ints, ends: Ints, stride: int, indices: Ints, offsets: OutInts, out: OutBytes
) -> None:
    """Copy each column's cells to `out`, and fill in its offsets. Going 32 rows at a time keeps them in the cache."""
    rows = len(starts) // stride
    for first in range(0, rows, 32):
        for column in range(len(indices)):
            slot, index = 8 * (column * (rows + 1) + first), load64(indices, 8 * column)
            at = load64(offsets, slot)
            for row in range(first, min(first + 32, rows)):
                start = load64(starts, 8 * (row * stride + index))
                size = load64(ends, 8 * (row * stride + index)) - start
                copy_short(out, at, data, start, size)
                at, slot = at + size, slot + 8
                store64(offsets, slot, at)
