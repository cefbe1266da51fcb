"""This module reads the `csv` and `tsv` formats."""

from dataclasses import replace

import numpy as np

from recordmill.transforms.kernels.arrays import Indices, Mask, offsets_from, ranges
from recordmill.transforms.kernels.spans import Spans, count_byte
from recordmill.transforms.rows.cells.convert import Cells, TextLists
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.sources.doubts import Doubt
from recordmill.transforms.sources.formats.delimited.ambiguities import (
    doubt_dots,
    doubt_headers,
    doubt_quotes,
    reordered_header,
    without_quotes,
)
from recordmill.transforms.sources.formats.delimited.broken import reject_broken
from recordmill.transforms.sources.formats.delimited.columns import columns_of
from recordmill.transforms.sources.formats.delimited.header import Fields, find_layout
from recordmill.transforms.sources.formats.delimited.rows import DelimitedRows, scan_records
from recordmill.transforms.sources.formats.delimited.scanner import QUOTE
from recordmill.transforms.sources.formats.delimited.strays import joined_rows, repeated_headers
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_lengths
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import Rows


class DelimitedReader(LineReader):
    untyped = True
    has_headers = True

    _last_header: tuple[bytes, Layout] | None = None
    """The last plain header, with its layout. Many small files tend to share one."""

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
        fits = _fits(records, counts, fields)
        faults: list[Fault] = []
        stray = np.zeros(len(records), np.bool_)
        # Tabs need `quoted: true` for any quoting, so there it does not vouch for every quote.
        is_vouched = self.options.quoted and layout.dialect.delimiter != b"\t"
        if layout.dialect.quoted and not is_vouched:
            stray = joined_rows(records, block.line_count, layout.dialect)
        if records.misquoted.any() or stray.any() or not fits.all():
            check_lengths(records.texts, block.positions(records.lines), self.read_plan)
            records, fits, faults = reject_broken(records, fits, stray, block, layout)
            counts = np.diff(records.offsets)
        stride = int(counts[0]) if len(counts) and not faults and (counts == counts[0]).all() else None
        wanted = [(name, first, width) for name, first, width in fields.columns if self.wants(name)]
        places = [first for _, first, width in wanted if width is None]
        regular = dict(zip(places, columns_of(records.fields, stride, places), strict=True)) if stride else {}
        columns: dict[str, Cells] = {}
        for name, first, width in wanted:
            if width is None:
                columns[name] = regular[first] if stride else _cells(records, first, fits)
            else:
                lengths = (width if isinstance(width, int) else counts - first) * fits
                items = records.fields[ranges(records.offsets[:-1] + first, lengths)]
                columns[name] = TextLists(offsets_from(lengths), items)
        columns |= self.absent_columns(columns, len(records))
        skipped, reordered = repeated_headers(records, fields) or (None, None)
        rows = replace(self.rows(block, records, columns, faults), skipped=skipped)
        if reordered is not None and reordered.any():
            raise reordered_header(int(rows.position[reordered][0]))
        return replace(rows, doubts=self._doubts(rows, records, block, layout))

    def _doubts(self, rows: Rows, records: DelimitedRows, block: Block, layout: Layout) -> list[Doubt]:
        options, read_plan = self.options, self.read_plan
        doubts = [] if rows.skipped is None else doubt_headers(layout.fields.header, rows.skipped, rows.position)
        used = {
            name: cells
            for name, cells in rows.columns.items()
            if isinstance(cells, Spans) and (name in read_plan.required or read_plan.opaque)
        }
        if options.quoted is None and not (layout.dialect.quoted or options.escape):
            has_quotes = count_byte(block.data, QUOTE) > 0
            doubts += doubt_quotes(records, used, rows.position) if has_quotes else without_quotes(rows.position)
        if options.stated_decimal is None and layout.dialect.delimiter.strip() == b";":
            for name in rows.columns:
                if name in read_plan.required and read_plan.types.get(name) not in ("string", "timestamp"):
                    doubts += doubt_dots(name, rows, read_plan)
        elif options.decimal == ",":
            for name in sorted(read_plan.cast & rows.columns.keys()):
                doubts += doubt_dots(name, rows, read_plan)
        return doubts


def _fits(records: DelimitedRows, counts: Indices, fields: Fields) -> Mask:
    """Return a mask of the records that have the right number of fields."""
    if fields.rest:
        return counts >= fields.count
    if not fields.trailing:
        return counts == fields.count
    # A record without the trailing delimiter fits only if it cannot be a short one that has it.
    filled = offsets_from(records.fields.ends > records.fields.starts)
    ends = records.offsets[1:]
    padded = (counts == fields.count + fields.trailing) & (
        filled[ends] == filled[np.maximum(ends - fields.trailing, 0)]
    )
    return padded | ((counts == fields.count) & (filled[ends] > filled[ends - 1]))


def _cells(records: DelimitedRows, field: int, fits: Mask) -> Spans:
    """Return one field of each record. Records that do not fit get an empty cell."""
    cells = records.fields[(records.offsets[:-1] + field) * fits]
    return Spans(cells.data, cells.starts * fits, cells.ends * fits)
