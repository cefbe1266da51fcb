"""The engine that runs a program on the calling thread, with each phase as one bundle."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from recordmill.transforms.engine.phases import Channel, Delivery, Output, Phase, Program


def run_in_process(program: Program) -> dict[Channel, list[Any]]:
    """Run the phases in order, and return the elements of the channels that no phase reads.

    Keyed elements are processed in the order of their keys, so the first error in the input is the one raised.
    """
    channels: dict[Channel, list[Any]] = defaultdict(list, {name: list(each) for name, each in program.seeds.items()})
    last_readers = program.last_readers()
    for phase in program.phases:
        for channel, value in _run(phase, channels):
            channels[channel].append(value)
        for channel in {phase.reads, *phase.sides}:
            if last_readers[channel] is phase:
                channels.pop(channel, None)
    return channels


def _run(phase: Phase, channels: dict[Channel, list[Any]]) -> Iterator[Output]:
    if elements := _delivered(channels[phase.reads], phase.delivery):
        yield from phase.task.run(elements, [channels[side] for side in phase.sides])


def _delivered(elements: list[Any], delivery: Delivery) -> list[Any]:
    if delivery is Delivery.AS_WRITTEN:
        return elements
    if delivery is Delivery.GROUPED:
        groups = defaultdict(list)
        for key, value in elements:
            groups[key].append(value)
        elements = list(groups.items())
    return sorted(elements, key=lambda pair: pair[0])
