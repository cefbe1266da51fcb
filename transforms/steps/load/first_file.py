"""Find the first readable file of a `load` step. All others must have its sample rate, or its rank and dtype."""

import functools
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from recordmill.schemas.steps.load import Load
from recordmill.transforms.kernels.arrays import STRING
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.media.decoding import cells_of, decode
from recordmill.transforms.media.errors import UnusableFile
from recordmill.transforms.media.fetching import Fetcher
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import KEY
from recordmill.transforms.steps.base.analysis import Analysis, Observation
from recordmill.transforms.storage import storage


@dataclass(frozen=True, order=True)
class FirstFile:
    """The earliest readable file among some rows. It is both the partial result and the artifact."""

    position: list[int]
    """The `Batch.full_position` of its row. Datasets store it under the key "place"."""
    name: str
    """Empty where the column holds the files' bytes."""
    form: Any = field(compare=False)
    is_large = False

    def describe(self) -> str:
        return f"the first file ({self.name!r})" if self.name else "the first file"

    def table(self) -> pa.Table:
        return pa.table({KEY: [0], "json": pa.array([self.to_json()], STRING)})

    def to_json(self) -> str:
        return json.dumps({"place": self.position, "name": self.name, "form": self.form})


class FindFirstFile(Analysis[FirstFile | None]):
    """Find the first readable file in source order. The artifact is None if there is none."""

    activity = "Finding the first file"
    reports_misses = True

    def __init__(self, name: str, path: str, options: Load, fetcher: Fetcher) -> None:
        """`path` is where in a version's folder the artifact is kept."""
        super().__init__(name)
        self._path, self._options, self._fetcher = path, options, fetcher

    def partial(self, batch: Batch, observation: Observation, earlier: FirstFile | None) -> FirstFile | None:
        offsets, cells = cells_of(batch.column(self._options.from_), self._options)
        for row in sort_order(batch.position, *batch.child_indices).tolist():
            position = list(batch.full_position(row))
            if earlier and earlier.position < position:
                break
            for cell in filter(None, cells[offsets[row] : offsets[row + 1]]):
                try:
                    content = cell if isinstance(cell, bytes) else self._fetcher.read(cell)
                    form = decode(content, self._options, self._fetcher.limit).form
                except UnusableFile:
                    continue
                return FirstFile(position, cell if isinstance(cell, str) else "", form)
        return earlier

    def adjust_for_partition(self, table: pa.Table, rank: int) -> pa.Table:
        first = min(_files_in([table]))
        return replace(first, position=[rank, *first.position]).table()

    def reduce(self, tables: Iterable[pa.Table]) -> pa.Table:
        return min(_files_in(tables)).table()

    def finish(self, reduced: Iterable[pa.Table]) -> FirstFile | None:
        return min(_files_in(reduced), default=None)

    def save(self, artifact: FirstFile | None, folder: str) -> None:
        text = artifact.to_json() if artifact else "null"
        storage.write_bytes(storage.join(folder, self._path), text.encode() + b"\n")

    def settings(self) -> dict[str, Any]:
        return {"as": self._options.as_}

    def loader(self) -> Callable[[str], FirstFile | None]:
        return functools.partial(_load, self._path)


def _files_in(tables: Iterable[pa.Table]) -> list[FirstFile]:
    return [_from_fields(json.loads(text)) for table in tables for text in table["json"].to_pylist()]


def _load(path: str, folder: str) -> FirstFile | None:
    fields = json.loads(storage.read_bytes(storage.join(folder, path)))
    return fields and _from_fields(fields)


def _from_fields(fields: dict[str, Any]) -> FirstFile:
    return FirstFile(fields["place"], fields["name"], fields["form"])
