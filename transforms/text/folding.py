"""Fold texts for comparing their words: NFKC, lower case, and a space for everything that is not a word.

A word is a run of letters and digits with their combining marks. In scripts that are written without spaces, each
character is a word. A kernel folds with a table of single characters, which is filled on demand. Only a text with a
character that depends on its neighbours, or that expands to several, goes through Python's normalizer first.
"""

import functools
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import STRING, Indices, Mask, data_of, empty, offsets_of, text_array
from recordmill.transforms.kernels.intrinsics import LANES, above_mask, copy, load8, trailing_zeros
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutFlags, OutInts, inline, kernel

_UNKNOWN, _BREAK, _LETTER, _ALONE, _MARK, _STOP = range(6)
"""Character classes: not in the table yet, separates words, forms words, is a word, or continues a word.

A `_STOP` is a symbol in arithmetic, as in `1.5`, `5!` and `!=`, and otherwise separates words.
"""
_NEEDS_CONTEXT, _POINT_SHIFT = 8, 4
"""A table entry is `folded code point << _POINT_SHIFT | optional _NEEDS_CONTEXT | class`."""
_BLOCK_BITS = 7
_SPACE, _EXCLAMATION, _EQUALS = b" !="
_TO_FULL_WIDTH = 0xFEE0
"""An ASCII symbol is mapped to its full-width form, which is not ASCII and never occurs in NFKC text."""
_HAN_AND_KANA = [(0x3005, 0x3007), (0x3021, 0x303B), (0x3040, 0x30FF), (0x31F0, 0x31FF), (0x3400, 0x9FFF)]
_HAN_AND_KANA += [(0xF900, 0xFAFF), (0x1AFF0, 0x1B16F), (0x20000, 0x3FFFF)]
_THAI_AND_LAO, _KHMER, _BURMESE = (0xE00, 0xEFF), (0x1780, 0x17FF), (0x1000, 0x109F)
_UNSPACED = [*_HAN_AND_KANA, _THAI_AND_LAO, _KHMER, _BURMESE, (0xA9E0, 0xA9FF), (0xAA60, 0xAA7F)]
_JAMO, _VARIATION_SELECTORS = range(0x1100, 0x1200), range(0xFE00, 0xFE10)


def fold_texts(texts: pa.Array, *, symbols: bool = False) -> pa.Array:
    """Fold texts so that the words are the runs of ASCII letters, ASCII digits and non-ASCII bytes.

    ASCII letters may stay upper case. No text may be null. With `symbols`, each symbol is a word too, except for quotes
    and sentence punctuation.
    """
    bounds = offsets_of(texts)
    if not symbols and data_of(texts)[bounds[0] : bounds[-1]].max(initial=0) < 0x80:
        return texts
    result, needs_context = _fold_with_table(texts, symbols)
    if not needs_context.any():
        return result
    normal = [unicodedata.normalize("NFKC", text).lower() for text in texts.filter(needs_context).to_pylist()]
    return pc.replace_with_mask(result, needs_context, _fold_with_table(pa.array(normal, STRING), symbols)[0])


def _fold_with_table(texts: pa.Array, symbols: bool) -> tuple[pa.Array, Mask]:
    """Return the folded texts, and a mask of those that need Python's normalizer."""
    data, bounds, table = data_of(texts), offsets_of(texts), _table(symbols)
    out, offsets = empty((5 if symbols else 3) * (bounds[-1] - bounds[0]) + 2 * LANES, np.uint8), empty(len(bounds))
    while True:
        needs_context, unknown = np.zeros(len(texts), np.bool_), np.zeros((len(table) >> _BLOCK_BITS), np.bool_)
        _fold(data, bounds, table, symbols, out, offsets, needs_context, unknown)
        if not unknown.any():
            return text_array(offsets, out[: offsets[-1]]), needs_context
        for start in (np.flatnonzero(unknown) << _BLOCK_BITS).tolist():
            points = range(start, start + (1 << _BLOCK_BITS))
            table[start : points.stop] = [_table_entry(chr(point), symbols) for point in points]


@functools.cache
def _table(symbols: bool) -> Indices:
    return np.zeros(0x110000, np.int64)


