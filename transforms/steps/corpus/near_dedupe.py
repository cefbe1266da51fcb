"""The `near_dedupe` step. One analysis finds candidates, another compares them, and later passes drop by place."""

import json
from collections.abc import Iterator

import numpy as np

from recordmill.schemas import corpus_steps
from recordmill.schemas.errors import Location
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting import dropped
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.shared import unshare
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.step import Context, RowEffect, Step
from recordmill.transforms.steps.corpus.candidates import FindCandidates, row_ids
from recordmill.transforms.steps.corpus.duplicates import FindDuplicates
from recordmill.transforms.steps.corpus.excerpts import excerpt_of
from recordmill.transforms.steps.corpus.placement import check_before_packing
from recordmill.transforms.text.word_hashes import word_hashes


class NearDedupe(Step):
    """Filters all but one row of each cluster of nearly equal texts."""

    effect = RowEffect.FEWER
    is_always_run = needs_splits = takes_shared = True

    def __init__(self, options: corpus_steps.NearDedupe, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        check_before_packing(at, spec)
        self.reads = (ColumnUse.column(options.from_, *at, "from"),)
        candidates = FindCandidates(self.stage.name, options, at)
        self.analyses = (candidates, FindDuplicates(self.stage.name, candidates.name, options, at, spec))
        self.artifacts = (self.stage.name,)
        self.observations = (
            Observation(candidates.name, self.reads),
            Observation(self.stage.name, self.reads, artifacts=(candidates.name,)),
        )

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if not len(batch):
            word_hashes(unshare(batch.column(self.options.from_)))  # This checks the column's type.
        table, ids = context.artifacts[self.stage.name], row_ids(batch.position, *batch.fan)
        if not len(table):
            yield batch
            return
        known, positions, matches = (column.to_numpy() for column in table.columns)
        found = np.searchsorted(known, ids).clip(max=len(known) - 1)
        is_dropped = (known[found] == ids) & (positions[found] == batch.position)
        if context.makes_records:
            dropped.note_rows(context.counter, self.stage, batch.position[is_dropped], matches[found[is_dropped]])
            self._show(batch, ids, json.loads(table.schema.metadata[b"shown"]), context)
        yield context.counter.sift(self.stage, batch, ~is_dropped)

    def _show(self, batch: Batch, ids: Indices, pairs: list[list[int]], context: Context) -> None:
        """Send the texts of the few pairs that the report shows, as far as they are in this batch."""
        for number, pair in enumerate(pairs):
            for side, wanted in zip(dropped.SIDES, pair, strict=True):
                for row in np.flatnonzero(ids == wanted).tolist():
                    text = excerpt_of(batch.column(self.options.from_)[row].as_py())
                    dropped.note_text(context.counter, self.stage, [number], side, int(batch.position[row]), text)
