"""A column of file names becomes names here, and a file's content becomes a value."""

import os
from typing import Any

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError
from recordmill.schemas.load import Load
from recordmill.transforms.kernels.arrays import BINARY, STRING, Indices, is_list, items_of
from recordmill.transforms.media import arrays
from recordmill.transforms.rows.cells.convert import describe_type


def file_names(column: pa.Array, options: Load) -> tuple[Indices, list[str | None]]:
    """Return where each row's names begin, and the names of all the rows. An empty cell is a missing name."""
    offsets, names = np.arange(len(column) + 1), column
    while is_list(names.type):
        inner, names = items_of(names)
        offsets = inner[offsets]
    if names.type not in (STRING, BINARY, pa.null()):
        raise SpecError(f"{options.from_!r} holds {describe_type(column.type)}, not file names; derive the name first")
    return offsets, [os.fsdecode(name) if name else None for name in names.to_pylist()]


def decode(content: bytes, options: Load, limit: int) -> tuple[Any, Any]:
    """Return a file's value, as bytes or a NumPy array, and its form: a sample rate, an array's `Form`, or None."""
    if options.as_ == "image":
        from recordmill.transforms.media.images import to_jpeg

        return to_jpeg(content, options.resize, limit), None
    if options.as_ == "audio":
        from recordmill.transforms.media.audio import to_samples

        return to_samples(content, options.sample_rate, limit)
    if options.as_ == "npy":
        array = arrays.read_array(content, limit)
        return array, arrays.form_of(array)
    return content, None
