"""The tasks that run steps. Each reads rows and applies a chain of steps; they differ in where the rows go next.

Reading, applying and sending are one phase, so no engine ever sees a batch.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from recordmill.transforms.accounting.counts import Stage, transfer_stage
from recordmill.transforms.engine.analyses import partials_of
from recordmill.transforms.engine.phases import Channel, Output
from recordmill.transforms.engine.sources import Read
from recordmill.transforms.engine.tasks import CountingTask, PassInfo, Shuffle
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import concat, key_sum
from recordmill.transforms.shuffle.spill import Block
from recordmill.transforms.steps.base.analysis import Analysis
from recordmill.transforms.steps.base.context import Context, PlannedStep
from recordmill.transforms.steps.base.running import merge, partition, prepare_for_transfer, source_table
from recordmill.transforms.steps.internal.observe import Observe

ApplySteps = Callable[[Sequence[PlannedStep], Iterable[Batch], Context], Iterable[Batch]]
"""`apply_steps`, or a replacement for it such as `preview`'s."""
_Piece = tuple[Block, int, int]
"""A block, and the start and stop of some of its rows."""


@dataclass(frozen=True)
class Chain:
    """Consecutive steps that one worker applies, with the reader, artifacts and analyses that they need."""

    read: Read
    steps: tuple[PlannedStep, ...]
    apply: ApplySteps
    artifacts: Mapping[str, Callable[[], Any]]
    """A function that loads each artifact, by the name of its analysis."""
    analyses: Mapping[str, Analysis]
    """The analyses that the pass computes."""


@dataclass
class RunSteps(CountingTask):
    """A task that runs a chain and sends its partial results. A subclass also passes the rows on, in `deliver`."""

    chain: Chain

    rejects_rows = True

    def deliver(self, batch: Batch, context: Context) -> Iterable[Output]:
        """Yield the outputs for a batch that has left the last step. It has at least one row."""
        return ()

    @property
    def writes(self) -> Sequence[Channel]:
        observes = any(isinstance(each.step, Observe) for each in self.chain.steps)
        return [*super().writes, *(partials_of(self.info).inputs if observes else ())]

    def start(self, *sides: list[Any]) -> None:
        super().start(*sides)
        self._context: Context | None = None
        self.open_block: tuple[Block, Batch] | None = None
        """The block that `read_repartitioned` read last, with its rows."""

    def work(self, element: Any) -> Iterator[Output]:
        context = self._context = self._context or self._open_context()
        batches = self.cancellable(self.chain.read(element, self, context))
        for batch in self.chain.apply(self.chain.steps, batches, context):
            if len(batch):
                yield from self.deliver(batch, context)
            large = [name for name, partial in context.partials.items() if partial and partial.is_large]
            yield from self._send_partials(context.partials, large)
            yield from self.checkpoint()

    def flush(self) -> Iterator[Output]:
        partials = self._context.partials if self._context else {}
        self.open_block = None
        self._context = None  # This frees the artifacts before the last runs are sorted.
        yield from self._send_partials(partials, list(partials))

    def _open_context(self) -> Context:
        artifacts = {name: load() for name, load in self.chain.artifacts.items()}
        context = Context(self.counter, artifacts, self.chain.analyses)
        for step in self.chain.steps:
            if step.second_source:
                context.broadcasts[step.stage] = self.workspace.load_broadcast(broadcast_name(self.info, step), step)
        return context

    def _send_partials(self, partials: dict[str, Any], names: Sequence[str]) -> Iterator[Output]:
        for name in names:
            if partial := partials.pop(name):
                yield from self.send(partials_of(self.info), name, partial.table())


@dataclass
class ToShuffle(RunSteps):
    """A task whose rows go to the shuffle of a keyed step."""

    step: PlannedStep
    shuffle: Shuffle

    @property
    def outputs(self) -> Sequence[Channel]:
        return self.shuffle.inputs

    def deliver(self, batch: Batch, context: Context) -> Iterator[Output]:
        for tag, table in partition(self.step, batch, context):
            yield from self.send(self.shuffle, tag, table)


def read_shuffled(
    step: PlannedStep, shuffle: Shuffle, group: Any, task: CountingTask, context: Context
) -> Iterator[Batch]:
    """Yield a keyed step's output for one group of its shuffle."""
    for bucket in task.buckets(group, shuffle):
        yield from merge(step, bucket, context)


@dataclass
class ToRepartition(RunSteps):
    """A task that spills its rows in small pieces before a slow step, so that every worker gets some."""

    max_rows: int
    to: Channel

    @property
    def outputs(self) -> Sequence[Channel]:
        return [self.to]

    def deliver(self, batch: Batch, context: Context) -> Iterator[Output]:
        for rows in prepare_for_transfer(batch, self.counter):
            table = self.counter.to_table(rows)
            block = self.spill.put(table) if self.spill.folder else None
            # Small batches are cut finer, so that a short list of slow rows still reaches every worker.
            size = min(self.max_rows, max(len(rows) // 16, 4))
            for start, stop in pairwise([*range(0, len(rows), size), len(rows)]):
                piece = (block, start, stop) if block else (self.spill.put(table[start:stop]), 0, stop - start)
                yield self.to, (rows.full_position(start), piece)


def read_repartitioned(element: tuple[Any, _Piece], task: CountingTask, context: Context) -> list[Batch]:
    """Return the rows of one piece. The last block stays open, since opening one costs more than a piece's rows."""
    assert isinstance(task, RunSteps)
    block, start, stop = element[1]
    if task.open_block is None or task.open_block[0] != block:
        task.open_block = block, Batch.from_table(block.load())
    rows = task.open_block[1]
    # A copy, since slices that wait in later steps would keep the whole file mapped.
    return [rows if stop - start == len(rows) else rows.take(np.arange(start, stop))]


@dataclass
class BranchToShuffle(ToShuffle):
    """A task that sends a large second source to the same shuffle as its step's own rows."""

    def deliver(self, batch: Batch, context: Context) -> Iterator[Output]:
        return self.send(self.shuffle, *source_table(self.step, batch))


@dataclass
class BranchToBroadcast(RunSteps):
    """A task that spills a small second source in blocks, for `save_broadcast`."""

    step: PlannedStep
    to: Channel

    @property
    def outputs(self) -> Sequence[Channel]:
        return [self.to]

    def deliver(self, batch: Batch, context: Context) -> Iterator[Output]:
        tag, table = source_table(self.step, batch)
        self.counter.sent(_broadcast_stage(self.step.stage), len(table), key_sum(table))
        yield self.to, (tag, self.spill.put(table))


def save_broadcast(stage: Stage, name: str, group: tuple[str, Iterable[Block]], task: CountingTask) -> list[str]:
    """Save the small second source of the step at `stage` as one table, and return the table's name."""
    table = concat([block.load() for block in group[1]])
    task.counter.received(_broadcast_stage(stage), len(table), key_sum(table))
    task.workspace.save_table(name, table)
    return [name]


def _broadcast_stage(stage: Stage) -> Stage:
    """Return the stage that counts a step's broadcast. In its own stage, `RejectTracker` would see a shuffle."""
    return transfer_stage(f"the broadcast of {stage.name}")


def broadcast_name(info: PassInfo, step: PlannedStep) -> str:
    """Return the name under which a step's second source is saved in the workspace."""
    return f"pass-{info.number}-step-{step.step.at[1]}"
