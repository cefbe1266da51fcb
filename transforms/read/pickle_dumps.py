"""Dumps of a pickle as columns. This holds the GIL, so it runs in a helper process and returns only plain data."""

import io
import itertools
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices, row_sizes
from recordmill.transforms.read.pickle_frames import FRAMES, Frame, frame_of
from recordmill.transforms.read.pickle_safe import PLAIN, Refused, SafeUnpickler, resolve
from recordmill.transforms.read.pickle_values import Converter, TooLarge, name_of, simplify, whole
from recordmill.transforms.read.reader import Reading
from recordmill.transforms.read.streams import open_input
from recordmill.transforms.read.tables import at_least, floor_of
from recordmill.transforms.read.usage import Usage

_ALLOWED = PLAIN | FRAMES
_NAME_THEM = "for parallel columns, name them in `columns`"


@dataclass(frozen=True)
class Column:
    array: pa.Array
    misfits: dict[int, tuple[Reason, str, Any]]
    """The rows whose values `array` lacks, each with the reason, the message and the value."""

    def __len__(self) -> int:
        return len(self.array)

    def sizes(self) -> Indices | int:
        return row_sizes(self.array)

    def rows(self, start: int, stop: int) -> pa.Array:
        return self.array[start:stop]


class _Counted(io.RawIOBase):
    """A stream that can tell its offset even if it is compressed."""

    def __init__(self, stream: BinaryIO, offset: int) -> None:
        self._stream, self._offset = stream, stream.seek(offset) if stream.seekable() else 0
        while self._offset < offset and (skipped := len(stream.read(min(offset - self._offset, 1 << 20)))):
            self._offset += skipped

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._offset += (size := self._stream.readinto(buffer))  # type: ignore[attr-defined]
        return size

    def tell(self) -> int:
        return self._offset


@contextmanager
def open_at(path: str, offset: int) -> Iterator[io.BufferedReader]:
    with open_input(path) as stream:
        yield io.BufferedReader(_Counted(stream, offset), 1 << 16)


def load_parallel(path: str, offset: int, reading: Reading, before: int) -> tuple[list[Column], int]:
    """The columns of the one dump at `offset`, which has `before` dumps before it, and the offset of its end."""
    names = reading.options.columns
    with open_at(path, offset) as stream, _explained(path, before):
        dump, converter = _load(stream, path, reading)
        alone = not before and not stream.peek(1)
        if isinstance(dump, Frame | Mapping):
            raise InputError(
                f"{path}: dump {before + 1} is {_describe(dump)}, which names its own columns; leave out `columns`"
            )
        items = [dump]
        if alone and (isinstance(dump, tuple) or (isinstance(dump, list) and len(dump) == len(names) > 1)):
            parts = [_unwrapped(item) for item in dump]
            # A list of tuples is one of rows, and a tuple of single values is one column.
            rows = isinstance(dump, list) and any(isinstance(part, tuple) for part in parts)
            if not rows and all(map(_is_column, parts)) and (len(names) > 1 or len(parts) == 1):
                items = parts
            if len(items) != len(names) > 1 and isinstance(dump, tuple) and items is parts:
                raise InputError(f"{path} holds a tuple of {len(dump)} items, but `columns` names {len(names)}")
        if not _is_column(items[0]):
            raise InputError(f"{path}: dump {before + 1} is {_describe(dump)}, but a column must be a list or an array")
        return [_column(converter, *pair) for pair in zip(names[before:], items, strict=False)], stream.tell()


def count_dumps(path: str, offset: int, reading: Reading, before: int) -> int:
    with open_at(path, offset) as stream:
        while stream.peek(1):
            with _explained(path, before):
                _load(stream, path, reading)
            before += 1
    return before


def load_tables(
    path: str, offset: int, reading: Reading, before: int, size: int
) -> tuple[list[dict[str, Column]], int | None]:
    """The columns of each dump in about `size` bytes from `offset`, and the offset of the next, if there is one."""
    tables: list[dict[str, Column]] = []
    with open_at(path, offset) as stream:
        while stream.peek(1):
            if stream.tell() - offset >= size:
                return tables, stream.tell()
            with _explained(path, before + len(tables)):
                dump, converter = _load(stream, path, reading)
                columns = _named_columns(dump, converter.usage, f"{path}: dump {before + len(tables) + 1}")
                tables.append({name: _column(converter, name, values) for name, values in columns.items()})
    return tables, None


def _load(stream: io.BufferedReader, path: str, reading: Reading) -> tuple[Any, Converter]:
    start, latin1 = stream.tell(), False
    if not reading.options.trusted:
        dump = SafeUnpickler(stream, _ALLOWED).load()
    else:
        dump, latin1 = _load_trusted(stream, path)
    return _unwrapped(dump), Converter(Usage(reading), (1 << 24) + 256 * (stream.tell() - start), latin1)


def _load_trusted(stream: io.BufferedReader, path: str) -> tuple[Any, bool]:
    """The dump, and whether it held bytes from Python 2, which NumPy can take only as Latin-1."""
    start = stream.tell()
    try:
        return pickle.load(stream), False
    except UnicodeDecodeError:
        with open_at(path, start) as again:
            dump = pickle.load(again, encoding="latin1")
            stream.read(max(again.tell() - stream.tell(), 0))
        return dump, True


