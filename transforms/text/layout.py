"""A sequence is laid out here: which tokens of one text or two it keeps, and what stands around them.

Every sequence has six parts, any of which may be empty: the start token, the first text, the tokens between the texts,
the second text, the end token and padding.
"""

from dataclasses import dataclass

import numpy as np

from recordmill.schemas.errors import SpecError
from recordmill.schemas.id_steps import Tokenize
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import Indices, Mask, empty, offsets_from
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.text.special import PairTemplate
from recordmill.transforms.text.vocabulary import Vocabulary

_NO_VALUES = np.zeros(0, np.int64)


def template_of(vocabulary: Vocabulary, options: Tokenize) -> PairTemplate:
    """Return the tokens that a step adds: those of the tokenizer's own template that `start` and `end` ask for."""
    start = [vocabulary.require("start", "`start`")] if options.start else []
    # Whether a chat or a completion needs an end token depends on its text, so it gets that with the text.
    ends_itself = options.is_completion or (options.chat and not vocabulary.lenient)
    end = [vocabulary.require("end", "`end`")] if options.end and not ends_itself else []
    is_needed = options.is_pair or options.type_ids
    own = (vocabulary.model.pair_template if vocabulary.model and is_needed else None) or PairTemplate([], [], [])
    first_type, second_type = own.text_types
    middle = [] if own.end else [(index, first_type) for index in end]
    for index, kind in own.middle:
        if own.end and index == own.end[0][0]:
            middle += [(each, kind) for each in end]
        elif own.start and index == own.start[0][0]:
            middle += [(each, kind) for each in start]
        elif start or end:
            middle.append((index, kind))
    template = PairTemplate(
        start=[(index, own.start[0][1] if own.start else first_type) for index in start],
        middle=middle if options.is_pair else [],
        end=[(index, own.end[0][1] if own.end else second_type) for index in end],
        text_types=own.text_types,
    )
    added = len(start) + len(template.middle) + len(end)
    least = added + (2 if options.is_pair else bool(options.every))
    if options.max_length is not None and options.max_length < least:
        raise SpecError(f"`max_length` leaves no room for text beside the {added} special tokens")
    return template


@dataclass(frozen=True)
class Kept:
    """Each sequence keeps a stretch of the ids of its first text, and one of its second."""

    first_starts: Indices
    first_lengths: Indices
    second_starts: Indices
    second_lengths: Indices


