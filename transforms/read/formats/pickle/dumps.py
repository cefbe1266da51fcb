"""This module turns the dumps of a pickle into columns.

The work holds the GIL, so it runs in a helper process and returns only plain data.
"""

import gc
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar

from recordmill.schemas.errors import InputError, excerpt
from recordmill.transforms.read.formats.pickle.frames import FRAMES, Frame
from recordmill.transforms.read.formats.pickle.safe import PLAIN, Refused, SafeUnpickler
from recordmill.transforms.read.formats.pickle.tables import (
    Column,
    describe,
    is_column,
    named_columns,
    to_column,
    unwrapped,
)
from recordmill.transforms.read.formats.pickle.values import Converter, TooLarge
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.usage import Usage
from recordmill.transforms.storage.streams import open_input

R = TypeVar("R")
Loaded = Iterator[tuple[Any, Converter]]

_ALLOWED = PLAIN | FRAMES


class _OffsetStream(io.RawIOBase):
    """This stream can tell its offset even if it is compressed."""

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
        yield io.BufferedReader(_OffsetStream(stream, offset), 1 << 16)


class _Python2Unpickler(pickle._Unpickler):
    """This unpickler reads Python 2's `str` as text if it is ASCII, and else as bytes.

    Attribute names must be text and an array's data bytes, but Python 2 stored both as `str`.
    """

    def _decode_string(self, value: bytes) -> str | bytes:
        return value.decode() if value.isascii() else value


class Dumps:
    """This reads the dumps of a file from the one at `offset` on. `before` counts the earlier ones."""

    def __init__(self, path: str, offset: int, before: int, read_plan: ReadPlan) -> None:
        self.path, self.offset, self.before, self.read_plan = path, offset, before, read_plan
        self.usage, self.done = Usage(read_plan), before

    def parallel(self) -> tuple[list[Column], int]:
        """Return the columns of the next dump, where the spec names them, and the offset of its end."""
        return self._attempt(self._parallel)

    def tables(self, size: int) -> tuple[list[dict[str, Column]], int | None]:
        """Return the columns of each dump in about `size` bytes, and the offset of the next dump or None."""
        return self._attempt(partial(self._tables, size))

    def count(self) -> int:
        """Return the number of dumps in the whole file."""
        return self._attempt(lambda loaded, _: self.before + sum(1 for _ in loaded))

    def _attempt(self, work: Callable[[Loaded, io.BufferedReader], R]) -> R:
        """Return the result of `work` with the first unpickler that can read the dumps.

        Even a trusted file goes to the stand-ins first, since they read more versions of pandas than pandas does.
        """
        try:
            return self._run(work, lambda stream: SafeUnpickler(stream, _ALLOWED))
        except InputError:
            if not self.read_plan.options.trusted:
                raise
        try:
            return self._run(work, pickle.Unpickler)
        except InputError as error:
            if not isinstance(error.__context__, UnicodeDecodeError):
                raise
        return self._run(work, _Python2Unpickler)

    def _run(self, work: Callable[[Loaded, io.BufferedReader], R], unpickler: Callable[..., Any]) -> R:
        def loaded() -> Loaded:
            while stream.peek(1):
                start, dump = stream.tell(), unwrapped(unpickler(stream).load())
                most_items = (1 << 24) + 256 * (stream.tell() - start)
                yield dump, Converter(self.usage, most_items, unpickler is _Python2Unpickler)
                self.done += 1

        self.done = self.before
        with open_at(self.path, self.offset) as stream, self._explain_errors(), _without_garbage_collection():
            return work(loaded(), stream)

    @property
    def _place(self) -> str:
        return f"{self.path}: dump {self.done + 1}"

    def _parallel(self, loaded: Loaded, stream: io.BufferedReader) -> tuple[list[Column], int]:
        names = self.read_plan.options.columns
        dump, converter = next(loaded)
        if isinstance(dump, Frame | Mapping):
            raise InputError(f"{self._place} is {describe(dump)}, which names its own columns; leave out `columns`")
        if not is_column(dump):
            raise InputError(f"{self._place} is {describe(dump)}, but a column must be a list or an array")
        items = [dump] if self.before or stream.peek(1) else self._columns_of_only_dump(dump, len(names))
        return [to_column(converter, *pair) for pair in zip(names[self.before :], items, strict=False)], stream.tell()

    def _columns_of_only_dump(self, dump: Any, count: int) -> list[Any]:
        """Return the columns in a file's only dump.

        A list of tuples holds rows, and a tuple of single values is one column.
        """
        listed = isinstance(dump, list) and len(dump) == count > 1 and not any(type(item) is tuple for item in dump)
        if not (listed or (isinstance(dump, tuple) and (count > 1 or len(dump) == 1))):
            return [dump]
        if len(dump) != count:
            raise InputError(f"{self.path} holds a tuple of {len(dump)} items, but `columns` names {count}")
        items = [unwrapped(item) for item in dump]
        return items if all(map(is_column, items)) else [dump]

    def _tables(
        self, size: int, loaded: Loaded, stream: io.BufferedReader
    ) -> tuple[list[dict[str, Column]], int | None]:
        tables = []
        for dump, converter in loaded:
            columns = named_columns(dump, self.usage, self._place)
            tables.append({name: to_column(converter, name, values) for name, values in columns.items()})
            if stream.tell() - self.offset >= size and stream.peek(1):
                return tables, stream.tell()
        return tables, None

    @contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn a failure in the block into an `InputError` that explains it.

        A damaged pickle can make the unpickler, or whatever it calls, raise any error.
        """
        path = self.path
        try:
            yield
        except Refused as error:
            raise InputError(
                f"{path}: the pickle asks for {excerpt(str(error), 200)}, which is not among the plain, NumPy and "
                "pandas types that are read safely; to run the file's code, if you trust it, set `trusted: true`"
            ) from None
        except TooLarge as error:
            raise InputError(f"{path}: the values of dump {self.done + 1} {error}") from None
        except (InputError, OSError):
            raise
        except Exception as error:
            after = f" after {self.done} whole dump{'s' * (self.done > 1)}" if self.done else ""
            if isinstance(error, EOFError) or "truncated" in str(error):
                raise InputError(f"{path}: the pickle is truncated{after}") from None
            cause = f"{type(error).__name__}: {excerpt(error, 200)}"
            if isinstance(error, ImportError) or "Can't get attribute" in cause:
                raise InputError(f"{path}: the pickle needs code that cannot be imported here ({cause})") from None
            raise InputError(f"{path} cannot be read as a pickle{after}; it may be damaged ({cause})") from None


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause the cycle collector, which would walk the millions of new lists again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
