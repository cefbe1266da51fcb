"""Conversion of a pickle's dumps into columns.

Unpickling holds the GIL, so this runs in a helper process and returns only plain data.
"""

import gc
import io
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

import numpy as np

from recordmill.schemas.errors import InputError, excerpt, unknown
from recordmill.transforms.sources.formats.pickle.frames import FRAMES, Frame
from recordmill.transforms.sources.formats.pickle.safe import (
    PLAIN,
    Disallowed,
    OtherFormat,
    Refused,
    SafeUnpickler,
    check_head,
    explain_refusal,
)
from recordmill.transforms.sources.formats.pickle.tables import (
    AT_ADVICE,
    Column,
    describe,
    extract_table,
    is_column,
    to_column,
    unwrap,
    unwrap_or_none,
)
from recordmill.transforms.sources.formats.pickle.values import Converter, TooLarge, column_name
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.usage import Usage
from recordmill.transforms.storage.streams import open_input

R = TypeVar("R")
Loaded = Iterator[tuple[Any, Converter]]
"""The unpickled dumps of a file, each with a converter for its values."""

_ALLOWED = PLAIN | FRAMES
Path = Sequence[int | str]


class _OffsetStream(io.RawIOBase):
    """A stream that starts at an offset and supports `tell`, even if it is compressed."""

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
    """Open a file at an offset into its decompressed content."""
    with open_input(path) as stream:
        yield io.BufferedReader(_OffsetStream(stream, offset), 1 << 16)


class _Python2Unpickler(pickle._Unpickler):
    """An unpickler that reads Python 2's `str` as text if it is ASCII, and otherwise as bytes.

    Attribute names must be text and an array's data must be bytes, but Python 2 stored both as `str`.
    """

    def _decode_string(self, value: bytes) -> str | bytes:
        return value.decode() if value.isascii() else value


