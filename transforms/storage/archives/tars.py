"""Tar archives.

An uncompressed tar is read in place. A compressed one can only be streamed, so its wanted members are copied into one
unnamed temporary file, from which any thread can then read them in any order.
"""

import math
import os
import posixpath
import tarfile
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import BinaryIO

from recordmill.schemas.errors import InputError
from recordmill.transforms.storage import plain, read_budget
from recordmill.transforms.storage.archives.archive import Archive, Member, normalize_name, open_byte_range
from recordmill.transforms.storage.plain import FileInfo

_CHUNK_BYTES = 1 << 20
_MAX_LINK_DEPTH = 16


class TarArchive(Archive):
    """A tar archive. A member's `locator` is the offset of its content, or None if that was not copied."""

    def __init__(self, file: FileInfo, stream: BinaryIO, wanted: Callable[[str], bool], *, is_streamed: bool) -> None:
        super().__init__(file)
        self.is_streamed = is_streamed
        if is_streamed:
            self._temporary_file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It lives as long as the archive.
            weakref.finalize(self, self._temporary_file.close)
        try:
            self._scan(_ForwardStream(stream, can_seek=not is_streamed), wanted)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise OSError(str(error)) from None

    def can_open(self, member: Member) -> bool:
        return member.locator is not None or member.problem is not None

    def open(self, member: Member) -> BinaryIO:
        remote = plain.is_remote(self.file.path) and not self.is_streamed
        return open_byte_range(self._read_range, member.locator, member.size, remote=remote)

    def _read_range(self, start: int, size: int) -> bytes:
        if self.is_streamed:
            return os.pread(self._temporary_file.fileno(), size, start)
        return plain.read_range(self.file.path, start, size)

    def _scan(self, stream: "_ForwardStream", wanted: Callable[[str], bool]) -> None:
        links: dict[str, str] = {}
        with tarfile.TarFile(fileobj=stream, encoding="utf-8") as tar:  # type: ignore[arg-type]
            for count, entry in enumerate(iter(tar.next, None), 1):
                tar.members.clear()  # type: ignore[attr-defined]
                self.check_limits(count, tar.offset if self.is_streamed else 0)
                name = normalize_name(entry.name)
                if self._stop_early(entry, count, stream):
                    self._add_links({name: target for name, target in links.items() if target in self.members})
                    return
                if entry.issym():
                    links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.linkname))
                elif entry.islnk():
                    links[name] = normalize_name(entry.linkname)
                elif entry.issparse():
                    self.add(name, Member(entry.size, problem="is stored as a sparse file; unpack the archive"))
                elif entry.isreg() and not self.is_streamed:
                    self.add(name, Member(entry.size, entry.offset_data))
                elif entry.isreg():
                    self.add(name, Member(entry.size, self._copy_content(stream, entry.size) if wanted(name) else None))
        self._check_end(stream)
        self._add_links(links)

    def _stop_early(self, entry: tarfile.TarInfo, count: int, stream: "_ForwardStream") -> bool:
        """Return whether the scan ends early, at an entry whose header has just been read."""
        return False

    def _copy_content(self, stream: "_ForwardStream", size: int) -> int:
        """Append the next `size` bytes of the stream to the temporary file, and return their offset there."""
        start = self._temporary_file.tell()
        while size and (chunk := memoryview(stream.read(min(size, _CHUNK_BYTES)))):
            size -= len(chunk)
            try:
                while chunk:
                    chunk = chunk[self._temporary_file.write(chunk) :]
            except OSError as error:
                raise InputError(
                    f"cannot unpack {self.file.path} in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room for its members"
                ) from None
        return start

    def _check_end(self, stream: "_ForwardStream") -> None:
        """Raise unless the archive has a proper end marker. `tarfile` takes any bad header for the end."""
        if stream.last_read != bytes(tarfile.BLOCKSIZE):
            raise OSError(f"neither a member nor the end is at byte {stream.tell() - len(stream.last_read)}")
        while chunk := stream.read(_CHUNK_BYTES):
            self.check_limits(0, stream.tell())
            if chunk.count(0) != len(chunk):
                raise OSError("more data follows its end, as when archives are joined with `cat`")

    def _add_links(self, links: dict[str, str]) -> None:
        """Add each link as a member with its target's content."""
        for name, target in links.items():
            for _ in range(_MAX_LINK_DEPTH):
                target = links.get(target, target)
            if target != name or name not in self.members:  # tar stores a file that it is given twice as a link.
                broken = Member(0, problem=f"is a link to {target}, which is not a file of the archive")
                self.add(name, self.members.get(target, broken))


class PartialTarArchive(TarArchive):
    """The first members of a tar, under a read budget. The last may be huge, so it is copied on demand."""

    def __init__(self, file: FileInfo, stream: BinaryIO, codec: str | None, *, is_streamed: bool) -> None:
        can_skip_content = not is_streamed and not plain.is_remote(file.path)
        self._scan_limit = (
            math.inf if can_skip_content else read_budget.HEAD_COST // read_budget.CODEC_COSTS.get(codec or "", 1)
        )
        self._unread: _ForwardStream | None = None
        self._lock = threading.Lock()
        super().__init__(
            file, read_budget.meter(stream, codec) if is_streamed else stream, bool, is_streamed=is_streamed
        )

    def _stop_early(self, entry: tarfile.TarInfo, count: int, stream: "_ForwardStream") -> bool:
        read_budget.spend(read_budget.ENTRY_COST)
        if count <= read_budget.HEAD_MEMBERS and entry.offset_data + entry.size <= self._scan_limit:
            return False
        if entry.isreg() and not entry.issparse():
            locator = self._temporary_file.tell() if self.is_streamed else entry.offset_data
            self.add(normalize_name(entry.name), Member(entry.size, locator))
        self.is_fully_listed = False
        self._unread = stream if self.is_streamed else None
        return True

    def _read_range(self, start: int, size: int) -> bytes:
        with self._lock:
            if self._unread and start + size > self._temporary_file.tell():
                # Fail before copying if that would exceed the budget, as a read of a Parquet member's footer may.
                read_budget.check_affordable(start + size - self._temporary_file.tell())
                self._copy_content(self._unread, start + size - self._temporary_file.tell())
        return super()._read_range(start, size)


class _ForwardStream:
    """A file for `tarfile` that seeks by reading ahead if it must, and remembers the last bytes read."""

    def __init__(self, stream: BinaryIO, *, can_seek: bool) -> None:
        self._stream, self._can_seek, self._offset = stream, can_seek, 0
        self.last_read = b""

    def tell(self) -> int:
        return self._offset

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _CHUNK_BYTES:
            raise OSError(f"a header claims to take {size:,} bytes")
        self.last_read = self._stream.read(size)
        self._offset += len(self.last_read)
        return self.last_read

    def seek(self, offset: int) -> None:
        if offset < self._offset - 1:
            raise OSError("a member claims a size below zero")
        if self._can_seek:
            self._offset = self._stream.seek(offset)
        while self._offset < offset and self.read(min(offset - self._offset, _CHUNK_BYTES)):
            pass
