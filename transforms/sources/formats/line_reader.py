"""The base of text formats whose records end at line breaks."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordmill.transforms.kernels.arrays import BINARY, text_array
from recordmill.transforms.kernels.spans import count_byte
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.sources.formats.delimited.records import DelimitedRecords, Dialect
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_texts, open_text
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import Reader, Rows
from recordmill.transforms.storage import read_budget
from recordmill.transforms.storage.streams import compression_of


@dataclass(frozen=True)
class Layout:
    """The syntax of a file's records, and where they start. Files with equal layouts can share a block."""

    dialect: Dialect
    start: int = field(compare=False)
    """The offset of the first record."""
    line: int = field(compare=False)
    """The line number of the first record."""
    fields: Any = None
    """The format's own description of the columns."""


@dataclass(frozen=True)
class Prescan:
    """The pre-scan of the whole lines in one byte range.

    A range may start inside a quoted field, which only the earlier ranges can show. So each tuple has two results: for
    a start outside quotes, and for a start inside.
    """

    lines: int
    cuts: tuple[tuple[int, int] | None, ...]
    """The first record's offset and the number of lines before it, or None if no record starts in the range."""
    ends_inside: tuple[bool, ...]
    """Whether the range ends inside a quoted field."""


class LineReader(Reader):
    """A reader that cuts text files into blocks of whole records. A subclass implements `parse`.

    It handles encodings, compression and line numbers, splits large files, and packs small ones into one block.
    """

    def layout(self, text: TextFile) -> Layout | None:
        """Return the file's layout, from its head alone, or None if the file is empty."""
        return Layout(Dialect(newline=text.newline), text.start, 1)

    def check_layout(self, file: InputFile, layout: Layout) -> None:
        """Raise `InputError` if a file lacks what the spec needs."""

    def parse(self, block: Block, layout: Layout) -> Rows:
        """Return the rows of a block, which may be empty."""
        raise NotImplementedError

    def make_rows(
        self, block: Block, records: DelimitedRecords, columns: dict[str, Cells], row_errors: Sequence[RowError] = ()
    ) -> Rows:
        """Return `Rows` with the records' positions and original text, after checking their length and encoding."""
        position = block.positions(records.lines)
        originals = text_array(records.bounds, block.data, BINARY) if len(records) else None
        checked = [*check_texts(records.texts, position, self.read_plan), *row_errors]
        return Rows(columns, position, checked, originals, np.arange(0, 2 * len(records), 2))

    def read(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
        """Yield the rows of the byte ranges. Small blocks with equal layouts are parsed together."""
        pending: list[Block] = []
        size, pending_layout = 0, None
        for block, layout in self._blocks(byte_ranges):
            read_budget.spend(read_budget.LINE_COST * block.line_count)
            if pending_layout is not None and (layout != pending_layout or size + len(block.data) > self.block_bytes):
                yield self.parse(Block.join(pending), pending_layout)
                pending, size = [], 0
            pending.append(block)
            size, pending_layout = size + len(block.data), layout
            # The blocks of a stripe are not neighbours, so they cannot be joined.
            if 2 * size > self.block_bytes or byte_ranges[0].stripes > 1:
                yield self.parse(Block.join(pending), layout)
                pending, size, pending_layout = [], 0, None
        if pending_layout is not None:
            yield self.parse(Block.join(pending), pending_layout)

    def _blocks(self, byte_ranges: Sequence[ByteRange]) -> Iterator[tuple[Block, Layout]]:
        """Yield the blocks of each byte range, with the layout of its file."""
        checked = None
        for byte_range in byte_ranges:
            file = byte_range.file
            with open_text(file.path, file.index, self.read_plan, file.size) as text:
                if (layout := self.layout(text)) is None:
                    continue
                if layout is not checked:
                    self.check_layout(file, layout)
                    checked = layout
                start, line = byte_range.start, byte_range.line
                if start <= layout.start:
                    start, line = layout.start, layout.line
                blocks = text.blocks(layout.dialect, start, byte_range.end, line, self.block_bytes)
                blocks = itertools.islice(blocks, byte_range.stripe, None, byte_range.stripes)
                # Yield an empty block for a file with only a header, so that its columns are seen.
                yield next(blocks, Block.empty()), layout
                yield from ((block, layout) for block in blocks)

    def is_splittable(self, file: InputFile) -> bool:
        is_transcoded = self.options.encoding != "utf-8" or self.options.lone_cr == "line_end"
        return compression_of(file.path) is None and not is_transcoded

    def supports_stripes(self, file: InputFile) -> bool:
        return True

    def prescan(self, byte_range: ByteRange) -> tuple[int, Prescan | None]:
        """Return the file's first data line, and the range's pre-scan or None if a line is over the size limit."""
        with open_text(byte_range.file.path, byte_range.file.index, self.read_plan) as text:
            layout = self.layout(text)
            if layout is None:
                return 1, None
            start = max(byte_range.start, layout.start)
            offset, data = text.read_lines(start, max(byte_range.start + byte_range.size, start))
        if data is None:
            return layout.line, None
        dialect = layout.dialect
        boundaries = [dialect.boundaries(data, inside) for inside in (False, True)]
        cuts = [
            (offset + first, count_byte(data[:first], dialect.newline)) if 0 <= first < len(data) else None
            for first, _ in boundaries
        ]
        ends_inside = [last != len(data) for _, last in boundaries]
        return layout.line, Prescan(count_byte(data, dialect.newline), tuple(cuts), tuple(ends_inside))

    def resolve_ranges(self, prescans: Sequence[tuple[ByteRange, Any]]) -> Iterable[ByteRange]:
        """Follow the quote state from range to range, and cut the file at the first record of each."""
        first_range, (first_line, _) = prescans[0]
        file, line, inside = first_range.file, first_line, False
        current = ByteRange(file)
        for _, (_, prescan) in prescans:
            if prescan is None:
                break
            if cut := prescan.cuts[inside]:
                offset, lines_before = cut
                if line + lines_before > first_line:
                    yield ByteRange(file, current.start, offset, current.line)
                    current = ByteRange(file, offset, None, line + lines_before)
            line, inside = line + prescan.lines, prescan.ends_inside[inside]
        yield current
