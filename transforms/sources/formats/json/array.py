"""The `json` format: a streamed array of objects, at the top of the file or under one key."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError, excerpt, unknown
from recordmill.schemas.output import Limits
from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.intrinsics import load8
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, kernel
from recordmill.transforms.kernels.json_scanner import (
    BACKSLASH,
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COMMA,
    OPEN_ARRAY,
    OPEN_OBJECT,
    QUOTE,
)
from recordmill.transforms.kernels.spans import Spans, as_bytes, count_between, count_byte, find_either
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.sources.formats.json.objects import too_deep_message
from recordmill.transforms.sources.formats.json.rows import Texts, json_rows, widen_json
from recordmill.transforms.sources.formats.text_file import TextFile, open_text
from recordmill.transforms.sources.input_files import ByteRange, InputFile
from recordmill.transforms.sources.reader import ColumnTypes, Reader, ReadPlan, Rows
from recordmill.transforms.sources.widening import WideningResult

_PEEK_BYTES = 64 << 20
"""How many bytes `peek` searches for the key `at`."""
_KEY_BYTES = 64 << 10
_NON_SPACE = re.compile(rb"[^ \t\r\n]")
_KEY = re.compile(rb'("(?:[^"\\]|\\.)*+")\s*:')
_JSONL_ADVICE = "for one object a line, use `format: jsonl`"


class _PeekLimitReached(Exception):
    """The cursor has passed its `max_bytes`."""


class JsonArrayReader(Reader):
    """The reader of `json`. One worker reads each file."""

    schemaless = True
    ignores_case = True

    def peek(self, file: InputFile) -> Rows | ColumnTypes | None:
        try:
            return next(json_rows(self._texts(file, _PEEK_BYTES), self.read_plan), None)
        except _PeekLimitReached:
            return {}

    def read_range(self, byte_range: ByteRange) -> Iterator[Rows]:
        return json_rows(self._texts(byte_range.file, None), self.read_plan)

    def widen(self, file: InputFile, read_plan: ReadPlan) -> Iterator[WideningResult]:
        return widen_json(self._texts(file, None), read_plan)

    def _texts(self, file: InputFile, max_bytes: int | None) -> Iterator[Texts]:
        """Yield the array's items in batches. `max_bytes` limits how far into the file to read."""
        # The whole file may be one line, so stop `TextFile` from extending its head to a line break.
        short_head = replace(self.read_plan, limits=Limits(max_line_size=1))
        with open_text(file.path, file.index, short_head) as text:
            cursor, key = _Cursor(text, self.read_plan, self.block_bytes, max_bytes), self.options.at
            opening = cursor.next_byte()
            if opening is None:
                return
            if opening == OPEN_OBJECT:
                self._find_key(cursor, key)
            elif opening != OPEN_ARRAY:
                raise cursor.error(f"expected a JSON array or object, found {cursor.upcoming_text()}")
            elif key is not None:
                raise cursor.error(f"the array is at the top of the file, not under {key!r}; leave out `at`")
            last = 0
            for texts, lines in cursor.items():
                # Positions must be unique, so items that share a line get the following line numbers.
                steps = np.arange(1, len(lines) + 1)
                lines = np.maximum.accumulate(np.maximum(lines - steps, last)) + steps
                last = int(lines[-1])
                yield texts, position_of(file.index) + lines
            if opening == OPEN_OBJECT and cursor.skip_value() == COMMA:
                for name in cursor.object_keys():
                    if name == key:
                        raise cursor.error(f"the key {key!r} appears twice")
            cursor.expect_end()

    def _find_key(self, cursor: "_Cursor", key: str | None) -> None:
        """Move the cursor from the top object's opening brace to the opening bracket of the array under `key`."""
        arrays: list[str] = []
        cursor.at += 1
        for name in cursor.object_keys():
            is_array = cursor.next_byte() == OPEN_ARRAY
            if name == key:
                if is_array:
                    return
                raise cursor.error(f"the key {key!r} must hold an array of rows, but holds {cursor.upcoming_text()}")
            if is_array and len(arrays) < 100:
                arrays.append(name)
        cursor.expect_end()
        if key is not None:
            raise InputError(
                f"{cursor.text.path}: `at` names no key that holds an array: {unknown('key', key, arrays)}"
            )
        choice = f"set `at` to the key that holds the rows ({', '.join(map(repr, arrays[:20]))}); " if arrays else ""
        raise InputError(f"{cursor.text.path} holds a JSON object, not an array; {choice}{_JSONL_ADVICE}")


