"""This module runs Beam's graph on a Dask cluster, since Beam's own translation is silently wrong in three ways.

That translation gives every tag of a `ParDo` all its elements, runs only the last leaf, and runs a `ParDo` twice if it
feeds both a main and a side input. Here a collection is a list of futures, one for each bundle: each tag has its own,
all are awaited, and a side input is an ordinary dependency. A bundle gives the same result when Dask runs it again.
"""

import functools
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable
from importlib import metadata
from itertools import chain
from typing import Any

import apache_beam as beam
import distributed
from apache_beam.internal import pickler
from apache_beam.runners.common import DoFnRunner, Receiver
from apache_beam.runners.dask.dask_runner import DaskOptions
from apache_beam.runners.runner import PipelineResult, PipelineRunner, PipelineState
from apache_beam.transforms.sideinputs import SideInputMap
from apache_beam.transforms.window import GlobalWindows

from recordmill.schemas.errors import RecordmillError
from recordmill.schemas.manifest import release

Bundles = list[distributed.Future]
_BUNDLE_BYTES = 64 << 20


class DaskRunner(PipelineRunner):
    """This runner runs bounded pipelines in the global window, and returns when they have ended."""

    def run_pipeline(self, pipeline: beam.Pipeline, options: Any) -> PipelineResult:
        given = options.view_as(DaskOptions)
        names = ("address", "scheduler_file", "timeout", "name", "connection_limit")
        try:
            client = distributed.Client(set_as_default=False, **{n: v for n in names if (v := getattr(given, n))})
        except (OSError, ValueError) as error:
            raise RecordmillError(f"cannot reach the Dask scheduler: {error}") from None
        with client:
            _check_workers(client)
            try:
                _Translation(client).run(pipeline)
            except distributed.KilledWorker:
                raise RecordmillError("Dask's workers died again and again on one task; they may lack memory") from None
        return PipelineResult(PipelineState.DONE)


def _check_workers(client: distributed.Client) -> None:
    for worker, found in client.run(metadata.version, "recordmill", on_error="return").items():
        if found != release():
            has = f"recordmill {found}" if isinstance(found, str) else "no recordmill"
            raise RecordmillError(f"the Dask worker {worker} has {has}; install recordmill {release()} on every worker")


class _Translation(beam.pipeline.PipelineVisitor):
    def __init__(self, client: distributed.Client) -> None:
        self.client, self.submit = client, functools.partial(client.submit, pure=False)
        self.nodes: list[Any] = []
        self._open_reshuffle: Any = None

    def enter_composite_transform(self, node: Any) -> None:
        # Beam's Reshuffle draws random keys, which would differ when a lost bundle is run again.
        if self._open_reshuffle is None and isinstance(node.transform, beam.Reshuffle):
            self.nodes.append(node)
            self._open_reshuffle = node

    def leave_composite_transform(self, node: Any) -> None:
        self._open_reshuffle = None if node is self._open_reshuffle else self._open_reshuffle

    def visit_transform(self, node: Any) -> None:
        if self._open_reshuffle is None:
            self.nodes.append(node)

    def run(self, pipeline: beam.Pipeline) -> None:
        pipeline.visit(self)
        reads = [[*node.inputs, *(side.pvalue for side in node.side_inputs)] for node in self.nodes]
        readers = Counter(chain.from_iterable(reads))
        made: dict[Any, Bundles] = defaultdict(list)
        leaves: Bundles = []
        for node, read in zip(self.nodes, reads, strict=True):
            wanted = {collection: tag for tag, collection in node.outputs.items() if readers[collection]}
            results = self._apply(node, [made[collection] for collection in read])
            for collection, tag in wanted.items():
                tagged = isinstance(node.transform, beam.ParDo)
                made[collection] = [self.submit(_output_of_tag, each, tag) for each in results] if tagged else results
            leaves += [] if wanted else results
            # Dask frees a result once no future names it and no task needs it.
            readers.subtract(read)
            for collection in read:
                if not readers[collection]:
                    made.pop(collection, None)
            del results
        self.client.gather(leaves)

    def _apply(self, node: Any, inputs: list[Bundles]) -> Bundles:
        transform = node.transform
        if isinstance(transform, beam.Impulse):
            return [self.submit(list, (b"",))]
        if isinstance(transform, beam.Flatten):
            return list(chain.from_iterable(inputs))
        if isinstance(transform, beam.GroupByKey):
            return self._exchange([self.submit(_by_key, bundle) for bundle in inputs[0]], _grouped)
        if isinstance(transform, beam.Reshuffle):
            return self._exchange([self.submit(_by_position, *pair) for pair in enumerate(inputs[0])], _ungrouped)
        if not isinstance(transform, beam.ParDo):
            raise NotImplementedError(f"{node.full_label} cannot run on Dask")
        views = [(type(side), side._view_options()) for side in node.side_inputs]
        work = self.submit(bytes, pickler.dumps((transform.fn, transform.args, transform.kwargs, views)))
        sides = [self.submit(_joined, *bundles) for bundles in inputs[1:]]
        return [self.submit(_process, work, bundle, *sides) for bundle in inputs[0]]

    def _exchange(self, keyed: Bundles, finish: Callable[..., list[Any]]) -> Bundles:
        """Regroup keyed bundles so that each key is in one bundle, and return the result of `finish` for each.

        It waits to see the keys, so that work which is being spread out gets a bundle for each piece.
        """
        sizes = self.client.gather([self.submit(_sizes, bundle) for bundle in keyed])
        places = {key: place for place, key in enumerate(dict.fromkeys(chain.from_iterable(sizes)))}
        # Keys that every bundle has, such as those of statistics, share bundles, or the tasks would be too many.
        count = max(
            len(places) ** 2 // max(sum(map(len, sizes)), 1),
            sum(sum(each.values()) for each in sizes) // _BUNDLE_BYTES,
            4 * sum(self.client.nthreads().values()),
            1,
        )
        shares: dict[int, Bundles] = defaultdict(list)
        for bundle, keys in zip(keyed, sizes, strict=True):
            cut = defaultdict(list)
            for key in keys:
                cut[places[key] % count].append(key)
            for index, some in cut.items():
                shares[index].append(self.submit(_select_keys, bundle, pickle.dumps(some)))
        return [self.submit(finish, *parts) for _, parts in sorted(shares.items())]


