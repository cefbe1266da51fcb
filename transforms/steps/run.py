"""Running steps over batches, with their rows counted."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from recordmill.schemas.errors import SpecError, located
from recordmill.transforms.exchange.buckets import Bucket
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.step import Context, Step


def run_steps(steps: Sequence[Step], batches: Iterable[Batch], context: Context) -> Iterable[Batch]:
    """Apply steps lazily. One that exchanges rows holds them all in memory, as suits a preview but not a build."""
    for step in steps:
        if step.exchanges:
            batches = merge(step, Bucket.of(send(step, batches, context)), context)
        else:
            batches = _apply(step, batches, context)
    return batches


def send(step: Step, batches: Iterable[Batch], context: Context) -> Iterator[tuple[str, pa.Table]]:
    for batch in batches:
        context.counter.count(step.label, "in", len(batch))
        with _about(step):
            yield from step.send(batch, context)


def merge(step: Step, bucket: Bucket, context: Context) -> Iterator[Batch]:
    with _about(step):
        yield from _counted(step, step.merge(bucket, context), context)


def _apply(step: Step, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
    for batch in batches:
        context.counter.count(step.label, "in", len(batch))
        with _about(step):
            yield from _counted(step, step.apply(batch, context), context)


def _counted(step: Step, batches: Iterable[Batch], context: Context) -> Iterator[Batch]:
    for batch in batches:
        context.counter.count(step.label, "out", len(batch))
        yield batch.select(step.keep)


@contextmanager
def _about(step: Step) -> Iterator[None]:
    with located(*step.at):
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise SpecError(f"a column's type cannot be used here; derive a number or text from it ({error})") from None
