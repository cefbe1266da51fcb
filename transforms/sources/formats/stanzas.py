"""`StanzaReader` is the base of the formats whose records span several lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np
from numpy.typing import NDArray

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import BINARY, Indices, text_array
from recordmill.transforms.kernels.spans import Spans, count_byte
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.sources.formats.delimited.rows import Dialect
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, open_text
from recordmill.transforms.sources.parts import InputFile, Part
from recordmill.transforms.sources.reader import Rows

BLANK_LINE = b"[ \t\r]*\n"


@dataclass(frozen=True)
class _Stanzas(Dialect):
    cut: bytes = b""

    def boundaries(self, data: NDArray[np.uint8], inside: bool = False) -> tuple[int, int]:
        """Return the first offset at which a record surely starts, or -1, and the end of the data.

        Blocks may end at any line, and are then regrouped.
        """
        return next(self.starts(data), -1), len(data)

    def starts(self, data: NDArray[np.uint8]) -> Iterator[int]:
        newline = bytes([self.newline])
        cut = self.cut.replace(b"\n", newline)
        if first := re.match(cut, data.data):
            yield first.end()
        yield from (found.end() for found in re.finditer(newline + cut, data.data))


class StanzaReader(LineReader):
    untyped = True
    cut: ClassVar[bytes]
    """A pattern that matches from the start of a line to where a record may start."""

    def layout(self, text: TextFile) -> Layout | None:
        return Layout(_Stanzas(newline=text.newline, cut=self.cut), text.start, 1)

    def peek(self, file: InputFile) -> Rows | None:
        """Return the columns with no rows. They are known without a record, which may be a whole chromosome."""
        with open_text(file.path, file.index, self.read_plan) as text:
            layout = self.layout(text)
        return None if layout is None else self.parse(Block(np.zeros(0, np.uint8), 0, [0], [0]), layout)

    def stanza_rows(
        self,
        lines: Spans,
        firsts: Indices,
        lasts: Indices,
        position: Indices,
        columns: dict[str, Cells],
        faults: Sequence[Fault],
    ) -> Rows:
        """Return rows whose original text runs from their line in `firsts` to their line in `lasts`."""
        bounds = np.stack([lines.starts[firsts], lines.ends[lasts]], axis=1).ravel()
        for row in np.flatnonzero(bounds[1::2] - bounds[::2] > self.read_plan.limits.max_record_size)[:1]:
            raise self._too_large(int(position[row]))
        originals = text_array(bounds, lines.data, BINARY) if len(bounds) else None
        return Rows(columns, position, faults, originals, np.arange(0, len(bounds), 2))

    def takes_stripes(self, file: InputFile) -> bool:
        return False

    def _blocks(self, parts: Sequence[Part]) -> Iterator[tuple[Block, Layout]]:
        for part in parts:
            held: list[NDArray[np.uint8]] = []
            base = 0
            for block, layout in super()._blocks([part]):
                dialect = cast(_Stanzas, layout.dialect)
                newline = dialect.newline
                cut = dialect.boundaries(block.data)[0] if held else -1
                base = base if held else block.bases[0]
                if cut >= 0:
                    yield (whole := _joined([*held, block.data[:cut]], newline, base)), layout
                    held, base = [], base + whole.line_count
                elif sum(map(len, held[1:])) > self.read_plan.limits.max_record_size:
                    last = max(dialect.starts(held[0]), default=0)
                    raise self._too_large(base + count_byte(held[0][:last], newline))
                held.append(block.data[max(cut, 0) :])
            if held:
                # The blank line keeps the last record apart from the next file's first.
                yield _joined([*held, np.full(1, newline, np.uint8)], newline, base), layout

    def _too_large(self, position: int) -> InputError:
        limit = format_size(self.read_plan.limits.max_record_size)
        advice = "raise limits.max_record_size if that is meant"
        return InputError(f"the record that starts here is larger than the limit of {limit}; {advice}", position)


def runs_of(line_numbers: Indices) -> Indices:
    """Return the offsets of the runs of consecutive lines."""
    return np.append(np.flatnonzero(np.diff(line_numbers, prepend=-2) > 1), len(line_numbers))


def _joined(pieces: list[NDArray[np.uint8]], newline: int, base: int) -> Block:
    data = np.concatenate(pieces)
    return Block(data, count_byte(data, newline), [0], [base])
