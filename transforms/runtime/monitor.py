"""What the workers of one process know about a running build. On the local runner that is the whole build."""

import threading
from collections import Counter
from collections.abc import Hashable

from recordmill.schemas.errors import RecordmillError

_REJECTS_TO_COLLECT = 10_000
"""A build that is sure to fail reads on until it has this many rejects to show."""


class Cancelled(RecordmillError):
    """Stops the other workers after one has failed, or after an interrupt."""


class Monitor:
    def __init__(self) -> None:
        self.progress: Counter[str] = Counter()
        """Work done by phase, and for a phase that learns its own size, that under "PHASE total"."""
        self.failure: BaseException | None = None
        """The first thing that went wrong."""
        self._rejected: set[Hashable] = set()
        self._rejected_rows = 0
        self._lock = threading.Lock()

    def advance(self, phase: str, amount: int) -> None:
        with self._lock:
            self.progress[phase] += amount

    def note_rejects(self, key: Hashable, rows: int) -> None:
        """Count rejected rows once, however often their bundle runs."""
        with self._lock:
            if key not in self._rejected:
                self._rejected.add(key)
                self._rejected_rows += rows

    def sure_to_fail(self, max_rejected: int | str) -> bool:
        return isinstance(max_rejected, int) and self._rejected_rows > max(max_rejected, _REJECTS_TO_COLLECT)

    def check(self) -> None:
        if self.failure:
            raise Cancelled("the build was stopped")

    def fail(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error


_monitors: dict[str, Monitor] = {}


def monitor_of(build: str) -> Monitor:
    return _monitors.get(build) or _monitors.setdefault(build, Monitor())


def forget(build: str) -> None:
    _monitors.pop(build, None)
