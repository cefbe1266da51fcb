"""A UUID is read as text, but splits follow from its 16 bytes. This module finds UUIDs and gives those bytes back."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    canonical_type,
    is_list,
    items_of,
    leaf_type,
    list_array,
    numbers_of,
    text_array,
    valid_of,
)

_SPELLED = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"


def uuid_paths(path: tuple[str, ...], kind: pa.DataType) -> Iterator[tuple[str, ...]]:
    """Yield `path` if its type as stored is that of UUIDs, or else the paths of such fields below it."""
    yield from _differing(path, canonical_type(kind), canonical_type(kind, uuid=BINARY))


def _differing(path: tuple[str, ...], spelled: pa.DataType, stored: pa.DataType) -> Iterator[tuple[str, ...]]:
    if spelled == stored:
        return
    if not pa.types.is_struct(leaf_type(spelled)):
        yield path
        return
    for one, other in zip(leaf_type(spelled), leaf_type(stored), strict=True):
        yield from _differing((*path, one.name), one.type, other.type)


def with_uuid_bytes(column: pa.Array, path: tuple[str, ...], uuids: Collection[tuple[str, ...]]) -> pa.Array:
    """Return the column at `path` with bytes in place of the UUIDs at the paths `uuids`."""
    if not any(each[: len(path)] == path for each in uuids):
        return column
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, with_uuid_bytes(items, path, uuids), valid_of(column))
    if pa.types.is_struct(column.type):
        names = column.type.names
        fields = [with_uuid_bytes(f, (*path, name), uuids) for name, f in zip(names, column.flatten(), strict=True)]
        return pa.StructArray.from_arrays(fields, names, mask=column.is_null())
    if column.type != STRING:
        return column
    is_uuid = pc.match_substring_regex(column, _SPELLED).fill_null(False)
    if not is_uuid.true_count:
        return column
    digits = pc.replace_substring(column.filter(is_uuid), "-", "").cast(BINARY).cast(pa.binary(32))
    data = np.frombuffer(bytes.fromhex(numbers_of(digits, "V32").tobytes().decode()), np.uint8)
    return pc.replace_with_mask(column.cast(BINARY), is_uuid, text_array(np.arange(len(digits) + 1) * 16, data, BINARY))
