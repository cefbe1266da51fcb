"""What the values of a column say about the feature that can hold them all."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.pipeline.draft.digits import float32_changes_large, float32_loses_digits, float64_loses_digits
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
from recordmill.transforms.sources.formats.delimited.titles import MARKERS
from recordmill.transforms.sources.own_types import family_of

Path = tuple[str | None, ...]
"""A column's name, and then the way to a value within it: a field's name, or None for each item of a list."""
_EXAMPLES = 1000
_ENDS_MARKER = np.isin(np.arange(256), [ord(text[-1]) for text in (*MARKERS, " ", "\t")])
_TOO_LONG = "too many digits for a number"
MAX_FIELDS = 200
"""An object with more keys than this is a map, whose keys are data."""


@dataclass
class Profile:
    """What has been seen of one column. `kinds` holds int, float, text, bytes, map and, if depths differ, mixed."""

    kinds: set[str] = field(default_factory=set)
    families: set[str] = field(default_factory=set)
    """The families of the types that the values came in. Cells of text have no type of their own."""
    present: int = 0
    optional: bool | None = None
    """Whether any value is missing, where the count of those `present` does not tell."""
    lengths: list[tuple[int, int]] = field(default_factory=list)
    """For each level of lists, the least and the greatest length."""
    depth: int | None = None
    gaps: bool = False
    """Whether items are missing within lists."""
    wide: bool = False
    """Whether float32 would lose digits."""
    huge: bool = False
    """Whether float64 would change an integer."""
    has_nan: bool = False
    has_infinity: bool = False
    examples: list[str] = field(default_factory=list)
    note: str = ""

    def add(self, column: pa.Array) -> None:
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
            self.gaps |= column.null_count > 0
        if column.null_count < len(column):
            self.kinds |= {"mixed"} if self.depth not in (None, depth) else set()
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
        numbers, faults = convert(values, "int64" if is_whole else "float64")
        if faults or (not is_whole and float64_loses_digits(values.cast(STRING), numbers_of(numbers, np.float64))):
            self.kinds.add("text")
            self.note = _TOO_LONG
        else:
            self._add_values(numbers)

    def _add_numbers(self, numbers: NDArray[Any]) -> None:
        self.wide = self.wide or float32_changes_large(numbers)
        if numbers.dtype == np.float64:
            self.wide = self.wide or float32_loses_digits(numbers)
            self.has_nan |= bool(np.isnan(numbers).any())
            self.has_infinity |= bool(np.isinf(numbers).any())
        elif self.wide:
            self.huge |= bool(((numbers > 2**53) | (numbers < -(2**53))).any())

    def _add_examples(self, texts: pa.Array) -> None:
        texts = texts[:: -(-len(texts) // _EXAMPLES)] if len(texts) > _EXAMPLES else texts
        self.examples = [text[:500].decode(errors="ignore") for text in texts.view(BINARY).to_pylist()]

    @property
    def common_type(self) -> str | None:
        """The type to declare, if the values come in unrelated ones."""
        if len(self.families) < 2 or "map" in self.kinds:
            return None
        return "string" if self.kinds - {"int", "float"} else "float64" if "float" in self.kinds else "int64"

    def feature(self, decimal: str) -> dict[str, Any]:
        """The keys that give the type of the values."""
        if "bytes" in self.kinds:
            return {"type": "bytes"}
        if "text" in self.kinds or not self.kinds or (self.huge and "float" in self.kinds):
            return {"type": "string"}
        if "float" not in self.kinds:
            return {"type": "int64"}
        floats = {"raw": "float64"} if self.wide else {"type": "float32"}
        if self.has_infinity or (self.has_nan and self.lengths):
            return {**floats, "finite": False}
        return {**floats, "optional": True} if self.has_nan else floats


@dataclass
class TextProfile(Profile):
    """A column of cells that have no type of their own. They are numbers if the build could read them all as such."""

    marks: set[str] = field(default_factory=set)
    """The decimal marks that occur."""
    grouped: bool = True
    """Whether every comma could as well mark thousands."""
    dots_grouped: bool = True
    """Whether every dot could as well mark thousands."""
    markers: set[str] = field(default_factory=set)
    """The other spellings of a missing number that occur, such as `?`."""
    cells: int = 0
    """How many rows have the column, if only as an empty cell."""

    def add(self, column: pa.Array) -> None:
        self.cells += len(column)
        if len(column) and not self.examples:
            self._add_examples(column)
        if not len(column):
            return
        unmarked = self._without_markers(column)
        if "text" not in self.kinds and not self._add_cells(unmarked):
            self.kinds.add("text")

    def _without_markers(self, column: pa.Array) -> pa.Array:
        cells = Spans.of(column)
        last = cells.data.take(cells.ends - 1, mode="clip") if len(cells.data) else cells.data
        if not _ENDS_MARKER[last].any():
            return column
        trimmed = pc.ascii_trim_whitespace(column)
        marked = pc.is_in(trimmed, pa.array(MARKERS, STRING))
        self.markers.update(trimmed.filter(marked).unique().to_pylist())
        return pc.if_else(marked, pa.scalar("", STRING), column)

    def _add_cells(self, column: pa.Array) -> bool:
        """Whether all the cells are numbers or missing."""
        cells = Spans.of(column)
        text = cells.data[cells.starts[0] : cells.ends[-1]].tobytes()
        self.marks |= {mark for mark in ".," if mark.encode() in text}
        mark = "," if "," in self.marks else "."
        numbers, faults = parse_numbers(cells, "int64", mark)
        whole = not faults
        if not whole:
            numbers, faults = parse_numbers(cells, "float64", mark)
        if faults or len(self.marks) > 1:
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
            self.grouped &= not _any_match(column, r",(\d{0,2}|\d{4,})\s*$|\d{4},|^\s*-?0?,")
        if self.dots_grouped and b"." in text:
            self.dots_grouped = not _any_match(column, r"\.(\d{0,2}|\d{4,}|.*[eE].*)\s*$|\d{4}\.|^\s*[+-]?0?\.")
        self.present += len(values)
        self.kinds |= {"int" if whole else "float"} if len(values) else set()
        self._add_numbers(values)
        return True

    def feature(self, decimal: str) -> dict[str, Any]:
        if self.marks - {decimal}:
            return {"type": "string"}
        if self.kinds == {"int"} and self.marks and not self.wide:
            return {"type": "float32"}
        return super().feature(decimal)


def dotted(path: Path) -> str:
    return ".".join(filter(None, path))


def leaves(path: Path, column: pa.Array) -> Iterator[tuple[Path, pa.Array]]:
    """A column or, where it holds objects, a column for each of their fields. A map stays whole."""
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