class _Output(Receiver):
    def __init__(self) -> None:
        self.values: list[Any] = []

    def receive(self, element: Any) -> None:
        self.values.append(element.value)


def _process(work: bytes, elements: list[Any], *sides: list[Any]) -> dict[str | None, list[Any]]:
    """Run a pickled DoFn on one bundle, and return its outputs by tag.

    Each bundle gets a DoFn of its own, since a DoFn keeps state and a worker has many threads.
    """
    if not elements:
        return {}
    function, args, kwargs, views = pickler.loads(work)
    maps = [
        SideInputMap(*view, [*map(GlobalWindows.windowed_value, side)]) for view, side in zip(views, sides, strict=True)
    ]
    outputs: dict[str | None, _Output] = defaultdict(_Output)
    runner = DoFnRunner(function, args, kwargs, maps, beam.Windowing(GlobalWindows()), outputs)
    runner.setup()
    runner.start()
    for element in elements:
        runner.process(GlobalWindows.windowed_value(element))
    runner.finish()
    runner.teardown()
    return {tag: output.values for tag, output in outputs.items()}


def _output_of_tag(outputs: dict[str | None, list[Any]], tag: str | None) -> list[Any]:
    return outputs.get(tag, [])


def _joined(*bundles: list[Any]) -> list[Any]:
    return list(chain.from_iterable(bundles))


def _by_key(pairs: list[tuple[Any, Any]]) -> dict[Any, list[bytes]]:
    """Return the pickled values of each key.

    They are pickled so that a combiner which changes them cannot change what a second attempt gets.
    """
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(pickle.dumps(value, protocol=5))
    return dict(groups)


def _by_position(bundle: int, elements: list[Any]) -> dict[Any, list[bytes]]:
    return _by_key([((bundle, index), element) for index, element in enumerate(elements)])


def _sizes(groups: dict[Any, list[bytes]]) -> dict[Any, int]:
    return {key: sum(map(len, values)) for key, values in groups.items()}


def _select_keys(groups: dict[Any, list[bytes]], keys: bytes) -> dict[Any, list[bytes]]:
    return {key: groups[key] for key in pickle.loads(keys)}


def _grouped(*shares: dict[Any, list[bytes]]) -> list[tuple[Any, "_Values"]]:
    groups: dict[Any, list[bytes]] = defaultdict(list)
    for key, values in chain.from_iterable(share.items() for share in shares):
        groups[key] += values
    return [(key, _Values(values)) for key, values in groups.items()]


def _ungrouped(*shares: dict[Any, list[bytes]]) -> list[Any]:
    return [value for _, values in _grouped(*shares) for value in values]


class _Values:
    """This holds the values of one key, and unpickles them afresh for each reader."""

    def __init__(self, pickled: list[bytes]) -> None:
        self._pickled = pickled

    def __iter__(self) -> Any:
        return map(pickle.loads, self._pickled)

    def __sizeof__(self) -> int:
        return sum(map(len, self._pickled))
