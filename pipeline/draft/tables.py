"""The delimiter, title rows and header of delimited text, guessed from its first rows."""

import re
from collections import Counter
from dataclasses import dataclass

from recordmill.pipeline.draft.writing import Entry
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.read.formats.delimited.rows import Dialect, scan_records
from recordmill.transforms.read.formats.text_file import TextFile

_DELIMITERS = ("\t", "::", ";", ",", "|", "\x01")
"""Where two fit alike, the earlier is taken: commas are also decimal marks, and bars also join lists."""
_ROWS = 300
_NUMERIC = re.compile(r"[-+]?[.,]?\d[\d.,:/ TZeE+-]*|true|false", re.IGNORECASE)
_MISSING = ("", "na", "n/a", "null", "nan")
_IDENTIFIER = re.compile(r"[A-Za-z_#][\w-]{0,30}", re.ASCII)


@dataclass(frozen=True)
class Table:
    """The first rows of a file under one reading."""

    delimiter: str
    quoted: bool
    rows: list[list[str]]
    lines: list[int]
    """The lines before each row."""

    @property
    def width(self) -> int:
        """The commonest number of fields. Of two as common, that of the later rows, which are no titles."""
        return Counter(map(len, reversed(self.rows))).most_common(1)[0][0] if self.rows else 1

    @property
    def fitting(self) -> int:
        """The rows of that width, if it makes a table."""
        width = self.width
        return sum(len(row) == width for row in self.rows) if width > 1 else 0

    @property
    def convincing(self) -> bool:
        """Whether a file is a table even though its name does not say so."""
        titles = next((at for at, row in enumerate(self.rows) if len(row) == self.width), 0)
        if self.fitting < max(0.98 * (len(self.rows) - titles), 2 * titles, 1):
            return False
        prose = sum(_is_prose(row) and _all_names(row[1:]) for row in self.rows)
        return self.delimiter == "\t" or (len(self.rows) > 1 and 2 * prose < len(self.rows))


def best_table(text: TextFile) -> Table:
    """The reading that gives the most rows the same width. Without one, the file has a single column."""
    best = max((_table(text, delimiter) for delimiter in _DELIMITERS), key=lambda table: table.fitting)
    plain = best.delimiter == "," and len(best.rows[0]) == 1 and len(best.rows) > 1
    if plain and all(re.fullmatch(r"-?\d+(,\d+)?", ",".join(row)) for row in best.rows[1:]):
        return _read(text, ";", quoted=True)  # One column of numbers with decimal commas.
    if 2 * best.fitting >= len(best.rows) > 0:
        return best
    singles = (_read(text, delimiter, quoted=True) for delimiter in (",", ";", *_DELIMITERS))
    return next((table for table in singles if all(len(row) == 1 for row in table.rows)), best)


def table_options(table: Table, *, expect_header: bool) -> tuple[list[Entry], list[str]]:
    """The source's entries from `format` on, and notes on what is left out."""
    kind = "csv" if table.delimiter != "\t" else "tsv"
    entries = [Entry("format", kind)]
    notes: list[str] = []
    if table.delimiter not in (",", "\t"):
        entries.append(Entry("delimiter", table.delimiter, "the file has one column" * (table.width == 1)))
    if table.quoted != (kind == "csv"):
        entries.append(quoting(table.quoted))
    if not table.rows:
        return entries, notes
    at = _first_row(table)
    names, width = [cell.strip() for cell in table.rows[at]], table.width
    body = [row for row in table.rows[at + 1 :] if len(row) == width]
    skip, columns, comment = table.lines[at], None, ""
    if len(names) == width and not _is_header(names, body, expect_header):
        while width > 1 and not any(row[width - 1] for row in (names, *body)):
            width -= 1
        columns, comment = [f"column_{n + 1}" for n in range(width)], "no header was found; name the columns here"
    elif body and (len(_filled(names)) > len(set(_filled(names))) or any(row[len(names) :] > [""] for row in body)):
        columns = _distinct([""] * (width - len(names)) + names[:width])
        skip, comment = table.lines[at + 1], "in place of the header, which repeats or lacks a name"
    elif unnamed := [str(n + 1) for n, name in enumerate(names[:width]) if not name and any(row[n] for row in body)]:
        notes.append(f"Left out: field {', '.join(unnamed)}, which the header does not name.")
    if not columns:
        entries[0] = Entry("format", kind, "with a header; if there is none, name the `columns`")
    if at or (skip and columns):
        entries.append(Entry("skip_rows", skip, "lines before the data" if columns else "lines before the header"))
    return [*entries, *([Entry("columns", columns, comment)] if columns else [])], notes


