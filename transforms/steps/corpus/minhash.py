"""MinHash signatures: the least value that each of 128 hash functions gives any n-gram of a text.

Two signatures agree in a value with the probability of the texts' Jaccard index. A signature is shuffled as keys and a
sketch. Each key is the hash of a band of values, so texts that share a key are worth comparing. The sketch has four
bits of each value, which estimate the index well enough to rule out most dissimilar pairs.
"""

import functools
import math
from dataclasses import dataclass
from typing import Annotated, Any

import numba
import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.hashing import combine, scramble
from recordmill.transforms.kernels.intrinsics import count_ones, fold, shift_right
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel
from recordmill.transforms.text.word_hashes import extend_ngram, hash_ngrams

_HASH_COUNT = 128
SKETCH_WORDS = _HASH_COUNT // 16
"""The number of 64-bit integers in a sketch."""
_MIN_RECALL = 0.9
"""Two texts of exactly the given similarity share a key with at least this probability."""
_DEVIATIONS = 2.5
"""With this margin, the sketches rule out less than 1% of the pairs of exactly the given similarity."""
_MIX = 0x2545F4914F6CDD1D

_Halves = Annotated[NDArray[np.uint32], numba.types.Array(numba.uint32, 1, "C")]


@dataclass(frozen=True)
class Signatures:
    """The index, band keys and sketch of each text that has a word."""

    rows: Indices
    keys: Indices
    sketches: Indices


def band_width(similarity: float) -> int:
    """Return the widest band with which similar texts still share a key. Wider bands give fewer candidates."""
    widths = range(1, _HASH_COUNT + 1)
    return max(width for width in widths if 1 - (1 - similarity**width) ** (_HASH_COUNT // width) >= _MIN_RECALL)


def max_differences(similarity: float) -> int:
    """Return in how many values the sketches of texts worth comparing may differ. Unequal values agree in 1 of 16."""
    chance = (1 - similarity) * 15 / 16
    return math.ceil(_HASH_COUNT * chance + _DEVIATIONS * math.sqrt(_HASH_COUNT * chance * (1 - chance)))


def signatures(offsets: Indices, words: Indices, ngram: int, width: int) -> Signatures:
    """Return the signatures of the texts that `word_hashes` gave, with bands of this `width`."""
    lengths, bands = np.diff(offsets), _HASH_COUNT // width
    rows = np.flatnonzero(lengths)
    keys, sketches = np.empty((len(rows), bands), np.int64), np.empty((len(rows), SKETCH_WORDS), np.int64)
    grams, least = empty(lengths.max(initial=0) + 4), np.empty(_HASH_COUNT, np.uint32)
    _compute_signatures(
        offsets, words, rows, ngram, width, _multipliers(), grams, least, keys.reshape(-1), sketches.reshape(-1)
    )
    return Signatures(rows, keys, sketches)


@inline
def differences(sketches: Ints, first: int, second: int) -> int:
    """Return in how many values two sketches differ, given their rows."""
    count = 0
    for index in range(SKETCH_WORDS):
        bits = sketches[first * SKETCH_WORDS + index] ^ sketches[second * SKETCH_WORDS + index]
        bits |= shift_right(bits, 2)
        count += count_ones((bits | shift_right(bits, 1)) & 0x1111111111111111)
    return count


@functools.cache
def _multipliers() -> NDArray[np.uint32]:
    return (combine(_MIX, np.arange(_HASH_COUNT)) | 1).astype(np.uint32)


@inline
def _permute(gram: int, multiplier: int) -> np.uint32:
    """Return one hash function's value. Both halves of the n-gram's hash count, or short texts would collide."""
    return np.uint32(np.uint32(np.uint32(gram) * multiplier) ^ np.uint32(gram >> 32))


@inline
def _to_int64(value: np.uint32) -> Any:
    return np.int64(value)


@kernel
def _compute_signatures(
    offsets: Ints,
    words: Ints,
    rows: Ints,
    ngram: int,
    width: int,
    multipliers: _Halves,
    grams: OutInts,
    least: _Halves,
    keys: OutInts,
    sketches: OutInts,
) -> None:
    bands = _HASH_COUNT // width
    for index in range(len(rows)):
        start, end = offsets[rows[index]], offsets[rows[index] + 1]
        count = hash_ngrams(words, start, end, min(ngram, end - start), grams)
        for at in range(count, count + 3):  # The n-grams go four at a time, and a repeat changes no least value.
            grams[at] = grams[0]
        for function in range(len(least)):
            least[function] = 0xFFFFFFFF
        for at in range(0, count, 4):
            first, second = fold(grams[at], _MIX), fold(grams[at + 1], _MIX)
            third, fourth = fold(grams[at + 2], _MIX), fold(grams[at + 3], _MIX)
            for function in range(len(least)):
                multiplier = multipliers[function]
                one = min(_permute(first, multiplier), _permute(second, multiplier))
                other = min(_permute(third, multiplier), _permute(fourth, multiplier))
                least[function] = min(least[function], min(one, other))
        for band in range(bands):
            key = band + 1
            for function in range(band * width, (band + 1) * width):
                key = extend_ngram(key, _to_int64(least[function]))
            keys[index * bands + band] = scramble(key)
        for word in range(SKETCH_WORDS):
            bits = 0
            for function in range(16 * word, 16 * word + 16):
                bits = bits << 4 | fold(_to_int64(least[function]), _MIX) >> 28 & 15
            sketches[index * SKETCH_WORDS + word] = bits
