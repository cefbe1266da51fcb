"""Mergeable sketches for distinct counts and quantiles. Their results do not depend on the order of merging."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.hashing import combine, scramble
from recordmill.transforms.kernels.intrinsics import load64, shift_right, trailing_zeros, wrapping_subtract
from recordmill.transforms.kernels.jit import Ints, OutDoubles, OutInts, inline, kernel

_NO_THRESHOLD = 2**63 - 1
_NO_WEIGHTS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class StoredKeys:
    """What `DistinctKeys.merge` needs of another sketch. It loads quickly, since it has no hash table."""

    threshold: int
    keys: Indices
    weights: Indices

    def counts(self) -> tuple[Indices, Indices]:
        return self.keys, self.weights


@dataclass(frozen=True)
class StoredSample:
    """A compact stand-in for a `ValueSample` of `population` values: some `values`, with relative `weights`."""

    values: NDArray[Any]
    weights: Indices
    population: int
    seed: int


class DistinctKeys:
    """A k-minimum-values sketch: the int64 keys with the smallest hashes, and how often each occurred.

    Up to `capacity` distinct keys it is exact. Beyond that, the largest hash kept estimates their number, with a
    relative error of about 1 / sqrt(capacity).
    """

    def __init__(
        self, capacity: int, threshold: int = _NO_THRESHOLD, keys: Any = _NO_WEIGHTS, counts: Any = _NO_WEIGHTS
    ) -> None:
        self.capacity, self.threshold = capacity, threshold
        self._size = 0
        self._rebuild(keys, counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return DistinctKeys, (self.capacity, self.threshold, *self.counts())

    @property
    def exact(self) -> bool:
        return self.threshold == _NO_THRESHOLD and self._size <= self.capacity

    def counts(self) -> tuple[Indices, Indices]:
        """Return the keys that are kept, and their counts."""
        filled = 2 * self._slots[1::2].nonzero()[0]
        return self._slots[filled], self._slots[filled + 1]

    def estimate(self) -> int:
        """Return the number of distinct keys, exact or estimated."""
        if self.exact:
            return self._size
        largest = np.sort(_key_hashes(self.counts()[0]))[self.capacity - 1]
        return max(round((self.capacity - 1) * 2**63 / float(largest)), self.capacity + 1)

    def add(self, keys: Indices, weights: Indices = _NO_WEIGHTS) -> None:
        done = 0
        while True:
            done, self._size = _count_keys(keys, weights, done, self.threshold, self._slots, self._size)
            if done == len(keys):
                return
            self._rebuild(*self.counts())

    def to_stored(self) -> StoredKeys:
        if self._size > self.capacity:
            self._rebuild(*self.counts())
        return StoredKeys(self.threshold, *self.counts())

    def merge(self, other: "DistinctKeys | StoredKeys") -> None:
        if other.threshold < self.threshold:
            self.threshold = other.threshold
            self._rebuild(*self.counts())
        self.add(*other.counts())

    def _rebuild(self, keys: Indices, counts: Indices) -> None:
        """Start a new hash table with room to spare, from the `capacity` keys with the smallest hashes."""
        if len(keys) > self.capacity:
            self.threshold = min(
                int(np.partition(_key_hashes(keys), self.capacity - 1)[self.capacity - 1]), self.threshold
            )
        self._slots = np.zeros(8 * min(self.capacity, 1 << (8 * len(keys) + 32).bit_length()), np.int64)
        self._size = _count_keys(keys, counts, 0, self.threshold, self._slots, 0)[1]


class ValueSample:
    """A uniform sample with replacement. Each batch's values arrive at random times, and the earliest are kept."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._deadline = math.inf
        self._chunks: list[tuple[NDArray[np.float64], NDArray[Any]]] = []
        self._size = 0

    def __getstate__(self) -> dict[str, Any]:
        if self._size > self.capacity:
            self._compact()
        return vars(self)

    def add(self, values: NDArray[Any], seed: int) -> None:
        times, picks = self._arrivals(len(values), seed)
        self._keep(times, values[picks])

    def merge(self, other: "ValueSample | StoredSample") -> None:
        if isinstance(other, StoredSample):
            times, picks = self._arrivals(other.population, other.seed)
            totals = np.cumsum(other.weights)
            shares = picks * (int(totals[-1]) / other.population)
            self._keep(times, other.values[totals.searchsorted(shares, side="right")])
            return
        for chunk in other._chunks:
            self._keep(*chunk)

    def values(self) -> NDArray[Any]:
        self._compact()
        return self._chunks[0][1]

    def _arrivals(self, population: int, seed: int) -> tuple[NDArray[np.float64], Indices]:
        """Return the times at which values arrive early enough to be kept, and which values those are."""
        times, picks = empty(self.capacity, np.float64), empty(self.capacity)
        count = _draw_arrivals(seed, population, self._deadline, times, picks)
        if count == self.capacity:
            self._deadline = times[-1]
        return times[:count].copy(), picks[:count]

    def _keep(self, times: NDArray[np.float64], values: NDArray[Any]) -> None:
        self._chunks.append((times, values))
        self._size += len(times)
        if self._size > 2 * self.capacity or len(self._chunks) > 256:
            self._compact()

    def _compact(self) -> None:
        times, values = (np.concatenate(arrays) for arrays in zip(*self._chunks, strict=True))
        if len(times) > self.capacity:
            earliest = np.argpartition(times, self.capacity - 1)[: self.capacity]
            times, values = times[earliest], values[earliest]
            self._deadline = times.max()
        self._chunks, self._size = [(times, values)], len(times)


def _key_hashes(keys: Indices) -> Indices:
    return (combine(0, keys).view(np.uint64) >> 1).view(np.int64)


@inline
def _tally(slots: OutInts, key: int, hashed: int, weight: int) -> int:
    """Add to a key's count, in a hash table of (key, count) pairs. Return 1 if the key is new."""
    mask = len(slots) - 2
    at = hashed & mask
    while slots[at + 1] and slots[at] != key:
        at = at + 2 & mask
    new = slots[at + 1] == 0
    slots[at] = key
    slots[at + 1] += weight
    return int(new)


@kernel
def _count_keys(keys: Ints, weights: Ints, first: int, threshold: int, slots: OutInts, size: int) -> tuple[int, int]:
    """Count keys from `first` until the table is half full. Return the index of the next key and the table's size."""
    for block in range(first, len(keys), 64):
        # Pick the keys under the threshold with a bit mask, since a branch here would be unpredictable.
        picked = 0
        for bit in range(min(64, len(keys) - block)):
            picked |= int(shift_right(scramble(load64(keys, 8 * (block + bit))), 1) <= threshold) << bit
        while picked:
            index = block + trailing_zeros(picked)
            if 4 * size >= len(slots):
                return index, size
            size += _tally(slots, keys[index], scramble(keys[index]), weights[index] if len(weights) else 1)
            picked &= wrapping_subtract(picked, 1)
    return len(keys), size


@kernel
def _draw_arrivals(seed: int, population: int, deadline: float, times: OutDoubles, picks: OutInts) -> int:
    """Simulate a Poisson process with rate `population` until the deadline, and return the number of arrivals.

    `times` gets the time of each arrival, and `picks` the index of a value chosen at random.
    """
    time = 0.0
    state = scramble(seed)
    for count in range(len(times)):
        time -= math.log((shift_right(scramble(state ^ 2 * count), 11) + 1) / 2.0**53) / population
        if time > deadline:
            return count
        times[count], picks[count] = time, shift_right(scramble(state ^ 2 * count + 1), 1) % population
    return len(times)
