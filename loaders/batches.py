"""A selection's records as Arrow batches."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.loaders.options import INTERLEAVED, Selection, Stretch
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.kernels.arrays import number_array
from recordmill.transforms.storage import storage
from recordmill.transforms.tfrecord.containers.registry import container_of
from recordmill.transforms.tfrecord.decode.frames import Frames
from recordmill.transforms.tfrecord.decode.shards import arrow_schema, to_batch


def stretch_frames(selection: Selection, stretch: Stretch) -> Iterator[Frames]:
    for frames in container_of(selection.manifest).read(selection.folder, stretch.shard, stretch.start):
        start, stop = max(stretch.start - frames.first, 0), stretch.stop - frames.first
        if start < min(len(frames), stop):
            yield frames.slice(start, stop)
        if stop <= len(frames) and stretch.stop < stretch.shard.records:
            return


def stored_batches(selection: Selection) -> Iterator[pa.RecordBatch]:
    """In stored order, and of whatever sizes are quickest."""
    return chain.from_iterable(_decoded(selection, stretch) for stretch in selection.stretches)


def record_batches(
    selection: Selection, size: int, buffer: int | None, seeds: Sequence[int]
) -> Iterator[pa.RecordBatch]:
    """Batches of `size` records, but for the last. With a `buffer`, they are shuffled that many at a time."""
    if buffer is None:
        return _resized(stored_batches(selection), size)
    random = np.random.default_rng([seed % 2**64 for seed in (*seeds, selection.start)])
    stretches = selection.stretches
    streams = [_decoded(selection, stretches[index]) for index in random.permutation(len(stretches))]
    pools = _resized(_interleaved(streams, max(buffer // (4 * INTERLEAVED), 1)), buffer)
    return _resized((pool.take(number_array(random.permutation(len(pool)))) for pool in pools), size)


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


def _decoded(selection: Selection, stretch: Stretch) -> Iterator[pa.RecordBatch]:
    path = storage.join(selection.folder, stretch.shard.path)
    for frames in stretch_frames(selection, stretch):
        yield to_batch(frames, selection.manifest, selection.names, path)


def _interleaved(streams: Sequence[Iterator[pa.RecordBatch]], turn: int) -> Iterator[pa.RecordBatch]:
    """`turn` records from each of a few streams in turn."""
    waiting = (_resized(stream, turn) for stream in streams[INTERLEAVED:])
    active = deque(_resized(stream, turn) for stream in streams[:INTERLEAVED])
    while active:
        if (batch := next(active[0], None)) is not None:
            active.rotate(-1)
            yield batch
        elif following := next(waiting, None):
            active[0] = following
        else:
            active.popleft()


def _resized(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    held: list[pa.RecordBatch] = []
    count = 0
    for batch in batches:
        while count + len(batch) >= size:
            head, batch = batch.slice(0, size - count), batch.slice(size - count)
            yield pa.concat_batches([*held, head]) if held else head
            held, count = [], 0
        if len(batch):
            held.append(batch)
            count += len(batch)
    if held:
        yield pa.concat_batches(held)
