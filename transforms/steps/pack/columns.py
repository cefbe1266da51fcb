"""Check, truncate, narrow and pad the lists that are packed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    Indices,
    is_list,
    is_text,
    items_of,
    list_array,
    mask_of,
    number_array,
    numbers_of,
    offsets_from,
    ranges,
    take,
)
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.row_errors import RowError, row_errors_at


def flat_lists(name: str, column: pa.Array) -> tuple[pa.Array, list[RowError]]:
    """Return a column as lists of single values, with errors for the rows that lack the list or one of its items."""
    if pa.types.is_null(column.type):
        column = pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{name!r} holds {describe_type(column.type)}, not lists; `tokenize` gives lists of ids")
    if pa.types.is_nested(column.type.value_type):
        raise SpecError(f"the lists of {name!r} hold more than single values; `explode` or flatten them first")
    offsets, items = items_of(column)
    row_errors = row_errors_at(_null_indices(column), Reason.MISSING_VALUE, f"{name}: the list is missing")
    holes = row_errors_at(_null_indices(items), Reason.MISSING_VALUE, f"{name}: an item of the list is missing")
    return column, [*row_errors, *(row_error.for_lists(offsets) for row_error in holes)]


def _null_indices(values: pa.Array) -> Indices:
    return np.flatnonzero(mask_of(values.is_null())) if values.null_count else np.zeros(0, np.int64)


def lengths_of(lists: pa.Array) -> Indices:
    return np.diff(items_of(lists)[0])


def check_equal_lengths(lengths: Mapping[str, Indices]) -> list[RowError]:
    def describe(row: int) -> str:
        sizes = ", ".join(f"{name} has {each[row]}" for name, each in lengths.items())
        return f"the lists to pack side by side differ in length: {sizes}"

    table = np.array(list(lengths.values()))
    return row_errors_at(np.flatnonzero((table != table[0]).any(axis=0)), Reason.WRONG_SHAPE, describe)


def truncate(lists: pa.Array, lengths: Indices) -> pa.Array:
    offsets, items = items_of(lists)
    return list_array(offsets_from(lengths), take(items, ranges(offsets[:-1], lengths)))


def narrow(lists: pa.Array) -> pa.Array:
    """Return lists of int64 in the smallest type that holds them, since ids mostly need a quarter of those bytes."""
    offsets, items = items_of(lists)
    if items.type != pa.int64():
        return lists
    return list_array(offsets, number_array(narrow_numbers(numbers_of(items, np.int64))))


def narrow_numbers(numbers: Indices) -> NDArray[Any]:
    least, most = numbers.min(initial=0), numbers.max(initial=0)
    for dtype in (np.uint8, np.uint16, np.int32):
        if np.iinfo(dtype).min <= least and most <= np.iinfo(dtype).max:
            return numbers.astype(dtype)
    return numbers


def wide_type(kind: pa.DataType) -> pa.DataType:
    """Return int64 for integers, whatever type `narrow` gave them."""
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind


def fill_value(value: Any, kind: pa.DataType) -> pa.Scalar:
    """Cast a padding value to the type of a column's items. None means 0, or the empty text."""
    if pa.types.is_null(kind):  # No row has shown the type yet.
        return pa.scalar(None)
    if value is None:
        value = "" if is_text(kind) else 0
    try:
        return pa.scalar(value).cast(kind)
    except (pa.ArrowException, OverflowError):
        raise SpecError(f"a column that holds {describe_type(kind)} cannot be padded with {excerpt(value)}") from None


def pad(items: pa.Array, used: Indices, length: int, fill: pa.Scalar) -> pa.Array:
    """Return lists of `length`, each of which starts with the next `used` of the items. Integers are widened."""
    count = len(used)
    if len(items) < count * length:
        try:
            fill = fill.cast(items.type)  # Narrow integers are quicker to copy.
        except pa.ArrowInvalid:
            items = items.cast(fill.type)
        padding = pa.repeat(fill, count * length - len(items))
        halves = list_array(offsets_from(np.concatenate([used, length - used])), pa.concat_arrays([items, padding]))
        items = items_of(take(halves, np.arange(2 * count).reshape(2, count).T.ravel()))[1]
    return list_array(np.arange(count + 1) * length, items.cast(wide_type(items.type)))
