"""A column of text becomes ids here. The build and the loaders both call `to_ids`, so they cannot differ."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import SpecError, excerpt
from recordmill.schemas.reasons import Reason
from recordmill.schemas.steps import IdOptions
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import (
    Indices,
    Mask,
    depth_of,
    empty,
    is_list,
    items_of,
    leaf_type,
    list_array,
    mask_of,
    number_array,
    offsets_from,
    offsets_of,
    ranges,
    sums_of,
    valid_of,
)
from recordmill.transforms.kernels.farmhash import hash_buckets
from recordmill.transforms.kernels.jit import Ints, OutInts, kernel
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.faults import Fault, faults_at
from recordmill.transforms.rows.notes import pack_token_counts
from recordmill.transforms.runtime.watch import current_watch
from recordmill.transforms.text.pretrained import Form, encode_texts
from recordmill.transforms.text.splitters import prepare, split_texts
from recordmill.transforms.text.table import UNKNOWN
from recordmill.transforms.text.vocabulary import Vocabulary

_DEFAULT_OPTIONS = {name: field.default for name, field in IdOptions.model_fields.items()}
_ABSENT = -2
"""In place of an id: a null value, or a special token that is not to be added."""


@dataclass(frozen=True)
class Encoded:
    ids: pa.Array
    token_counts: pa.Array
    """For each text, its tokens before truncation and special tokens, and the unknown ones: see `pack_token_counts`."""
    keep: Mask
    """The rows that pass `min_length` and `max_unknown`."""
    faults: list[Fault]
    lengths: pa.Array
    """For each text, the number of its ids before the padding."""


@dataclass(frozen=True)
class Pieces:
    """These are the ids of each row's text, before truncation and special tokens."""

    offsets: Indices
    ids: Indices
    unknown: Indices
    """How many unknown tokens each text had."""
    valid: Mask | None
    faults: list[Fault]
    has_nulls: bool = False
    """Whether some ids stand for null tokens."""
    marks: Indices | None = None
    """For each id, a number that goes through truncation with it, or -1."""

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)


def to_ids(column: pa.Array, vocabulary: Vocabulary, options: IdOptions, *, whole: bool) -> Encoded:
    """Tokenize each text or, if `whole`, take each value as one token. Lists of texts give lists of results."""
    if takes_whole_values(column, vocabulary.options, whole):
        if not is_list(column.type):
            return _value_ids(column, vocabulary, options)
        if depth_of(column.type) == 1:
            return _sequence_ids(column, vocabulary, options, whole=True)
    elif not is_list(column.type):
        return _sequence_ids(column, vocabulary, options, whole=False)
    (offsets, items), valid = items_of(column), valid_of(column)
    inner = to_ids(items, vocabulary, options, whole=whole)
    ids, counts, lengths = (list_array(offsets, part, valid) for part in (inner.ids, inner.token_counts, inner.lengths))
    keep, faults = sums_of(~inner.keep, offsets) == 0, [fault.of_lists(offsets) for fault in inner.faults]
    return Encoded(ids, counts, keep, faults, lengths)


def takes_whole_values(column: pa.Array, options: VocabularyOptions, whole: bool) -> bool:
    if whole or options.tokenizer not in (None, "none"):
        return whole
    if not (is_list(column.type) or pa.types.is_null(column.type)):
        raise SpecError("the vocabulary has no tokenizer to split text; give it one, or use `lookup` for whole values")
    return True


def as_texts(values: pa.Array, options: VocabularyOptions) -> tuple[pa.Array, Mask | None, list[Fault]]:
    """Return prepared strings with "" for null, which of them are not null, and the values that are not text."""
    if pa.types.is_nested(leaf_type(values.type)):
        raise SpecError("only text, numbers and lists of them have ids; derive the field that is meant")
    texts, faults = convert(values, "string")
    return prepare(texts.fill_null("") if texts.null_count else texts, options), valid_of(texts), faults


