"""The formats with types of their own use this module to make columns of NumPy arrays, and to number rows from 1."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, canonical, list_array
from recordmill.transforms.rows.batch import position_of
from recordmill.transforms.sources.parts import InputFile
from recordmill.transforms.sources.reader import ReadPlan
from recordmill.transforms.storage import glance
from recordmill.transforms.storage.archives.members import in_zip
from recordmill.transforms.storage.streams import compression_of, open_input, open_stored

MOST_ROWS = 1 << 16
"""The most rows in a batch, however small they are."""


def row_positions(file: InputFile, before: int, count: int) -> Indices:
    return position_of(file.index, before + 1) + np.arange(count)


def from_numpy(array: NDArray[Any]) -> pa.Array:
    """Return an array as a column, its further dimensions as lists. Raise TypeError for values that Arrow lacks."""
    if array.dtype.names:
        flat = array.reshape(-1)
        column = pa.StructArray.from_arrays([from_numpy(flat[name]) for name in array.dtype.names], array.dtype.names)
    else:
        column = _from_flat(array.astype(array.dtype.newbyteorder("="), copy=False).ravel())
    return nested(column, array.shape)


def nested(items: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Return the flat items of an array of that shape as one list for each row."""
    for axis in range(len(shape) - 1, 0, -1):
        items = list_array(np.arange(math.prod(shape[:axis]) + 1) * shape[axis], items)
    return items


def _from_flat(array: NDArray[Any]) -> pa.Array:
    kind = array.dtype.kind
    if kind in "SU":
        try:
            return pa.array(array.tolist(), STRING if kind == "U" else BINARY)
        except UnicodeError:
            return pa.array([text.encode(errors="surrogatepass") for text in array.tolist()], BINARY)
    if kind in "Mm" and np.datetime_data(array.dtype) not in [(unit, 1) for unit in ("s", "ms", "us", "ns")]:
        array = array.astype(f"{kind}8[us]")
    if kind not in "biufMm" or array.itemsize > 8:
        raise TypeError(f"values of type {array.dtype} cannot be read")
    return canonical(pa.array(array))


def at_least(column: pa.Array, floor: pa.DataType | None) -> pa.Array:
    """Return the column in the wider of its own type and `floor`, where there is one that keeps every value."""
    if floor is None or floor == column.type:
        return column
    try:
        schemas = [pa.schema([("column", kind)]) for kind in (floor, column.type)]
        wider = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
        return column if "binary" in str(wider) and "string" in str(column.type) else column.cast(wider)
    except pa.ArrowException:
        return column


def floor_of(read_plan: ReadPlan, name: str) -> pa.DataType | None:
    """Return the type that a column had in the first file, or None if the spec changes it."""
    return None if name in read_plan.types or name in read_plan.options.lists else read_plan.seen.get(name)


def is_packed(path: str, signature: bytes) -> bool:
    """Return whether a file is compressed as a whole. Some writers add the suffix when only its parts are."""
    if compression_of(path) is None:
        return False
    with open_stored(path) as file:
        return file.read(len(signature)) != signature


@contextmanager
def open_seekable(path: str, signature: bytes) -> Iterator[BinaryIO]:
    """Open a file of a format that starts with `signature`. A compressed one is unpacked to a temporary file."""
    packed = is_packed(path, signature)
    if not packed and not in_zip(path):
        with open_stored(path) as file:
            yield file
        return
    with tempfile.TemporaryFile() as unpacked:
        with open_input(path) if packed else open_stored(path) as stream:
            shutil.copyfileobj(stream if packed else glance.metered(stream, "gzip"), unpacked, 1 << 20)
        unpacked.seek(0)
        yield unpacked
