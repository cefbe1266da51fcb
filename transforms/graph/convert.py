"""The whole graph is put together here, from a plan to a published version. Building it reads no file."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.stages import READ
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.analyses import FinishAnalyses, SaveConstants
from recordmill.transforms.graph.counting import CountingDoFn, PassSettings, SideOutputs
from recordmill.transforms.graph.encoding import SUMMARIES, EncodeRecords
from recordmill.transforms.graph.passes import PassBuilder
from recordmill.transforms.graph.reading import CreateTasks, ReadTask
from recordmill.transforms.graph.statistics import CombineStatistics
from recordmill.transforms.graph.writing import Publish, WriteRejects, WriteShards
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.publish.publish import Publication
from recordmill.transforms.steps.step import Branch
from recordmill.transforms.write.order import Sink, output_of_split
from recordmill.transforms.write.sharding import files_with_shards


def side_outputs_of(plan: Plan, destination: Destination, number: int) -> SideOutputs:
    """Start the side outputs of the pass with this index."""
    is_last = number == len(plan.passes) - 1
    return SideOutputs(PassSettings(destination, plan.spec.checks, plan.spec.origin, number, is_last))


@dataclass(eq=False)
class ConvertSource(beam.PTransform):
    """Starts a pipeline, and gives the folder of the version that it publishes from the plan's files."""

    plan: Plan
    destination: Destination
    fingerprint: str
    spool: Spool

    def expand(self, begin: Any) -> beam.PCollection:
        tasks = begin | CreateTasks(self.plan.last_pass.source)
        return tasks | Convert(self.plan, self.destination, self.fingerprint, self.spool, ReadTask)


@dataclass(eq=False)
class Convert(beam.PTransform):
    """Takes the elements that `read` turns into batches, once for each pass, and gives the published folder."""

    plan: Plan
    destination: Destination
    fingerprint: str
    spool: Spool
    read: Callable[[Branch], CountingDoFn]
    earlier_counts: list[beam.PCollection] = field(default_factory=list)
    """The counts of the caller's own exchanges, which publishing checks too."""

    def expand(self, source: beam.PCollection) -> beam.PCollection:
        plan, pipeline = self.plan, source.pipeline
        tasks = {READ: source}
        for branch in (step.branch for step in plan.last_pass.steps if step.branch):
            tasks[branch.read_plan.stage] = pipeline | f"Tasks of {branch.read_plan.stage.name}" >> CreateTasks(branch)
        saved = [pipeline | SaveConstants(plan.constants, plan.analyses, self.destination.folder)]
        ready, counts = saved if plan.constants else [], list(self.earlier_counts)
        for number, planned in enumerate(plan.passes):
            side_outputs = side_outputs_of(plan, self.destination, number)
            result = PassBuilder(planned, plan.analyses, tasks, self.read, side_outputs, self.spool).build(ready)
            if planned.makes:
                finish = FinishAnalyses(planned.makes, plan.analyses, side_outputs, self.spool)
                ready = [*ready, result.partials | f"Pass {number + 1}: analyses" >> finish]
                saved = [*saved, ready[-1]]
                counts += side_outputs.counts
        publication = Publication.of(plan, self.destination, self.fingerprint)
        results = self._write(result.batches, side_outputs, publication)
        results["counts"] = [*counts, *side_outputs.counts] | "Counts" >> beam.Flatten()
        results["artifacts"] = saved[0] if len(saved) == 1 else saved | "Artifacts" >> beam.Flatten()
        return results | Publish(publication)

    def _write(self, batches: beam.PCollection, side_outputs: SideOutputs, publication: Publication) -> dict[str, Any]:
        plan, spec = self.plan, self.plan.spec
        outputs = tuple(output_of_split(spec.output, name) for name in spec.split_names)
        exchanges = [step for step in plan.last_pass.steps if step.exchanges]
        sink = Sink(outputs, spec.seed, self.spool, bool(exchanges) and not exchanges[-1].lines_up)
        encoded = side_outputs.run(batches, "Encode", EncodeRecords(spec, sink, publication.repeats), tags=[SUMMARIES])
        files = [[file.index for file in split] for split in files_with_shards(spec, plan.inputs.files)]
        return {
            "shards": encoded.main | WriteShards(spec, sink, files, side_outputs),
            "statistics": encoded[SUMMARIES] | CombineStatistics(),
            "rejected_files": tuple(side_outputs.rejects) | WriteRejects(plan.inputs.names, side_outputs, self.spool),
        }
