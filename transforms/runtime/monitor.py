"""Progress, cancellation and warnings of a running build, shared by the worker threads of one process."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.urls import without_secrets

T = TypeVar("T")

LOGGER = logging.getLogger("recordmill.build")

WRITING, RECORDS_TO_WRITE = "writing", "records to write"
"""Keys of `Monitor.progress`. Its other keys are pass numbers, under which the bytes read are counted."""


class Cancelled(RecordmillError):
    """Raised in the remaining workers after one has failed, or after an interrupt."""


class Monitor:
    """The state of one build in this process."""

    def __init__(self) -> None:
        self.progress: Counter[int | str] = Counter()
        self.failure: BaseException | None = None
        """The first error in any worker."""
        self.has_all_workers = False
        """Whether the whole build runs in this process, as it does on the local runner."""
        self._singletons: dict[Callable[[], Any], Any] = {}
        self._lock = threading.Lock()

    def advance(self, activity: int | str, amount: int) -> None:
        with self._lock:
            self.progress[activity] += amount

    def singleton(self, factory: Callable[[], T]) -> T:
        """Return the object that this build's workers share, calling `factory` to create it on first use."""
        with self._lock:
            if factory not in self._singletons:
                self._singletons[factory] = factory()
            return self._singletons[factory]

    def check(self) -> None:
        """Raise `Cancelled` if the build has failed."""
        if self.failure:
            raise Cancelled("the build was stopped")

    def fail(self, error: BaseException) -> None:
        """Record an error, unless an earlier one is recorded."""
        with self._lock:
            self.failure = self.failure or error


_monitors: dict[str, Monitor] = {}


def get_monitor(build: str) -> Monitor:
    """Return the monitor for a build's id, creating it on first use."""
    return _monitors.get(build) or _monitors.setdefault(build, Monitor())


def drop_monitor(build: str) -> None:
    _monitors.pop(build, None)


def log_warnings(warnings: Iterable[str]) -> None:
    """Log warnings with the secrets in their URLs removed. By default, logging shows them on standard error."""
    for warning in warnings:
        LOGGER.warning("%s", without_secrets(warning))
