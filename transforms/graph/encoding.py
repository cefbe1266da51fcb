"""The Beam transform that encodes records, with their statistics as a side output."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.graph.counting import Accounted, Books
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.stats.collector import Collector
from recordmill.transforms.write.order import Sink

_SUMMARIES = "summaries"


@dataclass(eq=False)
class EncodeRecords(beam.PTransform):
    """`Batch`es to a dict of `records`, in the form that `sink` gives them, and of keyed `summaries`."""

    spec: Spec
    sink: Sink
    books: Books
    scattered: bool
    """Whether the rows from one source row may lie in several batches."""

    def expand(self, batches: beam.PCollection) -> Any:
        outputs = self.books.run(batches, _Encode(self.spec, self.sink, self.scattered), tags=[_SUMMARIES])
        return {"records": outputs.main, "summaries": outputs[_SUMMARIES]}


class _Encode(Accounted):
    def __init__(self, spec: Spec, sink: Sink, scattered: bool) -> None:
        self.spec, self.sink, self.scattered = spec, sink, scattered

    def start_bundle(self) -> None:
        super().start_bundle()
        self._collector = Collector(self.spec, self.scattered)

    def work(self, batch: Batch, counter: RowCounter) -> Iterator[Any]:
        for records in encode_batch(batch, self.spec, counter) if len(batch) else ():
            self._collector.add(records)
            self.monitor.advance("writing total", len(records.rows))
            yield from self.sink.accept(records)

    def flush(self) -> Iterable[tuple[str, Any]]:
        return [(_SUMMARIES, summary) for summary in self._collector.summaries.items()]
