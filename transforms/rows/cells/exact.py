"""A column is cast to a related type here. A value that the new type cannot hold is a fault, and never wraps."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.rows.faults import Fault, faults_at


def cast_exactly(column: pa.Array, kind: pa.DataType) -> tuple[pa.Array, list[Fault]]:
    """Return the column in the type `kind`, with null for each row that would change."""
    rounds = pa.types.is_floating(kind) and (pa.types.is_integer(column.type) or pa.types.is_decimal(column.type))
    if rounds:
        floats = column.cast(kind, safe=False)
        if not len(bad := _rounded_rows(column, floats)):
            return floats, []
    else:
        try:
            return column.cast(kind), []
        except pa.ArrowInvalid:
            bad = np.array(_failing_rows(column, kind, 0), np.int64)
    kept = pc.take(column, pa.array(np.arange(len(column)), mask=np.isin(np.arange(len(column)), bad)))

    def describe(row: int) -> str:
        return f"{_shown(column[row : row + 1])} does not fit the type {kind}"

    return kept.cast(kind, safe=not rounds), faults_at(bad, Reason.OUT_OF_RANGE, describe)


def _rounded_rows(column: pa.Array, floats: pa.Array) -> Indices:
    """Return the rows whose whole part the floats changed. Arrow refuses every large integer, and no decimal."""
    numbers = floats.to_numpy(zero_copy_only=False)
    large = np.flatnonzero(np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1))
    exact = column.take(large).to_numpy(zero_copy_only=False)
    return large[exact.astype(object) != numbers[large].astype(object)]  # Python compares them without rounding.


def _failing_rows(column: pa.Array, kind: pa.DataType, start: int) -> list[int]:
    """Find the rows by halving, since Arrow tells only that a cast has failed."""
    try:
        # A cast would look at all the items of the lists that a slice is cut from.
        pa.concat_arrays([column]).cast(kind)
    except pa.ArrowInvalid:
        if len(column) == 1:
            return [start]
        half = len(column) // 2
        return _failing_rows(column[:half], kind, start) + _failing_rows(column[half:], kind, start + half)
    return []


def _shown(value: pa.Array) -> str:
    return "a value" if pa.types.is_nested(value.type) else str(value.to_string(skip_new_lines=True)).strip("[]")
