"""The phases of an incremental build. Each pass is one phase, whose elements are jobs: one for each part."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.engine.analyses import add_analyses, add_constants, partials_of
from recordmill.transforms.engine.passes import artifact_loaders, pass_info, served_analyses
from recordmill.transforms.engine.phases import Channel, Delivery, Output, Program
from recordmill.transforms.engine.tasks import CountingTask, PassInfo, Site
from recordmill.transforms.engine.workspace import VersionWorkspace
from recordmill.transforms.engine.writing import SUMMARIES
from recordmill.transforms.incremental import outcomes
from recordmill.transforms.incremental.jobs import IncrementalPlan, Job
from recordmill.transforms.incremental.workshop import PartPass, Workshop
from recordmill.transforms.plan.repeats import Repeats

OUTCOMES: Channel = "outcomes"
"""The `Outcome` of each job of each pass."""


def add_part_passes(
    program: Program, parts: IncrementalPlan, site: Site, version: VersionWorkspace, repeats: Mapping[str, Repeats]
) -> list[Channel]:
    """Add every pass over the parts, and return the channels that tell of the saved artifacts."""
    plan = parts.plan
    saved = add_constants(program, plan, version)
    for number, planned in enumerate(plan.passes):
        info = pass_info(plan, site, number)
        jobs = program.seed(info.name("jobs"), list(enumerate(parts.jobs[number])))
        task = _RunJobs(info, _part_pass(parts, info, version, repeats))
        program.add(info.name("parts"), task, jobs, Delivery.SPREAD, saved)
        if planned.makes:
            saved.append(add_analyses(program, plan, info))
    return saved


def _part_pass(
    parts: IncrementalPlan, info: PassInfo, version: VersionWorkspace, repeats: Mapping[str, Repeats]
) -> PartPass:
    plan, planned = parts.plan, parts.plan.passes[info.number]
    return PartPass(
        spec=plan.spec,
        version=version,
        number=info.number,
        planned=planned,
        analyses=served_analyses(plan, planned),
        loaders=artifact_loaders(plan, planned, version),
        repeats=repeats,
        joined=parts.joined,
        media=plan.inputs.media,
        scratch=info.site.spool.folder,
        threads=info.site.local_workers or None,
    )


@dataclass
class _RunJobs(CountingTask):
    """Gives each job's `Outcome`. A part's counts, partial results and summaries leave as if its rows had been read."""

    part_pass: PartPass
    _kept: list[Workshop] = field(default_factory=list)
    """The copies of a task share this list, so a remote worker keeps its workshop for its next bundle."""

    @property
    def outputs(self) -> Sequence[Channel]:
        return [OUTCOMES, *([SUMMARIES] if self.info.is_last else partials_of(self.info).inputs)]

    def start(self, *sides: list[Any]) -> None:
        super().start(*sides)
        self._collector = outcomes.collector_of_parts(self.part_pass)
        self._workshop: Workshop | None = None
        if self.part_pass.scratch:
            os.makedirs(self.part_pass.scratch, exist_ok=True)

    def work(self, element: tuple[int, Job]) -> Iterator[Output]:
        _, job = element
        if self._workshop is None:
            if self.part_pass.version.is_complete():
                return
            self._workshop = Workshop.of(self.part_pass)
            if not self.info.site.local_workers:
                self._kept[:] = [self._workshop]
        outcome, state = outcomes.run_job(self._workshop, job)
        self.counter.counts = Counts.total([self.counter.counts, state.counts])
        self._collector.merge(state.summaries)
        for name, table in outcomes.partials_of(self.part_pass, outcome, state):
            yield from self.send(partials_of(self.info), name, table)
        self.workspace.advance(self.info.number, job.part.size)
        yield OUTCOMES, outcome

    def flush(self) -> list[Output]:
        return [(SUMMARIES, summary) for summary in self._collector.summaries.items()]
