"""A record's ids as text in which the trained tokens stand out, so that a reader can check a loss mask."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from recordmill.schemas.manifest import FeatureInfo
from recordmill.transforms.kernels.arrays import Indices, Mask
from recordmill.transforms.text.vocabulary import Vocabulary

_STRETCHES, _END_CHARACTERS = 40, 500
"""The most stretches that are shown, and how much of each end of a long one."""
_LEAST_PADDING = 4


@dataclass(frozen=True)
class Stretch:
    text: str
    trained: bool = False
    is_remark: bool = False
    """Whether the text is not the record's, but says what is left out here."""


@dataclass(frozen=True)
class Transcript:
    feature: str
    summary: str
    stretches: list[Stretch]


def transcripts(
    record: Mapping[str, Any], features: Mapping[str, FeatureInfo], vocabulary_of: Callable[[str], Vocabulary]
) -> Iterator[Transcript]:
    """Yield one for each feature that holds a chat, or that has a loss feature beside it."""
    for name, info in features.items():
        losses = {other: each.loss.form for other, each in features.items() if each.loss and each.loss.of == name}
        is_chat = bool(info.ids and info.ids.text and info.ids.text.chat)
        if not (info.vocabulary and (losses or is_chat)) or (ids := _flat(record.get(name))) is None:
            continue
        trained, summary = np.zeros(len(ids), np.bool_), f"{len(ids):,} tokens, and no feature is their loss mask"
        for other, form in losses.items():
            if (values := _flat(record.get(other))) is not None and len(values) == len(ids):
                trained = values > 0 if form == "mask" else values >= 0
                summary = f"{other} trains {trained.sum():,} of {len(ids):,} tokens"
                break
        yield Transcript(name, summary, list(_stretches(ids, trained, vocabulary_of(info.vocabulary))))


def _flat(value: Any) -> Any:
    """Return the numbers of a feature or a feature list in one array, or None if it holds none."""
    steps = [np.ravel(step) for step in (value if isinstance(value, list) else [value]) if step is not None]
    is_numeric = sum(map(len, steps)) and all(step.dtype.kind in "iuf" for step in steps)
    return np.concatenate(steps).astype(np.int64) if is_numeric else None


def _stretches(ids: Indices, trained: Mask, vocabulary: Vocabulary) -> Iterator[Stretch]:
    def text_of(start: int, stop: int) -> str:
        some = ids[start:stop]
        return vocabulary.text_of(some[(some >= 0) & (some < vocabulary.id_count)].tolist())  # A `fill` may be no id.

    end = int(np.flatnonzero(trained | (ids != ids[-1])).max(initial=-1)) + 1
    end = end if len(ids) - end >= _LEAST_PADDING else len(ids)
    changes = np.flatnonzero(np.diff(trained[:end])) + 1
    bounds, previous = [0, *changes.tolist(), end][: _STRETCHES + 1], 0
    for start, stop in pairwise(bounds):
        # Decoders drop the space before a first word, so each stretch is decoded behind the one before it.
        before, both = text_of(previous, start), text_of(previous, stop)
        skipped = before if both.startswith(before) else before.rstrip("\ufffd")  # A character may span the two.
        yield from _shortened(both[len(skipped) :], bool(trained[start]))
        previous = start
    if bounds[-1] < end:
        yield Stretch(f"{len(ids) - bounds[-1]:,} more tokens", is_remark=True)
    elif end < len(ids):
        yield Stretch(f"{text_of(end, end + 1) or ids[-1]} ×{len(ids) - end:,}", is_remark=True)


def _shortened(text: str, trained: bool) -> Iterator[Stretch]:
    """Keep both ends of a long text, since a mask goes wrong at its edges."""
    hidden = len(text) - 2 * _END_CHARACTERS
    if hidden <= 0:
        yield Stretch(text, trained)
        return
    yield Stretch(text[:_END_CHARACTERS], trained)
    yield Stretch(f"{hidden:,} more characters", trained, is_remark=True)
    yield Stretch(text[-_END_CHARACTERS:], trained)
