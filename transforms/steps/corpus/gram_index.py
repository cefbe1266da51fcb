"""The runs of words of a benchmark's items are indexed here, and looked for in other texts.

Runs have a few lengths, since a short item is one run. Every run, and its opening of the least length, sets
a bit in a filter, so that most places in a text cost one hash and one test.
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

_LEAST_WORDS = 4
"""An item with fewer words than an n-gram is matched whole if it has this many. A shorter one must equal the text."""
_BITS_PER_RUN = 128
_SPREAD = 0x2545F4914F6CDD1D


def runs_of_items(items: pa.Array, ngram: int) -> tuple[pa.Array, pa.Array]:
    """Return two lists for each item: the hashes of its runs, and of their openings."""
    offsets, words = word_hashes(items)
    lengths = np.diff(offsets)
    short, wholes = _short_texts(items, lengths, ngram)
    counts = np.where(lengths >= min(ngram, _LEAST_WORDS), np.maximum(lengths - ngram, 0) + 1, 0)
    counts[short] = 1
    starts = offsets_from(counts)
    runs, openings = empty(starts[-1]), empty(starts[-1])
    _hash_items(offsets, words, starts, ngram, empty(lengths.max(initial=0)), runs, openings)
    runs[starts[short]] = openings[starts[short]] = wholes
    return list_array(starts, number_array(runs)), list_array(starts, number_array(openings))


def _short_texts(texts: pa.Array, lengths: Indices, ngram: int) -> tuple[Indices, Indices]:
    """Return the rows that are too short for a run but not empty, and a hash of each one's words and symbols."""
    rows = np.flatnonzero(lengths < min(ngram, _LEAST_WORDS))
    if not len(rows):
        return rows, rows
    offsets, words = word_hashes(take(texts, rows), symbols=True)
    is_filled = np.diff(offsets) > 0
    return rows[is_filled], hash_texts(offsets, words)[is_filled]


class GramIndex:
    def __init__(self, runs: Indices, openings: Indices, ngram: int) -> None:
        """Index the results of `runs_of_items`, end to end. Of equal runs, the first is the one that is found."""
        self._ngram, self._order = ngram, sort_order(runs)
        self._runs = runs[self._order]
        bits = min(max(len(runs) * _BITS_PER_RUN, 1 << 10).bit_length(), 30)
        self._shift, self._filter = 64 - bits, np.zeros(1 << bits - 3, np.uint8)
        for hashes in (openings, runs):
            slots = (hashes * _SPREAD).view(np.uint64) >> np.uint64(self._shift)
            np.bitwise_or.at(self._filter, slots >> np.uint64(3), (1 << (slots & np.uint64(7))).astype(np.uint8))

    def search(self, texts: pa.Array) -> tuple[Indices, Indices]:
        """Return for each text the index of the first run that it holds, or -1, and at which of its words."""
        offsets, words = word_hashes(texts)
        found, places = np.full(len(offsets) - 1, -1), np.zeros(len(offsets) - 1, np.int64)
        scratch = empty(np.diff(offsets).max(initial=0))
        _search(offsets, words, self._ngram, self._runs, self._filter, self._shift, scratch, found, places)
        short, wholes = _short_texts(texts, np.diff(offsets), self._ngram)
        first, last = (np.searchsorted(self._runs, wholes, side) for side in ("left", "right"))
        found[short] = np.where(first < last, first, -1)
        found[found >= 0] = self._order[found[found >= 0]]
        return found, places


@kernel
def _hash_items(
    offsets: Ints, words: Ints, starts: Ints, ngram: int, scratch: OutInts, runs: OutInts, openings: OutInts
) -> None:
    for item in range(len(offsets) - 1):
        start, end, count = offsets[item], offsets[item + 1], starts[item + 1] - starts[item]
        if end - start < min(ngram, _LEAST_WORDS):
            continue
        hash_ngrams(words, start, end, min(ngram, end - start), scratch)
        for index in range(count):
            runs[starts[item] + index] = scramble(scratch[index])
        hash_ngrams(words, start, end, min(ngram, _LEAST_WORDS), scratch)
        for index in range(count):
            openings[starts[item] + index] = scratch[index]


@inline
def _may_hold(bits: Bytes, shift: int, run: int) -> int:
    slot = shift_right(wrapping_multiply(run, _SPREAD), shift)
    return bits[slot >> 3] >> (slot & 7) & 1


@inline
def _find(runs: Ints, bits: Bytes, shift: int, run: int) -> int:
    if not _may_hold(bits, shift, run):
        return -1
    low, high = 0, len(runs)
    while low < high:
        middle = (low + high) // 2
        if runs[middle] < run:
            low = middle + 1
        else:
            high = middle
    return low if low < len(runs) and runs[low] == run else -1


@kernel
def _search(
    offsets: Ints,
    words: Ints,
    ngram: int,
    runs: Ints,
    bits: Bytes,
    shift: int,
    scratch: OutInts,
    found: OutInts,
    places: OutInts,
) -> None:
    least = min(ngram, _LEAST_WORDS)
    for row in range(len(found)):
        start, end = offsets[row], offsets[row + 1]
        for index in range(hash_ngrams(words, start, end, least, scratch)):
            run = scratch[index]
            if not _may_hold(bits, shift, run):
                continue
            match = _find(runs, bits, shift, scramble(run))
            for at in range(start + index + least, min(start + index + ngram, end)):
                if match < 0:
                    run = extend_ngram(run, words[at])
                    match = _find(runs, bits, shift, scramble(run))
            if match >= 0:
                found[row], places[row] = match, index
                break
