"""Column profiles: what a column's values show about the feature type that can hold them all."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    is_list,
    items_of,
    leaf_type,
    list_array,
    numbers_of,
    offsets_of,
    valid_of,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.cells.numbers import parse_numbers
from recordmill.transforms.sources.formats.delimited.heuristics import MARKERS
from recordmill.transforms.sources.formats.tables import family_of

Path = tuple[str | None, ...]
"""A column's name, then the path to a value inside it: a field's name, or None for the items of a list."""
_MAX_EXAMPLES = 1000
_ENDS_MARKER = np.isin(np.arange(256), [ord(text[-1]) for text in (*MARKERS, " ", "\t")])
"""For each byte, whether a missing-value marker such as `?` or `NA` can end with it."""
_TOO_LONG = "too many digits for a number"
MAX_FIELDS = 200
"""An object with more keys than this is a map, whose keys are data."""
_FLOAT32_EXACT, _FLOAT32_DIGITS, _FLOAT64_DIGITS = 2**24, 6, 15
_CELLS_COMPARED = 8


@dataclass
class Profile:
    """A summary of the values seen in one column."""

    kinds: set[str] = field(default_factory=set)
    """Any of "int", "float", "text", "bytes" and "map", and "mixed" if lists are nested to different depths."""
    families: set[str] = field(default_factory=set)
    """The families of the values' Arrow types. Empty for delimited text, whose cells have no type."""
    present: int = 0
    """How many rows have a value."""
    optional: bool | None = None
    """Whether any value is missing. If None, that follows from `present`."""
    lengths: list[tuple[int, int]] = field(default_factory=list)
    """For each level of lists, the least and the greatest length."""
    depth: int | None = None
    """How deeply the values are nested in lists."""
    has_missing_items: bool = False
    """Whether items are missing within lists."""
    needs_float64: bool = False
    """Whether float32 would lose digits."""
    exceeds_float64: bool = False
    """Whether float64 would change an integer."""
    has_nan: bool = False
    has_infinity: bool = False
    examples: list[str] = field(default_factory=list)
    note: str = ""
    """A comment for the feature's line in the draft."""

    def add(self, column: pa.Array) -> None:
        """Add a batch of the column's values."""
        self.present += len(column) - column.null_count
        depth = 0
        while is_list(column.type):
            lengths = np.diff(offsets_of(column))
            lengths = lengths if (valid := valid_of(column)) is None else lengths[valid]
            if len(lengths):
                if depth == len(self.lengths):
                    self.lengths.append((int(lengths[0]),) * 2)
                least, most = self.lengths[depth]
                self.lengths[depth] = min(least, int(lengths.min())), max(most, int(lengths.max()))
            column, depth = column.flatten(), depth + 1
            self.has_missing_items |= column.null_count > 0
        if column.null_count < len(column):
            if self.depth not in (None, depth):
                self.kinds.add("mixed")
            self.depth = depth
            self.families.add(family_of(column.type))
            self._add_values(column.drop_null() if column.null_count else column)

    def _add_values(self, values: pa.Array) -> None:
        kind = values.type
        if pa.types.is_struct(kind):
            self.kinds.add("map")
        elif pa.types.is_duration(kind):
            self.note = "in seconds"
            whole, exact = (convert(values, name)[0].drop_null() for name in ("int64", "float64"))
            self._add_values(whole if whole.cast(pa.float64(), safe=False).equals(exact) else exact)
        elif kind == pa.uint64() and pc.max(values).as_py() >= 2**63:
            self.kinds.add("text")
        elif pa.types.is_integer(kind) or pa.types.is_boolean(kind):
            self.kinds.add("int")
            self._add_numbers(numbers_of(values.cast(pa.int64()), np.int64))
        elif pa.types.is_decimal(kind):
            self._add_decimals(values)
        elif pa.types.is_floating(kind):
            self.kinds.add("float")
            self._add_numbers(numbers_of(values.cast(pa.float64()), np.float64))
        elif kind == BINARY and len(Spans.of(values).not_utf8()):
            self.kinds.add("bytes")
        else:
            self.kinds.add("text")
            if kind == STRING and not self.examples:
                self._add_examples(values)

    def _add_decimals(self, values: pa.Array) -> None:
        is_whole = values.type.scale <= 0
        numbers, row_errors = convert(values, "int64" if is_whole else "float64")
        if row_errors or (not is_whole and float64_loses_digits(values.cast(STRING), numbers_of(numbers, np.float64))):
            self.kinds.add("text")
            self.note = _TOO_LONG
        else:
            self._add_values(numbers)

    def _add_numbers(self, numbers: NDArray[Any]) -> None:
        self.needs_float64 = self.needs_float64 or float32_changes_large(numbers)
        if numbers.dtype == np.float64:
            self.needs_float64 = self.needs_float64 or float32_loses_digits(numbers)
            self.has_nan |= bool(np.isnan(numbers).any())
            self.has_infinity |= bool(np.isinf(numbers).any())
        elif self.needs_float64:
            self.exceeds_float64 |= bool(((numbers > 2**53) | (numbers < -(2**53))).any())

    def _add_examples(self, texts: pa.Array) -> None:
        texts = texts[:: -(-len(texts) // _MAX_EXAMPLES)] if len(texts) > _MAX_EXAMPLES else texts
        self.examples = [text[:500].decode(errors="ignore") for text in texts.view(BINARY).to_pylist()]

    @property
    def common_type(self) -> str | None:
        """The type to declare under `source.types` if the values have unrelated types, or else None."""
        if len(self.families) < 2 or "map" in self.kinds:
            return None
        if self.kinds - {"int", "float"}:
            return "string"
        return "float64" if "float" in self.kinds else "int64"

    def feature(self, decimal: str) -> dict[str, Any]:
        """Return the feature's keys that depend on the values' type. `decimal` is the source's decimal mark."""
        if "bytes" in self.kinds:
            return {"type": "bytes"}
        if "text" in self.kinds or not self.kinds or (self.exceeds_float64 and "float" in self.kinds):
            return {"type": "string"}
        if "float" not in self.kinds:
            return {"type": "int64"}
        floats = {"raw": "float64"} if self.needs_float64 else {"type": "float32"}
        if self.has_infinity or (self.has_nan and self.lengths):
            return {**floats, "finite": False}
        return {**floats, "optional": True} if self.has_nan else floats


@dataclass
class TextProfile(Profile):
    """The profile of a column of untyped cells. It is numeric if a build could parse every cell as a number."""

    marks: set[str] = field(default_factory=set)
    """The decimal marks that occur."""
    commas_may_group: bool = True
    """Whether every comma could be a thousands separator."""
    dots_may_group: bool = True
    """Whether every dot could be a thousands separator."""
    markers: set[str] = field(default_factory=set)
    """The missing-value markers that occur, such as `?`."""
    cells: int = 0
    """How many rows have the column, including empty cells."""

    def add(self, column: pa.Array) -> None:
        if not len(column):
            return
        self.cells += len(column)
        if not self.examples:
            self._add_examples(column)
        unmarked = self._without_markers(column)
        if "text" not in self.kinds and not self._add_cells(unmarked):
            self.kinds.add("text")

    def _without_markers(self, column: pa.Array) -> pa.Array:
        """Record the missing-value markers in a column, and return it with empty cells in their place."""
        cells = Spans.of(column)
        last = cells.data.take(cells.ends - 1, mode="clip") if len(cells.data) else cells.data
        if not _ENDS_MARKER[last].any():
            return column
        trimmed = pc.ascii_trim_whitespace(column)
        marked = pc.is_in(trimmed, pa.array(MARKERS, STRING))
        self.markers.update(trimmed.filter(marked).unique().to_pylist())
        return pc.if_else(marked, pa.scalar("", STRING), column)

    def _add_cells(self, column: pa.Array) -> bool:
        """Profile the cells as numbers. Return False if any is neither a number nor missing."""
        cells = Spans.of(column)
        text = cells.data[cells.starts[0] : cells.ends[-1]].tobytes()
        self.marks |= {mark for mark in ".," if mark.encode() in text}
        mark = "," if "," in self.marks else "."
        numbers, row_errors = parse_numbers(cells, "int64", mark)
        whole = not row_errors
        if not whole:
            numbers, row_errors = parse_numbers(cells, "float64", mark)
        if row_errors or len(self.marks) > 1:
            return False
        if _has_leading_zeros(column, cells, text):
            self.note = "leading zeros are kept"
            return False
        if whole and b"E" in text and _any_match(column, r"^\s*\d+E\d+\s*$"):
            self.note = "codes such as 1E5 are kept"
            return False
        if b"+" in text and _any_match(column, r"^\s*\+\d{7,}\s*$"):
            self.note = "the + of a phone number is kept"
            return False
        values = numbers_of(numbers.drop_null(), np.int64 if whole else np.float64)
        if not whole and float64_loses_digits(column, values):
            self.note = _TOO_LONG
            return False
        if b"," in text:
            self.commas_may_group &= not _any_match(column, r",(\d{0,2}|\d{4,})\s*$|\d{4},|^\s*-?0?,")
        if self.dots_may_group and b"." in text:
            self.dots_may_group = not _any_match(column, r"\.(\d{0,2}|\d{4,}|.*[eE].*)\s*$|\d{4}\.|^\s*[+-]?0?\.")
        self.present += len(values)
        if len(values):
            self.kinds.add("int" if whole else "float")
        self._add_numbers(values)
        return True

    def feature(self, decimal: str) -> dict[str, Any]:
        if self.marks - {decimal}:
            return {"type": "string"}
        if self.kinds == {"int"} and self.marks and not self.needs_float64:
            return {"type": "float32"}
        return super().feature(decimal)


def format_path(path: Path) -> str:
    """Format a path as `column.field`."""
    return ".".join(filter(None, path))


def leaves(path: Path, column: pa.Array) -> Iterator[tuple[Path, pa.Array]]:
    """Yield a column or, if it holds objects, a column for each of their fields. A map is not split up."""
    if pa.types.is_struct(leaf_type(column.type)) and leaf_type(column.type).num_fields > MAX_FIELDS:
        yield path, column
    elif pa.types.is_struct(column.type):
        for name, child in zip(column.type.names, column.flatten(), strict=True):
            yield from leaves((*path, name), child)
    elif pa.types.is_struct(leaf_type(column.type)):
        offsets, items = items_of(column)
        for inner, leaf in leaves((*path, None), items):
            yield inner, list_array(offsets, leaf, valid_of(column))
    else:
        yield path, column


def _has_leading_zeros(column: pa.Array, cells: Spans, text: bytes) -> bool:
    if b" " in text or b"\t" in text:
        return _any_match(column, r"^\s*0\d")
    starts = cells.starts[cells.ends - cells.starts > 1]
    seconds = cells.data[starts[cells.data[starts] == ord("0")] + 1]
    return bool(((seconds >= ord("0")) & (seconds <= ord("9"))).any())


def _any_match(column: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(column, pattern)).as_py())


def float32_changes_large(numbers: NDArray[np.int64 | np.float64]) -> bool:
    """Return whether float32 would change a large number that int64 could hold."""
    large = numbers[((numbers > _FLOAT32_EXACT) | (numbers < -_FLOAT32_EXACT)) & (np.abs(numbers) < 2.0**63)]
    with np.errstate(invalid="ignore"):
        return bool((large.astype(np.float32).astype(large.dtype) != large).any())


def float32_loses_digits(numbers: NDArray[np.float64]) -> bool:
    """Return whether any number, once a float32, neither equals the original nor prints as it."""
    with np.errstate(all="ignore"):
        numbers = numbers[np.isfinite(numbers) & (numbers.astype(np.float32) != numbers)]
        scale = 10.0 ** (_FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(numbers))))
        is_short = (np.round(numbers * scale) / scale == numbers) & (scale >= 1) & (scale < 1e30)
        printed = pa.array(numbers[~is_short].astype(np.float32)).cast(pa.string())
    return not np.array_equal(printed.cast(pa.float64()).to_numpy(), numbers[~is_short])


