"""Dataflow refuses a graph over 10 MB, so what is large travels beside it, in files in the job's staging folder.

That concerns whatever grows with the inputs or holds a user's file: lists of files, tokenizers and given vocabularies.
On the local runner such things stay in memory, since Beam would compress and expand them with bzip2 for every worker.
"""

import hashlib
import pickle
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import apache_beam as beam
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.options.pipeline_options import GoogleCloudOptions, TestOptions

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.graph.elements import Spread, local_workers
from recordmill.transforms.storage import storage

T = TypeVar("T")

INLINE_BYTES = 16 << 10
"""A value whose pickle is larger goes into a file."""
_MOST_FILES, _LEAST_ELEMENTS = 64, 16


@dataclass(frozen=True)
class Parcel(Generic[T]):
    """A parcel holds a value for the workers, or the path of the file that does."""

    value: T | None = None
    path: str | None = None

    @classmethod
    def of(cls, value: T, pipeline: beam.Pipeline, *, inline: bool = True) -> "Parcel[T]":
        """Pack a value, and stage it if the runner needs that. With `inline`, a small one stays in the graph."""
        if local_workers(pipeline):
            return _LocalParcel(value)
        folder = _staging_folder(pipeline)
        if folder is None:
            return cls(value)
        content = zlib.compress(cloudpickle.dumps(value), 1)  # Beam's own `dumps` compresses at a far slower level.
        if inline and len(content) <= INLINE_BYTES:
            return cls(value)
        path = storage.join(folder, hashlib.sha256(content).hexdigest())
        if not pipeline.options.view_as(TestOptions).dry_run:
            storage.write_once(path, content)
        return cls(path=path)

    def open(self) -> T:
        """Return the value. From a file, each call gives a copy of its own."""
        if self.path is None:
            return self.value  # type: ignore[return-value]
        content = storage.read_if_present(self.path)
        if content is None or not self.path.endswith(hashlib.sha256(content).hexdigest()):
            raise RecordmillError(f"{self.path} was staged for this job, but has been deleted or changed; build again")
        return pickle.loads(zlib.decompress(content))


class _LocalParcel(Parcel[T]):
    """This is pickled as a reference to itself, which holds while its pipeline exists. All workers share its value."""

    def __reduce__(self) -> tuple[Any, ...]:
        _local_parcels[id(self)] = self
        return _local_parcel, (id(self),)


_local_parcels: weakref.WeakValueDictionary[int, Parcel[Any]] = weakref.WeakValueDictionary()


def _local_parcel(key: int) -> Parcel[Any]:
    return _local_parcels[key]


@dataclass(eq=False)
class CreateFromParcels(beam.PTransform):
    """Does what `beam.Create` does, for elements that may be many or large."""

    elements: Sequence[Any]
    reshuffle: bool = True

    def expand(self, begin: Any) -> beam.PCollection:
        if local_workers(begin.pipeline):
            indices = begin | beam.Create(range(len(self.elements)), reshuffle=False)
            if self.reshuffle:
                indices |= Spread(lambda index: index)
            return indices | "Open" >> beam.Map(_element_at, _LocalParcel(self.elements))
        parcels = []
        if _staging_folder(begin.pipeline):
            step = max(-(-len(self.elements) // _MOST_FILES), _LEAST_ELEMENTS)
            pieces = [self.elements[start : start + step] for start in range(0, len(self.elements), step)]
            # Pieces that are each small enough for the graph may not be so together.
            parcels = [Parcel.of(piece, begin.pipeline, inline=len(pieces) == 1) for piece in pieces]
        if not any(parcel.path for parcel in parcels):
            return begin | beam.Create(self.elements, reshuffle=self.reshuffle)
        elements = begin | beam.Create(parcels) | "Open" >> beam.FlatMap(_elements_of)
        return elements | beam.Reshuffle() if self.reshuffle else elements


def shipped(work: beam.DoFn, pipeline: beam.Pipeline) -> beam.DoFn:
    """Return a DoFn as it is or, if it is too large for the graph, a stand-in that fetches it on the worker."""
    if local_workers(pipeline):
        return _StandIn(_LocalParcel(cloudpickle.dumps(work)))  # Each worker needs a copy of its own.
    parcel = Parcel.of(work, pipeline)
    return _StandIn(parcel) if parcel.path else work


class _StandIn(beam.DoFn):
    def __init__(self, parcel: Parcel[Any]) -> None:
        self.parcel = parcel

    def setup(self) -> None:
        work = self.parcel.open()
        self._work = pickle.loads(work) if isinstance(work, bytes) else work
        self._work.setup()

    def start_bundle(self) -> None:
        self._work.start_bundle()

    def process(self, element: Any, *side_inputs: Any) -> Any:
        return self._work.process(element, *side_inputs)

    def finish_bundle(self) -> Any:
        return self._work.finish_bundle()

    def teardown(self) -> None:
        self._work.teardown()


def _elements_of(parcel: Any) -> Any:
    return parcel.open()


def _element_at(index: int, parcel: Any) -> Any:
    return parcel.open()[index]


def _staging_folder(pipeline: beam.Pipeline) -> str | None:
    """Return where a pipeline's parcels go, or None if its runner takes a graph of any size.

    A version's own folder would not do, since a step that is retried after publishing needs its parcel too.
    """
    if not type(pipeline.runner).__name__.endswith("DataflowRunner"):
        return None
    options = pipeline.options.view_as(GoogleCloudOptions)
    folder = options.staging_location or options.temp_location
    return storage.join(folder, "recordmill") if folder else None
