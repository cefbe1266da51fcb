"""Extraction of columns from an unpickled DataFrame, dict or list."""

import collections
import itertools
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices, row_sizes
from recordmill.transforms.sources.formats.pickle.frames import Frame, make_frame
from recordmill.transforms.sources.formats.pickle.safe import Refused, resolve
from recordmill.transforms.sources.formats.pickle.values import (
    Converter,
    TooLarge,
    column_name,
    simplify,
    to_plain_data,
)
from recordmill.transforms.sources.formats.tables import planned_type, promote
from recordmill.transforms.sources.usage import Usage

_COLUMNS_ADVICE = "for parallel columns, name them in `columns`"
AT_ADVICE = "if the data is only a part of the file, say which with `at`"
_MAX_LENGTHS = 8
"""A dict whose lists have more different lengths than this, such as a graph, is not a table with a few extras."""
NOT_A_DICT = "\0"
"""The name of an all-null column whose bad values are the items of a list of dicts that are not dicts."""


@dataclass(frozen=True)
class Column:
    """A converted column."""

    array: pa.Array
    bad_values: dict[int, tuple[Reason, str, Any]]
    """The rows whose values could not be converted, each with the reason, the message and the value."""

    def __len__(self) -> int:
        return len(self.array)

    def sizes(self) -> Indices | int:
        return row_sizes(self.array)

    def rows(self, start: int, stop: int) -> pa.Array:
        return self.array[start:stop]


def unwrap(value: Any) -> Any:
    """Return a dump or a column as a `Frame`, a dict, a sequence or an array, if it is one."""
    value, pandas = resolve(value), sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        levels = [(name, unwrap(value.index.get_level_values(at))) for at, name in enumerate(value.index.names)]
        return make_frame([(name, unwrap(column)) for name, column in value.items()], levels)
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        if isinstance(value.dtype, np.dtype):
            return value.to_numpy()
        labels = value.dtype.categories if isinstance(value.dtype, pandas.CategoricalDtype) else value
        if isinstance(labels.dtype, pandas.IntervalDtype | pandas.PeriodDtype):
            return np.array([None if pandas.isna(item) else str(item) for item in value], object)
        return pa.array(value.array) if labels.dtype != object else value.to_numpy(object)
    return value if isinstance(value, Frame | pa.Array | tuple) else simplify(value)


def unwrap_or_none(value: Any) -> Any:
    """Return the unwrapped value, or None if its type is not allowed."""
    try:
        return unwrap(value)
    except Refused:
        return None


def is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray | pa.Array | pa.ChunkedArray)


def describe(value: Any) -> str:
    return "a DataFrame" if isinstance(value, Frame) else f"of type {type(value).__name__}"


def most_common_length(lengths: list[int]) -> int:
    """Return the most common length. A tie goes to the greatest."""
    counts = collections.Counter(lengths)
    return max(counts, key=lambda length: (counts[length], length))


def extract_table(dump: Any, converter: Converter, where: str) -> dict[str, Column]:
    """Return the columns of a dump that names them. Unreadable columns are dropped unless the spec uses them."""
    usage, table = converter.usage, {}
    columns = _named_columns(dump, usage, where)
    for number, (name, values) in enumerate(columns.items(), 1):
        try:
            table[name] = to_column(converter, name, values)
        except (Refused, TooLarge):
            if usage.has_user_function or usage.uses_column(name) or (number == len(columns) and not table):
                raise
    return table


def _keyed_columns(pairs: Iterable[tuple[Any, Any]], usage: Usage, where: str) -> dict[str, Any]:
    """Return the values of a dict or a frame that are columns of the same length as those that the spec uses."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if (name := column_name(key)) in values and usage.uses_column(name):
            raise InputError(f"{where} has two columns named {name!r}")
        values[name] = value
    columns = {name: column for name, value in values.items() if is_column(column := unwrap_or_none(value))}
    for name in values:
        if name not in columns and (usage.uses_column(name) or not columns):
            found = describe(unwrap(values[name]))
            raise InputError(f"{where} is a dict, but its {name!r} is {found}, not a list or an array; {AT_ADVICE}")
    lengths = {len(column) for name, column in columns.items() if usage.uses_column(name)}
    every_length = [len(column) for column in columns.values()]
    if not lengths and not usage.has_user_function and 0 < len(set(every_length)) <= _MAX_LENGTHS:
        lengths = {most_common_length(every_length)}
    return {name: column for name, column in columns.items() if len(column) in lengths or not lengths}


def _named_columns(dump: Any, usage: Usage, where: str) -> dict[str, Any]:
    """Return the unconverted columns of a frame, a dict, a structured array or a list of dicts."""
    if isinstance(dump, Frame | Mapping):
        return _keyed_columns(dump.columns if isinstance(dump, Frame) else dump.items(), usage, where)
    if isinstance(dump, np.ndarray) and dump.dtype.names:
        return {name: dump[name] for name in dump.dtype.names}
    rows = [row if type(row) is dict else simplify(row) for row in dump] if is_column(dump) else [dump]
    dicts = [row for row in rows if isinstance(row, Mapping)]
    if 2 * len(dicts) < len(rows):
        raise InputError(
            f"{where} is {describe(dump)}, not a DataFrame, a dict of columns or a list of dicts; "
            f"{_COLUMNS_ADVICE}; {AT_ADVICE}"
        )
    keys = dict.fromkeys(itertools.chain.from_iterable(dicts))
    room = 256 + 8 * sum(map(len, dicts)) // max(len(dicts), 1)
    names = {key: column_name(key) for at, key in enumerate(keys) if at < room or usage.uses_column(column_name(key))}
    filled = rows if len(dicts) == len(rows) else [row if isinstance(row, Mapping) else {} for row in rows]
    columns = {name: [row.get(key) for row in filled] for key, name in names.items()}
    if filled is not rows:
        columns[NOT_A_DICT] = rows
    return columns


def to_column(converter: Converter, name: str, values: Any) -> Column:
    """Convert one column's values, and record those that do not fit."""
    if name == NOT_A_DICT:
        non_dicts = {row: to_plain_data(value) for row, value in enumerate(values) if not isinstance(value, Mapping)}
        bad_values = {
            row: (Reason.WRONG_TYPE, f"expected a dict, found {excerpt(v)}", v) for row, v in non_dicts.items()
        }
        return Column(pa.nulls(len(values)), bad_values)
    usage = converter.usage
    base_type = planned_type(usage.read_plan, name)
    array, row_errors = replace(converter, base_type=base_type).column(values)
    bad_values = {
        row: (error.reason, f"{name}: {error.describe(row)}", to_plain_data(values[row]))
        for error in reversed(row_errors)
        for row in error.rows.tolist()
    }
    return Column(promote(array, base_type), bad_values)
