"""A container names, writes and reads shards.

Inside a build, records always have TFRecord's framing, so their order and their shards do not depend on the container.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.schemas.manifest import Shard
from recordmill.transforms.records.decode.frames import BLOCK_BYTES, Frames

Piece = NDArray[np.uint8]
PIECE_BYTES = 1 << 20
"""A piece of this size stays in the cache between its checksum and its write."""


class OpenShard(Protocol):
    holds_a_file: bool

    def payload(self, number: int) -> bytes:
        """Return the record of this number, which counts from 0. Any thread may call this."""


@dataclass(frozen=True)
class Container(ABC):
    compression: str

    file_format: ClassVar[str]
    """What the shards' names and TensorFlow Datasets call it."""
    format_version: ClassVar[int]
    """The earliest format version whose readers know it."""
    extra: ClassVar[str | None] = None
    """The extra that it needs."""
    copies_remote_shards: ClassVar[bool] = False

    def shard_name(self, dataset: str, split: str, index: int, count: int) -> str:
        return f"{dataset}-{split}.{self.file_format}-{index:05}-of-{count:05}"

    @abstractmethod
    def encode(self, blocks: Iterable[pa.Array]) -> Iterator[Piece]:
        """Take arrays of framed records, and yield the bytes of a file, which depend on the records alone."""

    @abstractmethod
    def read(
        self, folder: str, shard: Shard, start: int = 0, *, checked: bool = True, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[Frames]:
        """Yield a shard's records in batches. Those before `start` may be left out. Damage raises `InputError`.

        With `checked`, the file's size and checksums must also be those in the manifest.
        """

    @abstractmethod
    def first_payloads(self, folder: str, shard: Shard, most_bytes: int) -> Iterator[bytes]:
        """Yield the first records that fit in `most_bytes`, without a kernel that a build would have to compile."""

    @abstractmethod
    def open(self, folder: str, shard: Shard, copies: Callable[[], str]) -> OpenShard:
        """Open a shard for reading in any order. A copy that this needs is kept in the folder that `copies` gives."""
