"""64-bit hashes of words and of word n-grams.

These hashes decide which rows are dropped as duplicates, so they must never change.
"""

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import STRING, Indices, data_of, empty, is_list, items_of, offsets_of
from recordmill.transforms.kernels.hashing import first_word
from recordmill.transforms.kernels.intrinsics import (
    LANES,
    above_mask,
    count_ones,
    fold,
    load8,
    shift_right,
    trailing_zeros,
    wrapping_add,
    wrapping_multiply,
)
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.text.folding import fold_texts

_SALT_1, _SALT_2, _MULTIPLIER = 0x6A09E667F3BCC909, 0x3C6EF372FE94F82B, 0x510E527FADE682D1
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
_UNROLLED_EDGES = 12
"""Word boundaries written per block of `LANES` bytes even if it has fewer: a mispredicted branch costs more."""


def word_hashes(column: pa.Array, *, symbols: bool = False) -> tuple[Indices, Indices]:
    """Return the offsets of each row's words, and their hashes.

    The texts of a list are treated as one text. With `symbols`, each symbol such as `+` is a word too.
    """
    if is_list(column.type):
        lists, items = items_of(column)
        offsets, hashes = word_hashes(items, symbols=symbols)
        return offsets[lists], hashes
    if column.type != STRING and not pa.types.is_null(column.type):
        raise SpecError(f"this compares words, but the column holds {describe_type(column.type)}; derive text from it")
    filled = column.cast(STRING).fill_null("") if column.null_count or column.type != STRING else column
    texts = fold_texts(filled, symbols=symbols)
    bounds = offsets_of(texts)
    edges = empty(np.diff(bounds).max(initial=0) + 2 * LANES)
    offsets, hashes = empty(len(bounds)), empty((bounds[-1] - bounds[0] + len(bounds)) // 2 + 1)
    _hash_words(data_of(texts), bounds, edges, offsets, hashes)
    return offsets, hashes[: offsets[-1]]


@inline
def extend_ngram(ngram: int, word: int) -> int:
    """Return the hash of an n-gram after appending `word`. The empty n-gram's hash is 0."""
    return wrapping_add(wrapping_multiply(ngram, _MULTIPLIER), word)


@inline
def hash_ngrams(words: Ints, start: int, end: int, length: int, out: OutInts) -> int:
    """Fill `out` with the rolling hash of each n-gram of `length` words in `words[start:end]`. Return the count."""
    if end - start < length:
        return 0
    ngram, weight = 0, 1
    for at in range(start, start + length):
        ngram, weight = extend_ngram(ngram, words[at]), wrapping_multiply(weight, _MULTIPLIER)
    out[0] = ngram
    for index in range(1, end - start - length + 1):
        leaving = wrapping_multiply(words[start + index - 1], -weight)
        ngram = extend_ngram(ngram, wrapping_add(words[start + index - 1 + length], leaving))
        out[index] = ngram
    return end - start - length + 1


@inline
def _word_mask(data: Bytes, at: int, size: int) -> int:
    """Return a bit mask of the word bytes among the `size` (at most `LANES`) bytes of folded text at `at`."""
    if at + LANES <= len(data):
        found = above_mask(data, at, 0x7F)
        for first, last in ((0x30, 0x39), (0x41, 0x5A), (0x61, 0x7A)):
            found |= above_mask(data, at, first - 1) & ~above_mask(data, at, last)
        return found & (1 << size) - 1
    found = 0
    for index in range(size):
        byte = load8(data, at + index)
        found |= int(byte >= 0x80 or 0x30 <= byte <= 0x39 or 0x61 <= byte | 0x20 <= 0x7A) << index
    return found


@inline
def _load_lowercase(data: Bytes, start: int, size: int) -> int:
    """Load up to eight bytes of a word, in ASCII lower case. Digits already have the lower-case bit set."""
    eight = first_word(data, start, size)
    return eight | shift_right(~eight & _HIGH_BITS, 2)


@kernel
def _hash_words(data: Bytes, bounds: Ints, edges: OutInts, offsets: OutInts, hashes: OutInts) -> None:
    words = offsets[0] = 0
    for row in range(len(bounds) - 1):
        end, count, carry = bounds[row + 1], 0, 0
        for at in range(bounds[row], end + 1, LANES):
            inside = _word_mask(data, at, min(LANES, end - at))
            changes = (inside ^ (inside << 1 | carry)) & (1 << LANES) - 1
            carry, found = inside >> LANES - 1, count_ones(changes)
            for index in range(_UNROLLED_EDGES):
                edges[count + index] = at + trailing_zeros(changes)
                changes &= changes - 1
            for index in range(_UNROLLED_EDGES, found):
                edges[count + index] = at + trailing_zeros(changes)
                changes &= changes - 1
            count += found
        for index in range(count // 2):
            start, stop, state = edges[2 * index], edges[2 * index + 1], 0
            while True:
                first, second = (
                    _load_lowercase(data, start, stop - start),
                    _load_lowercase(data, start + 8, max(stop - start - 8, 0)),
                )
                state = fold(first ^ _SALT_1 ^ state, second ^ _SALT_2)
                start += 16
                if start >= stop:
                    break
            hashes[words + index] = state
        words += count // 2
        offsets[row + 1] = words
