"""This module turns the dumps of a pickle into columns.

The work holds the GIL, so it runs in a helper process and returns only plain data.
"""

import gc
import io
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, TypeVar

from recordmill.schemas.errors import InputError, excerpt
from recordmill.transforms.sources.formats.pickle.foreign import OtherFormat, check_head, explain_refusal
from recordmill.transforms.sources.formats.pickle.frames import FRAMES, Frame
from recordmill.transforms.sources.formats.pickle.picking import follow, has_item, path_of
from recordmill.transforms.sources.formats.pickle.safe import PLAIN, Foreign, Refused, SafeUnpickler
from recordmill.transforms.sources.formats.pickle.tables import (
    PICK_IT,
    Column,
    describe,
    is_column,
    table_of,
    to_column,
    unwrapped,
    unwrapped_or_none,
)
from recordmill.transforms.sources.formats.pickle.values import Converter, TooLarge
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.sources.usage import Usage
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
        self._at = path_of(read_plan.options.at)
        self._foreign: dict[str, type[Foreign]] = {}
        """The globals that the dump in hand asks for, and that are not allowed."""

    def parallel(self) -> tuple[list[Column], int]:
        """Return the columns of the next dump, where the spec names them, and the offset of its end."""
        return self.examine(self._parallel)

    def parallel_at(self) -> list[Column]:
        """Return the columns that `at` leads to, where the spec names them."""
        return self.examine(self._parallel_at)

    def tables(self, size: int) -> tuple[list[dict[str, Column]], int | None]:
        """Return the columns of each dump in about `size` bytes, and the offset of the next dump or None."""
        return self.examine(partial(self._tables, size))

    def count(self) -> int:
        """Return the number of dumps in the whole file."""
        return self.examine(lambda loaded, _: self.before + sum(1 for _ in loaded))

    def examine(self, work: Callable[[Loaded, io.BufferedReader], R]) -> R:
        """Return what `work` makes of the dumps and their stream, with the first unpickler that can read them.

        Even a trusted file goes to the stand-ins first, since they read more versions of pandas than pandas does.
        """
        try:
            return self._with_any_unpickler(work)
        except OtherFormat as error:
            raise InputError(f"{self.path} {error}") from None

    def _with_any_unpickler(self, work: Callable[[Loaded, io.BufferedReader], R]) -> R:
        if not self.read_plan.options.trusted:
            return self._run(work, lambda stream: SafeUnpickler(stream, _ALLOWED, self._foreign))
        with suppress(InputError):
            return self._run(work, lambda stream: SafeUnpickler(stream, _ALLOWED))
        try:
            return self._run(work, pickle.Unpickler)
        except InputError as error:
            if not isinstance(error.__context__, UnicodeDecodeError):
                raise
        return self._run(work, _Python2Unpickler)

    def _run(self, work: Callable[[Loaded, io.BufferedReader], R], unpickler: Callable[..., Any]) -> R:
        def loaded() -> Loaded:
            while stream.peek(1):
                self._foreign.clear()
                start, dump = stream.tell(), unpickler(stream).load()
                most_items = (1 << 24) + 256 * (stream.tell() - start)
                yield dump, Converter(self.usage, most_items, unpickler is _Python2Unpickler)
                self.done += 1

        self.done = self.before
        with open_at(self.path, self.offset) as stream, self._explain_errors(), _without_garbage_collection():
            if not self.offset:
                check_head(stream.peek(1))
            return work(loaded(), stream)

    @property
    def _place(self) -> str:
        return f"{self.path}: dump {self.done + 1}"

    @property
    def _picks_one(self) -> bool:
        return bool(self._at) and isinstance(self._at[0], int)

    def _picked(self, loaded: Loaded, stream: io.BufferedReader) -> Iterator[tuple[Any, Converter, str]]:
        """Yield the data in each dump, with its name for messages. An index at the start of `at` picks only one."""
        if not self._picks_one:
            for dump, converter in loaded:
                value, place = follow(unwrapped(dump), self._at, self._place)
                yield value, converter, place
            return
        index = int(self._at[0])
        for dump, converter in loaded:
            is_item = not self.done and not stream.peek(1) and has_item(unwrapped_or_none(dump), index)
            if is_item or self.done == index:
                value, place = follow(unwrapped(dump), self._at if is_item else self._at[1:], self._place)
                yield value, converter, place
                return
        if self.done:
            dumps = f"{self.done} dump{'s' * (self.done > 1)}"
            raise InputError(f"{self.path} holds {dumps}, but `at` asks for dump {index}, counted from 0")

    def _parallel(self, loaded: Loaded, stream: io.BufferedReader) -> tuple[list[Column], int]:
        names = self.read_plan.options.columns
        dump, converter = next(loaded)
        dump = _as_column(unwrapped(dump), self._place)
        items = [dump] if self.before or stream.peek(1) else self._columns_of_only_dump(dump, len(names))
        return [to_column(converter, *pair) for pair in zip(names[self.before :], items, strict=False)], stream.tell()

    def _parallel_at(self, loaded: Loaded, stream: io.BufferedReader) -> list[Column]:
        names = self.read_plan.options.columns
        found = [(_as_column(value, place), converter) for value, converter, place in self._picked(loaded, stream)]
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
            raise InputError(f"{self.path} holds a tuple of {len(dump)} items, but `columns` names {count}; {PICK_IT}")
        items = [unwrapped(item) for item in dump]
        return items if all(map(is_column, items)) else [dump]

    def _tables(
        self, size: int, loaded: Loaded, stream: io.BufferedReader
    ) -> tuple[list[dict[str, Column]], int | None]:
        tables = []
        for value, converter, place in self._picked(loaded, stream):
            tables.append(table_of(value, converter, place))
            if not self._picks_one and stream.tell() - self.offset >= size and stream.peek(1):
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
            raise InputError(f"{path}: {explain_refusal(str(error))}") from None
        except TooLarge as error:
            raise InputError(f"{path}: the values of dump {self.done + 1} {error}") from None
        except (InputError, OtherFormat, OSError):
            raise
        except Exception as error:
            after = f" after {self.done} whole dump{'s' * (self.done > 1)}" if self.done else ""
            if isinstance(error, EOFError) or "truncated" in str(error):
                raise InputError(f"{path}: the pickle is truncated{after}") from None
            if self._foreign:  # Something that is allowed has failed on the stand-in for what is not.
                raise InputError(f"{path}: {explain_refusal(next(iter(self._foreign)))}") from None
            cause = f"{type(error).__name__}: {excerpt(error, 200)}"
            if isinstance(error, ImportError) or "Can't get attribute" in cause:
                raise InputError(f"{path}: the pickle needs code that cannot be imported here ({cause})") from None
            raise InputError(f"{path} cannot be read as a pickle{after}; it may be damaged ({cause})") from None


def _as_column(value: Any, place: str) -> Any:
    """Return a value that holds columns which the spec names, or raise the reason why it cannot."""
    if isinstance(value, Frame | Mapping):
        raise InputError(
            f"{place} is {describe(value)}, which names its own columns; leave out `columns`, or, {PICK_IT}"
        )
    if not is_column(value):
        raise InputError(f"{place} is {describe(value)}, but a column must be a list or an array; {PICK_IT}")
    return value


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
