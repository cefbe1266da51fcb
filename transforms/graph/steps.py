"""This DoFn runs one segment of a pass: the steps between two places at which the rows change workers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.exchange.spool import Block, Spool, deserialise
from recordmill.transforms.graph.counting import CountingDoFn
from recordmill.transforms.graph.elements import tagged
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.steps.analysis import Analysis
from recordmill.transforms.steps.running import Segment, apply_steps, for_transfer, merge, send
from recordmill.transforms.steps.step import Context, Step
from recordmill.transforms.storage import storage

PARTIALS = "partials"
"""The tag of the partial results, each of which is the name of its analysis and a table."""


@dataclass(frozen=True)
class SavedFiles:
    """Workers load these from the version's folder. A side input would make the runner store every batch."""

    artifacts: Mapping[str, Callable[[], Any]]
    """A function that loads each artifact, by the name of its analysis."""
    gathered: Mapping[Stage, str]
    """For each step whose branch is not exchanged, the file of that branch's rows."""


class RunSegment(CountingDoFn):
    """Takes batches, dealt pieces or the outputs of an exchange, and gives what the `following` step takes."""

    handles_rows = gives_bulk = True

    def __init__(
        self,
        segment: Segment,
        following: Step | None,
        saved: SavedFiles,
        analyses: Mapping[str, Analysis],
        spool: Spool,
    ) -> None:
        self.segment, self.following, self.saved, self.analyses, self.spool = segment, following, saved, analyses, spool

    def start_bundle(self) -> None:
        super().start_bundle()
        self._context: Context | None = None

    def work(self, element: Any, *_: Any) -> Iterator[Any]:
        context = self._context = self._context or self._open_context()
        for batch in apply_steps(self.segment.steps, self._batches(element, context), context):
            if not len(batch):
                yield None
            elif self.following is None:
                yield batch if context.makes_records else None
            elif self.following.exchanges:
                yield from send(self.following, batch, context)
            else:
                yield from self._pieces(batch, self.following.spread_rows or 1)
            for name, partial in list(context.partials.items()):
                if partial and partial.is_large:
                    del context.partials[name]
                    yield tagged(PARTIALS, (name, partial.table()))

    def flush(self) -> Iterator[tuple[str | None, Any]]:
        partials = self._context.partials if self._context else {}
        self._context = None  # The runner keeps this DoFn through all the later passes.
        for name in list(partials):
            if partial := partials.pop(name):
                yield PARTIALS, (name, partial.table())

    def _open_context(self) -> Context:
        steps = self.segment.steps
        names = {name for step in (self.segment.start, *steps, self.following) if step for name in step.artifacts}
        context = Context(self.counter, {name: self.saved.artifacts[name]() for name in names}, self.analyses)
        for step in steps:
            if step.branch:
                content = storage.read_if_present(self.saved.gathered[step.stage])
                context.state[step.stage] = step.gather([deserialise(content)] if content else [])
        return context

    def _batches(self, element: Any, context: Context) -> Iterator[Batch]:
        start = self.segment.start
        if start is None:
            yield element
        elif start.exchanges:
            for bucket in self.buckets(element, start.stage):
                yield from merge(start, bucket, context)
        else:
            yield Batch.from_table(element[1].load())

    def _pieces(self, batch: Batch, most: int) -> Iterator[tuple[tuple[int, ...], Block]]:
        """Yield the batch in pieces to deal out, each with the place of its first row."""
        for rows in for_transfer(batch, self.counter):
            table = self.counter.to_table(rows)
            block = self.spool.put(table) if self.spool.folder else None
            # Small batches are cut finer, so that a short list of slow rows still reaches every worker.
            size = min(most, max(len(rows) // 16, 4))
            for start, stop in pairwise([*range(0, len(rows), size), len(rows)]):
                yield rows.place(start), block.slice(start, stop) if block else self.spool.put(table[start:stop])
