"""The executor runs a plan in this process and without Beam, with the same steps and the same counting as a build.

It holds in memory whatever a build would exchange, so it suits samples and tests.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from recordmill.transforms.accounting.balance import check_passes
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import EncodedRecords, encode_batch
from recordmill.transforms.plan.passes import Artifact, Pass
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.read.source import read_batches
from recordmill.transforms.read.tasks import tasks_in_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.running import apply_steps, exchange_in_memory
from recordmill.transforms.steps.step import Branch, Context, Step


class Executor:
    """Call `analyse`, and then take the `records`. A subclass may change what is read, and what slow steps get."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.artifacts: dict[Artifact, Any] = {each: plan.analyses[each.analysis].finish([]) for each in plan.constants}
        self.counters = [RowCounter(keep_rejects=each is plan.last_pass) for each in plan.passes]

    @property
    def counter(self) -> RowCounter:
        """Return the counter of the last pass, which has the rejects."""
        return self.counters[-1]

    def analyse(self) -> None:
        """Run every pass but the last."""
        for each, counter in zip(self.plan.passes[:-1], self.counters, strict=False):
            context = self._context(each, counter)
            for _ in self._run(each.source, context):
                pass
            for artifact in each.makes:
                analysis, partial = context.analyses[artifact.analysis], context.partials.get(artifact.analysis)
                self.artifacts[artifact] = analysis.finish([analysis.reduce([partial.table()])] if partial else [])

    def records(self) -> Iterator[EncodedRecords]:
        """Run the last pass. After an exchange the records are not in source order, but each knows its place."""
        for batch in self._run(self.plan.last_pass.source, self._context(self.plan.last_pass, self.counter)):
            if len(batch):
                yield from encode_batch(batch, self.plan.spec, self.counter)

    def check_counts(self) -> None:
        """Check that every row is accounted for, once all the passes have run to their end."""
        check_passes(
            [(each.stages, counter.counts) for each, counter in zip(self.plan.passes, self.counters, strict=True)]
        )

    def read(self, branch: Branch, counter: RowCounter) -> Iterable[Batch]:
        for task in tasks_in_order(branch.read_plan, branch.tasks):
            yield from read_batches(branch.read_plan, task, counter, branch.tasks.limit)

    def admit(self, step: Step, batches: Iterable[Batch]) -> Iterable[Batch]:
        """Return the batches that a step with `preview_rows` is to get."""
        return batches

    def _context(self, each: Pass, counter: RowCounter) -> Context:
        artifacts = {artifact.analysis: self.artifacts[artifact] for artifact in each.uses}
        return Context(counter, artifacts, {made.analysis: self.plan.analyses[made.analysis] for made in each.makes})

    def _rows_of(self, branch: Branch, context: Context) -> Iterable[Batch]:
        if branch.members:
            return (batch for member in branch.members for batch in self._run(member, context))
        return self.read(branch, context.counter)

    def _run(self, branch: Branch, context: Context) -> Iterable[Batch]:
        batches, waiting = self._rows_of(branch, context), list[Step]()
        for step in branch.steps:
            if step.branch:
                sent = (step.send_branch(batch) for batch in self._run(step.branch, context) if len(batch))
                context.state[step.stage] = step.gather(table for _, table in sent)
            if step.exchanges and not step.branch:
                filled = filter(len, apply_steps(waiting, batches, context))
                batches, waiting = exchange_in_memory(step, filled, context), []
            elif step.preview_rows:
                batches, waiting = self.admit(step, apply_steps(waiting, batches, context)), [step]
            else:
                waiting.append(step)
        return apply_steps(waiting, batches, context)
