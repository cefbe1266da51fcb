"""The mean and the deviation from exact sums, which do not depend on the order of the values."""

import math
from fractions import Fraction

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, numbers_of
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel

# A float64 is a whole multiple of 2 ** -1074, and below 2 ** 1024. Sums are kept in that unit, as digits of 32 bits
# that are held in 64, so that 2 ** 29 values can be added before any carry is needed.
_UNIT_BITS, _DIGIT_BITS = 1074, 32
_SUM_DIGITS, _SQUARE_DIGITS = 68, 134
_MAX_WITHOUT_CARRY = 1 << 28


class Moments:
    """The count, minimum, maximum, sum and sum of squares of finite numbers.

    Incremental datasets store pickles of this class, so its name and its attributes' names must stay.
    """

    needs_draws = False

    def __init__(self) -> None:
        self.count, self.least, self.most = 0, math.inf, -math.inf
        self._sum = self._squares = 0
        self._digits, self._in_digits = np.zeros(_SUM_DIGITS + _SQUARE_DIGITS, np.int64), 0

    @property
    def nbytes(self) -> int:
        return self._digits.nbytes

    def add(self, values: pa.Array, draws: Indices | None) -> None:
        numbers = numbers_of(values, np.float64)
        self.count += len(numbers)
        self.least, self.most = min(self.least, float(numbers.min())), max(self.most, float(numbers.max()))
        for start in range(0, len(numbers), _MAX_WITHOUT_CARRY):
            if self._in_digits > _MAX_WITHOUT_CARRY:
                self._carry()
            piece = numbers[start : start + _MAX_WITHOUT_CARRY]
            _add_exactly(piece.view(np.int64), self._digits)
            self._in_digits += len(piece)

    def merge(self, other: "Moments") -> None:
        other._carry()
        self.count += other.count
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        self._sum, self._squares = self._sum + other._sum, self._squares + other._squares

    def mean(self) -> float:
        self._carry()
        return float(Fraction(self._sum, self.count << _UNIT_BITS))

    def deviation(self) -> float:
        """Return the population's standard deviation."""
        self._carry()
        extra_bits = 64
        root = math.isqrt((self.count * self._squares - self._sum**2) << (2 * extra_bits))
        return float(Fraction(root, self.count << (_UNIT_BITS + extra_bits)))

    def _carry(self) -> None:
        self._sum += _digits_to_int(self._digits[:_SUM_DIGITS])
        self._squares += _digits_to_int(self._digits[_SUM_DIGITS:])
        self._digits, self._in_digits = np.zeros_like(self._digits), 0


def _digits_to_int(digits: Indices) -> int:
    return sum(int(digits[index]) << (_DIGIT_BITS * index) for index in np.flatnonzero(digits).tolist())


@kernel
def _add_exactly(bits: Ints, digits: OutInts) -> None:
    """Add float64 values, given by their bits, to the digits of the sum and of the sum of squares."""
    for value in bits:
        exponent = (value >> 52) & 0x7FF
        mantissa = (value & ((1 << 52) - 1)) | ((1 << 52) if exponent else 0)
        shift = max(exponent - 1, 0)
        _add_shifted(digits, mantissa, shift, -1 if value < 0 else 1)
        high, low = mantissa >> 27, mantissa & ((1 << 27) - 1)
        shift = 2 * shift + _SUM_DIGITS * _DIGIT_BITS
        _add_shifted(digits, low * low, shift, 1)
        _add_shifted(digits, 2 * high * low, shift + 27, 1)
        _add_shifted(digits, high * high, shift + 54, 1)


@inline
def _add_shifted(digits: OutInts, value: int, shift: int, sign: int) -> None:
    """Add a value of up to 54 bits, shifted left, to three neighbouring digits."""
    index, bits, mask = shift >> 5, shift & 31, (1 << _DIGIT_BITS) - 1
    rest = value >> (_DIGIT_BITS - bits)
    digits[index] += sign * (((value & mask) << bits) & mask)
    digits[index + 1] += sign * (rest & mask)
    digits[index + 2] += sign * (rest >> _DIGIT_BITS)
