"""This module tells a title above a header from a row of data that has strayed there."""

import re
from collections.abc import Sequence

MISSING = ("", "na", "n/a", "null", "nan")
"""The spellings, in lower case, that may stand among numbers in any file."""
MARKERS = ("?", "-", "--", ".", "#N/A", "\\N", "None", "n.a.")
"""Other spellings of a missing number that are in common use. A spec must name them under `missing`."""
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZeE+-]*|true|false", re.IGNORECASE)
_DATE = re.compile(r"\s*\d+([-/.])\d+\1\d")


def is_numeric(cell: str) -> bool:
    """Return whether a cell looks like a number, a date or a truth value."""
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


def fits_rows(line: list[str], header: list[str], rows: list[list[str]]) -> bool:
    """Return whether a line has the fields of the `rows` below a header, and no text where they have numbers."""
    if len(line) != len(header) and not any(len(row) == len(line) for row in rows):
        return False
    return all(
        is_numeric(cell) and (not _DATE.match(cell) or any(map(_DATE.match, column)))
        for cell, column in _over_numbers(line, rows)
    )


def is_like_rows(line: list[str], header: list[str], rows: list[list[str]], *, set_apart: bool) -> bool:
    """Return whether a line is more likely one of the `rows` than a title. `set_apart` means by a blank line.

    It must fit them. Where no number tells, a title is a line that has one cell filled, is set apart, starts with #,
    or reads as a sentence.
    """
    alike = [row for row in rows if len(row) == len(line)]
    if not fits_rows(line, header, rows):
        return False
    if line[0].startswith("#") and not any(row[0].startswith("#") for row in alike):
        return False
    if len(line) > 1 and is_prose(line) and not any(map(is_prose, [header, *alike])):
        return False
    return bool(_over_numbers(line, rows)) or (not set_apart and sum(bool(cell.strip()) for cell in line) > 1)


def _over_numbers(line: list[str], rows: list[list[str]]) -> list[tuple[str, tuple[str, ...]]]:
    """Return the values of a line that stand above columns of numbers, each with its column."""
    columns = zip(*(row for row in rows if len(row) == len(line)), strict=True)
    pairs = zip(line, columns, strict=False)
    return [(cell, column) for cell, column in pairs if holds_numbers(column) and not is_missing(cell)]
