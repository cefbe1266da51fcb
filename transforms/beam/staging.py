"""Dataflow refuses a graph over 10 MB, so large values travel beside it, as files in the job's staging folder.

That concerns whatever grows with the inputs or holds a user's file: lists of files, tokenizers and given vocabularies.
On the local runner such values stay in memory, since Beam would compress and expand them with bzip2 for every worker.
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
from recordmill.transforms.storage import storage

T = TypeVar("T")

INLINE_BYTES = 16 << 10
"""A value whose pickle is larger goes into a file."""
_MOST_FILES, _LEAST_ELEMENTS = 64, 16


@dataclass(frozen=True)
class Staged(Generic[T]):
    """A value for the workers, or the path of the staged file that holds it."""

    value: T | None = None
    path: str | None = None

    @classmethod
    def of(cls, value: T, pipeline: beam.Pipeline, *, inline: bool = True, shared: bool = True) -> "Staged[T]":
        """Stage a value if the runner needs that.

        Args:
            inline: Whether a small value may stay in the graph.
            shared: Whether the local runner's threads may all use the one value, and not a copy each.
        """
        if is_local(pipeline):
            return _InMemory(value) if shared else _PickledInMemory(cloudpickle.dumps(value))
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

    def load(self) -> T:
        """Return the value. From a file, each call gives a copy of its own."""
        if self.path is None:
            return self.value  # type: ignore[return-value]
        content = storage.read_if_present(self.path)
        if content is None or not self.path.endswith(hashlib.sha256(content).hexdigest()):
            raise RecordmillError(f"{self.path} was staged for this job, but has been deleted or changed; build again")
        return pickle.loads(zlib.decompress(content))


class _InMemory(Staged[Any]):
    """Pickled as a reference to itself, which holds while its pipeline exists."""

    def __reduce__(self) -> tuple[Any, ...]:
        _in_memory[id(self)] = self
        return _find_in_memory, (id(self),)


class _PickledInMemory(_InMemory):
    def load(self) -> Any:
        return pickle.loads(super().load())


_in_memory: weakref.WeakValueDictionary[int, Staged[Any]] = weakref.WeakValueDictionary()


def _find_in_memory(key: int) -> Staged[Any]:
    return _in_memory[key]


@dataclass(eq=False)
class CreateStaged(beam.PTransform):
    """Does what `beam.Create` does without a reshuffle, for elements that may be many or large."""

    elements: Sequence[Any]

    def expand(self, begin: Any) -> beam.PCollection:
        if is_local(begin.pipeline):
            return begin | beam.Impulse() | "Load" >> beam.FlatMap(_load_argument, _InMemory(self.elements))
        staged = []
        if _staging_folder(begin.pipeline):
            step = max(-(-len(self.elements) // _MOST_FILES), _LEAST_ELEMENTS)
            pieces = [self.elements[start : start + step] for start in range(0, len(self.elements), step)]
            # Pieces that are each small enough for the graph may not be so together.
            staged = [Staged.of(piece, begin.pipeline, inline=len(pieces) == 1) for piece in pieces]
        if not any(each.path for each in staged):
            return begin | beam.Create(self.elements, reshuffle=False)
        return begin | beam.Create(staged) | "Load" >> beam.FlatMap(_load_element)


def _load_element(staged: Any) -> Any:
    return staged.load()


def _load_argument(_: Any, staged: Any) -> Any:
    return staged.load()


def is_local(pipeline: beam.Pipeline) -> bool:
    """Return whether the runner is our own local one, whose workers are threads of this process."""
    return getattr(pipeline.runner, "runs_on_threads", False)


def _staging_folder(pipeline: beam.Pipeline) -> str | None:
    """Return where a pipeline's staged files go, or None if its runner takes a graph of any size.

    A version's own folder would not do, since a step that is retried after publishing needs its file too.
    """
    if not type(pipeline.runner).__name__.endswith("DataflowRunner"):
        return None
    options = pipeline.options.view_as(GoogleCloudOptions)
    folder = options.staging_location or options.temp_location
    return storage.join(folder, "recordmill") if folder else None
