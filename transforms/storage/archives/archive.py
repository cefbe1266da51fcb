"""An archive is an index of members, each of which can be opened. A member's name never becomes a path on a disk."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.storage.plain import READ_AHEAD, FileInfo

MOST_MEMBERS = 5_000_000
MOST_EXPANSION, ALWAYS_ALLOWED = 500, 1 << 30
"""An archive may unpack to so many times its size, or else to so many bytes."""


@dataclass(frozen=True, slots=True)
class Member:
    size: int
    place: Any = None
    """Where its kind of archive finds the content."""
    problem: str | None = None
    """Why it cannot be read."""


class Archive:
    def __init__(self, file: FileInfo) -> None:
        self.file = file
        self.members: dict[str, Member] = {}
        self.is_whole = True
        """Whether these are all its members. A glance may see only the first."""

    def open(self, member: Member) -> BinaryIO:
        raise NotImplementedError

    def is_at_hand(self, member: Member) -> bool:
        """Return whether `open` can reach a member. A streamed archive keeps only those that were asked for."""
        return True

    def add(self, name: str, member: Member) -> None:
        if name in self.members:
            member = Member(member.size, problem="is in the archive twice; pack it again with the copy that is meant")
        self.members[name] = member

    def check_limits(self, count: int, size: int) -> None:
        """Stop if this many entries, or this many unpacked bytes, are too much."""
        if count > MOST_MEMBERS:
            raise InputError(f"{self.file.path} has more members than the limit of {MOST_MEMBERS:,}; unpack it")
        if size > max(ALWAYS_ALLOWED, MOST_EXPANSION * self.file.size):
            raise InputError(
                f"{self.file.path} unpacks to at least {format_size(size)}, which is over the limit of "
                f"{MOST_EXPANSION} times its size; if that is meant, unpack it"
            )


def member_name(stored: str) -> str:
    """Return a name without the leading `./` or `/` that some archivers keep."""
    return "/".join(part for part in stored.split("/") if part not in ("", "."))


def open_window(read_range: Callable[[int, int], bytes], start: int, size: int, *, remote: bool) -> BinaryIO:
    """Return a file of `size` bytes from `start` on. `read_range` takes an offset and a size."""
    buffer_size = min(READ_AHEAD if remote else 64 << 10, size + 1)
    return io.BufferedReader(_Window(read_range, start, size), buffer_size)


class _Window(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], start: int, size: int) -> None:
        self._read_range, self._start, self._size, self._at = read_range, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._size)[whence], 0)
        return self._at

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._at)
        if size <= 0:
            return 0
        content = self._read_range(self._start + self._at, size)
        if not content:
            raise OSError("the archive is truncated")
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)

    def readall(self) -> bytes:
        pieces = []
        while count := self.readinto(piece := bytearray(max(self._size - self._at, 0))):
            pieces.append(memoryview(piece)[:count])
        return b"".join(pieces)
