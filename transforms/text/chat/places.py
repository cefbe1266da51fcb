"""Spans of a text are turned into spans of its tokens here, since the tokenizer does not tell where a token lies.

Most models' tokens spell their text byte for byte, so their sizes give their places. For any other text, what comes
before a place is tokenized again, and is compared with the whole.
"""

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
from recordmill.transforms.text.pretrained import Model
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
    for index in np.flatnonzero(~is_exact[rows]):
        row = rows[index]
        text, whole = texts[row].as_py().encode(), ids[offsets[row] : offsets[row + 1]]
        first, last = _by_beginnings(vocabulary.model, text, whole, starts[index], ends[index])  # type: ignore[arg-type]
        firsts[index], lasts[index] = offsets[row] + first, offsets[row] + max(first, last)
    found = np.zeros(len(ids), np.bool_)
    found[ranges(firsts, lasts - firsts)] = True
    return found


def _by_beginnings(model: Model, text: bytes, ids: Indices, start: int, end: int) -> tuple[int, int]:
    before, through = (model.encode([text[:place].decode()], "chat")[1] for place in (start, end))
    shared = last = _shared_length(through, ids)
    # The span's last characters may have merged with what follows them.
    rest = len(model.decode(through[shared:].tolist()))
    while last < len(ids) and len(model.decode(ids[shared:last].tolist())) < rest:
        last += 1
    return _shared_length(before, ids), last


def _shared_length(part: Indices, whole: Indices) -> int:
    size = min(len(part), len(whole))
    return int(np.append(part[:size] != whole[:size], True).argmax())
