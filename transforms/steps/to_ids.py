"""The `tokenize` and `lookup` steps, and their stand-ins in the pass that counts tokens."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recordmill.schemas import steps
from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.manifest import IdSource
from recordmill.schemas.spec import Spec
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.step import Context, Lineage, Step
from recordmill.transforms.text.counting import CountingRules
from recordmill.transforms.text.ids import to_ids

LENGTHS, UNKNOWN = "lengths of ", "unknown in "
"""Before a column's name: the notes from which its statistics are made."""


class ToIds(Step):
    def __init__(self, options: steps.ToIds, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.whole = at[2] == "lookup"
        self.wants = [ColumnUse.column(options.from_, *at, "from")]
        self.writes = [options.to]
        self.vocabularies = [options.vocabulary]
        if options.pad and (options.max_length or 0) > spec.limits.max_record_size // 8:
            raise SpecError("padding to this length would pass limits.max_record_size", (*at, "max_length"))

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        # Padding can make short texts many times larger.
        pieces = batch.slices(np.full(len(batch), 8 * self.options.max_length)) if self.options.pad else [batch]
        return (self._convert(piece, context) for piece in pieces)

    def _convert(self, batch: Batch, context: Context) -> Batch:
        options = self.options
        encoded = to_ids(
            batch.column(options.from_), context.vocabularies[options.vocabulary], options, whole=self.whole
        )
        keep = context.counter.screen(self.label, batch, [fault.about(options.from_) for fault in encoded.faults])
        context.counter.count(self.label, "filtered", (keep & ~encoded.keep).sum())
        batch = batch.with_columns({options.to: encoded.ids})
        batch = batch.with_notes({LENGTHS + options.to: encoded.lengths, UNKNOWN + options.to: encoded.unknown})
        return batch.select(self.keep).filter(keep & encoded.keep)

    def trace(self, columns: dict[str, Lineage]) -> None:
        options = self.options
        source = IdSource(
            step="lookup" if self.whole else "tokenize",
            column=options.from_,
            to=options.to,
            options=steps.IdOptions(**options.model_dump(include=set(steps.IdOptions.model_fields))),
            derived=columns.get(options.from_, Lineage(derived=True)).derived,
        )
        columns[options.to] = Lineage(derived=True, vocabulary=options.vocabulary, ids=source)


class KeepText(Step):
    """Leaves a column's text where its ids would be and, if `noted`, notes it for `CountTokens`."""

    def __init__(self, step: ToIds, spec: Spec, *, noted: bool) -> None:
        super().__init__(step.options, step.at, spec)
        self.wants, self.writes, self.noted = step.wants, step.writes, noted

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        text = batch.column(self.options.from_)
        yield batch.with_columns({self.options.to: text}).with_notes({self.label: text} if self.noted else {})


class CountTokens(Step):
    """Counts the text that `KeepText` noted. It follows at once or, if the rows have no split yet, once they do."""

    def __init__(self, step: ToIds, spec: Spec) -> None:
        super().__init__(step.options, step.at, spec)
        self.whole = step.whole
        names = spec.split_names
        every = len(names) == 1 or CountingRules.of(spec, step.options.vocabulary).every_split
        self.split = None if every else names.index("train") if "train" in names else 0

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        notes = dict(batch.notes)
        text = notes.pop(self.label)
        if context.counts is not None:
            counted = text if self.split is None else text.filter(batch.split == self.split)
            context.counts.add(self.options.vocabulary, counted, whole=self.whole)
        yield replace(batch, notes=notes)