def _whole_tokens(values: pa.Array, vocabulary: Vocabulary) -> tuple[pa.Array, Mask | None, list[Fault]]:
    """Return what `as_texts` does, with empty text as null if it cannot be a label."""
    texts, valid, faults = as_texts(values, vocabulary.options)
    if vocabulary.empty_is_missing:
        filled = np.diff(offsets_of(texts)) > 0
        valid = None if filled.all() else filled
    return texts, valid, faults


def _value_ids(column: pa.Array, vocabulary: Vocabulary, options: IdOptions) -> Encoded:
    if any(getattr(options, name) != default for name, default in _DEFAULT_OPTIONS.items()):
        if not pa.types.is_null(column.type):
            raise SpecError(
                "options such as `max_length`, `pad` and `end` are for lists, but this column has one value"
            )
        return _sequence_ids(column.cast(pa.large_list(pa.null())), vocabulary, options, whole=True)
    texts, valid, faults = _whole_tokens(column, vocabulary)
    tokens = Spans.of(texts)
    ids = _look_up(tokens, valid, vocabulary)
    faults = [*faults, *_special_value_faults(ids, vocabulary)]
    unknown = ids == UNKNOWN
    if vocabulary.unknown_policy == "reject":
        faults = [*faults, *_unknown_faults(np.flatnonzero(unknown), tokens)]
    elif vocabulary.unknown_policy == "buckets":
        ids[unknown] = _buckets(tokens[unknown], vocabulary)
    elif vocabulary.unknown_policy != "drop":
        ids[unknown] = vocabulary.require("unknown", "`unknown`")
    present = ids >= 0
    token_counts = number_array(pack_token_counts(present.astype(np.int64), unknown.astype(np.int64)))
    values = number_array(ids, None if present.all() else present)
    return Encoded(values, token_counts, np.ones_like(present), faults, number_array(present.astype(np.int64)))


def _sequence_ids(column: pa.Array, vocabulary: Vocabulary, options: IdOptions, *, whole: bool) -> Encoded:
    pieces = pieces_of(column, vocabulary, whole=whole)
    lengths = pieces.lengths
    truncated = options.max_length is not None and lengths > options.max_length - options.start - options.end
    offsets, ids = _shape(pieces.offsets, pieces.ids, vocabulary, options)
    lists = list_array(offsets, id_array(ids, has_nulls=pieces.has_nulls), pieces.valid)
    token_counts = number_array(pack_token_counts(lengths, pieces.unknown, truncated), pieces.valid)
    unpadded = number_array(np.minimum(lengths + options.start + options.end, np.diff(offsets)), pieces.valid)
    return Encoded(lists, token_counts, passing([pieces], vocabulary, options), pieces.faults, unpadded)


def pieces_of(column: pa.Array, vocabulary: Vocabulary, *, whole: bool, form: Form = "text") -> Pieces:
    """Return the ids of each text or, if `whole`, of each list of tokens."""
    if whole:
        (offsets, items), valid = items_of(column), valid_of(column)
        texts, filled, faults = _whole_tokens(items, vocabulary)
        faults = [fault.of_lists(offsets) for fault in faults]
        return _looked_up(offsets, Spans.of(texts), filled, vocabulary, valid, faults)
    options = vocabulary.text_options
    texts, valid, faults = as_texts(column, options)
    if vocabulary.model is None:
        return _looked_up(*split_texts(texts, str(options.tokenizer)), None, vocabulary, valid, faults)
    offsets, ids = encode_texts(vocabulary.model, texts, form)
    faults = [*faults, *_special_text_faults(texts, offsets, ids, vocabulary)]
    return model_pieces(offsets, ids, vocabulary, valid, faults)


def model_pieces(
    offsets: Indices, ids: Indices, vocabulary: Vocabulary, valid: Mask | None, faults: list[Fault]
) -> Pieces:
    """Return the ids that a model gave, with the vocabulary's `unknown` setting applied."""
    if vocabulary.unknown_id is not None:
        ids[ids == vocabulary.unknown_id] = UNKNOWN
    return _without_unknown(offsets, ids, None, vocabulary, valid, faults)


