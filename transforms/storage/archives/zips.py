"""Zip archives. Each open member reads its own byte range of the file, so threads share nothing."""

import io
import lzma
import os
import stat
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from recordmill.transforms.storage import plain, read_budget
from recordmill.transforms.storage.archives.archive import Archive, Member, normalize_name, open_byte_range
from recordmill.transforms.storage.plain import FileInfo

_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_ENCRYPTED, _UTF8_NAME = 1, 1 << 11
_LOCAL_HEADER = struct.Struct("<4s22xHH")
"""The signature, and the lengths of the name and of the extra field that lie before the content."""
_DIRECTORY_ENTRY = struct.Struct("<28x3H12x")
"""The lengths of the name, the extra field and the comment that follow."""
_END, _END64 = struct.Struct("<4s8xIIH"), struct.Struct("<4s36xQQ20x")
"""The records after the central directory, which hold its size and offset. The zip64 one, if any, comes first."""
_CHUNK_BYTES = 4 << 20


class ZipArchive(Archive):
    """A zip archive. A member's `locator` is its `ZipInfo`."""

    def __init__(self, file: FileInfo, stream: BinaryIO) -> None:
        super().__init__(file)
        if file.encoded:  # The store serves no ranges of it, and `stream` is a whole copy.
            self._copy = os.dup(stream.fileno())
            weakref.finalize(self, os.close, self._copy)
        with _damage_as_os_error():
            entries = _first_entries(stream) if read_budget.current() else None
            self.is_fully_listed = entries is None
            if entries is None:
                with zipfile.ZipFile(stream) as archive:
                    entries = archive.infolist()
        self.check_limits(len(entries), sum(entry.file_size for entry in entries))
        for entry in entries:
            name = entry.orig_filename.replace("\\", "/")
            if not entry.flag_bits & _UTF8_NAME:
                # Such a name is bytes, as on a disk. macOS and Linux write UTF-8 without saying so.
                name = name.encode("cp437").decode(errors="surrogateescape")
            if not name.endswith("/"):
                self.add(normalize_name(name), Member(entry.file_size, entry, _unreadable_reason(entry)))

    def open(self, member: Member) -> BinaryIO:
        entry = member.locator
        with _damage_as_os_error():
            signature, *lengths = _LOCAL_HEADER.unpack(self._read_range(entry.header_offset, _LOCAL_HEADER.size))
        if signature != b"PK\x03\x04":
            raise OSError("the archive is damaged: the member's header is missing")
        start = entry.header_offset + _LOCAL_HEADER.size + sum(lengths)
        compressed = open_byte_range(
            self._read_range, start, entry.compress_size, remote=plain.is_remote(self.file.path)
        )
        return io.BufferedReader(_MemberStream(zipfile.ZipExtFile(compressed, "r", entry), member.size))

    def _read_range(self, start: int, size: int) -> bytes:
        if self.file.encoded:
            return os.pread(self._copy, size, start)
        return plain.read_range(self.file.path, start, size)


def _first_entries(stream: BinaryIO) -> list[zipfile.ZipInfo] | None:
    """Return the first entries of a long central directory, or None if `zipfile` should parse all of it."""
    start = stream.seek(max(stream.seek(0, io.SEEK_END) - _END64.size - _END.size - (1 << 16), 0))
    tail = stream.read()
    end = tail.rfind(b"PK\x05\x06")
    if end < _END64.size:
        return None
    _, size, offset, _ = _END.unpack_from(tail, end)
    if tail.startswith(b"PK\x06\x06", end - _END64.size):
        end -= _END64.size
        _, size, offset = _END64.unpack_from(tail, end)
    if size > start + end:
        return None
    directory_start = stream.seek(start + end - size)
    directory = bytearray()
    for _ in range(read_budget.HEAD_MEMBERS):
        if len(directory) >= size:
            break
        directory += (header := stream.read(_DIRECTORY_ENTRY.size))
        directory += stream.read(sum(_DIRECTORY_ENTRY.unpack(header)))
    if len(directory) >= size:
        return None
    with zipfile.ZipFile(io.BytesIO(directory + _END.pack(b"PK\x05\x06", len(directory), 0, 0))) as archive:
        entries = archive.infolist()
    for entry in entries:
        entry.header_offset += directory_start - offset  # Other data may precede the archive.
    return entries


def _unreadable_reason(entry: zipfile.ZipInfo) -> str | None:
    if entry.flag_bits & _ENCRYPTED:
        return "is encrypted; unpack the archive"
    if entry.compress_type not in _METHODS:
        return f"is packed by the method {entry.compress_type}, not by deflate, bzip2 or LZMA; unpack the archive"
    if stat.S_ISLNK(entry.external_attr >> 16):
        return "is a link; unpack the archive"
    return None


@contextmanager
def _damage_as_os_error() -> Iterator[None]:
    damage = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, NotImplementedError, ValueError)
    try:
        yield
    except damage as error:
        raise OSError(str(error) or "the data ends too early") from None


class _MemberStream(io.RawIOBase):
    """A member's content, checked against its CRC and size. Seeking back decompresses it again."""

    def __init__(self, stream: zipfile.ZipExtFile, size: int) -> None:
        self._stream, self._size = stream, size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        with _damage_as_os_error():
            return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        with _damage_as_os_error():
            content = self._stream.read(min(len(buffer), _CHUNK_BYTES))
        if not content and self._stream.tell() < self._size:
            raise OSError("the member is shorter than the archive says")
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        with _damage_as_os_error():
            return self._stream.read()
