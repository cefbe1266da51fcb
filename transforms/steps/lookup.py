"""This is the `lookup` step, on which the `tokenize` step builds."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas import id_steps
from recordmill.schemas.errors import Location, SpecError, excerpt
from recordmill.schemas.manifest import IdSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import (
    Indices,
    is_list,
    items_of,
    list_array,
    number_array,
    parents_of,
    valid_of,
)
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.notes import items_of_note, length_note, text_note, token_note, unpack_token_counts
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.column import KnownColumns, Lineage, new_levels
from recordmill.transforms.steps.base.step import Context, IdsOf, RowEffect, Step
from recordmill.transforms.steps.vocabularies import analysis_name
from recordmill.transforms.text.ids import to_ids
from recordmill.transforms.text.labels import MOST_LABELS, kind_by_name, respelled
from recordmill.transforms.text.vocabulary import Vocabulary


class ToIds(Step):
    """Turns text into ids. For a counted vocabulary, it also shows that text to the vocabulary's analysis."""

    reads_spelling = reports_misses = True
    _is_served = False
    """Whether it serves a stored version, whose build has settled what the spec left open."""

    def __init__(self, options: id_steps.ToIds, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        vocabulary = spec.vocabularies[options.vocabulary]
        self.whole = at[2] == "lookup"
        self.reads = tuple(ColumnUse.column(name, *at, "from") for name in dict.fromkeys(options.inputs))
        self.writes = (options.to,)
        self.statistics_notes = (token_note(options.to),)
        self.artifacts = (analysis_name(options.vocabulary),)
        if vocabulary.counted:
            self.observations = (Observation(self.artifacts[0], self.reads, self.whole),)
        if options.min_length or options.max_unknown is not None:
            self.effect = RowEffect.FEWER
        takes_lists = self.whole or vocabulary.tokenizer in (None, "none")
        changes_lengths = (
            options.max_length or options.start or options.end or vocabulary.unknown in ("drop", "characters")
        )
        self._keeps_lists = not (takes_lists and changes_lengths)
        self._states_case = vocabulary.lowercase is not None
        self._length_note = length_note(self.stage.name) if options.pad else None
        features = (name for name in spec.all_features if spec.column_of(name) == options.to)
        self._named_as = kind_by_name(options.inputs[0], options.vocabulary, *features)
        is_label_set = vocabulary.counted and vocabulary.tokenizer is None and self._named_as != "entity"
        self._compares_spellings = is_label_set and len(spec.split_names) > 1
        self._leaves_lengths = any(step.kind == "mask" for step in spec.steps)
        if options.pad and (options.max_length or 0) > spec.limits.max_record_size // 8:
            raise SpecError("padding to this length would pass limits.max_record_size", (*at, "max_length"))

    def traced(self, columns: KnownColumns) -> Self:
        options = self.options
        reads = [columns.get(name, Lineage(derived=True)) for name in options.inputs]
        source = IdSource(
            step="lookup" if self.whole else "tokenize",
            column=options.inputs[0],
            to=options.to,
            options=id_steps.IdOptions(**options.model_dump(include=set(id_steps.IdOptions.model_fields))),
            derived=any(read.derived for read in reads),
            second_column=options.inputs[1] if len(reads) > 1 else None,
            completes=not self.whole and options.is_completion,
            text=None if self.whole else options.text_options,
        )
        levels = (reads[0].levels if self._keeps_lists else ()) + new_levels(self.at)
        written = Lineage(derived=True, levels=levels, length_note=self._length_note)
        columns.update(dict.fromkeys(self.writes, written))
        columns[options.to] = replace(written, vocabulary=options.vocabulary, ids=source)
        notes = token_note(options.to), text_note(options.to), self._length_note
        columns.note_levels |= dict.fromkeys(filter(None, notes), levels)
        return self

    def depths_before(self, depths: dict[str, int]) -> dict[str, int]:
        before = super().depths_before(depths)
        if self.whole and self.options.to in depths:
            before[self.options.from_] = depths[self.options.to]
        return before

    def ids_of(self) -> IdsOf | None:
        return IdsOf(self.options.from_, self.options.vocabulary, self.whole)

    def for_serving(self, code_path: str | None) -> "ToIds":
        options = self.options.model_copy(update={"min_length": 0, "max_unknown": None})
        return self.replaced(options=options, _is_served=True)

    def stand_in(self) -> Step | None:
        return _CopyText(self)

    def describe(self) -> str:
        return f"{super().describe()} in {self.options.vocabulary}"

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if not self._is_served:
            self._refuse_guesses(batch, context.artifacts[self.artifacts[0]])
        return self._apply(batch, context)

    def _refuse_guesses(self, batch: Batch, vocabulary: Vocabulary) -> None:
        """Refuse a spec that leaves open which ids are meant."""
        at = ("vocabularies", self.options.vocabulary)
        if not self._states_case and vocabulary.is_uncased:
            raise SpecError(
                "the vocabulary has no capitals, so every word with one would be unknown; add `lowercase: true` for an "
                "uncased model, or `lowercase: false` to keep the text as it is",
                at,
            )
        if doubts := {role: doubt for role, doubt in vocabulary.doubts.items() if getattr(self.options, role)}:
            reasons, line = " and ".join(dict.fromkeys(doubts.values())), ", ".join(f"{role}: TOKEN" for role in doubts)
            raise SpecError(
                f"it is unclear which {' and '.join(doubts)} token {self.stage.name} should add, since {reasons}; "
                f"add `special: {{{line}}}`",
                at,
            )

    def _apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        # Padding can make short texts many times larger.
        pieces = batch.slices(np.full(len(batch), 8 * self.options.max_length)) if self.options.pad else [batch]
        return (self._convert(piece, context) for piece in pieces)

    def _convert(self, batch: Batch, context: Context) -> Batch:
        options, vocabulary = self.options, context.artifacts[self.artifacts[0]]
        encoded = to_ids(batch.column(options.from_), vocabulary, options, whole=self.whole)
        keep = context.counter.screen(self.stage, batch, [fault.about(options.from_) for fault in encoded.faults])
        context.counter.count(self.stage, Count.FILTERED, (keep & ~encoded.keep).sum())
        if self._compares_spellings and context.makes_records and not self._is_served:
            self._note_respellings(batch, encoded.token_counts, vocabulary, context)
        batch = self._with_statistics(batch, encoded.token_counts, context).with_columns({options.to: encoded.ids})
        return self._with_lengths(batch, encoded.lengths).select(self.keep).filter(keep & encoded.keep)

    def _note_respellings(self, batch: Batch, token_counts: pa.Array, vocabulary: Vocabulary, context: Context) -> None:
        """Note the unknown values that nearly equal a label, since their ids will no longer show that."""
        if vocabulary.unknown_policy == "reject" or (self._named_as != "label" and len(vocabulary) > MOST_LABELS):
            return
        counts, rows = items_of_note(token_counts)
        rows = rows[np.flatnonzero(unpack_token_counts(counts)[1])]
        splits = batch.split[rows]
        for split in np.unique(splits).tolist():
            values = respelled(batch.column(self.options.from_).take(np.unique(rows[splits == split])), vocabulary)
            context.counter.counts.respellings.update((self.options.to, split, value) for value in values)

    def _with_lengths(self, batch: Batch, lengths: pa.Array) -> Batch:
        """Note each list's length before its padding, if a later step needs that."""
        return batch.with_notes({self._length_note: lengths}) if self._length_note and self._leaves_lengths else batch

    def _with_statistics(self, batch: Batch, token_counts: pa.Array, context: Context) -> Batch:
        """Give the step's warnings, and leave its notes for the statistics."""
        if not (context.makes_records and context.has_statistics):
            return batch
        to, vocabulary = self.options.to, context.artifacts[self.artifacts[0]]
        context.counter.counts.warnings.update(self._warnings(vocabulary))
        notes = {token_note(to): token_counts}
        if self.fan_out_follows or self.effect is RowEffect.MORE:
            notes[text_note(to)] = _text_ids(token_counts, combine(0, batch.position, *batch.fan))
        return batch.with_notes(notes)

    def _warnings(self, vocabulary: Vocabulary) -> Iterator[str]:
        name = self.options.vocabulary
        if vocabulary.model is None and len(unlisted := vocabulary.unlisted_ids):
            token = vocabulary.tokens[unlisted[0]].as_py()
            subject = f"the token {excerpt(token)}" if token else "the empty token"
            others = f" and {len(unlisted) - 1:,} more" if len(unlisted) > 1 else ""
            advice = "" if token else ', or make empty cells missing with `missing: [""]`'
            yield (
                f"vocabularies/{name}.txt cannot hold {subject} (id {unlisted[0]}){others}, so a table made from its "
                f"lines gives other ids than the records have; use {name}.parquet{advice}"
            )


class _CopyText(Step):
    """Leaves a column's text where its ids would be, for a `group` that only compares them."""

    def __init__(self, step: ToIds) -> None:
        self.options, self.at, self.stage = step.options, step.at, step.stage
        self.reads, self.writes = step.reads, step.writes

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        yield batch.with_columns({self.options.to: batch.column(self.options.from_)})


def _text_ids(token_counts: pa.Array, row_ids: Indices) -> pa.Array:
    """Return a different hash for each text, nested and null as `token_counts` is."""
    if not is_list(token_counts.type):
        return number_array(row_ids, valid_of(token_counts))
    offsets, items = items_of(token_counts)
    parents = parents_of(offsets)
    item_ids = combine(row_ids[parents], np.arange(len(parents)) - offsets[parents])
    return list_array(offsets, _text_ids(items, item_ids), valid_of(token_counts))
