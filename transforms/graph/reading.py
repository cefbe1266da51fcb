"""These Beam transforms read a source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.graph.counting import CountingDoFn
from recordmill.transforms.graph.elements import Spread, local_workers
from recordmill.transforms.graph.parcels import CreateFromParcels
from recordmill.transforms.read.parts import Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.read.tasks import in_stripes, survey_range, task_key, tasks_of_file
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.running import apply_steps
from recordmill.transforms.steps.step import Branch, Context


@dataclass(eq=False)
class CreateTasks(beam.PTransform):
    """Gives a branch's read tasks, spread over the workers.

    Large files are surveyed in parallel, so that they can be cut between records and every row knows its line.
    """

    branch: Branch

    def expand(self, begin: Any) -> beam.PCollection:
        whole, ranges = self.branch.tasks.whole, self.branch.tasks.ranges
        read_plans = [reader.read_plan for reader in self.branch.readers]
        if not ranges:
            workers = 0 if self.branch.tasks.limit else local_workers(begin.pipeline)
            tasks = in_stripes(whole, read_plans, workers)
            return begin | CreateFromParcels(tasks, reshuffle=len(tasks) > 1)
        tasks = (
            begin
            | "Ranges" >> CreateFromParcels(ranges)
            | "Survey" >> beam.Map(_survey, read_plans)
            | "By file" >> beam.GroupByKey()
            | "Settle" >> beam.FlatMap(_settle, read_plans)
        )
        if whole:
            tasks = (tasks, begin | "Whole files" >> CreateFromParcels(whole, reshuffle=False)) | beam.Flatten()
        return tasks | Spread(task_key)


class ReadTask(CountingDoFn):
    """Turns a read task into batches. With several sources, those have been through their source's own steps."""

    handles_rows = gives_bulk = True

    def __init__(self, branch: Branch) -> None:
        self.read_plans, self.limit = [reader.read_plan for reader in branch.readers], branch.tasks.limit
        self.own_steps = [member.steps for member in branch.members] or [()]

    def start_bundle(self) -> None:
        super().start_bundle()
        self._context = Context(self.counter)

    def work(self, task: list[Part], *_: Any) -> Iterator[Batch]:
        source = task[0].file.source
        batches = read_batches(self.read_plans[source], task, self.counter, self.limit)
        yield from apply_steps(self.own_steps[source], batches, self._context)
        self.monitor.advance(self.settings.number, sum(part.size for part in task))


def _survey(part: Part, read_plans: Sequence[ReadPlan]) -> tuple[int, tuple[Part, Any]]:
    return part.file.index, survey_range(part, read_plans[part.file.source])


def _settle(file: tuple[int, Iterable[tuple[Part, Any]]], read_plans: Sequence[ReadPlan]) -> list[list[Part]]:
    surveys = list(file[1])
    return tasks_of_file(surveys, read_plans[surveys[0][0].file.source])
