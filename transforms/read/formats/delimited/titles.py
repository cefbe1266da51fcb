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


def is_like_rows(line: list[str], header: list[str], rows: list[list[str]], *, set_apart: bool) -> bool:
    """Return whether a line could be one of the `rows` below a header. `set_apart` says that a blank line is between.

    It must have their number of fields, and numbers where they have them. Where no number tells, a title is a line
    that has one cell filled, is set apart, starts with #, or reads as a sentence.
    """
    alike = [row for row in rows if len(row) == len(line)]
    if not alike and len(line) != len(header):
        return False
    columns = zip(*alike, strict=True)
    over_numbers = [(cell, column) for cell, column in zip(line, columns, strict=False) if holds_numbers(column)]
    values = [cell for cell, _ in over_numbers if not is_missing(cell)]
    if not all(map(is_numeric, values)):
        return False
    if any(_DATE.match(cell) and not any(map(_DATE.match, column)) for cell, column in over_numbers):
        return False
    if line[0].startswith("#") and not any(row[0].startswith("#") for row in alike):
        return False
    if len(line) > 1 and is_prose(line) and not any(map(is_prose, [header, *alike])):
        return False
    return bool(values) or (not set_apart and sum(bool(cell.strip()) for cell in line) > 1)
