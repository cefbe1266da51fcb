"""The Beam transforms that write shards and rejects, and publish."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import apache_beam as beam

from recordmill.schemas.manifest import Shard
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.counting import total
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.publish.publish import Publication, Results, publish
from recordmill.transforms.runtime.monitor import monitor_of
from recordmill.transforms.write.order import Extent, Sink
from recordmill.transforms.write.rejects import keyed_rejects, write_rejects
from recordmill.transforms.write.sharding import ShardId, SplitPlan, plan_shards
from recordmill.transforms.write.shards import write_shard

_ShardKey = tuple[int, ...]


@dataclass(eq=False)
class WriteShards(beam.PTransform):
    """What `sink` gives for the encoded records to (`ShardId`, `Shard`), once each shard is written.

    A pass over the blocks' sizes settles where the shards are cut.
    """

    spec: Spec
    destination: Destination
    sink: Sink
    files: Sequence[Sequence[int]]
    """For `shards: per_file`, the inputs of each split."""

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        if self.sink.sorts:
            blocks = blocks | Exchange(self.sink.spool) | "Sort" >> beam.FlatMap(self.sink.sort)
        extents = beam.pvalue.AsIter(blocks | "Extents" >> beam.Map(lambda block: block[0]))
        plans = blocks.pipeline | _once() | "Plan" >> beam.Map(_plan, extents, self.sink, self.files)
        assigned = blocks | "Assign" >> beam.FlatMap(_assign, beam.pvalue.AsSingleton(plans))
        # A shard without records must still be written.
        every = plans | "Every shard" >> beam.FlatMap(_every_shard)
        grouped = (assigned, every) | beam.Flatten() | beam.GroupByKey()
        return grouped | "Write" >> beam.FlatMap(_write, self.spec, self.destination)


@dataclass(eq=False)
class WriteRejects(beam.PTransform):
    """Collections of ledgers' reject tables to the relative paths of the files written."""

    folder: str
    spool: Spool
    files: Sequence[str]

    def expand(self, rejects: Any) -> beam.PCollection:
        keyed = tuple(tables | f"Key {index}" >> beam.Map(keyed_rejects) for index, tables in enumerate(rejects))
        return keyed | Exchange(self.spool) | "Write" >> beam.FlatMap(_write_rejects, self.folder, self.files)


@dataclass(eq=False)
class Publish(beam.PTransform):
    """A dict of collections, one for each field of `Results`, to the published version's folder."""

    publication: Publication

    def expand(self, results: Any) -> beam.PCollection:
        sides = {name: beam.pvalue.AsList(collection) for name, collection in results.items()}
        return (
            results["shards"].pipeline
            | _once()
            | "Publish" >> beam.Map(_publish, self.publication, *sides.values(), names=list(sides))
        )


def _once() -> beam.PTransform:
    return "Once" >> beam.Create([None], reshuffle=False)


def _plan(_: None, extents: Iterable[Extent], sink: Sink, files: Sequence[Sequence[int]]) -> list[SplitPlan]:
    return plan_shards(extents, sink.outputs, files)


def _assign(element: Any, plans: list[SplitPlan]) -> Iterator[tuple[_ShardKey, Any]]:
    extent, block = element
    for shard, part in plans[extent.split].assign(extent, block):
        yield astuple(shard), (extent.order, part)


def _every_shard(plans: list[SplitPlan]) -> Iterator[tuple[_ShardKey, Any]]:
    return ((astuple(shard), None) for plan in plans for shard in plan.shards())


def _write(
    element: tuple[_ShardKey, Iterable[Any]], spec: Spec, destination: Destination
) -> list[tuple[ShardId, Shard]]:
    key, blocks = element
    leases.keep_alive(destination.folder)
    if leases.has_manifest(destination.folder):  # Work that runs again must not touch a finished version.
        return []
    shard = write_shard(spec, destination.folder, ShardId(*key), (block for block in blocks if block is not None))
    monitor_of(destination.version).advance("writing", shard.records)
    return [(ShardId(*key), shard)]


def _write_rejects(element: Any, folder: str, files: Sequence[str]) -> Iterable[str]:
    return () if leases.has_manifest(folder) else write_rejects(element, folder, files)


def _publish(_: None, publication: Publication, *sides: list[Any], names: list[str]) -> str:
    found: dict[str, Any] = dict(zip(names, sides, strict=True))
    return publish(publication, Results(**{**found, "tally": total(found["tally"])}))
