"""A cache of each word's WordPiece ids, so that the library encodes only new words."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, data_of, empty, offsets_of
from recordmill.transforms.kernels.intrinsics import LANES, load8, match_mask, trailing_zeros
from recordmill.transforms.kernels.jit import Bytes, Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.table import UNKNOWN, TokenTable

_MAX_WORDS, _MAX_BYTES = 1 << 20, 32 << 20
"""Past either size, the cache is cleared."""
_COUNT_BITS = 31
"""A word's entry is `offset of its first id << _COUNT_BITS | number of ids`."""


class WordCache:
    """One thread's cache in front of an `encode` function, which returns offsets and ids."""

    def __init__(self, encode: Callable[[pa.Array], tuple[Indices, Indices]]) -> None:
        self._encode = encode
        self._table, self._ids = TokenTable(), np.zeros(0, np.int64)

    def encode(self, texts: pa.Array) -> tuple[Indices, Indices]:
        """Return the offsets of each text's ids, and the ids. No text may be null."""
        if self._table.size > _MAX_WORDS or self._table.nbytes > _MAX_BYTES:
            self._table, self._ids = TokenTable(), np.zeros(0, np.int64)
        word_offsets, words = _split_words(texts)
        entries = self._table.lookup(words)
        if len(new := np.flatnonzero(entries == UNKNOWN)):
            self._add_words(TokenTable(words[new]))
            entries[new] = self._table.lookup(words[new])
        offsets = empty(len(word_offsets))
        ids = empty(_count_ids(entries, word_offsets, offsets))
        _copy_ids(entries, self._ids, ids)
        return offsets, ids

    def _add_words(self, words: TokenTable) -> None:
        offsets, ids = self._encode(words.tokens)
        self._table.add(words.spans, (offsets[:-1] + len(self._ids)) << _COUNT_BITS | np.diff(offsets))
        self._ids = np.concatenate([self._ids, ids])


def _split_words(texts: pa.Array) -> tuple[Indices, Spans]:
    """Split only at spaces, tabs and line ends. BERT deletes some other white space, joining the words around it."""
    data, bounds = data_of(texts), offsets_of(texts)
    capacity = int(bounds[-1] - bounds[0]) // 2 + len(texts) + 1
    offsets, starts, ends = empty(len(texts) + 1), empty(capacity), empty(capacity)
    count = _split_at_spaces(data, bounds, offsets, starts, ends)
    return offsets, Spans(data, starts[:count], ends[:count])


@inline
def _is_space(byte: int) -> bool:
    return byte == 0x20 or byte == 0x0A or byte == 0x09 or byte == 0x0D


@kernel
def _split_at_spaces(data: Bytes, bounds: Ints, offsets: OutInts, starts: OutInts, ends: OutInts) -> int:
    count = offsets[0] = 0
    for row in range(len(bounds) - 1):
        start = at = bounds[row]
        end = bounds[row + 1]
        while at < end:
            if at + LANES <= len(data):
                size = min(LANES, end - at)
                spaces = match_mask(data, at, 0x20) | match_mask(data, at, 0x0A)
                spaces = (spaces | match_mask(data, at, 0x09) | match_mask(data, at, 0x0D)) & (1 << size) - 1
            else:
                size, spaces = 1, int(_is_space(load8(data, at)))
            while spaces:
                starts[count], ends[count] = start, at + trailing_zeros(spaces)
                following = ends[count] + 1
                count += ends[count] > start
                start = following
                spaces &= spaces - 1
            at += size
        starts[count], ends[count] = start, end
        count += end > start
        offsets[row + 1] = count
    return count


@kernel
def _count_ids(entries: Ints, word_offsets: Ints, offsets: OutInts) -> int:
    total = offsets[0] = 0
    for row in range(len(word_offsets) - 1):
        for word in range(word_offsets[row], word_offsets[row + 1]):
            total += entries[word] & (1 << _COUNT_BITS) - 1
        offsets[row + 1] = total
    return total


@kernel
def _copy_ids(entries: Ints, cached_ids: Ints, ids: OutInts) -> None:
    at = 0
    for entry in entries:
        first = entry >> _COUNT_BITS
        for index in range(entry & (1 << _COUNT_BITS) - 1):
            ids[at] = cached_ids[first + index]
            at += 1
