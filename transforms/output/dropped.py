"""The files that name each dropped row and its match are written here, in source order."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.transforms.accounting.dropped import DROPPED, PAIRS_FILE, SHOWN, TEXTS
from recordmill.transforms.dataset.versions import WORK
from recordmill.transforms.kernels.arrays import STRING, Indices, canonical, joined_bytes, number_array, take
from recordmill.transforms.output.rejects import FileNames, numbered_path
from recordmill.transforms.rows.batch import LINE_BITS, file_and_line
from recordmill.transforms.shuffle.buckets import Bucket
from recordmill.transforms.storage import storage

FOLDER = "dropped"
Pairs = dict[str, list[dict[str, Any]]]


def write_pairs(pairs: Pairs, folder: str) -> None:
    """Leave the report its pairs, if there are any."""
    if pairs:
        storage.write_bytes(storage.join(folder, WORK, PAIRS_FILE), json.dumps(pairs).encode())


def write_dropped(bucket: Bucket, folder: str, files: FileNames) -> str | None:
    """Write the dropped rows in a bucket of the rejects' exchange, if any, and return the relative path."""
    if not bucket.nbytes(DROPPED):
        return None
    path = numbered_path(bucket.index, FOLDER)
    with storage.open_write(storage.join(folder, path)) as file:
        for lines in dropped_lines(bucket, files):
            file.write(lines)
    return path


def dropped_lines(bucket: Bucket, files: FileNames) -> Iterator[bytes]:
    """Yield the JSON lines of a bucket's dropped rows, many at a time. `files` names each input."""
    for table in bucket.ranges(DROPPED, ["match"]):
        table = table.sort_by([(name, "ascending") for name in ("position", "match", "step")])
        row, match = (_places(table[name].to_numpy(), files) for name in ("position", "match"))
        yield joined_bytes(*row, ', "step": ', canonical(table["step"]), ', "match": ', *match, "}}\n")


def _places(positions: Indices, files: FileNames) -> tuple[pa.Array, pa.Array]:
    """Return the start of an object with each row's file, and its line."""
    inputs, input_of = np.unique(positions >> LINE_BITS, return_inverse=True)
    names = [json.dumps(_printable(files[index]), ensure_ascii=False) for index in inputs]
    openings = pa.array([f'{{"file": {name}, "line": ' for name in names], STRING)
    return take(openings, input_of), number_array(positions & (1 << LINE_BITS) - 1)


def first_pairs(bucket: Bucket, files: FileNames) -> Pairs:
    """Return the first pairs of each step. Each of their sides has a file, a line and a text."""
    by_step: dict[str, dict[tuple[int, ...], dict[str, Any]]] = {}
    for table in bucket.tables(TEXTS):
        for step, pair, side, position, text in map(json.loads, table["excerpt"].to_pylist()):
            file, line = file_and_line(position)
            sides = by_step.setdefault(step, {}).setdefault(tuple(pair), {})
            sides[side] = {"file": _printable(files[file]), "line": line, "text": text}
    return {step: [pairs[order] for order in sorted(pairs)[:SHOWN]] for step, pairs in by_step.items()}


def _printable(name: str) -> str:
    return name.encode(errors="replace").decode()