def passing(texts: Sequence[Pieces], vocabulary: Vocabulary, options: IdOptions) -> Mask:
    """Return the rows whose texts together pass `min_length` and `max_unknown`."""
    lengths, unknown = sum(text.lengths for text in texts), sum(text.unknown for text in texts)
    keep = np.greater_equal(lengths, options.min_length)
    if options.max_unknown is not None:
        seen = lengths + unknown if vocabulary.unknown_policy == "drop" else lengths
        keep &= unknown / np.maximum(seen, 1) <= options.max_unknown
    return keep


def id_array(ids: Indices, *, has_nulls: bool) -> pa.Array:
    return number_array(ids, ids != _ABSENT if has_nulls else None)


def _looked_up(
    offsets: Indices,
    tokens: Spans,
    filled: Mask | None,
    vocabulary: Vocabulary,
    valid: Mask | None,
    faults: list[Fault],
) -> Pieces:
    ids = _look_up(tokens, filled, vocabulary)
    faults = [*faults, *(fault.of_lists(offsets) for fault in _special_value_faults(ids, vocabulary))]
    if vocabulary.unknown_policy == "characters":
        offsets, ids = _spell_out(offsets, ids, tokens, vocabulary)
    pieces = _without_unknown(offsets, ids, tokens, vocabulary, valid, faults)
    return pieces if filled is None else replace(pieces, has_nulls=True)


def _without_unknown(
    offsets: Indices,
    ids: Indices,
    tokens: Spans | None,
    vocabulary: Vocabulary,
    valid: Mask | None,
    faults: list[Fault],
) -> Pieces:
    """Count the `UNKNOWN` ids, and replace, drop or reject them."""
    policy, unknown = vocabulary.unknown_policy, empty(len(offsets) - 1)
    if policy == "reject":
        faults = [*faults, *(f.of_lists(offsets) for f in _unknown_faults(np.flatnonzero(ids == UNKNOWN), tokens))]
    stand_in = vocabulary.require("unknown", "`unknown`") if policy in ("token", "characters") else UNKNOWN
    _replace_unknown(ids, offsets, stand_in, unknown)
    if policy == "buckets" and tokens is not None:
        strangers = np.flatnonzero(ids == UNKNOWN)
        ids[strangers] = _buckets(tokens[strangers], vocabulary)
    if policy == "drop":
        offsets, ids = offsets_from(np.diff(offsets) - unknown), ids[ids != UNKNOWN]
    return Pieces(offsets, ids, unknown, valid, faults)


def _special_text_faults(texts: pa.Array, offsets: Indices, ids: Indices, vocabulary: Vocabulary) -> list[Fault]:
    """Return faults for the texts that gave a special token, unless the spec allows that."""
    if vocabulary.special_in_text == "special":
        return []
    is_refused = vocabulary.is_control if vocabulary.special_in_text == "plain" else vocabulary.is_special
    found = np.flatnonzero(is_refused.take(ids))
    if len(unknown := np.flatnonzero(~vocabulary.is_control[ids[found]])):
        # Any strange character gives the unknown id too, so only the text can tell whether that token was spelled.
        rows, at = np.unique(np.searchsorted(offsets, found[unknown], side="right") - 1, return_inverse=True)
        spelling = vocabulary.tokens[vocabulary.unknown_id].as_py()
        found = np.delete(found, unknown[~mask_of(pc.match_substring(texts.take(rows), spelling))[at]])
    return [fault.of_lists(offsets) for fault in _special_faults(found, ids[found], vocabulary)]


def _special_value_faults(ids: Indices, vocabulary: Vocabulary) -> list[Fault]:
    """Return faults for the whole values that are special tokens of a model, unless the spec says how to read them."""
    if vocabulary.model is None or vocabulary.special_in_text != "reject":
        return []
    found = np.flatnonzero((ids >= 0) & vocabulary.is_special.take(ids, mode="clip"))
    return _special_faults(found, ids[found], vocabulary)


def _special_faults(places: Indices, ids: Indices, vocabulary: Vocabulary) -> list[Fault]:
    def describe(place: int) -> str:
        token = excerpt(vocabulary.tokens[ids[places.searchsorted(place)]].as_py())
        if vocabulary.special_in_text == "plain":
            return f"the tokenizer reads {token} as its control token, even with `special_in_text: plain`"
        return (
            f"the text spells the special token {token}; give the vocabulary `special_in_text: plain` to read it as "
            "ordinary text, or `special_in_text: special` to read it as that token"
        )

    return faults_at(places, Reason.SPECIAL_TOKEN, describe)


