"""The files of rejected rows are written here, in source order. Only a source row's first reject shows the row."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.transforms.accounting.rejects import CONTENTS, ORIGINALS, REJECTS, originals_as_json
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    canonical,
    joined_bytes,
    number_array,
    numbers_of,
    take,
)
from recordmill.transforms.rows.batch import LINE_BITS
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.shuffle.runs import KEY
from recordmill.transforms.storage import storage

FOLDER = "rejected"
FileNames = Sequence[str] | Mapping[int, str]


def keyed_rejects(element: tuple[str, pa.Table]) -> tuple[str, pa.Table]:
    """Make one of a counter's reject tables ready for the exchange."""
    side, table = element
    return side, table.append_column(KEY, table["position"])


def numbered_path(number: int, folder: str = FOLDER) -> str:
    return f"{folder}/part-{number:05}.jsonl"


def write_rejects(bucket: Bucket, folder: str, files: FileNames) -> str | None:
    """Write one bucket of the exchange, if it has rejects, and return the relative path. `files` names each input."""
    if not bucket.nbytes(REJECTS):
        return None
    path = numbered_path(bucket.index)
    with storage.open_write(storage.join(folder, path)) as file:
        for lines in reject_lines(bucket, files):
            file.write(lines)
    return path


def reject_lines(bucket: Bucket, files: FileNames) -> Iterator[bytes]:
    """Yield the JSON lines of a bucket's rejects, many at a time."""
    shown = np.zeros(0, np.int64)
    for table in bucket.ranges(REJECTS, ["index"]):
        table = table.sort_by([(name, "ascending") for name in ("position", "index", "detail", "original_id")])
        positions, ids = _integers(table, "position"), _integers(table, "original_id")
        distinct, firsts = np.unique(ids, return_index=True)
        is_new = ~np.isin(distinct, shown)
        shown = np.union1d(shown, distinct)
        which = np.full(len(table), -1)
        which[firsts[is_new]] = np.arange(is_new.sum())
        rows = _contents(bucket, distinct[is_new]).take(number_array(which, which >= 0)).fill_null("null")
        inputs, input_of = np.unique(positions >> LINE_BITS, return_inverse=True)
        openings = pa.array([f'{{"file": {_quoted(files[index])}, "line": ' for index in inputs], STRING)
        lines = number_array(positions & (1 << LINE_BITS) - 1)
        yield joined_bytes(take(openings, input_of), lines, ", ", canonical(table["detail"]), ', "row": ', rows, "}\n")


def first_rejects(folder: str, paths: Sequence[str], count: int) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []
    for path in paths:
        with storage.open_read(storage.join(folder, path)) as file:
            while len(found) < count and (line := file.readline()):
                found.append(json.loads(line))
        if len(found) == count:
            break
    return found


def _contents(bucket: Bucket, ids: Indices) -> pa.Array:
    """Return the original of each id as JSON."""
    found_ids, contents = [ids[:0]], [pa.array([], STRING)]
    for side in (CONTENTS, ORIGINALS):
        for table in bucket.tables(side):
            wanted = table.filter(np.isin(_integers(table, "original_id"), ids))
            content = canonical(wanted["content"])
            found_ids.append(_integers(wanted, "original_id"))
            contents.append(content if side == CONTENTS else originals_as_json(content))
    return pa.concat_arrays(contents).take(pc.index_in(ids, number_array(np.concatenate(found_ids))))


def _integers(table: pa.Table, name: str) -> Indices:
    return numbers_of(canonical(table[name]), np.int64)


def _quoted(name: str) -> str:
    return json.dumps(name.encode(errors="replace").decode(), ensure_ascii=False)
