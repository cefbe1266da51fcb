"""Truncate one text or a pair, and lay out its tokens with special tokens and padding.

Every sequence has six sections, any of which may be empty: the start token, the first text, the tokens between the
texts, the second text, the end token and padding.
"""

from dataclasses import dataclass

import numpy as np

from recordmill.schemas.errors import SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.steps.tokenize import Tokenize
from recordmill.transforms.kernels.arrays import Indices, Mask, empty, offsets_from
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.text.special_tokens import PairTemplate
from recordmill.transforms.text.vocabulary import Vocabulary

_NO_VALUES = np.zeros(0, np.int64)


def special_token_template(vocabulary: Vocabulary, options: Tokenize) -> PairTemplate:
    """Return the special tokens that a step adds: those of the tokenizer's template that `start` and `end` ask for."""
    start = [vocabulary.require("start", "`start`")] if options.start else []
    # Whether a chat or a completion needs an end token depends on its text, so that token is added with the text.
    end_comes_with_text = options.is_completion or (options.chat and not vocabulary.before_0_3)
    end = [vocabulary.require("end", "`end`")] if options.end and not end_comes_with_text else []
    needs_template = options.is_pair or options.type_ids
    model_template = (vocabulary.model.pair_template if vocabulary.model and needs_template else None) or PairTemplate(
        [], [], []
    )
    first_type, second_type = model_template.text_types
    middle = [] if model_template.end else [(index, first_type) for index in end]
    for index, type_id in model_template.middle:
        if model_template.end and index == model_template.end[0][0]:
            middle += [(each, type_id) for each in end]
        elif model_template.start and index == model_template.start[0][0]:
            middle += [(each, type_id) for each in start]
        elif start or end:
            middle.append((index, type_id))
    template = PairTemplate(
        start=[(index, model_template.start[0][1] if model_template.start else first_type) for index in start],
        middle=middle if options.is_pair else [],
        end=[(index, model_template.end[0][1] if model_template.end else second_type) for index in end],
        text_types=model_template.text_types,
    )
    added = len(start) + len(template.middle) + len(end)
    min_length = added + (2 if options.is_pair else bool(options.every))
    if options.max_length is not None and options.max_length < min_length:
        raise SpecError(f"`max_length` leaves no room for text beside the {added} special tokens")
    return template


@dataclass(frozen=True)
class KeptRanges:
    """For each sequence, the range of ids that it keeps of its first text and of its second."""

    first_starts: Indices
    first_lengths: Indices
    second_starts: Indices
    second_lengths: Indices


