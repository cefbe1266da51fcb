"""Stand-ins for pandas and Arrow classes, which read the pickles of pandas 1, 2 and 3 without importing it."""

import datetime
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.sources.formats.pickle.safe import Function, Refused, Stored, instance_of, resolve, stand_in
from recordmill.transforms.sources.formats.tables import from_numpy


@dataclass(frozen=True)
class Frame:
    """A DataFrame's columns as pairs of a name and a NumPy or Arrow array. Names may repeat."""

    columns: list[tuple[Any, Any]]


@dataclass(frozen=True)
class _Index:
    """A pandas index, as the name and the values of each level."""

    levels: list[tuple[Any, Any]]

    def labels(self) -> list[Any]:
        levels = [values.to_pylist() if isinstance(values, pa.Array) else values.tolist() for _, values in self.levels]
        return levels[0] if len(levels) == 1 else list(zip(*levels, strict=True))


def _fields(stored: Stored) -> dict[str, Any]:
    """Return the attributes of an extension array, which pandas stores as a dict or, from 1.3 on, as a tuple."""
    state = stored.state[0] if isinstance(stored.state, tuple) and len(stored.state) == 1 else stored.state
    return {"_dtype": state[0], "_ndarray": state[1]} if isinstance(state, tuple) else state


def _first_field(fields: dict[str, Any], *names: str) -> Any:
    return resolve(next(fields[name] for name in names if name in fields))


def _numpy_backed(stored: Stored) -> np.ndarray:
    """Return the NumPy array behind strings, dates or durations. Dates are in UTC whatever their zone."""
    return _first_field(_fields(stored), "_ndarray", "_data")


def _values_of_codes(categories: _Index, codes: np.ndarray) -> Any:
    [(_, values)] = categories.levels
    if isinstance(values, np.ndarray) and values.dtype == object:
        return np.append(values, np.empty(1, object))[codes]
    return (values if isinstance(values, pa.Array) else from_numpy(values)).take(pa.array(codes, mask=codes < 0))


def _categorical(stored: Stored) -> Any:
    fields = _fields(stored)
    return _values_of_codes(resolve(fields["_dtype"].state["categories"]), _first_field(fields, "_ndarray", "_codes"))


def _masked(stored: Stored) -> pa.Array:
    return pa.array(resolve(stored.state["_data"]), mask=resolve(stored.state["_mask"]))


def _arrow_backed(stored: Stored) -> pa.Array:
    return _first_field(stored.state, "_pa_array", "_data")


def _arrow_array(state: tuple[Any, ...]) -> pa.Array:
    kind, length, _, offset, buffers, children, *_ = state
    buffers = [None if data is None else pa.py_buffer(data) for data in buffers]
    children = [_arrow_array(child) for child in children]
    if [child.type for child in children] != [kind.field(index).type for index in range(kind.num_fields)]:
        raise ValueError("an Arrow array's children are not of its type")
    array = pa.Array.from_buffers(kind, length, buffers, -1, offset, children or None)
    array.validate(full=True)
    return array


def _index(_: Any, fields: dict[str, Any]) -> _Index:
    if "levels" in fields:
        levels = zip(fields["names"], fields["levels"], fields["codes"], strict=True)
        return _Index([(name, _values_of_codes(resolve(level), resolve(codes))) for name, level, codes in levels])
    if "data" in fields:
        return _Index([(fields.get("name"), resolve(fields["data"]))])
    return _Index([(fields.get("name"), np.arange(fields["start"], fields["stop"], fields["step"]))])


def _manager(stored: Stored) -> tuple[list[tuple[Any, Any]], list[_Index]]:
    """Return the values and column indices of each block of a pandas block manager, and its axes."""
    if stored.state is None:
        blocks, axes = [block.arguments[:2] for block in stored.arguments[0]], stored.arguments[1]
    else:
        layout = stored.state[3]["0.14.1"]
        blocks, axes = [(block["values"], block["mgr_locs"]) for block in layout["blocks"]], layout["axes"]
    return [(_block(values), resolve(indices)) for values, indices in blocks], [resolve(axis) for axis in axes]


def _block(values: Any) -> Any:
    """Return a block's values. A disallowed type stays a stand-in, so that it is refused only if it is used."""
    try:
        return resolve(values)
    except Refused:
        return values


def _frame(stored: Stored) -> Frame:
    blocks, (header, index) = _first_field(stored.state, "_mgr", "_data")
    names = header.labels()
    columns: dict[int, Any] = {}
    for values, indices in blocks:
        rows = values if isinstance(values, np.ndarray) and values.ndim == 2 else [values]
        columns.update(zip(np.arange(len(names))[indices].tolist(), rows, strict=True))
    return make_frame([(name, columns[column_index]) for column_index, name in enumerate(names)], index.levels)


def make_frame(columns: list[tuple[Any, Any]], levels: list[tuple[Any, Any]]) -> Frame:
    """Return a frame of some columns and the levels of their index.

    As in pandas, NaN is a missing value. A named level becomes a column too, unless a column has its name.
    """
    columns = [
        (name, pa.array(values, from_pandas=True) if _is_float_column(values) else values) for name, values in columns
    ]
    taken = {None, *(name for name, _ in columns)}
    return Frame([*(level for level in levels if level[0] not in taken), *columns])


