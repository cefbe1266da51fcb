"""These are the `tokenize` and `lookup` steps."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps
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
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.notes import text_note, token_note
from recordmill.transforms.steps.analysis import Observation
from recordmill.transforms.steps.lineage import KnownColumns, Lineage, new_levels
from recordmill.transforms.steps.step import Context, IdsOf, RowEffect, Step
from recordmill.transforms.steps.vocabularies import analysis_name
from recordmill.transforms.text.ids import to_ids
from recordmill.transforms.text.vocabulary import Vocabulary


class ToIds(Step):
    """Turns text into ids. For a counted vocabulary, it also shows that text to the vocabulary's analysis."""

    reads_spelling = reports_misses = True

    def __init__(self, options: steps.ToIds, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        vocabulary = spec.vocabularies[options.vocabulary]
        self.whole = at[2] == "lookup"
        self.reads = (ColumnUse.column(options.from_, *at, "from"),)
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
        if options.pad and (options.max_length or 0) > spec.limits.max_record_size // 8:
            raise SpecError("padding to this length would pass limits.max_record_size", (*at, "max_length"))

    def traced(self, columns: KnownColumns) -> Self:
        options = self.options
        read = columns.get(options.from_, Lineage(derived=True))
        source = IdSource(
            step="lookup" if self.whole else "tokenize",
            column=options.from_,
            to=options.to,
            options=steps.IdOptions(**options.model_dump(include=set(steps.IdOptions.model_fields))),
            derived=read.derived,
        )
        levels = (read.levels if self._keeps_lists else ()) + new_levels(self.at)
        columns[options.to] = Lineage(derived=True, vocabulary=options.vocabulary, ids=source, levels=levels)
        columns.note_levels |= dict.fromkeys([token_note(options.to), text_note(options.to)], levels)
        return self

    def depths_before(self, depths: dict[str, int]) -> dict[str, int]:
        before = super().depths_before(depths)
        if self.whole and self.options.to in depths:
            before[self.options.from_] = depths[self.options.to]
        return before

    def ids_of(self) -> IdsOf:
        return IdsOf(self.options.from_, self.options.vocabulary, self.whole)

    def for_serving(self, code_path: str | None) -> Step:
        return self.replaced(options=self.options.model_copy(update={"min_length": 0, "max_unknown": None}))

    def stand_in(self) -> Step:
        return _CopyText(self)

    def describe(self) -> str:
        return f"{super().describe()} in {self.options.vocabulary}"

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        # Padding can make short texts many times larger.
        pieces = batch.slices(np.full(len(batch), 8 * self.options.max_length)) if self.options.pad else [batch]
        return (self._convert(piece, context) for piece in pieces)

    def _convert(self, batch: Batch, context: Context) -> Batch:
        options, vocabulary = self.options, context.artifacts[self.artifacts[0]]
        encoded = to_ids(batch.column(options.from_), vocabulary, options, whole=self.whole)
        keep = context.counter.screen(self.stage, batch, [fault.about(options.from_) for fault in encoded.faults])
        context.counter.count(self.stage, Count.FILTERED, (keep & ~encoded.keep).sum())
        batch = batch.with_columns({options.to: encoded.ids})
        if context.makes_records and context.has_statistics:
            context.counter.counts.warnings.update(self._warnings(vocabulary))
            notes = {token_note(options.to): encoded.token_counts}
            if self.fan_out_follows:
                notes[text_note(options.to)] = _text_ids(encoded.token_counts, combine(0, batch.position, *batch.fan))
            batch = batch.with_notes(notes)
        return batch.select(self.keep).filter(keep & encoded.keep)

    def _warnings(self, vocabulary: Vocabulary) -> Iterator[str]:
        name = self.options.vocabulary
        for role, doubt in vocabulary.doubts.items():
            if getattr(self.options, role):
                index = vocabulary.special[role]
                yield (
                    f"`{role}` adds {excerpt(vocabulary.tokens[index].as_py())} (id {index}) of the vocabulary {name}, "
                    f"but {doubt}; `special: {{{role}: ...}}` names the token to add"
                )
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