class Truncation:
    """The truncation of each row to `max_length`, or its split into windows with `every`.

    `first` and `second` are the offsets of the two texts' ids. A row without a second text is not a pair.
    """

    def __init__(self, first: Indices, second: Indices, template: PairTemplate, options: Tokenize) -> None:
        self._first_starts, self._second_starts = first[:-1], second[:-1]
        self._first_lengths, self._second_lengths = np.diff(first), np.diff(second)
        self._first_kept, self._second_kept = self._first_lengths, self._second_lengths
        self._strides = np.zeros_like(self._first_lengths)
        self.windows = np.ones_like(self._first_lengths)
        """The number of sequences that each row yields."""
        self.truncated: Mask = np.zeros(len(self.windows), np.bool_)
        self.row_errors: list[RowError] = []
        if options.max_length is None:
            return
        is_pair = self._second_lengths > 0
        room = options.max_length - len(template.start) - len(template.end) - len(template.middle) * is_pair
        too_long = self._first_lengths + self._second_lengths > room
        self._truncate(room, too_long, "second" if options.every else options.truncate)
        if options.every:
            length = np.where(is_pair, self._second_lengths, self._first_lengths)
            width = np.where(is_pair, self._second_kept, self._first_kept)
            self._strides = np.clip(width, 1, min(options.every, options.max_length))
            self.windows = 1 - (width - length) // self._strides
        else:
            self.truncated = too_long

    def _truncate(self, room: Indices, too_long: Mask, strategy: str) -> None:
        """Divide each row's `room` between its texts. A pair is an error if the text to truncate gets none."""
        first, second = self._first_lengths, self._second_lengths
        if strategy == "longest_first":
            second_kept = np.minimum(second, np.maximum(room - first, room // 2))
        else:
            if strategy == "first":
                whole, cut, whole_name, second_kept = second, first, "second", second
            else:
                whole, cut, whole_name, second_kept = first, second, "first", np.clip(room - first, 0, second)
            no_room = too_long & (second > 0) & (whole + (cut > 0) > room)
            self.row_errors = _no_room_errors(np.flatnonzero(no_room), whole, whole_name)
            second_kept = np.where(no_room, 0, second_kept)
        self._first_kept, self._second_kept = np.minimum(first, room - second_kept), second_kept

    def kept(self, rows: Indices | slice, windows: Indices | int = 0) -> KeptRanges:
        """Return the ids that `rows` keep in the windows of these numbers. In a pair, the second text slides."""
        skipped = windows * self._strides[rows]
        second_skipped = skipped * (self._second_lengths[rows] > 0)
        first_skipped = skipped - second_skipped
        return KeptRanges(
            self._first_starts[rows] + first_skipped,
            np.minimum(self._first_kept[rows], self._first_lengths[rows] - first_skipped),
            self._second_starts[rows] + second_skipped,
            np.minimum(self._second_kept[rows], self._second_lengths[rows] - second_skipped),
        )


def _no_room_errors(rows: Indices, lengths: Indices, side: str) -> list[RowError]:
    def describe(row: int) -> str:
        return (
            f"the {side} text must stay whole, and its {lengths[row]:,} tokens leave the other no room in `max_length`"
        )

    return row_errors_at(rows, Reason.WRONG_SHAPE, describe)


def any_in_each(flags: Mask, offsets: Indices) -> Mask:
    """Return whether each list has a flag that is set. The offsets must cover all the flags."""
    found: Mask = np.diff(offsets) > 0
    found[found] = np.logical_or.reduceat(flags, offsets[:-1][found])
    return found


class Layout:
    """The columns of a batch of sequences, as flat values that share `offsets`."""

    def __init__(self, kept: KeptRanges, template: PairTemplate, padded_length: int | None) -> None:
        self._kept, self._template = kept, template
        added = len(template.start) + len(template.end) + len(template.middle) * (kept.second_lengths > 0)
        self.lengths = kept.first_lengths + kept.second_lengths + added
        """The number of ids in each sequence before padding."""
        self.offsets = offsets_from(self.lengths if padded_length is None else np.full_like(added, padded_length))

    def ids(self, first: Indices, second: Indices, pad: int) -> Indices:
        template = self._template
        added = [[index for index, _ in tokens] for tokens in (template.start, template.middle, template.end)]
        return self._assemble(first, second, added, pad)

    def annotations(self, first: Indices, second: Indices = _NO_VALUES, other: int = -1) -> Indices:
        """Lay out a value for each id of the texts, with `other` on special tokens and padding."""
        template = self._template
        added = [[other] * len(tokens) for tokens in (template.start, template.middle, template.end)]
        return self._assemble(first, second, added, other)

    def positions(self, firsts: Indices, ends: Indices, *, in_second: bool) -> tuple[Indices, Indices]:
        """Return where each sequence has the first and last of a range of a text's ids, or 0 and 0 if it lacks any."""
        kept, template = self._kept, self._template
        starts, lengths = (
            (kept.second_starts, kept.second_lengths) if in_second else (kept.first_starts, kept.first_lengths)
        )
        shift = len(template.start) + (kept.first_lengths + len(template.middle)) * in_second - starts
        is_whole = (starts <= firsts) & (firsts < ends) & (ends <= starts + lengths)
        return (firsts + shift) * is_whole, (ends - 1 + shift) * is_whole

    def attention_mask(self) -> Indices:
        return self._expand_runs([(1, self.lengths)])

    def type_ids(self) -> Indices:
        kept, template = self._kept, self._template
        (first_type, second_type), is_pair = template.text_types, kept.second_lengths > 0
        runs: list[tuple[int, Indices | Mask | int]] = [(type_id, 1) for _, type_id in template.start]
        runs += [(first_type, kept.first_lengths), *((type_id, is_pair) for _, type_id in template.middle)]
        runs.append((second_type, kept.second_lengths))
        for _, type_id in template.end:
            runs += [(type_id, is_pair), (first_type, ~is_pair)]
        return self._expand_runs(runs)

    def _expand_runs(self, runs: list[tuple[int, Indices | Mask | int]]) -> Indices:
        """Expand (value, length in each sequence) runs into flat values, with 0 for the padding."""
        values, lengths = zip(*runs, (0, np.diff(self.offsets) - self.lengths), strict=True)
        table = np.stack(np.broadcast_arrays(*lengths), axis=1)
        return np.repeat(np.tile(np.array(values, np.int64), len(table)), table.ravel())

    def _assemble(self, first: Indices, second: Indices, added: list[list[int]], pad: int) -> Indices:
        kept, out = self._kept, empty(self.offsets[-1])
        start, middle, end = (np.array(values, np.int64) for values in added)
        texts = first, kept.first_starts, kept.first_lengths, second, kept.second_starts, kept.second_lengths
        _write_sequences(*texts, start, middle, end, pad, self.offsets, out)
        return out


@inline
def _append(out: OutInts, at: int, values: Ints, start: int, count: int) -> int:
    source, target = values[start : start + count], out[at : at + count]
    for index in range(count):
        target[index] = source[index]
    return at + count


@kernel
def _write_sequences(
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
        at = _append(out, offsets[row], start, 0, len(start))
        at = _append(out, at, first, first_starts[row], first_lengths[row])
        if second_lengths[row]:
            at = _append(out, at, middle, 0, len(middle))
            at = _append(out, at, second, second_starts[row], second_lengths[row])
        at = _append(out, at, end, 0, len(end))
        for index in range(at, offsets[row + 1]):
            out[index] = pad
