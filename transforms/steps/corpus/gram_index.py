"""The runs of words of a benchmark's items are indexed here, and looked for in other texts.

Runs have a few lengths, since a short item is one run. Every run's opening, of the least length, sets a bit in a
filter, so that most places in a text cost one hash and one test.
"""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, empty, list_array, number_array, offsets_from
from recordmill.transforms.kernels.hashing import scramble
from recordmill.transforms.kernels.intrinsics import shift_right, wrapping_multiply
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.text.word_hashes import extended, hash_runs

LEAST_WORDS = 8
"""An item with fewer words than an n-gram is matched whole if it has this many."""
_BITS_PER_RUN = 64
_SPREAD = 0x2545F4914F6CDD1D


def runs_of_items(offsets: Indices, words: Indices, ngram: int) -> tuple[pa.Array, pa.Array]:
    """Return two lists for each item that `word_hashes` gave: the hashes of its runs, and of their openings."""
    lengths = np.diff(offsets)
    counts = np.where(lengths >= min(ngram, LEAST_WORDS), np.maximum(lengths - ngram, 0) + 1, 0)
    starts = offsets_from(counts)
    runs, openings = empty(starts[-1]), empty(starts[-1])
    _hash_items(offsets, words, starts, ngram, empty(lengths.max(initial=0)), runs, openings)
    return list_array(starts, number_array(runs)), list_array(starts, number_array(openings))


class GramIndex:
    def __init__(self, runs: Indices, openings: Indices, ngram: int) -> None:
        """Index the results of `runs_of_items`, end to end. Of equal runs, the first is the one that is found."""
        self._ngram, self._order = ngram, sort_order(runs)
        self._runs = runs[self._order]
        bits = min(max(len(runs) * _BITS_PER_RUN, 1 << 10).bit_length(), 30)
        self._shift, self._filter = 64 - bits, np.zeros(1 << bits - 3, np.uint8)
        slots = (openings * _SPREAD).view(np.uint64) >> np.uint64(self._shift)
        np.bitwise_or.at(self._filter, slots >> np.uint64(3), (1 << (slots & np.uint64(7))).astype(np.uint8))

    def search(self, offsets: Indices, words: Indices) -> tuple[Indices, Indices]:
        """Return for each text the index of the first run that it holds, or -1, and at which of its words."""
        found, places = np.full(len(offsets) - 1, -1), np.zeros(len(offsets) - 1, np.int64)
        scratch = empty(np.diff(offsets).max(initial=0))
        _search(offsets, words, self._ngram, self._runs, self._filter, self._shift, scratch, found, places)
        found[found >= 0] = self._order[found[found >= 0]]
        return found, places


@kernel
def _hash_items(
    offsets: Ints, words: Ints, starts: Ints, ngram: int, scratch: OutInts, runs: OutInts, openings: OutInts
) -> None:
    for item in range(len(offsets) - 1):
        start, end, count = offsets[item], offsets[item + 1], starts[item + 1] - starts[item]
        if not count:
            continue
        hash_runs(words, start, end, min(ngram, end - start), scratch)
        for index in range(count):
            runs[starts[item] + index] = scramble(scratch[index])
        hash_runs(words, start, end, min(ngram, LEAST_WORDS), scratch)
        for index in range(count):
            openings[starts[item] + index] = scratch[index]


@inline
def _find(runs: Ints, run: int) -> int:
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
    least = min(ngram, LEAST_WORDS)
    for row in range(len(found)):
        start, end = offsets[row], offsets[row + 1]
        for index in range(hash_runs(words, start, end, least, scratch)):
            run = scratch[index]
            slot = shift_right(wrapping_multiply(run, _SPREAD), shift)
            if not bits[slot >> 3] >> (slot & 7) & 1:
                continue
            match = _find(runs, scramble(run))
            for at in range(start + index + least, min(start + index + ngram, end)):
                if match < 0:
                    run = extended(run, words[at])
                    match = _find(runs, scramble(run))
            if match >= 0:
                found[row], places[row] = match, index
                break
