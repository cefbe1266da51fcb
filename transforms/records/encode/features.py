"""Fit a column to a feature's type and shape, and fill or reject its missing values."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.features import Feature
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    BINARY,
    Indices,
    Mask,
    canonical,
    depth_of,
    is_list,
    items_of,
    leaf_type,
    list_array,
    mask_of,
    number_array,
    numbers_of,
    take,
    text_array,
    valid_of,
)
from recordmill.transforms.records.encode.wire import FeatureValues
from recordmill.transforms.records.raw_numbers import pack, range_errors
from recordmill.transforms.rows.cells.convert import ARROW_TYPES, Converted, convert, describe_type
from recordmill.transforms.rows.row_errors import RowError, row_errors_at


@dataclass(frozen=True)
class Conformed:
    """A column that fits its feature. A cell is one value if the shape is [], and otherwise a flat list.

    A row of a feature list is a list of cells.
    """

    array: pa.Array
    defaulted: Mask | None = None
    """The rows that were missing and got the feature's `default`."""

    def take(self, rows: Indices) -> "Conformed":
        return Conformed(take(self.array, rows), None if self.defaulted is None else self.defaulted[rows])


def conform(
    column: pa.Array, feature: Feature, *, is_feature_list: bool, decimal: str = "."
) -> tuple[Conformed, list[RowError]]:
    """Convert a column to a feature's type and shape. Return it with row errors for the values that do not fit.

    Args:
        decimal: The decimal separator of numbers in text.
    """
    array, row_errors = _conform_values(column, feature, is_feature_list, decimal)
    if feature.default is not None:
        filler = _default_row(feature, is_feature_list)
        if (valid := valid_of(array)) is not None:
            return Conformed(_fill_null_rows(array, filler), ~valid), row_errors
    elif array.null_count and not feature.optional:
        advice = f"the value is {_describe_missing(array)}; give the feature a `default`, or set `optional: true`"
        row_errors += row_errors_at(_null_indices(array), Reason.MISSING_VALUE, advice)
    return Conformed(array), row_errors


def default_sizes(column: pa.Array, feature: Feature, *, is_feature_list: bool) -> Indices | int:
    """Estimate the most bytes that a feature's `default` can add to each row."""
    if feature.default is None or not (feature.shape or isinstance(feature.default, list | str)):
        return 0
    size = _default_row(feature, is_feature_list).nbytes
    if is_feature_list and is_list(column.type):
        return size * np.diff(items_of(column)[0]).clip(min=1)
    return size


def to_values(name: str, array: pa.Array, feature: Feature, *, is_feature_list: bool) -> FeatureValues:
    """Flatten a conformed array that has no row errors, for the encoder and the statistics."""
    present, steps, cells = valid_of(array), None, None
    if is_feature_list:
        steps, array = items_of(array)
    if feature.shape:
        cells, array = items_of(array)
    elif present is not None and not is_feature_list:
        cells, array = np.concatenate([[0], np.cumsum(present)]), array.drop_null()
    return FeatureValues(name, array, cells, steps, present)


def pack_values(values: FeatureValues, feature: Feature) -> FeatureValues:
    """Return the values as they are stored: for `raw` and `quantize`, each cell becomes one byte string."""
    if not feature.packed:
        return values
    stored = pack(numbers_of(values.items, feature.value_type), feature.raw, feature.quantize)
    cells = np.arange(len(stored) + 1) if values.cells is None else values.cells
    return replace(values, items=text_array(cells * stored.itemsize, stored.view(np.uint8), BINARY), cells=None)


def _null_indices(array: pa.Array) -> Indices:
    return np.flatnonzero(array.is_null().to_numpy(zero_copy_only=False)) if array.null_count else np.zeros(0, np.int64)


def _describe_missing(values: pa.Array) -> str:
    return "missing or NaN" if pa.types.is_floating(leaf_type(values.type)) else "missing"


