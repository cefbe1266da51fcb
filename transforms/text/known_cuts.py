"""jieba is slow, so a local build remembers where it cut each text while counting, at one bit for each byte."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np

from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.jit import Bytes, Ints, OutFlags, kernel
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.text.table import UNKNOWN, TokenTable

MOST_BYTES = 256 << 20
"""Once the cuts take this much memory, further texts are cut again in each pass."""
_BYTES_PER_TEXT = 80
"""About what a text's entry in the table takes."""


class KnownCuts:
    """Knows a text by 128 bits of hashes. A text's *marks* say of each of its bytes whether a token ends with it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._table = TokenTable()
        self._bits, self._used = np.empty(MOST_BYTES, np.uint8), 0  # Only the pages that are written take memory.

    def recall(self, texts: Spans, marks: Mask) -> Mask:
        """Set the marks of the texts that are known, and return which those are."""
        keys = _keys(texts)[1]
        with self._lock:
            places = self._table.lookup(keys)
        _unpack(self._bits, places, np.ascontiguousarray(texts.starts), np.ascontiguousarray(texts.ends), marks)
        return places != UNKNOWN

    def remember(self, texts: Spans, marks: Mask) -> None:
        (hashes, keys), packed = _keys(texts), np.packbits(marks, bitorder="little")
        distinct = np.unique(hashes, return_index=True)[1]
        with self._lock:
            new = distinct[self._table.lookup(keys[distinct]) == UNKNOWN]
            if len(new) and self._used + len(packed) + (self._table.size + len(new)) * _BYTES_PER_TEXT <= MOST_BYTES:
                self._bits[self._used : self._used + len(packed)] = packed
                self._table.add(keys[new], 8 * self._used + texts.starts[new])
                self._used += len(packed)


_open: list[KnownCuts] = []


def known_cuts() -> KnownCuts | None:
    """Return the cuts of a build that is running in this process. Any build's will do, as the cuts are the same."""
    return next(iter(_open), None)


@contextlib.contextmanager
def remembering_cuts() -> Iterator[None]:
    _open.append(cuts := KnownCuts())
    try:
        yield
    finally:
        _open.remove(cuts)


def _keys(texts: Spans) -> tuple[Indices, Spans]:
    """Return a hash of each text, none of which is empty, and its key: that hash, and one of all but its first byte."""
    hashes = hash_spans(texts)
    pairs = np.column_stack([hashes, hash_spans(Spans(texts.data, texts.starts + 1, texts.ends))])
    bounds = 16 * np.arange(len(texts) + 1)
    return hashes, Spans(pairs.view(np.uint8).ravel(), bounds[:-1], bounds[1:])


@kernel
def _unpack(bits: Bytes, places: Ints, starts: Ints, ends: Ints, marks: OutFlags) -> None:
    for row in range(len(places)):
        if places[row] != UNKNOWN:
            for index in range(ends[row] - starts[row]):
                place = places[row] + index
                marks[starts[row] + index] = bits[place >> 3] >> (place & 7) & 1
