"""Tokenize text that is already split into words, and align each word's label with its first token."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    depth_of,
    is_list,
    items_of,
    leaf_type,
    list_array,
    mask_of,
    number_array,
    numbers_of,
    offsets_from,
    ranges,
    sums_of,
    valid_of,
)
from recordmill.transforms.rows.cells.convert import convert, describe_type
from recordmill.transforms.rows.row_errors import RowError, row_errors_at
from recordmill.transforms.text.ids import TokenIds, encode_column
from recordmill.transforms.text.vocabulary import Vocabulary

_MIN_WORDS = 4
_WORD = r"^[^\s\p{Z}\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,30}$"
"""A single word. Scripts that are written without spaces are excluded."""


def encode_words(column: pa.Array, vocabulary: Vocabulary) -> TokenIds:
    """Tokenize each list of words. A word's first token is annotated with the word's index in the whole column."""
    column = _as_lists(column, "`words: true` reads a list of words")
    (offsets, items), valid = items_of(column), valid_of(column)
    if pa.types.is_nested(items.type):
        raise SpecError("only text, numbers and lists of them have ids; derive the field that is meant")
    words, row_errors = convert(items, "string")
    row_errors += row_errors_at(np.flatnonzero(mask_of(words.is_null())), Reason.MISSING_VALUE, "a word is missing")
    # Words repeat, so each is tokenized once.
    dictionary_array = pc.dictionary_encode(words.fill_null(""))
    codes, distinct = numbers_of(dictionary_array.indices, np.int32).astype(np.int64), dictionary_array.dictionary
    if vocabulary.options.tokenizer in (None, "none"):
        by_word = encode_column(list_array(np.arange(len(distinct) + 1), distinct), vocabulary, whole=True)
    else:
        by_word = encode_column(distinct, vocabulary, whole=False, kind="word")
    row_errors += [
        _at_every_occurrence(row_error, codes)
        for row_error in (*by_word.row_errors, *_empty_word_errors(distinct, by_word, vocabulary))
    ]
    lengths = by_word.lengths[codes]
    starts, non_empty = offsets_from(lengths), np.flatnonzero(lengths)
    annotations = np.full(starts[-1], -1)
    annotations[starts[non_empty]] = non_empty
    return TokenIds(
        offsets=starts[offsets],
        ids=by_word.ids[ranges(by_word.offsets[codes], lengths)],
        unknown=sums_of(by_word.unknown[codes], offsets),
        valid=valid,
        row_errors=[row_error.for_lists(offsets) for row_error in row_errors],
        annotations=annotations,
    )


def _empty_word_errors(words: pa.Array, encoded: TokenIds, vocabulary: Vocabulary) -> list[RowError]:
    """Return row errors for the words that yield no token, except those that `unknown: drop` removes."""
    if vocabulary.before_0_3:
        return []
    counts = sums_of(encoded.ids >= 0, encoded.offsets) + encoded.unknown
    return row_errors_at(
        np.flatnonzero(counts == 0),
        Reason.MISSING_VALUE,
        lambda at: f"the word {excerpt(words[at].as_py())} gives no token; a `derive` can replace or remove it",
    )


class WordLabels:
    """The label of each word in a column. A row with null labels gets null token labels."""

    def __init__(self, labels: pa.Array, words: pa.Array) -> None:
        labels = _as_lists(labels, "`labels` reads a list with a label for each word")
        label_type = labels.type.value_type
        is_float = pa.types.is_floating(label_type)
        if not (pa.types.is_integer(label_type) or is_float or label_type in (pa.bool_(), pa.null())):
            found = describe_type(label_type)
            raise SpecError(f"the labels are {found}, not numbers; a `lookup` before this step gives ids")
        (offsets, items), word_offsets = items_of(labels), items_of(_as_lists(words, ""))[0]
        self._items, row_errors = convert(items, "float64" if is_float else "int64")
        label_counts, word_counts = np.diff(offsets), np.diff(word_offsets)
        self.valid = mask_of(pc.and_(labels.is_valid(), words.is_valid()))
        unequal = self.valid & (label_counts != word_counts)
        self.row_errors = [row_error.for_lists(offsets) for row_error in row_errors] + row_errors_at(
            np.flatnonzero(unequal),
            Reason.WRONG_SHAPE,
            lambda row: f"there are {word_counts[row]} words but {label_counts[row]} labels",
        )
        has_label = np.repeat(self.valid & ~unequal, word_counts)
        self._label_of_word = np.where(has_label, ranges(offsets[:-1], word_counts), -1)

    def align(self, annotations: Indices, other: int) -> pa.Array:
        """Return a label for each token: its word's if it is annotated as a first token, and `other` if not."""
        chosen = np.append(self._label_of_word, -1)[annotations]
        choices = pa.concat_arrays([self._items, pa.array([other]).cast(self._items.type, safe=False)])
        return choices.take(number_array(np.where(chosen < 0, len(self._items), chosen)))


def looks_like_words(column: pa.Array) -> bool:
    """Return whether any row is a list of several texts that are all single words."""
    if not is_list(column.type) or leaf_type(column.type) != STRING:
        return False
    while depth_of(column.type) > 1:
        column = items_of(column)[1]
    offsets, items = items_of(column)
    words = sums_of(mask_of(pc.match_substring_regex(items, _WORD)), offsets)
    return bool(((words >= _MIN_WORDS) & (words == np.diff(offsets))).any())


def _as_lists(column: pa.Array, need: str) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{need}, but this column holds {describe_type(column.type)}; the source's `lists` cuts text")
    if depth_of(column.type) > 1:
        raise SpecError(f"{need}, but this column holds lists of lists; `explode` it first")
    return column


def _at_every_occurrence(row_error: RowError, codes: Indices) -> RowError:
    """Expand a row error about distinct words to every occurrence of those words."""
    return RowError(
        np.flatnonzero(np.isin(codes, row_error.rows)), row_error.reason, lambda at: row_error.describe(codes[at])
    )
