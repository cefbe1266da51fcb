"""Segment Chinese text with jieba.

jieba is slow, so a local build caches the token boundaries that it finds while counting, at one bit for each byte.
"""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING, Indices, Mask, data_of, offsets_of, ranges
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.jit import Bytes, Ints, OutFlags, kernel
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.runtime.offload import offload
from recordmill.transforms.text.table import UNKNOWN, TokenTable

MAX_BYTES = 256 << 20
"""Once the cache takes this much memory, further texts are segmented again in each pass."""
_BYTES_PER_TEXT = 80
"""The approximate size of a text's entry in the table."""


def jieba_boundaries(lines: Spans, *, cache: bool) -> Indices:
    """Return 0 and the end offset of each token, for `lines` that cover their whole buffer.

    Cached lines are not segmented again. With `cache`, the others are added to the cache, if one is open.
    """
    # Any running build's cache will do, since the boundaries depend only on the text.
    known = next(iter(_open_caches), None)
    is_end = np.zeros(len(lines.data), np.bool_)
    new = lines[~known.look_up(lines, is_end)] if known else lines
    if len(new):
        joined = new.to_array()
        content = data_of(joined)[: offsets_of(joined)[-1]]
        last_bytes = offload(_run_jieba, content.tobytes(), size=16 * len(content))[1:] - 1
        if len(new) < len(lines):
            last_bytes = ranges(new.starts, new.ends - new.starts)[last_bytes]
        is_end[last_bytes] = True
        if known and cache:
            known.add(new, is_end)
    return np.concatenate([[0], np.flatnonzero(is_end) + 1])


def _run_jieba(content: bytes) -> Indices:
    import rjieba

    ends, start = [np.zeros(1, np.int64)], 0
    while start < len(content):
        end = content.find(b"\n", start + (1 << 16)) + 1 or len(content)
        ends.append(start + offsets_of(pa.array(rjieba.cut(content[start:end].decode()), STRING))[1:])
        start = end
    return np.concatenate(ends)


class _BoundaryCache:
    """Token boundaries by a 128-bit hash of the text. `is_end` flags each byte with which a token ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table = TokenTable()
        self._bits, self._used = np.empty(MAX_BYTES, np.uint8), 0  # Only the pages that are written take memory.

    def look_up(self, texts: Spans, is_end: Mask) -> Mask:
        """Fill in `is_end` for the cached texts, and return a mask of those texts."""
        keys = _cache_keys(texts)[1]
        with self._lock:
            bit_offsets = self._table.lookup(keys)
        _unpack_bits(
            self._bits, bit_offsets, np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.ends), is_end
        )
        return bit_offsets != UNKNOWN

    def add(self, texts: Spans, is_end: Mask) -> None:
        (hashes, keys), packed = _cache_keys(texts), np.packbits(is_end, bitorder="little")
        distinct = np.unique(hashes, return_index=True)[1]
        with self._lock:
            new = distinct[self._table.lookup(keys[distinct]) == UNKNOWN]
            if len(new) and self._used + len(packed) + (self._table.size + len(new)) * _BYTES_PER_TEXT <= MAX_BYTES:
                self._bits[self._used : self._used + len(packed)] = packed
                self._table.add(keys[new], 8 * self._used + texts.starts[new])
                self._used += len(packed)


_open_caches: list[_BoundaryCache] = []


@contextlib.contextmanager
def cache_jieba_boundaries() -> Iterator[None]:
    """Cache jieba's token boundaries in this process until the block ends."""
    _open_caches.append(cache := _BoundaryCache())
    try:
        yield
    finally:
        _open_caches.remove(cache)


def _cache_keys(texts: Spans) -> tuple[Indices, Spans]:
    """Return each non-empty text's hash, and its key: that hash and the hash of all but its first byte."""
    hashes = hash_spans(texts)
    pairs = np.column_stack([hashes, hash_spans(Spans(texts.data, texts.starts + 1, texts.ends))])
    bounds = 16 * np.arange(len(texts) + 1)
    return hashes, Spans(pairs.view(np.uint8).ravel(), bounds[:-1], bounds[1:])


@kernel
def _unpack_bits(bits: Bytes, bit_offsets: Ints, starts: Ints, ends: Ints, is_end: OutFlags) -> None:
    for row in range(len(bit_offsets)):
        if bit_offsets[row] != UNKNOWN:
            for index in range(ends[row] - starts[row]):
                bit = bit_offsets[row] + index
                is_end[starts[row] + index] = bits[bit >> 3] >> (bit & 7) & 1
