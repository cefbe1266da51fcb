"""A list of words becomes one list of ids here, and the words' labels follow their first pieces."""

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
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.text.ids import Pieces, pieces_of
from recordmill.transforms.text.vocabulary import Vocabulary

_FEWEST_WORDS = 4
_WORD = r"^[^\s\p{Z}\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]{1,30}$"
"""In the scripts that are left out, no space stands before a word."""


def word_pieces(column: pa.Array, vocabulary: Vocabulary) -> Pieces:
    """Return the ids of each list of words. A word's first piece is marked with its index among all the words."""
    column = _as_lists(column, "`words: true` reads a list of words")
    (offsets, items), valid = items_of(column), valid_of(column)
    if pa.types.is_nested(items.type):
        raise SpecError("only text, numbers and lists of them have ids; derive the field that is meant")
    words, faults = convert(items, "string")
    faults += faults_at(np.flatnonzero(mask_of(words.is_null())), Reason.MISSING_VALUE, "a word is missing")
    # Words repeat, so each is tokenized once.
    coded = pc.dictionary_encode(words.fill_null(""))
    codes, distinct = numbers_of(coded.indices, np.int32).astype(np.int64), coded.dictionary
    if vocabulary.options.tokenizer in (None, "none"):
        each = pieces_of(list_array(np.arange(len(distinct) + 1), distinct), vocabulary, whole=True)
    else:
        each = pieces_of(distinct, vocabulary, whole=False, form="word")
    faults += [_of_every_use(fault, codes) for fault in (*each.faults, *_lost_words(distinct, each, vocabulary))]
    lengths = each.lengths[codes]
    places, filled = offsets_from(lengths), np.flatnonzero(lengths)
    marks = np.full(places[-1], -1)
    marks[places[filled]] = filled
    return Pieces(
        offsets=places[offsets],
        ids=each.ids[ranges(each.offsets[codes], lengths)],
        unknown=sums_of(each.unknown[codes], offsets),
        valid=valid,
        faults=[fault.of_lists(offsets) for fault in faults],
        marks=marks,
    )


def _lost_words(words: pa.Array, pieces: Pieces, vocabulary: Vocabulary) -> list[Fault]:
    """Return a fault for the words that give no token, other than those that `unknown: drop` takes."""
    if vocabulary.lenient:
        return []
    counts = sums_of(pieces.ids >= 0, pieces.offsets) + pieces.unknown
    return faults_at(
        np.flatnonzero(counts == 0),
        Reason.MISSING_VALUE,
        lambda at: f"the word {excerpt(words[at].as_py())} gives no token; a `derive` can replace or remove it",
    )


class WordLabels:
    """Holds a label for each word of a column. A row whose labels are missing has none for its tokens."""

    def __init__(self, labels: pa.Array, words: pa.Array) -> None:
        labels = _as_lists(labels, "`labels` reads a list with a label for each word")
        kind = labels.type.value_type
        if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null())):
            raise SpecError(f"the labels are {describe_type(kind)}, not numbers; a `lookup` before this step gives ids")
        (offsets, items), word_offsets = items_of(labels), items_of(_as_lists(words, ""))[0]
        self._items, faults = convert(items, "float64" if pa.types.is_floating(kind) else "int64")
        have, need = np.diff(offsets), np.diff(word_offsets)
        self.valid = mask_of(pc.and_(labels.is_valid(), words.is_valid()))
        unequal = self.valid & (have != need)
        self.faults = [fault.of_lists(offsets) for fault in faults] + faults_at(
            np.flatnonzero(unequal),
            Reason.WRONG_SHAPE,
            lambda row: f"there are {need[row]} words but {have[row]} labels",
        )
        self._label_of_word = np.where(np.repeat(self.valid & ~unequal, need), ranges(offsets[:-1], need), -1)

    def aligned(self, marks: Indices, other: int) -> pa.Array:
        """Return the label of each marked word, and `other` elsewhere."""
        chosen = np.append(self._label_of_word, -1)[marks]
        choices = pa.concat_arrays([self._items, pa.array([other]).cast(self._items.type, safe=False)])
        return choices.take(number_array(np.where(chosen < 0, len(self._items), chosen)))


def looks_like_words(column: pa.Array) -> bool:
    """Return whether a column has a list of several texts that are all single words."""
    if not is_list(column.type) or leaf_type(column.type) != STRING:
        return False
    while depth_of(column.type) > 1:
        column = items_of(column)[1]
    offsets, items = items_of(column)
    words = sums_of(mask_of(pc.match_substring_regex(items, _WORD)), offsets)
    return bool(((words >= _FEWEST_WORDS) & (words == np.diff(offsets))).any())


def _as_lists(column: pa.Array, need: str) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{need}, but this column holds {describe_type(column.type)}; the source's `lists` cuts text")
    if depth_of(column.type) > 1:
        raise SpecError(f"{need}, but this column holds lists of lists; `explode` it first")
    return column


def _of_every_use(fault: Fault, codes: Indices) -> Fault:
    """Turn a fault of distinct words into one of all the places where they stand."""
    return Fault(np.flatnonzero(np.isin(codes, fault.rows)), fault.reason, lambda at: fault.describe(codes[at]))
