"""Splitting of delimited text into records and fields."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, Mask, empty
from recordmill.transforms.kernels.spans import Spans, as_bytes, count_byte
from recordmill.transforms.sources.formats.delimited import scanner
from recordmill.transforms.sources.formats.delimited.scanner import CR, LF, QUOTE, SPACE, TAB

WHITESPACE = b"whitespace"
"""The delimiter that stands for any run of spaces and tabs."""


@dataclass(frozen=True)
class Dialect:
    """The syntax of delimited text."""

    delimiter: bytes = b""
    """The field separator, or empty if each line is one field."""
    quoted: bool = False
    newline: int = LF
    """The byte that ends a line: CR only in a file that has no LF."""
    escape: bool = False
    """Whether a backslash escapes a quote."""

    @property
    def runs(self) -> bool:
        """Whether fields are separated by runs of whitespace."""
        return self.delimiter == WHITESPACE

    @property
    def pattern(self) -> NDArray[np.uint8]:
        """The delimiter as the kernels take it."""
        return as_bytes(b" " if self.runs else self.delimiter or bytes([self.newline]))

    def boundaries(self, data: NDArray[np.uint8], inside: bool = False) -> tuple[int, int]:
        """Return the first and last offsets at which a record may start, or -1 and -1. `data` must be whole lines.

        `inside` says that the data starts inside a quoted field. It ends inside one if the last offset is not its end.
        """
        if not (self.quoted and count_byte(data, QUOTE)):
            return (-1, -1) if inside else (0, len(data))
        if self.runs or self.escape:
            return scanner.general_boundaries(data, self.pattern, self.newline, inside, self.runs, self.escape)
        return scanner.plain_boundaries(data, self.pattern, self.newline, inside)


@dataclass(frozen=True)
class DelimitedRecords:
    """Scanned records. Record `i` has the fields from `offsets[i]` to `offsets[i + 1]`."""

    fields: Spans
    offsets: Indices
    bounds: Indices
    """The start and end of each record's text, without the line break, interleaved."""
    lines: Indices
    """The line on which each record starts, from 0."""
    misquoted: Mask
    """The records with an unclosed quote, or with text after a closing quote."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def texts(self) -> Spans:
        return Spans(self.fields.data, self.bounds[0::2], self.bounds[1::2])

    def row(self, index: int) -> list[bytes]:
        return [self.fields.item(field) for field in range(self.offsets[index], self.offsets[index + 1])]


def scan_records(data: NDArray[np.uint8], dialect: Dialect, keep_blank: bool = False) -> DelimitedRecords:
    """Split whole records into fields. Unless `keep_blank`, drop the records whose cells are all blank."""
    max_rows = count_byte(data, dialect.newline) + 1
    marks = (SPACE, TAB, CR) if dialect.runs else dialect.delimiter[:1]
    max_fields = max_rows + sum(count_byte(data, mark) for mark in marks)
    starts, ends = empty(max_fields), empty(max_fields)
    offsets, bounds, lines = empty(max_rows + 1), empty(2 * max_rows), empty(max_rows)
    misquoted = empty(max_rows, np.bool_)
    unescaped = empty(len(data) if dialect.quoted or dialect.escape else 0, np.uint8)
    outputs = starts, ends, offsets, bounds, lines, misquoted, unescaped
    inputs = data, dialect.pattern, dialect.newline, dialect.quoted, keep_blank
    if dialect.runs or dialect.escape:
        rows, used = scanner.general_scan(*inputs, *outputs, dialect.runs, dialect.escape)
    else:
        rows, used = scanner.plain_scan(*inputs, *outputs)
    fields = Spans(np.concatenate([data, unescaped[:used]]) if used else data, starts, ends)
    return DelimitedRecords(
        fields[: offsets[rows]], offsets[: rows + 1], bounds[: 2 * rows], lines[:rows], misquoted[:rows]
    )
