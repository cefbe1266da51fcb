"""`LineReader` is the base of formats whose records end at line breaks. It divides large files and packs small ones."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from recordmill.transforms.kernels.arrays import BINARY, text_array
from recordmill.transforms.kernels.spans import count_byte
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.sources.formats.delimited.rows import DelimitedRows, Dialect
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_texts, open_text
from recordmill.transforms.sources.parts import InputFile, Part
from recordmill.transforms.sources.reader import Reader, Rows
from recordmill.transforms.storage import glance
from recordmill.transforms.storage.streams import compression_of


@dataclass(frozen=True)
class Layout:
    """A layout says how a file's records are written, and where they start.

    Files with equal layouts can share a block.
    """

    dialect: Dialect
    start: int = field(compare=False)
    line: int = field(compare=False)
    fields: Any = None
    """What the format knows about the columns."""


@dataclass(frozen=True)
class Survey:
    """A survey describes the whole lines of one byte range.

    Whether they start inside a quoted field is known only in `settle`.
    """

    lines: int
    cuts: tuple[tuple[int, int] | None, ...]
    """The first record's offset and the number of lines before it: if the range starts outside a quote, then inside."""
    ends_inside: tuple[bool, ...]


class LineReader(Reader):
    def layout(self, text: TextFile) -> Layout | None:
        """Return the file's layout, from its head alone, or None if the file is empty."""
        return Layout(Dialect(newline=text.newline), text.start, 1)

    def check_layout(self, file: InputFile, layout: Layout) -> None:
        """Stop if a file lacks what the spec needs."""

    def parse(self, block: Block, layout: Layout) -> Rows:
        raise NotImplementedError

    def rows(
        self, block: Block, records: DelimitedRows, columns: dict[str, Cells], faults: Sequence[Fault] = ()
    ) -> Rows:
        """Return rows with their positions and original text, checked for length and encoding."""
        position = block.positions(records.lines)
        originals = text_array(records.bounds, block.data, BINARY) if len(records) else None
        checked = [*check_texts(records.texts, position, self.read_plan), *faults]
        return Rows(columns, position, checked, originals, np.arange(0, 2 * len(records), 2))

    def read(self, parts: Sequence[Part]) -> Iterator[Rows]:
        held: list[Block] = []
        size, shared = 0, None
        for block, layout in self._blocks(parts):
            glance.spend(glance.LINE_COST * block.line_count)
            if shared is not None and (layout != shared or size + len(block.data) > self.block_bytes):
                yield self.parse(Block.join(held), shared)
                held, size = [], 0
            held.append(block)
            size, shared = size + len(block.data), layout
            # The blocks of a stripe are not neighbours, so they cannot be joined.
            if 2 * size > self.block_bytes or parts[0].stripes > 1:
                yield self.parse(Block.join(held), layout)
                held, size, shared = [], 0, None
        if shared is not None:
            yield self.parse(Block.join(held), shared)

    def _blocks(self, parts: Sequence[Part]) -> Iterator[tuple[Block, Layout]]:
        checked = None
        for part in parts:
            with open_text(part.file.path, part.file.index, self.read_plan, part.file.size) as text:
                if (layout := self.layout(text)) is None:
                    continue
                if layout is not checked:
                    self.check_layout(part.file, checked := layout)
                start, line = (part.start, part.line) if part.start > layout.start else (layout.start, layout.line)
                blocks = text.blocks(layout.dialect, start, part.end, line, self.block_bytes)
                blocks = itertools.islice(blocks, part.stripe, None, part.stripes)
                # A file with only a header still tells its columns.
                yield next(blocks, Block(np.zeros(0, np.uint8), 0, [0], [0])), layout
                yield from ((block, layout) for block in blocks)

    def divisible(self, file: InputFile) -> bool:
        is_rewritten = self.options.encoding != "utf-8" or self.options.lone_cr == "line_end"
        return compression_of(file.path) is None and not is_rewritten

    def takes_stripes(self, file: InputFile) -> bool:
        return True

    def survey(self, part: Part) -> tuple[int, Survey | None]:
        """Return the file's first data line and the range's survey, which is None if a line is over the limit."""
        with open_text(part.file.path, part.file.index, self.read_plan) as text:
            layout = self.layout(text)
            if layout is None:
                return 1, None
            start = max(part.start, layout.start)
            offset, data = text.read_lines(start, max(part.start + part.size, start))
        if data is None:
            return layout.line, None
        dialect = layout.dialect
        walks = [dialect.boundaries(data, inside) for inside in (False, True)]
        cuts = [
            (offset + first, count_byte(data[:first], dialect.newline)) if 0 <= first < len(data) else None
            for first, _ in walks
        ]
        ends_inside = [last != len(data) for _, last in walks]
        return layout.line, Survey(count_byte(data, dialect.newline), tuple(cuts), tuple(ends_inside))

    def settle(self, surveys: Sequence[tuple[Part, Any]]) -> Iterable[Part]:
        file, first_line = surveys[0][0].file, surveys[0][1][0]
        line, inside = first_line, False
        current = Part(file)
        for _, (_, survey) in surveys:
            if survey is None:
                break
            if (cut := survey.cuts[inside]) and line + cut[1] > first_line:
                yield Part(file, current.start, cut[0], current.line)
                current = Part(file, cut[0], None, line + cut[1])
            line, inside = line + survey.lines, survey.ends_inside[inside]
        yield current
