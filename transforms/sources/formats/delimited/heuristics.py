"""Heuristics on cells and lines, chiefly to distinguish a title above the header from a misplaced row of data."""

import re
from collections.abc import Sequence

MISSING = ("", "na", "n/a", "null", "nan")
"""The lower-case spellings of a missing number that need no declaration."""
MARKERS = ("?", "-", "--", ".", "#N/A", "\\N", "None", "n.a.")
"""Other common spellings of a missing number, which a spec must list under `missing`."""
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZeE+-]*|true|false", re.IGNORECASE)
_DATE = re.compile(r"\s*\d+([-/.])\d+\1\d")


def is_numeric(cell: str) -> bool:
    """Return whether a cell looks like a number, a date or a boolean."""
    return _NUMERIC.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING or cell.strip() in MARKERS


def holds_numbers(column: Sequence[str]) -> bool:
    """Return whether nearly all the values of a column look like numbers."""
    values = [cell for cell in column if not is_missing(cell)]
    return bool(values) and sum(map(is_numeric, values)) >= 0.8 * len(values)


def is_prose(row: Sequence[str]) -> bool:
    """Return whether a space follows each delimiter, as it follows a comma in a sentence."""
    return all(cell.startswith(" ") for cell in row[1:])


def could_be_row(line: list[str], header: list[str], rows: list[list[str]]) -> bool:
    """Return whether a line above the header could be one of the `rows` below it.

    It must have as many fields, and no text in a numeric column. It must not look like a comment, or like a title that
    a spreadsheet padded with empty cells, unless some row looks so too.
    """
    if len(line) != len(header) and not any(len(row) == len(line) for row in rows):
        return False
    numbers = _cells_in_numeric_columns(line, rows)
    if not all(
        is_numeric(cell) and (not _DATE.match(cell) or any(map(_DATE.match, column))) for cell, column in numbers
    ):
        return False
    if _is_comment(line) and not any(map(_is_comment, rows)):
        return False
    return bool(numbers) or not _is_padded(line) or any(map(_is_padded, rows))


def _is_comment(line: list[str]) -> bool:
    return line[0].startswith("# ")


def _is_padded(line: list[str]) -> bool:
    return len(line) > 1 and not "".join(line[1:]).strip()


def _cells_in_numeric_columns(line: list[str], rows: list[list[str]]) -> list[tuple[str, tuple[str, ...]]]:
    """Return the cells of a line that are in numeric columns, each with its column."""
    columns = zip(*(row for row in rows if len(row) == len(line)), strict=True)
    pairs = zip(line, columns, strict=False)
    return [(cell, column) for cell, column in pairs if holds_numbers(column) and not is_missing(cell)]