def _look_up(tokens: Spans, valid: Mask | None, vocabulary: Vocabulary) -> Indices:
    ids = vocabulary.table.lookup(tokens)
    if valid is not None:
        ids[~valid] = _ABSENT
    if (watch := current_watch()) and (ids == UNKNOWN).any():
        watch.missed.add(id(vocabulary))
    if vocabulary.options.digits == "token":
        unknown = np.flatnonzero(ids == UNKNOWN)
        numbers = unknown[mask_of(pc.utf8_is_decimal(tokens[unknown].to_array()))]
        ids[numbers] = vocabulary.require("number", "`digits: token`")
    return ids


def _buckets(tokens: Spans, vocabulary: Vocabulary) -> Indices:
    """Return the ids of unknown tokens, as `tf.lookup.StaticVocabularyTable` gives them."""
    return vocabulary.first_bucket + hash_buckets(tokens, vocabulary.options.buckets)


def _spell_out(offsets: Indices, ids: Indices, tokens: Spans, vocabulary: Vocabulary) -> tuple[Indices, Indices]:
    """Put the ids of its characters in place of each unknown word."""
    unknown = np.flatnonzero(ids == UNKNOWN)
    spellings, characters = split_texts(tokens[unknown].to_array(), "characters")
    counts = np.diff(spellings)
    widths = np.ones(len(ids), np.int64)
    widths[unknown] = np.maximum(counts, 1)
    places = offsets_from(widths)
    spelled = np.repeat(ids, widths)
    spelled[ranges(places[unknown], counts)] = vocabulary.table.lookup(characters)
    return places[offsets], spelled


def _unknown_faults(unknown: Indices, tokens: Spans | None) -> list[Fault]:
    def describe(index: int) -> str:
        token = "a token" if tokens is None else excerpt(tokens.item(index))
        return f"{token} is not in the vocabulary; its `unknown` setting can map or drop such tokens"

    return faults_at(unknown, Reason.UNKNOWN_TOKEN, describe)


def _shape(offsets: Indices, ids: Indices, vocabulary: Vocabulary, options: IdOptions) -> tuple[Indices, Indices]:
    """Truncate, add the start and end tokens, and pad."""
    extra = options.start + options.end
    if options.max_length is None and not extra:
        return offsets, ids
    start = vocabulary.require("start", "`start`") if options.start else _ABSENT
    end = vocabulary.require("end", "`end`") if options.end else _ABSENT
    pad = vocabulary.require("pad", "`pad`") if options.pad else _ABSENT
    lengths = np.diff(offsets) + extra
    if options.max_length is not None:
        lengths = np.full_like(lengths, options.max_length) if options.pad else np.minimum(lengths, options.max_length)
    shaped = offsets_from(lengths)
    out = empty(shaped[-1])
    _fill(ids, offsets, start, end, pad, shaped, out)
    return shaped, out


@kernel
def _replace_unknown(ids: OutInts, offsets: Ints, stand_in: int, counts: OutInts) -> None:
    for row in range(len(counts)):
        part, count = ids[offsets[row] : offsets[row + 1]], 0
        for index in range(len(part)):
            count += part[index] == UNKNOWN
            part[index] = stand_in if part[index] == UNKNOWN else part[index]
        counts[row] = count


@kernel
def _fill(ids: Ints, offsets: Ints, start: int, end: int, pad: int, shaped: Ints, out: OutInts) -> None:
    before, after = int(start != _ABSENT), int(end != _ABSENT)
    for row in range(len(offsets) - 1):
        body, target = ids[offsets[row] : offsets[row + 1]], out[shaped[row] : shaped[row + 1]]
        kept = min(len(body), len(target) - before - after)
        if before:
            target[0] = start
        for index in range(kept):
            target[before + index] = body[index]
        if after:
            target[before + kept] = end
        for index in range(before + kept + after, len(target)):
            target[index] = pad
