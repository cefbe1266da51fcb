"""Find the plain chats of a batch: those whose messages each have a role, a text and nothing else."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels import json_scanner as json
from recordmill.transforms.kernels.arrays import (
    BINARY,
    RAW_JSON,
    STRING,
    Indices,
    Mask,
    fields_of,
    is_list,
    items_of,
    mask_of,
    offsets_from,
    ranges,
    sums_of,
    take,
    text_array,
)
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.chat.layouts import MAX_MESSAGES

Roles = tuple[tuple[str, ...], ...]
"""The roles of a chat's messages as the data spells them, for each input column."""
_KEYS = ("role", "content"), ("from", "value")


@dataclass(frozen=True)
class PlainChats:
    """The plain chats of a batch, grouped by their roles."""

    rows: Indices
    groups: Indices
    """For each chat, the index of its roles in `roles`."""
    roles: list[Roles]
    offsets: Indices
    """The offsets of each chat's messages in `contents`."""
    contents: pa.Array


@dataclass(frozen=True)
class _Column:
    """The messages of one input column."""

    is_plain: Mask
    offsets: Indices
    roles: pa.Array
    contents: pa.Array

    def roles_of(self, row: int) -> tuple[str, ...]:
        return tuple(self.roles[self.offsets[row] : self.offsets[row + 1]].to_pylist())


def find_plain_chats(columns: Sequence[pa.Array], tools: pa.Array) -> PlainChats | None:
    """Return the plain chats that have no tools, or None if there are none."""
    parts = list(filter(None, map(_read_column, columns)))
    if len(parts) < len(columns):
        return None
    counts = np.array([np.diff(part.offsets) for part in parts])
    is_plain = np.logical_and.reduce([mask_of(tools.is_null()), *(part.is_plain for part in parts)])
    rows = np.flatnonzero(is_plain & (counts.sum(axis=0) <= MAX_MESSAGES))
    if not len(rows):
        return None
    keys = sum(_number_roles(part)[rows] * len(tools) ** index for index, part in enumerate(parts))
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    roles = [tuple(part.roles_of(row) for part in parts) for row in rows[firsts].tolist()]
    bases = np.cumsum([0, *(len(part.contents) for part in parts)])
    starts = np.array([part.offsets[rows] + base for part, base in zip(parts, bases, strict=False)])
    contents = pa.concat_arrays([part.contents for part in parts]) if parts[1:] else parts[0].contents
    contents = take(contents, ranges(starts.T.ravel(), counts.T[rows].ravel()))
    return PlainChats(rows, groups, roles, offsets_from(counts.sum(axis=0)[rows]), contents)


def _read_column(column: pa.Array) -> _Column | None:
    """Return a column's messages, or None if its type rules out plain chats."""
    if not (is_list(column.type) and pa.types.is_struct(column.type.value_type)):
        return None
    offsets, messages = items_of(column)
    fields = fields_of(messages)
    keys = next((keys for keys in _KEYS if all(key in fields and fields[key].type == STRING for key in keys)), None)
    if keys is None:
        return None
    is_plain = np.logical_and.reduce([mask_of(each.is_valid()) == (name in keys) for name, each in fields.items()])
    if RAW_JSON in messages.type.names:
        if (raw := pc.struct_field(messages, RAW_JSON)).type != STRING:
            return None
        is_plain &= mask_of(raw.is_null()) | _has_only_texts(raw, keys)
    is_plain_chat = mask_of(column.is_valid()) & (sums_of(~is_plain, offsets) == 0)
    return _Column(is_plain_chat, offsets, fields[keys[0]], fields[keys[1]])


def _has_only_texts(objects: pa.Array, keys: Sequence[str]) -> Mask:
    """Return which JSON objects have a string for each of `keys`, and null for any other key.

    The typed fields do not show that, since a field of text may hold the JSON of another value.
    """
    children = json.scan(Spans.of(objects), json.OPEN_OBJECT, 1)
    kinds = children.padded.kinds[children.lookup([key.encode() for key in keys])[0]]
    are_texts = ((kinds == json.TEXT) | (kinds == json.ESCAPED)).all(axis=0)
    return np.logical_and(are_texts, sums_of(children.values.kinds != json.NULL, children.offsets) == len(keys))


def _number_roles(column: _Column) -> Indices:
    """Return a number for each row, which is equal for the rows that have the same roles."""
    codes = column.roles.fill_null("").dictionary_encode().indices.to_numpy()
    sequences = text_array(column.offsets * codes.itemsize, codes.view(np.uint8), BINARY)
    return np.asarray(sequences.dictionary_encode().indices, np.int64)
