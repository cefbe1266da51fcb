"""The `fasta` format: a row for each `>` header and the sequence lines below it."""

import re

import numpy as np
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    canonical,
    data_of,
    items_of,
    mask_of,
    offsets_from,
    offsets_of,
    text_array,
)
from recordmill.transforms.kernels.spans import Spans, count_byte
from recordmill.transforms.rows.cells.convert import Cells
from recordmill.transforms.rows.row_errors import row_errors_at
from recordmill.transforms.sources.formats.delimited.records import scan_records
from recordmill.transforms.sources.formats.line_reader import Layout
from recordmill.transforms.sources.formats.multiline_reader import MultilineReader
from recordmill.transforms.sources.formats.text_file import Block, TextFile, check_texts
from recordmill.transforms.sources.reader import Rows

_HEADER, _COMMENT = b">;"
_NO_HEADER = "a FASTA record starts with a `>` line"
_PREAMBLE = re.compile(rb"(?:\s+|(?<![^\r\n]);[^\r\n]*)*+")


class FastaReader(MultilineReader):
    """A reader with the columns `id`, `description` and `sequence`."""

    record_start = b"(?=>)"

    def layout(self, text: TextFile) -> Layout | None:
        head = text.head[text.start :]
        at = _PREAMBLE.match(head).end()  # type: ignore[union-attr]
        if at < len(head) and head[at] != _HEADER:
            line, found = head.count(text.newline, 0, at) + 1, excerpt(head[at : at + 300].splitlines()[0])
            advice = "; FASTQ is not read" if head[at : at + 1] == b"@" else ""
            raise InputError(f"{text.path}, line {line}: {_NO_HEADER}, but found {found}{advice}")
        return super().layout(text)

    def parse(self, block: Block, layout: Layout) -> Rows:
        records = scan_records(block.data, layout.dialect)
        kept = block.data[records.texts.starts] != _COMMENT
        lines, line_positions = records.texts[kept], block.positions(records.lines[kept])
        is_header = block.data[lines.starts] == _HEADER
        if len(lines) and not is_header[0]:
            raise InputError(_NO_HEADER, int(line_positions[0]))
        offsets = np.append(np.flatnonzero(is_header), len(lines))
        headers = offsets[:-1]

        letters = lines[~is_header].to_array(BINARY)
        sequences = text_array(offsets_of(letters)[offsets_from(~is_header)[offsets]], data_of(letters), BINARY)
        for space in b" \t\r":
            if count_byte(data_of(sequences), space):
                sequences = pc.replace_substring(sequences, bytes([space]), b"")
        row_errors = [row_error.for_lists(offsets) for row_error in check_texts(lines, line_positions, self.read_plan)]
        if count_byte(data_of(letters), _HEADER):
            merged = np.flatnonzero(mask_of(pc.match_substring(sequences, ">")))
            row_errors += row_errors_at(
                merged, Reason.BAD_RECORD, "the sequence holds a `>`; a header must start its line"
            )

        columns: dict[str, Cells] = {**_split_headers(lines[headers]), "sequence": Spans.of(sequences)}
        return self.make_multiline_rows(lines, headers, offsets[1:] - 1, line_positions[headers], columns, row_errors)


def _split_headers(headers: Spans) -> dict[str, Spans]:
    """Split each header at its first whitespace, into the columns `id` and `description`."""
    titles = pc.ascii_trim_whitespace(Spans(headers.data, headers.starts + 1, headers.ends).to_array())
    offsets, items = items_of(canonical(pc.ascii_split_whitespace(titles, max_splits=1)))
    words = Spans.of(items)
    ids = words[offsets[:-1]]
    return {"id": ids, "description": Spans(words.data, ids.ends, words.ends[offsets[1:] - 1])}