def _is_float_column(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype in (np.float32, np.float64)


def _series(stored: Stored) -> Any:
    [(values, _)], _ = _first_field(stored.state, "_mgr", "_data")
    return values


def unread_levels(stored: Any) -> list[Any]:
    """Return the values of each level of a stored DataFrame's or Series' index that does not become a column."""
    build = getattr(type(stored), "build", None)
    if build not in (_frame, _series):
        return []
    _, (*header, index) = _first_field(stored.state, "_mgr", "_data")
    taken = {None, *header[0].labels()} if header else None
    return [values for name, values in index.levels if taken is None or name in taken]


def _timestamp(value: int, _frequency: Any = None, _zone: Any = None, unit: int = 10) -> datetime.datetime:
    return datetime.datetime(1970, 1, 1) + _timedelta(value, unit)


def _timedelta(value: int, unit: int = 10) -> datetime.timedelta:
    """Return `value` units as a duration. `unit` is NumPy's code: 7 for seconds, up to 10 for nanoseconds."""
    return datetime.timedelta(microseconds=value * 10**9 // {7: 10**3, 8: 10**6, 9: 10**9, 10: 10**12}[unit])


_BLOCK, _INERT = stand_in(), stand_in()


class _Partial(Stored):
    """A stand-in for `functools.partial`, through which pandas 1.3 makes its blocks. It allows nothing else."""

    def __call__(self, *arguments: Any) -> Stored:
        return _BLOCK(*arguments)

    def __new__(cls, function: Any) -> Any:
        if function is not _BLOCK:
            raise Refused("functools.partial")
        return super().__new__(cls)


_NEW_INDEX = stand_in(lambda stored: _index(*stored.arguments))
_NOTHING = Function(lambda *_: None)
_WIDTHS = (8, 16, 32, 64)
_DATE_OFFSETS = (
    "Nano Micro Milli Second Minute Hour Day BusinessDay BusinessHour Week MonthBegin MonthEnd BusinessMonthBegin "
    "BusinessMonthEnd QuarterBegin QuarterEnd YearBegin YearEnd"
)
_PANDAS: list[tuple[str, str, Any]] = [
    ("core.frame", "DataFrame", stand_in(_frame)),
    ("core.series", "Series", stand_in(_series)),
    ("core.internals.managers", "BlockManager SingleBlockManager", stand_in(_manager)),
    ("core.internals", "BlockManager SingleBlockManager", stand_in(_manager)),
    ("_libs.internals", "_unpickle_block", _BLOCK),
    ("core.internals.blocks", "new_block", _BLOCK),
    ("core.indexes.base", "_new_Index", _NEW_INDEX),
    ("core.indexes.datetimes", "_new_DatetimeIndex", _NEW_INDEX),
    ("core.indexes.base", "Index", _INERT),
    ("core.indexes.range", "RangeIndex", _INERT),
    ("core.indexes.multi", "MultiIndex", _INERT),
    ("core.indexes.category", "CategoricalIndex", _INERT),
    ("core.indexes.datetimes", "DatetimeIndex", _INERT),
    ("core.indexes.timedeltas", "TimedeltaIndex", _INERT),
    ("core.indexes.numeric", "Int64Index UInt64Index Float64Index", _INERT),
    ("_libs.arrays", "__pyx_unpickle_NDArrayBacked", Function(instance_of)),
    ("core.arrays.categorical", "Categorical", stand_in(_categorical)),
    ("core.arrays.datetimes", "DatetimeArray", stand_in(_numpy_backed)),
    ("core.arrays.timedeltas", "TimedeltaArray", stand_in(_numpy_backed)),
    ("core.arrays.string_", "StringArray StringArrayNumpySemantics", stand_in(_numpy_backed)),
    ("core.arrays.string_arrow", "ArrowStringArray ArrowStringArrayNumpySemantics", stand_in(_arrow_backed)),
    ("core.arrays.arrow.array", "ArrowExtensionArray", stand_in(_arrow_backed)),
    ("core.arrays.integer", "IntegerArray", stand_in(_masked)),
    ("core.arrays.floating", "FloatingArray", stand_in(_masked)),
    ("core.arrays.boolean", "BooleanArray", stand_in(_masked)),
    ("core.arrays.integer", " ".join(f"{sign}Int{bits}Dtype" for sign in ("", "U") for bits in _WIDTHS), _INERT),
    ("core.arrays.floating", "Float32Dtype Float64Dtype", _INERT),
    ("core.arrays.boolean", "BooleanDtype", _INERT),
    ("core.arrays.string_", "StringDtype", _INERT),
    ("core.arrays.arrow.dtype", "ArrowDtype", _INERT),
    ("core.dtypes.dtypes", "CategoricalDtype DatetimeTZDtype ArrowDtype", _INERT),
    ("_libs.tslibs.offsets", _DATE_OFFSETS, _INERT),
    ("_libs.tslibs.timestamps", "_unpickle_timestamp Timestamp", Function(_timestamp)),
    ("_libs.tslibs.timedeltas", "_timedelta_unpickle Timedelta", Function(_timedelta)),
    ("_libs.tslibs.nattype", "__nat_unpickle _nat_unpickle", _NOTHING),
    ("_libs.missing", "NA", None),
]
_ARROW = {
    "_restore_array": _arrow_array,
    "chunked_array": lambda chunks, kind: pa.chunked_array(chunks, kind).combine_chunks(),
    "py_buffer": lambda data: bytes(memoryview(data)),
    **{name: getattr(pa, name) for name in ("type_for_alias", "timestamp", "decimal128", "field")},
    **{name: getattr(pa, name) for name in ("list_", "large_list", "struct")},
}
FRAMES: dict[str, Any] = {
    # pandas 3 names its public classes by the package that exports them.
    **{
        f"{package}.{name}": stand
        for module, names, stand in _PANDAS
        for name in names.split()
        for package in (f"pandas.{module}", "pandas", "pandas.arrays")
    },
    **{f"pyarrow.lib.{name}": Function(function) for name, function in _ARROW.items()},
    "functools.partial": _Partial,
}
"""The allowed globals for pandas and Arrow data, with their stand-ins."""
