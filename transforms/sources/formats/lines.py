"""The `lines` format: a row for each line, of one file or of line-aligned files side by side."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.rows.cells.convert import Cells, TextLists
from recordmill.transforms.sources.formats.delimited.records import Dialect, scan_records
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.multiline_reader import BLANK_LINE, MultilineReader, consecutive_runs
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_texts, open_text
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import Rows


class DocumentsReader(MultilineReader):
    """The reader for `documents: blank_line`: a row for each run of non-blank lines, as a list."""

    record_start = BLANK_LINE

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        lines, line_positions, offsets = records.texts, block.positions(records.lines), consecutive_runs(records.lines)
        row_errors = [row_error.for_lists(offsets) for row_error in check_texts(lines, line_positions, self.read_plan)]
        columns: dict[str, Cells] = {(self.options.columns or ["text"])[0]: TextLists(offsets, lines)}
        return self.make_multiline_rows(
            lines, offsets[:-1], offsets[1:] - 1, line_positions[offsets[:-1]], columns, row_errors
        )


class LinesReader(LineReader):
    """The reader of `lines`. It hands sources with `documents` to `DocumentsReader`."""

    untyped = True

    def layout(self, text: TextFile) -> Layout | None:
        return self._documents().layout(text) if self.options.documents else super().layout(text)

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        return self.make_rows(block, records, {(self.options.columns or ["text"])[0]: records.fields})

    def is_splittable(self, file: InputFile) -> bool:
        return not file.aligned and super().is_splittable(file)

    def supports_stripes(self, file: InputFile) -> bool:
        return not (file.aligned or self.options.documents)

    def read(self, byte_ranges: Sequence[ByteRange]) -> Iterator[Rows]:
        if not any(byte_range.file.aligned for byte_range in byte_ranges):
            return self._documents().read(byte_ranges) if self.options.documents else super().read(byte_ranges)
        if self.options.documents:
            raise SpecError("line-aligned files cannot be read as documents", (*self.read_plan.at, "documents"))
        return (rows for byte_range in byte_ranges for rows in self._read_aligned(byte_range.file))

    def _documents(self) -> DocumentsReader:
        return DocumentsReader(self.read_plan, self.block_bytes)

    def _read_aligned(self, file: InputFile) -> Iterator[Rows]:
        """Read line-aligned files in step, each as one column."""
        with ExitStack() as stack:
            texts = [stack.enter_context(open_text(each.path, file.index, self.read_plan)) for each in file.aligned]
            streams = [self._lines(text) for text in texts]
            pending: list[Spans | None] = [next(stream, None) for stream in streams]
            done = 0
            while len(ready := [lines for lines in pending if lines is not None]) == len(pending):
                count = min(map(len, ready))
                yield self._zip_lines([lines[:count] for lines in ready], position_of(file.index, done + 1))
                done += count
                pending = [
                    lines[count:] if len(lines) > count else next(stream, None)
                    for lines, stream in zip(ready, streams, strict=True)
                ]
            if ready:
                counts = [done + len(lines or ()) + sum(map(len, s)) for lines, s in zip(pending, streams, strict=True)]
                sizes = ", ".join(f"{text.path} has {count}" for text, count in zip(texts, counts, strict=True))
                raise InputError(f"line-aligned files differ in their number of lines: {sizes}")

    def _lines(self, text: TextFile) -> Iterator[Spans]:
        dialect = Dialect(newline=text.newline)
        for block in text.blocks(dialect, text.start, None, 1, self.block_bytes):
            yield scan_records(block.data, dialect, keep_blank=True).fields

    def _zip_lines(self, lines_by_file: list[Spans], first: int) -> Rows:
        """Return rows from equally many lines of each file. `first` is the first row's position."""
        position = first + np.arange(len(lines_by_file[0]))
        row_errors = [
            row_error.with_subject(name)
            for name, lines in zip(self.options.columns, lines_by_file, strict=True)
            for row_error in check_texts(lines, position, self.read_plan)
        ]
        originals = pc.binary_join_element_wise(
            *(lines.to_array(BINARY) for lines in lines_by_file), pa.scalar(b"\n", BINARY)
        )
        columns: dict[str, Cells] = dict(zip(self.options.columns, lines_by_file, strict=True))
        return Rows(columns, position, row_errors, originals, np.arange(len(position)))
