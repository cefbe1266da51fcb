"""The stages joined up: from batches to a published version."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.analyses import RankVocabularies, SaveVocabularies
from recordmill.transforms.graph.counting import Books
from recordmill.transforms.graph.encoding import EncodeRecords
from recordmill.transforms.graph.reading import PlanTasks, ReadBatches
from recordmill.transforms.graph.stable import with_parents
from recordmill.transforms.graph.statistics import CombineStatistics
from recordmill.transforms.graph.steps import ApplySteps, PrepareJoin
from recordmill.transforms.graph.writing import Publish, WriteRejects, WriteShards
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.publish.publish import Publication
from recordmill.transforms.read.reader import ReadPlan
from recordmill.transforms.text.counting import rank
from recordmill.transforms.write.order import Sink, output_of_split


@dataclass(eq=False)
class ConvertSource(beam.PTransform):
    """A pipeline to the folder of the version that it publishes from the plan's files."""

    plan: Plan
    destination: Destination
    fingerprint: str
    spool: Spool

    def expand(self, begin: Any) -> beam.PCollection:
        plan = self.plan
        tasks = begin | PlanTasks(plan.main.read_plan, plan.inputs.files, plan.limit)

        def read(read_plan: ReadPlan, books: Books) -> beam.PTransform:
            return ReadBatches(read_plan, books, plan.limit)

        return tasks | Convert(plan, self.destination, self.fingerprint, self.spool, read)


@dataclass(eq=False)
class Convert(beam.PTransform):
    """Whatever `read` turns into `Batch`es, once for each pass, to the folder of the published version."""

    plan: Plan
    destination: Destination
    fingerprint: str
    spool: Spool
    read: Callable[[ReadPlan, Books], beam.PTransform]

    def expand(self, source: beam.PCollection) -> beam.PCollection:
        plan, spec, spool, destination = self.plan, self.plan.spec, self.spool, self.destination
        joined = {
            join.label: source.pipeline | f"Plan {join.label}" >> PlanTasks(join.read_plan, plan.files_of(join))
            for join in plan.main.joins
        }
        plan.recipes.update(with_parents(plan.recipes, destination.dataset))
        vocabularies = self._vocabularies(source, joined)
        books = Books(destination, spec.checks.max_rejected, origin=spec.origin)
        batches = self._run("Main", source, joined, books, *([vocabularies] if spec.vocabularies else []))["batches"]
        outputs = tuple(output_of_split(spec.output, name) for name in spec.split_names)
        sink = Sink(outputs, spec.seed, spool, plan.exchanged)
        encoded = batches | EncodeRecords(spec, sink, books, plan.scattered)
        own = not isinstance(spec.source.path, dict)
        files = [
            [file for file in plan.inputs.files if spec.output.shards == "per_file" and (own or file.split == split)]
            for split in range(len(outputs))
        ]
        indices, names = ([[getattr(file, key) for file in split] for split in files] for key in ("index", "name"))
        results = {
            "shards": encoded["records"] | WriteShards(spec, destination, sink, indices),
            "statistics": encoded["summaries"] | CombineStatistics(),
            "tally": books.tallies | "Tallies" >> beam.Flatten(),
            "rejected_files": tuple(books.rejects) | WriteRejects(destination.folder, spool, plan.inputs.names),
            "vocabularies": vocabularies,
        }
        inputs, watched = plan.inputs.described(), plan.inputs.watched()
        return results | Publish(
            Publication(spec, destination, self.fingerprint, plan.stages, plan.features, inputs, names, watched)
        )

    def _vocabularies(self, source: beam.PCollection, joined: dict[str, beam.PCollection]) -> beam.PCollection:
        plan = self.plan
        # Where no step feeds a counted vocabulary, it is only its reserved tokens.
        unfed = {} if plan.counting.steps else {name: rank([], rules) for name, rules in plan.recipes.items()}
        made = source.pipeline | "Given" >> beam.Create(list((plan.given | unfed).items()), reshuffle=False)
        save = SaveVocabularies(self.destination.folder)
        made |= "Save given" >> save
        if plan.counting.steps:
            books = Books(self.destination, plan.spec.checks.max_rejected, keep=False, origin=plan.spec.origin)
            outputs = self._run("Count", source, joined, books)
            counts = tuple(output for name, output in outputs.items() if name != "batches")
            counted = counts | RankVocabularies(plan.recipes, self.spool) | "Save counted" >> save
            made = (made, counted) | "Vocabularies" >> beam.Flatten()
        return made

    def _run(
        self, name: str, source: beam.PCollection, joined: dict[str, beam.PCollection], books: Books, *ready: Any
    ) -> dict[str, beam.PCollection]:
        """One pass, which starts once the `ready` collections are complete. It counts tokens if it keeps no books."""
        counting, folder = not books.keep, self.destination.folder
        run = self.plan.counting if counting else self.plan.main
        seconds = {
            join.label: joined[join.label]
            | f"{name} read {join.label}" >> ReadBatches(join.read_plan, books)
            | f"{name} prepare {join.label}" >> PrepareJoin(join, folder, counting)
            for join in run.joins
        }
        if waits := [*ready, *(seconds[join.label] for join in run.joins if join.broadcast)]:
            source = source | f"{name} wait" >> beam.Map(_after, *map(beam.pvalue.AsList, waits))
        batches = source | f"{name} read" >> self.read(run.read_plan, books)
        if not run.steps:
            return {"batches": batches}
        recipes = self.plan.recipes if counting else {}
        return batches | f"{name} steps" >> ApplySteps(run.steps, books, self.spool, folder, seconds, recipes)


def _after(element: Any, *_: Any) -> Any:
    return element
