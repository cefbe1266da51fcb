"""The report shows a short stretch of a few dropped texts. It is cut out here."""

import bisect
from typing import Any

import pyarrow as pa

from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.text.word_hashes import word_hashes

_CHARACTERS, _BEFORE = 400, 60


def excerpt_of(value: Any, word: int = 0) -> str:
    """Return the part of a text, or of a list of them, that begins a little before the word with this index."""
    text = _joined(value)

    def words_before(end: int) -> int:
        return len(word_hashes(pa.array([text[:end]], STRING))[1])

    start = max(bisect.bisect_right(range(len(text) + 1), word, key=words_before) - 1 - _BEFORE, 0) if word else 0
    return "..." * bool(start) + text[start : start + _CHARACTERS] + "..." * (len(text) > start + _CHARACTERS)


def _joined(value: Any) -> str:
    return "\n".join(map(_joined, value)) if isinstance(value, list) else value or ""
