"""Spans of a text are turned into spans of its tokens here, since the tokenizer does not tell where a token lies.

Most models' tokens spell their text byte for byte, so their sizes give their places. For any other text, what comes
before a place is tokenized again, from the last special token on, and is compared with the whole.
"""

import bisect
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import (
    BINARY,
    Indices,
    Mask,
    data_of,
    mask_of,
    offsets_of,
    ranges,
    take,
    text_array,
)
from recordmill.transforms.text.vocabulary import Vocabulary


def tokens_in_spans(texts: pa.Array, offsets: Indices, ids: Indices, spans: Indices, vocabulary: Vocabulary) -> Mask:
    """Return for each id whether its token overlaps a span. A span is a row, and the bytes of its start and end."""
    rows, starts, ends = spans[spans[:, 1] < spans[:, 2]].T
    spelled = take(vocabulary.token_bytes, ids)
    places = offsets_of(spelled)
    respelled = text_array(places[offsets], data_of(spelled), BINARY)
    firsts = np.searchsorted(places, places[offsets[rows]] + starts, side="right") - 1
    lasts = np.searchsorted(places, places[offsets[rows]] + ends)
    is_exact = mask_of(pc.equal(respelled, texts.cast(BINARY)))
    for row, indices in groupby(np.flatnonzero(~is_exact[rows]).tolist(), rows.__getitem__):
        text = _Text(texts[row].as_py().encode(), ids[offsets[row] : offsets[row + 1]], vocabulary)
        for index in indices:
            first, last = text.tokens_before(starts[index]), text.tokens_through(ends[index])
            firsts[index], lasts[index] = offsets[row] + first, offsets[row] + max(first, last)
    found = np.zeros(len(ids), np.bool_)
    found[ranges(firsts, lasts - firsts)] = True
    return found


class _Text:
    """A text whose tokens do not spell it. Nothing merges across a special token, so tokenizing can restart at one."""

    def __init__(self, text: bytes, ids: Indices, vocabulary: Vocabulary) -> None:
        assert vocabulary.model is not None
        self._text, self._ids, self._model = text, ids, vocabulary.model
        self._bytes, self._tokens, at = [0], [0], 0
        """Where each special token starts, in the text and among the ids."""
        controls = np.flatnonzero(vocabulary.is_control[ids])
        for index, token in zip(
            controls.tolist(), take(vocabulary.token_bytes, ids[controls]).to_pylist(), strict=True
        ):
            if (at := text.find(token, at)) < 0:  # Normalizing has made it of other text.
                self._bytes, self._tokens = [0], [0]
                break
            self._bytes.append(at)
            self._tokens.append(index)
            at += len(token)

    def tokens_before(self, place: int) -> int:
        return self._split(place)[0]

    def tokens_through(self, place: int) -> int:
        shared, others = self._split(place)
        # The last characters may have merged with what follows them.
        last, rest = shared, len(self._model.decode(others.tolist()))
        while last < len(self._ids) and len(self._model.decode(self._ids[shared:last].tolist())) < rest:
            last += 1
        return last

    def _split(self, place: int) -> tuple[int, Indices]:
        """Return how many of the ids the text before a place has too, and its other ids."""
        restart = max(bisect.bisect_left(self._bytes, place) - 1, 0)
        first, own = (
            self._tokens[restart],
            self._model.encode([self._text[self._bytes[restart] : place].decode()], "chat")[1],
        )
        shared = _shared_length(own, self._ids[first:])
        return first + shared, own[shared:]


def _shared_length(part: Indices, whole: Indices) -> int:
    size = min(len(part), len(whole))
    return int(np.append(part[:size] != whole[:size], True).argmax())
