"""The spellings that a source's `missing` lists become missing values here, in columns of any type."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import STRING, Mask, is_list, is_text, items_of, list_array, valid_of
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.convert import Cells, TextLists, convert


def with_missing(cells: Cells, spellings: Sequence[str]) -> pa.Array:
    """Return a column in which the values that are so spelled are null, also inside lists and structs."""
    if isinstance(cells, Spans):
        cells = cells.to_array()
    if isinstance(cells, TextLists):
        return list_array(cells.offsets, with_missing(cells.items, spellings), cells.valid)
    if is_list(cells.type):
        offsets, items = items_of(cells)
        return list_array(offsets, with_missing(items, spellings), valid_of(cells))
    if pa.types.is_struct(cells.type) and cells.type.num_fields:
        fields = [with_missing(field, spellings) for field in cells.flatten()]
        return pa.StructArray.from_arrays(fields, cells.type.names, mask=cells.is_null())
    found = is_spelled(cells, spellings)
    return pc.if_else(found, None, cells) if found.any() else cells


def is_spelled(values: pa.Array, spellings: Sequence[str]) -> Mask:
    """Return which values have one of the spellings. Blanks around text do not count, and a number goes by value."""
    kind = values.type
    if is_text(kind):
        values = pc.ascii_trim_whitespace(values.view(STRING))
        listed = pc.ascii_trim_whitespace(pa.array(spellings, STRING))
    elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind):
        listed = pa.array([], kind)
        for spelling in spellings:
            with contextlib.suppress(pa.ArrowException):
                number = pa.array([spelling], STRING)
                number = convert(number, "int64")[0] if pa.types.is_integer(kind) else number
                listed = pa.concat_arrays([listed, number.cast(kind).drop_null()])
    else:
        return np.zeros(len(values), np.bool_)
    return pc.is_in(values, listed).to_numpy(zero_copy_only=False)
