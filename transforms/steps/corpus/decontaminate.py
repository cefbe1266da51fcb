"""The `decontaminate` step. Every worker holds the other source's items, so no row changes workers."""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import InputError, Location, error_location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting import dropped
from recordmill.transforms.accounting.counts import Stage, StageKind
from recordmill.transforms.kernels.arrays import Indices, canonical, items_of, number_array
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import KEY, keys_of
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import Keyed, RowEffect, SecondSourceStep
from recordmill.transforms.steps.corpus.excerpts import excerpt_of
from recordmill.transforms.steps.corpus.gram_index import GramIndex, runs_of_items
from recordmill.transforms.steps.corpus.texts import bind_compared_text

MOST_RUNS = 20_000_000


@dataclass(frozen=True)
class _Items:
    """Holds the other source's rows in their order. Several threads may share it."""

    index: GramIndex
    offsets: Indices
    """Where each item's runs start among those of the index."""
    positions: Indices
    texts: pa.Array


class Decontaminate(SecondSourceStep[models.Decontaminate, _Items]):
    """Filter the rows of some splits that share an n-gram with an item of the second source."""

    effect = RowEffect.FEWER

    def __init__(self, options: models.Decontaminate, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self._theirs = ColumnUse.column(options.column or options.from_, *at, "column")
        reading = Stage(StageKind.JOINED_READ, f"{self.stage.name} source")
        self.read_plan = ReadPlan(options.source, (*at, "source"), spec.limits, stage=reading)
        self.source_reads = (self._theirs,)
        self._splits = [spec.split_names.index(name) for name in options.splits]

    def bind(self, scope: Scope) -> None:
        bind_compared_text(scope, self.options.from_)
        if seen := self.read_plan.seen:
            self._theirs.check(seen)
            self.source_table(Batch.empty({self._theirs.text: seen[self._theirs.text] or pa.null()}))

    def source_table(self, batch: Batch) -> Keyed:
        with error_location(*self._theirs.at):
            texts = batch.column(self._theirs.text)
            runs, openings = runs_of_items(texts, self.options.ngram)
        return "items", pa.table({KEY: number_array(batch.position), "runs": runs, "openings": openings, "text": texts})

    def fit_source(self, table: pa.Table) -> _Items:
        table = table.sort_by(KEY)
        (offsets, runs), (_, openings) = (items_of(canonical(table[name])) for name in ("runs", "openings"))
        if len(runs) > MOST_RUNS:
            raise InputError(
                f"{self.stage.name}: its source has {len(runs):,} n-grams, and every worker would hold them; "
                f"the limit is {MOST_RUNS:,}"
            )
        index = GramIndex(runs.to_numpy(), openings.to_numpy(), self.options.ngram)
        return _Items(index, offsets, keys_of(table), canonical(table["text"]))

    def apply(self, batch: Batch, fitted: _Items, context: StepContext) -> Iterator[Batch]:
        items = fitted
        runs, words = items.index.search(batch.column(self.options.from_))
        is_dropped = (runs >= 0) & np.isin(batch.split, self._splits)
        if len(batch) and context.makes_records:
            self._check_items(items)
            rows = np.flatnonzero(is_dropped)
            matches = np.searchsorted(items.offsets, runs[rows], side="right") - 1
            dropped.record_rows(context.counter, self.stage, batch.position[rows], items.positions[matches])
            for at in np.lexsort([part[rows] for part in (batch.position, *batch.child_indices)][::-1])[
                : dropped.PAIRS_SHOWN
            ].tolist():
                row, item = int(rows[at]), int(matches[at])
                self._show(items, batch, row, int(words[row]), item, int(runs[row] - items.offsets[item]), context)
        yield context.filter(batch, ~is_dropped)

    def _check_items(self, items: _Items) -> None:
        if not items.offsets[-1]:
            raise InputError(
                f"{self.stage.name}: none of the {len(items.positions):,} rows of its source has a word in "
                f"{self._theirs.text!r}, so nothing could match; check `column`"
            )

    def _show(
        self, items: _Items, batch: Batch, row: int, word: int, item: int, item_word: int, context: StepContext
    ) -> None:
        """Send the texts of a row and its item for the report, unless enough earlier rows have been sent."""
        # These are the places of the earliest dropped rows so far, whose texts have been sent.
        shown = context.state = context.state or []
        full_position = batch.full_position(row)
        if bisect.bisect(shown, full_position) >= dropped.PAIRS_SHOWN:
            return
        bisect.insort(shown, full_position)
        ours = full_position[0], excerpt_of(batch.column(self.options.from_)[row].as_py(), word)
        theirs = int(items.positions[item]), excerpt_of(items.texts[item].as_py(), item_word)
        for side, (position, text) in zip(dropped.PAIR_ROLES, (ours, theirs), strict=True):
            dropped.record_excerpt(context.counter, self.stage, full_position, side, position, text)
