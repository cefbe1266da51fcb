"""Conversion of Arrow columns to NumPy arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.loaders.options import Names, check_names, split_label, value_type
from recordmill.loaders.padding import fillers
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.kernels.arrays import Indices, Mask, is_text, numbers_of, offsets_of
from recordmill.transforms.records.decode.batches import validity_mask


@dataclass(frozen=True)
class FlatColumn:
    """A column as one array of fixed-shape cells, plus the offsets that group them into lists."""

    cells: NDArray[Any]
    levels: list[Indices]
    """The offsets of each variable-length dimension, outermost first."""
    present: Mask | None
    """Which rows have the feature, or None if all do."""

    def padded(self, padding: Any, absent: Any) -> NDArray[Any]:
        """Return one dense array. `padding` fills short lists, and `absent` fills missing rows of fixed shape."""
        cells = self.cells
        for offsets in reversed(self.levels):
            lengths = np.diff(offsets)
            cells = _scatter(cells, np.arange(lengths.max(initial=0)) < lengths[:, None], padding)
        return cells if self.levels or self.present is None else _scatter(cells, self.present, absent)

    def ragged(self, absent: Any) -> NDArray[Any]:
        """Return nested object arrays, one level for each variable-length dimension."""
        if not self.levels:
            return self.padded(absent, absent)
        cells = self.cells
        for offsets in reversed(self.levels):
            cells = np.fromiter([cells[a:b] for a, b in pairwise(offsets.tolist())], object, len(offsets) - 1)
        return cells


def flatten(column: pa.Array, manifest: Manifest, name: str) -> FlatColumn:
    """Flatten the column of the feature `name`. The cells are a writable copy."""
    info, present = manifest.all_features[name], validity_mask(column)
    shape = [-1] * (name in manifest.feature_lists) + info.shape
    levels = []
    if present is not None and shape[:1] != [-1]:
        column = column.drop_null()
    for dimension in shape:
        offsets = offsets_of(column)
        column = column.values.slice(offsets[0], offsets[-1] - offsets[0])
        if dimension == -1:
            levels.append(offsets - offsets[0])
    if is_text(column.type):
        values = np.fromiter(column.to_pylist(), object, len(column))
    elif info.raw == "bool":
        values = numbers_of(column.cast(pa.uint8()), np.bool_).copy()
    else:
        values = numbers_of(column, value_type(info)).copy()
    return FlatColumn(values.reshape(-1, *shape[len(levels) :]), levels, present)


class NumpyConverter:
    """Converts Arrow batches to the form that a NumPy or PyTorch loader was asked for."""

    def __init__(self, manifest: Manifest, lists: str, fill: Mapping[str, Any] | None, label: Names | None) -> None:
        check_names("form of lists", [lists], ["padded", "ragged"])
        self._manifest, self._padded, self._label = manifest, lists == "padded", label
        self._fillers = fillers(manifest, fill)

    def batch(self, batch: pa.RecordBatch) -> Any:
        """Return a batch as NumPy arrays."""
        return split_label(self._arrays(batch), self._label)

    def plain_batch(self, batch: pa.RecordBatch) -> Any:
        """Return a batch with Python lists in place of object arrays, which PyTorch does not accept."""
        return split_label({name: _objects_to_lists(array) for name, array in self._arrays(batch).items()}, self._label)

    def plain_records(self, batch: pa.RecordBatch) -> Iterator[Any]:
        """Yield a batch's records one by one, in the form of `plain_batch`."""
        arrays = self._arrays(batch)
        for values in zip(*map(_objects_to_lists, arrays.values()), strict=True):
            yield split_label(dict(zip(arrays, values, strict=True)), self._label)

    def _arrays(self, batch: pa.RecordBatch) -> dict[str, NDArray[Any]]:
        arrays = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            flat, (padding, absent) = flatten(column, self._manifest, name), self._fillers[name]
            arrays[name] = flat.padded(padding, absent) if self._padded else flat.ragged(absent)
        return arrays


def _scatter(cells: NDArray[Any], mask: Mask, filler: Any) -> NDArray[Any]:
    """Return an array that has the cells where `mask` is true, and `filler` elsewhere."""
    scattered = np.empty((*mask.shape, *cells.shape[1:]), cells.dtype)
    scattered.fill(filler)
    scattered[mask] = cells
    return scattered


def _objects_to_lists(value: Any) -> Any:
    return (
        [_objects_to_lists(item) for item in value]
        if isinstance(value, np.ndarray) and value.dtype == object
        else value
    )