def _check_finite(column: pa.Array) -> Converted:
    """Turn NaN into null in a column of floats or lists of floats, and return a row error for each infinity."""
    if is_list(column.type):
        offsets, items = items_of(column)
        items, row_errors = _check_finite(items)
        return list_array(offsets, items, valid_of(column)), [row_error.for_lists(offsets) for row_error in row_errors]
    numbers = numbers_of(column, np.float32 if column.type == pa.float32() else np.float64)
    finite = np.isfinite(numbers)
    if finite.all():
        return column, []
    valid = mask_of(column.is_valid())
    advice = "is not finite; `derive` another value for it, or give the feature `finite: false` to store it"
    row_errors = row_errors_at(
        np.flatnonzero(valid & np.isinf(numbers)), Reason.NOT_FINITE, lambda at: f"{numbers[at]} {advice}"
    )
    return number_array(numbers, valid & finite), row_errors


def _convert(column: pa.Array, feature: Feature, decimal: str) -> Converted:
    """Convert a column to the feature's type. `finite` applies to floats before the conversion, or else after it."""
    if feature.finite and pa.types.is_floating(leaf_type(column.type)):
        column, row_errors = _check_finite(column)
        column, more = convert(column, feature.value_type, decimal)
        return column, row_errors + more
    column, row_errors = convert(column, feature.value_type, decimal)
    if feature.finite and pa.types.is_floating(leaf_type(column.type)):
        column, more = _check_finite(column)
        return column, row_errors + more
    return column, row_errors


def _conform_values(
    column: pa.Array, feature: Feature, is_feature_list: bool, decimal: str
) -> tuple[pa.Array, list[RowError]]:
    if pa.types.is_null(leaf_type(column.type)):
        # The column has only nulls and empty lists, which do not show how deep the lists are.
        kind = ARROW_TYPES[feature.value_type]
        for _ in range(max(depth_of(column.type), is_feature_list + bool(feature.shape))):
            kind = pa.large_list(kind)
        column = column.cast(kind)
    column, row_errors = _convert(column, feature, decimal)
    if not is_feature_list:
        cells, found = _conform_cells(column, feature)
        return cells, row_errors + found
    if not is_list(column.type):
        raise SpecError(f"a feature list takes a list of steps, but the column holds one {describe_type(column.type)}")
    offsets, steps = items_of(column)
    cells, found = _conform_cells(steps, feature)
    if cells.null_count and feature.default is not None and not isinstance(feature.default, list):
        cells = _fill_null_rows(cells, _default_row(feature, is_feature_list=False))
    found += row_errors_at(
        _null_indices(cells), Reason.MISSING_VALUE, f"a step is {_describe_missing(cells)}; a `default` can fill it"
    )
    return list_array(offsets, cells, valid_of(column)), row_errors + [
        row_error.for_lists(offsets) for row_error in found
    ]


def _fill_null_rows(array: pa.Array, filler: pa.Array) -> pa.Array:
    """Replace each null of an array by the one row of `filler`."""
    rows = np.arange(len(array))
    rows[_null_indices(array)] = len(array)
    return take(pa.concat_arrays([array, filler]), rows)


def _fill_null_items(items: pa.Array, feature: Feature) -> pa.Array:
    """Replace null scalars by the feature's default, if that is a scalar too."""
    if not items.null_count or is_list(items.type) or feature.default is None or isinstance(feature.default, list):
        return items
    return items.fill_null(_default_row(feature.model_copy(update={"shape": []}), is_feature_list=False)[0])


