"""Kernels that find the records and fields of delimited text.

A quote opens a quoted field only as the field's first character, so `5" nail` is plain text. The boundary search and
the field scanner share their helpers, so they always agree on where a record ends.

Each is compiled twice. The plain kernels fix `runs` and `escape` to false, and so pay nothing for them. With `runs`,
any run of spaces and tabs separates fields. With `escape`, a backslash escapes a quote and, in a quoted field, another
backslash.
"""

from recordmill.transforms.kernels.intrinsics import LANES, load8, match_mask, store64, trailing_zeros
from recordmill.transforms.kernels.jit import Bytes, OutBytes, OutFlags, OutInts, inline, kernel, outline
from recordmill.transforms.kernels.spans import find, find_either, starts_with

TAB, LF, CR, SPACE, QUOTE, BACKSLASH = b'\t\n\r "\\'


@inline
def _is_whitespace(byte: int, newline: int) -> bool:
    return byte in (SPACE, TAB, CR) and byte != newline


@inline
def _skip_whitespace(data: Bytes, at: int, newline: int) -> int:
    while at < len(data) and _is_whitespace(load8(data, at), newline):
        at += 1
    return at


@inline
def _next_break(data: Bytes, at: int, delimiter: Bytes, newline: int, runs: bool) -> int:
    """Return the offset of the next delimiter or line break, or of the end."""
    if runs:
        while at < len(data) and load8(data, at) != newline and not _is_whitespace(load8(data, at), newline):
            at += 1
        return at
    end, lead = len(data), load8(delimiter, 0)
    at = find_either(data, at, end, lead, newline)
    while len(delimiter) > 1 and at < end and load8(data, at) != newline and not starts_with(data, at, end, delimiter):
        at = find_either(data, at + 1, end, lead, newline)
    return at


@inline
def _is_escape(data: Bytes, at: int, end: int, enclosed: bool, escape: bool) -> bool:
    """Return whether the two bytes at `at` are an escape sequence for the second one."""
    if at + 1 >= end:
        return False
    first, second = load8(data, at), load8(data, at + 1)
    if escape and first == BACKSLASH:
        return second == QUOTE or (enclosed and second == BACKSLASH)
    return enclosed and first == QUOTE and second == QUOTE


@inline
def _closing_quote(data: Bytes, at: int, escape: bool) -> tuple[int, bool]:
    """Return the offset of a field's closing quote, or of the end, and whether escaped characters came before it."""
    doubled = False
    if escape:
        while True:
            at = find_either(data, at, len(data), QUOTE, BACKSLASH)
            paired = _is_escape(data, at, len(data), True, True)
            if not paired and (at == len(data) or load8(data, at) == QUOTE):
                return at, doubled
            doubled |= paired
            at += 1 + paired
    at = find(data, at, len(data), QUOTE)
    while at + 1 < len(data) and load8(data, at + 1) == QUOTE:
        doubled = True
        at = find(data, at + 2, len(data), QUOTE)
    return at, doubled


@inline
def _boundaries(data: Bytes, delimiter: Bytes, newline: int, inside: bool, runs: bool, escape: bool) -> tuple[int, int]:
    """Return the first and last offsets at which a record starts, as `Dialect.boundaries` describes."""
    first = last = -1 if inside else 0
    at, end = 0, len(data)
    while at < end:
        if inside or load8(data, at) == QUOTE:
            at, _ = _closing_quote(data, at + (not inside), escape)
            if at == end:
                return first, last
            at, inside = at + 1, False
        at = _next_break(data, at, delimiter, newline, runs)
        if at < end and load8(data, at) != newline:
            at += len(delimiter)
            last = end if at == end else last
        else:
            at = last = min(at + 1, end)
        first = last if first < 0 else first
    return first, last


@outline
def _is_blank(data: Bytes, start: int, end: int) -> bool:
    while start < end and (load8(data, start) == 0x20 or 0x09 <= load8(data, start) <= 0x0D):
        start += 1
    return start == end


@outline
def _unescape(data: Bytes, start: int, end: int, out: OutBytes, used: int, enclosed: bool, escape: bool) -> int:
    while start < end:
        start += _is_escape(data, start, end, enclosed, escape)
        out[used] = load8(data, start)
        start += 1
        used += 1
    return used


@inline
def _plain_fields(
    data: Bytes, at: int, delimiter: int, newline: int, quote: int, starts: OutInts, ends: OutInts, fields: int
) -> tuple[int, int, int]:
    """Record the fields from `at` up to the next line break or quote, a SIMD vector at a time.

    Return the number of fields, the start of the next field, and the offset at which to resume the search for its end.
    """
    searched = at
    while searched + LANES <= len(data):
        stop = trailing_zeros(match_mask(data, searched, newline) | match_mask(data, searched, quote) | 1 << LANES)
        marks = match_mask(data, searched, delimiter) & (1 << stop) - 1
        while marks:
            end = searched + trailing_zeros(marks)
            store64(starts, 8 * fields, at)
            store64(ends, 8 * fields, end)
            at, fields, marks = end + 1, fields + 1, marks & marks - 1
        if stop < LANES:
            return fields, at, searched + stop
        searched += LANES
    return fields, at, searched


