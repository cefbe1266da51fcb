"""The local runner is Beam's batch engine on threads of this process. It downloads nothing and opens no port."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from recordmill.pipeline.runners.patches import quiet_beam, without_overheads
from recordmill.transforms.beam.translation import RunProgram
from recordmill.transforms.dataset.attempt import one_line_error
from recordmill.transforms.engine.phases import Program
from recordmill.transforms.runtime import interrupts
from recordmill.transforms.runtime.monitor import Monitor, forget, monitor_of
from recordmill.transforms.runtime.offload import helper_processes
from recordmill.transforms.text.known_cuts import remembering_cuts


def run_locally(program: Program, build: str, workers: int, beam_args: Sequence[str] = ()) -> None:
    """Run the program of the build named `build`. If it fails, no worker is still writing when the error is raised."""
    monitor = monitor_of(build)
    monitor.has_all_workers = True
    try:
        # Beam runs on another thread, so that Ctrl-C strikes this wait and never the middle of Beam's code.
        with ThreadPoolExecutor(1) as pool:
            try:
                interrupts.check()
                pool.submit(_run, program, monitor, workers, beam_args).result()
            except BaseException as error:
                monitor.fail(error)
    finally:
        forget(build)
    if monitor.failure:
        raise monitor.failure


def _run(program: Program, monitor: Monitor, workers: int, beam_args: Sequence[str]) -> None:
    options = _Options(
        list(beam_args),
        direct_running_mode="in_memory",
        direct_num_workers=workers,
        save_main_session=False,
        pipeline_type_check=False,
        disable_beartype=True,
    )
    runner = _WatchedRunner(monitor)
    helpers = helper_processes() if workers > 1 else contextlib.nullcontext()
    with quiet_beam(), without_overheads(), helpers, remembering_cuts():
        pipeline = beam.Pipeline(runner, options)
        pipeline | RunProgram(program)
        try:
            pipeline.run().wait_until_finish()
        except BaseException as error:
            monitor.fail(one_line_error(error))
            runner.wait_for_workers()


class _Options(PipelineOptions):
    """Beam builds an argument parser for each of the hundreds of views that it takes. Views share their values."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views or views[cls]._all_options is not self._all_options:
            views[cls] = super().view_as(cls)
        return views[cls]


class _WatchedRunner(FnApiRunner):
    """Beam lets the other workers run on after one has failed. This tells them at once, and can wait for them."""

    runs_on_threads = True
    """The translation knows this runner by this attribute."""

    def __init__(self, monitor: Monitor) -> None:
        super().__init__()
        self._monitor = monitor
        self._busy: dict[Any, threading.Lock] = {}

    def wait_for_workers(self) -> None:
        for lock in self._busy.values():
            with lock:
                pass

    def _get_bundle_manager(self, bundle_context_manager: Any) -> Any:
        for handler in bundle_context_manager.worker_handlers:
            if handler not in self._busy:
                self._busy[handler] = threading.Lock()
                handler.push = self._watched(handler.push, self._busy[handler])
        return super()._get_bundle_manager(bundle_context_manager)

    def _watched(self, push: Callable[[Any], Any], busy: threading.Lock) -> Callable[[Any], Any]:
        def watched(request: Any) -> Any:
            with busy:
                try:
                    self._monitor.check()
                    return push(request)
                except BaseException as error:
                    # Raising the error again elsewhere may replace its chain of causes, so that is read now.
                    self._monitor.fail(one_line_error(error))
                    raise

        return watched