class Dumps:
    """The dumps of a file, starting with the one at `offset`. `before` is the number of earlier dumps."""

    def __init__(self, path: str, offset: int, before: int, read_plan: ReadPlan) -> None:
        self.path, self.offset, self.before, self.read_plan = path, offset, before, read_plan
        self.usage, self.dumps_read = Usage(read_plan), before
        self._at = parse_at(read_plan.options.at)
        self._disallowed: dict[str, type[Disallowed]] = {}
        """The disallowed globals that the current dump refers to."""

    def next_columns(self) -> tuple[list[Column], int]:
        """For a source with `columns`: return the columns in the next dump, and the offset of its end."""
        return self.examine(self._next_columns)

    def selected_columns(self) -> list[Column]:
        """For a source with `columns` and `at`: return the columns that `at` leads to."""
        return self.examine(self._selected_columns)

    def tables(self, size: int) -> tuple[list[dict[str, Column]], int | None]:
        """Return the columns of each dump in the next `size` bytes or so, and the offset of the next dump or None."""
        return self.examine(partial(self._tables, size))

    def count(self) -> int:
        """Return the number of dumps in the whole file."""
        return self.examine(lambda loaded, _: self.before + sum(1 for _ in loaded))

    def examine(self, work: Callable[[Loaded, io.BufferedReader], R]) -> R:
        """Call `work` with the dumps and their stream, using the first unpickler that can read them.

        Even a trusted file is tried with the safe unpickler first, since that reads more pandas versions than pandas
        does.
        """
        try:
            return self._with_any_unpickler(work)
        except OtherFormat as error:
            raise InputError(f"{self.path} {error}") from None

    def _with_any_unpickler(self, work: Callable[[Loaded, io.BufferedReader], R]) -> R:
        if not self.read_plan.options.trusted:
            return self._run(work, lambda stream: SafeUnpickler(stream, _ALLOWED, self._disallowed))
        with suppress(InputError):
            return self._run(work, lambda stream: SafeUnpickler(stream, _ALLOWED))
        try:
            return self._run(work, pickle.Unpickler)
        except InputError as error:
            if not isinstance(error.__context__, UnicodeDecodeError):
                raise
        return self._run(work, _Python2Unpickler)

    def _run(self, work: Callable[[Loaded, io.BufferedReader], R], unpickler: Callable[..., Any]) -> R:
        """Call `work` with the dumps as one kind of unpickler loads them."""

        def loaded() -> Loaded:
            while stream.peek(1):
                self._disallowed.clear()
                start, dump = stream.tell(), unpickler(stream).load()
                max_items = (1 << 24) + 256 * (stream.tell() - start)
                yield dump, Converter(self.usage, max_items, unpickler is _Python2Unpickler)
                self.dumps_read += 1

        self.dumps_read = self.before
        with open_at(self.path, self.offset) as stream, self._explain_errors(), _without_garbage_collection():
            if not self.offset:
                check_head(stream.peek(1))
            return work(loaded(), stream)

    @property
    def _where(self) -> str:
        return f"{self.path}: dump {self.dumps_read + 1}"

    @property
    def _selects_one_dump(self) -> bool:
        return bool(self._at) and isinstance(self._at[0], int)

    def _select(self, loaded: Loaded, stream: io.BufferedReader) -> Iterator[tuple[Any, Converter, str]]:
        """Yield the data that `at` selects in each dump, and its name for messages. A leading index picks a dump."""
        if not self._selects_one_dump:
            for dump, converter in loaded:
                value, where = _follow_path(unwrap(dump), self._at, self._where)
                yield value, converter, where
            return
        index = int(self._at[0])
        for dump, converter in loaded:
            is_item = not self.dumps_read and not stream.peek(1) and _can_select_item(unwrap_or_none(dump), index)
            if is_item or self.dumps_read == index:
                value, where = _follow_path(unwrap(dump), self._at if is_item else self._at[1:], self._where)
                yield value, converter, where
                return
        if self.dumps_read:
            dumps = f"{self.dumps_read} dump{'s' * (self.dumps_read > 1)}"
            raise InputError(f"{self.path} holds {dumps}, but `at` asks for dump {index}, counted from 0")

    def _next_columns(self, loaded: Loaded, stream: io.BufferedReader) -> tuple[list[Column], int]:
        names = self.read_plan.options.columns
        dump, converter = next(loaded)
        dump = _as_column(unwrap(dump), self._where)
        items = [dump] if self.before or stream.peek(1) else self._columns_of_only_dump(dump, len(names))
        return [to_column(converter, *pair) for pair in zip(names[self.before :], items, strict=False)], stream.tell()

    def _selected_columns(self, loaded: Loaded, stream: io.BufferedReader) -> list[Column]:
        names = self.read_plan.options.columns
        found = [(_as_column(value, where), converter) for value, converter, where in self._select(loaded, stream)]
        if len(found) == 1:
            found = [(item, found[0][1]) for item in self._columns_of_only_dump(found[0][0], len(names))]
        if found and len(found) != len(names):
            columns = f"{len(found)} column{'s' * (len(found) > 1)}"
            raise InputError(f"{self.path}: `at` leads to {columns}, but `columns` names {len(names)}")
        return [to_column(converter, name, item) for name, (item, converter) in zip(names, found, strict=False)]

    def _columns_of_only_dump(self, dump: Any, count: int) -> list[Any]:
        """Return the columns in a file's only dump.

        A list of tuples holds rows, and a tuple of single values is one column.
        """
        listed = isinstance(dump, list) and len(dump) == count > 1 and not any(type(item) is tuple for item in dump)
        if not (listed or (isinstance(dump, tuple) and (count > 1 or len(dump) == 1))):
            return [dump]
        if len(dump) != count:
            raise InputError(
                f"{self.path} holds a tuple of {len(dump)} items, but `columns` names {count}; {AT_ADVICE}"
            )
        items = [unwrap(item) for item in dump]
        return items if all(map(is_column, items)) else [dump]

    def _tables(
        self, size: int, loaded: Loaded, stream: io.BufferedReader
    ) -> tuple[list[dict[str, Column]], int | None]:
        tables = []
        for value, converter, where in self._select(loaded, stream):
            tables.append(extract_table(value, converter, where))
            if not self._selects_one_dump and stream.tell() - self.offset >= size and stream.peek(1):
                return tables, stream.tell()
        return tables, None

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn any error in the block into an `InputError` that explains it.

        A damaged pickle can make the unpickler, or whatever it calls, raise any exception.
        """
        path = self.path
        try:
            yield
        except Refused as error:
            raise InputError(f"{path}: {explain_refusal(str(error))}") from None
        except TooLarge as error:
            raise InputError(f"{path}: the values of dump {self.dumps_read + 1} {error}") from None
        except (InputError, OtherFormat, OSError):
            raise
        except Exception as error:
            after = f" after {self.dumps_read} whole dump{'s' * (self.dumps_read > 1)}" if self.dumps_read else ""
            if isinstance(error, EOFError) or "truncated" in str(error):
                raise InputError(f"{path}: the pickle is truncated{after}") from None
            if self._disallowed:  # An allowed callable failed on the stand-in of a disallowed one.
                raise InputError(f"{path}: {explain_refusal(next(iter(self._disallowed)))}") from None
            cause = f"{type(error).__name__}: {excerpt(error, 200)}"
            if isinstance(error, ImportError) or "Can't get attribute" in cause:
                raise InputError(f"{path}: the pickle needs code that cannot be imported here ({cause})") from None
            raise InputError(f"{path} cannot be read as a pickle{after}; it may be damaged ({cause})") from None


def _as_column(value: Any, where: str) -> Any:
    """Return the value if it can be a column for `columns` to name, or raise `InputError`."""
    if isinstance(value, Frame | Mapping):
        raise InputError(
            f"{where} is {describe(value)}, which names its own columns; leave out `columns`, or, {AT_ADVICE}"
        )
    if not is_column(value):
        raise InputError(f"{where} is {describe(value)}, but a column must be a list or an array; {AT_ADVICE}")
    return value


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would repeatedly walk the millions of new lists."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def parse_at(at: int | str | Path | None) -> Path:
    """Return the source's `at` as a sequence of indices and keys."""
    if at is None:
        return ()
    return (at,) if isinstance(at, int | str) else tuple(at)


def _can_select_item(value: Any, index: int) -> bool:
    """Return whether an index can select an item of a file's only dump, rather than the dump itself."""
    return _is_sequence(value) or (isinstance(value, Mapping) and index in value)


def _follow_path(value: Any, path: Path, where: str) -> tuple[Any, str]:
    """Return the value that a path leads to from an unwrapped value, and its name for messages."""
    for step in path:
        if isinstance(value, Mapping):
            value = _value_of_key(value, step, where)
        elif isinstance(step, str) or not _is_sequence(value):
            raise InputError(f"{where} is {describe(value)}, so `at` finds no {step!r} in it")
        elif step >= len(value):
            raise InputError(f"{where} has {len(value)} items, which count from 0, so `at` finds no item {step}")
        else:
            value = value[step]
        value, where = unwrap(value), f"{where}[{step!r}]"
    return value, where


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object)


def _value_of_key(mapping: Mapping[Any, Any], step: int | str, where: str) -> Any:
    if step in mapping:
        return mapping[step]
    named = {column_name(key): value for key, value in mapping.items()}
    if str(step) not in named:
        raise InputError(f"{where}: `at` names an {unknown('key', str(step), list(named)[:1000])}")
    return named[str(step)]
