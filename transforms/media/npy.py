"""Read NumPy's .npy files as nested lists. Nothing is ever unpickled."""

import io
import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from recordmill.schemas.reasons import Reason
from recordmill.transforms.kernels.arrays import STRING, leaf_type
from recordmill.transforms.media.errors import UnusableFile, check_size
from recordmill.transforms.sources.formats.tables import from_numpy

Form = tuple[int, str]
"""An array's number of dimensions and its type."""


def read_array(content: bytes, limit: int) -> NDArray[Any]:
    """Parse a .npy file without copying its values. `limit` is `limits.max_record_size`."""
    file = io.BytesIO(content)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read_header(file)
    except Exception:  # The header is Python source, so parsing can raise many kinds of error.
        raise UnusableFile("is not a .npy file") from None
    if dtype.kind not in "biufUS" or not dtype.itemsize or (dtype.kind == "f" and dtype.itemsize > 8):
        raise UnusableFile(f"holds values of type {dtype}; save it as an array of numbers or text")
    # An array without values can still have any number of empty rows.
    check_size(8 * max(math.prod(shape[:level]) for level in range(len(shape) or 1)), limit, "has rows that take")
    try:
        array = np.ndarray(shape, dtype, content, file.tell(), order="F" if fortran else "C")
    except (TypeError, ValueError, OverflowError):
        raise UnusableFile(f"is cut short: it does not hold the {shape} values that its header states") from None
    return array.astype("float32" if dtype.name == "float16" else dtype.newbyteorder("="), copy=False)


def form_of(array: NDArray[Any]) -> Form:
    return array.ndim, {"U": "str", "S": "bytes"}.get(array.dtype.kind, array.dtype.name)


def cast_to_form(array: NDArray[Any], form: Form, first: str, *, may_round: bool = False) -> NDArray[Any]:
    """Cast an array to the `form` of the step's first file, or raise `UnusableFile` if a value would change.

    Args:
        first: How to refer to the first file in a message.
        may_round: Whether values may be rounded to a float type.
    """
    dimensions, kind = form_of(array)
    if dimensions != form[0]:
        raise UnusableFile(f"has {dimensions} dimensions, but {first} has {form[0]}", Reason.WRONG_SHAPE)
    if kind == form[1]:
        return array
    if not {kind, form[1]} & {"str", "bytes"}:
        with np.errstate(all="ignore"):
            converted = array.astype(form[1])
            same = (converted == array) & (converted.astype(array.dtype) == array)
        if converted.dtype.kind == "f":
            same |= np.isnan(array) | (may_round & np.isfinite(converted))
        if same.all():
            return converted
    raise UnusableFile(f"holds {kind} values that do not fit {form[1]}, the type of {first}", Reason.WRONG_TYPE)


def to_arrow_row(array: NDArray[Any]) -> pa.Array:
    """Convert a NumPy array to an Arrow array of one row."""
    try:
        row = from_numpy(array[np.newaxis])
    except (ValueError, SystemError):  # NumPy does not check its characters.
        row = None
    if row is None or (array.dtype.kind == "U" and leaf_type(row.type) != STRING):
        raise UnusableFile("holds text that is not Unicode")
    return row
