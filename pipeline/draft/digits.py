"""Whether floats would keep all the digits of some numbers."""

from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from recordmill.pipeline.draft.extent import spread
from recordmill.transforms.kernels.arrays import offsets_of

_FLOAT32_EXACT, _FLOAT32_DIGITS, _FLOAT64_DIGITS = 2**24, 6, 15
_COMPARED = 1000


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


def float64_loses_digits(cells: pa.Array) -> bool:
    """Return whether float64 would change a number that is written as text. Of long fractions, some are compared."""
    if not (np.diff(offsets_of(cells)) > _FLOAT64_DIGITS).any():
        return False
    long = cells.filter(pc.match_substring_regex(cells, rf"[1-9]([.,]?\d){{{_FLOAT64_DIGITS}}}"))
    if pc.any(pc.match_substring_regex(long, r"^\s*[+-]?\d+\s*$")).as_py():
        return True  # An id, even if this one happens to fit.
    return not all(_survives(cell.as_py().replace(",", ".")) for cell in spread(long, _COMPARED))


def _survives(text: str) -> bool:
    """Return whether text is its float64 in the shortest form, or rounded to as many digits as it has."""
    try:
        number, written = float(text), Decimal(text)
    except ValueError:  # It has marks between thousands.
        return False
    return written in (Decimal(repr(number)), Decimal(f"{number:.{len(written.as_tuple().digits) - 1}e}"))
