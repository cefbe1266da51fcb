"""This DoFn encodes records, with their statistics as a side output."""

from collections.abc import Iterator, Mapping
from typing import Any

from recordmill.schemas.spec import Spec
from recordmill.transforms.encode.records import encode_batch
from recordmill.transforms.graph.counting import CountingDoFn
from recordmill.transforms.plan.repeats import Repeats
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.runtime.monitor import RECORDS_TO_WRITE
from recordmill.transforms.stats.collector import Collector
from recordmill.transforms.write.order import Sink

SUMMARIES = "summaries"


class EncodeRecords(CountingDoFn):
    """Turns batches into records, in the form that `sink` gives them, and into keyed `SUMMARIES`."""

    handles_rows = gives_bulk = True

    def __init__(self, spec: Spec, sink: Sink, repeats: Mapping[str, Repeats]) -> None:
        self.spec, self.sink, self.repeats = spec, sink, repeats

    def start_bundle(self) -> None:
        super().start_bundle()
        self._collector = Collector(self.spec, self.repeats)

    def work(self, batch: Batch, *_: Any) -> Iterator[Any]:
        if not len(batch):
            return
        for records in encode_batch(batch, self.spec, self.counter):
            self._collector.add(records)
            self.monitor.advance(RECORDS_TO_WRITE, len(records.rows))
            yield from self.sink.accept(records)

    def flush(self) -> Iterator[tuple[str | None, Any]]:
        summaries = self._collector.summaries
        for key in list(summaries):
            yield SUMMARIES, (key, summaries.pop(key))
