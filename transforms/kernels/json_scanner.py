"""Kernels that validate JSON text and find the children of its arrays and objects, one level at a time.

They accept what Python's `json` accepts, NaN and Infinity included.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, Mask, empty
from recordmill.transforms.kernels.hashing import first_word
from recordmill.transforms.kernels.intrinsics import LANES, above_mask, copy, load8, match_mask, trailing_zeros
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutInts, Strided, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans, as_bytes, count_byte, find

NULL, BOOLEAN, INTEGER, FLOAT, NAN, TEXT, ESCAPED, ARRAY, OBJECT = range(9)
"""The kinds of value. `ESCAPED` is a string that holds a backslash."""
VALID, TOO_DEEP, OTHER_KIND, NO_VALUE, NO_KEY, NO_COLON, NO_COMMA, CONTROL, BAD_ESCAPE, TRAILING = range(16, 26)
"""The status of a scanned text."""

QUOTE, BACKSLASH, COMMA, COLON, OPEN_ARRAY, CLOSE_ARRAY, OPEN_OBJECT, CLOSE_OBJECT = b'"\\,:[]{}'
"""The kernels rely on ASCII: a closing bracket is its opening one plus 2, and `| 0x20` turns `[` into `{`."""
_TRUE, _FALSE, _NULL, _NAN, _INFINITY = (
    int.from_bytes(word, "little") for word in (b"true", b"false", b"null", b"NaN", b"Infinity")
)
_ESCAPES = np.zeros(256, np.int64)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')


@dataclass(frozen=True)
class Values:
    """JSON values as spans and kinds. A string's span excludes its quotes, and that of null is empty."""

    spans: Spans
    kinds: NDArray[np.uint8]

    def __len__(self) -> int:
        return len(self.kinds)

    def __getitem__(self, selection: Indices | slice) -> "Values":
        return Values(self.spans[selection], self.kinds[selection])

    def only(self, keep: Mask) -> "Values":
        """Return the values, with null wherever `keep` is false."""
        spans = self.spans
        return Values(Spans(spans.data, spans.starts * keep, spans.ends * keep), self.kinds * keep)

    def texts(self) -> Spans:
        """Return strings with their escapes decoded, and other values as written.

        A lone surrogate becomes bytes that are not UTF-8.
        """
        escaped = self.kinds == ESCAPED
        return _unescaped(self.spans, escaped) if escaped.any() else self.spans


@dataclass(frozen=True)
class Children:
    """The children of scanned texts. Text `i` has those from `offsets[i]` to `offsets[i + 1]`; none unless `VALID`."""

    offsets: Indices
    keys: Spans
    padded: Values
    """The children's values, followed by one null that absent keys point to."""
    status: NDArray[np.uint8]
    stops: Indices
    """Where the scan of each text ended."""

    @property
    def values(self) -> Values:
        return self.padded[:-1]

    def lookup(self, keys: list[bytes]) -> tuple[Indices, Indices]:
        """Look up `keys` in each object.

        Return `table`, where `table[key, row]` is the index of the value in `padded`, and `which`, which has each
        child's index in `keys` or -1.
        """
        rows = len(self.offsets) - 1
        table, which = empty(len(keys) * rows), empty(len(self.keys))
        table[:] = len(self.keys)
        bounds = np.cumsum([0, *map(len, keys)], dtype=np.int64)
        found = self.keys
        _match(found.data, found.starts, found.ends, self.offsets, as_bytes(b"".join(keys)), bounds, table, which)
        return table.reshape(len(keys), rows), which


def scan(texts: Spans, opening: int, max_depth: int) -> Children:
    """Validate texts that should each be one array or one object, as `opening` says. They must not overlap."""
    rows, data = len(texts), texts.data
    max_children = rows + count_byte(data, COMMA) + 1
    offsets, status, stops = empty(rows + 1), empty(rows, np.uint8), empty(rows)
    key_starts, key_ends = (empty(max_children if opening == OPEN_OBJECT else 0) for _ in range(2))
    starts, ends, kinds, closers = (
        empty(max_children),
        empty(max_children),
        empty(max_children, np.uint8),
        empty(max_depth + 1, np.uint8),
    )
    outputs = offsets, status, stops, key_starts, key_ends, starts, ends, kinds
    escaped = _scan(data, texts.starts, texts.ends, opening, closers, *outputs)
    count = offsets[rows]
    starts[count] = ends[count] = kinds[count] = 0
    keys = Spans(data, key_starts[:count], key_ends[:count])
    keys = _unescaped(keys, np.ones(len(keys), np.bool_)) if escaped else keys
    return Children(offsets, keys, Values(Spans(data, starts, ends), kinds)[: count + 1], status, stops)


