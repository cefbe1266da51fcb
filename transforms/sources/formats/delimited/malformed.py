"""Row errors for delimited records with a misplaced quote or the wrong number of fields.

A stray quote joins all the lines up to the next quote into one record. Each of those lines may have been a row, so each
is rejected separately, and `checks.max_rejected` sees the true loss.
"""

import numpy as np

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.rows.batch import file_and_line
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.sources.formats.delimited.header import Fields
from recordmill.transforms.sources.formats.delimited.records import DelimitedRecords, Dialect, scan_records
from recordmill.transforms.sources.formats.line_reader import Layout
from recordmill.transforms.sources.formats.text_file import ESCAPE_ADVICE, Block

_QUOTE_ADVICE = "double the quotes inside a quoted cell, or set `quoted: false` if quotes are ordinary characters"


def reject_malformed(
    records: DelimitedRecords, fits: Mask, stray: Mask, block: Block, layout: Layout
) -> tuple[DelimitedRecords, Mask, list[RowError]]:
    """Split the malformed records into lines. Return the new records, a mask of the valid ones, and the errors.

    `fits` marks the records with the right number of fields, and `stray` those that are rows joined by a stray quote.
    """
    dialect, malformed = layout.dialect, records.misquoted | ~fits | stray
    rows, owners = _split_into_lines(records, malformed, block, dialect)
    is_continuation = np.diff(owners, prepend=-1) == 0
    line_numbers = block.positions(rows.lines)

    def line_of(row: int) -> int:
        return file_and_line(int(line_numbers[row]))[1]

    def describe_join(row: int) -> str:
        last = int(owners.searchsorted(owners[row], side="right")) - 1
        return f"a quote joins lines {line_of(row)} to {line_of(last)}, and " if last > row else ""

    def misquoted(row: int) -> str:
        backslashes = not dialect.escape and b'\\"' in records.texts.item(owners[row])
        return f"{describe_join(row)}text follows a closing quote; {ESCAPE_ADVICE if backslashes else _QUOTE_ADVICE}"

    def miscounted(row: int) -> str:
        message = describe_join(row) + _describe_count(int(rows.offsets[row + 1] - rows.offsets[row]), layout)
        if not dialect.quoted and any(cell.startswith(b'"') for cell in rows.row(row)):
            return f"{message}; if quotes enclose cells in this file, set `quoted: true`"
        return message

    def whole_lines(row: int) -> str:
        advice = "" if dialect.delimiter == b"\t" else " or, if the cell does span those lines, set `quoted: true`"
        return f"{describe_join(row)}each of them is a whole row; double a quote that is text{advice}"

    def joined(row: int) -> str:
        return f"a quote joins this line to the broken row on line {line_of(int(owners.searchsorted(owners[row])))}"

    row_errors = [
        *row_errors_at(np.flatnonzero(is_continuation), Reason.BAD_QUOTE, joined),
        *row_errors_at(np.flatnonzero(rows.misquoted), Reason.BAD_QUOTE, misquoted),
        *row_errors_at(np.flatnonzero(~fits[owners]), Reason.FIELD_COUNT, miscounted),
        *row_errors_at(np.flatnonzero(stray[owners]), Reason.BAD_QUOTE, whole_lines),
    ]
    return rows, ~malformed[owners], row_errors


def _split_into_lines(
    records: DelimitedRecords, malformed: Mask, block: Block, dialect: Dialect
) -> tuple[DelimitedRecords, Indices]:
    """Return records in which no malformed one spans lines, and the index of the record that each came from.

    The first line of a split record keeps all its fields. Blank lines are dropped, as elsewhere.
    """
    if not (np.diff(records.lines, append=block.line_count)[malformed] > 1).any():
        return records, np.arange(len(records))
    lines = scan_records(block.data, Dialect(newline=dialect.newline))
    owners = np.searchsorted(records.lines, lines.lines, side="right") - 1
    within = (owners >= 0) & (lines.texts.starts < records.texts.ends[owners])
    kept = within & (malformed[owners] | (lines.lines == records.lines[owners]))
    owners, numbers = owners[kept], lines.lines[kept]
    ends = np.where(malformed[owners], lines.texts.ends[kept], records.texts.ends[owners])
    bounds = np.stack([lines.texts.starts[kept], ends], axis=1).ravel()
    offsets = np.append(0, records.offsets[owners + 1])
    return DelimitedRecords(records.fields, offsets, bounds, numbers, records.misquoted[owners]), owners


def _describe_count(found: int, layout: Layout) -> str:
    fields: Fields = layout.fields
    expected = f"at least {fields.count}" if fields.rest else fields.count + fields.trailing
    separator = layout.dialect.delimiter.decode()
    last = ", the last one empty" if fields.trailing else ""
    advice = "; for runs of spaces, set `delimiter: whitespace`" if separator == " " and found > fields.count else ""
    return f"expected {expected} fields separated by {separator!r}{last}, found {found}{advice}"
