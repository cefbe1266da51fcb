"""This is the graph of an incremental build. Its elements are jobs, each of which is one pass over one part."""

import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.analyses import FinishAnalyses, SaveConstants
from recordmill.transforms.graph.convert import side_outputs_of
from recordmill.transforms.graph.counting import CountingDoFn
from recordmill.transforms.graph.elements import Bulk, tagged
from recordmill.transforms.graph.encoding import SUMMARIES
from recordmill.transforms.graph.parcels import CreateFromParcels
from recordmill.transforms.graph.statistics import CombineStatistics
from recordmill.transforms.graph.steps import PARTIALS
from recordmill.transforms.graph.writing import Publish
from recordmill.transforms.incremental.jobs import IncrementalPlan, Job
from recordmill.transforms.incremental.outcomes import collector_of_parts, partials_of, run_job
from recordmill.transforms.incremental.workshop import PartPass, Workshop
from recordmill.transforms.publish.publish import Publication


@dataclass(eq=False)
class ConvertParts(beam.PTransform):
    """Starts a pipeline, and gives the folder of the version that it publishes from the plan's parts."""

    incremental: IncrementalPlan
    destination: Destination
    fingerprint: str
    spool: Spool
    threads: int | None = None
    """How many threads convert at once in each process. By default one for each core."""

    def expand(self, begin: Any) -> beam.PCollection:
        plan = self.incremental.plan
        publication = replace(Publication.of(plan, self.destination, self.fingerprint), parts=self.incremental.listing)
        saved = [begin | SaveConstants(plan.constants, plan.analyses, self.destination.folder)]
        ready, counts, outcomes = saved if plan.constants else [], [], []
        for number, planned in enumerate(plan.passes):
            side_outputs, label = side_outputs_of(plan, self.destination, number), f"Pass {number + 1}"
            jobs = begin | f"{label}: jobs" >> CreateFromParcels(self.incremental.jobs[number])
            work, waits = _RunJobs(self._part_pass(number, publication)), map(beam.pvalue.AsList, ready)
            outputs = side_outputs.run(jobs, f"{label}: parts", work, *waits, tags=[PARTIALS, SUMMARIES])
            outcomes.append(outputs.main)
            if planned.makes:
                outputs[PARTIALS].element_type = Bulk
                finish = FinishAnalyses(planned.makes, plan.analyses, side_outputs, self.spool)
                ready = [*ready, outputs[PARTIALS] | f"{label}: analyses" >> finish]
                saved = [*saved, ready[-1]]
            counts += side_outputs.counts
        results = {"outcomes": outcomes, "counts": counts, "artifacts": saved}
        flattened = {
            name: each[0] if len(each) == 1 else each | name.title() >> beam.Flatten() for name, each in results.items()
        }
        return {**flattened, "statistics": outputs[SUMMARIES] | CombineStatistics()} | Publish(publication)

    def _part_pass(self, number: int, publication: Publication) -> PartPass:
        plan, folder = self.incremental.plan, self.destination.folder
        planned = plan.passes[number]
        return PartPass(
            spec=plan.spec,
            destination=self.destination,
            number=number,
            planned=planned,
            analyses={each.analysis: plan.analyses[each.analysis] for each in planned.makes},
            loaders={
                each.analysis: functools.partial(plan.analyses[each.analysis].loader(), each.folder(folder))
                for each in planned.uses
            },
            repeats=publication.repeats,
            joined=self.incremental.joined,
            media=plan.inputs.media,
            scratch=self.spool.folder,
            threads=self.threads,
        )


class _RunJobs(CountingDoFn):
    """Gives each job's `Outcome`. A part's counts, partial results and summaries leave as if its rows had been read."""

    def __init__(self, part_pass: PartPass) -> None:
        self.part_pass = part_pass

    def start_bundle(self) -> None:
        super().start_bundle()
        self._collector = collector_of_parts(self.part_pass)
        self._workshop: Workshop | None = None
        if self.part_pass.scratch:
            os.makedirs(self.part_pass.scratch, exist_ok=True)

    def work(self, job: Job, *_: Any) -> Iterator[Any]:
        if self._workshop is None:
            if leases.has_manifest(self.settings.destination.folder):  # Work that runs again must not touch it.
                return
            self._workshop = Workshop.of(self.part_pass)
        outcome, state = run_job(self._workshop, job)
        self.counter.counts = Counts.total([self.counter.counts, state.counts])
        self._collector.merge(state.summaries)
        for partial in partials_of(self.part_pass, outcome, state):
            yield tagged(PARTIALS, partial)
        self.monitor.advance(self.settings.number, job.part.size)
        yield outcome

    def flush(self) -> list[tuple[str | None, Any]]:
        if self.monitor.has_all_workers:  # A remote worker keeps the workshop for its next bundle.
            self._workshop = None
        return [(SUMMARIES, summary) for summary in self._collector.summaries.items()]
