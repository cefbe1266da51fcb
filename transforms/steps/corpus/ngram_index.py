"""An index of the n-grams of a benchmark's items, and the search for them in other texts.

The n-grams vary in length, since a short item counts as one. Every n-gram, and its prefix of the least length, sets a
bit in a Bloom filter, so that most words of a text cost one hash and one test.
"""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, empty, list_array, number_array, offsets_from, take
from recordmill.transforms.kernels.hashing import scramble
from recordmill.transforms.kernels.intrinsics import shift_right, wrapping_multiply
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.steps.corpus.texts import hash_texts
from recordmill.transforms.text.word_hashes import extend_ngram, hash_ngrams, word_hashes

_MIN_WORDS = 4
"""An item with fewer words than an n-gram is matched whole if it has this many. A shorter one must equal the text."""
_BITS_PER_NGRAM = 128
_SPREAD = 0x2545F4914F6CDD1D


def hash_items(items: pa.Array, ngram: int) -> tuple[pa.Array, pa.Array]:
    """Return two lists for each item: the hashes of its n-grams, and of their prefixes."""
    offsets, words = word_hashes(items)
    lengths = np.diff(offsets)
    short, text_hashes = _short_texts(items, lengths, ngram)
    counts = np.where(lengths >= min(ngram, _MIN_WORDS), np.maximum(lengths - ngram, 0) + 1, 0)
    counts[short] = 1
    starts = offsets_from(counts)
    ngrams, prefixes = empty(starts[-1]), empty(starts[-1])
    _hash_items(offsets, words, starts, ngram, empty(lengths.max(initial=0)), ngrams, prefixes)
    ngrams[starts[short]] = prefixes[starts[short]] = text_hashes
    return list_array(starts, number_array(ngrams)), list_array(starts, number_array(prefixes))


def _short_texts(texts: pa.Array, lengths: Indices, ngram: int) -> tuple[Indices, Indices]:
    """Return the rows that are too short for an n-gram but not empty, and a hash of each one's words and symbols."""
    rows = np.flatnonzero(lengths < min(ngram, _MIN_WORDS))
    if not len(rows):
        return rows, rows
    offsets, words = word_hashes(take(texts, rows), symbols=True)
    is_filled = np.diff(offsets) > 0
    return rows[is_filled], hash_texts(offsets, words)[is_filled]


class NgramIndex:
    """Sorted hashes of n-grams, behind a Bloom filter."""

    def __init__(self, ngrams: Indices, prefixes: Indices, ngram: int) -> None:
        """Index the flattened results of `hash_items`. Of equal n-grams, a search finds the first."""
        self._ngram, self._order = ngram, sort_order(ngrams)
        self._ngrams = ngrams[self._order]
        bits = min(max(len(ngrams) * _BITS_PER_NGRAM, 1 << 10).bit_length(), 30)
        self._shift, self._filter = 64 - bits, np.zeros(1 << bits - 3, np.uint8)
        for hashes in (prefixes, ngrams):
            slots = (hashes * _SPREAD).view(np.uint64) >> np.uint64(self._shift)
            np.bitwise_or.at(self._filter, slots >> np.uint64(3), (1 << (slots & np.uint64(7))).astype(np.uint8))

    def search(self, texts: pa.Array) -> tuple[Indices, Indices]:
        """Return for each text the index of its first indexed n-gram, or -1, and the word at which that starts."""
        offsets, words = word_hashes(texts)
        found, word_indices = np.full(len(offsets) - 1, -1), np.zeros(len(offsets) - 1, np.int64)
        scratch = empty(np.diff(offsets).max(initial=0))
        _search(offsets, words, self._ngram, self._ngrams, self._filter, self._shift, scratch, found, word_indices)
        short, text_hashes = _short_texts(texts, np.diff(offsets), self._ngram)
        first, last = (np.searchsorted(self._ngrams, text_hashes, side) for side in ("left", "right"))
        found[short] = np.where(first < last, first, -1)
        found[found >= 0] = self._order[found[found >= 0]]
        return found, word_indices


@kernel
def _hash_items(
    offsets: Ints, words: Ints, starts: Ints, ngram: int, scratch: OutInts, ngrams: OutInts, prefixes: OutInts
) -> None:
    for item in range(len(offsets) - 1):
        start, end, count = offsets[item], offsets[item + 1], starts[item + 1] - starts[item]
        if end - start < min(ngram, _MIN_WORDS):
            continue
        hash_ngrams(words, start, end, min(ngram, end - start), scratch)
        for index in range(count):
            ngrams[starts[item] + index] = scramble(scratch[index])
        hash_ngrams(words, start, end, min(ngram, _MIN_WORDS), scratch)
        for index in range(count):
            prefixes[starts[item] + index] = scratch[index]


@inline
def _may_contain(bits: Bytes, shift: int, gram: int) -> int:
    slot = shift_right(wrapping_multiply(gram, _SPREAD), shift)
    return bits[slot >> 3] >> (slot & 7) & 1


@inline
def _find(ngrams: Ints, bits: Bytes, shift: int, gram: int) -> int:
    if not _may_contain(bits, shift, gram):
        return -1
    low, high = 0, len(ngrams)
    while low < high:
        middle = (low + high) // 2
        if ngrams[middle] < gram:
            low = middle + 1
        else:
            high = middle
    return low if low < len(ngrams) and ngrams[low] == gram else -1


@kernel
def _search(
    offsets: Ints,
    words: Ints,
    ngram: int,
    ngrams: Ints,
    bits: Bytes,
    shift: int,
    scratch: OutInts,
    found: OutInts,
    word_indices: OutInts,
) -> None:
    least = min(ngram, _MIN_WORDS)
    for row in range(len(found)):
        start, end = offsets[row], offsets[row + 1]
        for index in range(hash_ngrams(words, start, end, least, scratch)):
            gram = scratch[index]
            if not _may_contain(bits, shift, gram):
                continue
            match = _find(ngrams, bits, shift, scramble(gram))
            for at in range(start + index + least, min(start + index + ngram, end)):
                if match < 0:
                    gram = extend_ngram(gram, words[at])
                    match = _find(ngrams, bits, shift, scramble(gram))
            if match >= 0:
                found[row], word_indices[row] = match, index
                break
