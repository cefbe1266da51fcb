"""A glance bounds the reading that a whole process does, so that `init` ends in seconds. A build never opens one.

While one is open, an archive shows only its first members, and reading stops with `TooMuch` once an allowance is spent.
Work is counted in bytes, not in seconds, so the same input always gives the same result.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from recordmill.schemas.errors import InputError

ALLOWANCE = 1536 << 20
"""This is about five seconds of work. The costs below are in such bytes, of which a plain file takes one for each."""
CODEC_COSTS = {"zstd": 1, "gzip": 2, "xz": 4, "bz2": 10}
ENTRY_COST = 16 << 10
"""The cost of an entry of a tar or of an npz file."""
LINE_COST = 8
"""The cost of a line of text, even of a blank one, beside that of its bytes."""
HEAD_COST, HEAD_MEMBERS = 128 << 20, 10_000
"""The head of an archive ends at whichever of these comes first."""


class TooMuch(InputError):
    """The allowance is spent."""


@dataclass
class Glance:
    left: float
    archives: dict[str, Any] = field(default_factory=dict)
    """The handles of the archives, which are kept apart from those of whole ones."""
    heads: dict[str, bytes] = field(default_factory=dict)
    """By path, the content that stands in for a file which is too large to load."""


_open: list[Glance] = []


@contextmanager
def glancing() -> Iterator[Glance]:
    _open.append(Glance(ALLOWANCE))
    try:
        yield _open[-1]
    finally:
        _open.pop()


def current() -> Glance | None:
    return _open[-1] if _open else None


def is_spent() -> bool:
    return bool(_open) and _open[-1].left < 0


def spend(cost: float) -> None:
    """Count some work, if a glance is open."""
    if _open:
        _open[-1].left -= cost
        if is_spent():
            raise TooMuch("too much would have to be read")


def afford(cost: float) -> None:
    """Stop at once if work that is counted as it goes would spend the allowance."""
    if _open and cost > _open[-1].left:
        spend(cost)


def metered(stream: BinaryIO, codec: str | None = None) -> BinaryIO:
    """Return a stream whose reading is counted, if a glance is open. `codec` is what unpacks it."""
    return io.BufferedReader(_Metered(stream, CODEC_COSTS.get(codec or "", 1))) if _open else stream


class _Metered(io.RawIOBase):
    def __init__(self, stream: BinaryIO, cost: int) -> None:
        self._stream, self._cost = stream, cost

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._stream.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        size = self._stream.readinto(memoryview(buffer)[: 4 << 20])  # type: ignore[attr-defined]
        spend(size * self._cost)
        return size
