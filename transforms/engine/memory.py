"""Running a plan on the in-process engine, with its results in memory, for `preview` and the tests of steps."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.balance import check_passes
from recordmill.transforms.accounting.counts import Counts
from recordmill.transforms.engine.in_process import run_in_process
from recordmill.transforms.engine.passes import add_passes, pass_info
from recordmill.transforms.engine.phases import Delivery, Output, Program
from recordmill.transforms.engine.sources import SourceChannel, add_file_source
from recordmill.transforms.engine.steps import ApplySteps, RunSteps
from recordmill.transforms.engine.tasks import COUNTS, Environment
from recordmill.transforms.engine.workspace import MemoryWorkspace
from recordmill.transforms.engine.writing import add_rejects
from recordmill.transforms.output.rejects import reject_lines
from recordmill.transforms.plan.passes import Artifact
from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.records.encode.batches import EncodedRecords, encode_batch
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.spill import SpillStore
from recordmill.transforms.steps.base.context import Branch, Context
from recordmill.transforms.steps.base.running import apply_steps


@dataclass(frozen=True)
class Sampling:
    """The hooks that limit a run to a sample of the input."""

    read: Callable[[Branch, Context], Iterable[Batch]]
    """Yields the sample of a branch. With several sources, their own steps are already applied."""
    apply: ApplySteps
    """Runs a chain's steps, and may stop early."""
    max_rejects: int


@dataclass(frozen=True)
class MemoryRun:
    """The results of `run_in_memory`, apart from the records."""

    plan: Plan
    artifacts: dict[Artifact, Any]
    pass_counts: list[Counts]
    rejects: list[dict[str, Any]]
    """The lines of the reject files, parsed and in source order."""

    @property
    def counts(self) -> Counts:
        """The counts of the last pass."""
        return self.pass_counts[-1]

    def check_counts(self) -> None:
        """Check that every row is accounted for, as publishing would."""
        check_passes([(each.stages, counts) for each, counts in zip(self.plan.passes, self.pass_counts, strict=True)])


def run_in_memory(plan: Plan, take: Callable[[EncodedRecords], None], sampling: Sampling | None = None) -> MemoryRun:
    """Run a plan without writing a version.

    Args:
        plan: The plan to run.
        take: Called with each batch of records. After a shuffle, only their positions give the source order.
        sampling: What to read in place of the whole input.
    """
    program, workspace = Program(), MemoryWorkspace()
    environment = Environment(workspace, SpillStore(), local_workers=1, one_bucket=sampling is not None)
    add_source = partial(_add_sample, program, sampling) if sampling else partial(add_file_source, program, environment)
    ending = partial(_TakeRecords, spec=plan.spec, take=take)
    add_passes(program, plan, environment, add_source, ending, sampling.apply if sampling else apply_steps)
    parse = partial(parse_rejects, names=plan.inputs.names, count=sampling.max_rejects if sampling else None)
    rejects = add_rejects(program, pass_info(plan, environment), parse)
    results = run_in_process(program)
    counts = [
        Counts.total(each for index, each in results[COUNTS] if index == number) for number in range(len(plan.passes))
    ]
    return MemoryRun(plan, workspace.artifacts, counts, results[rejects])


def parse_rejects(bucket: Bucket, names: Sequence[str], count: int | None = None) -> list[dict[str, Any]]:
    """Parse the first `count` lines of a bucket's reject file. `names` has the name of each input file."""
    lines = (line for lines in reject_lines(bucket, names) for line in lines.split(b"\n")[:-1])
    return [json.loads(line) for line in islice(lines, count)]


def _add_sample(program: Program, sampling: Sampling, branch: Branch) -> SourceChannel:
    channel = program.once(branch.read_plan.stage.name)
    return SourceChannel(
        channel, lambda branch: lambda _, task, context: sampling.read(branch, context), Delivery.AS_WRITTEN
    )


@dataclass
class _TakeRecords(RunSteps):
    """A task that encodes the rows, and passes the records to a callback."""

    spec: Spec
    take: Callable[[EncodedRecords], None]

    def deliver(self, batch: Batch, context: Context) -> Iterable[Output]:
        for records in encode_batch(batch, self.spec, self.counter):
            self.take(records)
        return ()
