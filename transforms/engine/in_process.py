"""The in-process engine, which runs a program on the calling thread or on a pool of threads."""

import contextlib
import contextvars
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import Any

from recordmill.transforms.engine.phases import Channel, Delivery, Output, Program, Task


class Threads:
    """A pool of threads, which several programs may share at once."""

    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(count, "recordmill")

    def run(self, task: Task, elements: list[Any], sides: list[list[Any]]) -> list[Output]:
        """Run one bundle on each thread, all fed from one queue. An error is raised once every thread has stopped."""
        waiting = deque(elements)
        context = contextvars.copy_context()

        def run_bundle() -> list[Output]:
            return context.copy().run(lambda: list(task.run(_drain(waiting), sides)))

        bundles = [self._pool.submit(run_bundle) for _ in range(min(self._count, len(elements)))]
        try:
            wait(bundles, return_when=FIRST_COMPLETED)
        finally:
            # The first bundle to end has either failed or found no more elements.
            waiting.clear()
            started = [bundle for bundle in bundles if not bundle.cancel()]
            wait(started)
        return [output for bundle in started for output in bundle.result()]


def run_in_process(program: Program, threads: Threads | None = None) -> dict[Channel, list[Any]]:
    """Run the phases in order, and return the elements of the channels that no phase reads.

    Keyed elements are processed in key order, so on one thread the error raised is the first in the input.
    """
    channels: dict[Channel, list[Any]] = defaultdict(
        list, {name: list(each) for name, each in program.initial_elements.items()}
    )
    last_readers = program.last_readers()
    for phase in program.phases:
        elements, sides = _deliver(channels[phase.reads], phase.delivery), [channels[side] for side in phase.sides]
        for channel, value in _run_task(phase.task, elements, sides, threads):
            channels[channel].append(value)
        for channel in {phase.reads, *phase.sides}:
            if last_readers[channel] is phase:
                del channels[channel]
    return channels


def _run_task(task: Task, elements: list[Any], sides: list[list[Any]], threads: Threads | None) -> Iterable[Output]:
    if not elements:
        return ()
    return threads.run(task, elements, sides) if threads else task.run(elements, sides)


def _drain(waiting: deque[Any]) -> Iterator[Any]:
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.popleft()


def _deliver(elements: list[Any], delivery: Delivery) -> list[Any]:
    if delivery is Delivery.AS_WRITTEN:
        return elements
    if delivery is Delivery.GROUPED:
        groups = defaultdict(list)
        for key, value in elements:
            groups[key].append(value)
        elements = list(groups.items())
    return sorted(elements, key=lambda pair: pair[0])
