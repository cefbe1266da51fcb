"""Convert numbers to and from the byte strings of `raw` and `quantize` features. Quantization follows YouTube-8M."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.schemas.reasons import Reason
from recordmill.transforms.rows.row_errors import RowError, row_errors_at

Range = tuple[float, float]


def stored_dtype(raw: str | None) -> np.dtype[Any]:
    """Return the type of each stored number. Without `raw`, the numbers are quantized."""
    return np.dtype(raw or "uint8").newbyteorder("<")


def pack(numbers: NDArray[Any], raw: str | None, quantize: Range | None) -> NDArray[Any]:
    """Convert numbers to their stored type. The result is arbitrary for those that `range_errors` reports."""
    with np.errstate(over="ignore", invalid="ignore"):
        if quantize:
            low, high = quantize
            numbers = np.rint((np.clip(numbers, low, high) - low) * 255 / (high - low))
        return numbers.astype(stored_dtype(raw), copy=False)


def unpack(stored: NDArray[np.uint8], raw: str | None, quantize: Range | None) -> NDArray[Any]:
    """Return the numbers in stored bytes. Quantized ones become float32, as YouTube-8M's readers expect."""
    if not quantize:
        return stored.view(stored_dtype(raw))
    low, high = quantize
    return (np.arange(256) * (high - low) / 255 + (high - low) / 512 + low).astype(np.float32)[stored]


def range_errors(numbers: NDArray[Any], raw: str | None, quantize: Range | None) -> list[RowError]:
    """Return row errors for the numbers that the stored type cannot hold."""
    if quantize:
        return row_errors_at(np.flatnonzero(np.isnan(numbers)), Reason.OUT_OF_RANGE, "NaN cannot be quantized")
    if numbers.dtype == stored_dtype(raw):
        return []
    stored = pack(numbers, raw, None)
    lost = np.isinf(stored) & np.isfinite(numbers) if stored.dtype.kind == "f" else stored != numbers
    return row_errors_at(
        np.flatnonzero(lost), Reason.OUT_OF_RANGE, lambda at: f"{numbers[at]} is outside the range of {raw}"
    )
