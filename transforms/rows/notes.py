"""Notes are columns that a stage leaves for a later one, hidden from the spec. This module names them."""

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
    valid_of,
)
from recordmill.transforms.rows.shared import is_shared, unshare, unshared_sizes, value_numbers

_STATISTIC, _AS_READ = "statistic ", "as read "
_TRUNCATED = 1 << 31
_SMALL_NOTE_BYTES = 256
_BYTES_PER_ROW = 32
"""A longer note stays on so many of its rows that it costs this much for each of them."""

SOURCE_ROWS = f"{_STATISTIC}source rows"
"""After a `group`, this note has an item for each merged row: its position, if a fan-out may repeat it."""
ROW_HASH = f"{_STATISTIC}row hash"
"""With several splits, this note has a hash of each source row behind a row."""


def token_note(column: str) -> str:
    """Name the note that has a `pack_token_counts` value for each text behind a column of ids."""
    return f"{_STATISTIC}tokens of {column}"


def text_note(column: str) -> str:
    """Name the note that tells those texts apart, so that one which a fan-out repeats is counted once."""
    return f"{_STATISTIC}texts of {column}"


def length_note(padder: str) -> str:
    """Name the note that has the length of each list before a step padded it."""
    return f"length before {padder}"


def as_read_note(column: str) -> str:
    """Name the note that has the fingerprints of a source's column from before it was given its type."""
    return _AS_READ + column


def column_as_read(note: str) -> str | None:
    """Return the column of an `as_read_note`, or None for any other note."""
    return note.removeprefix(_AS_READ) if note.startswith(_AS_READ) else None


def items_of_note(note: pa.Array) -> tuple[Indices, Indices]:
    """Return the integers in a note, and the row of each. Of neighbouring rows that share a value, one is taken."""
    rows = np.arange(len(note))
    if is_shared(note):
        rows = np.flatnonzero(np.diff(value_numbers(note), prepend=-1))
        note = unshare(note.take(rows))
    while is_list(note.type):
        offsets, note = items_of(note)
        rows = rows[parents_of(offsets)]
    valid = valid_of(note)
    values = numbers_of(note, np.int64)
    return (values, rows) if valid is None else (values[valid], rows[valid])


def pack_token_counts(lengths: Indices, unknown: Indices, truncated: Mask | bool = False) -> Indices:
    """Put a text's number of tokens, its number of unknown tokens and whether it was cut into one integer."""
    return lengths << 32 | truncated * _TRUNCATED | unknown


def unpack_token_counts(packed: Indices) -> tuple[Indices, Indices]:
    return packed >> 32, packed & _TRUNCATED - 1


def count_truncated(packed: Indices) -> int:
    return int(np.count_nonzero(packed & _TRUNCATED))


def thin(name: str, note: pa.Array) -> pa.Array:
    """Leave a long, shared note for the statistics on only a few of the rows that have it, the ends included.

    A copy for every row would grow with the square of the list's length. The statistics need only one of the rows to
    become a record. They are marked approximate, since all of the few may be dropped.
    """
    if not name.startswith(_STATISTIC) or not is_shared(note):
        return note
    numbers = value_numbers(note)
    ranks = np.arange(len(numbers)) - np.searchsorted(numbers, numbers)
    sizes = unshared_sizes(note)
    is_last = np.append(numbers[1:] != numbers[:-1], True)[: len(numbers)]
    kept = (sizes <= _SMALL_NOTE_BYTES) | (ranks % (sizes // _BYTES_PER_ROW + 1) == 0) | is_last
    if kept.all():
        return note
    return pa.DictionaryArray.from_arrays(number_array(numbers, kept), note.dictionary, safe=False)
