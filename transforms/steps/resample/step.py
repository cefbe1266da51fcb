"""This is the `resample` step."""

from collections.abc import Iterator

import numpy as np

from recordmill.schemas import sampling_steps
from recordmill.schemas.errors import Location, RecordmillError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.sources.columns import ColumnUse
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.step import Context, RowEffect, Step
from recordmill.transforms.steps.resample.quotas import WEIGHT, FindQuotas
from recordmill.transforms.steps.sql.steps import Derive


class Resample(Step):
    """Gives each row as often as its quota says. A row's repeats follow it, and other splits pass unchanged."""

    effect = RowEffect.MORE
    is_always_run = needs_splits = True

    def __init__(self, options: sampling_steps.Resample, at: Location, spec: Spec) -> None:
        super().__init__(options, at, spec)
        self.reads = (ColumnUse.column(options.by, *at, "by"),)
        if options.weight is not None:
            self.reads += (ColumnUse.column(WEIGHT, *at, "weight"),)
        self._quotas = FindQuotas(self.stage.name, options, at, spec)
        self.analyses, self.artifacts = (self._quotas,), (self._quotas.name,)
        self.observations = (Observation(self._quotas.name, self.reads),)

    def preceded_by(self, spec: Spec) -> list[Step]:
        if self.options.weight is None:
            return []
        return [Derive(self.options.weight, (*self.at, "weight"), spec).replaced(writes=(WEIGHT,))]

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        drawn, quotas = self._quotas.drawn(batch), context.artifacts[self.artifacts[0]]
        rows = np.flatnonzero(drawn.is_resampled)
        classes, copies, last_bins = (column.to_numpy() for column in quotas.columns)
        if not np.isin(drawn.classes[rows], classes).all():
            raise RecordmillError(f"{self.stage.name} met a value that was not there when the rows were counted")
        found, counts = np.searchsorted(classes, drawn.classes[rows]), np.ones(len(batch), np.int64)
        counts[rows] = copies[found] + (drawn.bins[rows] <= last_bins[found])
        sound = context.counter.screen(self.stage, batch, drawn.faults)
        context.counter.count(self.stage, Count.FILTERED, (sound & (counts == 0)).sum())
        counts *= sound
        context.counter.count(self.stage, Count.ADDED, np.maximum(counts - 1, 0).sum())
        fan_out = FanOut(batch, counts, self.keep)
        for parents, order in fan_out.pieces():
            yield fan_out.children(parents, order)
