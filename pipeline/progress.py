"""Progress of a local build on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from recordmill.transforms.plan.plan import Plan
from recordmill.transforms.runtime.monitor import Monitor, monitor_of

_PHASES = {"counting": "Counting tokens", "reading": "Converting", "writing": "Writing shards"}
_SECONDS_BETWEEN_LINES = 10

Show = Callable[[str, float], None]


@contextlib.contextmanager
def show_progress(plan: Plan, build: str, *, enabled: bool) -> Iterator[None]:
    if not enabled:
        yield
        return
    size = sum(file.size for file in plan.inputs.all_files)
    first = "counting" if plan.counting.steps else "reading"
    monitor, done = monitor_of(build), threading.Event()
    with _bar() if sys.stderr.isatty() else contextlib.nullcontext(_Lines()) as show:

        def watch() -> None:
            show(_PHASES[first], 0)
            while not done.wait(0.2):
                show(*_state(monitor, first, size))

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            done.set()
            watcher.join()


def _state(monitor: Monitor, first: str, size: int) -> tuple[str, float]:
    """The latest phase that has begun, and the share of it that is done."""
    progress = monitor.progress
    phase = next((phase for phase in reversed(_PHASES) if progress[phase]), first)
    return _PHASES[phase], min(progress[phase] / max(progress["writing total"] if phase == "writing" else size, 1), 1)


@contextlib.contextmanager
def _bar() -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda phase, share: bar.update(task, description=phase, completed=share, total=1.000001)


class _Lines:
    """A line when a phase begins, and now and then while it lasts."""

    def __init__(self) -> None:
        self._phase, self._time = "", 0.0

    def __call__(self, phase: str, share: float) -> None:
        if phase != self._phase or time.monotonic() - self._time > _SECONDS_BETWEEN_LINES:
            print(f"{phase}: {share:.0%}" if phase == self._phase else f"{phase} ...", file=sys.stderr, flush=True)
            self._phase, self._time = phase, time.monotonic()
