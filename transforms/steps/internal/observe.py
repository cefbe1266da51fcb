"""The steps that the planner adds to a pass that runs analyses."""

from collections.abc import Iterator

import numpy as np

from recordmill.transforms.accounting.counts import Stage, StageKind
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.column import Origin
from recordmill.transforms.steps.base.context import StepContext
from recordmill.transforms.steps.base.scope import Scope
from recordmill.transforms.steps.base.step import RowStep, Step


class Observe(RowStep[Observation]):
    """Feed the rows of some splits, or of all, to an analysis. The rows pass through unchanged."""

    def __init__(self, observer: Step, observation: Observation, splits: tuple[int, ...] | None) -> None:
        self.options, self.at, self._splits = observation, observer.at, splits
        self.stage = Stage(StageKind.STEP, f"{observer.stage.name}, for {observation.analysis}")

    def bind(self, scope: Scope) -> None:
        for use in self.options.columns:
            scope.read_use(use)
        for name in self.options.artifacts:
            scope.use_artifact(name)

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        columns = {use.text: batch.column(use.text) for use in self.options.columns}
        observed = Batch(columns, batch.position, batch.split, batch.child_indices)
        if self._splits is not None:
            observed = observed.filter(np.logical_or.reduce([observed.split == split for split in self._splits]))
        name, bundle = self.options.analysis, context.bundle
        analysis = bundle.analyses[name]
        for piece in analysis.select(observed, bundle.artifacts).unshare_in_slices(columns):
            bundle.partials[name] = analysis.partial(piece, self.options, bundle.partials.get(name))
        yield batch


class CopyText(RowStep[tuple[str, str]]):
    """Copy a column's text to where its ids would be, for a `group` that only compares them."""

    def __init__(self, replaced: Step, text: str, ids: str) -> None:
        self.options, self.at, self.stage = (text, ids), replaced.at, replaced.stage

    def bind(self, scope: Scope) -> None:
        text, ids = self.options
        scope.write(ids, Origin.COPY, scope.read(text))

    def apply(self, batch: Batch, context: StepContext) -> Iterator[Batch]:
        text, ids = self.options
        yield batch.with_columns({ids: batch.column(text)})
