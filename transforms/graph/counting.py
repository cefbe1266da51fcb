"""Counts and rejects leave every DoFn as side outputs, so a bundle that runs twice is still counted once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from recordmill.schemas.errors import RecordmillError, SpecError
from recordmill.schemas.output import Checks
from recordmill.schemas.spec import Origin
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.accounting.tolerance import RejectWatch, SureToFail
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.buckets import Bucket, open_buckets
from recordmill.transforms.graph.elements import Bulk, tagged
from recordmill.transforms.graph.parcels import shipped
from recordmill.transforms.runtime.monitor import Monitor, monitor_of
from recordmill.transforms.runtime.remote_errors import note_place

_T = TypeVar("_T")
_COUNTS, _REJECTS = "counts", "rejects"
METRICS = "recordmill"
"""The namespace of the row counts among a job's metrics."""


@dataclass(frozen=True)
class PassSettings:
    """Every DoFn of a pass knows this much about it."""

    destination: Destination
    checks: Checks
    origin: Origin
    number: int
    """The index of the pass."""
    is_last: bool


class CountingDoFn(beam.DoFn):
    """Gives `work` a counter. The rejects leave as they come, and the counts when the bundle ends."""

    handles_rows: ClassVar[bool] = False
    """Whether it may reject rows. Such work is skipped once the build is sure to fail."""
    gives_bulk = False
    settings: PassSettings
    counter: RowCounter

    def work(self, element: Any, *side_inputs: Any) -> Iterable[Any]:
        """Give the outputs for one element. A None is no output, but lets the rejects so far leave."""
        raise NotImplementedError

    def flush(self) -> Iterable[tuple[str | None, Any]]:
        """Give the outputs that were held until the end of the bundle, each with its tag or None."""
        return ()

    @property
    def monitor(self) -> Monitor:
        return monitor_of(self.settings.destination.version)

    def start_bundle(self) -> None:
        self.counter = RowCounter(self.settings.is_last, self._note_rejects)

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        self._carry_on()
        try:
            self._stop_if_sure_to_fail()
            for output in self.work(element, *side_inputs):
                yield from self._rejects()
                if output is not None:
                    yield output
                self._stop_if_sure_to_fail()
        except SureToFail:
            self.counter.counts.stopped_early = True
        except RecordmillError as error:
            # In a user's own pipeline no launcher of ours would explain it.
            if isinstance(error, SpecError) and error.at is not None:
                raise SpecError(self.settings.origin.describe(error.at, str(error))) from None
            note_place(error)
            raise
        yield from self._rejects()

    def finish_bundle(self) -> Iterator[Any]:
        for tag, value in self.flush():
            yield (
                GlobalWindows.windowed_value(value) if tag is None else tagged(tag, GlobalWindows.windowed_value(value))
            )
        counts = self.counter.counts
        if self.settings.is_last:
            for (stage, what), rows in counts.rows.items():
                beam.metrics.Metrics.counter(METRICS, f"{stage.name}: {what}").inc(rows)
            if self.monitor.has_all_workers:
                self.monitor.singleton(RejectWatch).note_finished(counts)
        if counts.rows or counts.stopped_early:
            yield tagged(_COUNTS, GlobalWindows.windowed_value((self.settings.number, counts)))

    def buckets(self, element: Any, stage: Stage) -> Iterator[Bucket]:
        """Yield the buckets in one output of an exchange. It may hold gigabytes, so a stop takes effect within it."""
        return self._while_wanted(open_buckets((element[0], self._while_wanted(element[1])), self.counter, stage))

    def _while_wanted(self, items: Iterable[_T]) -> Iterator[_T]:
        for item in items:
            self._carry_on()
            yield item

    def _carry_on(self) -> None:
        """Raise if the build has been stopped, and else keep its lease."""
        self.monitor.check()
        leases.keep_alive(self.settings.destination.folder)

    def _note_rejects(self, stage: Stage, place: tuple[int, ...], rows: int) -> None:
        self.monitor.singleton(RejectWatch).note_rejects(self.settings.checks, stage, place, rows)

    def _stop_if_sure_to_fail(self) -> None:
        if self.handles_rows and self.settings.is_last and self.monitor.singleton(RejectWatch).sure_to_fail:
            raise SureToFail

    def _rejects(self) -> Iterator[Any]:
        return (tagged(_REJECTS, table) for table in self.counter.rejects.drain())


@dataclass
class SideOutputs:
    """Gathers the collections of counts and rejects of one pass while its graph is built."""

    settings: PassSettings
    counts: list[beam.PCollection] = field(default_factory=list)
    rejects: list[beam.PCollection] = field(default_factory=list)

    def run(
        self, elements: beam.PCollection, label: str, work: CountingDoFn, *side_inputs: Any, tags: Iterable[str] = ()
    ) -> Any:
        """Apply `work`, and return its outputs: `.main`, and the others by their `tags`."""
        work.settings = self.settings
        keeps_rejects = work.handles_rows and self.settings.is_last
        tags = [_COUNTS, *([_REJECTS] if keeps_rejects else []), *tags]
        outputs = elements | label >> beam.ParDo(shipped(work, elements.pipeline), *side_inputs).with_outputs(
            *tags, main="main"
        )
        if work.gives_bulk:
            outputs.main.element_type = Bulk
        self.counts.append(outputs[_COUNTS])
        if keeps_rejects:
            outputs[_REJECTS].element_type = Bulk
            self.rejects.append(outputs[_REJECTS])
        return outputs
