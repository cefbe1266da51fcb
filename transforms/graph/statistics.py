"""This Beam transform merges the statistics."""

from collections.abc import Iterable
from typing import Any

import apache_beam as beam

from recordmill.transforms.stats.collector import Summary


class CombineStatistics(beam.PTransform):
    """Takes a key and a `Summary`, and gives each key with what its merged summary describes."""

    def expand(self, summaries: beam.PCollection) -> beam.PCollection:
        return summaries | beam.CombinePerKey(_MergeSummaries())


class _MergeSummaries(beam.CombineFn):
    """An accumulator is a list of at most one summary. Summaries are made for this combiner alone, so it owns them."""

    def create_accumulator(self) -> list[Summary]:
        return []

    def add_input(self, accumulator: list[Summary], element: Summary) -> list[Summary]:
        return self.merge_accumulators([accumulator, [element]])

    def merge_accumulators(self, accumulators: Iterable[list[Summary]]) -> list[Summary]:
        merged: list[Summary] = []
        for summary in (summary for accumulator in accumulators for summary in accumulator):
            if merged:
                merged[0].merge(summary)
            else:
                merged.append(summary)
        return merged

    def extract_output(self, accumulator: list[Summary]) -> dict[str, Any]:
        return accumulator[0].describe()
