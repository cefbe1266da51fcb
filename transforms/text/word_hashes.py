"""Each word of a text becomes a 64-bit hash here, and so does each run of words.

Which rows are dropped as duplicates follows from these hashes, so they must never change.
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
from recordmill.transforms.text.folding import folded

_FIRST, _SECOND, _RUN = 0x6A09E667F3BCC909, 0x3C6EF372FE94F82B, 0x510E527FADE682D1
_HIGH_BITS = -0x7F7F7F7F7F7F7F80
_EDGES_AT_ONCE = 12
"""So many edges of each stretch are written whether or not it has them, since a branch that guesses costs more."""


def word_hashes(column: pa.Array, *, symbols: bool = False) -> tuple[Indices, Indices]:
    """Return the offsets of each row's words, and their hashes. The texts of a list follow one another.

    With `symbols`, each symbol such as `+` is a word too.
    """
    if is_list(column.type):
        lists, items = items_of(column)
        offsets, hashes = word_hashes(items, symbols=symbols)
        return offsets[lists], hashes
    if column.type != STRING and not pa.types.is_null(column.type):
        raise SpecError(f"this compares words, but the column holds {describe_type(column.type)}; derive text from it")
    filled = column.cast(STRING).fill_null("") if column.null_count or column.type != STRING else column
    texts = folded(filled, symbols=symbols)
    bounds = offsets_of(texts)
    edges = empty(np.diff(bounds).max(initial=0) + 2 * LANES)
    offsets, hashes = empty(len(bounds)), empty((bounds[-1] - bounds[0] + len(bounds)) // 2 + 1)
    _hash_words(data_of(texts), bounds, edges, offsets, hashes)
    return offsets, hashes[: offsets[-1]]


@inline
def extended(run: int, word: int) -> int:
    """Return the hash of a run of words with one more at its end. That of no words is 0."""
    return wrapping_add(wrapping_multiply(run, _RUN), word)


@inline
def hash_runs(words: Ints, start: int, end: int, length: int, out: OutInts) -> int:
    """Fill `out` with the hash of every run of `length` words between `start` and `end`, and return their number."""
    if end - start < length:
        return 0
    run, weight = 0, 1
    for at in range(start, start + length):
        run, weight = extended(run, words[at]), wrapping_multiply(weight, _RUN)
    out[0] = run
    for index in range(1, end - start - length + 1):
        leaving = wrapping_multiply(words[start + index - 1], -weight)
        run = extended(run, wrapping_add(words[start + index - 1 + length], leaving))
        out[index] = run
    return end - start - length + 1


@inline
def _in_words(data: Bytes, at: int, size: int) -> int:
    """Return a bit for each of `size` bytes, of at most `LANES`, that belongs to a word of a folded text."""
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
def _lowered(data: Bytes, start: int, size: int) -> int:
    """Return up to eight bytes of a word. The bit that makes a letter small is already set in a digit."""
    eight = first_word(data, start, size)
    return eight | shift_right(~eight & _HIGH_BITS, 2)


@kernel
def _hash_words(data: Bytes, bounds: Ints, edges: OutInts, offsets: OutInts, hashes: OutInts) -> None:
    words = offsets[0] = 0
    for row in range(len(bounds) - 1):
        end, count, carried = bounds[row + 1], 0, 0
        for at in range(bounds[row], end + 1, LANES):
            inside = _in_words(data, at, min(LANES, end - at))
            changes = (inside ^ (inside << 1 | carried)) & (1 << LANES) - 1
            carried, found = inside >> LANES - 1, count_ones(changes)
            for index in range(_EDGES_AT_ONCE):
                edges[count + index] = at + trailing_zeros(changes)
                changes &= changes - 1
            for index in range(_EDGES_AT_ONCE, found):
                edges[count + index] = at + trailing_zeros(changes)
                changes &= changes - 1
            count += found
        for index in range(count // 2):
            start, stop, state = edges[2 * index], edges[2 * index + 1], 0
            while True:
                first, second = _lowered(data, start, stop - start), _lowered(data, start + 8, max(stop - start - 8, 0))
                state = fold(first ^ _FIRST ^ state, second ^ _SECOND)
                start += 16
                if start >= stop:
                    break
            hashes[words + index] = state
        words += count // 2
        offsets[row + 1] = words
