"""This module cuts texts into tokens, which are spans of their bytes."""

import functools
import unicodedata
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import STRING, Indices, data_of, empty, mask_of, offsets_of, ranges
from recordmill.transforms.kernels.intrinsics import (
    LANES,
    above_mask,
    count_ones,
    load8,
    match_mask,
    store64,
    trailing_zeros,
)
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.runtime.offload import offload
from recordmill.transforms.text.known_cuts import known_cuts

_SPACE, _WORD, _SINGLE, _MARK = range(4)
"""What a character does: parts tokens, forms words, stands alone, or continues a word and else stands alone."""
SPACES = [*range(9, 14), *range(28, 33), 0x85, 0xA0, 0x1680, *range(0x2000, 0x200B)]
SPACES += [0x2028, 0x2029, 0x202F, 0x205F, 0x3000]
_CODE_POINTS = 0x40000
"""Characters from here on, of which none is a letter or a space, share the class of the last one below."""
_AT_ONCE = 8


def prepare(texts: pa.Array, options: VocabularyOptions) -> pa.Array:
    """Apply a vocabulary's `normalize`, `lowercase` and `digits: zero` to strings that are not null."""
    if options.normalize:
        # Arrow's own normalizer decomposes but does not compose.
        form = "NFC" if options.normalize == "nfc" else "NFKC"
        not_ascii = pc.invert(pc.string_is_ascii(texts))
        texts = _redo_in_python(texts, texts, not_ascii, lambda t: unicodedata.normalize(form, t))  # type: ignore[arg-type]
    if options.lowercase and data_of(texts).max(initial=0) < 0x80:
        texts = pc.ascii_lower(texts)
    elif options.lowercase:
        # Arrow lowers one character at a time, which is wrong for these two.
        texts = _redo_in_python(pc.utf8_lower(texts), texts, pc.match_substring_regex(texts, "[İΣ]"), str.lower)
    if options.digits == "zero":
        texts = pc.replace_substring_regex(texts, r"\p{Nd}", "0")
    return texts


