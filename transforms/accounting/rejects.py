"""The tables in which rejected rows travel through a shuffle to the writer of the reject files.

A reject says only why a row was rejected. The source row travels separately, under an `original_id`, since it may have
very many rejected children and must be kept only once.
"""

import base64
import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.accounting.counts import Stage
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, number_array, take
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.row_errors import RowError
from recordmill.transforms.rows.shared import unshared_sizes

REJECTS, CONTENTS, ORIGINALS = "rejects", "contents", "originals"
"""The shuffle tags. Every table has the columns `position` and `original_id`.

`REJECTS` adds the row's `index` in its last fan-out, and `detail`: the JSON fields that follow file and line.
`CONTENTS` adds the original as JSON, in `content`. `ORIGINALS` has it unconverted, in case a child is rejected later.
"""
_CHEAP_TO_COPY = 256
_LARGE_ORIGINAL_BYTES = 4096
_SOURCE_FIELD = "original in the source "

_to_json = json.JSONEncoder(ensure_ascii=False).encode


class RejectTables:
    """One worker's reject tables, each with its shuffle tag, until they are drained."""

    def __init__(self) -> None:
        self.tables: list[tuple[str, pa.Table]] = []
        self._large_originals_sent: set[int] = set()

    def drain(self) -> Iterator[tuple[str, pa.Table]]:
        while self.tables:
            yield self.tables.pop()

    def add(self, stage: Stage, batch: Batch, rows: Indices, row_error: RowError) -> None:
        """Add the rejects of some rows of a batch, and the content of their originals."""
        reason, messages = row_error.reason.value, map(row_error.describe, rows.tolist())
        common = f'"reason": "{reason}", "step": {_to_json(stage.name)}'
        details = [f'{common}, "message": {_to_json(message)}' for message in messages]
        index = batch.child_indices[-1][rows] if batch.child_indices else np.zeros(len(rows), np.int64)
        self._append(REJECTS, batch, rows, index=number_array(index), detail=_text_column(details))
        if row_error.original:
            contents = _json_column(map(row_error.original, rows.tolist()))
        elif batch.originals is None or batch.original_index is None:
            columns = {name: _to_pylist(take(column, rows)) for name, column in batch.columns.items()}
            contents = _json_column({name: values[at] for name, values in columns.items()} for at in range(len(rows)))
        else:
            rows = self._first_of_each_original(batch, rows)
            contents = originals_as_json(take(batch.originals, batch.original_index[rows]))
        self._append(CONTENTS, batch, rows, content=contents)

    def originals_for_shuffle(self, batch: Batch) -> pa.Array | None:
        """Return the original of each row, to send along with it.

        Where a fan-out would repeat large originals, they are sent once with the rejects instead, and nulls are
        returned.
        """
        if batch.originals is None or batch.original_index is None:
            return None
        if batch.child_indices:
            sizes = unshared_sizes(batch.originals)
            if sizes[batch.original_index].sum() > 2 * sizes[
                np.unique(batch.original_index)
            ].sum() + _CHEAP_TO_COPY * len(batch):
                rows = self._first_of_each_original(batch, np.arange(len(batch)))
                self._append(ORIGINALS, batch, rows, content=take(batch.originals, batch.original_index[rows]))
                return pa.nulls(len(batch), batch.originals.type)
        return take(batch.originals, batch.original_index)

    def _first_of_each_original(self, batch: Batch, rows: Indices) -> Indices:
        """Choose one of the rows for each original, skipping large originals that were sent before."""
        assert batch.originals is not None and batch.original_index is not None
        if not batch.child_indices:
            return rows
        rows = rows[batch.originals.is_valid().to_numpy(zero_copy_only=False)[batch.original_index[rows]]]
        ids, firsts = np.unique(_original_ids(batch, rows), return_index=True)
        rows = rows[firsts]
        large = np.flatnonzero(unshared_sizes(batch.originals)[batch.original_index[rows]] > _LARGE_ORIGINAL_BYTES)
        repeated = [at for at in large.tolist() if int(ids[at]) in self._large_originals_sent]
        self._large_originals_sent.update(ids[large].tolist())
        return np.delete(rows, repeated)

    def _append(self, tag: str, batch: Batch, rows: Indices, **columns: pa.Array) -> None:
        position, ids = number_array(batch.position[rows]), number_array(_original_ids(batch, rows))
        self.tables.append((tag, pa.table({"position": position, "original_id": ids, **columns})))


def wrap_originals(originals: pa.Array, source: str) -> pa.Array:
    """Put one source's originals into a struct field named after the source.

    Formats keep their originals in different types. Wrapped like this, those of several sources can be concatenated.
    """
    return pa.StructArray.from_arrays([originals], [_SOURCE_FIELD + source])


def originals_as_json(originals: pa.Array) -> pa.Array:
    """Return each original as JSON text."""
    if sources := _unwrap_sources(originals):
        texts = [pc.if_else(each.is_valid(), originals_as_json(each), None) for each in sources]
        return pc.coalesce(*texts).fill_null("null")
    values = _to_pylist(originals)
    if originals.type == BINARY:
        values = [None if text is None else text.decode(errors="backslashreplace") for text in values]
    return _json_column(values)


def to_jsonable(value: Any) -> Any:
    """Convert a value for strict JSON: bytes become `{"base64": ...}`, and NaN and dates become text."""
    if isinstance(value, dict):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _original_ids(batch: Batch, rows: Indices) -> Indices:
    """Return an id for the original of each row. A row without an original is its own."""
    child_indices = batch.child_indices if batch.originals is None else batch.child_indices[: batch.original_depth]
    return combine(0, batch.position[rows], *(index[rows] for index in child_indices))


def _unwrap_sources(originals: pa.Array) -> list[pa.Array]:
    """Undo `wrap_originals`: return an array for each source, null in the rows of the others, or [] if not wrapped."""
    kind = originals.type
    is_wrapped = pa.types.is_struct(kind) and kind.num_fields and kind.field(0).name.startswith(_SOURCE_FIELD)
    return originals.flatten() if is_wrapped else []


def _json_column(values: Iterable[Any]) -> pa.Array:
    return _text_column([_to_json(to_jsonable(value)) for value in values])


def _text_column(texts: list[str]) -> pa.Array:
    return pa.array([text.encode(errors="replace") for text in texts], BINARY).view(STRING)


def _to_pylist(values: pa.Array) -> list[Any]:
    try:
        return values.to_pylist()
    except OverflowError:  # A date that Python cannot hold.
        return [values[row : row + 1].to_string(window=1 << 30, skip_new_lines=True) for row in range(len(values))]
