"""Two mergeable sketches whose results do not depend on the order of merging."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.hashing import combine, scramble
from recordmill.transforms.kernels.intrinsics import load64, shift_right, trailing_zeros, wrapping_subtract
from recordmill.transforms.kernels.jit import Ints, OutDoubles, OutInts, inline, kernel

_ALL = 2**63 - 1
_NO_WEIGHTS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class PackedKeys:
    """This is what `DistinctKeys.merge` needs of another sketch. It is quick to load, since it has no table."""

    threshold: int
    keys: Indices
    weights: Indices

    def counts(self) -> tuple[Indices, Indices]:
        return self.keys, self.weights


@dataclass(frozen=True)
class PackedSample:
    """This stands for a `ValueSample` of `population` values, of which each of `values` makes up `weights` shares."""

    values: NDArray[Any]
    weights: Indices
    population: int
    seed: int


class DistinctKeys:
    """Counts of the int64 keys with the smallest hashes.

    Up to `capacity` distinct keys, that is all of them. Beyond, the largest hash kept tells how many there are, to
    about one part in the square root of `capacity`.
    """

    def __init__(
        self, capacity: int, threshold: int = _ALL, keys: Any = _NO_WEIGHTS, counts: Any = _NO_WEIGHTS
    ) -> None:
        self.capacity, self.threshold = capacity, threshold
        self._size = 0
        self._refill(keys, counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return DistinctKeys, (self.capacity, self.threshold, *self.counts())

    @property
    def exact(self) -> bool:
        return self.threshold == _ALL and self._size <= self.capacity

    def counts(self) -> tuple[Indices, Indices]:
        filled = 2 * self._slots[1::2].nonzero()[0]
        return self._slots[filled], self._slots[filled + 1]

    def estimate(self) -> int:
        if self.exact:
            return self._size
        largest = np.sort(_ranks(self.counts()[0]))[self.capacity - 1]
        return max(round((self.capacity - 1) * 2**63 / float(largest)), self.capacity + 1)

    def add(self, keys: Indices, weights: Indices = _NO_WEIGHTS) -> None:
        done = 0
        while True:
            done, self._size = _count(keys, weights, done, self.threshold, self._slots, self._size)
            if done == len(keys):
                return
            self._refill(*self.counts())

    def packed(self) -> PackedKeys:
        if self._size > self.capacity:
            self._refill(*self.counts())
        return PackedKeys(self.threshold, *self.counts())

    def merge(self, other: "DistinctKeys | PackedKeys") -> None:
        if other.threshold < self.threshold:
            self.threshold = other.threshold
            self._refill(*self.counts())
        self.add(*other.counts())

    def _refill(self, keys: Indices, counts: Indices) -> None:
        """Start a table with room to spare, from the best `capacity` keys."""
        if len(keys) > self.capacity:
            self.threshold = min(int(np.partition(_ranks(keys), self.capacity - 1)[self.capacity - 1]), self.threshold)
        self._slots = np.zeros(8 * min(self.capacity, 1 << (8 * len(keys) + 32).bit_length()), np.int64)
        self._size = _count(keys, counts, 0, self.threshold, self._slots, 0)[1]


class ValueSample:
    """A uniform sample, with replacement: each batch's values arrive at random times, and the earliest are kept."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._deadline = math.inf
        self._parts: list[tuple[NDArray[np.float64], NDArray[Any]]] = []
        self._size = 0

    def __getstate__(self) -> dict[str, Any]:
        if self._size > self.capacity:
            self._compact()
        return vars(self)

    def add(self, values: NDArray[Any], seed: int) -> None:
        times, picks = self._arrivals(len(values), seed)
        self._keep(times, values[picks])

    def merge(self, other: "ValueSample | PackedSample") -> None:
        if isinstance(other, PackedSample):
            times, picks = self._arrivals(other.population, other.seed)
            totals = np.cumsum(other.weights)
            shares = picks * (int(totals[-1]) / other.population)
            self._keep(times, other.values[totals.searchsorted(shares, side="right")])
            return
        for part in other._parts:
            self._keep(*part)

    def values(self) -> NDArray[Any]:
        self._compact()
        return self._parts[0][1]

    def _arrivals(self, population: int, seed: int) -> tuple[NDArray[np.float64], Indices]:
        """Return the times at which values arrive early enough to be kept, and which values those are."""
        times, picks = empty(self.capacity, np.float64), empty(self.capacity)
        count = _draw(seed, population, self._deadline, times, picks)
        if count == self.capacity:
            self._deadline = times[-1]
        return times[:count].copy(), picks[:count]

    def _keep(self, times: NDArray[np.float64], values: NDArray[Any]) -> None:
        self._parts.append((times, values))
        self._size += len(times)
        if self._size > 2 * self.capacity or len(self._parts) > 256:
            self._compact()

    def _compact(self) -> None:
        times, values = (np.concatenate(arrays) for arrays in zip(*self._parts, strict=True))
        if len(times) > self.capacity:
            earliest = np.argpartition(times, self.capacity - 1)[: self.capacity]
            times, values = times[earliest], values[earliest]
            self._deadline = times.max()
        self._parts, self._size = [(times, values)], len(times)


def _ranks(keys: Indices) -> Indices:
    return (combine(0, keys).view(np.uint64) >> 1).view(np.int64)


@inline
def _tally(slots: OutInts, key: int, hashed: int, weight: int) -> int:
    """Add to a key's count, in a table of (key, count) pairs. Returns 1 if the key is new."""
    mask = len(slots) - 2
    at = hashed & mask
    while slots[at + 1] and slots[at] != key:
        at = at + 2 & mask
    new = slots[at + 1] == 0
    slots[at] = key
    slots[at + 1] += weight
    return int(new)


@kernel
def _count(keys: Ints, weights: Ints, first: int, threshold: int, slots: OutInts, size: int) -> tuple[int, int]:
    """Count keys from `first` until the table is half full. Returns the next key and the table's size."""
    for block in range(first, len(keys), 64):
        # The keys that count are picked without a branch, which could not be predicted.
        picked = 0
        for place in range(min(64, len(keys) - block)):
            picked |= int(shift_right(scramble(load64(keys, 8 * (block + place))), 1) <= threshold) << place
        while picked:
            index = block + trailing_zeros(picked)
            if 4 * size >= len(slots):
                return index, size
            size += _tally(slots, keys[index], scramble(keys[index]), weights[index] if len(weights) else 1)
            picked &= wrapping_subtract(picked, 1)
    return len(keys), size


@kernel
def _draw(seed: int, population: int, deadline: float, times: OutDoubles, picks: OutInts) -> int:
    """A Poisson process with one arrival for each value in a unit of time, up to the deadline."""
    time = 0.0
    state = scramble(seed)
    for count in range(len(times)):
        time -= math.log((shift_right(scramble(state ^ 2 * count), 11) + 1) / 2.0**53) / population
        if time > deadline:
            return count
        times[count], picks[count] = time, shift_right(scramble(state ^ 2 * count + 1), 1) % population
    return len(times)