def split_texts(texts: pa.Array, tokenizer: str, *, comes_again: bool = False) -> tuple[Indices, Spans]:
    """Return the offsets of each text's tokens, and the tokens. No text may be null.

    `comes_again` says that a later pass will ask for the same texts.
    """
    if tokenizer == "jieba":
        return _split_chinese(texts, comes_again)
    data, bounds = data_of(texts), offsets_of(texts)
    size, classes, offsets = int(bounds[-1] - bounds[0]), _classes(tokenizer), empty(len(texts) + 1)
    # Words are seldom so short that the first room is too small, and large arrays are slow to get.
    for room in (size,) if tokenizer == "characters" else (size // 4, size):
        starts, ends = empty(room + _AT_ONCE), empty(room + _AT_ONCE)
        count = _split(data, bounds, classes, int(classes[ord("a")]), int(classes[ord("!")]), offsets, starts, ends)
        if count >= 0:
            break
    return offsets, Spans(data, starts[:count], ends[:count])


def _redo_in_python(results: pa.Array, texts: pa.Array, where: pa.Array, function: Callable[[str], str]) -> pa.Array:
    chosen = texts.filter(where).to_pylist()
    return pc.replace_with_mask(results, where, pa.array(map(function, chosen), STRING)) if chosen else results


@functools.cache
def _classes(tokenizer: str) -> NDArray[np.uint8]:
    classes = np.full(_CODE_POINTS, _WORD if tokenizer == "whitespace" else _SINGLE, np.uint8)
    if tokenizer == "words":
        points = np.arange(_CODE_POINTS, dtype=np.uint32)
        points[0xD800:0xE000] = 0
        characters = pa.array(points.view("U1"))
        classes[mask_of(pc.match_substring_regex(characters, r"[\pL\pN_]"))] = _WORD
        classes[mask_of(pc.match_substring_regex(characters, r"\pM"))] = _MARK
    classes[SPACES] = _SPACE
    return classes


def _split_chinese(texts: pa.Array, comes_again: bool) -> tuple[Indices, Spans]:
    """Cut all the texts in one call. jieba keeps every character, and a line break parts the texts."""
    lines = pc.binary_join_element_wise(texts, pa.scalar("", STRING), pa.scalar("\n", STRING))
    bounds = offsets_of(lines)
    content = data_of(lines)[bounds[0] : bounds[-1]]
    ends = _token_ends(Spans(content, bounds[:-1] - bounds[0], bounds[1:] - bounds[0]), comes_again)
    words = Spans(content, ends[:-1], ends[1:])
    kept = np.flatnonzero(np.diff(split_texts(words.to_array(), "whitespace")[0]))
    return np.searchsorted(words.starts[kept], bounds - bounds[0]), words[kept]


def _token_ends(lines: Spans, comes_again: bool) -> Indices:
    """Return 0, and the end of each token of some lines that fill their buffer. Those cut before are not cut again."""
    known, marks = known_cuts(), np.zeros(len(lines.data), np.bool_)
    new = lines[~known.recall(lines, marks)] if known else lines
    if len(new):
        content = data_of(joined := new.to_array())[: offsets_of(joined)[-1]]
        last_bytes = offload(_jieba_ends, content.tobytes(), size=16 * len(content))[1:] - 1
        marks[last_bytes if len(new) == len(lines) else ranges(new.starts, new.ends - new.starts)[last_bytes]] = True
        if known and comes_again:
            known.remember(new, marks)
    return np.concatenate([[0], np.flatnonzero(marks) + 1])


def _jieba_ends(content: bytes) -> Indices:
    import rjieba

    pieces, start = [np.zeros(1, np.int64)], 0
    while start < len(content):
        end = content.find(b"\n", start + (1 << 16)) + 1 or len(content)
        pieces.append(start + offsets_of(pa.array(rjieba.cut(content[start:end].decode()), STRING))[1:])
        start = end
    return np.concatenate(pieces)


@inline
def _between(data: Bytes, at: int, low: int, high: int) -> int:
    return above_mask(data, at, low - 1) & ~above_mask(data, at, high)


@inline
def _character(data: Bytes, at: int, end: int) -> tuple[int, int]:
    """Return the code point at `at`, and its size."""
    point = load8(data, at)
    size = 1 + (point >= 0xC0) + (point >= 0xE0) + (point >= 0xF0)
    if size == 1 or at + size > end:
        return point, 1
    point &= 0x7F >> size
    for index in range(1, size):
        point = point << 6 | load8(data, at + index) & 0x3F
    return point, size


@inline
def _note_bits(places: OutInts, count: int, at: int, bits: int) -> int:
    """Append `at` plus the number of each set bit to `places`, and return their new count.

    Eight are written whatever their number, since a loop's end could not be predicted. Later ones replace the surplus.
    """
    total = count + count_ones(bits)
    while True:
        for index in range(_AT_ONCE):
            store64(places, 8 * (count + index), at + trailing_zeros(bits | 1 << LANES))
            bits &= bits - 1
        count += _AT_ONCE
        if not bits:
            return total


@kernel
def _split(
    data: Bytes,
    bounds: Ints,
    classes: Bytes,
    letter: int,
    symbol: int,
    offsets: OutInts,
    starts: OutInts,
    ends: OutInts,
) -> int:
    """Fill in the bounds of each text's tokens, and return the number of tokens, or -1 if they might not fit.

    Stretches of ASCII go by bit masks, where `letter` and `symbol` give the classes. The rest goes by `classes`.
    """
    begun = ended = 0
    offsets[0] = 0
    for row in range(len(bounds) - 1):
        at, end = bounds[row], bounds[row + 1]
        if begun + end - at + _AT_ONCE > len(starts):
            return -1
        previous = _SPACE
        while at < end:
            size = 0
            if load8(data, at) < 0x80 and at + LANES <= len(data):
                size = min(trailing_zeros(above_mask(data, at, 0x7F) | 1 << LANES), end - at)
            if size:
                inside = (1 << size) - 1
                word = filled = inside & ~(_between(data, at, 9, 13) | _between(data, at, 28, 32))
                if letter != _WORD:
                    word = 0
                elif symbol != _WORD:
                    letters = _between(data, at, 0x41, 0x5A) | _between(data, at, 0x61, 0x7A)
                    word &= letters | _between(data, at, 0x30, 0x39) | match_mask(data, at, 0x5F)
                continued = word & (word << 1 | int(previous == _WORD))
                opening, closing = filled & ~continued, (filled << 1 | int(previous != _SPACE)) & inside & ~continued
                begun, ended = _note_bits(starts, begun, at, opening), _note_bits(ends, ended, at, closing)
                previous = (filled >> size - 1) * _SINGLE - (word >> size - 1)
            else:
                point, size = _character(data, at, end)
                kind = load8(classes, min(point, len(classes) - 1))
                if kind == _MARK:
                    kind = _WORD if previous == _WORD else _SINGLE
                if not (kind == _WORD and previous == _WORD):
                    starts[begun], ends[ended] = at, at
                    begun += kind != _SPACE
                    ended += previous != _SPACE
                previous = kind
            at += size
        if previous != _SPACE:
            ends[ended] = end
            ended += 1
        offsets[row + 1] = begun
    return begun
