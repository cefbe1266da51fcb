"""The base class of archives: an index of members that can be opened. Member names never become paths on disk."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, BinaryIO

from recordmill.schemas.base import format_size
from recordmill.schemas.errors import InputError
from recordmill.transforms.storage.plain import READ_AHEAD, FileInfo

MAX_MEMBERS = 5_000_000
MAX_EXPANSION, ALWAYS_ALLOWED_BYTES = 500, 1 << 30
"""An archive may unpack to `MAX_EXPANSION` times its size or to `ALWAYS_ALLOWED_BYTES`, whichever is more."""


@dataclass(frozen=True, slots=True)
class Member:
    size: int
    locator: Any = None
    """What the archive needs to find the content: an offset in a tar, or a `ZipInfo`."""
    problem: str | None = None
    """Why it cannot be read, as text that follows its path in a message."""


class Archive:
    """An opened archive, with its members by name."""

    def __init__(self, file: FileInfo) -> None:
        self.file = file
        self.members: dict[str, Member] = {}
        self.is_fully_listed = True
        """Whether `members` is complete. Under a read budget it may hold only the first ones."""

    def open(self, member: Member) -> BinaryIO:
        raise NotImplementedError

    def can_open(self, member: Member) -> bool:
        """Return whether `open` can reach a member. A streamed archive keeps only the requested ones."""
        return True

    def add(self, name: str, member: Member) -> None:
        """Add a member. A name that occurs twice becomes unreadable."""
        if name in self.members:
            member = Member(member.size, problem="is in the archive twice; pack it again with the copy that is meant")
        self.members[name] = member

    def check_limits(self, count: int, size: int) -> None:
        """Raise an `InputError` if `count` entries or `size` unpacked bytes exceed the limits."""
        if count > MAX_MEMBERS:
            raise InputError(f"{self.file.path} has more members than the limit of {MAX_MEMBERS:,}; unpack it")
        if size > max(ALWAYS_ALLOWED_BYTES, MAX_EXPANSION * self.file.size):
            raise InputError(
                f"{self.file.path} unpacks to at least {format_size(size)}, which is over the limit of "
                f"{MAX_EXPANSION} times its size; if that is meant, unpack it"
            )


def normalize_name(stored: str) -> str:
    """Return a name without the leading `./` or `/` that some archivers keep."""
    return "/".join(part for part in stored.split("/") if part not in ("", "."))


def open_byte_range(read_range: Callable[[int, int], bytes], start: int, size: int, *, remote: bool) -> BinaryIO:
    """Open the `size` bytes from `start` on as a file. `read_range` takes an offset and a size."""
    buffer_size = min(READ_AHEAD if remote else 64 << 10, size + 1)
    return io.BufferedReader(_ByteRange(read_range, start, size), buffer_size)


class _ByteRange(io.RawIOBase):
    def __init__(self, read_range: Callable[[int, int], bytes], start: int, size: int) -> None:
        self._read_range, self._start, self._size, self._offset = read_range, start, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._offset = max(offset + (0, self._offset, self._size)[whence], 0)
        return self._offset

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._offset)
        if size <= 0:
            return 0
        content = self._read_range(self._start + self._offset, size)
        if not content:
            raise OSError("the archive is truncated")
        buffer[: len(content)] = content
        self._offset += len(content)
        return len(content)

    def readall(self) -> bytes:
        pieces = []
        while count := self.readinto(piece := bytearray(max(self._size - self._offset, 0))):
            pieces.append(memoryview(piece)[:count])
        return b"".join(pieces)
