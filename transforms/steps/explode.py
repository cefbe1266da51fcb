"""This is the `explode` step."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import Location, SpecError
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.kernels.arrays import Indices, is_list, items_of, number_array, valid_of
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import describe_type
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.rows.shared import is_shared, unshare
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.column import KnownColumns, Lineage
from recordmill.transforms.steps.base.step import Context, RowEffect, Step


class Explode(Step):
    """Gives a row per item. A row with an empty or missing list is filtered. Several lists go side by side."""

    effect = RowEffect.MORE
    _parallel_notes: tuple[str, ...] = ()
    """The notes that, if they are lists, have an item for each item of the exploded ones."""

    def __init__(self, options: list[str], at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = tuple(ColumnUse.column(name, *at) for name in options)
        self.reshapes = tuple(options)

    def traced(self, columns: KnownColumns) -> Self:
        lists = {name: columns.get(name, Lineage()) for name in self.reshapes}
        outermost = {lineage.levels[0] for lineage in lists.values() if lineage.levels}
        parallel = [note for note, levels in columns.note_levels.items() if levels and levels[0] in outermost]
        for note in parallel:
            columns.note_levels[note] = columns.note_levels[note][1:]
        for name, lineage in lists.items():
            columns[name] = replace(lineage, exploded=True, levels=lineage.levels[1:])
        return self.replaced(_parallel_notes=tuple(parallel))

    def depths_before(self, depths: dict[str, int]) -> dict[str, int]:
        return depths | {name: depths.get(name, 0) + 1 for name in self.reshapes}

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        batch = self._explodable(batch, context)
        counts = _lengths(batch.columns[self.reshapes[0]])
        context.counter.count(self.stage, Count.ADDED, (counts - 1).sum())
        items = {name: items_of(batch.columns[name])[1] for name in self.reshapes}
        note_items = {
            name: _items_of_note(unshare(note), counts)
            for name, note in batch.notes.items()
            if name in self._parallel_notes and is_list((note.dictionary if is_shared(note) else note).type)
        }
        inherited = batch.select(self.keep).columns.keys() - items.keys()
        fan_out, start = FanOut(batch, counts, inherited), 0
        for parents, order in fan_out.pieces():
            piece = slice(start, start + len(parents))
            children = fan_out.children(parents, order).with_columns({name: c[piece] for name, c in items.items()})
            yield children.with_notes({name: note[piece] for name, note in note_items.items()})
            start = piece.stop

    def _explodable(self, batch: Batch, context: Context) -> Batch:
        """Return the rows whose lists have items, and equally many."""
        batch = batch.with_columns({name: _as_lists(name, batch.column(name)) for name in self.reshapes})
        lengths = np.array([_lengths(batch.columns[name]) for name in self.reshapes])

        def describe(row: int) -> str:
            sizes = ", ".join(f"{name} has {count}" for name, count in zip(self.reshapes, lengths[:, row], strict=True))
            return f"the lists to explode side by side differ in length: {sizes}"

        unequal = faults_at(np.flatnonzero((lengths != lengths[0]).any(axis=0)), Reason.WRONG_SHAPE, describe)
        return context.counter.sift(self.stage, batch, lengths[0] > 0, unequal)


def _items_of_note(note: pa.Array, counts: Indices) -> pa.Array:
    """Return an item for each child. The children of a row that has lost its note to `thin` get null."""
    items = items_of(note)[1]
    if (valid := valid_of(note)) is None:
        return items
    has_item = np.repeat(valid, counts)
    return items.take(number_array(np.maximum(np.cumsum(has_item) - 1, 0), has_item))


def _as_lists(name: str, column: pa.Array) -> pa.Array:
    if pa.types.is_null(column.type):
        return pa.nulls(len(column), pa.large_list(pa.null()))
    if not is_list(column.type):
        raise SpecError(f"{name!r} holds {describe_type(column.type)}, not lists; the source's `lists` cuts text cells")
    return column


def _lengths(lists: pa.Array) -> Indices:
    return pc.list_value_length(lists).fill_null(0).to_numpy()
