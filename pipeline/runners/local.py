"""The local runner: Beam's batch engine on threads of this process. It downloads nothing and opens no port.

Beam would raise one worker's error while the others run on. So no error of a task reaches Beam: it is recorded in the
build's monitor, and every task does nothing from then on. The last bundle to finish ends the pipeline, and
`run_locally` then raises the error.
"""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import apache_beam as beam

from recordmill.pipeline.runners.startup import options_class, shared_by_threads, skip_beam_overheads
from recordmill.transforms.beam.staging import LocalRunner
from recordmill.transforms.beam.translation import RunProgram
from recordmill.transforms.dataset.attempt import one_line_error
from recordmill.transforms.engine.phases import Channel, Output, Program, Task
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.runtime.monitor import Cancelled, Monitor, drop_monitor, get_monitor
from recordmill.transforms.runtime.offload import helper_processes
from recordmill.transforms.text.chinese import cache_jieba_boundaries

T = TypeVar("T")


def run_locally(program: Program, build: str, workers: int, beam_args: Sequence[str] = ()) -> None:
    """Run a program to its end. If it fails, no worker is still writing when the error is raised.

    Args:
        build: The name of the build's monitor, which is its version.
        workers: The number of threads.
        beam_args: Beam's flags, without `--runner`.
    """
    monitor = get_monitor(build)
    monitor.has_all_workers = True
    try:
        # Beam runs on another thread, so that Ctrl-C interrupts this wait and never Beam's code.
        with ThreadPoolExecutor(1) as pool:
            try:
                interrupts.check()
                pool.submit(_run_pipeline, program, monitor, workers, beam_args).result()
            except BaseException as error:
                monitor.fail(error)
    finally:
        drop_monitor(build)
    if monitor.failure:
        raise monitor.failure


@shared_by_threads
@contextlib.contextmanager
def quiet_beam() -> Iterator[None]:
    """Silence Beam's logging inside the block."""
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _run_pipeline(program: Program, monitor: Monitor, workers: int, beam_args: Sequence[str]) -> None:
    options = options_class()(
        list(beam_args),
        direct_running_mode="in_memory",
        direct_num_workers=workers,
        save_main_session=False,
        pipeline_type_check=False,
        disable_beartype=True,
    )
    guard = _Guard(monitor)
    phases = [replace(phase, task=_GuardedTask(phase.task, guard)) for phase in program.phases]
    helpers = helper_processes() if workers > 1 else contextlib.nullcontext()
    with quiet_beam(), skip_beam_overheads(), helpers, cache_jieba_boundaries():
        pipeline = beam.Pipeline(LocalRunner(), options)
        pipeline | RunProgram(replace(program, phases=phases))
        try:
            pipeline.run().wait_until_finish()
        except BaseException as error:  # The guard ended the pipeline, or Beam's own code failed.
            monitor.fail(one_line_error(error))
            guard.wait_until_idle()


class _Guard:
    """The gate through which all the workers call their tasks. It closes when the build fails."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._calls = self._open_bundles = 0
        self._has_aborted = False
        self._changed = threading.Condition()

    def call(self, function: Callable[..., T], *arguments: Any) -> T | None:
        """Call a function and record any error as the build's failure. Return None if the build has failed."""
        with self._changed:
            self._calls += 1
        try:
            return None if self._monitor.failure else function(*arguments)
        except BaseException as error:
            self._monitor.fail(one_line_error(error))
            return None
        finally:
            with self._changed:
                self._calls -= 1
                self._changed.notify_all()

    def outputs(self, method: Callable[..., Iterable[Output]], *arguments: Any) -> Iterator[Output]:
        """Yield the outputs of a task's method until the build fails."""
        outputs = self.call(lambda: iter(method(*arguments)))
        while outputs is not None and (output := self.call(next, outputs, None)) is not None:
            yield output

    def open_bundle(self) -> None:
        with self._changed:
            self._open_bundles += 1

    def close_bundle(self) -> None:
        """After a failure, raise in the last open bundle, so that Beam does not run all the remaining stages empty."""
        with self._changed:
            self._open_bundles -= 1
            if self._monitor.failure and not (self._open_bundles or self._has_aborted):
                self._has_aborted = True
                raise Cancelled("the build was stopped")

    def wait_until_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._calls)


@dataclass
class _GuardedTask(Task):
    """A task that runs another through a `_Guard`."""

    task: Task
    guard: _Guard

    @property
    def writes(self) -> Sequence[Channel]:
        return self.task.writes

    def start(self, *sides: list[Any]) -> None:
        self.guard.open_bundle()
        self.task = self.guard.call(self.task.start_copy, sides) or self.task

    def process(self, element: Any) -> Iterable[Output]:
        return self.guard.outputs(self.task.process, element)

    def finish(self) -> Iterable[Output]:
        yield from self.guard.outputs(self.task.finish)
        self.guard.close_bundle()
