"""The step that the planner puts into a pass to show columns to an analysis."""

from collections.abc import Iterator

import numpy as np

from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.base.analysis import Observation
from recordmill.transforms.steps.base.step import Context, Step


class Observe(Step):
    """Add the rows of some splits, or of all, to the worker's partial result."""

    observes = True

    def __init__(self, observer: Step, observation: Observation, splits: tuple[int, ...] | None) -> None:
        self.options, self.at = observer.options, observer.at
        self.stage = Stage(StageKind.STEP, f"{observer.stage.name}, for {observation.analysis}")
        self.observation, self.splits, self.reads = observation, splits, observation.columns
        self.artifacts = observation.artifacts

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        columns = {use.text: batch.column(use.text) for use in self.reads}
        observed = Batch(columns, batch.position, batch.split, batch.fan)
        if self.splits is not None:
            observed = observed.filter(np.logical_or.reduce([observed.split == split for split in self.splits]))
        name = self.observation.analysis
        for piece in context.analyses[name].select(observed, context.artifacts).unshared(columns):
            context.partials[name] = context.analyses[name].partial(piece, self.observation, context.partials.get(name))
        yield batch
