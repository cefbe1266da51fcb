"""Exact parsing of numbers: an integer keeps every digit, and a float equals what Python's `float` returns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import BINARY, Mask, empty, mask_of, number_array, numbers_of
from recordmill.transforms.kernels.hashing import first_word
from recordmill.transforms.kernels.intrinsics import (
    load8,
    load64,
    shift_right,
    trailing_zeros,
    wrapping_add,
    wrapping_multiply,
    wrapping_subtract,
)
from recordmill.transforms.kernels.jit import Bytes, OutBytes, OutDoubles, OutInts, Strided, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.row_errors import RowError, row_errors_at

_OK, _MISSING, _BAD, _FRACTION, _RANGE, _LONG, _INFINITY, _NAN = range(8)
"""The status of a parsed cell. `_LONG` is a float with too many digits for the exact fast path."""

_THOUSANDS_PATTERN = r"^\s*[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?\s*$"
_POWERS = np.array([float(10**power) for power in range(23)])
_EACH_BYTE = 0x0101010101010101
"""Multiplying a byte by this repeats it across a 64-bit word."""
_INT64_MAX = 2**63 - 1
_NA, _N_A, _NULL, _TRUE, _FALSE, _INF, _INFINITY_WORD, _NAN_WORD = (
    int.from_bytes(word, "little") for word in (b"na", b"n/a", b"null", b"true", b"false", b"inf", b"infinity", b"nan")
)


def parse_numbers(cells: Spans, kind: str, decimal: str = ".") -> tuple[pa.Array, list[RowError]]:
    """Parse text cells as "int64", "float32" or "float64". Missing cells and those with errors become null."""
    status = empty(len(cells), np.uint8)
    if kind == "int64":
        values = empty(len(cells))
        not_ok = _parse_integers(cells.data, cells.starts, cells.ends, ord(decimal), values, status)
    else:
        values = empty(len(cells), np.float64)
        not_ok = _parse_floats(cells.data, cells.starts, cells.ends, ord(decimal), values, status)
        if not_ok and len(long := np.flatnonzero(status == _LONG)):
            text = pc.ascii_trim_whitespace(cells[long].to_array())
            text = text if decimal == "." else pc.replace_substring(text, decimal, ".")
            values[long] = numbers_of(text.cast(pa.float64()), np.float64)
            too_large = _overflows(values[long], kind)
            status[long] = np.where(too_large, _RANGE, _OK)
        if kind == "float32":
            values, wide = empty(len(cells), np.float32), values
            with np.errstate(over="ignore"):
                np.copyto(values, wide, casting="same_kind")
    if not not_ok:
        return number_array(values), []
    if decimal == "," and (ungrouped := _without_thousands(cells, status == _BAD)) is not None:
        return parse_numbers(ungrouped, kind, decimal)

    def malformed(row: int) -> str:
        text = cells.item(row)
        return f"{excerpt(text)} is not a number{_advice(text, decimal)}"

    def fraction(row: int) -> str:
        return f"{excerpt(cells.item(row))} is not a whole number, as int64 needs"

    def out_of_range(row: int) -> str:
        return f"{excerpt(cells.item(row))} is outside the range of {kind}"

    return number_array(values, status == _OK), [
        *row_errors_at(np.flatnonzero(status == _BAD), Reason.BAD_NUMBER, malformed),
        *row_errors_at(np.flatnonzero(status == _FRACTION), Reason.BAD_NUMBER, fraction),
        *row_errors_at(np.flatnonzero(status == _RANGE), Reason.OUT_OF_RANGE, out_of_range),
    ]


def _overflows(values: np.ndarray, kind: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.isinf(values.astype(kind))


def _without_thousands(cells: Spans, bad: Mask) -> Spans | None:
    """Remove the thousands separators from cells such as 1.234,5. Return None if no `bad` cell has any."""
    grouped = bad.copy()
    grouped[bad] = mask_of(pc.match_substring_regex(cells[bad].to_array(BINARY), _THOUSANDS_PATTERN))
    if not grouped.any():
        return None
    texts = cells.to_array(BINARY)
    return Spans.of(pc.if_else(grouped, pc.replace_substring(texts, ".", ""), texts))


def _advice(text: bytes, decimal: str) -> str:
    other = "," if decimal == "." else "."
    if other.encode() in text and text.translate(None, b"+-., eE").isdigit():
        return f'; if "{other}" is its decimal mark, set `decimal: "{other}"`'
    return ""


@inline
def _parse_digits(word: int, count: int) -> int:
    """Return the value of the first 1 to 8 bytes of a word as decimal digits, or -1 if any is not a digit."""
    word = (word ^ 0x30 * _EACH_BYTE) << 64 - 8 * count
    if (wrapping_add(word, 0x76 * _EACH_BYTE) | word) & _EACH_BYTE << 7:
        return -1
    word = wrapping_add(wrapping_multiply(word, 10), shift_right(word, 8)) & 0x00FF00FF00FF00FF
    word = wrapping_add(wrapping_multiply(word, 100), shift_right(word, 16)) & 0x0000FFFF0000FFFF
    return wrapping_add(wrapping_multiply(word, 10000), shift_right(word, 32)) & 0xFFFFFFFF


@inline
def _is_space(byte: int) -> bool:
    return byte == 0x20 or 0x09 <= byte <= 0x0D


@outline
def _scan(data: Bytes, at: int, end: int, decimal: int) -> tuple[int, bool, int, int, int]:
    """Parse any spelling of a number, and return (status, negative, leading, next_digit, exponent).

    The magnitude is (leading + next_digit / 10) * 10**exponent, where `leading` has at most 18 digits. 10 is added to
    `next_digit` if any later digit is not zero.
    """
    while at < end and _is_space(load8(data, at)):
        at += 1
    while at < end and _is_space(load8(data, end - 1)):
        end -= 1
    if at == end:
        return _MISSING, False, 0, 0, 0
    negative = load8(data, at) == 0x2D
    signed = negative or load8(data, at) == 0x2B
    at += signed
    if at < end and load8(data, at) > 0x40 and end - at <= 8:
        word = first_word(data, at, end - at) | shift_right(0x20 * _EACH_BYTE, 64 - 8 * (end - at))
        if word == _INF or word == _INFINITY_WORD or word == _NAN_WORD:  # noqa: SIM109
            return (_NAN if word == _NAN_WORD else _INFINITY), negative, 0, 0, 0
        if not signed and (word == _TRUE or word == _FALSE):  # noqa: SIM109
            return _OK, False, int(word == _TRUE), 0, 0
        if not signed and (word == _NA or word == _N_A or word == _NULL):  # noqa: SIM109
            return _MISSING, False, 0, 0, 0
    leading = next_digit = exponent = digits = dropped = 0
    after_point = False
    while at < end:
        digit = load8(data, at) - 0x30
        if 0 <= digit <= 9:
            digits += 1
            if leading < 10**17:
                leading = 10 * leading + digit
                exponent -= after_point
            else:
                exponent += not after_point
                next_digit = digit if dropped == 0 else next_digit + 10 * (digit != 0 and next_digit < 10)
                dropped += 1
        elif digit + 0x30 == decimal and not after_point:
            after_point = True
        else:
            break
        at += 1
    if digits and at + 1 < end and load8(data, at) | 0x20 == 0x65:
        sign = -1 if load8(data, at + 1) == 0x2D else 1
        at += 1 + (at + 2 < end and (sign < 0 or load8(data, at + 1) == 0x2B))
        power = 0
        while at < end and 0x30 <= load8(data, at) <= 0x39:
            power = min(10 * power + load8(data, at) - 0x30, 10**12)
            at += 1
        exponent += sign * power
    return (_OK if digits and at == end else _BAD), negative, leading, next_digit, exponent


@outline
def _slow_integer(data: Bytes, start: int, end: int, decimal: int) -> tuple[int, int]:
    """Return the status and value of an integer in any spelling, such as 1e3 or 2.0."""
    status, negative, value, next_digit, exponent = _scan(data, start, end, decimal)
    if status != _OK:
        return (_MISSING if status == _MISSING else _BAD), 0
    while value and exponent < 0 and value % 10 == 0:
        value, exponent = value // 10, exponent + 1
    if value and (exponent < 0 or (next_digit and exponent == 0) or (next_digit > 9 and exponent == 1)):
        return _FRACTION, 0
    value = -value  # Work with the negative value, since int64 reaches one further below zero.
    while value and exponent > 0:
        if -value > _INT64_MAX // 10 or (-value == _INT64_MAX // 10 and next_digit > 7 + negative):
            return _RANGE, 0
        value, next_digit, exponent = 10 * value - next_digit, 0, exponent - 1
        if exponent and value < -(_INT64_MAX // 10):
            return _RANGE, 0
    return _OK, value if negative else -value


@kernel
def _parse_integers(
    data: Bytes, starts: Strided, ends: Strided, decimal: int, values: OutInts, status: OutBytes
) -> int:
    """Fill `values` and `status`, and count the cells that are not `_OK`. Up to 16 digits take a fast path."""
    not_ok = 0
    for index in range(len(starts)):
        start, end = starts[index], ends[index]
        value = -1
        negative = 0
        if start < end and start + 17 <= len(data):
            negative = int(load8(data, start) == 0x2D)
            count = end - start - negative
            if 0 < count <= 8:
                value = _parse_digits(load64(data, start + negative), count)
            elif 8 < count <= 16:
                high, low = (
                    _parse_digits(load64(data, start + negative), count - 8),
                    _parse_digits(load64(data, end - 8), 8),
                )
                value = high * 10**8 + low if high | low >= 0 else -1
        if value >= 0:
            values[index], status[index] = (value ^ -negative) + negative, _OK
        else:
            status[index], values[index] = _slow_integer(data, start, end, decimal)
            not_ok += status[index] != _OK
    return not_ok


@outline
def _slow_float(data: Bytes, start: int, end: int, decimal: int) -> tuple[int, float]:
    """Return the status and value of a float in any spelling."""
    status, negative, leading, next_digit, exponent = _scan(data, start, end, decimal)
    value = 0.0
    if status >= _INFINITY:
        status, value = _OK, np.inf if status == _INFINITY else np.nan
    elif status == _OK and leading:
        # Both factors are exact doubles, so one rounding gives the nearest.
        if leading > 2**53 or next_digit or not -22 <= exponent <= 22:
            return _LONG, 0.0
        value = leading / _POWERS[-exponent] if exponent < 0 else leading * _POWERS[exponent]
    return status, -value if negative else value


@kernel
def _parse_floats(
    data: Bytes, starts: Strided, ends: Strided, decimal: int, values: OutDoubles, status: OutBytes
) -> int:
    """Fill `values` and `status`, and count the cells that are not `_OK`. Up to 8 digits take a fast path."""
    not_ok = 0
    for index in range(len(starts)):
        start, end = starts[index], ends[index]
        digits = -1
        negative = decimals = 0
        if start < end and start + 10 <= len(data):
            negative = int(load8(data, start) == 0x2D)
            size = end - start - negative
            word = load64(data, start + negative)
            marks = word ^ decimal * _EACH_BYTE
            point = min(trailing_zeros(wrapping_subtract(marks, _EACH_BYTE) & ~marks & _EACH_BYTE << 7) >> 3, size)
            count = size - (point < size)
            if 0 < count <= 8 and point < 8:
                before = (1 << 8 * point) - 1
                digits = _parse_digits(word & before | load64(data, start + negative + 1) & ~before, count)
                decimals = count - point
        if digits >= 0:
            values[index], status[index] = digits / _POWERS[decimals] * (1 - 2 * negative), _OK
        else:
            status[index], values[index] = _slow_float(data, start, end, decimal)
            not_ok += status[index] != _OK
    return not_ok
