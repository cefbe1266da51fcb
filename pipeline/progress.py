"""A local build shows its progress on standard error: as a bar on a terminal, and as plain lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.runtime.monitor import RECORDS_TO_WRITE, WRITING, Monitor, monitor_of

_SECONDS_BETWEEN_LINES = 10

Show = Callable[[str, float], None]


@contextlib.contextmanager
def show_progress(plan: Plan, build: str, *, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    size = sum(file.size for file in plan.inputs.all_files)
    titles = [plan.analyses[each.makes[0].analysis].activity if each.makes else "Converting" for each in plan.passes]
    monitor, done = monitor_of(build), threading.Event()
    with _bar() if sys.stderr.isatty() else contextlib.nullcontext(_Lines()) as show:

        def watch() -> None:
            show(titles[0], 0)
            while not done.wait(0.2):
                show(*_state(monitor, titles, size))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()


def _state(monitor: Monitor, titles: list[str], size: int) -> tuple[str, float]:
    """Return the latest phase that has begun, and the share of it that is done. `titles` names each pass."""
    progress = monitor.progress
    if progress[WRITING]:
        return "Writing shards", min(progress[WRITING] / max(progress[RECORDS_TO_WRITE], 1), 1)
    number = max((number for number in range(len(titles)) if progress[number]), default=0)
    return titles[number], min(progress[number] / max(size, 1), 1)


@contextlib.contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda phase, share: bar.update(task, description=phase, completed=share, total=1.000001)


class _Lines:
    """Prints a line when a phase begins, and now and then while it lasts."""

    def __init__(self) -> None:
        self._phase, self._time = "", 0.0

    def __call__(self, phase: str, share: float) -> None:
        if phase != self._phase or time.monotonic() - self._time > _SECONDS_BETWEEN_LINES:
            print(f"{phase}: {share:.0%}" if phase == self._phase else f"{phase} ...", file=sys.stderr, flush=True)
            self._phase, self._time = phase, time.monotonic()
