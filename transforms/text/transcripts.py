"""Decode a record's ids to text with the trained tokens highlighted, so that a user can check a loss mask."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from recordmill.schemas.manifest import FeatureInfo
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.text.vocabulary import Vocabulary

_MAX_SEGMENTS = 40
_END_CHARACTERS = 500
"""The characters shown at each end of a long segment."""
_MIN_PADDING = 4
"""An untrained id that repeats this often at the end is shown as padding."""


@dataclass(frozen=True)
class Segment:
    """Consecutive text that is either all trained or all untrained."""

    text: str
    trained: bool = False
    is_elision: bool = False
    """Whether the text describes what is left out here, instead of coming from the record."""


@dataclass(frozen=True)
class Transcript:
    """The decoded text of one feature, with a one-line summary of its loss mask."""

    feature: str
    summary: str
    segments: list[Segment]


def make_transcripts(
    record: Mapping[str, Any], features: Mapping[str, FeatureInfo], vocabulary_of: Callable[[str], Vocabulary]
) -> Iterator[Transcript]:
    """Yield a transcript of each feature that holds a chat or has a loss feature."""
    for name, info in features.items():
        losses = {other: each.loss.form for other, each in features.items() if each.loss and each.loss.of == name}
        is_chat = bool(info.ids and info.ids.text and info.ids.text.chat)
        if not (info.vocabulary and (losses or is_chat)) or (ids := _flatten(record.get(name))) is None:
            continue
        trained, summary = np.zeros(len(ids), np.bool_), f"{len(ids):,} tokens, and no feature is their loss mask"
        for other, form in losses.items():
            if (values := _flatten(record.get(other))) is not None and len(values) == len(ids):
                trained = values > 0 if form == "mask" else values >= 0
                summary = f"{other} trains {trained.sum():,} of {len(ids):,} tokens"
                break
        yield Transcript(name, summary, list(_split_into_segments(ids, trained, vocabulary_of(info.vocabulary))))


def _flatten(value: Any) -> Any:
    """Return the numbers of a feature or a feature list in one array, or None if it holds none."""
    steps = [np.ravel(step) for step in (value if isinstance(value, list) else [value]) if step is not None]
    is_numeric = sum(map(len, steps)) and all(step.dtype.kind in "iuf" for step in steps)
    return np.concatenate(steps).astype(np.int64) if is_numeric else None


def _split_into_segments(ids: Indices, trained: Mask, vocabulary: Vocabulary) -> Iterator[Segment]:
    def text_of(start: int, stop: int) -> str:
        chosen = ids[start:stop]
        is_token = (chosen >= 0) & (chosen < vocabulary.id_count)  # A `fill` value may be outside the vocabulary.
        return vocabulary.text_of(chosen[is_token].tolist())

    end = int(np.flatnonzero(trained | (ids != ids[-1])).max(initial=-1)) + 1
    end = end if len(ids) - end >= _MIN_PADDING else len(ids)
    changes = np.flatnonzero(np.diff(trained[:end])) + 1
    bounds, previous = [0, *changes.tolist(), end][: _MAX_SEGMENTS + 1], 0
    for start, stop in pairwise(bounds):
        # Decoders drop the space before the first word, so decode each segment together with the previous one.
        before, both = text_of(previous, start), text_of(previous, stop)
        skipped = before if both.startswith(before) else before.rstrip("\ufffd")  # A character may span the two.
        yield from _shorten(both[len(skipped) :], bool(trained[start]))
        previous = start
    if bounds[-1] < end:
        yield Segment(f"{len(ids) - bounds[-1]:,} more tokens", is_elision=True)
    elif end < len(ids):
        yield Segment(f"{text_of(end, end + 1) or ids[-1]} ×{len(ids) - end:,}", is_elision=True)


def _shorten(text: str, trained: bool) -> Iterator[Segment]:
    """Elide the middle of a long text, since a wrong mask shows at its edges."""
    hidden = len(text) - 2 * _END_CHARACTERS
    if hidden <= 0:
        yield Segment(text, trained)
        return
    yield Segment(text[:_END_CHARACTERS], trained)
    yield Segment(f"{hidden:,} more characters", trained, is_elision=True)
    yield Segment(text[-_END_CHARACTERS:], trained)
