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
from recordmill.transforms.graph.elements import Spread, tagged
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
        runs, samples = [output.main for output in outputs], [output[_SAMPLES] for output in outputs]
        if self.side_outputs.settings.is_last:
            runs = [_flattened(runs, "Runs")]
        elif len(outputs) > 1:
            # FnApiRunner holds a Flatten back until the inputs of the stages that feed it have been read by all their
            # readers. Later passes read the same tasks, so another stage must come between those and a Flatten.
            samples = [each | f"Samples {index}" >> Spread(lambda _: None) for index, each in enumerate(samples)]
        bounds = beam.pvalue.AsSingleton(_flattened(samples, "Samples") | beam.CombineGlobally(_ChooseBounds()))
        cut = [each | f"Cut {index}" >> beam.FlatMap(shares, bounds) for index, each in enumerate(runs)]
        return _flattened(cut, "Shares") | beam.GroupByKey()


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
