"""A monitor holds what the workers of one process know about a running build."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from recordmill.schemas.errors import RecordmillError

T = TypeVar("T")

WRITING, RECORDS_TO_WRITE = "writing", "records to write"
"""Besides the number of a pass, under which the bytes read are counted, progress has these two keys."""


class Cancelled(RecordmillError):
    """Stops the other workers after one has failed, or after an interrupt."""


class Monitor:
    def __init__(self) -> None:
        self.progress: Counter[int | str] = Counter()
        self.failure: BaseException | None = None
        """The first thing that went wrong."""
        self.has_all_workers = False
        """Whether the whole build runs in this process, as it does on the local runner."""
        self._singletons: dict[Callable[[], Any], Any] = {}
        self._lock = threading.Lock()

    def advance(self, phase: int | str, amount: int) -> None:
        with self._lock:
            self.progress[phase] += amount

    def singleton(self, kind: Callable[[], T]) -> T:
        """Return the one object of a kind that this build's workers share."""
        with self._lock:
            if kind not in self._singletons:
                self._singletons[kind] = kind()
            return self._singletons[kind]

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
