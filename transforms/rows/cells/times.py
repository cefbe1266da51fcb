"""Conversion of timestamps, dates and durations of any unit. A value out of range becomes a row error."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import STRING, TIMESTAMP, Indices, Mask, number_array, numbers_of, valid_of
from recordmill.transforms.rows.row_errors import RowError, row_errors_at

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DAY = 86400
_INT64_MAX = 2**63 - 1
_MAX_PRINTABLE_SECONDS = 10**12 - 5 * 10**10
"""Arrow writes a date as text only within about 30,000 years of 1970."""


def is_time(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_duration(kind))


def convert_times(values: pa.Array, kind: str) -> tuple[pa.Array, list[RowError]]:
    """Convert times to a timestamp, to text, or to seconds. For int64 the seconds are rounded down."""
    ticks, per_second, infinite = _ticks(values)
    limit = _INT64_MAX
    if kind == "timestamp":
        limit = _INT64_MAX * per_second // 10**6
    elif kind == "string":
        limit = _MAX_PRINTABLE_SECONDS * per_second
    outside = (infinite | (ticks > limit) | (ticks < -limit)) if limit < _INT64_MAX else infinite
    valid = valid_of(values)
    bad = np.flatnonzero(outside if valid is None else outside & valid)
    if len(bad):
        valid = ~outside if valid is None else valid & ~outside
        values = values.take(pa.array(np.arange(len(values)), mask=~valid))

    def describe(row: int) -> str:
        if infinite[row]:
            return f"an infinite time cannot become {kind}"
        return f"a time about {int(ticks[row]) // per_second // 31556952:,} years from 1970 is out of range for {kind}"

    row_errors = row_errors_at(bad, Reason.OUT_OF_RANGE, describe)
    if kind == "string":
        return values.cast(STRING), row_errors
    if kind == "int64":
        return number_array(ticks // per_second, valid), row_errors
    if per_second > 10**6 and not pa.types.is_duration(values.type):
        ticks, per_second = ticks // 1000, 10**6
    if kind == "timestamp":
        return number_array(ticks * (10**6 // per_second), valid).view(TIMESTAMP), row_errors
    return number_array(ticks / per_second, valid), row_errors


def _ticks(values: pa.Array) -> tuple[Indices, int, Mask]:
    """Return the values as integer ticks, the ticks per second, and a mask of SQL's infinities."""
    if pa.types.is_date32(values.type):
        days = numbers_of(values, np.int32).astype(np.int64)
        return days * _DAY, 1, np.abs(days) == 2**31 - 1
    ticks = numbers_of(values, np.int64)
    per_second = 10**3 if pa.types.is_date64(values.type) else _PER_SECOND[values.type.unit]
    return ticks, per_second, (ticks == _INT64_MAX) | (ticks == -_INT64_MAX)


def numpy_time_errors(array: NDArray[Any]) -> list[RowError]:
    """Return errors for the rows of a NumPy array whose times would overflow as microseconds.

    Only units that Arrow lacks are checked.
    """
    if array.dtype.names:
        return [
            row_error.with_subject(name) for name in array.dtype.names for row_error in numpy_time_errors(array[name])
        ]
    if array.dtype.kind not in "Mm" or not array.size or np.datetime_data(array.dtype)[0] == "generic":
        return []
    unit, count = np.datetime_data(array.dtype)
    if unit in _PER_SECOND and count == 1:
        return []
    seconds = {"Y": 366 * _DAY, "M": 31 * _DAY, "W": 7 * _DAY, "D": _DAY, "h": 3600, "m": 60, "s": 1, "ms": 1e-3}
    # NumPy multiplies before it divides, so a finer unit counts as a microsecond.
    limit = int(_INT64_MAX / 10**6 / (seconds.get(unit, 1e-6) * count))
    ticks = array.astype(np.int64)
    outside = ~np.isnat(array) & ((ticks > limit) | (ticks < -limit))
    rows = np.flatnonzero(outside.reshape(len(array), -1).any(axis=1))
    return row_errors_at(rows, Reason.OUT_OF_RANGE, f"a value of {array.dtype} is too far from 1970 for a timestamp")
