"""Exact Jaccard indices of candidate pairs, from their sets of n-grams."""

from collections.abc import Iterator
from itertools import islice, pairwise
from typing import IO

import numpy as np

from recordmill.transforms.kernels.arrays import Indices, empty, offsets_from
from recordmill.transforms.kernels.hashing import combine, scramble
from recordmill.transforms.kernels.intrinsics import leading_zeros
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.steps.base.keys import run_offsets
from recordmill.transforms.steps.corpus import minhash
from recordmill.transforms.steps.corpus.clusters import (
    WINDOW,
    compress_paths,
    find_root,
    rows_with_shared_keys,
    similarity_sort_key,
)
from recordmill.transforms.steps.corpus.minhash import differences
from recordmill.transforms.text.word_hashes import hash_ngrams

_GRAMS_AT_ONCE = 1 << 19


class CandidateTexts:
    """The signatures and n-grams of candidates. The n-grams wait in a file, since one group may not fit in memory."""

    def __init__(self, file: IO[bytes], ngram: int, similarity: float) -> None:
        self._file, self._ngram, self._similarity = file, ngram, similarity
        self._width, self._max_differences = minhash.band_width(similarity), minhash.max_differences(similarity)
        self._chunks: list[tuple[Indices, ...]] = []

    def add(self, groups: Indices, hashes: Indices, offsets: Indices, words: Indices) -> None:
        """Add the texts that have words. Texts with the same hash must be equal, and in one group."""
        signatures = minhash.signatures(offsets, words, self._ngram, self._width)
        rows, longest = signatures.rows, int(np.diff(offsets).max(initial=0))
        grams, sizes = empty(offsets[-1]), empty(len(rows))
        _distinct_grams(offsets, words, rows, self._ngram, empty(longest), _new_table(longest), sizes, grams)
        starts = self._file.tell() + 8 * offsets_from(sizes)[:-1]
        self._file.write(grams[: sizes.sum()].data)
        self._chunks.append((hashes[rows], groups[rows], starts, sizes, signatures.sketches, *signatures.keys.T))

    def clusters(self, wanted: Indices) -> Indices:
        """Return a cluster number for each of these hashes. Texts that a chain of duplicates connects share one.

        A text is compared with its neighbours in its group under each band's key, whatever order the texts came in.
        """
        columns = (np.concatenate(arrays) for arrays in zip(*self._chunks, strict=True))
        hashes, distinct = np.unique(next(columns), return_index=True)
        columns = (column[distinct] for column in columns)
        groups, starts, sizes, sketches = islice(columns, 4)
        parents = np.arange(len(hashes))
        for keys in columns:
            rows, windows = _rows_to_compare(groups, keys, sketches, parents)
            for start, stop in _pieces(sizes[rows]):
                first = windows[start]
                loaded = rows[first:stop]
                offsets, grams = offsets_from(sizes[loaded]), self._read(starts[loaded], sizes[loaded])
                texts = loaded, sketches[loaded].reshape(-1), offsets, grams
                table = _new_table(int(sizes[loaded].max()))
                _link_duplicates(
                    *texts, windows[start:stop] - first, self._max_differences, self._similarity, table, parents
                )
            compress_paths(parents)
        return parents[np.searchsorted(hashes, wanted)]

    def _read(self, starts: Indices, sizes: Indices) -> Indices:
        pieces = []
        for start, size in zip(starts.tolist(), sizes.tolist(), strict=True):
            self._file.seek(start)
            pieces.append(self._file.read(8 * size))
        return np.frombuffer(b"".join(pieces), np.int64)


def _rows_to_compare(groups: Indices, keys: Indices, sketches: Indices, roots: Indices) -> tuple[Indices, Indices]:
    """Return the texts that share a key with one of another cluster, in order, and where each one's window starts."""
    band_keys = combine(groups, keys)
    rows = rows_with_shared_keys(band_keys)
    if not len(rows):
        return rows, rows
    offsets = run_offsets(band_keys[rows])
    is_open = np.minimum.reduceat(roots[rows], offsets[:-1]) < np.maximum.reduceat(roots[rows], offsets[:-1])
    rows, counts = rows[np.repeat(is_open, np.diff(offsets))], np.diff(offsets)[is_open]
    rows = rows[sort_order(band_keys[rows], similarity_sort_key(keys, sketches, rows))]
    return rows, np.maximum(np.repeat(offsets_from(counts)[:-1], counts), np.arange(len(rows)) - WINDOW)


def _pieces(sizes: Indices) -> Iterator[tuple[int, int]]:
    return pairwise(run_offsets(np.cumsum(sizes) // _GRAMS_AT_ONCE).tolist() if len(sizes) else [])


def _new_table(most_grams: int) -> Indices:
    return empty(8 * most_grams + 1)


@inline
def _clear(table: OutInts, grams: int) -> int:
    """Empty enough of a hash table for so many n-grams to fill at most a quarter, and return the mask of its slots."""
    mask = (1 << 64 - leading_zeros(4 * grams - 1)) - 1
    for slot in range(mask + 1):
        table[slot] = 0
    return mask


@inline
def _slot(table: OutInts, mask: int, gram: int) -> int:
    """Return the slot that holds an n-gram, or else the empty one for it."""
    slot = gram & mask
    while table[slot] != gram and table[slot]:
        slot = slot + 1 & mask
    return slot


@kernel
def _distinct_grams(
    offsets: Ints, words: Ints, rows: Ints, ngram: int, scratch: OutInts, table: OutInts, sizes: OutInts, grams: OutInts
) -> None:
    size = 0
    for text in range(len(rows)):
        start, end, before = offsets[rows[text]], offsets[rows[text] + 1], size
        count = hash_ngrams(words, start, end, min(ngram, end - start), scratch)
        mask = _clear(table, count)
        for index in range(count):
            gram = scramble(scratch[index]) | 1 << 62  # No n-gram is 0, which marks an empty slot.
            slot = _slot(table, mask, gram)
            if not table[slot]:
                table[slot] = grams[size] = gram
                size += 1
        sizes[text] = size - before


@inline
def _is_similar(table: OutInts, mask: int, size: int, grams: Ints, start: int, end: int, similarity: float) -> bool:
    """Return whether the `size` n-grams in the table and those from `start` to `end` reach this Jaccard index."""
    shared, either = end - start, size
    for at in range(start, end):
        if not table[_slot(table, mask, grams[at])]:
            shared, either = shared - 1, either + 1
            if shared / either < similarity:
                return False
    return shared / either >= similarity


@kernel
def _link_duplicates(
    rows: Ints,
    sketches: Ints,
    offsets: Ints,
    grams: Ints,
    windows: Ints,
    limit: int,
    similarity: float,
    table: OutInts,
    parents: OutInts,
) -> None:
    """Compare each of the last texts, which have `windows`, with those in its window whose sketches are alike."""
    for index in range(len(windows)):
        text, mask = len(rows) - len(windows) + index, 0
        size = offsets[text + 1] - offsets[text]
        for other in range(text - 1, windows[index] - 1, -1):
            ours, theirs = find_root(parents, rows[text]), find_root(parents, rows[other])
            if ours == theirs or differences(sketches, text, other) > limit:
                continue
            if not mask:
                mask = _clear(table, size)
                for at in range(offsets[text], offsets[text + 1]):
                    table[_slot(table, mask, grams[at])] = grams[at]
            if _is_similar(table, mask, size, grams, offsets[other], offsets[other + 1], similarity):
                parents[max(ours, theirs)] = min(ours, theirs)
