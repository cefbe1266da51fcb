"""Tokens are counted here, and the counts are ranked into a vocabulary."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.spec import Spec
from recordmill.schemas.vocabularies import VocabularyOptions
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    canonical,
    is_list,
    number_array,
    numbers_of,
    offsets_of,
    parents_of,
)
from recordmill.transforms.kernels.hashing import hash_spans
from recordmill.transforms.kernels.sorting import sort_keys, sort_order
from recordmill.transforms.kernels.spans import Spans
from recordmill.transforms.shuffle.runs import KEY
from recordmill.transforms.text.ids import as_texts, takes_whole_values
from recordmill.transforms.text.splitters import split_texts
from recordmill.transforms.text.table import TokenTable
from recordmill.transforms.text.vocabulary import Vocabulary

_MOST_TOKENS, _MOST_BYTES = 1 << 20, 32 << 20
"""A worker hands on a vocabulary's counts when they pass either size."""
_LONGEST_WORD = 64


def is_masked(spec: Spec, name: str) -> bool:
    return any(step.kind == "mask" and step.options.vocabulary == name for step in spec.steps)


@dataclass(frozen=True)
class CountingRules:
    """These rules say how a vocabulary is made from counts."""

    options: VocabularyOptions
    reserved: list[str]
    parent: Vocabulary | None = None
    """What a `stable` vocabulary extends."""
    masked: bool = False

    @classmethod
    def of(cls, spec: Spec, name: str) -> "CountingRules":
        return cls(spec.vocabularies[name], spec.reserved_tokens(name), masked=is_masked(spec, name))

    @property
    def every_split(self) -> bool:
        """Without an unknown token or buckets, a vocabulary must cover every split."""
        return self.options.spelling("unknown") not in self.reserved and not self.options.buckets


class TokenCounts:
    """Holds one worker's counts for a vocabulary."""

    def __init__(self, rules: CountingRules) -> None:
        self._rules = rules
        self._table = TokenTable()

    def add(self, column: pa.Array, *, whole: bool) -> None:
        options = self._rules.options
        whole = takes_whole_values(column, options, whole)
        while is_list(column.type):
            column = column.flatten()
        texts, valid, _ = as_texts(column, options)
        if options.tokenizer is None and self._rules.every_split:  # Empty text is no label.
            filled = np.diff(offsets_of(texts)) > 0
            valid = None if filled.all() else filled
        if options.trained:
            tokens = _training_words(texts)
        elif whole:
            tokens = Spans.of(texts) if valid is None else Spans.of(texts)[valid]
        else:
            tokens = split_texts(texts, str(options.tokenizer), comes_again=True)[1]
        self._table.add(tokens)

    @property
    def is_large(self) -> bool:
        return self._table.size > _MOST_TOKENS or self._table.nbytes > _MOST_BYTES

    def table(self) -> pa.Table:
        """Return the counts, keyed for the exchange. Nothing may be added afterwards."""
        if self._rules.options.unknown == "characters":
            _count_characters(self._table, self._rules.reserved)
        return _as_table(self._table).append_column(KEY, number_array(hash_spans(self._table.spans)))


def summed(tables: Iterable[pa.Table]) -> pa.Table:
    """Add up the counts of equal tokens."""
    merged = TokenTable()
    for table in tables:
        merged.add(Spans.of(canonical(table["token"])), numbers_of(canonical(table["count"]), np.int64))
    return _as_table(merged)


def merge_counts(tables: Iterable[pa.Table], rules: CountingRules) -> pa.Table:
    """Add up all the counts of some tokens, and keep those that could be in the vocabulary."""
    counts = summed(tables)
    # A parent's tokens stay in any case. Their counts are kept for the record.
    old = pc.is_in(counts["token"], rules.parent.tokens if rules.parent else pa.array(rules.reserved, STRING))
    return pa.concat_tables([counts.filter(old), _best(counts.filter(pc.invert(old)), rules, rules.options.size)])


