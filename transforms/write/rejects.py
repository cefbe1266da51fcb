"""The files of rejected rows, in source order."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.exchange.buckets import open_buckets
from recordmill.transforms.exchange.runs import KEY, keys_of
from recordmill.transforms.kernels.arrays import STRING, canonical, joined_bytes, take
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.storage import storage

FOLDER = "rejected"
_SIDE = "rejects"


def keyed_rejects(table: pa.Table) -> tuple[str, pa.Table]:
    """One of a ledger's tables, ready for the exchange."""
    return _SIDE, table.rename_columns({"position": KEY})


def write_rejects(element: Any, folder: str, files: Sequence[str]) -> Iterator[str]:
    """Write one output of the exchange, and give the files' relative paths. `files` names each input."""
    for bucket in open_buckets(element):
        table = bucket.table(_SIDE)
        assert table is not None
        table = table.sort_by([(name, "ascending") for name in (KEY, "index", "detail")])
        inputs, which = np.unique(keys_of(table) >> LINE_BITS, return_inverse=True)
        openings = pa.array([f'{{"file": {_quoted(files[index])}, "line": ' for index in inputs], STRING)
        lines = pa.array(keys_of(table) & (1 << LINE_BITS) - 1)
        path = f"{FOLDER}/part-{bucket.index:05}.jsonl"
        content = joined_bytes(take(openings, which), lines, ", ", canonical(table["detail"]), "}\n")
        storage.write_bytes(storage.join(folder, path), content)
        yield path


def first_rejects(folder: str, paths: Sequence[str], count: int) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for path in paths:
        with storage.open_read(storage.join(folder, path)) as file:
            while len(found) < count and (line := file.readline()):
                found.append(json.loads(line))
        if len(found) == count:
            break
    return found


def _quoted(name: str) -> str:
    return json.dumps(name.encode(errors="replace").decode(), ensure_ascii=False)
