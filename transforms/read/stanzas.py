"""The base of the formats whose records span several lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.cells.convert import Cells
from recordmill.transforms.faults import Fault
from recordmill.transforms.kernels.arrays import BINARY, Indices, text_array
from recordmill.transforms.kernels.spans import Spans, count_byte
from recordmill.transforms.read.line_reader import Layout, LineReader
from recordmill.transforms.read.reader import Part, Rows
from recordmill.transforms.read.records import Dialect
from recordmill.transforms.read.text_file import Block, TextFile


@dataclass(frozen=True)
class _Stanzas(Dialect):
    cut: bytes = b""

    def boundaries(self, data: NDArray[np.uint8], inside: bool = False) -> tuple[int, int]:
        """The first offset at which a record surely starts. Blocks may end at any line, and are then regrouped."""
        found = re.search(self.cut.replace(b"\n", bytes([self.newline])), data.data)
        return found.end() if found else -1, len(data)


class StanzaReader(LineReader):
    untyped = True
    cut: ClassVar[bytes]
    """A pattern for whole lines whose match ends where a record may start."""

    def layout(self, text: TextFile) -> Layout | None:
        return Layout(_Stanzas(newline=text.newline, cut=self.cut), text.start, 1)

    def stanza_rows(
        self,
        lines: Spans,
        firsts: Indices,
        lasts: Indices,
        position: Indices,
        columns: dict[str, Cells],
        faults: Sequence[Fault],
    ) -> Rows:
        """Rows whose original text runs from one of `lines` to another."""
        bounds = np.stack([lines.starts[firsts], lines.ends[lasts]], axis=1).ravel()
        for row in np.flatnonzero(bounds[1::2] - bounds[::2] > self.reading.limits.max_record_size)[:1]:
            raise self._too_large(int(position[row]))
        originals = text_array(bounds, lines.data, BINARY) if len(bounds) else None
        return Rows(columns, position, faults, originals, np.arange(0, len(bounds), 2))

    def _blocks(self, parts: Sequence[Part]) -> Iterator[tuple[Block, Layout]]:
        for part in parts:
            held: list[NDArray[np.uint8]] = []
            base = 0
            for block, layout in super()._blocks([part]):
                newline = layout.dialect.newline
                cut = layout.dialect.boundaries(block.data)[0] if held else -1
                base = base if held else block.bases[0]
                if cut >= 0:
                    yield (whole := _joined([*held, block.data[:cut]], newline, base)), layout
                    held, base = [], base + whole.line_count
                elif sum(map(len, held[1:])) > self.reading.limits.max_record_size:
                    raise self._too_large(base + self._last_start(held[0], layout.dialect))
                held.append(block.data[max(cut, 0) :])
            if held:
                # The blank line keeps the last record apart from the next file's first.
                yield _joined([*held, np.full(1, newline, np.uint8)], newline, base), layout

    def _last_start(self, data: NDArray[np.uint8], dialect: Dialect) -> int:
        """The number of lines before the last record."""
        cuts = re.finditer(self.cut.replace(b"\n", bytes([dialect.newline])), data.data)
        return count_byte(data[: max((found.end() for found in cuts), default=0)], dialect.newline)

    def _too_large(self, position: int) -> InputError:
        limit = format_size(self.reading.limits.max_record_size)
        advice = "raise limits.max_record_size if that is meant"
        return InputError(f"the record that starts here is larger than the limit of {limit}; {advice}", position)


def _joined(pieces: list[NDArray[np.uint8]], newline: int, base: int) -> Block:
    data = np.concatenate(pieces)
    return Block(data, count_byte(data, newline), [0], [base])