def _unescaped(spans: Spans, escaped: Mask) -> Spans:
    out, offsets = empty((spans.ends - spans.starts).sum(), np.uint8), empty(len(spans) + 1)
    _unescape(spans.data, spans.starts, spans.ends, escaped.view(np.uint8), out, offsets)
    return Spans(out[: offsets[-1]], offsets[:-1], offsets[1:])


@inline
def _peek(data: Bytes, at: int, end: int) -> int:
    return load8(data, at) if at < end else -1


@inline
def _skip_space(data: Bytes, at: int, end: int) -> int:
    while at < end and load8(data, at) <= 0x20 and 0x100002600 >> load8(data, at) & 1:  # Space, tab, LF or CR.
        at += 1
    return at


@inline
def _skip_digits(data: Bytes, at: int, end: int) -> int:
    while 0x30 <= _peek(data, at, end) <= 0x39:
        at += 1
    return at


@outline
def _hex(data: Bytes, at: int, end: int) -> int:
    """Return the value of four hexadecimal digits, or -1."""
    value = 0
    for index in range(4):
        byte = _peek(data, at + index, end)
        if not (0x30 <= byte <= 0x39 or 0x61 <= byte | 0x20 <= 0x66):
            return -1
        value = 16 * value + (byte & 15) + 9 * (byte >> 6)
    return value


