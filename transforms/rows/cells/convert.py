"""This module converts any column to one of the spec's types. A value that would change on the way is a fault."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    TIMESTAMP,
    Indices,
    Mask,
    is_list,
    is_text,
    items_of,
    list_array,
    number_array,
    numbers_of,
    valid_of,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.numbers import parse_numbers
from recordmill.transforms.rows.cells.times import convert_times, is_time
from recordmill.transforms.rows.cells.timestamps import parse_timestamps
from recordmill.transforms.rows.faults import Fault, faults_at

ARROW_TYPES = {
    "int64": pa.int64(),
    "float32": pa.float32(),
    "float64": pa.float64(),
    "string": STRING,
    "bytes": BINARY,
    "timestamp": TIMESTAMP,
}
Converted = tuple[pa.Array, list[Fault]]


@dataclass(frozen=True)
class TextLists:
    """This holds lists of text cells that are not yet typed."""

    offsets: Indices
    items: Spans
    valid: Mask | None = None


Cells: TypeAlias = Spans | TextLists | pa.Array


def convert(cells: Cells, kind: str, decimal: str = ".", date_format: str | None = None) -> Converted:
    """Convert the values of a column, below any lists, to `kind`. Faulty values become null."""
    if isinstance(cells, Spans):
        if kind == "timestamp":
            return parse_timestamps(cells.to_array(), date_format)
        if kind in ("string", "bytes"):
            return cells.to_array(ARROW_TYPES[kind]), []
        return parse_numbers(cells, kind, decimal)
    if isinstance(cells, TextLists):
        offsets, items, valid = cells.offsets, cells.items, cells.valid
    elif is_list(cells.type):
        (offsets, items), valid = items_of(cells), valid_of(cells)
    else:
        return _convert_values(cells, kind, decimal, date_format)
    values, faults = convert(items, kind, decimal, date_format)
    return list_array(offsets, values, valid), [fault.of_lists(offsets) for fault in faults]


def split_lists(cells: Cells, separator: str) -> TextLists:
    """Cut each text cell into a list. An empty cell is the empty list."""
    if isinstance(cells, Spans):
        return TextLists(*cells.split(separator.encode()))
    if isinstance(cells, TextLists) or not (cells.type == STRING or pa.types.is_null(cells.type)):
        raise SpecError("`lists` cuts text cells, but this column holds something else")
    return TextLists(*Spans.of(cells.cast(STRING).fill_null("")).split(separator.encode()), valid_of(cells))


def describe_type(kind: pa.DataType) -> str:
    """Return the name of an Arrow type in a spec's words."""
    if is_list(kind):
        return f"list of {describe_type(kind.value_type)}"
    if pa.types.is_struct(kind):
        return f"struct of {', '.join(kind.names)}"
    return next((name for name, known in ARROW_TYPES.items() if known == kind), str(kind))


def _convert_values(values: pa.Array, kind: str, decimal: str, date_format: str | None) -> Converted:
    have, want = values.type, ARROW_TYPES[kind]
    if have == want:
        return values, []
    if pa.types.is_null(have):
        return pa.nulls(len(values), want), []
    if have == BINARY and kind == "string":
        return _decode(values)
    if is_text(have):
        if kind == "bytes":
            return values.view(BINARY), []
        return convert(Spans.of(values.fill_null("") if values.null_count else values), kind, decimal, date_format)
    dated = pa.types.is_timestamp(have) or pa.types.is_date(have)
    if (
        pa.types.is_nested(have)
        or pa.types.is_interval(have)
        or (pa.types.is_duration(have) and kind in ("string", "bytes"))
        or (kind == "timestamp" and not dated)
    ):
        raise SpecError(f"a column of {describe_type(have)} cannot become {kind}; derive the value that is meant")
    if is_time(have):
        times, faults = convert_times(values, "string" if kind == "bytes" else kind)
        return times.cast(want, safe=False), faults
    if kind in ("string", "bytes"):
        return values.cast(STRING).view(want), []
    if pa.types.is_decimal(have):
        return convert(values.cast(STRING), kind)
    if not (pa.types.is_integer(have) or pa.types.is_floating(have) or pa.types.is_boolean(have)):
        raise SpecError(f"a column of {describe_type(have)} cannot become {kind}; derive a number from it")
    return _convert_numbers(values, kind)


def _decode(values: pa.Array) -> Converted:
    values = values.take(pa.array(np.arange(len(values)))) if values.null_count else values
    bad = Spans.of(values).not_utf8()
    text = _with_nulls_at(values, bad).view(STRING)
    return text, faults_at(bad, Reason.BAD_ENCODING, lambda row: f"{excerpt(values[row].as_py())} is not UTF-8 text")


def _convert_numbers(values: pa.Array, kind: str) -> Converted:
    floating = pa.types.is_floating(values.type)
    if not (values.type == pa.uint64() and kind == "int64") and not (floating and kind != "float64"):
        return values.cast(ARROW_TYPES[kind], safe=False), []
    numbers = numbers_of(values, values.type.to_pandas_dtype())
    valid = valid_of(values)
    valid = np.ones(len(values), np.bool_) if valid is None else valid
    with np.errstate(over="ignore", invalid="ignore"):
        converted = numbers.astype(kind)
    if kind == "float32":
        outside, fractional = np.isinf(converted) & np.isfinite(numbers), np.zeros_like(valid)
    else:
        valid = valid & (numbers == numbers)  # pandas holds a missing integer as NaN.
        outside = (numbers >= 2**63) | (numbers < -(2**63))
        fractional = ~outside & (converted != numbers) if floating else np.zeros_like(valid)
    faults = [
        *faults_at(
            np.flatnonzero(outside & valid),
            Reason.OUT_OF_RANGE,
            lambda row: f"{numbers[row]} is outside the range of {kind}",
        ),
        *faults_at(
            np.flatnonzero(fractional & valid),
            Reason.BAD_NUMBER,
            lambda row: f"{numbers[row]} is not a whole number, as int64 needs",
        ),
    ]
    keep = valid & ~outside & ~fractional
    return number_array(converted, None if keep.all() else keep), faults


def _with_nulls_at(values: pa.Array, rows: Indices) -> pa.Array:
    if not len(rows):
        return values
    drop = np.zeros(len(values), np.bool_)
    drop[rows] = True
    return pc.if_else(drop, None, values)
