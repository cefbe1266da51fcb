"""These Beam transforms write the shards and the rejects, and publish the version."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import apache_beam as beam

from recordmill.schemas.manifest import Shard
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.stages import transfer
from recordmill.transforms.dataset import leases
from recordmill.transforms.dataset.versions import Destination
from recordmill.transforms.exchange.spool import Spool
from recordmill.transforms.graph.counting import CountingDoFn, SideOutputs
from recordmill.transforms.graph.elements import Bulk, once
from recordmill.transforms.graph.exchange import Exchange
from recordmill.transforms.graph.parcels import Parcel
from recordmill.transforms.publish.publish import Publication, Results, publish
from recordmill.transforms.runtime.monitor import WRITING, monitor_of
from recordmill.transforms.storage.archives import members
from recordmill.transforms.write.dropped import first_pairs, write_dropped, write_pairs
from recordmill.transforms.write.order import Extent, Sink
from recordmill.transforms.write.rejects import keyed_rejects, write_rejects
from recordmill.transforms.write.sharding import ShardId, SplitPlan, plan_shards
from recordmill.transforms.write.shards import write_shard

_ShardKey = tuple[int, ...]
_RECORDS, _REJECTS = transfer("the exchange of records"), transfer("the exchange of rejects")


@dataclass(eq=False)
class WriteShards(beam.PTransform):
    """Takes what `sink` gives for the encoded records, and gives a `ShardId` and a `Shard` once each is written.

    The sizes of all the blocks settle where the shards are cut.
    """

    spec: Spec
    sink: Sink
    files: Sequence[Sequence[int]]
    """For `shards: per_file`, the inputs of each split."""
    side_outputs: SideOutputs

    def expand(self, blocks: beam.PCollection) -> beam.PCollection:
        if self.sink.sorts:
            buckets = blocks | Exchange(_RECORDS, self.side_outputs, self.sink.spool)
            blocks = self.side_outputs.run(buckets, "Sort", _SortRecords(self.sink)).main
        extents = beam.pvalue.AsIter(blocks | "Extents" >> beam.Map(lambda block: block[0]))
        files = Parcel.of(self.files, blocks.pipeline)
        plans = blocks.pipeline | once() | "Plan" >> beam.Map(_plan, extents, self.sink, files)
        assigned = blocks | "Assign" >> beam.FlatMap(_assign, beam.pvalue.AsSingleton(plans))
        # A shard without records must still be written.
        every = plans | "Every shard" >> beam.FlatMap(_every_shard)
        grouped = (assigned, every) | beam.Flatten() | beam.GroupByKey()
        spec = Parcel.of(self.spec, blocks.pipeline)
        return grouped | "Write" >> beam.FlatMap(_write, spec, self.side_outputs.settings.destination)


@dataclass(eq=False)
class WriteRejects(beam.PTransform):
    """Takes the collections of the counters' reject tables, and gives the relative paths of the files written."""

    files: Sequence[str]
    side_outputs: SideOutputs
    spool: Spool

    def expand(self, rejects: Any) -> beam.PCollection:
        keyed = tuple(tables | f"Key {index}" >> beam.Map(_keyed) for index, tables in enumerate(rejects))
        for tables in keyed:
            tables.element_type = Bulk
        buckets = keyed | Exchange(_REJECTS, self.side_outputs, self.spool)
        return self.side_outputs.run(buckets, "Write", _WriteRejects(self.files)).main


@dataclass(eq=False)
class Publish(beam.PTransform):
    """Takes a dict with a collection for each field of `Results`, and gives the published version's folder."""

    publication: Publication

    def expand(self, results: Any) -> beam.PCollection:
        sides = {name: beam.pvalue.AsList(collection) for name, collection in results.items()}
        pipeline = results["counts"].pipeline
        publication = Parcel.of(self.publication, pipeline)
        return pipeline | once() | "Publish" >> beam.Map(_publish, publication, *sides.values(), names=list(sides))


class _SortRecords(CountingDoFn):
    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def work(self, element: Any, *_: Any) -> Iterator[Any]:
        for bucket in self.buckets(element, _RECORDS):
            yield from self.sink.sort(bucket)


class _WriteRejects(CountingDoFn):
    def __init__(self, files: Sequence[str]) -> None:
        self.files = files

    def work(self, element: Any, *_: Any) -> Iterator[str | None]:
        folder = self.settings.destination.folder
        if not leases.has_manifest(folder):
            for bucket in self.buckets(element, _REJECTS):
                yield write_rejects(bucket, folder, self.files)
                yield write_dropped(bucket, folder, self.files)
                write_pairs(first_pairs(bucket, self.files), folder)


def _keyed(element: Any) -> Any:
    """Hide the annotations of `keyed_rejects`, which Beam would hold against `Bulk`."""
    return keyed_rejects(element)


def _plan(_: None, extents: Iterable[Extent], sink: Sink, files: Parcel) -> list[SplitPlan]:
    return plan_shards(extents, sink.outputs, files.open())


def _assign(element: Any, plans: list[SplitPlan]) -> Iterator[tuple[_ShardKey, Any]]:
    extent, block = element
    for shard, part in plans[extent.split].assign(extent, block):
        yield astuple(shard), (extent.order, part)


def _every_shard(plans: list[SplitPlan]) -> Iterator[tuple[_ShardKey, Any]]:
    return ((astuple(shard), None) for plan in plans for shard in plan.shards())


def _write(
    element: tuple[_ShardKey, Iterable[Any]], spec: Parcel, destination: Destination
) -> list[tuple[ShardId, Shard]]:
    key, blocks = element
    leases.keep_alive(destination.folder)
    if leases.has_manifest(destination.folder):  # Work that runs again must not touch a finished version.
        return []
    shard = write_shard(spec.open(), destination.folder, ShardId(*key), filter(None, blocks))
    monitor_of(destination.version).advance(WRITING, shard.records)
    return [(ShardId(*key), shard)]


def _publish(_: None, publication: Parcel, *sides: list[Any], names: list[str]) -> str:
    members.close_all()  # Their temporary files would otherwise last as long as the process.
    return publish(publication.open(), Results(**dict(zip(names, sides, strict=True))))