@inline
def _scan(
    data: Bytes,
    delimiter: Bytes,
    newline: int,
    quoted: bool,
    keep_blank: bool,
    starts: OutInts,
    ends: OutInts,
    offsets: OutInts,
    bounds: OutInts,
    lines: OutInts,
    misquoted: OutFlags,
    unescaped: OutBytes,
    runs: bool,
    escape: bool,
) -> tuple[int, int]:
    """Split `data` into rows and fields, and return the number of rows and of bytes used in `unescaped`.

    Spans past the end of `data` point into `unescaped`.
    """
    size = len(data)
    at = rows = fields = line = used = 0
    offsets[0] = 0
    is_simple = len(delimiter) == 1 and not (runs or escape)
    lead, quote = load8(delimiter, 0), QUOTE if quoted else newline
    while at < size:
        bounds[2 * rows], lines[rows], misquoted[rows] = at, line, False
        first, last, enclosed = fields, False, False
        if runs:
            at = _skip_whitespace(data, at, newline)
        while not last:
            searched = at
            if is_simple and not enclosed:  # After one quoted field, the next is likely to be quoted too.
                fields, at, searched = _plain_fields(data, at, lead, newline, quote, starts, ends, fields)
            start = tail = at
            enclosed = quoted and at < size and load8(data, at) == QUOTE
            if enclosed:
                close, doubled = _closing_quote(data, at + 1, escape)
                inner = find(data, at, close, newline)
                while inner < close:
                    line += 1
                    inner = find(data, inner + 1, close, newline)
                starts[fields], ends[fields] = at + 1, close
                if doubled:
                    starts[fields] = size + used
                    used = _unescape(data, at + 1, close, unescaped, used, True, escape)
                    ends[fields] = size + used
                misquoted[rows] |= close == size
                searched = tail = min(close + 1, size)
            end = at = _next_break(data, searched, delimiter, newline, runs)
            if runs:
                at = _skip_whitespace(data, at, newline)
            last = at == size or load8(data, at) == newline
            while last and end > tail and load8(data, end - 1) == CR:
                end -= 1
            if not enclosed:
                starts[fields], ends[fields] = start, end
                if escape and find(data, start, end, QUOTE) < end:
                    starts[fields] = size + used
                    used = _unescape(data, start, end, unescaped, used, False, True)
                    ends[fields] = size + used
            elif end > tail and not _is_blank(data, tail, end):
                misquoted[rows] = True
            fields += 1
            if last:
                at += 1
            elif not runs:
                at += len(delimiter)
        bounds[2 * rows + 1] = end
        line += 1
        # A lone "" is how a one-column file spells an empty cell.
        blank = not (keep_blank or misquoted[rows] or (enclosed and fields == first + 1))
        field = first
        while blank and field < fields:
            blank = ends[field] <= size and _is_blank(data, starts[field], ends[field])
            field += 1
        if blank:
            fields = first
        else:
            rows += 1
            offsets[rows] = fields
    return rows, used


@kernel
def plain_boundaries(data: Bytes, delimiter: Bytes, newline: int, inside: bool) -> tuple[int, int]:
    return _boundaries(data, delimiter, newline, inside, False, False)


@kernel
def general_boundaries(
    data: Bytes, delimiter: Bytes, newline: int, inside: bool, runs: bool, escape: bool
) -> tuple[int, int]:
    return _boundaries(data, delimiter, newline, inside, runs, escape)


@kernel
def plain_scan(
    data: Bytes,
    delimiter: Bytes,
    newline: int,
    quoted: bool,
    keep_blank: bool,
    starts: OutInts,
    ends: OutInts,
    offsets: OutInts,
    bounds: OutInts,
    lines: OutInts,
    misquoted: OutFlags,
    unescaped: OutBytes,
) -> tuple[int, int]:
    return _scan(
        data,
        delimiter,
        newline,
        quoted,
        keep_blank,
        starts,
        ends,
        offsets,
        bounds,
        lines,
        misquoted,
        unescaped,
        False,
        False,
    )


@kernel
def general_scan(
    data: Bytes,
    delimiter: Bytes,
    newline: int,
    quoted: bool,
    keep_blank: bool,
    starts: OutInts,
    ends: OutInts,
    offsets: OutInts,
    bounds: OutInts,
    lines: OutInts,
    misquoted: OutFlags,
    unescaped: OutBytes,
    runs: bool,
    escape: bool,
) -> tuple[int, int]:
    return _scan(
        data,
        delimiter,
        newline,
        quoted,
        keep_blank,
        starts,
        ends,
        offsets,
        bounds,
        lines,
        misquoted,
        unescaped,
        runs,
        escape,
    )
