"""Getting large values to the workers without putting them into the pipeline's graph.

Such values are lists of files, tokenizers and vocabularies. Dataflow refuses a graph over 10 MB, so there they become
files in the job's staging folder. On the local runner they stay in memory, since Beam would compress them with bzip2
and expand them again for every worker.
"""

import hashlib
import pickle
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import apache_beam as beam
import cloudpickle
from apache_beam.options.pipeline_options import GoogleCloudOptions, TestOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from recordmill.schemas.errors import RecordmillError
from recordmill.transforms.storage import storage

T = TypeVar("T")

INLINE_BYTES = 16 << 10
"""A value whose pickle is larger goes into a file."""
_MAX_FILES, _MIN_ELEMENTS = 64, 16


class LocalRunner(FnApiRunner):
    """The batch engine of Beam's DirectRunner, unchanged. The class marks a pipeline whose workers are all threads.

    `DirectRunner` itself would first try to download Prism.
    """


@dataclass(frozen=True)
class Staged(Generic[T]):
    """A value for the workers, or the path of the staged file that holds it."""

    value: T | None = None
    path: str | None = None

    @classmethod
    def of(cls, value: T, pipeline: beam.Pipeline, *, inline: bool = True) -> "Staged[T]":
        """Stage a value if the runner needs that.

        Args:
            inline: Whether a small value may stay in the graph.
        """
        if is_local(pipeline):
            return _InMemory(value)
        folder = _staging_folder(pipeline)
        if folder is None:
            return cls(value)
        content = zlib.compress(cloudpickle.dumps(value), 1)
        if inline and len(content) <= INLINE_BYTES:
            return cls(value)
        path = storage.join(folder, hashlib.sha256(content).hexdigest())
        if not pipeline.options.view_as(TestOptions).dry_run:
            storage.write_once(path, content)
        return cls(path=path)

    def load(self) -> T:
        """Return the value. Each load from a file returns a new copy."""
        if self.path is None:
            return self.value  # type: ignore[return-value]
        content = storage.read_if_present(self.path)
        if content is None or not self.path.endswith(hashlib.sha256(content).hexdigest()):
            raise RecordmillError(f"{self.path} was staged for this job, but has been deleted or changed; build again")
        return pickle.loads(zlib.decompress(content))


class _InMemory(Staged[Any]):
    """A value for threads of this process. It is pickled as a reference, which is valid while the object exists."""

    def __reduce__(self) -> tuple[Any, ...]:
        _in_memory[id(self)] = self
        return _find_in_memory, (id(self),)


_in_memory: weakref.WeakValueDictionary[int, Staged[Any]] = weakref.WeakValueDictionary()


def _find_in_memory(key: int) -> Staged[Any]:
    return _in_memory[key]


@dataclass(eq=False)
class CreateStaged(beam.PTransform):
    """A `beam.Create` without a reshuffle, for elements that may be many or large."""

    elements: Sequence[Any]

    def expand(self, begin: Any) -> beam.PCollection:
        if is_local(begin.pipeline):
            return begin | beam.Impulse() | "Load" >> beam.FlatMap(_load_argument, _InMemory(self.elements))
        staged = []
        if _staging_folder(begin.pipeline):
            step = max(-(-len(self.elements) // _MAX_FILES), _MIN_ELEMENTS)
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
    """Return whether the pipeline's workers are known to be threads of this process."""
    return isinstance(pipeline.runner, LocalRunner)


def _staging_folder(pipeline: beam.Pipeline) -> str | None:
    """Return where a pipeline's staged files go, or None if its runner takes a graph of any size.

    A version's own folder would not do, since a step that is retried after publishing needs its file too.
    """
    if not type(pipeline.runner).__name__.endswith("DataflowRunner"):
        return None
    options = pipeline.options.view_as(GoogleCloudOptions)
    folder = options.staging_location or options.temp_location
    return storage.join(folder, "recordmill") if folder else None
