"""A selection's records as Arrow batches."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import INTERLEAVED, Selection, Stretch
from recordmill.loaders.shares import Share
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.kernels.arrays import number_array
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.decode.frames import Frames
from recordmill.transforms.records.decode.shards import arrow_schema, to_batch
from recordmill.transforms.storage import storage


def stretch_frames(selection: Selection, *stretches: Stretch) -> Iterator[Frames]:
    """Yield the records of stretches of one shard, which are in stored order, from one reading of it."""
    shard, end = stretches[0].shard, stretches[-1].stop
    for frames in container_of(selection.manifest).read(selection.folder, shard, stretches[0].start):
        for stretch in stretches:
            start, stop = max(stretch.start - frames.first, 0), stretch.stop - frames.first
            if start < min(len(frames), stop):
                yield frames.slice(start, stop)
        if end <= frames.first + len(frames) and end < shard.records:
            return


def stored_batches(selection: Selection) -> Iterator[pa.RecordBatch]:
    """In stored order, and of whatever sizes are quickest."""
    return chain.from_iterable(_decoded(selection, [stretch]) for stretch in selection.stretches)


def share_batches(share: Share, buffer: int | None, seed: int) -> Iterator[pa.RecordBatch]:
    """Yield all of a rank's batches. With a `buffer`, the `seed` chooses its records as well as their order."""
    stretches = share.stretches(None if buffer is None else seed)
    seeds = [seed, share.selection.start]
    return record_batches(share.selection, stretches, share.sizes(0, share.batches), buffer, seeds)


def record_batches(
    selection: Selection, stretches: Sequence[Stretch], sizes: Iterable[int], buffer: int | None, seeds: Sequence[int]
) -> Iterator[pa.RecordBatch]:
    """Yield the records in batches of these sizes. With a `buffer`, they are shuffled that many at a time."""
    streams = [_decoded(selection, list(runs)) for _, runs in groupby(stretches, lambda stretch: stretch.shard.path)]
    if buffer is None:
        return _resized(chain.from_iterable(streams), sizes)
    random = np.random.default_rng([seed % 2**64 for seed in seeds])
    streams = [streams[index] for index in random.permutation(len(streams))]
    pools = _resized(_interleaved(streams, max(buffer // (4 * INTERLEAVED), 1)), repeat(buffer))
    return _resized((pool.take(number_array(random.permutation(len(pool)))) for pool in pools), sizes)


def to_table(selection: Selection) -> pa.Table:
    return pa.Table.from_batches(stored_batches(selection), arrow_schema(selection.manifest, selection.names))


def to_pandas(selection: Selection) -> Any:
    return frame_of(to_table(selection), selection.manifest)


def frame_of(table: pa.Table, manifest: Manifest) -> Any:
    """Return features as a DataFrame. Optional integers get pandas' nullable types, and so stay exact."""
    import pandas as pd

    frame = table.to_pandas()
    for name in table.column_names:
        kind = table[name].type
        if manifest.all_features[name].optional and pa.types.is_integer(kind):
            nullable = pd.api.types.pandas_dtype(str(kind).title().replace("Ui", "UI"))
            frame[name] = table[name].to_pandas(types_mapper={kind: nullable}.get)
    return frame


def _decoded(selection: Selection, stretches: Sequence[Stretch]) -> Iterator[pa.RecordBatch]:
    path = storage.join(selection.folder, stretches[0].shard.path)
    for frames in stretch_frames(selection, *stretches):
        yield to_batch(frames, selection.manifest, selection.names, path)


def _interleaved(streams: Sequence[Iterator[pa.RecordBatch]], turn: int) -> Iterator[pa.RecordBatch]:
    """`turn` records from each of a few streams in turn."""
    waiting = (_resized(stream, repeat(turn)) for stream in streams[INTERLEAVED:])
    active = deque(_resized(stream, repeat(turn)) for stream in streams[:INTERLEAVED])
    while active:
        if (batch := next(active[0], None)) is not None:
            active.rotate(-1)
            yield batch
        elif following := next(waiting, None):
            active[0] = following
        else:
            active.popleft()


def _resized(batches: Iterable[pa.RecordBatch], sizes: Iterable[int]) -> Iterator[pa.RecordBatch]:
    """Yield batches of these sizes, and then any rest. Reading goes on to the end, where a shard is checked."""
    held: list[pa.RecordBatch] = []
    sizes = chain(sizes, [sys.maxsize])
    count, size = 0, next(sizes)
    for batch in batches:
        while count + len(batch) >= size:
            head, batch = batch.slice(0, size - count), batch.slice(size - count)
            yield pa.concat_batches([*held, head]) if held else head
            held, count, size = [], 0, next(sizes)
        if len(batch):
            held.append(batch)
            count += len(batch)
    if held:
        yield pa.concat_batches(held)
