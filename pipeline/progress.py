"""A local build's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.runtime.monitor import RECORDS_TO_WRITE, WRITING, Monitor, get_monitor

_SECONDS_BETWEEN_LINES = 10

Show = Callable[[str, float], None]
"""A function that displays a phase's title and the share of it that is done."""


@contextlib.contextmanager
def show_progress(plan: Plan, build: str, *, enabled: bool) -> Iterator[None]:
    """Display the progress of the build whose version is named `build`, from a thread, while the block runs."""
    if not enabled:
        yield
        return
    size = sum(file.size for file in plan.inputs.all_files)
    titles = [plan.analyses[each.makes[0].analysis].activity if each.makes else "Converting" for each in plan.passes]
    monitor, done = get_monitor(build), threading.Event()
    with _progress_bar() if sys.stderr.isatty() else contextlib.nullcontext(_ProgressLines()) as show:

        def watch() -> None:
            show(titles[0], 0)
            while not done.wait(0.2):
                show(*_current_phase(monitor, titles, size))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()


def _current_phase(monitor: Monitor, titles: list[str], size: int) -> tuple[str, float]:
    """Return the title of the latest phase to start, and the share of it that is done. `titles` names each pass."""
    progress = monitor.progress
    if progress[WRITING]:
        return "Writing shards", min(progress[WRITING] / max(progress[RECORDS_TO_WRITE], 1), 1)
    number = max((number for number in range(len(titles)) if progress[number]), default=0)
    return titles[number], min(progress[number] / max(size, 1), 1)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda phase, share: bar.update(task, description=phase, completed=share, total=1.000001)


class _ProgressLines:
    """A display that prints a line when a phase starts, and every few seconds while it runs."""

    def __init__(self) -> None:
        self._phase, self._time = "", 0.0

    def __call__(self, phase: str, share: float) -> None:
        if phase != self._phase or time.monotonic() - self._time > _SECONDS_BETWEEN_LINES:
            print(f"{phase}: {share:.0%}" if phase == self._phase else f"{phase} ...", file=sys.stderr, flush=True)
            self._phase, self._time = phase, time.monotonic()
