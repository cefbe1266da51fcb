"""Writing one shard, with its checksum and index."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import RecordmillError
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
from recordmill.transforms.shuffle.shared import load_in_order
from recordmill.transforms.shuffle.spill import Block
from recordmill.transforms.storage import storage

_FLUSH_BYTES = 16 << 20


def shard_paths(spec: Spec, shard: ShardId) -> tuple[str, str | None]:
    """Return the relative path of a shard, and that of its index if it has one."""
    name = container_of(spec.output).shard_name(spec.name, spec.split_names[shard.split], shard.index, shard.count)
    return name, f"index/{name}.idx" if spec.output.index else None


def write_shard(spec: Spec, folder: str, shard: ShardId, blocks: Iterable[tuple[tuple[int, ...], Block]]) -> Shard:
    """Stream a shard and its index into the version's `folder`, and return its entry for the manifest.

    Args:
        spec: The spec.
        folder: The version's folder.
        shard: Which shard it is. This decides the file's name, but not its bytes.
        blocks: Its blocks in any order, each with its `BlockInfo.order`.
    """
    path, index = shard_paths(spec, shard)
    sizes: list[Indices] = [np.zeros(0, np.int64)]
    ordered = [block for _, block in sorted(blocks, key=lambda pair: pair[0])]
    container = container_of(spec.output)
    if container.copies_remote_shards and storage.is_remote(folder):
        _check_disk(path, sum(block.nbytes for block in ordered))
    with storage.open_write(storage.join(folder, path)) as file:
        pieces = container.encode(_load_records(ordered, sizes if index else None))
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


def _check_disk(shard: str, size: int) -> None:
    """Refuse a shard that must be written to a temporary file first, and would not fit there."""
    if size > (free := shutil.disk_usage(tempfile.gettempdir()).free):
        raise RecordmillError(
            f"{shard} has {size / 1e9:.1f} GB of records, and this format is first written to {tempfile.gettempdir()}, "
            f"where {free / 1e9:.1f} GB are free; set `output.shard_size: 1GB`, or give the workers more disk"
        )


def _load_records(blocks: list[Block], sizes: list[Indices] | None) -> Iterator[pa.Array]:
    """Yield each block's framed records, append their sizes to `sizes`, and free the block after use.

    A block is released one turn late, when the caller no longer maps its file. Otherwise the unmapping would free the
    file's pages, and it holds the GIL.
    """
    for index, table in enumerate(load_in_order(blocks)):
        framed = canonical(table[RECORD])
        if sizes is not None:
            sizes.append(np.diff(offsets_of(framed)))
        yield framed
        if index:
            blocks[index - 1].release()
    if blocks:
        blocks[-1].release()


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
