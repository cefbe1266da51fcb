"""Beam's globals are changed here for the length of a run, and put back when the last of several runs at once ends."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import worker_handlers
from apache_beam.runners.worker import statesampler
from apache_beam.transforms import userstate

Patch = Callable[[], AbstractContextManager[None]]


def _shared(patch: Patch) -> Patch:
    """Let threads share a patch. Were each to apply its own, one would save and later restore the other's values."""
    lock, applied, users = threading.Lock(), contextlib.ExitStack(), 0

    @functools.wraps(patch)
    @contextlib.contextmanager
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                applied.enter_context(patch())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    applied.close()

    return use


@_shared
@contextlib.contextmanager
def without_overheads() -> Iterator[None]:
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


@_shared
@contextlib.contextmanager
def quiet_beam() -> Iterator[None]:
    logger = logging.getLogger("apache_beam")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
