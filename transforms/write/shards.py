"""One shard is written here, with its checksum and index."""

import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.manifest import HEAD_BYTES, Shard
from recordmill.schemas.spec import Spec
from recordmill.transforms.dataset.flushing import start_flush
from recordmill.transforms.exchange.spool import Block, scratch_spool
from recordmill.transforms.kernels.arrays import Indices, canonical, data_of, joined_bytes, offsets_from, offsets_of
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.storage import storage
from recordmill.transforms.write.order import RECORD
from recordmill.transforms.write.sharding import ShardId

_PIECE, _FLUSHED_PIECE = 1 << 20, 16 << 20
_GZIP_LEVEL = 2
"""Several times as fast as zlib's default, for files about a tenth larger."""


def write_shard(spec: Spec, folder: str, shard: ShardId, blocks: Iterable[tuple[tuple[int, ...], Block]]) -> Shard:
    """Write the blocks, each with its order, in that order."""
    gzip = spec.output.compression == "gzip"
    name = f"{spec.name}-{spec.split_names[shard.split]}.tfrecord-{shard.index:05}-of-{shard.count:05}"
    path, index = f"{name}.gz" if gzip else name, f"index/{name}.idx" if spec.output.index else None
    sizes: list[Indices] = [np.zeros(0, np.int64)]
    with scratch_spool() as spool, storage.open_write(storage.join(folder, path)) as file:
        ordered = [block for _, block in sorted(((o, spool.park(b)) for o, b in blocks), key=lambda pair: pair[0])]
        pieces = _pieces(ordered, sizes if index else None)
        size, crc, head_crc = _write(_compressed(pieces) if gzip else pieces, file, local=not storage.is_remote(folder))
    if index:
        lengths = np.concatenate(sizes)
        lines = joined_bytes(pa.array(offsets_from(lengths)[:-1]), " ", pa.array(lengths), "\n")
        storage.write_bytes(storage.join(folder, index), lines)
    return Shard(
        path=path,
        records=sum(map(len, ordered)),
        bytes=size,
        crc32c=f"{crc:08x}",
        index=index,
        head_crc32c=f"{head_crc:08x}",
    )


def _pieces(blocks: list[Block], sizes: list[Indices] | None) -> Iterator[NDArray[np.uint8]]:
    """Yield the records' bytes, in pieces that stay in the cache between checksum and write."""
    for block in blocks:
        framed = canonical(block.load()[RECORD])
        offsets = offsets_of(framed)
        if sizes is not None:
            sizes.append(np.diff(offsets))
        data = data_of(framed)[offsets[0] : offsets[-1]]
        for start in range(0, len(data), _PIECE):
            yield data[start : start + _PIECE]
        block.release()


def _compressed(pieces: Iterable[NDArray[np.uint8]]) -> Iterator[NDArray[np.uint8]]:
    """Yield one gzip stream, with no time in its header. It is fed equal pieces, so that batching cannot change it."""
    compressor, held = zlib.compressobj(_GZIP_LEVEL, wbits=31), bytearray()
    for piece in pieces:
        held += piece.data
        if len(held) >= _PIECE:
            yield as_bytes(compressor.compress(held[:_PIECE]))
            del held[:_PIECE]
    yield as_bytes(compressor.compress(held) + compressor.flush())


def _write(pieces: Iterable[NDArray[np.uint8]], file: BinaryIO, *, local: bool) -> tuple[int, int, int]:
    """Return the file's size, its checksum, and the checksum of its head."""
    size = crc = head_crc = flushed = 0
    for piece in pieces:
        crc = crc32c(piece, crc)
        if size < HEAD_BYTES:
            head_crc = crc32c(piece[: HEAD_BYTES - size], head_crc)
        file.write(piece.data)
        size += len(piece)
        if local and size - flushed >= _FLUSHED_PIECE:
            start_flush(file, flushed, size)
            flushed = size
    return size, crc, head_crc