@contextmanager
def _explained(path: str, before: int) -> Iterator[None]:
    """A damaged pickle can make the unpickler, or whatever it calls, raise any error."""
    try:
        yield
    except Refused as error:
        raise InputError(
            f"{path}: the pickle asks for {excerpt(str(error), 200)}, which is not plain data, NumPy or pandas; "
            "loading it would run code, so set `trusted: true` only if you trust where the file came from"
        ) from None
    except TooLarge as error:
        raise InputError(f"{path}: the values of dump {before + 1} {error}") from None
    except (InputError, OSError):
        raise
    except Exception as error:
        whole_dumps = f" after {before} whole dump{'s' * (before > 1)}" if before else ""
        if isinstance(error, EOFError) or "truncated" in str(error):
            raise InputError(f"{path}: the pickle is truncated{whole_dumps}") from None
        cause = f"{type(error).__name__}: {excerpt(error, 200)}"
        if isinstance(error, ImportError) or "Can't get attribute" in cause:
            raise InputError(f"{path}: the pickle needs code that cannot be imported here ({cause})") from None
        raise InputError(f"{path} cannot be read as a pickle{whole_dumps}; it may be damaged ({cause})") from None


def _unwrapped(value: Any) -> Any:
    """A dump or a column as a frame, a dict, a sequence or an array, where it is one."""
    value, pandas = resolve(value), sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        levels = [(name, _unwrapped(value.index.get_level_values(at))) for at, name in enumerate(value.index.names)]
        return frame_of([(name, _unwrapped(column)) for name, column in value.items()], levels)
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        if isinstance(value.dtype, np.dtype):
            return value.to_numpy()
        labels = value.dtype.categories if isinstance(value.dtype, pandas.CategoricalDtype) else value
        if isinstance(labels.dtype, pandas.IntervalDtype | pandas.PeriodDtype):
            return np.array([None if pandas.isna(item) else str(item) for item in value], object)
        return pa.array(value.array) if labels.dtype != object else value.to_numpy(object)
    return value if isinstance(value, Frame | pa.Array | tuple) else simplify(value)


def _is_column(value: Any) -> bool:
    return isinstance(value, list | tuple | range | np.ndarray | pa.Array | pa.ChunkedArray)


def _describe(value: Any) -> str:
    return "a DataFrame" if isinstance(value, Frame) else f"of type {type(value).__name__}"


def _named_columns(dump: Any, usage: Usage, place: str) -> dict[str, Any]:
    if isinstance(dump, Frame | Mapping):
        pairs = dump.columns if isinstance(dump, Frame) else dump.items()
        columns: dict[str, Any] = {}
        for key, values in pairs:
            if (name := name_of(key)) in columns and usage.column(name):
                raise InputError(f"{place} has two columns named {name!r}")
            columns[name] = _unwrapped(values)
        for name, values in columns.items():
            if not _is_column(values) and (usage.column(name) or not any(map(_is_column, columns.values()))):
                raise InputError(f"{place} is a dict, but its {name!r} is {_describe(values)}, not a list or an array")
        return {name: values for name, values in columns.items() if _is_column(values)}
    if isinstance(dump, np.ndarray) and dump.dtype.names:
        return {name: dump[name] for name in dump.dtype.names}
    rows = [row if type(row) is dict else simplify(row) for row in dump] if _is_column(dump) else [dump]
    dicts = [row for row in rows if isinstance(row, Mapping)]
    if 2 * len(dicts) < len(rows):
        raise InputError(
            f"{place} is {_describe(dump)}, not a DataFrame, a dict of columns or a list of dicts; {_NAME_THEM}"
        )
    keys = dict.fromkeys(itertools.chain.from_iterable(dicts))
    room = 256 + 8 * sum(map(len, dicts)) // max(len(dicts), 1)
    names = {key: name_of(key) for at, key in enumerate(keys) if at < room or usage.column(name_of(key))}
    filled = rows if len(dicts) == len(rows) else [row if isinstance(row, Mapping) else {} for row in rows]
    columns = {name: [row.get(key) for row in filled] for key, name in names.items()}
    if filled is not rows:
        columns[NOT_A_DICT] = rows
    return columns


NOT_A_DICT = "\0"
"""The name of a column of nulls whose misfits are the items of a list of dicts that are something else."""


def _column(converter: Converter, name: str, values: Any) -> Column:
    if name == NOT_A_DICT:
        strays = {row: whole(value) for row, value in enumerate(values) if not isinstance(value, Mapping)}
        misfits = {row: (Reason.WRONG_TYPE, f"expected a dict, found {excerpt(v)}", v) for row, v in strays.items()}
        return Column(pa.nulls(len(values)), misfits)
    usage = converter.usage
    floor = floor_of(usage.reading, name)
    array, faults = replace(converter, floor=floor).column(values)
    misfits = {
        row: (fault.reason, f"{name}: {fault.describe(row)}", whole(values[row]))
        for fault in reversed(faults)
        for row in fault.rows.tolist()
    }
    return Column(at_least(array, floor), misfits)
