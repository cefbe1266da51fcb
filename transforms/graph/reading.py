"""These Beam transforms read a source."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.graph.counting import CountingDoFn
from recordmill.transforms.graph.elements import Spread
from recordmill.transforms.graph.parcels import CreateFromParcels
from recordmill.transforms.read.parts import Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.read.tasks import survey_range, task_key, tasks_of_file
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.step import Branch


@dataclass(eq=False)
class CreateTasks(beam.PTransform):
    """Gives a branch's read tasks, spread over the workers.

    Large files are surveyed in parallel, so that they can be cut between records and every row knows its line.
    """

    branch: Branch

    def expand(self, begin: Any) -> beam.PCollection:
        whole, ranges = self.branch.tasks.whole, self.branch.tasks.ranges
        if not ranges:
            return begin | CreateFromParcels(whole, reshuffle=len(whole) > 1)
        tasks = (
            begin
            | "Ranges" >> CreateFromParcels(ranges)
            | "Survey" >> beam.Map(_survey, self.branch.read_plan)
            | "By file" >> beam.GroupByKey()
            | "Settle" >> beam.FlatMap(_settle, self.branch.read_plan)
        )
        if whole:
            tasks = (tasks, begin | "Whole files" >> CreateFromParcels(whole, reshuffle=False)) | beam.Flatten()
        return tasks | Spread(task_key)


class ReadTask(CountingDoFn):
    """Turns a read task into batches."""

    handles_rows = gives_bulk = True

    def __init__(self, branch: Branch) -> None:
        self.read_plan, self.limit = branch.read_plan, branch.tasks.limit

    def work(self, task: list[Part], *_: Any) -> Iterator[Batch]:
        yield from read_batches(self.read_plan, task, self.counter, self.limit)
        self.monitor.advance(self.settings.number, sum(part.size for part in task))


def _survey(part: Part, read_plan: ReadPlan) -> tuple[int, tuple[Part, Any]]:
    return part.file.index, survey_range(part, read_plan)


def _settle(file: tuple[int, Iterable[tuple[Part, Any]]], read_plan: ReadPlan) -> list[list[Part]]:
    return tasks_of_file(file[1], read_plan)
