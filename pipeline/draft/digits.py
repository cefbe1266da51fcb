"""Whether floats would keep all the digits of some numbers."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import offsets_of

_FLOAT32_EXACT, _FLOAT32_DIGITS, _FLOAT64_DIGITS = 2**24, 6, 15
_COMPARED = 8


def float32_changes_large(numbers: NDArray[np.int64 | np.float64]) -> bool:
    """Return whether float32 would turn a number that int64 could hold into another."""
    large = numbers[((numbers > _FLOAT32_EXACT) | (numbers < -_FLOAT32_EXACT)) & (np.abs(numbers) < 2.0**63)]
    with np.errstate(invalid="ignore"):
        return bool((large.astype(np.float32).astype(large.dtype) != large).any())


def float32_loses_digits(numbers: NDArray[np.float64]) -> bool:
    """Return whether a number, as a float32, would neither equal what it was nor print so."""
    with np.errstate(all="ignore"):
        numbers = numbers[np.isfinite(numbers) & (numbers.astype(np.float32) != numbers)]
        scale = 10.0 ** (_FLOAT32_DIGITS - 1 - np.floor(np.log10(np.abs(numbers))))
        is_short = (np.round(numbers * scale) / scale == numbers) & (scale >= 1) & (scale < 1e30)
        printed = pa.array(numbers[~is_short].astype(np.float32)).cast(pa.string())
    return not np.array_equal(printed.cast(pa.float64()).to_numpy(), numbers[~is_short])


def float64_loses_digits(cells: pa.Array, numbers: NDArray[np.float64]) -> bool:
    """Return whether numbers lost digits of the cells that they come from. Of fractions, the longest are compared."""
    lengths = np.diff(offsets_of(cells))
    is_large = (np.abs(numbers) >= 2**53).any()
    if is_large and pc.any(pc.match_substring_regex(cells, r"^\s*[+-]?\d{16,}\s*$")).as_py():
        return True  # An id, even if this one happens to fit.
    if (lengths > _FLOAT64_DIGITS).any():
        lengths = np.diff(offsets_of(pc.ascii_rtrim(cells, "0")))
    long = np.flatnonzero(lengths > _FLOAT64_DIGITS)
    longest = long[np.argsort(lengths[long], kind="stable")[-_COMPARED:]]
    return not all(_survives(cells[int(row)].as_py().replace(",", ".")) for row in longest)


def _survives(text: str) -> bool:
    """Return whether text is its float64 in the shortest form, or rounded to as many digits as it has."""
    try:
        number, written = float(text), Decimal(text)
    except ValueError:  # A padded spelling of a missing value.
        return True
    return not written.is_finite() or written in (
        Decimal(repr(number)),
        Decimal(f"{number:.{len(written.as_tuple().digits) - 1}e}"),
    )
