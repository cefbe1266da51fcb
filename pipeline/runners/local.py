"""The local runner is Beam's batch engine on threads of this process. It downloads nothing and opens no port."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.worker import statesampler
from apache_beam.transforms import userstate

from recordmill.transforms.runtime.monitor import Monitor, forget, monitor_of
from recordmill.transforms.runtime.offload import helper_processes


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_locally(graph: beam.PTransform, build: str, workers: int | None, beam_args: Sequence[str] = ()) -> None:
    """Run the graph of the build named `build`. If it fails, no worker is still writing when the error is raised."""
    workers = workers or available_cores()
    options = _Options(
        list(beam_args),
        direct_running_mode="in_memory",
        direct_num_workers=workers,
        save_main_session=False,
        pipeline_type_check=False,
        disable_beartype=True,
    )
    monitor = monitor_of(build)
    monitor.has_all_workers = True
    runner = _WatchedRunner(monitor)
    with quiet_beam(), _without_overheads(), helper_processes() if workers > 1 else contextlib.nullcontext():
        pipeline = beam.Pipeline(runner, options)
        pipeline | graph
        try:
            pipeline.run().wait_until_finish()
        except BaseException as error:
            monitor.fail(error)
            runner.wait_for_workers()
            raise monitor.failure or error from None
        finally:
            forget(build)


class _Options(PipelineOptions):
    """Beam builds an argument parser for each of the hundreds of views that it takes. Views share their values."""

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views or views[cls]._all_options is not self._all_options:
            views[cls] = super().view_as(cls)
        return views[cls]


class _WatchedRunner(FnApiRunner):
    """Beam lets the other workers run on after one has failed. This tells them at once, and can wait for them."""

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
                    self._monitor.fail(error)
                    raise

        return watched


@contextlib.contextmanager
def _without_overheads() -> Iterator[None]:
    """Change three habits of Beam's for the length of a run. Together they are half of a small build's time."""
    search = userstate.get_dofn_specs
    changes = [
        # It searches every method of every DoFn for state and timers, of which the graph has none.
        (userstate, "get_dofn_specs", lambda dofn: (set(), set()) if _is_ours(dofn) else search(dofn)),
        # Each stage ends by waiting for a sampling thread, which sleeps for up to 200 ms at a time.
        (statesampler.StateSampler.__init__, "__defaults__", (5,)),
        # Its cache walks the globals of every module to weigh a side input. Ours are read once a bundle anyway.
        (worker_handlers, "STATE_CACHE_SIZE_MB", 0),
    ]
    with contextlib.ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def _is_ours(dofn: beam.DoFn) -> bool:
    module = getattr(getattr(dofn, "_fn", dofn), "__module__", None) or ""
    return module.startswith(("recordmill.", "apache_beam.transforms.core"))


@contextlib.contextmanager
def quiet_beam() -> Iterator[None]:
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
