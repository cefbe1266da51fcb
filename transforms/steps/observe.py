"""The planner puts these two steps into a pass, to show columns to an analysis."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from recordmill.transforms.accounting.stages import Stage, StageKind
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.notes import observed_note
from recordmill.transforms.steps.analysis import Observation
from recordmill.transforms.steps.step import Context, Step


class _ObservingStep(Step):
    observes = True

    def __init__(self, observer: Step, observation: Observation, purpose: str) -> None:
        self.options, self.at = observer.options, observer.at
        self.stage = Stage(StageKind.STEP, f"{observer.stage.name}, {purpose} {observation.analysis}")
        self.observation = observation
        self.notes = {use.text: observed_note(observer.stage.name, use.text) for use in observation.columns}


class Remember(_ObservingStep):
    """Keeps the observed columns as notes, for rows that do not have their splits yet."""

    def __init__(self, observer: Step, observation: Observation) -> None:
        super().__init__(observer, observation, "kept for")
        self.reads = observation.columns

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        yield batch.with_notes({note: batch.column(name) for name, note in self.notes.items()})


class Observe(_ObservingStep):
    """Adds the rows of one split, or of all, to the worker's partial result."""

    def __init__(
        self, observer: Step, observation: Observation, splits: tuple[int, ...] | None, *, remembered: bool
    ) -> None:
        super().__init__(observer, observation, "for")
        self.splits, self.remembered = splits, remembered
        self.reads = () if remembered else observation.columns
        self.artifacts = observation.artifacts

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if self.remembered:
            columns = {name: batch.notes[note] for name, note in self.notes.items()}
            batch = replace(batch, notes={n: note for n, note in batch.notes.items() if n not in self.notes.values()})
        else:
            columns = {name: batch.column(name) for name in self.notes}
        observed = Batch(columns, batch.position, batch.split, batch.fan)
        if self.splits is not None:
            observed = observed.filter(np.isin(observed.split, self.splits))
        name = self.observation.analysis
        for piece in context.analyses[name].select(observed, context.artifacts).unshared(columns):
            context.partials[name] = context.analyses[name].partial(piece, self.observation, context.partials.get(name))
        yield batch
