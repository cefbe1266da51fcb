"""These are the Beam transforms of the exchange."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.exchange.runs import Run, RunWriter, Sample, key_sum
from recordmill.transforms.exchange.shares import Share, Stretch, merged_runs, shares
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.exchange.stream import BySplit, bucket_weights, lined_up, total_weights
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.elements import Spread, local_workers, tagged
from recordmill.transforms.kernels.arrays import Indices
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.runtime.offload import available_cores

_SAMPLES, _UNFINISHED = "samples", "unfinished"
_BUCKETS_PER_LANE = 4
_STRETCHES_PER_WORKER = 4


@dataclass(eq=False)
class Exchange(beam.PTransform):
    """Takes one or several collections of a side and a table with a `KEY` column, and gives what `open_buckets` takes.

    The rows are counted as sent by `stage`, so the caller must open the buckets under the same stage.
    """

    stage: Stage
    side_outputs: SideOutputs
    spool: Spool

    def expand(self, inputs: Any) -> beam.PCollection:
        return self._grouped(*self._sorted(inputs))

    def _sorted(self, inputs: Any) -> tuple[list[beam.PCollection], Any]:
        """Return the collections of runs, and the bounds as a side input."""
        # Each input is spooled where it is made, since a Flatten would copy its tables into the runner's memory.
        outputs = [
            self.side_outputs.run(tables, f"Sort {index}", _SortRuns(self.stage, self.spool), tags=[_SAMPLES])
            for index, tables in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        runs, samples = [output.main for output in outputs], [output[_SAMPLES] for output in outputs]
        if self.side_outputs.settings.is_last:
            runs = [_flattened(runs, "Runs")]
        elif len(outputs) > 1:
            # FnApiRunner holds a Flatten back until the inputs of the stages that feed it have been read by all their
            # readers. Later passes read the same tasks, so another stage must come between those and a Flatten.
            samples = [each | f"Samples {index}" >> Spread(lambda _: None) for index, each in enumerate(samples)]
        return runs, beam.pvalue.AsSingleton(_flattened(samples, "Samples") | beam.CombineGlobally(_ChooseBounds()))

    def _grouped(self, runs: list[beam.PCollection], bounds: Any) -> beam.PCollection:
        if self.spool.folder:
            # A worker copies a stretch and takes it through the later rounds by itself. With several for each worker,
            # none is idle and only a small part of the data is copied at any time.
            wanted = _STRETCHES_PER_WORKER * (local_workers(runs[0].pipeline) or available_cores())
            cut = [each | f"Cut {index}" >> beam.FlatMap(_cut, bounds, wanted) for index, each in enumerate(runs)]
            return _flattened(cut, "Shares") | beam.GroupByKey()
        outputs = [
            each | f"Cut {index}" >> beam.FlatMap(_cut_for_lanes, bounds).with_outputs(_UNFINISHED, main="finished")
            for index, each in enumerate(runs)
        ]
        lanes = _flattened([each[_UNFINISHED] for each in outputs], "Unfinished") | "Lanes" >> beam.GroupByKey()
        cut = [*(each.finished for each in outputs), lanes | "Cut again" >> beam.FlatMap(_cut_again)]
        return _flattened(cut, "Shares") | beam.GroupByKey()


@dataclass(eq=False)
class LineUp(Exchange):
    """Takes one collection of a stream's rows, and gives what `relay` makes of them once they are in line."""

    relay: Callable[[pa.Table], Iterable[tuple[str, pa.Table]]]

    def expand(self, inputs: Any) -> beam.PCollection:
        [runs], bounds = self._sorted(inputs)
        weights = runs | "Weigh" >> beam.Map(_weigh, bounds) | "Add up" >> beam.CombineGlobally(_add_up)
        buckets, work = self._grouped([runs], bounds), _Relay(self.stage, self.relay)
        return self.side_outputs.run(buckets, "Relay", work, beam.pvalue.AsSingleton(weights)).main


def _cut(run: Run, bounds: Any, wanted: int = 1) -> Iterator[tuple[int, Share]]:
    return shares(run, Stretch.whole(bounds), wanted)


def _cut_for_lanes(run: Run, bounds: Any) -> Iterator[Any]:
    """Send the shares that need another round to one of their stretch's lanes, so that many workers merge them."""
    # The sum is hashed, since sums of positions tend to share their factors.
    draw = int(combine(0, np.array([run.key_sum], np.int64))[0])
    for first, share in _cut(run, bounds):
        if share.stretch.buckets == 1:
            yield first, share
        else:
            lanes = max(share.stretch.buckets // _BUCKETS_PER_LANE, 1)
            yield tagged(_UNFINISHED, ((first, draw % lanes), share))


def _cut_again(lane: Any) -> Iterator[Any]:
    """Merge a lane's shares and cut them. They are flattened with the finished ones, so both have the same coder."""
    others = iter(lane[1])
    first = next(others)
    for run in merged_runs(chain([first], others), Spool()):
        yield from shares(run, first.stretch)


def _weigh(run: Run, bounds: Any) -> Any:
    """Hide the annotations of `bucket_weights`, for which Beam would choose a coder."""
    return bucket_weights(run, bounds)


def _add_up(weights: Any) -> Any:
    return total_weights(weights)


class _Relay(CountingDoFn):
    gives_bulk = True

    def __init__(self, stage: Stage, relay: Callable[[pa.Table], Iterable[tuple[str, pa.Table]]]) -> None:
        self.stage, self.relay = stage, relay

    def work(self, element: Any, *side_inputs: BySplit) -> Iterator[tuple[str, pa.Table]]:
        for bucket in self.buckets(element, self.stage):
            for table in lined_up(bucket, side_inputs[0]):
                yield from self.relay(table)


def _flattened(collections: list[beam.PCollection], label: str) -> beam.PCollection:
    return collections[0] if len(collections) == 1 else collections | label >> beam.Flatten()


class _SortRuns(CountingDoFn):
    def __init__(self, stage: Stage, spool: Spool) -> None:
        self.stage, self.spool = stage, spool

    def start_bundle(self) -> None:
        super().start_bundle()
        self._writer = RunWriter(self.spool)

    def work(self, element: Any, *_: Any) -> Iterator[Run | Any]:
        side, table = element
        self.counter.sent(self.stage, len(table), key_sum(table))
        for run, sample in self._writer.add(side, table):
            yield run
            yield tagged(_SAMPLES, sample)

    def flush(self) -> Iterator[tuple[str | None, Any]]:
        for run, sample in self._writer.flush():
            yield None, run
            yield _SAMPLES, sample


class _ChooseBounds(beam.CombineFn):
    def create_accumulator(self) -> list[Sample]:
        return []

    def add_input(self, accumulator: list[Sample], element: Sample) -> list[Sample]:
        accumulator.append(element)
        return accumulator if len(accumulator) < 1024 else [Sample.merge(accumulator)]

    def merge_accumulators(self, accumulators: Iterable[list[Sample]]) -> list[Sample]:
        return [Sample.merge(sample for samples in accumulators for sample in samples)]

    def extract_output(self, accumulator: list[Sample]) -> Indices:
        return Sample.merge(accumulator).bounds()
