"""Arrow columns as NumPy arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.loaders.options import Names, check_names, labelled, value_type
from recordmill.loaders.padding import fillers
from recordmill.schemas.manifest import Manifest
from recordmill.transforms.kernels.arrays import Indices, Mask, is_text, numbers_of, offsets_of
from recordmill.transforms.records.decode.shards import present_in


@dataclass(frozen=True)
class Flat:
    """A column as its cells of fixed shape, end to end, and how they form lists."""

    cells: NDArray[Any]
    levels: list[Indices]
    """The offsets of each dimension of varying length, outermost first."""
    present: Mask | None

    def padded(self, padding: Any, absent: Any) -> NDArray[Any]:
        """One array, as long in each dimension as its longest list."""
        cells = self.cells
        for offsets in reversed(self.levels):
            lengths = np.diff(offsets)
            cells = _spread(cells, np.arange(lengths.max(initial=0)) < lengths[:, None], padding)
        return cells if self.levels or self.present is None else _spread(cells, self.present, absent)

    def ragged(self, absent: Any) -> NDArray[Any]:
        """An object array of arrays for each dimension of varying length."""
        if not self.levels:
            return self.padded(absent, absent)
        cells = self.cells
        for offsets in reversed(self.levels):
            cells = np.fromiter([cells[a:b] for a, b in pairwise(offsets.tolist())], object, len(offsets) - 1)
        return cells


def flatten(column: pa.Array, manifest: Manifest, name: str) -> Flat:
    """The cells are a copy, which the caller may write to."""
    info, present = manifest.all_features[name], present_in(column)
    shape = [-1] * (name in manifest.feature_lists) + info.shape
    levels = []
    if present is not None and shape[:1] != [-1]:
        column = column.drop_null()
    for dimension in shape:
        offsets = offsets_of(column)
        column = column.values.slice(offsets[0], offsets[-1] - offsets[0])
        levels += [offsets - offsets[0]] if dimension == -1 else []
    if is_text(column.type):
        values = np.fromiter(column.to_pylist(), object, len(column))
    elif info.raw == "bool":
        values = numbers_of(column.cast(pa.uint8()), np.bool_).copy()
    else:
        values = numbers_of(column, value_type(info)).copy()
    return Flat(values.reshape(-1, *shape[len(levels) :]), levels, present)


class Converter:
    def __init__(self, manifest: Manifest, lists: str, fill: Mapping[str, Any] | None, label: Names | None) -> None:
        check_names("form of lists", [lists], ["padded", "ragged"])
        self._manifest, self._padded, self._label = manifest, lists == "padded", label
        self._fillers = fillers(manifest, fill)

    def batch(self, batch: pa.RecordBatch) -> Any:
        return labelled(self._arrays(batch), self._label)

    def plain_batch(self, batch: pa.RecordBatch) -> Any:
        """With lists in place of object arrays, which PyTorch does not take."""
        return labelled({name: _plain(array) for name, array in self._arrays(batch).items()}, self._label)

    def plain_records(self, batch: pa.RecordBatch) -> Iterator[Any]:
        arrays = self._arrays(batch)
        for values in zip(*map(_plain, arrays.values()), strict=True):
            yield labelled(dict(zip(arrays, values, strict=True)), self._label)

    def _arrays(self, batch: pa.RecordBatch) -> dict[str, NDArray[Any]]:
        arrays = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            flat, (padding, absent) = flatten(column, self._manifest, name), self._fillers[name]
            arrays[name] = flat.padded(padding, absent) if self._padded else flat.ragged(absent)
        return arrays


def _spread(cells: NDArray[Any], places: Mask, filler: Any) -> NDArray[Any]:
    spread = np.empty((*places.shape, *cells.shape[1:]), cells.dtype)
    spread.fill(filler)
    spread[places] = cells
    return spread


def _plain(value: Any) -> Any:
    return [_plain(item) for item in value] if isinstance(value, np.ndarray) and value.dtype == object else value
