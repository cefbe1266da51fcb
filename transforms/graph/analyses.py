"""These Beam transforms turn partial results into artifacts, and save them in the version's folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from recordmill.transforms.accounting.stages import transfer
from recordmill.transforms.dataset import leases
from recordmill.transforms.exchange.spool import Block, Spool
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.graph.parcels import CreateFromParcels
from recordmill.transforms.plan.passes import Artifact
from recordmill.transforms.steps.analysis import Analysis

_PARTIALS, _REDUCED = transfer("the exchange of partial results"), transfer("the gathering of reduced results")

Saved = tuple[str | None, Any]
"""The name of a finished analysis, or None for a draft, and what saving its artifact returned."""


@dataclass(eq=False)
class SaveConstants(beam.PTransform):
    """Saves the artifacts that need no pass, and gives a `Saved` for each."""

    artifacts: Sequence[Artifact]
    analyses: Mapping[str, Analysis]
    folder: str

    def expand(self, begin: Any) -> beam.PCollection:
        constants = [(artifact, self.analyses[artifact.analysis]) for artifact in self.artifacts]
        return begin | CreateFromParcels(constants, reshuffle=False) | "Save" >> beam.Map(_save_constant, self.folder)


@dataclass(eq=False)
class FinishAnalyses(beam.PTransform):
    """Takes a pass's collections of partial results, and gives a `Saved` for each of its artifacts."""

    artifacts: Sequence[Artifact]
    analyses: Mapping[str, Analysis]
    side_outputs: SideOutputs
    spool: Spool

    def expand(self, partials: Any) -> beam.PCollection:
        analyses = {artifact.analysis: self.analyses[artifact.analysis] for artifact in self.artifacts}
        buckets = partials | Exchange(_PARTIALS, self.side_outputs, self.spool)
        reduced = self.side_outputs.run(buckets, "Reduce", _Reduce(analyses, self.spool)).main
        # An analysis that no row reached must still be finished.
        names = reduced.pipeline | "Names" >> beam.Create([(name, None) for name in analyses], reshuffle=False)
        together = (reduced, names) | beam.Flatten() | beam.GroupByKey()
        finish = _Finish({artifact.analysis: artifact for artifact in self.artifacts}, analyses)
        return self.side_outputs.run(together, "Finish", finish).main


class _Reduce(CountingDoFn):
    def __init__(self, analyses: Mapping[str, Analysis], spool: Spool) -> None:
        self.analyses, self.spool = analyses, spool

    def work(self, element: Any, *_: Any) -> Iterator[tuple[str, Any]]:
        for bucket in self.buckets(element, _PARTIALS):
            for name in dict.fromkeys(run.side for run in bucket.runs):
                block = self.spool.put(self.analyses[name].reduce(bucket.tables(name)))
                self.counter.sent(_REDUCED, len(block))
                yield name, block


class _Finish(CountingDoFn):
    def __init__(self, artifacts: Mapping[str, Artifact], analyses: Mapping[str, Analysis]) -> None:
        self.artifacts, self.analyses = artifacts, analyses

    def work(self, element: Any, *_: Any) -> Iterator[Saved]:
        name = element[0]
        blocks: list[Block] = [block for block in element[1] if block is not None]
        self.counter.received(_REDUCED, sum(map(len, blocks)))
        yield _save(self.artifacts[name], self.analyses[name], blocks, self.settings.destination.folder)


def _save_constant(element: tuple[Artifact, Analysis], folder: str) -> Saved:
    return _save(*element, [], folder)


def _save(artifact: Artifact, analysis: Analysis, blocks: list[Block], folder: str) -> Saved:
    name = artifact.analysis if artifact.draft_until is None else None
    if name and leases.has_manifest(folder):  # Work that runs again must not touch a finished version.
        return name, None
    return name, analysis.save(analysis.finish(block.load() for block in blocks), artifact.folder(folder))
