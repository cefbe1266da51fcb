"""The `lines` format gives a row for each line, of one file or of line-aligned files side by side."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError, SpecError
from recordmill.transforms.kernels.arrays import BINARY
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.sources.formats.delimited.rows import Dialect, scan_records
from recordmill.transforms.sources.formats.documents import DocumentsReader
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_texts, open_text
from recordmill.transforms.sources.parts import InputFile, Part
from recordmill.transforms.sources.reader import Rows


class LinesReader(LineReader):
    untyped = True

    def layout(self, text: TextFile) -> Layout | None:
        return self._documents().layout(text) if self.options.documents else super().layout(text)

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        return self.rows(block, records, {(self.options.columns or ["text"])[0]: records.fields})

    def divisible(self, file: InputFile) -> bool:
        return not file.aligned and super().divisible(file)

    def takes_stripes(self, file: InputFile) -> bool:
        return not (file.aligned or self.options.documents)

    def read(self, parts: Sequence[Part]) -> Iterator[Rows]:
        if not any(part.file.aligned for part in parts):
            return self._documents().read(parts) if self.options.documents else super().read(parts)
        if self.options.documents:
            raise SpecError("line-aligned files cannot be read as documents", (*self.read_plan.at, "documents"))
        return (rows for part in parts for rows in self._read_aligned(part.file))

    def _documents(self) -> DocumentsReader:
        return DocumentsReader(self.read_plan, self.block_bytes)

    def _read_aligned(self, file: InputFile) -> Iterator[Rows]:
        with ExitStack() as stack:
            texts = [stack.enter_context(open_text(each.path, file.index, self.read_plan)) for each in file.aligned]
            streams = [self._lines(text) for text in texts]
            held: list[Spans | None] = [next(stream, None) for stream in streams]
            done = 0
            while len(ready := [lines for lines in held if lines is not None]) == len(held):
                count = min(map(len, ready))
                yield self._side_by_side([lines[:count] for lines in ready], position_of(file.index, done + 1))
                done += count
                held = [
                    lines[count:] if len(lines) > count else next(stream, None)
                    for lines, stream in zip(ready, streams, strict=True)
                ]
            if ready:
                counts = [done + len(lines or ()) + sum(map(len, s)) for lines, s in zip(held, streams, strict=True)]
                sizes = ", ".join(f"{text.path} has {count}" for text, count in zip(texts, counts, strict=True))
                raise InputError(f"line-aligned files differ in their number of lines: {sizes}")

    def _lines(self, text: TextFile) -> Iterator[Spans]:
        dialect = Dialect(newline=text.newline)
        for block in text.blocks(dialect, text.start, None, 1, self.block_bytes):
            yield scan_records(block.data, dialect, keep_blank=True).fields

    def _side_by_side(self, sides: list[Spans], first: int) -> Rows:
        position = first + np.arange(len(sides[0]))
        faults = [
            fault.about(name)
            for name, lines in zip(self.options.columns, sides, strict=True)
            for fault in check_texts(lines, position, self.read_plan)
        ]
        originals = pc.binary_join_element_wise(*(lines.to_array(BINARY) for lines in sides), pa.scalar(b"\n", BINARY))
        columns: dict[str, Cells] = dict(zip(self.options.columns, sides, strict=True))
        return Rows(columns, position, faults, originals, np.arange(len(position)))
