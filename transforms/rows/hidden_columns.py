"""Hidden columns: those that a stage leaves in `Batch.hidden` for a later one, and that the spec cannot see."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import (
    Indices,
    Mask,
    is_list,
    items_of,
    number_array,
    numbers_of,
    parents_of,
    take,
    valid_of,
)
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.shared import dictionary_indices, is_shared, unshare, unshared_sizes

_STATISTIC, _RAW = "statistic ", "as read "
_TRUNCATED = 1 << 31
_ALWAYS_KEPT_BYTES = 256
_BYTES_PER_ROW = 32
"""`thin_hidden_column` keeps a larger value on few enough rows that it costs this much per row."""

SOURCE_ROWS = f"{_STATISTIC}source rows"
"""After a `group`, a list with an item for each merged row: its position, if a fan-out may repeat it."""
ROW_HASH = f"{_STATISTIC}row hash"
"""With several splits, a hash of each source row behind a row."""

FIRST_ROW = "first row"
"""After a `pack`, the position of the first source row in a packed row."""


def token_counts_name(column: str) -> str:
    """Name the hidden column with a `pack_token_counts` value for each text behind a column of ids."""
    return f"{_STATISTIC}tokens of {column}"


def text_ids_name(column: str) -> str:
    """Name the hidden column with an id for each of those texts, so that one repeated by a fan-out counts once."""
    return f"{_STATISTIC}texts of {column}"


def unpadded_length_name(padder: str) -> str:
    """Name the hidden column with the length of each list before the step `padder` padded it."""
    return f"length before {padder}"


def raw_fingerprints_name(column: str) -> str:
    """Name the hidden column with the fingerprints of a source column from before its type conversion."""
    return _RAW + column


def raw_fingerprints_source(name: str) -> str | None:
    """Invert `raw_fingerprints_name`. Return None for the name of any other hidden column."""
    return name.removeprefix(_RAW) if name.startswith(_RAW) else None


def with_source_positions(batch: Batch) -> Batch:
    """Return the batch with positions that name a file and a line, to show to users.

    This changes only packed rows, whose `position` is their number among the packed rows. They get the position of
    their first source row, and that number becomes their first child index, so they remain distinct.
    """
    if FIRST_ROW not in batch.hidden:
        return batch
    first = unshare(batch.hidden[FIRST_ROW])
    while is_list(first.type):  # A later `group` or `window` has made lists of it.
        offsets, items = items_of(first)
        first = take(items, offsets[:-1])
    position = numbers_of(first, np.int64)
    return replace(
        batch,
        position=position,
        child_indices=(batch.position, *batch.child_indices),
        original_depth=batch.original_depth + 1,
    )


def flatten_hidden_column(column: pa.Array) -> tuple[Indices, Indices]:
    """Return the integers in a hidden column, and the row of each. A shared value is returned only once."""
    rows = np.arange(len(column))
    if is_shared(column):
        rows = np.flatnonzero(np.diff(dictionary_indices(column), prepend=-1))
        column = unshare(column.take(rows))
    while is_list(column.type):
        offsets, column = items_of(column)
        rows = rows[parents_of(offsets)]
    valid = valid_of(column)
    values = numbers_of(column, np.int64)
    return (values, rows) if valid is None else (values[valid], rows[valid])


def pack_token_counts(lengths: Indices, unknown: Indices, truncated: Mask | bool = False) -> Indices:
    """Pack a text's number of tokens, its number of unknown tokens and whether it was truncated into an int64."""
    return lengths << 32 | truncated * _TRUNCATED | unknown


def unpack_token_counts(packed: Indices) -> tuple[Indices, Indices]:
    """Return the numbers of tokens and of unknown tokens."""
    return packed >> 32, packed & _TRUNCATED - 1


def count_truncated(packed: Indices) -> int:
    return int(np.count_nonzero(packed & _TRUNCATED))


def thin_hidden_column(name: str, column: pa.Array) -> pa.Array:
    """Keep a large, shared value of a statistics column on only a few of its rows, including the first and last.

    A copy for every row would grow with the square of the list's length, and the statistics need only one of those rows
    to become a record. They are marked approximate, since all of the few may be dropped. Any other column is returned
    as it is.
    """
    if not name.startswith(_STATISTIC) or not is_shared(column):
        return column
    indices = dictionary_indices(column)
    ranks = np.arange(len(indices)) - np.searchsorted(indices, indices)
    sizes = unshared_sizes(column)
    is_last = np.append(indices[1:] != indices[:-1], True)[: len(indices)]
    kept = (sizes <= _ALWAYS_KEPT_BYTES) | (ranks % (sizes // _BYTES_PER_ROW + 1) == 0) | is_last
    if kept.all():
        return column
    return pa.DictionaryArray.from_arrays(number_array(indices, kept), column.dictionary, safe=False)