def quoting(quoted: bool) -> Entry:
    return Entry("quoted", quoted, "quotes enclose cells" if quoted else "quotes are ordinary characters")


def _table(text: TextFile, delimiter: str) -> Table:
    quoted, plain = _read(text, delimiter, quoted=True), _read(text, delimiter, quoted=False)
    if delimiter in ",;":
        return quoted if quoted.fitting or not plain.fitting else plain
    # Elsewhere a cell may well start with a quotation, so quoting takes evidence.
    enclosed = [[len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in row] for row in plain.rows]
    evident = (
        len(plain.rows) - plain.fitting > len(quoted.rows) - quoted.fitting
        or (bool(enclosed) and all(map(any, enclosed)))
        or any(cell[0] == '"' and '""' in cell[1:-1] for row in plain.rows for cell in row if cell)
    )
    return quoted if evident and quoted.rows and quoted.lines[-1] >= plain.lines[-1] // 2 else plain


def _read(text: TextFile, delimiter: str, *, quoted: bool) -> Table:
    dialect, newline = Dialect(delimiter.encode(), quoted, text.newline), bytes([text.newline])
    head = text.head + newline if text.complete else text.head[: text.head.rfind(newline) + 1]
    data = as_bytes(head)[text.start :]
    records = scan_records(data[: dialect.boundaries(data)[1]], dialect)
    count = min(len(records), _ROWS)
    rows = [[cell.decode(errors="replace") for cell in records.row(at)] for at in range(count)]
    return Table(delimiter, quoted, rows, records.lines[:count].tolist())


def _first_row(table: Table) -> int:
    """The index of the header or, without one, of the first row of data."""
    rows, width = table.rows, table.width
    at = next(at for at, row in enumerate(rows) if len(row) == width)
    # A title may hold a comma, but then as prose does.
    if rows[at + 2 :] and _is_prose(rows[at]) and not _is_prose(below := rows[at + 1]):
        at += _all_names(below) and not _all_names(rows[at + 2])
    # A spreadsheet fills its title rows with empty cells.
    titles = next((n for n, row in enumerate(rows[at : at + 30]) if len(_filled(row)) > 1), 0)
    if titles and _all_names(rows[at + titles]) and (width > 2 or rows[at][0]):
        return at + titles
    # A header may lack the name of an index column, or differ from its rows by a trailing delimiter.
    if at and not _all_names(rows[at]) and _all_names(above := rows[at - 1]) and len(above) > 1:
        return at - (len(above) == width - 1 or (len(above) > width and not any(above[width:])))
    if at and len(_filled(rows[at - 1])) == len(_filled(rows[at])) > 1 and _all_names(rows[at - 1]):
        return at - 1
    return at


def _is_header(names: list[str], body: list[list[str]], expected: bool) -> bool:
    if not _filled(names) or max(map(len, names)) > 500:
        return False
    columns = [[cell.strip() for cell in column] for column in zip(*body, strict=True)] or [[] for _ in names]
    values = [[cell for cell in column if cell.lower() not in _MISSING] for column in columns]
    over_numbers = [
        name
        for name, cells in zip(names, values, strict=True)
        if cells and sum(map(_is_numeric, cells)) >= 0.8 * len(cells) and name.lower() not in _MISSING
    ]
    if over_numbers:
        counted = _counts(over_numbers) and not _counts([cell for cell in body[0] if _is_numeric(cell)])
        return counted or not all(map(_is_numeric, over_numbers))
    if not _all_names(names) or any(name and name in column for name, column in zip(names, columns, strict=True)):
        return False
    if expected:
        return not any(len(name) > 60 or name.endswith((".", "!", "。")) for name in names)
    return all(map(_IDENTIFIER.fullmatch, names))


def _counts(cells: list[str]) -> bool:
    """Whether numbers run as those that name columns do: from 0, or through years."""
    if len(cells) < 2 or not all(cell.isdecimal() and len(cell) < 6 for cell in cells):
        return False
    first = int(cells[0])
    runs = list(map(int, cells)) == list(range(first, first + len(cells)))
    return runs and (1800 <= first <= 2100 or (first == 0 and len(cells) > 2))


def _is_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell.strip()) is not None


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]


def _is_prose(row: list[str]) -> bool:
    return all(cell.startswith(" ") for cell in row[1:])


def _all_names(row: list[str]) -> bool:
    return not any(map(_is_numeric, row))


def _distinct(names: list[str]) -> list[str]:
    taken: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        name = name or f"column_{number}"
        while name in taken:
            name += f"_{number}"
        taken[name] = None
    return list(taken)
