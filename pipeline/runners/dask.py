"""The Dask engine: one Dask task for each bundle of each phase. Its workers never import Beam.

A channel is a list of futures, one for each bundle that wrote to it, and a side channel is an ordinary dependency.
A bundle returns the same result when Dask runs it again.
"""

import functools
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from importlib import metadata
from itertools import chain
from typing import Any

import cloudpickle
import distributed

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import release
from recordmill.transforms.engine.phases import Channel, Delivery, Phase, Program

Bundles = list[distributed.Future]
_BUNDLE_BYTES = 64 << 20


def run_on_dask(program: Program, connection: Mapping[str, Any]) -> None:
    """Run a program to its end. `connection` has the arguments of `distributed.Client`."""
    try:
        client = distributed.Client(set_as_default=False, **connection)
    except (OSError, ValueError) as error:
        raise RecordmillError(f"cannot reach the Dask scheduler: {error}") from None
    with client:
        _check_workers(client)
        try:
            _Engine(client).run(program)
        except distributed.KilledWorker:
            raise RecordmillError("Dask's workers died again and again on one task; they may lack memory") from None


def _check_workers(client: distributed.Client) -> None:
    for worker, found in client.run(metadata.version, "recordmill", on_error="return").items():
        if found != release():
            has = f"recordmill {found}" if isinstance(found, str) else "no recordmill"
            raise RecordmillError(f"the Dask worker {worker} has {has}; install recordmill {release()} on every worker")


class _Engine:
    def __init__(self, client: distributed.Client) -> None:
        self.client, self.submit = client, functools.partial(client.submit, pure=False)

    def run(self, program: Program) -> None:
        channels: dict[Channel, Bundles] = defaultdict(list)
        for channel, elements in program.initial_elements.items():
            channels[channel].append(self.submit(pickle.loads, cloudpickle.dumps(elements)))
        last_readers, leaves = program.last_readers(), []
        for phase in program.phases:
            results = self._start(phase, channels)
            wanted = last_readers.keys() & phase.task.writes
            for channel in sorted(wanted):
                channels[channel] += [self.submit(_elements_of, each, channel) for each in results]
            leaves += [] if wanted else results
            # Dask frees a result once no future names it and no task needs it.
            del results
            for channel in {phase.reads, *phase.sides}:
                if last_readers[channel] is phase:
                    del channels[channel]
        self.client.gather(leaves)

    def _start(self, phase: Phase, channels: Mapping[Channel, Bundles]) -> Bundles:
        """Submit a phase's bundles, and return the futures of their outputs."""
        bundles = channels[phase.reads]
        if phase.delivery is not Delivery.AS_WRITTEN:
            finish = _merge_groups if phase.delivery is Delivery.GROUPED else _merge_pairs
            bundles = self._regroup([self.submit(_group_by_key, bundle) for bundle in bundles], finish)
        task = self.submit(bytes, cloudpickle.dumps(phase.task))
        sides = [self.submit(_concatenate, *channels[side]) for side in phase.sides]
        return [self.submit(_run_bundle, task, bundle, *sides) for bundle in bundles]

    def _regroup(self, keyed: Bundles, finish: Callable[..., list[Any]]) -> Bundles:
        """Regroup keyed bundles so that each key is in one bundle, and return the result of `finish` for each.

        It waits to see the keys, so that each element of a `SPREAD` channel can get a bundle of its own.
        """
        sizes = self.client.gather([self.submit(_sizes, bundle) for bundle in keyed])
        indices = {key: index for index, key in enumerate(dict.fromkeys(chain.from_iterable(sizes)))}
        # Keys that every bundle has, such as those of statistics, are put together, to limit the number of tasks.
        count = max(
            len(indices) ** 2 // max(sum(map(len, sizes)), 1),
            sum(sum(each.values()) for each in sizes) // _BUNDLE_BYTES,
            4 * sum(self.client.nthreads().values()),
            1,
        )
        inputs: dict[int, Bundles] = defaultdict(list)
        for bundle, keys in zip(keyed, sizes, strict=True):
            keys_by_target = defaultdict(list)
            for key in keys:
                keys_by_target[indices[key] % count].append(key)
            for index, some in keys_by_target.items():
                inputs[index].append(self.submit(_select_keys, bundle, pickle.dumps(some)))
        return [self.submit(finish, *futures) for _, futures in sorted(inputs.items())]


def _run_bundle(task: bytes, elements: list[Any], *sides: list[Any]) -> dict[Channel, list[Any]]:
    """Return one bundle's outputs by channel. It unpickles a task of its own, since a worker has many threads."""
    outputs: dict[Channel, list[Any]] = {}
    if elements:
        for channel, value in pickle.loads(task).run(elements, sides):
            outputs.setdefault(channel, []).append(value)
    return outputs


def _elements_of(outputs: dict[Channel, list[Any]], channel: Channel) -> list[Any]:
    return outputs.get(channel, [])


def _concatenate(*bundles: list[Any]) -> list[Any]:
    return list(chain.from_iterable(bundles))


def _group_by_key(pairs: list[tuple[Any, Any]]) -> dict[Any, list[bytes]]:
    """Return the pickled values of each key.

    They are pickled so that a task which changes them cannot change what a second attempt gets.
    """
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(pickle.dumps(value, protocol=5))
    return dict(groups)


def _sizes(groups: dict[Any, list[bytes]]) -> dict[Any, int]:
    return {key: sum(map(len, values)) for key, values in groups.items()}


def _select_keys(groups: dict[Any, list[bytes]], keys: bytes) -> dict[Any, list[bytes]]:
    return {key: groups[key] for key in pickle.loads(keys)}


def _merge_groups(*bundles: dict[Any, list[bytes]]) -> list[tuple[Any, "_Values"]]:
    groups: dict[Any, list[bytes]] = defaultdict(list)
    for key, values in chain.from_iterable(bundle.items() for bundle in bundles):
        groups[key] += values
    return [(key, _Values(values)) for key, values in groups.items()]


def _merge_pairs(*bundles: dict[Any, list[bytes]]) -> list[Any]:
    return [(key, value) for key, values in _merge_groups(*bundles) for value in values]


class _Values:
    """The values of one key, unpickled afresh for each reader."""

    def __init__(self, pickled: list[bytes]) -> None:
        self._pickled = pickled

    def __iter__(self) -> Iterator[Any]:
        return map(pickle.loads, self._pickled)

    def __sizeof__(self) -> int:
        return sum(map(len, self._pickled))
