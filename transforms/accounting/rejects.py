"""Rejected rows travel to the writer of the reject files as tables, on three sides of an exchange.

A reject says why a row was rejected. What the row held travels apart, under the id of its original, since one source
row may have very many rejected children and must be kept only once.
"""

import base64
import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.accounting.stages import Stage
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, number_array, take
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.faults import Fault
from recordmill.transforms.rows.originals import by_source
from recordmill.transforms.rows.shared import unshared_sizes

REJECTS, CONTENTS, ORIGINALS = "rejects", "contents", "originals"
"""The sides. Every table has the columns `position` and `original_id`.

`REJECTS` adds the row's `index` in its last fan-out, and `detail`: the JSON members that follow file and line.
`CONTENTS` adds the original as JSON, in `content`. `ORIGINALS` has it as it was read, in case a child is rejected.
"""
_CHEAP_TO_COPY = 256
_WORTH_REMEMBERING = 4096

_to_json = json.JSONEncoder(ensure_ascii=False).encode


class RejectTables:
    """Holds one worker's tables until they are drained."""

    def __init__(self) -> None:
        self.tables: list[tuple[str, pa.Table]] = []
        self._large_originals_sent: set[int] = set()

    def drain(self) -> Iterator[tuple[str, pa.Table]]:
        while self.tables:
            yield self.tables.pop()

    def add(self, stage: Stage, batch: Batch, rows: Indices, fault: Fault) -> None:
        """Add the rejects of some rows of a batch, and the content of their originals."""
        common = f'"reason": "{fault.reason.value}", "step": {_to_json(stage.name)}'
        details = [f'{common}, "message": {_to_json(fault.describe(row))}' for row in rows.tolist()]
        index = batch.fan[-1][rows] if batch.fan else np.zeros(len(rows), np.int64)
        self._append(REJECTS, batch, rows, index=number_array(index), detail=_text_column(details))
        if fault.whole:
            contents = _text_column([_to_json(plain(fault.whole(row))) for row in rows.tolist()])
        elif batch.originals is None or batch.origin is None:
            columns = {name: _listed(take(column, rows)) for name, column in batch.columns.items()}
            wholes = ({name: values[at] for name, values in columns.items()} for at in range(len(rows)))
            contents = _text_column([_to_json(plain(whole)) for whole in wholes])
        else:
            rows = self._first_of_each_original(batch, rows)
            contents = originals_as_json(take(batch.originals, batch.origin[rows]))
        self._append(CONTENTS, batch, rows, content=contents)

    def originals_to_carry(self, batch: Batch) -> pa.Array | None:
        """Return each row's original or, where a fan-out would repeat large ones, send those ahead and return nulls."""
        if batch.originals is None or batch.origin is None:
            return None
        if batch.fan:
            sizes = unshared_sizes(batch.originals)
            if sizes[batch.origin].sum() > 2 * sizes[np.unique(batch.origin)].sum() + _CHEAP_TO_COPY * len(batch):
                rows = self._first_of_each_original(batch, np.arange(len(batch)))
                self._append(ORIGINALS, batch, rows, content=take(batch.originals, batch.origin[rows]))
                return pa.nulls(len(batch), batch.originals.type)
        return take(batch.originals, batch.origin)

    def _first_of_each_original(self, batch: Batch, rows: Indices) -> Indices:
        """Choose a row for each original that the batch holds, but for the large ones that were sent before."""
        assert batch.originals is not None and batch.origin is not None
        if not batch.fan:
            return rows
        rows = rows[batch.originals.is_valid().to_numpy(zero_copy_only=False)[batch.origin[rows]]]
        ids, firsts = np.unique(_original_ids(batch, rows), return_index=True)
        rows = rows[firsts]
        large = np.flatnonzero(unshared_sizes(batch.originals)[batch.origin[rows]] > _WORTH_REMEMBERING)
        repeated = [at for at in large.tolist() if int(ids[at]) in self._large_originals_sent]
        self._large_originals_sent.update(ids[large].tolist())
        return np.delete(rows, repeated)

    def _append(self, side: str, batch: Batch, rows: Indices, **columns: pa.Array) -> None:
        position, ids = number_array(batch.position[rows]), number_array(_original_ids(batch, rows))
        self.tables.append((side, pa.table({"position": position, "original_id": ids, **columns})))


def originals_as_json(originals: pa.Array) -> pa.Array:
    if sources := by_source(originals):
        texts = [pc.if_else(each.is_valid(), originals_as_json(each), None) for each in sources]
        return pc.coalesce(*texts).fill_null("null")
    values = _listed(originals)
    if originals.type == BINARY:
        values = [None if text is None else text.decode(errors="backslashreplace") for text in values]
    return _text_column([_to_json(plain(value)) for value in values])


def plain(value: Any) -> Any:
    """Return a value as strict JSON can hold it: bytes become `{"base64": ...}`, and NaN and dates become text."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)


def _original_ids(batch: Batch, rows: Indices) -> Indices:
    """Return an id for the original of each row. A row that has none stands for itself."""
    fan = batch.fan if batch.originals is None else batch.fan[: batch.origin_depth]
    return combine(0, batch.position[rows], *(index[rows] for index in fan))


def _text_column(texts: list[str]) -> pa.Array:
    return pa.array([text.encode(errors="replace") for text in texts], BINARY).view(STRING)


def _listed(values: pa.Array) -> list[Any]:
    try:
        return values.to_pylist()
    except OverflowError:  # A date that Python cannot hold.
        return [values[row : row + 1].to_string(window=1 << 30, skip_new_lines=True) for row in range(len(values))]
