"""The Beam transform that reads a source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.counter import STOPPED_EARLY, RowCounter
from recordmill.transforms.graph.counting import Accounted, Books, Spread
from recordmill.transforms.read.listing import plan_tasks
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.read.source import read_batches, reader_for
from recordmill.transforms.rows.batch import Batch


@dataclass(eq=False)
class PlanTasks(beam.PTransform):
    """A pipeline to lists of `Part`s of about equal size, spread over the workers.

    Large files are surveyed in parallel, so that they can be cut between records and every row knows its line.
    """

    read_plan: ReadPlan
    files: Sequence[InputFile]
    limit: int | None = None

    def expand(self, begin: Any) -> beam.PCollection:
        if self.limit is not None:
            return begin | beam.Create([[Part(file) for file in self.files]], reshuffle=False)
        tasks, ranges = plan_tasks(reader_for(self.read_plan), self.files)
        if not ranges:
            return begin | beam.Create(tasks, reshuffle=len(tasks) > 1)
        cut = (
            begin
            | "Ranges" >> beam.Create(ranges)
            | "Survey" >> beam.Map(_survey, self.read_plan)
            | "By file" >> beam.GroupByKey()
            | "Settle" >> beam.FlatMap(_settle, self.read_plan)
        )
        if tasks:
            cut = (cut, begin | "Whole files" >> beam.Create(tasks, reshuffle=False)) | beam.Flatten()
        return cut | Spread(lambda task: (task[0].file.index, task[0].start))


@dataclass(eq=False)
class ReadBatches(beam.PTransform):
    """Lists of `Part`s to `Batch`es. Counts and rejects go to the books."""

    read_plan: ReadPlan
    books: Books
    limit: int | None = None

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return self.books.run(tasks, _Read(self.read_plan, self.limit)).main


def _survey(part: Part, read_plan: ReadPlan) -> tuple[int, tuple[Part, Any]]:
    return part.file.index, (part, reader_for(read_plan).survey(part))


def _settle(file: tuple[int, Iterable[tuple[Part, Any]]], read_plan: ReadPlan) -> Iterator[list[Part]]:
    for part in reader_for(read_plan).settle(sorted(file[1], key=lambda survey: survey[0].start)):
        yield [part]


class _Read(Accounted):
    def __init__(self, read_plan: ReadPlan, limit: int | None) -> None:
        self.read_plan, self.limit = read_plan, limit

    def work(self, task: list[Part], counter: RowCounter) -> Iterator[Batch]:
        batches = read_batches(self.read_plan, task, counter, self.limit)
        while not (counter.keep_rejects and self.monitor.sure_to_fail(self.max_rejected)):
            batch = next(batches, None)
            if batch is None:
                self.monitor.advance("reading" if counter.keep_rejects else "counting", sum(p.size for p in task))
                return
            yield batch
        counter.count(*STOPPED_EARLY, 1)
