"""The texts that `near_dedupe` and `decontaminate` compare, and their excerpts for the report."""

import bisect
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.transforms.kernels.arrays import STRING, Indices, items_of, list_array, number_array, numbers_of, take
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.steps.base.node import ReadAs
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.text.word_hashes import word_hashes

_SHORT_WORDS = 20
"""Texts with fewer words are compared with their symbols."""
_EXCERPT_LENGTH, _EXCERPT_LEAD = 400, 60


def bind_compared_text(scope: Scope, name: str, how: ReadAs = ReadAs.VALUE) -> None:
    """Declare the text that a step compares. The step reports each dropped row's file and line, so rows need those."""
    scope.read(name, "from", how=how)
    scope.read_split()
    if not scope.has_source_rows:
        raise SpecError("this compares the source's rows, which `pack` has cut up and joined; put it before `pack`")


def compared_words(texts: pa.Array) -> tuple[Indices, Indices]:
    """Return `word_hashes`, with the symbols of the short texts."""
    offsets, words = word_hashes(texts)
    short = np.flatnonzero(np.diff(offsets) < _SHORT_WORDS)
    if not len(short):
        return offsets, words
    rows = np.arange(len(texts))
    rows[short] = len(texts) + np.arange(len(short))
    short_offsets, short_words = word_hashes(take(texts, short), symbols=True)
    both = list_array(np.append(offsets, len(words) + short_offsets[1:]), number_array(np.append(words, short_words)))
    offsets, items = items_of(take(both, rows))
    return offsets, numbers_of(items, np.int64)


def hash_texts(offsets: Indices, words: Indices) -> Indices:
    """Return one hash for each text that `word_hashes` gave."""
    return hash_spans(Spans(words.view(np.uint8), 8 * offsets[:-1], 8 * offsets[1:]))


def excerpt_of(value: Any, word: int = 0) -> str:
    """Return the part of a text, or of a list of them, that begins a little before the word with this index."""
    text = _join_texts(value)

    def words_before(end: int) -> int:
        return len(word_hashes(pa.array([text[:end]], STRING))[1])

    start = max(bisect.bisect_right(range(len(text) + 1), word, key=words_before) - 1 - _EXCERPT_LEAD, 0) if word else 0
    return "..." * bool(start) + text[start : start + _EXCERPT_LENGTH] + "..." * (len(text) > start + _EXCERPT_LENGTH)


def _join_texts(value: Any) -> str:
    return "\n".join(map(_join_texts, value)) if isinstance(value, list) else value or ""
