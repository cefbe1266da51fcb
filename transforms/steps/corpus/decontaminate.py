"""The `decontaminate` step. Its second source is broadcast to every worker, so it needs no shuffle."""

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
from recordmill.transforms.steps.corpus.ngram_index import NgramIndex, hash_items
from recordmill.transforms.steps.corpus.texts import bind_compared_text, excerpt_of

MAX_NGRAMS = 20_000_000


@dataclass(frozen=True)
class _Items:
    """The second source's rows, in source order. Several threads may share it."""

    index: NgramIndex
    offsets: Indices
    """Where each item's n-grams start among those of the index."""
    positions: Indices
    texts: pa.Array


class Decontaminate(SecondSourceStep[models.Decontaminate, _Items]):
    """Filter the rows of some splits that share an n-gram with an item of the second source."""

    effect = RowEffect.FEWER

    def __init__(self, options: models.Decontaminate, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self._source_column = ColumnUse.column(options.column or options.from_, *at, "column")
        reading = Stage(StageKind.JOINED_READ, f"{self.stage.name} source")
        self.read_plan = ReadPlan(options.source, (*at, "source"), spec.limits, stage=reading)
        self.source_reads = (self._source_column,)
        self._splits = [spec.split_names.index(name) for name in options.splits]

    def bind(self, scope: Scope) -> None:
        bind_compared_text(scope, self.options.from_)
        if seen := self.read_plan.seen:
            self._source_column.check(seen)
            self.source_table(Batch.empty({self._source_column.text: seen[self._source_column.text] or pa.null()}))

    def source_table(self, batch: Batch) -> Keyed:
        with error_location(*self._source_column.at):
            texts = batch.column(self._source_column.text)
            ngrams, prefixes = hash_items(texts, self.options.ngram)
        return "items", pa.table(
            {KEY: number_array(batch.position), "ngrams": ngrams, "prefixes": prefixes, "text": texts}
        )

    def fit_source(self, table: pa.Table) -> _Items:
        table = table.sort_by(KEY)
        (offsets, ngrams), (_, prefixes) = (items_of(canonical(table[name])) for name in ("ngrams", "prefixes"))
        if len(ngrams) > MAX_NGRAMS:
            raise InputError(
                f"{self.stage.name}: its source has {len(ngrams):,} n-grams, and every worker would hold them; "
                f"the limit is {MAX_NGRAMS:,}"
            )
        index = NgramIndex(ngrams.to_numpy(), prefixes.to_numpy(), self.options.ngram)
        return _Items(index, offsets, keys_of(table), canonical(table["text"]))

    def apply(self, batch: Batch, fitted: _Items, context: StepContext) -> Iterator[Batch]:
        ngrams, words = fitted.index.search(batch.column(self.options.from_))
        is_dropped = (ngrams >= 0) & np.isin(batch.split, self._splits)
        if len(batch) and context.makes_records:
            self._check_items(fitted)
            rows = np.flatnonzero(is_dropped)
            matches = np.searchsorted(fitted.offsets, ngrams[rows], side="right") - 1
            dropped.record_rows(context.counter, self.stage, batch.position[rows], fitted.positions[matches])
            in_source_order = np.lexsort([index[rows] for index in (batch.position, *batch.child_indices)][::-1])
            for at in in_source_order[: dropped.PAIRS_SHOWN].tolist():
                row, item = int(rows[at]), int(matches[at])
                item_word = int(ngrams[row] - fitted.offsets[item])
                self._record_excerpts(fitted, batch, row, int(words[row]), item, item_word, context)
        yield context.filter(batch, ~is_dropped)

    def _check_items(self, items: _Items) -> None:
        if not items.offsets[-1]:
            raise InputError(
                f"{self.stage.name}: none of the {len(items.positions):,} rows of its source has a word in "
                f"{self._source_column.text!r}, so nothing could match; check `column`"
            )

    def _record_excerpts(
        self, items: _Items, batch: Batch, row: int, word: int, item: int, item_word: int, context: StepContext
    ) -> None:
        """Record the texts of a dropped row and its match for the report, unless enough earlier rows have been."""
        shown = context.state = context.state or []  # The sorted positions of the rows recorded so far.
        full_position = batch.full_position(row)
        if bisect.bisect(shown, full_position) >= dropped.PAIRS_SHOWN:
            return
        bisect.insort(shown, full_position)
        ours = full_position[0], excerpt_of(batch.column(self.options.from_)[row].as_py(), word)
        theirs = int(items.positions[item]), excerpt_of(items.texts[item].as_py(), item_word)
        for role, (position, text) in zip(dropped.PAIR_ROLES, (ours, theirs), strict=True):
            dropped.record_excerpt(context.counter, self.stage, full_position, role, position, text)
