"""The one place where rows are counted, filtered and rejected, so that every row is accounted for."""

import base64
import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, Mask, number_array, take
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.faults import Fault

Tally = Counter[tuple[str, str]]
"""Counts by (stage, what). Rejects are also counted under (REASONS, code)."""
REASONS = "reasons"
STOPPED_EARLY = ("build", "stopped early")

_to_json = json.JSONEncoder(ensure_ascii=False).encode


@dataclass
class RowCounter:
    """Collects counts and rejected rows. A pass that only counts tokens turns `keep_rejects` off."""

    keep_rejects: bool = True
    tally: Tally = field(default_factory=Counter)
    rejects: list[pa.Table] = field(default_factory=list)
    """Tables of position, index within any fan-out, and `detail`: the JSON members that follow file and line."""

    def count(self, stage: str, what: str, rows: int) -> None:
        self.tally[stage, what] += int(rows)

    def sift(self, stage: str, batch: Batch, keep: Mask, faults: Sequence[Fault] = ()) -> Batch:
        """The rows to `keep` that have no fault. The others are rejected if they have one, and else filtered."""
        sound = self.screen(stage, batch, faults)
        self.count(stage, "filtered", (sound & ~keep).sum())
        return batch.filter(sound & keep)

    def reject(self, stage: str, batch: Batch, faults: Sequence[Fault]) -> Batch:
        """The rows without a fault. Each of the others is rejected for its first."""
        return batch.filter(self.screen(stage, batch, faults)) if faults else batch

    def screen(self, stage: str, batch: Batch, faults: Sequence[Fault]) -> Mask:
        """Like `reject`, but gives the mask of the rows that remain."""
        keep = np.ones(len(batch), np.bool_)
        for fault in faults:
            rows = fault.rows[keep[fault.rows]]
            keep[rows] = False
            if len(rows):
                self.count(stage, "rejected", len(rows))
                self.count(REASONS, fault.reason.value, len(rows))
                if self.keep_rejects:
                    self.rejects.append(_reject_table(stage, batch, rows, fault))
        return keep


def _reject_table(stage: str, batch: Batch, rows: Indices, fault: Fault) -> pa.Table:
    common = f'"reason": "{fault.reason.value}", "step": {_to_json(stage)}'
    wholes = [plain(fault.whole(row)) for row in rows.tolist()] if fault.whole else _whole_rows(batch, rows)
    details = [
        f'{common}, "message": {_to_json(fault.describe(row))}, "row": {_to_json(whole)}'.encode(errors="replace")
        for row, whole in zip(rows.tolist(), wholes, strict=True)
    ]
    index = batch.fan[-1][rows] if batch.fan else np.zeros(len(rows), np.int64)
    columns = [number_array(batch.position[rows]), number_array(index), pa.array(details, BINARY).view(STRING)]
    return pa.table(columns, names=["position", "index", "detail"])


def _whole_rows(batch: Batch, rows: Indices) -> list[Any]:
    if batch.originals is None or batch.origin is None:
        columns = {name: _listed(take(column, rows)) for name, column in batch.columns.items()}
        return [plain({name: values[index] for name, values in columns.items()}) for index in range(len(rows))]
    originals = _listed(take(batch.originals, batch.origin[rows]))
    if batch.originals.type == BINARY:
        return [text.decode(errors="backslashreplace") for text in originals]
    return plain(originals)


def _listed(values: pa.Array) -> list[Any]:
    try:
        return values.to_pylist()
    except OverflowError:  # A date that Python cannot hold.
        return [values[row : row + 1].to_string(window=1 << 30, skip_new_lines=True) for row in range(len(values))]


def plain(value: Any) -> Any:
    """A value as strict JSON can hold it: bytes become `{"base64": ...}`, and NaN and dates become text."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return str(value)
