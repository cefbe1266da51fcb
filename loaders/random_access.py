"""Records by index, for Grain and for PyTorch's map-style loaders.

Records are requested one at a time, and for a single record protobuf's parser is faster than our kernels.
"""

import functools
import operator
import os
import resource
import shutil
import tempfile
import threading
import weakref
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import NDArray

from recordmill.loaders.arrays import FlatColumn
from recordmill.loaders.options import Names, Selection, split_label, value_type
from recordmill.loaders.padding import fillers, missing_fill_error, unpaddable_features
from recordmill.schemas.errors import InputError, SpecError
from recordmill.schemas.manifest import FeatureInfo
from recordmill.transforms.kernels.arrays import offsets_from
from recordmill.transforms.records.containers.container import OpenShard
from recordmill.transforms.records.containers.registry import container_of
from recordmill.transforms.records.decode.single import parse_record
from recordmill.transforms.runtime.extras import require_extra
from recordmill.transforms.storage import storage


class RandomAccess:
    """The result of `Dataset.random_access`. It can be pickled, and used from any thread or process."""

    def __init__(
        self, selection: Selection, label: Names | None, fill: Mapping[str, Any] | None, serialized: bool
    ) -> None:
        manifest = selection.manifest
        self._selection, self._label, self._serialized = selection, label, serialized
        self._infos = {name: manifest.all_features[name] for name in selection.names}
        self._fillers, self._unpaddable = fillers(manifest, fill), unpaddable_features(manifest, fill, label)
        self._records = _Records(selection)

    def __repr__(self) -> str:
        """Identify the records without their path, since Grain compares this when it restores a checkpoint."""
        manifest, splits = self._selection.manifest, list(self._selection.splits)
        return f"RandomAccess({manifest.name!r}, version={manifest.version!r}, split={splits}, records={len(self)})"

    def __len__(self) -> int:
        return len(self._selection)

    def __getitem__(self, index: SupportsIndex) -> Any:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"there is no record {number} among {len(self):,}")
        number %= len(self)
        payload = self._records.payload(number)
        if self._serialized:
            return payload
        try:
            record = {
                name: self._to_output_form(name, value) for name, value in parse_record(payload, self._infos).items()
            }
        except ValueError as error:
            raise InputError(f"{self._records.location(number)}: {error}") from None
        return split_label(record, self._label)

    def collate(self, records: Sequence[Any]) -> Any:
        """Combine records into one batch with padded lists, in the form that `numpy_batches` returns.

        Args:
            records: Items of this source.

        Example:
            batches = grain.MapDataset.source(source).batch(32, batch_fn=source.collate)
        """
        if self._serialized:
            return list(records)
        if isinstance(self._label, str):
            records = [{**inputs, self._label: label} for inputs, label in records]
        elif self._label is not None:
            records = [{**inputs, **labels} for inputs, labels in records]
        names = records[0] if records else self._infos
        if unknown := [name for name in names if name not in self._infos]:
            raise SpecError(f"`collate` takes only the dataset's features; add {unknown[0]!r} after batching")
        return split_label(
            {name: self._padded(name, [record[name] for record in records]) for name in names}, self._label
        )

    def _to_output_form(self, name: str, value: Any) -> Any:
        """Convert a parsed value to the form of `torch_dataset`: NumPy, with strings and ragged steps in lists."""
        info, is_feature_list = self._infos[name], name in self._selection.manifest.feature_lists
        dtype, is_ragged = _dtype(info), info.shape[:1] == [-1]
        if value is None and not info.optional:
            raise ValueError(f"{name}: the value is missing")
        if is_feature_list and is_ragged:
            return [_objects_to_lists(np.array(step, dtype)) for step in value or ()]
        if is_feature_list or is_ragged:
            cell = info.shape if is_feature_list else info.shape[1:]
            return _objects_to_lists(np.array(() if value is None else value, dtype).reshape(-1, *cell))
        if value is not None:
            return _objects_to_lists(np.array(value, dtype))
        absent = np.empty(info.shape, dtype)
        absent.fill(self._fillers[name][1])
        return _objects_to_lists(absent)

    def _padded(self, name: str, values: list[Any]) -> NDArray[Any]:
        info, is_feature_list = self._infos[name], name in self._selection.manifest.feature_lists
        dtype, is_ragged = _dtype(info), info.shape[:1] == [-1]
        if not (is_feature_list or is_ragged):
            return np.array(values, dtype)
        levels = [offsets_from(np.fromiter(map(len, values), np.int64))]
        if is_feature_list and is_ragged:
            values = list(chain.from_iterable(values))
            levels.append(offsets_from(np.fromiter(map(len, values), np.int64)))
        if name in self._unpaddable and any(np.diff(offsets, 2).any() for offsets in levels):
            raise missing_fill_error(self._selection.manifest, name)
        cell = info.shape[1:] if is_ragged else info.shape
        cells = np.concatenate([np.asarray(value, dtype).reshape(-1, *cell) for value in [*values, ()]])
        return FlatColumn(cells, levels, None).padded(*self._fillers[name])