def float64_loses_digits(cells: pa.Array, numbers: NDArray[np.float64]) -> bool:
    """Return whether `numbers` lost digits of the `cells` that they were parsed from.

    Among fractions, only the longest few are compared.
    """
    lengths = np.diff(offsets_of(cells))
    is_large = (np.abs(numbers) >= 2**53).any()
    if is_large and pc.any(pc.match_substring_regex(cells, r"^\s*[+-]?\d{16,}\s*$")).as_py():
        return True  # An id, even if this one happens to fit.
    if (lengths > _FLOAT64_DIGITS).any():
        lengths = np.diff(offsets_of(pc.ascii_rtrim(cells, "0")))
    long = np.flatnonzero(lengths > _FLOAT64_DIGITS)
    longest = long[np.argsort(lengths[long], kind="stable")[-_CELLS_COMPARED:]]
    return not all(_survives_float64(cells[int(row)].as_py().replace(",", ".")) for row in longest)


def _survives_float64(text: str) -> bool:
    """Return whether a text equals its float64, printed in the shortest form or to the same number of digits."""
    try:
        number, written = float(text), Decimal(text)
    except ValueError:  # A padded spelling of a missing value.
        return True
    return not written.is_finite() or written in (
        Decimal(repr(number)),
        Decimal(f"{number:.{len(written.as_tuple().digits) - 1}e}"),
    )
