"""Steps are run over batches here, with their rows counted. Builds, checks and serving all use these functions."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import pyarrow as pa

from recordmill.schemas.errors import CheckError, SpecError, located
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.counts import Count
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.notes import thin
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.stream import lined_up
from recordmill.transforms.steps.base.step import Context, Step

_NEIGHBOURS = 64


@dataclass(frozen=True)
class Segment:
    """A segment is a run of steps that one worker applies to a batch without handing it on."""

    steps: tuple[Step, ...]
    start: Step | None = None
    """The step that made the rows change workers. It either exchanges, or is slow and is the first of `steps`."""


def segments_of(steps: Sequence[Step]) -> list[Segment]:
    """Cut steps where rows are exchanged or dealt out anew. The first segment has no `start`, and may be empty."""
    starts: list[Step | None] = [None]
    members: list[list[Step]] = [[]]
    is_dealt = False
    for step in steps:
        if step.exchanges or (step.spread_rows and not is_dealt):
            starts.append(step)
            members.append([])
            is_dealt = not step.exchanges
        if not step.exchanges:
            members[-1].append(step)
    return [Segment(tuple(each), start) for each, start in zip(members, starts, strict=True)]


def with_neighbours(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Return the steps, each knowing the few that follow it."""
    return tuple(step.followed_by(steps[index + 1 : index + 1 + _NEIGHBOURS]) for index, step in enumerate(steps))


def apply_steps(steps: Sequence[Step], batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
    """Apply steps that do not exchange, one batch at a time.

    A batch that has lost all its rows skips the remaining steps. It is yielded all the same, so that the caller gets
    a turn to hand on rejects. A stack stands in for nested generators, of which a thousand would be too deep.
    """
    stack = [iter(batches)]
    while stack:
        batch = next(stack[-1], None)
        if batch is None:
            stack.pop()
        elif not len(batch) or len(stack) > len(steps):
            yield batch
        else:
            stack.append(apply_step(steps[len(stack) - 1], batch, context))


def apply_step(step: Step, batch: Batch, context: Context) -> Iterator[Batch]:
    context.counter.count(step.stage, Count.IN, len(batch))
    read = [name for use in step.reads for name in use.resolve(batch.columns)]
    unshared = batch.columns if step.opaque else () if step.takes_shared else read
    with _about(step):
        for piece in batch.unshared(unshared):
            for result in step.apply(piece, context):
                context.counter.count(step.stage, Count.OUT, len(result))
                yield _without_dead_columns(step, result, read)
    _check_added_rows(step, context)


def send(step: Step, batch: Batch, context: Context) -> Iterator[tuple[str, pa.Table]]:
    context.counter.count(step.stage, Count.IN, len(batch))
    with _about(step):
        for piece in for_transfer(batch, context.counter):
            yield from step.send(piece, context)


def merge(step: Step, bucket: Bucket, context: Context) -> Iterator[Batch]:
    with _about(step):
        for result in step.merge(bucket, context):
            context.counter.count(step.stage, Count.OUT, len(result))
            yield result.select(step.keep)
    _check_added_rows(step, context)


def exchange_in_memory(step: Step, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
    """Run a step that exchanges, with all its rows in one bucket."""
    bucket = Bucket.of(sent for batch in batches for sent in send(step, batch, context))
    if step.lines_up:
        bucket = Bucket.of(sent for table in lined_up(bucket, {}) for sent in step.relay(table))
    yield from merge(step, bucket, context)


def for_transfer(batch: Batch, counter: RowCounter) -> Iterator[Batch]:
    """Yield a batch in bounded slices that share nothing, as they must be to go to other workers."""
    notes = {name: thin(name, note) for name, note in batch.notes.items()}
    counter.counts.thinned_notes |= any(notes[name] is not note for name, note in batch.notes.items())
    return batch.with_notes(notes).unshared(batch.columns, notes)


def _check_added_rows(step: Step, context: Context) -> None:
    if step.error_if_rows_added and context.counter.counts.rows[step.stage, Count.ADDED]:
        raise CheckError(step.error_if_rows_added)


def _without_dead_columns(step: Step, batch: Batch, read: list[str]) -> Batch:
    """Drop what no later step needs. Only the columns that the step touched are looked at, since specs can be wide."""
    if step.keep is None or step.is_first:
        return batch.select(step.keep)
    return batch.drop([name for name in (*read, *step.writes) if name not in step.keep])


@contextmanager
def _about(step: Step) -> Iterator[None]:
    with located(*step.at):
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise SpecError(f"a column's type cannot be used here; derive a number or text from it ({error})") from None
