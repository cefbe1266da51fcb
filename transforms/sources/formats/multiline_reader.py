"""The base of text formats whose records span several lines."""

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
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.sources.formats.delimited.records import Dialect
from recordmill.transforms.sources.formats.line_reader import Layout, LineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, open_text
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import Rows

BLANK_LINE = b"[ \t\r]*\n"


@dataclass(frozen=True)
class _MultilineDialect(Dialect):
    """A dialect in which a record starts after each match of `record_start`."""

    record_start: bytes = b""

    def boundaries(self, data: NDArray[np.uint8], inside: bool = False) -> tuple[int, int]:
        """Return the first offset at which a record certainly starts, or -1, and the end of the data.

        Blocks may therefore end at any line. `MultilineReader` regroups them into whole records.
        """
        return next(self.starts(data), -1), len(data)

    def starts(self, data: NDArray[np.uint8]) -> Iterator[int]:
        newline = bytes([self.newline])
        pattern = self.record_start.replace(b"\n", newline)
        if first := re.match(pattern, data.data):
            yield first.end()
        yield from (found.end() for found in re.finditer(newline + pattern, data.data))


class MultilineReader(LineReader):
    """A `LineReader` whose blocks hold whole multi-line records."""

    untyped = True
    record_start: ClassVar[bytes]
    """A pattern that matches from the start of a line to where a record may start."""

    def layout(self, text: TextFile) -> Layout | None:
        return Layout(_MultilineDialect(newline=text.newline, record_start=self.record_start), text.start, 1)

    def peek(self, file: InputFile) -> Rows | None:
        """Return the columns without rows. They are fixed, and one record may be as large as a chromosome."""
        with open_text(file.path, file.index, self.read_plan) as text:
            layout = self.layout(text)
        return None if layout is None else self.parse(Block.empty(), layout)

    def make_multiline_rows(
        self,
        lines: Spans,
        firsts: Indices,
        lasts: Indices,
        position: Indices,
        columns: dict[str, Cells],
        row_errors: Sequence[RowError],
    ) -> Rows:
        """Return `Rows` whose original text runs from the line in `firsts` to the line in `lasts`."""
        bounds = np.stack([lines.starts[firsts], lines.ends[lasts]], axis=1).ravel()
        too_large = bounds[1::2] - bounds[::2] > self.read_plan.limits.max_record_size
        if too_large.any():
            raise self._too_large_error(int(position[too_large.argmax()]))
        originals = text_array(bounds, lines.data, BINARY) if len(bounds) else None
        return Rows(columns, position, row_errors, originals, np.arange(0, len(bounds), 2))

    def supports_stripes(self, file: InputFile) -> bool:
        return False

    def _blocks(self, byte_ranges: Sequence[ByteRange]) -> Iterator[tuple[Block, Layout]]:
        """Regroup blocks of whole lines into blocks of whole records."""
        for byte_range in byte_ranges:
            pending: list[NDArray[np.uint8]] = []
            base = 0
            for block, layout in super()._blocks([byte_range]):
                dialect = cast(_MultilineDialect, layout.dialect)
                newline = dialect.newline
                cut = dialect.boundaries(block.data)[0] if pending else -1
                base = base if pending else block.bases[0]
                if cut >= 0:
                    yield (whole := _join_pieces([*pending, block.data[:cut]], newline, base)), layout
                    pending, base = [], base + whole.line_count
                elif sum(map(len, pending[1:])) > self.read_plan.limits.max_record_size:
                    last = max(dialect.starts(pending[0]), default=0)
                    raise self._too_large_error(base + count_byte(pending[0][:last], newline))
                pending.append(block.data[max(cut, 0) :])
            if pending:
                # The blank line keeps the last record apart from the next file's first.
                yield _join_pieces([*pending, np.full(1, newline, np.uint8)], newline, base), layout

    def _too_large_error(self, position: int) -> InputError:
        limit = format_size(self.read_plan.limits.max_record_size)
        advice = "raise limits.max_record_size if that is meant"
        return InputError(f"the record that starts here is larger than the limit of {limit}; {advice}", position)


def consecutive_runs(line_numbers: Indices) -> Indices:
    """Return the offsets that divide line numbers into consecutive runs."""
    return np.append(np.flatnonzero(np.diff(line_numbers, prepend=-2) > 1), len(line_numbers))


def _join_pieces(pieces: list[NDArray[np.uint8]], newline: int, base: int) -> Block:
    data = np.concatenate(pieces)
    return Block(data, count_byte(data, newline), [0], [base])