def _conform_cells(cells: pa.Array, feature: Feature) -> tuple[pa.Array, list[RowError]]:
    """Check the cells against the feature's shape, and flatten each to one list, or to one value for shape []."""
    shape, depth = feature.shape, depth_of(cells.type)
    size, is_variable = abs(math.prod(shape)), shape[:1] == [-1]
    if depth == 0 and not shape:
        return cells, _range_errors(cells, feature)
    if depth == 0 and (is_variable or size > 1):
        advice = "; the source's `lists` cuts text cells into lists" if feature.value_type != "bytes" else ""
        raise SpecError(f"the shape is {shape}, but the column holds single values{advice}")
    if depth > 1 and depth != len(shape) and (is_variable or len(shape) != 1):
        raise SpecError(f"the shape is {shape}, but the column holds {describe_type(cells.type)}")
    offsets, items, row_errors = _flatten_cells(cells, shape)
    items = _fill_null_items(items, feature)
    advice = f"an item of the list is {_describe_missing(items)}; a `default` can fill it"
    inside = row_errors_at(_null_indices(items), Reason.MISSING_VALUE, advice)
    row_errors += _length_errors(cells, np.diff(offsets), size, is_variable, shape)
    row_errors += [row_error.for_lists(offsets) for row_error in [*inside, *_range_errors(items, feature)]]
    if shape:
        return list_array(offsets, items, valid_of(cells)), row_errors
    return items.take(pa.array(offsets[:-1], mask=np.diff(offsets) == 0)), row_errors


def _flatten_cells(cells: pa.Array, shape: list[int]) -> tuple[Indices, pa.Array, list[RowError]]:
    """Return the offsets of each cell's scalars, the scalars, and row errors for the nested lists that do not fit."""
    depth, valid = depth_of(cells.type), valid_of(cells)
    if depth == 0 and valid is not None:
        return np.concatenate([[0], np.cumsum(valid)]), cells.drop_null(), []
    offsets, items, row_errors = np.arange(len(cells) + 1), cells, []
    for level in range(depth):
        inner_offsets, inner_items = items_of(items)
        found = []
        if depth == len(shape) > 1 and shape[level] != -1:
            found += _length_errors(items, np.diff(inner_offsets), shape[level], False, shape)
        if level:
            found += row_errors_at(_null_indices(items), Reason.MISSING_VALUE, "a list is missing")
        row_errors += [row_error.for_lists(offsets) for row_error in found]
        offsets, items = inner_offsets[offsets] if level else inner_offsets, inner_items
    return offsets, items, row_errors


def _length_errors(lists: pa.Array, lengths: Indices, size: int, is_variable: bool, shape: list[int]) -> list[RowError]:
    """Return row errors for the non-null lists whose length is not `size` or, if `is_variable`, a multiple of it."""
    if is_variable and size == 1:
        return []
    wrong = lengths % size != 0 if is_variable else lengths != size
    if lists.null_count:
        wrong &= lists.is_valid().to_numpy(zero_copy_only=False)
    needs = f"{'a multiple of ' if is_variable else ''}{size}{'' if shape else '; for a list, set `shape: [-1]`'}"
    return row_errors_at(
        np.flatnonzero(wrong),
        Reason.WRONG_SHAPE,
        lambda at: f"found {lengths[at]} values, but shape {shape} takes {needs}",
    )


def _range_errors(items: pa.Array, feature: Feature) -> list[RowError]:
    if not feature.packed:
        return []
    return range_errors(numbers_of(pc.fill_null(items, 0), feature.value_type), feature.raw, feature.quantize)


def _default_row(feature: Feature, is_feature_list: bool) -> pa.Array:
    """Return the default as a conformed array of one row. A scalar fills a fixed shape, or makes one item or step."""
    value = feature.default
    if not isinstance(value, list):
        value = [value] * abs(math.prod(feature.shape)) if feature.shape else value
        value = [value] if is_feature_list else value
    try:
        column = canonical(pa.array([value]))
        as_given = feature.model_copy(update={"default": None, "finite": False})
        array, row_errors = _conform_values(column, as_given, is_feature_list, ".")
        problem = row_errors[0].describe(0) if row_errors else "it reads as missing" if array.null_count else None
    except (pa.ArrowException, OverflowError, SpecError) as error:
        problem = str(error)
    if problem:
        raise SpecError(f"the default {excerpt(feature.default)} does not fit the feature: {problem}")
    return array
