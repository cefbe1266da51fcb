"""Make a model's inputs from a text, a pair, a list of words or a chat: ids, masks, type ids and labels.

Builds and loaders both use this module for a `tokenize` step that has options beyond those of `lookup`.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.steps.tokenize import NO_LABEL, Tokenize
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
from recordmill.transforms.rows.hidden_columns import pack_token_counts
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.text.chat.encoding import encode_chats
from recordmill.transforms.text.completions import append_end_token, encode_completions
from recordmill.transforms.text.ids import TokenIds, encode_column, id_array, passes_filters, takes_whole_values
from recordmill.transforms.text.labelled_spans import SpanColumns
from recordmill.transforms.text.layout import Layout, Truncation, any_in_each, special_token_template
from recordmill.transforms.text.offsets import TokenOffsets
from recordmill.transforms.text.pretokenized import WordLabels, encode_words
from recordmill.transforms.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class ModelInputs:
    """The output of a `tokenize` step for some rows or windows."""

    columns: dict[str, pa.Array]
    """The columns that the step writes."""
    lengths: pa.Array
    """The number of ids in each sequence before padding."""
    has_loss: Mask
    """False where a loss column trains no token."""


class Sequences:
    """The tokenized rows of one batch. A row yields one sequence or, with `every`, one for each window.

    Args:
        columns: The columns that the step reads, by name.
        is_served: Whether the rows are being served, in which case a chat needs no answer to train.
        tags: The vocabulary of `entities`.
    """

    def __init__(
        self,
        columns: Mapping[str, pa.Array],
        vocabulary: Vocabulary,
        options: Tokenize,
        *,
        is_served: bool = False,
        tags: Vocabulary | None = None,
    ) -> None:
        self._options, self._template = options, special_token_template(vocabulary, options)
        self._pad = vocabulary.require("pad", "`pad`") if options.pad else 0
        self._levels: list[tuple[Indices, Mask | None]] = []
        """The offsets and validity of the lists that hold the texts, innermost first."""
        self._token_offsets: list[TokenOffsets] = []
        """For each text, where its tokens are, if an option needs that."""
        texts = self._tokenize(columns, vocabulary, is_served)
        self.keep = passes_filters(texts, vocabulary, options)
        """The rows that pass `min_length` and `max_unknown`."""
        first = texts[0]
        second_offsets = texts[1].offsets if options.is_pair else np.zeros_like(first.offsets)
        self._texts = texts
        if options.is_completion and options.end:
            self._texts = [append_end_token(first, vocabulary.require("end", "`end`"))]
        self._truncation = Truncation(self._texts[0].offsets, second_offsets, self._template, options)
        self.windows = self._truncation.windows
        """The number of sequences that each row yields."""
        if first.valid is not None:
            self.windows = np.where(first.valid, self.windows, 1)

        self._labels = None
        if options.labels:
            self._labels = WordLabels(columns[options.labels.from_], columns[options.inputs[0]])
        self.row_errors = self._collect_errors()
        self._spans = SpanColumns(columns, self._token_offsets, len(first.ids), options, tags)
        self.row_errors += self._spans.row_errors

        lengths = first.lengths + np.diff(second_offsets)
        unknown = np.sum([text.unknown for text in texts], axis=0)
        counts = number_array(pack_token_counts(lengths, unknown, self._truncation.truncated), first.valid)
        self.token_counts = self._restore_nesting(counts)
        for offsets, _ in self._levels:
            self.keep = sums_of(~self.keep, offsets) == 0
            self.row_errors = [row_error.for_lists(offsets) for row_error in self.row_errors]

    @property
    def longest_windows(self) -> Indices:
        """The length of each row's first and longest sequence, with its padding."""
        return np.diff(self._layout(slice(None), 0).offsets)

    def model_inputs(self, rows: Indices | slice = slice(None), windows: Indices | int = 0) -> ModelInputs:
        """Return the step's columns for every row, or for the windows of these numbers in `rows`."""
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
        if options.has_loss and first.annotations is not None:
            is_trained = layout.annotations(first.annotations) >= 0
            if options.loss_mask is not None:
                values[options.loss_mask] = number_array(is_trained.astype(np.int64))
            if options.loss_labels is not None:
                values[options.loss_labels] = id_array(np.where(is_trained, ids, NO_LABEL), has_nulls=first.has_nulls)
            has_loss = any_in_each(is_trained, layout.offsets)
            if valid is not None:  # Keep a null chat, since its feature decides what happens to missing values.
                has_loss |= ~valid
        columns = {
            name: self._restore_nesting(list_array(layout.offsets, items, valid)) for name, items in values.items()
        }
        if options.labels and self._labels and first.annotations is not None:
            labels = self._labels.align(layout.annotations(first.annotations), options.labels.other)
            columns[options.labels.to] = list_array(layout.offsets, labels, self._labels.valid[rows])
        columns |= {name: self._restore_nesting(each) for name, each in self._spans.columns(layout, rows, valid)}
        if self._levels:
            has_loss = np.ones_like(self.keep)
        return ModelInputs(columns, self._restore_nesting(number_array(layout.lengths, valid)), has_loss)

    def _layout(self, rows: Indices | slice, windows: Indices | int) -> Layout:
        padded_length = self._options.max_length if self._options.pad else None
        return Layout(self._truncation.kept(rows, windows), self._template, padded_length)

    def _tokenize(self, columns: Mapping[str, pa.Array], vocabulary: Vocabulary, is_served: bool) -> list[TokenIds]:
        """Return the ids of the two texts of a pair, or else of the one text."""
        options = self._options
        tokenize = functools.partial(self._tokenize_column, vocabulary=vocabulary)
        if options.chat:
            return [encode_chats(columns, vocabulary, options, needs_answer=not is_served)]
        if options.is_completion:
            return [encode_completions([(name, columns[name]) for name in options.inputs], vocabulary, tokenize)]
        return [tokenize(name, columns[name]) for name in options.inputs]

    def _collect_errors(self) -> list[RowError]:
        """Return the errors of the texts, the truncation and the labels, each with the name of its column."""
        options = self._options
        all_inputs = " and ".join(options.inputs)
        names = options.inputs if options.is_pair else [all_inputs]
        row_errors = [
            row_error.with_subject(name)
            for name, text in zip(names, self._texts, strict=True)
            for row_error in text.row_errors
        ]
        row_errors += [row_error.with_subject(all_inputs) for row_error in self._truncation.row_errors]
        if options.labels and self._labels:
            row_errors += [row_error.with_subject(options.labels.from_) for row_error in self._labels.row_errors]
        return row_errors

    def _tokenize_column(self, name: str, column: pa.Array, vocabulary: Vocabulary) -> TokenIds:
        """Tokenize one column. Lists of texts are flattened, and their offsets are added to `_levels`."""
        options = self._options
        whole = takes_whole_values(column, vocabulary.options, whole=False)
        while depth_of(column.type) > bool(whole or options.words):
            if len(options.inputs) == 2 or options.every or options.labels or options.answer or options.entities:
                advice = "" if whole or options.words else ", or set `words: true` for a list of words"
                raise SpecError(
                    f"{name!r} holds several texts in a row, where one is needed; `explode` it first{advice}"
                )
            (offsets, items), valid = items_of(column), valid_of(column)
            self._levels.insert(0, (offsets, valid))
            column = items
        if options.words:
            return encode_words(column, vocabulary)
        if whole and pa.types.is_null(column.type):
            column = column.cast(pa.large_list(pa.null()))
        encoded = encode_column(column, vocabulary, whole=whole)
        if options.offsets or (options.needs_offsets and name == options.inputs[-1]):
            self._token_offsets.append(found := TokenOffsets(column, encoded, vocabulary))
            return replace(encoded, row_errors=[*encoded.row_errors, *found.row_errors])
        return encoded

    def _restore_nesting(self, values: pa.Array) -> pa.Array:
        """Wrap a value for each text in the lists that held the texts."""
        for offsets, valid in self._levels:
            values = list_array(offsets, values, valid)
        return values
