"""Map byte spans of a text to its tokens, since the tokenizer returns no offsets.

Most models' tokens concatenate to exactly their text, so the tokens' sizes give their offsets. For any other text, the
prefix before an offset is tokenized again, starting at the last special token, and compared with the whole text's ids.
"""

import bisect
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import BINARY, Indices, data_of, empty, mask_of, offsets_of, take, text_array
from recordmill.transforms.kernels.intrinsics import LANES
from recordmill.transforms.kernels.jit import Bytes, Ints, OutBytes, OutFlags, OutInts, kernel
from recordmill.transforms.kernels.spans import copy_short
from recordmill.transforms.text.vocabulary import Vocabulary


def annotate_spans(texts: pa.Array, offsets: Indices, ids: Indices, spans: Indices, vocabulary: Vocabulary) -> Indices:
    """Return 1 for each id whose token overlaps a span, and else -1. A span is (row, start byte, end byte)."""
    spans = spans[spans[:, 1] < spans[:, 2]]
    if not len(spans):  # As in the checks of a spec, which need not wait for `token_bytes`.
        return np.full(len(ids), -1)
    rows, starts, ends = np.ascontiguousarray(spans[np.lexsort((spans[:, 1], spans[:, 0]))].T)
    tokens, text_offsets = vocabulary.token_bytes, offsets_of(texts)
    bounds = offsets, text_offsets, np.searchsorted(rows, np.arange(len(texts) + 1))
    found, joined, is_exact = empty(len(ids)), empty(text_offsets[-1] + LANES, np.uint8), empty(len(texts), np.bool_)
    _annotate(data_of(tokens), offsets_of(tokens), ids, *bounds, starts, ends, found, joined, is_exact)
    is_exact &= mask_of(pc.equal(text_array(text_offsets, joined, BINARY), texts.cast(BINARY)))
    for row, indices in groupby(np.flatnonzero(~is_exact[rows]).tolist(), rows.__getitem__):
        own = slice(offsets[row], offsets[row + 1])
        text, found[own] = _InexactText(texts[row].as_py().encode(), ids[own], vocabulary), -1
        for index in indices:
            found[own][text.tokens_before(starts[index]) : text.tokens_through(ends[index])] = 1
    return found


@kernel
def _annotate(
    tokens: Bytes,
    token_offsets: Ints,
    ids: Ints,
    offsets: Ints,
    text_offsets: Ints,
    span_offsets: Ints,
    starts: Ints,
    ends: Ints,
    found: OutInts,
    joined: OutBytes,
    has_same_size: OutFlags,
) -> None:
    """Annotate each row's ids as if their tokens concatenate to its text. Concatenate them in `joined`, if they fit."""
    for row in range(len(has_same_size)):
        base, length = text_offsets[row], text_offsets[row + 1] - text_offsets[row]
        at, span, last_span = 0, span_offsets[row], span_offsets[row + 1]
        for index in range(offsets[row], offsets[row + 1]):
            first = token_offsets[ids[index]]
            size = token_offsets[ids[index] + 1] - first
            if at + size <= length:
                copy_short(joined, base + at, tokens, first, size)
            while span < last_span and ends[span] <= at:
                span += 1
            at += size
            found[index] = 1 if span < last_span and starts[span] < at else -1
        has_same_size[row] = at == length


class _InexactText:
    """A text that differs from its concatenated tokens.

    No merge crosses a special token, so tokenizing can restart at one.
    """

    def __init__(self, text: bytes, ids: Indices, vocabulary: Vocabulary) -> None:
        assert vocabulary.model is not None
        self._text, self._ids, self._model = text, ids, vocabulary.model
        self._bytes, self._tokens, at = [0], [0], 0
        """Where each special token starts: its byte in the text, and its index among the ids."""
        controls = np.flatnonzero(vocabulary.is_control[ids])
        control_bytes = take(vocabulary.token_bytes, ids[controls]).to_pylist()
        for index, token in zip(controls.tolist(), control_bytes, strict=True):
            if (at := text.find(token, at)) < 0:  # Normalization produced the token from other text.
                self._bytes, self._tokens = [0], [0]
                break
            self._bytes.append(at)
            self._tokens.append(index)
            at += len(token)

    def tokens_before(self, offset: int) -> int:
        """Return the number of tokens that end at or before a byte offset."""
        return self._tokenize_prefix(offset)[0]

    def tokens_through(self, offset: int) -> int:
        """Return the number of tokens needed to cover the text up to a byte offset."""
        shared, others = self._tokenize_prefix(offset)
        # The last characters may have merged with what follows them.
        last, rest = shared, len(self._model.decode(others.tolist()))
        while last < len(self._ids) and len(self._model.decode(self._ids[shared:last].tolist())) < rest:
            last += 1
        return last

    def _tokenize_prefix(self, offset: int) -> tuple[int, Indices]:
        """Tokenize the text before an offset. Return how many ids it shares with the whole text, and its other ids."""
        restart = max(bisect.bisect_left(self._bytes, offset) - 1, 0)
        first, prefix = self._tokens[restart], self._text[self._bytes[restart] : offset].decode()
        prefix_ids = self._model.encode([prefix], "chat")[1]
        shared = _common_prefix_length(prefix_ids, self._ids[first:])
        return first + shared, prefix_ids[shared:]


def _common_prefix_length(prefix: Indices, whole: Indices) -> int:
    size = min(len(prefix), len(whole))
    return int(np.append(prefix[:size] != whole[:size], True).argmax())
