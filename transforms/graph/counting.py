"""What the stages' Beam transforms share: the side outputs that account for every row."""

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from recordmill.schemas.errors import RecordmillError, SpecError
from recordmill.schemas.spec import Origin
from recordmill.transforms.accounting.counter import RowCounter, Tally
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.runtime.monitor import Monitor, monitor_of
from recordmill.transforms.runtime.remote_errors import note_place

TALLY, REJECTS = "tally", "rejects"
METRICS = "recordmill"
"""The namespace of the row counts among a job's metrics."""


def tagged(tag: str, value: Any) -> Any:
    return beam.pvalue.TaggedOutput(tag, value)


class Bulk:
    """The element type of collections of batches and tables, which are meant to stay within one fused stage."""


class _BulkCoder(beam.coders.Coder):
    """Beam sizes a sample of every collection's elements, and by default does so by pickling them."""

    def encode(self, value: Any) -> bytes:
        return pickle.dumps(value, protocol=5)

    def decode(self, encoded: bytes) -> Any:
        return pickle.loads(encoded)

    def estimate_size(self, value: Any) -> int:
        return sum(getattr(part, "nbytes", 0) for part in (value if isinstance(value, tuple) else [value]))

    def to_type_hint(self) -> type:
        return Bulk


beam.coders.registry.register_coder(Bulk, _BulkCoder)


class Accounted(beam.DoFn):
    """A DoFn whose `work` gets a ledger. Its rejects leave as they come, and its tally when the bundle ends."""

    destination: Destination
    keep: bool
    max_rejected: int | str
    origin: Origin

    def work(self, element: Any, counter: RowCounter) -> Iterable[Any]:
        raise NotImplementedError

    def flush(self) -> Iterable[tuple[str, Any]]:
        """Tagged outputs that were held until the end of the bundle."""
        return ()

    @property
    def monitor(self) -> Monitor:
        return monitor_of(self.destination.version)

    def start_bundle(self) -> None:
        self._ledger = RowCounter(keep_rejects=self.keep)

    def process(self, element: Any) -> Iterator[Any]:
        self.monitor.check()
        leases.keep_alive(self.destination.folder)
        try:
            for output in self.work(element, self._ledger):
                yield from self._rejects()
                yield output
        except RecordmillError as error:
            # In a user's own pipeline no launcher of ours would explain it.
            if isinstance(error, SpecError) and error.at is not None:
                raise SpecError(self.origin.describe(error.at, str(error))) from None
            note_place(error)
            raise
        yield from self._rejects()

    def finish_bundle(self) -> Iterator[Any]:
        for (stage, what), rows in self._ledger.tally.items() if self.keep else ():
            beam.metrics.Metrics.counter(METRICS, f"{stage}: {what}").inc(rows)
        held = [*self.flush(), *([(TALLY, self._ledger.tally)] if self.keep else [])]
        for tag, value in held:
            yield tagged(tag, GlobalWindows.windowed_value(value))

    def _rejects(self) -> Iterator[Any]:
        while self._ledger.rejects:
            table = self._ledger.rejects.pop()
            self.monitor.note_rejects(tuple(column[0].as_py() for column in table.columns[:2]), len(table))
            yield tagged(REJECTS, table)


@dataclass
class Books:
    """The tallies and rejects of one pass, gathered while its graph is built. With `keep` off, there are none."""

    destination: Destination
    max_rejected: int | str
    keep: bool = True
    origin: Origin = field(default_factory=Origin)
    tallies: list[beam.PCollection] = field(default_factory=list)
    rejects: list[beam.PCollection] = field(default_factory=list)

    def run(self, elements: beam.PCollection, work: Accounted, tags: Iterable[str] = (), label: str = "Run") -> Any:
        """Apply `work`, and return its outputs: `.main`, and the others by tag."""
        work.destination, work.keep, work.max_rejected = self.destination, self.keep, self.max_rejected
        work.origin = self.origin
        outputs = elements | label >> beam.ParDo(work).with_outputs(TALLY, REJECTS, *tags, main="main")
        outputs.main.element_type = Bulk
        if self.keep:
            self.tallies.append(outputs[TALLY])
            self.rejects.append(outputs[REJECTS])
        return outputs


def total(tallies: Iterable[Tally]) -> Tally:
    result: Tally = Counter()
    for tally in tallies:
        result.update(tally)
    return result


@dataclass(eq=False)
class Spread(beam.PTransform):
    """Deal elements out to the workers by a key that no two share. Unlike `Reshuffle`, it works on every runner."""

    key: Callable[[Any], Any]

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        key = self.key
        return (
            elements
            | "Key" >> beam.Map(lambda element: (key(element), element))
            | beam.GroupByKey()
            | "Unkey" >> beam.FlatMapTuple(lambda _, group: group)
        )
