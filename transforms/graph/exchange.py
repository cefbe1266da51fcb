"""The Beam transform of the exchange."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from recordmill.transforms.exchange.buckets import shares
from recordmill.transforms.exchange.runs import Run, RunWriter, Sample
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.counting import tagged
from recordmill.transforms.kernels.arrays import Indices


@dataclass(eq=False)
class Exchange(beam.PTransform):
    """(side, table with a `KEY` column), from one or several collections, to what `open_buckets` takes."""

    spool: Spool

    def expand(self, inputs: Any) -> beam.PCollection:
        # Each input is spooled where it is made, since a Flatten would copy its tables into the runner's memory.
        outputs = [
            tables | f"Sort {index}" >> beam.ParDo(_SortRuns(self.spool)).with_outputs("samples", main="runs")
            for index, tables in enumerate(inputs if isinstance(inputs, tuple) else [inputs])
        ]
        runs, samples = (
            outputs[0][tag] if len(outputs) == 1 else [output[tag] for output in outputs] | tag >> beam.Flatten()
            for tag in ("runs", "samples")
        )
        bounds = samples | "Bounds" >> beam.CombineGlobally(_ChooseBounds())
        return runs | "Cut" >> beam.FlatMap(shares, beam.pvalue.AsSingleton(bounds)) | beam.GroupByKey()


class _SortRuns(beam.DoFn):
    def __init__(self, spool: Spool) -> None:
        self.spool = spool

    def start_bundle(self) -> None:
        self._writer = RunWriter(self.spool)

    def process(self, element: Any) -> Iterator[Run | Any]:
        for run, sample in self._writer.add(*element):
            yield run
            yield tagged("samples", sample)

    def finish_bundle(self) -> Iterator[Any]:
        for run, sample in self._writer.flush():
            yield GlobalWindows.windowed_value(run)
            yield tagged("samples", GlobalWindows.windowed_value(sample))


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