def rank(tables: Iterable[pa.Table], rules: CountingRules) -> Vocabulary:
    """Return the vocabulary from the results of `merge_counts`, which hold no token twice."""
    options, parent = rules.options, rules.parent
    counts = pa.concat_tables([_as_table(TokenTable()), *tables])
    first = pa.array(rules.reserved, STRING)
    reserved = len(first)
    room = options.size
    buckets: Sequence[int] = ()
    if parent:
        added = first.filter(pc.invert(pc.is_in(first, parent.tokens)))
        first, reserved, buckets = pa.concat_arrays([parent.tokens, added]), parent.reserved, parent.bucket_ids
        room = room and max(room - (len(first) - len(rules.reserved) - (options.buckets if buckets else 0)), 0)
    known = pc.is_in(counts["token"], first)
    old, new = counts.filter(known), _best(counts.filter(pc.invert(known)), rules, room)
    alphabetical = (options.order or ("alphabetical" if options.tokenizer is None else "frequency")) == "alphabetical"
    new = sorted_counts(new, *([] if alphabetical else [-new["count"].to_numpy()]))
    if parent and parent.options.buckets and not buckets and len(first) + len(new) > len(parent):
        # The buckets keep their ids, so new tokens come after them.
        buckets = [len(parent), len(parent) + options.buckets - 1]
        placeholders = pa.array([f"<unknown bucket {index}>" for index in range(options.buckets)], STRING)
        first = pa.concat_arrays([parent.tokens, placeholders, first[len(parent) :]])
    first_counts = old["count"].take(pc.index_in(first, old["token"])).fill_null(0).to_numpy().copy()
    if options.tokenizer is not None:
        first_counts[:reserved] = 0
    tokens = pa.concat_arrays([first, canonical(new["token"])])
    all_counts = np.concatenate([first_counts, new["count"]])
    masked = rules.masked and options.spelling("mask") in rules.reserved
    return Vocabulary.of(options, tokens, masked=masked, reserved=reserved, counts=all_counts, bucket_ids=buckets)


def _training_words(texts: pa.Array) -> Spans:
    """Return the words of some texts. Text without spaces, such as Chinese, is cut short enough to train on."""
    words = split_texts(texts, "whitespace")[1]
    is_long = words.ends - words.starts > _LONGEST_WORD
    if not is_long.any():
        return words
    cut = pc.replace_substring_regex(words[is_long].to_array(), f"(.{{{_LONGEST_WORD}}})", r"\1 ")
    return split_texts(pa.concat_arrays([words[~is_long].to_array(), cut]), "whitespace")[1]


def _as_table(table: TokenTable) -> pa.Table:
    return pa.table({"token": table.tokens, "count": number_array(table.values)})


def _best(counts: pa.Table, rules: CountingRules, size: int | None) -> pa.Table:
    """Return the commonest `size` tokens that reach `min_count`. Characters to fall back on come before any word."""
    weights = counts["count"].to_numpy()
    if rules.options.unknown == "characters":
        weights = weights + (pc.utf8_length(counts["token"]).to_numpy() == 1) * 2**62
    least = rules.options.min_count
    if size and size < len(weights):  # Only the counts that could make it need their tokens compared.
        least = max(least, np.partition(weights, -size)[-size])
    counts, weights = counts.filter(weights >= least), weights[weights >= least]
    return counts if size is None or size >= len(counts) else sorted_counts(counts, -weights)[:size]


def sorted_counts(counts: pa.Table, *keys: Indices) -> pa.Table:
    """Sort by `keys`, and then by the tokens' bytes."""
    return counts.take(number_array(sort_order(*keys, *sort_keys(canonical(counts["token"])))))


def _count_characters(table: TokenTable, reserved: list[str]) -> None:
    """Count each character of the longer words too."""
    tokens = table.tokens
    longer = pc.and_not(pc.greater(pc.utf8_length(tokens), 1), pc.is_in(tokens, pa.array(reserved, STRING)))
    weights = table.values[longer.to_numpy(zero_copy_only=False)]
    offsets, characters = split_texts(tokens.filter(longer), "characters")
    table.add(characters, weights[parents_of(offsets)])
