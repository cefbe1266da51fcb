"""A fast path that reads a pickled list of numbers, or of lists of numbers, without making Python objects."""

import pickle
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, empty, list_array, number_array
from recordmill.transforms.kernels.intrinsics import load8, load16, load32, load64
from recordmill.transforms.kernels.jit import Bytes, OutInts, inline, kernel
from recordmill.transforms.kernels.spans import count_byte

_LIST, _MARK, _APPEND, _APPENDS, _STOP = pickle.EMPTY_LIST + pickle.MARK + pickle.APPEND + pickle.APPENDS + pickle.STOP
_INT1, _INT2, _INT4, _LONG, _FLOAT = pickle.BININT1 + pickle.BININT2 + pickle.BININT + pickle.LONG1 + pickle.BINFLOAT
_FRAME, _MEMOIZE, _PUT1, _PUT4 = pickle.FRAME + pickle.MEMOIZE + pickle.BINPUT + pickle.LONG_BINPUT
_START = re.compile(rb"\x80[\x02-\x05](?:\x95(.{8}))?(?=\](?:[](\x94]|q.|r.{4})*+[KMJ\x8aG])", re.DOTALL)
HEAD_BYTES = 4096
"""The number of leading bytes that `may_be_numbers` needs."""
_STRIDE = 1024
"""For a flat list, the distance between the numbers whose byte offsets are recorded."""


@dataclass(frozen=True)
class NumberDump:
    """A validated dump of numbers. Rows are decoded on demand, so that they are still in the CPU cache when used."""

    data: NDArray[np.uint8]
    end: int
    starts: Indices
    """The offset in `data` of each row of a nested list, or of every `_STRIDE`th number of a flat one."""
    offsets: Indices | None
    """For a nested list, the count of numbers before each row."""
    count: int
    floating: bool

    def __len__(self) -> int:
        return self.count if self.offsets is None else len(self.offsets) - 1

    def sizes(self) -> Indices | int:
        return 8 if self.offsets is None else 8 * np.diff(self.offsets) + 8

    def rows(self, start: int, stop: int) -> pa.Array:
        if self.offsets is None:
            return self._numbers(start // _STRIDE, stop - start + start % _STRIDE)[start % _STRIDE :]
        offsets = self.offsets[start : stop + 1] - self.offsets[start]
        return list_array(offsets, self._numbers(start, offsets[-1]))

    def _numbers(self, index: int, count: int) -> pa.Array:
        values = empty(count)
        _decode(self.data, self.starts[index], values)
        return number_array(values.view(">f8").astype(np.float64) if self.floating else values)


def may_be_numbers(head: bytes | memoryview) -> bool:
    return _START.match(head) is not None


def read_numbers(data: NDArray[np.uint8]) -> NumberDump | None:
    """Return the dump at the start of `data`, or None unless it is complete, plain, and all integers or all floats."""
    start = _START.match(data.data)
    if not start or int.from_bytes(start[1] or b"", "little") > len(data) - start.end():
        return None
    max_rows = count_byte(data, _LIST) + len(data) // _STRIDE + 1
    starts, offsets = empty(max_rows), empty(max_rows)
    end, rows, count, floats = _validate(data, start.end(), starts, offsets)
    if not end or not count or floats not in (0, count):
        return None
    offsets[rows] = count
    starts = starts[: rows or -(-count // _STRIDE)].copy()
    return NumberDump(data, end, starts, offsets[: rows + 1].copy() if rows else None, count, floats > 0)


@inline
def _opcode_size(data: Bytes, at: int) -> int:
    """Return the size of an opcode with its argument, for the opcodes that plain lists hold."""
    op = load8(data, at)
    if op == _INT4 or op == _PUT4:  # noqa: SIM109
        return 5
    if op == _FLOAT or op == _FRAME:  # noqa: SIM109
        return 9
    if op == _LONG:
        return 2 + (load8(data, at + 1) if at + 1 < len(data) else 0)
    return 3 if op == _INT2 else 2 if op == _INT1 or op == _PUT1 else 1  # noqa: SIM109


@kernel
def _validate(data: Bytes, at: int, starts: OutInts, offsets: OutInts) -> tuple[int, int, int, int]:
    """Validate a dump by simulating the unpickler's stack, starting at the outer list.

    Return the dump's end, or 0 if it is not plain, and its numbers of inner lists, numbers and floats. Above the outer
    list the stack holds, in order: perhaps a mark, `lists` lists, perhaps a mark, and `pending` numbers.
    """
    rows = count = floats = lists = pending = 0
    outer_mark = inner_mark = flat = False
    last, at = _LIST, at + 1
    while at < len(data):
        op, size = load8(data, at), _opcode_size(data, at)
        if at + size > len(data):
            break
        if op == _INT1 or op == _INT2 or op == _INT4 or op == _FLOAT or (op == _LONG and size <= 10):  # noqa: SIM109
            flat |= lists == 0
            if flat and count % _STRIDE == 0:
                starts[count // _STRIDE] = at
            floats += op == _FLOAT
            run, at = 1, at + size
            # BININT1 and BININT2 alternate unpredictably, so handle both without a branch.
            while not flat and at + 3 <= len(data) and not (load8(data, at) - _INT1) & ~2:
                run, at = run + 1, at + (load8(data, at) - _INT1 + 4 >> 1)
            count, pending, size = count + run, pending + run, 0
        elif op == _LIST and not (pending or inner_mark):
            starts[rows], offsets[rows] = at, count
            rows, lists = rows + 1, lists + 1
        elif op == _MARK and not (pending or inner_mark or (outer_mark and not lists)):
            inner_mark, outer_mark = lists > 0, outer_mark or lists == 0
        elif (op == _APPENDS and inner_mark) or (op == _APPEND and lists and pending == 1 and not inner_mark):
            inner_mark, pending = False, 0
        elif (op == _APPENDS and outer_mark and not (lists and pending)) or (
            op == _APPEND and lists + pending == 1 and not (inner_mark or outer_mark)
        ):
            outer_mark, lists, pending = False, 0, 0
        elif op == _STOP and not (lists or pending or outer_mark or (flat and rows)):
            return at + 1, rows, count, floats
        elif op == _FRAME:
            if not 0 <= load64(data, at + 1) <= len(data) - at - size:
                break
        elif last != _LIST or not (op == _MEMOIZE or op == _PUT1 or (op == _PUT4 and load32(data, at + 1) < at)):  # noqa: SIM109
            break
        last, at = op, at + size
    return 0, 0, 0, 0


@kernel
def _decode(data: Bytes, at: int, values: OutInts) -> None:
    """Fill `values` with the next numbers of a validated dump, with floats as their big-endian bytes.

    Reading a little past a number is safe, since it is never the last opcode.
    """
    index = 0
    while index < len(values):
        op = load8(data, at)
        if not (op - _INT1) & ~2:
            values[index] = load16(data, at + 1) & 0xFFFF >> 4 * (_INT2 - op)
            index, at = index + 1, at + (op - _INT1 + 4 >> 1)
            continue
        size = _opcode_size(data, at)
        if op == _FLOAT:
            values[index] = load64(data, at + 1)
            index += 1
        elif op == _INT4 or op == _LONG:  # noqa: SIM109
            first, value = at + 1 + (op == _LONG), 0
            for byte_at in range(at + size - 1, first - 1, -1):
                value = value << 8 | load8(data, byte_at)
            spare = 64 - 8 * max(at + size - first, 1)
            values[index] = value << spare >> spare
            index += 1
        at += size
