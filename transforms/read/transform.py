"""The Beam transform that reads a source."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.batch import Batch
from recordmill.transforms.books import Accounted, Books, Spread
from recordmill.transforms.ledger import STOPPED_EARLY, Ledger
from recordmill.transforms.read.listing import plan_tasks
from recordmill.transforms.read.parts import InputFile, Part
from recordmill.transforms.read.reader import Reading
from recordmill.transforms.read.source import read_batches, reader_for


@dataclass(eq=False)
class PlanTasks(beam.PTransform):
    """A pipeline to lists of `Part`s of about equal size, spread over the workers.

    Large files are surveyed in parallel, so that they can be cut between records and every row knows its line.
    """

    reading: Reading
    files: Sequence[InputFile]
    limit: int | None = None

    def expand(self, begin: Any) -> beam.PCollection:
        if self.limit is not None:
            return begin | beam.Create([[Part(file) for file in self.files]], reshuffle=False)
        tasks, ranges = plan_tasks(reader_for(self.reading), self.files)
        if not ranges:
            return begin | beam.Create(tasks, reshuffle=len(tasks) > 1)
        cut = (
            begin
            | "Ranges" >> beam.Create(ranges)
            | "Survey" >> beam.Map(_survey, self.reading)
            | "By file" >> beam.GroupByKey()
            | "Settle" >> beam.FlatMap(_settle, self.reading)
        )
        if tasks:
            cut = (cut, begin | "Whole files" >> beam.Create(tasks, reshuffle=False)) | beam.Flatten()
        return cut | Spread(lambda task: (task[0].file.index, task[0].start))


@dataclass(eq=False)
class ReadBatches(beam.PTransform):
    """Lists of `Part`s to `Batch`es. Counts and rejects go to the books."""

    reading: Reading
    books: Books
    limit: int | None = None

    def expand(self, tasks: beam.PCollection) -> beam.PCollection:
        return self.books.run(tasks, _Read(self.reading, self.limit)).main


def _survey(part: Part, reading: Reading) -> tuple[int, tuple[Part, Any]]:
    return part.file.index, (part, reader_for(reading).survey(part))


def _settle(file: tuple[int, Iterable[tuple[Part, Any]]], reading: Reading) -> Iterator[list[Part]]:
    for part in reader_for(reading).settle(sorted(file[1], key=lambda survey: survey[0].start)):
        yield [part]


class _Read(Accounted):
    def __init__(self, reading: Reading, limit: int | None) -> None:
        self.reading, self.limit = reading, limit

    def work(self, task: list[Part], ledger: Ledger) -> Iterator[Batch]:
        batches = read_batches(self.reading, task, ledger, self.limit)
        while not (ledger.keep_rejects and self.monitor.sure_to_fail(self.max_rejected)):
            batch = next(batches, None)
            if batch is None:
                self.monitor.advance("reading" if ledger.keep_rejects else "counting", sum(p.size for p in task))
                return
            yield batch
        ledger.count(*STOPPED_EARLY, 1)
