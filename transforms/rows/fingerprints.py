"""Fingerprints: hashes that ignore a value's type, so that "7", 7 and 7.0 have the same one.

Splits and `draw` are derived from fingerprints, so they must never change.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import (
    BINARY,
    STRING,
    Indices,
    is_list,
    items_of,
    leaf_type,
    list_array,
    mask_of,
    number_array,
    take,
    valid_of,
    with_leaf_type,
)
from recordmill.transforms.kernels.hashing import EXACT_FLOATS as EXACT_FLOATS
from recordmill.transforms.kernels.hashing import combine, hash_values
from recordmill.transforms.rows.cells.convert import convert


def fingerprints(column: pa.Array, decimal: str = ".") -> pa.Array:
    """Return `key_fingerprints`, except that decimals, times of day and durations are hashed as they are printed."""
    if (printed := _printed_type(column.type, STRING)) != column.type:
        column = column.cast(printed).cast(_printed_type(column.type, BINARY))
    return key_fingerprints(column, decimal)


def key_fingerprints(column: pa.Array, decimal: str = ".") -> pa.Array:
    """Return the hash of each value, inside any lists. Text may use `decimal` or "." as its decimal mark."""
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, key_fingerprints(items, decimal), valid_of(column))
    hashes = _hash_texts(column, list(dict.fromkeys([".", decimal]))) if column.type == STRING else hash_values(column)
    return number_array(hashes, hashes != 0)


def uniform(seed: int, hashes: Indices) -> np.ndarray:
    """Return a number in [0, 1) for each hash."""
    return (combine(seed, hashes).view(np.uint64) >> 11) / 2**53


def _printed_type(kind: pa.DataType, text: pa.DataType) -> pa.DataType:
    """Replace the decimal, time and duration types inside `kind` by the type `text`."""
    if is_list(kind):
        leaf = _printed_type(leaf_type(kind), text)
        return kind if leaf == leaf_type(kind) else with_leaf_type(kind, leaf)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_printed_type(field.type, text)) for field in kind])
    return text if pa.types.is_decimal(kind) or pa.types.is_time(kind) or pa.types.is_duration(kind) else kind


def _hash_texts(texts: pa.Array, decimal_marks: list[str]) -> Indices:
    """Hash each text as the number that it spells with one of the decimal marks, or else as text."""
    if not decimal_marks:
        return hash_values(texts)
    integers, row_errors = convert(texts, "int64", decimal_marks[0])
    hashes = hash_values(integers)
    others = np.sort(np.concatenate([np.zeros(0, np.int64), *(row_error.rows for row_error in row_errors)]))
    floats = convert(take(texts, others), "float64", decimal_marks[0])[0]
    hashes[others] = hash_values(floats)
    is_number = mask_of(pc.invert(pc.and_(pc.is_finite(floats), pc.greater_equal(pc.abs(floats), EXACT_FLOATS))))
    rest = others[~is_number]
    hashes[rest] = _hash_texts(take(texts, rest), decimal_marks[1:])
    return hashes
