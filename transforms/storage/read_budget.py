"""A process-wide limit on reading, so that `init` ends in seconds. Builds never set one.

Under a read budget an archive shows only its first members, and reading raises `BudgetExceeded` once the budget is
spent. Work is counted in bytes rather than seconds, so the same input always gives the same result.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from recordmill.schemas.errors import InputError

BUDGET_BYTES = 1536 << 20
"""The budget: about five seconds of work. One byte of an uncompressed file costs 1."""
CODEC_COSTS = {"zstd": 1, "gzip": 2, "xz": 4, "bz2": 10}
"""The cost of one decompressed byte, by codec."""
ENTRY_COST = 16 << 10
"""The cost of an entry of a tar or of an npz file."""
LINE_COST = 8
"""The cost of a line of text, even a blank one, on top of the cost of its bytes."""
HEAD_COST, HEAD_MEMBERS = 128 << 20, 10_000
"""Listing an archive stops at this cost or this many members, whichever comes first."""


class BudgetExceeded(InputError):
    """The read budget is spent."""


@dataclass
class ReadBudget:
    """What is left of a budget, and what was read only in part because of it."""

    remaining: float
    archives: dict[str, Any] = field(default_factory=dict)
    """The cache of partly listed archives, which must not mix with the cache of complete ones."""
    heads: dict[str, bytes] = field(default_factory=dict)
    """By path, the content that stands in for a file that is too large to load."""


_active: list[ReadBudget] = []


@contextmanager
def limit_reading() -> Iterator[ReadBudget]:
    """Apply a fresh read budget within the block."""
    _active.append(ReadBudget(BUDGET_BYTES))
    try:
        yield _active[-1]
    finally:
        _active.pop()


def current() -> ReadBudget | None:
    """Return the active budget, if any."""
    return _active[-1] if _active else None


def is_spent() -> bool:
    return bool(_active) and _active[-1].remaining < 0


def spend(cost: float) -> None:
    """Charge work to the active budget, if any, and raise `BudgetExceeded` if that overdraws it."""
    if _active:
        _active[-1].remaining -= cost
        if is_spent():
            raise BudgetExceeded("too much would have to be read")


def check_affordable(cost: float) -> None:
    """Raise `BudgetExceeded` up front if work that will be charged as it goes would overdraw the budget."""
    if _active and cost > _active[-1].remaining:
        spend(cost)


def meter(stream: BinaryIO, codec: str | None = None) -> BinaryIO:
    """Return a stream whose reads are charged to the active budget, if any. `codec` is what decompresses it."""
    return io.BufferedReader(_MeteredStream(stream, CODEC_COSTS.get(codec or "", 1))) if _active else stream


class _MeteredStream(io.RawIOBase):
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
