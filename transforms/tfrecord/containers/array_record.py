"""An ArrayRecord file has a checksummed chunk for each record, and ends with their index.

Its library takes only local paths, and only `bytes`. So a shard is written to a temporary file first, and a remote one
is read from a copy.
"""

import contextlib
import os
import shutil
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import Shard
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.storage import storage
from recordmill.transforms.tfrecord.containers.container import PIECE_BYTES, Container, OpenShard, Piece
from recordmill.transforms.tfrecord.decode.frames import BLOCK_BYTES, Frames
from recordmill.transforms.tfrecord.decode.identity import CheckedShard, check_count, check_shard, reading

_CODECS = {"none": "uncompressed", "zstd": "zstd:3"}
_IN_ORDER = {"options": "readahead_buffer_size:1M,max_parallelism:0"}
_IN_ANY_ORDER = {"options": "readahead_buffer_size:0,max_parallelism:0", "file_reader_buffer_size": 4 << 10}
_WRITTEN_AT_ONCE = 4096
_READ_AT_ONCE = 256
"""Sizes are not known before a read, so few records are asked for, in case large ones follow small ones."""
_COPIED_FOR_A_LOOK = 1 << 30
"""A larger remote shard is not fetched only to show its first records."""


class ArrayRecord(Container):
    file_format = "array_record"
    format_version = 2
    extra = "arrayrecord"

    def encode(self, blocks: Iterable[pa.Array]) -> Iterator[Piece]:
        with tempfile.NamedTemporaryFile(prefix="recordmill-") as file:
            self._write(blocks, file.name)
            while piece := file.read(PIECE_BYTES):
                yield as_bytes(piece)

    def _write(self, blocks: Iterable[pa.Array], path: str) -> None:
        # Grain needs groups of one. The options are stored in the file, so none may follow the machine.
        options = f"group_size:1,{_CODECS[self.compression]},max_parallelism:1"
        writer = _library().ArrayRecordWriter(os.fsencode(path), options)
        try:
            for framed in blocks:
                for start in range(0, len(framed), _WRITTEN_AT_ONCE):
                    for payload in pc.binary_slice(framed.slice(start, _WRITTEN_AT_ONCE), 12, -4).to_pylist():
                        writer.write(payload)
            writer.close()
        except RuntimeError as error:
            raise OSError(f"cannot write the temporary file {path}: {error}") from None

    def read(
        self, folder: str, shard: Shard, start: int = 0, *, checked: bool = True, block_bytes: int = BLOCK_BYTES
    ) -> Iterator[Frames]:
        file = _open_in_order(folder, shard, checked=checked)
        for first, payloads in file.batches(start, block_bytes):
            if checked and first + len(payloads) == shard.records and not storage.is_remote(folder):
                check_shard(folder, shard, whole=True)
            yield Frames.of(payloads, first)

    def first_payloads(self, folder: str, shard: Shard, most_bytes: int) -> Iterator[bytes]:
        if storage.is_remote(folder) and shard.bytes > _COPIED_FOR_A_LOOK:
            return
        for _, [payload] in _open_in_order(folder, shard, checked=False).batches(0, 0):
            most_bytes -= len(payload)
            if most_bytes < 0:
                return
            yield payload

    def open(self, folder: str, shard: Shard, copies: str) -> OpenShard:
        path = storage.join(folder, shard.path)
        if not storage.is_remote(folder):
            check_shard(folder, shard, whole=False)
            return _File(path, path, shard, _IN_ANY_ORDER)
        copy = os.path.join(copies, shard.path, "copy")
        with storage.locked(os.path.dirname(copy)):  # Of a loader's workers, one fetches and the others wait.
            if not os.path.exists(copy):
                with storage.open_write(copy) as file:
                    _fetch(path, shard, file)
        return _File(path, copy, shard, _IN_ANY_ORDER)


class _File:
    """This is an open shard, which closes with its last reference. Errors name `path`, and `local` is what is read."""

    def __init__(self, path: str, local: str, shard: Shard, options: dict[str, Any]) -> None:
        self._path, self._records, self._lock = path, shard.records, threading.Lock()
        self._reader = _library().ArrayRecordReader(os.fsencode(local), **options)
        if not self._reader.ok():
            try:
                self._reader.close()  # Only this tells the cause.
            except RuntimeError as error:
                raise InputError(f"{path}: the file is damaged or is not an ArrayRecord file ({error})") from None
        check_count(path, self._reader.num_records(), shard)

    def payloads(self, numbers: Sequence[int]) -> list[bytes]:
        with self._lock:
            with contextlib.suppress(RuntimeError):
                return self._reader.read(numbers)
            return [self._payload(number) for number in numbers]

    def batches(self, start: int, block_bytes: int) -> Iterator[tuple[int, list[bytes]]]:
        """Yield lists of records of about `block_bytes`, each with the number of its first."""
        held: list[bytes] = []
        size, count = 0, 1
        while (at := start + len(held)) < self._records:
            payloads = self.payloads(range(at, min(at + count, self._records)))
            added = sum(map(len, payloads)) + len(payloads)
            held += payloads
            size += added
            count = max(1, min(2 * count, _READ_AT_ONCE, block_bytes * len(payloads) // added))
            if size >= block_bytes or start + len(held) == self._records:
                yield start, held
                start, held, size = start + len(held), [], 0

    def _payload(self, number: int) -> bytes:
        try:
            return self._reader.read([number])[0]
        except RuntimeError as error:
            raise InputError(f"{self._path}: record {number + 1}: the record is damaged ({error})") from None


def _library() -> Any:
    require_extra("arrayrecord", "an ArrayRecord dataset")
    from array_record.python import array_record_module

    return array_record_module


def _open_in_order(folder: str, shard: Shard, *, checked: bool) -> _File:
    path = storage.join(folder, shard.path)
    if not storage.is_remote(folder):
        if checked:
            check_shard(folder, shard, whole=False)
        with reading(path):
            os.stat(path)  # The library would call a missing file damaged.
        return _File(path, path, shard, _IN_ORDER)
    _library()
    # The open reader outlives the copy's name, so a reader that is killed leaves nothing behind.
    with tempfile.NamedTemporaryFile(prefix="recordmill-") as copy:
        _fetch(path, shard if checked else None, copy)
        copy.flush()
        return _File(path, copy.name, shard, _IN_ORDER)


def _fetch(url: str, expected: Shard | None, copy: IO[bytes]) -> None:
    with reading(url), storage.open_read(url) as file:
        shutil.copyfileobj(CheckedShard(file, url, expected) if expected else file, copy, PIECE_BYTES)
