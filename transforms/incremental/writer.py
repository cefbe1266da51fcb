"""One part's records and rejects are put in order and written here, with an exchange on this worker's own disk."""

import threading
from collections.abc import Callable, Iterator

import pyarrow as pa

from recordmill.schemas.manifest import Shard
from recordmill.schemas.parts import KeptFile
from recordmill.schemas.spec import Spec
from recordmill.transforms.accounting.counter import RowCounter
from recordmill.transforms.encode.records import EncodedRecords
from recordmill.transforms.exchange.buckets import Bucket, divide
from recordmill.transforms.exchange.runs import Run, RunWriter, Sample
from recordmill.transforms.exchange.shares import Stretch
from recordmill.transforms.exchange.spool import Block, Spool
from recordmill.transforms.incremental.parts import SourcePart
from recordmill.transforms.storage import storage
from recordmill.transforms.write.dropped import Pairs, first_pairs, write_dropped
from recordmill.transforms.write.order import Extent, Sink
from recordmill.transforms.write.rejects import keyed_rejects, write_rejects
from recordmill.transforms.write.sharding import ShardId, files_with_shards, plan_shards
from recordmill.transforms.write.shards import write_shard


class PartWriter:
    """Several threads may add to it. It writes into `attempt`, a path that starts from the version's `folder`."""

    def __init__(self, spec: Spec, part: SourcePart, spool: Spool, folder: str, attempt: str) -> None:
        self._spec, self._part, self._folder, self._attempt = spec, part, storage.join(folder, attempt), attempt
        self._sink = Sink((spec.output,) * len(spec.split_names), spec.seed, spool, exchanged=False)
        self._blocks: list[tuple[Extent, Block]] = []
        self._records, self._rejects = _LocalExchange(spool), _LocalExchange(spool)

    def add_records(self, records: EncodedRecords) -> None:
        for each in self._sink.accept(records):
            self._records.add(*each) if self._sink.sorts else self._blocks.append(each)

    def add_rejects(self, counter: RowCounter) -> None:
        """Take the rejects that a counter has gathered."""
        for element in counter.rejects.drain():
            self._rejects.add(*keyed_rejects(element))

    def write_rejects(self, joined: SourcePart) -> tuple[list[KeptFile], Pairs]:
        """Write the files of rejected and of dropped rows. Return them, and the dropped rows for the report."""
        names = {file.index: file.name for file in (*self._part.files, *joined.files)}
        paths, pairs = [], Pairs()
        for bucket in self._rejects.buckets():
            paths += [write(bucket, self._folder, names) for write in (write_rejects, write_dropped)]
            pairs |= first_pairs(bucket, names)
        files = {path: storage.info(storage.join(self._folder, path)) for path in paths if path}
        kept = [KeptFile(path=f"{self._attempt}/{path}", bytes=file.size) for path, file in files.items() if file]
        return kept, pairs

    def write_shards(self, check: Callable[[], None]) -> dict[int, list[Shard]]:
        """Write the shards, and return them by split. `check` is called before each, and may stop the work."""
        blocks = [*self._blocks, *(each for bucket in self._records.buckets() for each in self._sink.sort(bucket))]
        inputs = files_with_shards(self._spec, self._part.files)
        indices = [[file.index for file in files] for files in inputs]
        plans = plan_shards((extent for extent, _ in blocks), self._sink.outputs, indices)
        assigned: dict[ShardId, list[tuple[tuple[int, ...], Block]]] = {}
        if self._spec.output.shards == "per_file":  # Otherwise a split without records gets no shard.
            assigned = {shard: [] for plan in plans for shard in plan.shards()}
        for extent, block in blocks:
            for shard, piece in plans[extent.split].assign(extent, block):
                assigned.setdefault(shard, []).append((extent.order, piece))
        shards: dict[int, list[Shard]] = {}
        for place in sorted(assigned, key=lambda place: (place.split, place.index)):
            check()
            written = write_shard(self._spec, self._folder, place, assigned[place])
            name = inputs[place.split][place.index].name if inputs[place.split] else None
            changes = {
                "path": f"{self._attempt}/{written.path}",
                "index": written.index and f"{self._attempt}/{written.index}",
                "input": name and name.encode(errors="replace").decode(),
            }
            shards.setdefault(place.split, []).append(written.model_copy(update=changes))
        return shards


class _LocalExchange:
    """Does what the graph's exchange does, for the threads of one process."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._writers: dict[int, RunWriter] = {}
        self._runs: list[tuple[Run, Sample]] = []

    def add(self, side: str, table: pa.Table) -> None:
        writer = self._writers.setdefault(threading.get_ident(), RunWriter(self._spool))
        self._runs.extend(list(writer.add(side, table)))

    def buckets(self) -> Iterator[Bucket]:
        runs = [*self._runs, *(run for writer in self._writers.values() for run in writer.flush())]
        if not runs:
            return
        bounds = Sample.merge(sample for _, sample in runs).bounds()
        yield from divide([run for run, _ in runs], Stretch.whole(bounds))