class Fit:
    """Says how each row's texts fit into `max_length`. The offsets are those of their ids."""

    def __init__(self, first: Indices, second: Indices, template: PairTemplate, options: Tokenize) -> None:
        self._starts = first[:-1], second[:-1]
        self._lengths = a, b = np.diff(first), np.diff(second)
        self._widths, self._steps = self._lengths, np.zeros_like(a)
        self.windows = np.ones_like(a)
        """How many sequences each row gives."""
        self.truncated: Mask = np.zeros(len(a), np.bool_)
        self.faults: list[Fault] = []
        if options.max_length is None:
            return
        room = options.max_length - len(template.start) - len(template.end) - len(template.middle) * (b > 0)
        too_long = a + b > room
        side = "second" if options.every else options.truncate
        if side == "longest_first":
            kept_b = np.minimum(b, np.maximum(room - a, room // 2))
        else:
            kept_b = b if side == "first" else np.clip(room - a, 0, b)
            whole, cut = (b, a) if side == "first" else (a, b)
            crowded = too_long & (b > 0) & (whole + (cut > 0) > room)
            self.faults = _crowded_faults(np.flatnonzero(crowded), whole, "second" if side == "first" else "first")
            kept_b = np.where(crowded, 0, kept_b)
        self._widths = np.minimum(a, room - kept_b), kept_b
        if options.every:
            length, width = np.where(b > 0, b, a), np.where(b > 0, kept_b, self._widths[0])
            self._steps = np.clip(width, 1, min(options.every, options.max_length))
            self.windows = 1 - (width - length) // self._steps
        else:
            self.truncated = too_long

    def kept(self, rows: Indices | slice, windows: Indices | int = 0) -> Kept:
        """Return what some rows keep, each in one of its windows."""
        (a, b), skipped = self._lengths, windows * self._steps[rows]
        skipped_b = skipped * (b[rows] > 0)
        skipped_a = skipped - skipped_b
        return Kept(
            self._starts[0][rows] + skipped_a,
            np.minimum(self._widths[0][rows], a[rows] - skipped_a),
            self._starts[1][rows] + skipped_b,
            np.minimum(self._widths[1][rows], b[rows] - skipped_b),
        )


def _crowded_faults(rows: Indices, lengths: Indices, side: str) -> list[Fault]:
    def describe(row: int) -> str:
        return (
            f"the {side} text must stay whole, and its {lengths[row]:,} tokens leave the other no room in `max_length`"
        )

    return faults_at(rows, Reason.WRONG_SHAPE, describe)


class Layout:
    """Makes the columns of some sequences, as flat values that share the `offsets`."""

    def __init__(self, kept: Kept, template: PairTemplate, padded_length: int | None) -> None:
        self._kept, self._template = kept, template
        added = len(template.start) + len(template.end) + len(template.middle) * (kept.second_lengths > 0)
        self.lengths = kept.first_lengths + kept.second_lengths + added
        """The number of ids in each sequence before its padding."""
        self.offsets = offsets_from(self.lengths if padded_length is None else np.full_like(added, padded_length))

    def ids(self, first: Indices, second: Indices, pad: int) -> Indices:
        template = self._template
        added = [[index for index, _ in part] for part in (template.start, template.middle, template.end)]
        return self._joined(first, second, added, pad)

    def marks(self, first: Indices) -> Indices:
        """Return the numbers that go with a single text's ids, with -1 on special tokens and padding."""
        return self._joined(
            first, _NO_VALUES, [[-1] * len(self._template.start), [], [-1] * len(self._template.end)], -1
        )

    def attention_mask(self) -> Indices:
        return self._runs([(1, self.lengths)])

    def type_ids(self) -> Indices:
        kept, template = self._kept, self._template
        (first_type, second_type), is_pair = template.text_types, kept.second_lengths > 0
        runs: list[tuple[int, Indices | Mask | int]] = [(kind, 1) for _, kind in template.start]
        runs += [(first_type, kept.first_lengths), *((kind, is_pair) for _, kind in template.middle)]
        runs.append((second_type, kept.second_lengths))
        for _, kind in template.end:
            runs += [(kind, is_pair), (first_type, ~is_pair)]
        return self._runs(runs)

    def _runs(self, runs: list[tuple[int, Indices | Mask | int]]) -> Indices:
        """Return each value as often as its run is long in each sequence, and then 0 for the padding."""
        values, lengths = zip(*runs, (0, np.diff(self.offsets) - self.lengths), strict=True)
        table = np.stack(np.broadcast_arrays(*lengths), axis=1)
        return np.repeat(np.tile(np.array(values, np.int64), len(table)), table.ravel())

    def _joined(self, first: Indices, second: Indices, added: list[list[int]], pad: int) -> Indices:
        kept, out = self._kept, empty(self.offsets[-1])
        start, middle, end = (np.array(part, np.int64) for part in added)
        texts = first, kept.first_starts, kept.first_lengths, second, kept.second_starts, kept.second_lengths
        _join(*texts, start, middle, end, pad, self.offsets, out)
        return out


@inline
def _put(out: OutInts, at: int, values: Ints, start: int, count: int) -> int:
    source, target = values[start : start + count], out[at : at + count]
    for index in range(count):
        target[index] = source[index]
    return at + count


@kernel
def _join(
    first: Ints,
    first_starts: Ints,
    first_lengths: Ints,
    second: Ints,
    second_starts: Ints,
    second_lengths: Ints,
    start: Ints,
    middle: Ints,
    end: Ints,
    pad: int,
    offsets: Ints,
    out: OutInts,
) -> None:
    for row in range(len(offsets) - 1):
        at = _put(out, offsets[row], start, 0, len(start))
        at = _put(out, at, first, first_starts[row], first_lengths[row])
        if second_lengths[row]:
            at = _put(out, at, middle, 0, len(middle))
            at = _put(out, at, second, second_starts[row], second_lengths[row])
        at = _put(out, at, end, 0, len(end))
        for index in range(at, offsets[row + 1]):
            out[index] = pad
