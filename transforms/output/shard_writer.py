"""Writing one shard, with its checksum and index."""

from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from recordmill.schemas.manifest import HEAD_BYTES, Shard
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.flushing import start_flush
from recordmill.transforms.kernels.arrays import Indices, canonical, offsets_of
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.output.order import RECORD
from recordmill.transforms.output.shard_plan import ShardId
from recordmill.transforms.records.containers.container import Chunk
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.containers.tfrecord import index_lines
from recordmill.transforms.shuffle.spill import Block, temporary_spill
from recordmill.transforms.storage import storage

_FLUSH_BYTES = 16 << 20


def shard_paths(spec: Spec, shard: ShardId) -> tuple[str, str | None]:
    """Return the relative path of a shard, and that of its index if it has one."""
    name = container_of(spec.output).shard_name(spec.name, spec.split_names[shard.split], shard.index, shard.count)
    return name, f"index/{name}.idx" if spec.output.index else None


def write_shard(spec: Spec, folder: str, shard: ShardId, blocks: Iterable[tuple[tuple[int, ...], Block]]) -> Shard:
    """Write a shard and its index into the version's `folder`, and return its entry for the manifest.

    Args:
        spec: The spec.
        folder: The version's folder.
        shard: Which shard it is. This decides the file's name, but not its bytes.
        blocks: Its blocks in any order, each with its `BlockInfo.order`.
    """
    path, index = shard_paths(spec, shard)
    sizes: list[Indices] = [np.zeros(0, np.int64)]
    with temporary_spill() as spill, storage.open_write(storage.join(folder, path)) as file:
        on_disk = [(order, spill.move_to_disk(block)) for order, block in blocks]
        ordered = [block for _, block in sorted(on_disk, key=lambda pair: pair[0])]
        pieces = container_of(spec.output).encode(_load_records(ordered, sizes if index else None))
        size, crc, head_crc = _write(pieces, file, local=not storage.is_remote(folder))
    index_bytes = None
    if index:
        lines = index_lines(np.concatenate(sizes))
        storage.write_bytes(storage.join(folder, index), lines)
        index_bytes = len(lines)
    return Shard(
        path=path,
        records=sum(map(len, ordered)),
        bytes=size,
        crc32c=f"{crc:08x}",
        index=index,
        index_bytes=index_bytes,
        head_crc32c=f"{head_crc:08x}",
    )


def _load_records(blocks: list[Block], sizes: list[Indices] | None) -> Iterator[pa.Array]:
    """Yield each block's framed records, append their sizes to `sizes`, and free the block after use."""
    for block in blocks:
        framed = canonical(block.load()[RECORD])
        if sizes is not None:
            sizes.append(np.diff(offsets_of(framed)))
        yield framed
        block.release()


def _write(pieces: Iterable[Chunk], file: BinaryIO, *, local: bool) -> tuple[int, int, int]:
    """Write the pieces, and return the file's size, its checksum, and the checksum of its head."""
    size = crc = head_crc = flushed = 0
    for piece in pieces:
        crc = crc32c(piece, crc)
        if size < HEAD_BYTES:
            head_crc = crc32c(piece[: HEAD_BYTES - size], head_crc)
        file.write(piece.data)
        size += len(piece)
        if local and size - flushed >= _FLUSH_BYTES:
            start_flush(file, flushed, size)
            flushed = size
    return size, crc, head_crc
