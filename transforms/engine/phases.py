"""Phases, channels and tasks: all that an engine needs to know to run a build.

A phase reads one channel, may see some small channels whole, and writes to other channels. An engine divides the
elements of the channel into bundles as it likes, and runs each on its own copy of the task. A bundle may run twice.

Example:
    program = Program()
    words = program.create("words", [("a", 1), ("b", 2), ("a", 3)])
    sums = program.flat_map("sums", lambda group: [sum(group[1])], words, Delivery.GROUPED)
    run_in_process(program)[sums]  # [4, 2]
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

Channel = str
"""The name of an unordered collection. Several phases may write to it, but all before the first that reads it.

An engine may store or pickle any element, so a channel never carries batches: rows travel in spilled `Block`s.
"""
Output = tuple[Channel, Any]


class Delivery(Enum):
    """How the elements of a channel reach the tasks of a phase."""

    AS_WRITTEN = auto()
    """In any bundles. They may stay with the worker that wrote them."""
    SPREAD = auto()
    """The elements are (key, value) pairs, which are spread over the workers by their keys."""
    GROUPED = auto()
    """The elements are (key, value) pairs, and a task gets each key once, with an iterable of all its values."""


class Task:
    """The work of a phase on one bundle: `start`, `process` for each element, then `finish`.

    Each bundle gets a shallow copy of the phase's task, and several threads may hold copies at once. So create in
    `start` whatever changes during a bundle, and never change the values of the task's fields.
    """

    @property
    def writes(self) -> Sequence[Channel]:
        """The channels that the task may write to."""
        raise NotImplementedError

    def start(self, *sides: list[Any]) -> None:
        """Begin a bundle. Each of `sides` holds all the elements of one of the phase's side channels."""

    def process(self, element: Any) -> Iterable[Output]:
        """Yield the outputs for one element, as (channel, value) pairs."""
        raise NotImplementedError

    def finish(self) -> Iterable[Output]:
        """Yield the outputs that were held until the end of the bundle."""
        return ()

    def metrics(self) -> Mapping[str, int]:
        """Return what the finished bundle adds to the runner's metrics."""
        return {}

    def start_copy(self, sides: Iterable[list[Any]]) -> "Task":
        """Return a copy of the task on which `start` has been called, for one bundle."""
        task = copy.copy(self)
        task.start(*sides)
        return task

    def run(self, elements: Iterable[Any], sides: Iterable[list[Any]]) -> Iterator[Output]:
        """Yield the outputs of a whole bundle."""
        task = self.start_copy(sides)
        for element in elements:
            yield from task.process(element)
        yield from task.finish()


@dataclass(frozen=True)
class Phase:
    """A task, and the channels that it reads. Make one with `Program.add`."""

    name: str
    task: Task
    reads: Channel
    delivery: Delivery
    sides: tuple[Channel, ...]
    """Small channels that every task sees whole. The phase therefore waits until they are complete."""


@dataclass
class Program:
    """Phases in an order in which they can run, and the initial elements of some channels."""

    phases: list[Phase] = field(default_factory=list)
    initial_elements: dict[Channel, Sequence[Any]] = field(default_factory=dict)

    def create(self, channel: Channel, elements: Sequence[Any]) -> Channel:
        """Set the initial elements of a channel, like `beam.Create`, and return the channel."""
        self.initial_elements[channel] = elements
        return channel

    def add(
        self,
        name: str,
        task: Task,
        reads: Channel,
        delivery: Delivery = Delivery.AS_WRITTEN,
        sides: Iterable[Channel] = (),
    ) -> None:
        """Append a phase.

        Args:
            name: A unique name, which a runner's monitoring shows.
            task: The work to do on each bundle.
            reads: The channel whose elements go to `task.process`.
            delivery: Whether those elements are first spread or grouped by key.
            sides: Small channels whose elements all go to `task.start`.

        Raises:
            ValueError: The task writes to a channel that this or an earlier phase reads.
        """
        phase = Phase(name, task, reads, delivery, tuple(sides))
        for reader in (*self.phases, phase):
            if late := {reader.reads, *reader.sides}.intersection(task.writes):
                raise ValueError(f"{name!r} writes to {min(late)!r}, which {reader.name!r} has already read")
        self.phases.append(phase)

    def flat_map(
        self,
        name: str,
        function: Callable[..., Iterable[Any]],
        reads: Channel,
        delivery: Delivery = Delivery.AS_WRITTEN,
        sides: Iterable[Channel] = (),
        to: Channel | None = None,
    ) -> Channel:
        """Append a phase that calls `function(element, *sides)`, and return the channel that gets what it yields.

        That channel is `to`, or else has the phase's name. The other arguments are as for `add`.
        """
        self.add(name, _FlatMap(function, to or name), reads, delivery, sides)
        return to or name

    def last_readers(self) -> dict[Channel, Phase]:
        """Return the last phase that reads each channel, after which an engine may free the channel."""
        return {channel: phase for phase in self.phases for channel in (phase.reads, *phase.sides)}

    def once(self, name: str) -> Channel:
        """Return a channel with a single element, so that the phase `name` runs once if it reads it."""
        return self.create(f"{name}: once", [None])


@dataclass
class _FlatMap(Task):
    function: Callable[..., Iterable[Any]]
    to: Channel

    @property
    def writes(self) -> Sequence[Channel]:
        return [self.to]

    def start(self, *sides: list[Any]) -> None:
        self._sides = sides

    def process(self, element: Any) -> Iterable[Output]:
        return ((self.to, value) for value in self.function(element, *self._sides))
