"""Text becomes a model's inputs here: the ids of a text, a pair, a list of words or a chat, and what goes with them.

The build and the loaders both use this module for a `tokenize` step that has options beyond those of `lookup`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.id_steps import NO_LABEL, Tokenize
from recordmill.transforms.kernels.arrays import (
    Indices,
    Mask,
    depth_of,
    items_of,
    list_array,
    number_array,
    sums_of,
    valid_of,
)
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.notes import pack_token_counts
from recordmill.transforms.text.chat.encoding import chat_pieces
from recordmill.transforms.text.completions import completion_pieces, with_end
from recordmill.transforms.text.ids import Pieces, id_array, passing, pieces_of, takes_whole_values
from recordmill.transforms.text.layout import Fit, Layout, template_of
from recordmill.transforms.text.vocabulary import Vocabulary
from recordmill.transforms.text.words import WordLabels, word_pieces


@dataclass(frozen=True)
class Made:
    columns: dict[str, pa.Array]
    """The columns that the step writes."""
    lengths: pa.Array
    """The number of ids in each sequence before its padding."""
    has_loss: Mask
    """False where a loss column trains no token."""


class Sequences:
    """Tokenizes the columns that a step reads. A row gives one sequence or, with `every`, one for each window."""

    def __init__(
        self, columns: Mapping[str, pa.Array], vocabulary: Vocabulary, options: Tokenize, *, is_served: bool = False
    ) -> None:
        self._options, self._template = options, template_of(vocabulary, options)
        self._pad = vocabulary.require("pad", "`pad`") if options.pad else 0
        self._levels: list[tuple[Indices, Mask | None]] = []
        """The lists that hold the texts, innermost first."""
        names = options.inputs if options.is_pair else [" and ".join(options.inputs)]
        tokenize = functools.partial(self._pieces, vocabulary=vocabulary)
        if options.chat:
            texts = [chat_pieces(columns, vocabulary, options, needs_answer=not is_served)]
        elif options.is_completion:
            texts = [completion_pieces([(name, columns[name]) for name in options.inputs], vocabulary, tokenize)]
        else:
            texts = [tokenize(name, columns[name]) for name in names]
        self._texts = texts
        if options.is_completion and options.end:
            self._texts = [with_end(texts[0], vocabulary.require("end", "`end`"))]
        first = texts[0]
        second_offsets = texts[1].offsets if options.is_pair else np.zeros_like(first.offsets)
        self._fit = Fit(self._texts[0].offsets, second_offsets, self._template, options)
        self.windows = self._fit.windows
        self.keep = passing(texts, vocabulary, options)
        """The rows that pass `min_length` and `max_unknown`."""
        self.faults: list[Fault] = [
            fault.about(name) for name, text in zip(names, texts, strict=True) for fault in text.faults
        ]
        self.faults += [fault.about(" and ".join(options.inputs)) for fault in self._fit.faults]
        self._labels = None
        if options.labels:
            self._labels = WordLabels(columns[options.labels.from_], columns[options.inputs[0]])
            self.faults += [fault.about(options.labels.from_) for fault in self._labels.faults]
        lengths, unknown = first.lengths + np.diff(second_offsets), np.sum([text.unknown for text in texts], axis=0)
        counts = number_array(pack_token_counts(lengths, unknown, self._fit.truncated), first.valid)
        self.token_counts = self._nested(counts)
        for offsets, _ in self._levels:
            self.keep = sums_of(~self.keep, offsets) == 0
            self.faults = [fault.of_lists(offsets) for fault in self.faults]
        if first.valid is not None:
            self.windows = np.where(first.valid, self.windows, 1)

    @property
    def longest_windows(self) -> Indices:
        """Return the length of each row's first sequence, with its padding."""
        return np.diff(self._layout(slice(None), 0).offsets)

    def made(self, rows: Indices | slice = slice(None), windows: Indices | int = 0) -> Made:
        """Return the sequence of every row, or those of some rows' windows."""
        options, first, second = self._options, self._texts[0], self._texts[-1]
        layout = self._layout(rows, windows)
        valid = None if first.valid is None else first.valid[rows]
        ids = layout.ids(first.ids, second.ids, self._pad)
        values = {options.to: id_array(ids, has_nulls=first.has_nulls or second.has_nulls)}
        has_loss = np.ones(len(layout.lengths), np.bool_)
        if options.attention_mask is not None:
            values[options.attention_mask] = number_array(layout.attention_mask())
        if options.type_ids is not None:
            values[options.type_ids] = number_array(layout.type_ids())
        if options.has_loss and first.marks is not None:
            is_learned = layout.marks(first.marks) >= 0
            if options.loss_mask is not None:
                values[options.loss_mask] = number_array(is_learned.astype(np.int64))
            if options.loss_labels is not None:
                values[options.loss_labels] = id_array(np.where(is_learned, ids, NO_LABEL), has_nulls=first.has_nulls)
            has_loss = sums_of(is_learned, layout.offsets) > 0
            if valid is not None:  # A missing chat stays missing, for its feature to judge.
                has_loss |= ~valid
        columns = {name: self._nested(list_array(layout.offsets, items, valid)) for name, items in values.items()}
        if options.labels and self._labels and first.marks is not None:
            labels = self._labels.aligned(layout.marks(first.marks), options.labels.other)
            columns[options.labels.to] = list_array(layout.offsets, labels, self._labels.valid[rows])
        if self._levels:
            has_loss = np.ones_like(self.keep)
        return Made(columns, self._nested(number_array(layout.lengths, valid)), has_loss)

    def _layout(self, rows: Indices | slice, windows: Indices | int) -> Layout:
        padded_length = self._options.max_length if self._options.pad else None
        return Layout(self._fit.kept(rows, windows), self._template, padded_length)

    def _pieces(self, name: str, column: pa.Array, vocabulary: Vocabulary) -> Pieces:
        options = self._options
        whole = takes_whole_values(column, vocabulary.options, whole=False)
        while depth_of(column.type) > bool(whole or options.words):
            if len(options.inputs) == 2 or options.every or options.labels:
                advice = "" if whole or options.words else ", or set `words: true` for a list of words"
                raise SpecError(
                    f"{name!r} holds several texts in a row, where one is needed; `explode` it first{advice}"
                )
            (offsets, items), valid = items_of(column), valid_of(column)
            self._levels.insert(0, (offsets, valid))
            column = items
        if options.words:
            return word_pieces(column, vocabulary)
        if whole and pa.types.is_null(column.type):
            column = column.cast(pa.large_list(pa.null()))
        return pieces_of(column, vocabulary, whole=whole)

    def _nested(self, values: pa.Array) -> pa.Array:
        for offsets, valid in self._levels:
            values = list_array(offsets, values, valid)
        return values
