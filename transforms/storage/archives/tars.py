"""This module reads tar archives.

A plain one is read in place. A compressed one can only be streamed, so its wanted members are copied on the way into
one temporary file without a name, from which any thread can then read them in any order.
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
from recordmill.transforms.storage import glance, plain
from recordmill.transforms.storage.archives.archive import Archive, Member, member_name, open_window
from recordmill.transforms.storage.plain import FileInfo

_PIECE_BYTES = 1 << 20
_LONGEST_CHAIN = 16


class TarArchive(Archive):
    """A member's place is the offset of its content, or None if it was not kept."""

    def __init__(self, file: FileInfo, stream: BinaryIO, wanted: Callable[[str], bool], *, is_streamed: bool) -> None:
        super().__init__(file)
        self.is_streamed = is_streamed
        if is_streamed:
            self._kept = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  It lives as long as the archive.
            weakref.finalize(self, self._kept.close)
        try:
            self._scan(_Forward(stream, can_seek=not is_streamed), wanted)
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise OSError(str(error)) from None

    def is_at_hand(self, member: Member) -> bool:
        return member.place is not None or member.problem is not None

    def open(self, member: Member) -> BinaryIO:
        remote = plain.is_remote(self.file.path) and not self.is_streamed
        return open_window(self._read_range, member.place, member.size, remote=remote)

    def _read_range(self, start: int, size: int) -> bytes:
        if self.is_streamed:
            return os.pread(self._kept.fileno(), size, start)
        return plain.read_range(self.file.path, start, size)

    def _scan(self, stream: "_Forward", wanted: Callable[[str], bool]) -> None:
        links: dict[str, str] = {}
        with tarfile.TarFile(fileobj=stream, encoding="utf-8") as tar:  # type: ignore[arg-type]
            for count, entry in enumerate(iter(tar.next, None), 1):
                tar.members.clear()  # type: ignore[attr-defined]
                self.check_limits(count, tar.offset if self.is_streamed else 0)
                name = member_name(entry.name)
                if self._ends_at(entry, count, stream):
                    self._add_links({name: target for name, target in links.items() if target in self.members})
                    return
                if entry.issym():
                    links[name] = posixpath.normpath(posixpath.join(posixpath.dirname(name), entry.linkname))
                elif entry.islnk():
                    links[name] = member_name(entry.linkname)
                elif entry.issparse():
                    self.add(name, Member(entry.size, problem="is stored as a sparse file; unpack the archive"))
                elif entry.isreg() and not self.is_streamed:
                    self.add(name, Member(entry.size, entry.offset_data))
                elif entry.isreg():
                    self.add(name, Member(entry.size, self._keep(stream, entry.size) if wanted(name) else None))
        self._check_end(stream)
        self._add_links(links)

    def _ends_at(self, entry: tarfile.TarInfo, count: int, stream: "_Forward") -> bool:
        """Return whether the scan ends early, at an entry whose header has just been read."""
        return False

    def _keep(self, stream: "_Forward", size: int) -> int:
        start = self._kept.tell()
        while size and (piece := memoryview(stream.read(min(size, _PIECE_BYTES)))):
            size -= len(piece)
            try:
                while piece:
                    piece = piece[self._kept.write(piece) :]
            except OSError as error:
                raise InputError(
                    f"cannot unpack {self.file.path} in {tempfile.gettempdir()}: {error.strerror}; "
                    "set TMPDIR to a folder with room for its members"
                ) from None
        return start

    def _check_end(self, stream: "_Forward") -> None:
        """Stop unless the archive ends as it should. `tarfile` takes any bad header for the end."""
        if stream.last != bytes(tarfile.BLOCKSIZE):
            raise OSError(f"neither a member nor the end is at byte {stream.tell() - len(stream.last)}")
        while piece := stream.read(_PIECE_BYTES):
            self.check_limits(0, stream.tell())
            if piece.count(0) != len(piece):
                raise OSError("more data follows its end, as when archives are joined with `cat`")

    def _add_links(self, links: dict[str, str]) -> None:
        for name, target in links.items():
            for _ in range(_LONGEST_CHAIN):
                target = links.get(target, target)
            if target != name or name not in self.members:  # tar stores a file that it is given twice as a link.
                broken = Member(0, problem=f"is a link to {target}, which is not a file of the archive")
                self.add(name, self.members.get(target, broken))


class TarHead(TarArchive):
    """This has a tar's first members, for a glance. The last may be huge, so it is copied only as it is read."""

    def __init__(self, file: FileInfo, stream: BinaryIO, codec: str | None, *, is_streamed: bool) -> None:
        is_skipped = not is_streamed and not plain.is_remote(file.path)
        self._reach = math.inf if is_skipped else glance.HEAD_COST // glance.CODEC_COSTS.get(codec or "", 1)
        self._rest: _Forward | None = None
        self._lock = threading.Lock()
        super().__init__(file, glance.metered(stream, codec) if is_streamed else stream, bool, is_streamed=is_streamed)

    def _ends_at(self, entry: tarfile.TarInfo, count: int, stream: "_Forward") -> bool:
        glance.spend(glance.ENTRY_COST)
        if count <= glance.HEAD_MEMBERS and entry.offset_data + entry.size <= self._reach:
            return False
        if entry.isreg() and not entry.issparse():
            place = self._kept.tell() if self.is_streamed else entry.offset_data
            self.add(member_name(entry.name), Member(entry.size, place))
        self.is_whole, self._rest = False, stream if self.is_streamed else None
        return True

    def _read_range(self, start: int, size: int) -> bytes:
        with self._lock:
            if self._rest and start + size > self._kept.tell():
                # What cannot be afforded is not begun, as when a Parquet member's footer is asked for.
                glance.afford(start + size - self._kept.tell())
                self._keep(self._rest, start + size - self._kept.tell())
        return super()._read_range(start, size)


class _Forward:
    """This gives `tarfile` a file that seeks by reading on if it must, and remembers what was read last."""

    def __init__(self, stream: BinaryIO, *, can_seek: bool) -> None:
        self._stream, self._can_seek, self._at = stream, can_seek, 0
        self.last = b""

    def tell(self) -> int:
        return self._at

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _PIECE_BYTES:
            raise OSError(f"a header claims to take {size:,} bytes")
        self.last = self._stream.read(size)
        self._at += len(self.last)
        return self.last

    def seek(self, offset: int) -> None:
        if offset < self._at - 1:
            raise OSError("a member claims a size below zero")
        if self._can_seek:
            self._at = self._stream.seek(offset)
        while self._at < offset and self.read(min(offset - self._at, _PIECE_BYTES)):
            pass