@inline
def _string(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Scan a string from after its opening quote. Return the closing quote's offset and the string's kind.

    On an error, return its offset and status instead.
    """
    kind = TEXT
    while at < end:
        if at + LANES <= len(data):
            mask = match_mask(data, at, QUOTE) | match_mask(data, at, BACKSLASH) | ~above_mask(data, at, 0x1F)
            at += trailing_zeros(mask)
            if not mask & (1 << LANES) - 1 or at >= end:
                continue
        byte = load8(data, at)
        if byte == QUOTE:
            return at, kind
        if byte < 0x20:
            return at, CONTROL
        if byte == BACKSLASH:
            kind, at = ESCAPED, at + 1
            if at < end and not _ESCAPES[load8(data, at)] and (load8(data, at) != 0x75 or _hex(data, at + 1, end) < 0):
                return at - 1, BAD_ESCAPE
        at += 1
    return end, CONTROL


@outline
def _word(data: Bytes, start: int, at: int, end: int) -> tuple[int, int]:
    """Return the end and the kind of a keyword such as `true`, or `start` and `NO_VALUE`."""
    stop = at
    while stop - at < 8 and 0x61 <= _peek(data, stop, end) | 0x20 <= 0x7A:
        stop += 1
    word = first_word(data, at, stop - at)
    if word == _INFINITY:
        return stop, FLOAT
    if at == start and (word == _TRUE or word == _FALSE):  # noqa: SIM109
        return stop, BOOLEAN
    if at == start and (word == _NULL or word == _NAN):  # noqa: SIM109
        return stop, NULL if word == _NULL else NAN
    return start, NO_VALUE


@inline
def _literal(data: Bytes, start: int, end: int) -> tuple[int, int]:
    """Return the end and the kind of a number or a word, or else `start` and `NO_VALUE`."""
    first = start + (_peek(data, start, end) == 0x2D)
    at, kind = _skip_digits(data, first, end), INTEGER
    if at == first:
        return _word(data, start, first, end)
    valid = at == first + 1 or load8(data, first) != 0x30
    if _peek(data, at, end) == 0x2E:
        first = at + 1
        at, kind = _skip_digits(data, first, end), FLOAT
        valid &= at > first
    if _peek(data, at, end) | 0x20 == 0x65:
        sign = _peek(data, at + 1, end)
        first = at + 1 + (sign == 0x2B or sign == 0x2D)
        at, kind = _skip_digits(data, first, end), FLOAT
        valid &= at > first
    return (at, kind) if valid else (start, NO_VALUE)


@kernel
def _scan(
    data: Bytes,
    firsts: Strided,
    lasts: Strided,
    opening: int,
    closers: OutBytes,
    offsets: OutInts,
    statuses: OutBytes,
    stops: OutInts,
    key_starts: OutInts,
    key_ends: OutInts,
    starts: OutInts,
    ends: OutInts,
    kinds: OutBytes,
) -> bool:
    """Validate each text and record its children. Return whether any child's key has an escape.

    `closers` is a stack with room for the closing bracket of each level.
    """
    count, escaped = 0, False
    offsets[0] = closers[0] = 0
    for row in range(len(firsts)):
        end = lasts[row]
        at = _skip_space(data, firsts[row], end)
        top = 1 if _peek(data, at, end) == opening else -1
        depth, status = 0, VALID
        while True:
            if closers[depth] == CLOSE_OBJECT:
                start = at + 1
                at, kind = _string(data, start, end) if _peek(data, at, end) == QUOTE else (at, NO_KEY)
                if kind > VALID:
                    status = kind
                    break
                if depth == top:
                    key_starts[count], key_ends[count] = start, at
                    escaped |= kind == ESCAPED
                at = _skip_space(data, at + 1, end)
                if _peek(data, at, end) != COLON:
                    status = NO_COLON
                    break
                at = _skip_space(data, at + 1, end)
            byte = _peek(data, at, end)
            if byte | 0x20 == OPEN_OBJECT:
                if depth == top:
                    starts[count], kinds[count] = at, OBJECT if byte == OPEN_OBJECT else ARRAY
                depth += 1
                if depth == len(closers):
                    status = TOO_DEEP
                    break
                closers[depth] = byte + 2
                at = _skip_space(data, at + 1, end)
                if _peek(data, at, end) != byte + 2:
                    continue
            else:
                start = at + (byte == QUOTE)
                at, kind = _string(data, start, end) if byte == QUOTE else _literal(data, start, end)
                if kind > VALID:
                    status = kind
                    break
                if depth == top:
                    starts[count], ends[count], kinds[count] = start, at if kind != NULL else start, kind
                    count += 1
                at = _skip_space(data, at + (byte == QUOTE), end)
            while depth and _peek(data, at, end) == closers[depth]:
                depth -= 1
                if depth == top:
                    ends[count] = at + 1
                    count += 1
                at = _skip_space(data, at + 1, end)
            if depth == 0:
                status = TRAILING if at < end else VALID if top == 1 else OTHER_KIND
                break
            if _peek(data, at, end) != COMMA:
                status = NO_COMMA
                break
            at = _skip_space(data, at + 1, end)
        count = count if status == VALID else offsets[row]
        offsets[row + 1], statuses[row], stops[row] = count, status, at
    return escaped


@kernel
def _unescape(data: Bytes, starts: Strided, ends: Strided, escaped: Bytes, out: OutBytes, offsets: OutInts) -> None:
    """Copy validated spans to `out`, decoding escapes. The result is never longer than the input."""
    used = 0
    offsets[0] = 0
    for index in range(len(starts)):
        at, end = starts[index], ends[index]
        while at < end:
            stop = find(data, at, end, BACKSLASH) if escaped[index] else end
            if stop > at:
                copy(out, used, data, at, stop - at)
                used, at = used + stop - at, stop
                continue
            code, at = _ESCAPES[load8(data, at + 1)], at + 2
            if not code:
                code, at = _hex(data, at, end), at + 4
            if code >> 10 == 0x36 and _peek(data, at, end) == BACKSLASH and _peek(data, at + 1, end) == 0x75:
                low = _hex(data, at + 2, end)
                if low >> 10 == 0x37:
                    code, at = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF), at + 6
            tail = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
            out[used] = code >> 6 * tail | (0xFF80 >> tail & 0xFF if tail else 0)
            for byte_index in range(1, tail + 1):
                out[used + byte_index] = 0x80 | code >> 6 * (tail - byte_index) & 0x3F
            used += tail + 1
        offsets[index + 1] = used


@kernel
def _match(
    data: Bytes,
    starts: Strided,
    ends: Strided,
    offsets: Ints,
    keys: Bytes,
    bounds: Ints,
    table: OutInts,
    which: OutInts,
) -> None:
    """Fill `table` and `which` for `Children.lookup`.

    The last of repeated keys wins. Objects mostly list their keys in one order, so each search starts after the
    previous match.
    """
    rows, count, key = len(offsets) - 1, len(bounds) - 1, 0
    for row in range(rows):
        for child in range(offsets[row], offsets[row + 1]):
            start, size = starts[child], ends[child] - starts[child]
            which[child] = -1
            for _ in range(count):
                tried, key = key, key + 1 if key + 1 < count else 0
                if bounds[tried + 1] - bounds[tried] != size:
                    continue
                at = 0
                while at < size and first_word(data, start + at, size - at) == first_word(
                    keys, bounds[tried] + at, size - at
                ):
                    at += 8
                if at >= size:
                    table[tried * rows + row], which[child] = child, tried
                    break
