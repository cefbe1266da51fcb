"""This is the Beam transform of the exchange."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.exchange.buckets import shares
from recordmill.transforms.exchange.runs import Run, RunWriter, Sample, key_sum
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.elements import tagged
from recordmill.transforms.kernels.arrays import Indices

_SAMPLES = "samples"


@dataclass(eq=False)
class Exchange(beam.PTransform):
    """Takes one or several collections of a side and a table with a `KEY` column, and gives what `open_buckets` takes.

    The rows are counted as sent by `stage`, so the caller must open the buckets under the same stage.
    """

    stage: Stage
    side_outputs: SideOutputs
    spool: Spool

    def expand(self, inputs: Any) -> beam.PCollection:
        # Each input is spooled where it is made, since a Flatten would copy its tables into the runner's memory.
        outputs = [
            self.side_outputs.run(tables, f"Sort {index}", _SortRuns(self.stage, self.spool), tags=[_SAMPLES])
            for index, tables in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        runs, samples = (
            outputs[0][tag] if len(outputs) == 1 else [output[tag] for output in outputs] | tag >> beam.Flatten()
            for tag in ("main", _SAMPLES)
        )
        bounds = samples | "Bounds" >> beam.CombineGlobally(_ChooseBounds())
        return runs | "Cut" >> beam.FlatMap(shares, beam.pvalue.AsSingleton(bounds)) | beam.GroupByKey()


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
