"""Check that a file is the shard that the manifest describes.

The records' own checksums cannot show that: they are also valid in a copy of another shard, or of another version.
"""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from recordmill.schemas.errors import InputError
from recordmill.schemas.manifest import HEAD_BYTES, Shard
from recordmill.transforms.kernels.crc import crc32c
from recordmill.transforms.kernels.spans import as_bytes
from recordmill.transforms.storage import storage

MAX_FULL_CHECK_BYTES = 256 << 20
"""Up to this many bytes on a local disk are quick enough to check in full before the first record is returned."""


class CheckedShard(io.RawIOBase):
    """A reader that checks a shard's size and head on opening, and its whole checksum on reading the last bytes."""

    def __init__(self, file: BinaryIO, path: str, shard: Shard) -> None:
        self._file, self._path, self._shard = file, path, shard
        self._size = self._crc = 0
        size = file.seek(0, os.SEEK_END)
        if size != shard.bytes:
            raise self._mismatch(f"it has {size:,} bytes instead of {shard.bytes:,}")
        file.seek(0)
        if shard.head_crc32c:
            self._compare(crc32c(as_bytes(file.read(HEAD_BYTES)), 0), shard.head_crc32c)
            file.seek(0)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = self._file.readinto(buffer)  # type: ignore[attr-defined]
        self._size += count
        self._crc = crc32c(as_bytes(buffer)[:count], self._crc)
        if self._size >= self._shard.bytes:
            self._compare(self._crc, self._shard.crc32c)
        return count

    def _compare(self, crc: int, expected: str) -> None:
        if f"{crc:08x}" != expected:
            raise self._mismatch("its checksum differs")

    def _mismatch(self, detail: str) -> InputError:
        return InputError(
            f"{self._path} is not the shard that the manifest describes: {detail}. "
            "It is damaged or was replaced; `recordmill verify` checks every file."
        )


def check_shard(version_folder: str, shard: Shard, *, whole: bool) -> None:
    """Check a shard that another program will read. Without `whole`, only its size and its head are checked."""
    path = storage.join(version_folder, shard.path)
    with explain_read_errors(path), storage.open_read(path) as file:
        checked = CheckedShard(file, path, shard)
        while whole and checked.read(1 << 20):
            pass


def check_count(path: str, records: int, shard: Shard) -> None:
    """Raise `InputError` unless the manifest counts this many `records` in the shard."""
    if records != shard.records:
        raise InputError(f"{path}: found {records:,} records, but the manifest counts {shard.records:,}")


@contextmanager
def explain_read_errors(path: str) -> Iterator[None]:
    """Turn a failure to read a file into an `InputError` that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
