"""Reduce objects to the fields that a spec uses, so that a field beside them, such as an id, changes no hash."""

from collections.abc import Mapping
from typing import TypeAlias

import pyarrow as pa

from recordmill.transforms.kernels.arrays import fields_of, is_list, items_of, list_array, valid_of

FieldTree: TypeAlias = Mapping[str, "FieldTree"]
"""The used columns or fields, in lower case, each with those below it. One with none below it is used whole."""


def used_part(column: pa.Array, fields: FieldTree | None) -> pa.Array:
    """Return a column with only some fields of its objects. A single field stands for its object."""
    if not fields:
        return column
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, used_part(items, fields), valid_of(column))
    present = fields_of(column) if pa.types.is_struct(column.type) else {}
    used = {name: used_part(f, fields[name.casefold()]) for name, f in present.items() if name.casefold() in fields}
    if not used:
        return column
    if len(fields) == len(used) == 1:
        return next(iter(used.values()))
    return pa.StructArray.from_arrays(list(used.values()), list(used))
