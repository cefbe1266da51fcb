"""Reading a selection's records as Arrow batches, in stored or in random order."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import INTERLEAVED, RecordRange, Selection
from recordmill.loaders.ranks import RankSlice
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.kernels.arrays import number_array
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.decode.batches import arrow_schema, to_batch
from recordmill.transforms.records.decode.frames import Frames
from recordmill.transforms.storage import storage


def read_ranges(selection: Selection, *ranges: RecordRange) -> Iterator[Frames]:
    """Yield the records in some ascending ranges of one shard, reading the shard once."""
    shard, end = ranges[0].shard, ranges[-1].stop
    for frames in container_of(selection.manifest).read(selection.folder, shard, ranges[0].start):
        for record_range in ranges:
            start, stop = max(record_range.start - frames.first, 0), record_range.stop - frames.first
            if start < min(len(frames), stop):
                yield frames.slice(start, stop)
        if end <= frames.first + len(frames) and end < shard.records:
            return


def stored_batches(selection: Selection) -> Iterator[pa.RecordBatch]:
    """Yield the records in stored order, in batches of whatever size is fastest."""
    return chain.from_iterable(_decode_ranges(selection, [record_range]) for record_range in selection.ranges)


def rank_batches(rank_slice: RankSlice, buffer: int | None, seed: int) -> Iterator[pa.RecordBatch]:
    """Yield a rank's batches. With a shuffle `buffer`, the seed chooses the rank's records as well as their order."""
    ranges = rank_slice.ranges(None if buffer is None else seed)
    seeds = [seed, rank_slice.selection.start]
    return record_batches(rank_slice.selection, ranges, rank_slice.sizes(0, rank_slice.batches), buffer, seeds)


def record_batches(
    selection: Selection, ranges: Sequence[RecordRange], sizes: Iterable[int], buffer: int | None, seeds: Sequence[int]
) -> Iterator[pa.RecordBatch]:
    """Yield the records of some ranges in batches.

    Args:
        selection: The dataset and the features to decode.
        ranges: The records to read. Those of one shard must be adjacent and ascending.
        sizes: The size of each batch. Any records left over form a last batch.
        buffer: How many records to shuffle at a time, or None for stored order.
        seeds: The numbers that together seed the shuffle.
    """
    streams = [
        _decode_ranges(selection, list(shard_ranges))
        for _, shard_ranges in groupby(ranges, lambda record_range: record_range.shard.path)
    ]
    if buffer is None:
        return _rebatch(chain.from_iterable(streams), sizes)
    random = np.random.default_rng([seed % 2**64 for seed in seeds])
    streams = [streams[index] for index in random.permutation(len(streams))]
    pools = _rebatch(_interleave(streams, max(buffer // (4 * INTERLEAVED), 1)), repeat(buffer))
    return _rebatch((pool.take(number_array(random.permutation(len(pool)))) for pool in pools), sizes)


def to_pandas(selection: Selection) -> Any:
    table = pa.Table.from_batches(stored_batches(selection), arrow_schema(selection.manifest, selection.names))
    return to_frame(table, selection.manifest)


def to_frame(table: pa.Table, manifest: Manifest) -> Any:
    """Return features as a DataFrame. Optional integers get pandas' nullable types, and so stay exact."""
    import pandas as pd

    frame = table.to_pandas()
    for name in table.column_names:
        kind = table[name].type
        if manifest.all_features[name].optional and pa.types.is_integer(kind):
            nullable = pd.api.types.pandas_dtype(str(kind).title().replace("Ui", "UI"))
            frame[name] = table[name].to_pandas(types_mapper={kind: nullable}.get)
    return frame


def _decode_ranges(selection: Selection, ranges: Sequence[RecordRange]) -> Iterator[pa.RecordBatch]:
    path = storage.join(selection.folder, ranges[0].shard.path)
    for frames in read_ranges(selection, *ranges):
        yield to_batch(frames, selection.manifest, selection.names, path)


def _interleave(streams: Sequence[Iterator[pa.RecordBatch]], turn: int) -> Iterator[pa.RecordBatch]:
    """Read a few streams at once, taking `turn` records from each in rotation."""
    waiting = (_rebatch(stream, repeat(turn)) for stream in streams[INTERLEAVED:])
    active = deque(_rebatch(stream, repeat(turn)) for stream in streams[:INTERLEAVED])
    while active:
        if (batch := next(active[0], None)) is not None:
            active.rotate(-1)
            yield batch
        elif following := next(waiting, None):
            active[0] = following
        else:
            active.popleft()


def _rebatch(batches: Iterable[pa.RecordBatch], sizes: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """Yield batches of these sizes, and then any rest. Reading goes on to the end, where a shard is checked."""
    pending: list[pa.RecordBatch] = []
    sizes = chain(sizes, [sys.maxsize])
    count, size = 0, next(sizes)
    for batch in batches:
        while count + len(batch) >= size:
            head, batch = batch.slice(0, size - count), batch.slice(size - count)
            yield pa.concat_batches([*pending, head]) if pending else head
            pending, count, size = [], 0, next(sizes)
        if len(batch):
            pending.append(batch)
            count += len(batch)
    if pending:
        yield pa.concat_batches(pending)