def _table_entry(character: str, symbols: bool) -> int:
    normal = unicodedata.normalize("NFKC", character)
    lower = normal.lower()
    kinds = {_character_class(each, symbols) for each in lower}
    if kinds == {_BREAK}:
        return _BREAK
    may_compose = (kinds == {_MARK} and ord(character) not in _VARIATION_SELECTORS) or ord(lower[0]) in _JAMO
    # A capital sigma has another lower case at the end of a word.
    if len(lower) > 1 or may_compose or normal == "\N{GREEK CAPITAL LETTER SIGMA}":
        return ord(character) << _POINT_SHIFT | _NEEDS_CONTEXT | _character_class(character, symbols)
    point = ord(lower) + _TO_FULL_WIDTH * (lower.isascii() and not lower.isalnum())
    return point << _POINT_SHIFT | _character_class(lower, symbols)


def _character_class(character: str, symbols: bool) -> int:
    category = unicodedata.category(character)
    if category[0] in "LN":
        return _ALONE if any(first <= ord(character) <= last for first, last in _UNSPACED) else _LETTER
    if category[0] == "M":
        return _MARK
    is_prose = character in "?;'\"" if character.isascii() else category in ("Po", "Pi", "Pf")
    if not symbols or category[0] not in "PS" or is_prose:
        return _BREAK
    return _STOP if character in ".,:!" else _ALONE


@inline
def _read_character(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the code point of the character at `at`, and its size."""
    lead = load8(data, at)
    if lead < 0x80:
        return lead, 1
    size = min(2 + (lead >= 0xE0) + (lead >= 0xF0), end - at)
    point = lead & 0x7F >> size
    for index in range(1, size):
        point = point << 6 | load8(data, at + index) & 0x3F
    return min(point, 0x10FFFF), size


@inline
def _write_character(out: OutBytes, at: int, point: int) -> int:
    if point < 0x80:
        out[at] = point
        return at + 1
    size = 2 + (point >= 0x800) + (point >= 0x10000)
    out[at] = 0xF00 >> size & 0xFF | point >> 6 * (size - 1)
    for index in range(1, size):
        out[at + index] = 0x80 | point >> 6 * (size - 1 - index) & 0x3F
    return at + size


@inline
def _is_arithmetic(before: int, stop: int, after: int) -> bool:
    if stop == _EXCLAMATION:
        return 0x30 <= before <= 0x39 or after == _EQUALS
    return stop < 0x80 and 0x30 <= after <= 0x39


@kernel
def _fold(
    data: Bytes,
    bounds: Ints,
    table: Ints,
    symbols: bool,
    out: OutBytes,
    offsets: OutInts,
    needs_context: OutFlags,
    unknown: OutFlags,
) -> None:
    """Fold each text into `out`. If `unknown` flags any blocks of the table, fill them in and run again."""
    size = offsets[0] = 0
    for row in range(len(bounds) - 1):
        at, end, previous = bounds[row], bounds[row + 1], _BREAK
        while at < end:
            if load8(data, at) < 0x80 and not symbols:
                if previous == _ALONE:
                    size = _write_character(out, size, _SPACE)
                if at + LANES <= len(data):
                    count = min(trailing_zeros(above_mask(data, at, 0x7F) | 1 << LANES), end - at)
                    copy(out, size, data, at, LANES)
                else:
                    count, out[size] = 1, data[at]
                at, size = at + count, size + count
                last = load8(data, at - 1)
                previous = _LETTER if 0x30 <= last <= 0x39 or 0x61 <= last | 0x20 <= 0x7A else _BREAK
                continue
            point, count = _read_character(data, at, end)
            entry = table[point]
            kind = entry & 7
            if kind == _STOP:
                before = load8(data, at - 1) if at > bounds[row] else _SPACE
                after = load8(data, at + count) if at + count < end else _SPACE
                kind = _ALONE if _is_arithmetic(before, point, after) else _BREAK
            at += count
            if kind == _UNKNOWN:
                unknown[point >> _BLOCK_BITS] = True
            if entry & _NEEDS_CONTEXT:
                needs_context[row] = True
            if kind == _MARK and previous != _BREAK:
                size = _write_character(out, size, entry >> _POINT_SHIFT)
                continue
            is_word = kind in (_LETTER, _ALONE)
            if kind != _LETTER or previous == _ALONE:
                size = _write_character(out, size, _SPACE)
            if is_word:
                size = _write_character(out, size, entry >> _POINT_SHIFT)
            previous = kind if is_word else _BREAK
        offsets[row + 1] = size
