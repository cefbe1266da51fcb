"""Shared columns: Arrow dictionary arrays that store each large value once, however many rows have it.

A fan-out shares what it would otherwise copy for every child. No canonical type is a dictionary, so the type alone says
whether a column is shared.
"""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, number_array, numbers_of, row_sizes, take, valid_of


def is_shared(column: pa.Array) -> bool:
    return bool(pa.types.is_dictionary(column.type))


def share(column: pa.Array, rows: Indices) -> pa.Array:
    """Return the values at the ascending `rows`, without copying them."""
    if is_shared(column) or not len(rows):
        return take(column, rows)
    first, last = int(rows[0]), int(rows[-1])
    return pa.DictionaryArray.from_arrays(number_array(rows - first), column[first : last + 1], safe=False)


def unshare(column: pa.Array) -> pa.Array:
    """Return an ordinary column, in which each row has a copy of its value."""
    if not is_shared(column):
        return column
    if column.indices.null_count:
        return column.dictionary.take(column.indices)
    return take(column.dictionary, dictionary_indices(column))


def dictionary_indices(column: pa.Array) -> Indices:
    """Return the index of each row's value in a shared column's dictionary."""
    return numbers_of(column.indices, np.int64)


def unshared_sizes(column: pa.Array) -> Indices:
    """Estimate the bytes of each row's value, as if the column were not shared."""
    if not is_shared(column):
        return np.broadcast_to(row_sizes(column), len(column))
    sizes = unshared_sizes(column.dictionary)[dictionary_indices(column)]
    valid = valid_of(column.indices)
    return sizes if valid is None else sizes * valid