class _Cursor:
    """An offset in a streamed JSON file. It tracks only strings and brackets, and buffers about one block."""

    def __init__(self, text: TextFile, read_plan: ReadPlan, size: int, max_bytes: int | None) -> None:
        self.text, self.read_plan, self.size, self.max_bytes = text, read_plan, size, max_bytes
        self.data, self.at = as_bytes(text.head), text.start
        self.line = 1
        """The line on which `data` starts."""
        self.bytes_dropped = 0

    def error(self, problem: str, at: int | None = None) -> InputError:
        line = self.line + count_byte(self.data[: self.at if at is None else at], self.text.newline)
        return InputError(f"{self.text.path}, line {line}: {problem}")

    def upcoming_text(self) -> str:
        return excerpt(self.data[self.at : self.at + 100].tobytes(), 24)

    def next_byte(self) -> int | None:
        """Skip whitespace and return the next byte without consuming it, or None at the end of the file."""
        while not (found := _NON_SPACE.search(self.data.data, self.at)):
            self.at = len(self.data)
            if not self._refill():
                return None
        self.at = found.start()
        return int(self.data[self.at])

    def expect_end(self) -> None:
        if self.next_byte() is not None:
            raise self.error(f"more text follows the first JSON value; {_JSONL_ADVICE}")

    def object_keys(self) -> Iterator[str]:
        """Yield each key of the current object, with the cursor before the key's value."""
        while self.next_byte() != CLOSE_OBJECT:
            while not (found := _KEY.match(self.data.data, self.at)):
                if len(self.data) - self.at > _KEY_BYTES or not self._refill():
                    raise self.error(f"the JSON is truncated or broken: expected a key, found {self.upcoming_text()}")
            try:
                name = json.loads(found[1])
            except ValueError:
                raise self.error(f"the JSON is broken: the key {excerpt(found[1])} is no valid string") from None
            self.at = found.end()
            yield name
            if self.skip_value() != COMMA:
                return
        self.at += 1

    def skip_value(self) -> int:
        """Move past the next comma or closing bracket of this level, and return it."""
        state, marks = np.zeros(3, np.int64), empty(1)
        while not self._scan_marks(self.at, len(self.data), state, marks):
            self.at = len(self.data)
            if not self._refill():
                raise self.error("the JSON is truncated: a quote or bracket never closes")
        self.at = int(marks[0]) + 1
        return int(self.data[self.at - 1])

    def items(self) -> Iterator[tuple[Spans, Indices]]:
        """Yield the texts of an array's items in batches, with the lines that they start on.

        The cursor moves from the array's opening bracket to just after its end.
        """
        self.at += 1
        state, scanned, closed = np.zeros(3, np.int64), 0, False
        while not closed:
            start = self.at + scanned
            end = min(start + self.size, len(self.data))
            marks = empty(count_byte(self.data[start:end], COMMA) + 1)

            if count := self._scan_marks(start, end, state, marks):
                closed = self.data[marks[count - 1]] != COMMA
                if closed and self.data[marks[count - 1]] != CLOSE_ARRAY:
                    raise self.error("the JSON is broken: its brackets do not match", marks[count - 1])
                bounds, lines = empty(2 * count), empty(count)
                _trim(self.data, self.at, marks[:count], self.text.newline, bounds, lines)
                texts = Spans(self.data, bounds[::2], bounds[1::2])
                lines += self.line + count_byte(self.data[: self.at], self.text.newline)
                self.at = int(marks[count - 1]) + 1
                if (filled := texts.ends > texts.starts).any():
                    yield texts[filled], lines[filled]
            scanned = end - self.at
            if not closed and scanned > self.read_plan.limits.max_line_size:
                self.next_byte()
                limit = format_size(self.read_plan.limits.max_line_size)
                raise self.error(f"this item does not end within the limit of {limit} (limits.max_line_size)")
            if not closed and end == len(self.data) and not self._refill():
                self.next_byte()
                raise self.error("the JSON is truncated or broken: a quote or bracket never closes from here on")

    def _scan_marks(self, start: int, end: int, state: Indices, marks: Indices) -> int:
        count = _find_marks(self.data[:end], start, self.read_plan.limits.max_nesting, state, marks)
        if count < 0:
            raise self.error(too_deep_message(self.read_plan), marks[0])
        return count

    def _refill(self) -> bool:
        """Drop the bytes before the cursor and read more. Return False at the end of the file."""
        more = self.text.stream.read(max(self.size, len(self.data) - self.at))
        if more:
            self.bytes_dropped += self.at
            if self.max_bytes is not None and self.bytes_dropped > self.max_bytes:
                raise _PeekLimitReached
            self.line += count_byte(self.data[: self.at], self.text.newline)
            self.data, self.at = np.concatenate([self.data[self.at :], as_bytes(more)]), 0
        return bool(more)


@kernel
def _find_marks(data: Bytes, at: int, max_depth: int, state: OutInts, marks: OutInts) -> int:
    """Fill `marks` with the offsets of one level's commas and closing bracket, until it is full.

    Return how many were found, or -1 if the nesting is too deep. Between calls, `state` carries the depth, whether a
    string is open, and whether an escape is open.
    """
    depth, quoted, end, count = state[0], state[1], len(data), 0
    at += state[2]
    while at < end and count < len(marks) and depth >= 0:
        if quoted:
            at = find_either(data, at, end, QUOTE, BACKSLASH)
            if at < end:
                quoted = load8(data, at) == BACKSLASH
                at += 1 + quoted
            continue
        byte = load8(data, at)
        quoted = byte == QUOTE
        depth += (byte | 0x20 == OPEN_OBJECT) - (byte | 0x20 == CLOSE_OBJECT)
        if depth > max_depth:
            marks[0] = at
            return -1
        if depth < 0 or (depth == 0 and byte == COMMA):
            marks[count] = at
            count += 1
        at += 1
    state[0], state[1], state[2] = depth, quoted, at > end
    return count


@kernel
def _trim(data: Bytes, at: int, marks: Ints, newline: int, bounds: OutInts, lines: OutInts) -> None:
    """Fill `bounds` with the start and end of the trimmed text before each mark.

    Fill `lines` with the number of line breaks from `at` to the start of each text.
    """
    line = 0
    for index in range(len(marks)):
        start, end = at, marks[index]
        while start < end and load8(data, start) <= 0x20:
            start += 1
        while start < end and load8(data, end - 1) <= 0x20:
            end -= 1
        bounds[2 * index], bounds[2 * index + 1] = start, end
        lines[index] = line + count_between(data, at, start, newline)
        line += count_between(data, at, marks[index], newline)
        at = marks[index] + 1
