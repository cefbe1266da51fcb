"""This is the `resample` step."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from recordmill.schemas import steps as models
from recordmill.schemas.errors import Location, RecordmillError
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.fan_out import FanOut
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import FittedStep, RowEffect, Step
from recordmill.transforms.steps.resample.quotas import WEIGHT, FindQuotas
from recordmill.transforms.steps.sql.steps import Derive


class Resample(FittedStep[models.Resample, pa.Table]):
    """Gives each row as often as its quota says. A row's repeats follow it, and other splits pass unchanged."""

    effect = RowEffect.MORE
    analysis: FindQuotas

    @classmethod
    def from_spec(cls, options: models.Resample, at: Location, spec: Spec) -> list[Step]:
        """Return the step, after one that computes its `weight` if it has one."""
        step = cls(options, at, spec)
        return [step] if options.weight is None else [Derive(options.weight, (*at, "weight"), spec, WEIGHT), step]

    def fit(self, spec: Spec) -> FindQuotas:
        return FindQuotas(self.stage.name, self.options, self.at, spec)

    def bind(self, scope: Scope) -> None:
        scope.read(self.options.by, "by")
        if self.options.weight is not None:
            scope.read(WEIGHT, "weight")
        scope.read_split()

    def apply(self, batch: Batch, fitted: pa.Table, context: StepContext) -> Iterator[Batch]:
        drawn = self.analysis.drawn(batch)
        rows = np.flatnonzero(drawn.is_resampled)
        classes, copies, last_bins = (column.to_numpy() for column in fitted.columns)
        if not np.isin(drawn.classes[rows], classes).all():
            raise RecordmillError(f"{self.stage.name} met a value that was not there when the rows were counted")
        found, counts = np.searchsorted(classes, drawn.classes[rows]), np.ones(len(batch), np.int64)
        counts[rows] = copies[found] + (drawn.bins[rows] <= last_bins[found])
        sound = context.reject_to_mask(batch, drawn.row_errors)
        context.count(Count.FILTERED, (sound & (counts == 0)).sum())
        counts *= sound
        context.count(Count.ADDED, np.maximum(counts - 1, 0).sum())
        fan_out = FanOut(batch, counts, context.keep)
        for parents, order in fan_out.pieces():
            yield fan_out.children(parents, order)