class _Records:
    """Reads serialized records by index, and keeps the most recently used shards open, separately in each process."""

    def __init__(self, selection: Selection, copies: str | None = None) -> None:
        self._selection, self._container = selection, container_of(selection.manifest)
        self._shards = [shard for shard in selection.shards if shard.records]
        self._firsts = [0, *accumulate(shard.records for shard in self._shards)]
        if self._container.extra:
            require_extra(self._container.extra, "random_access")
        elif not all(shard.index for shard in self._shards):
            raise SpecError(
                "`random_access` needs an index; build the dataset with `output: {format: arrayrecord}`, "
                "or with `output: {index: true}` and no compression"
            )
        self._copies = copies
        self._start()
        if self._container.copies_remote_shards and storage.is_remote(selection.folder):
            self._copies_folder()  # Made before any worker starts, so that they all share it.

    def __reduce__(self) -> tuple[Any, ...]:
        return _Records, (self._selection, self._copies)

    def payload(self, number: int) -> bytes:
        if self._process != os.getpid():
            self._start()
        shard_index = bisect_right(self._firsts, number) - 1
        return self._shard(shard_index).payload(number - self._firsts[shard_index])

    def location(self, number: int) -> str:
        """Return a record's file and its number there, for an error message."""
        shard_index = bisect_right(self._firsts, number) - 1
        path = storage.join(self._selection.folder, self._shards[shard_index].path)
        return f"{path}: record {number - self._firsts[shard_index] + 1}"

    def _start(self) -> None:
        """Reset the open shards. A forked process must not use its parent's, whose locks may be held."""
        self._open: dict[int, OpenShard] = {}
        self._lock, self._opening = threading.Lock(), [threading.Lock() for _ in self._shards]
        self._process = os.getpid()

    def _shard(self, shard_index: int) -> OpenShard:
        with self._opening[shard_index]:
            shard = self._open.get(shard_index) or self._container.open(
                self._selection.folder, self._shards[shard_index], self._copies_folder
            )
            with self._lock:
                self._open.pop(shard_index, None)
                self._open[shard_index] = shard
                if shard.keeps_file_open and len(self._open) > _most_open_files():
                    del self._open[next(iter(self._open))]
        return shard

    def _copies_folder(self) -> str:
        """Return the folder for local copies of remote shards. It is deleted with the source that created it."""
        with self._lock:
            if self._copies is None or not os.path.isdir(self._copies):
                self._copies = tempfile.mkdtemp(prefix="recordmill-")
                weakref.finalize(self, _remove_copies, self._copies, os.getpid())
            return self._copies


def _remove_copies(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


@functools.cache
def _most_open_files() -> int:
    """Return a quarter of the process's limit on open files."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 4096 if limit == resource.RLIM_INFINITY else max(limit // 4, 1)


def _dtype(info: FeatureInfo) -> Any:
    kind = value_type(info)
    return object if kind in ("string", "bytes") else kind


def _objects_to_lists(array: NDArray[Any]) -> Any:
    return array.tolist() if array.dtype == object else array[()]
