"""FarmHash's Fingerprint64, which TensorFlow uses to put strings into buckets. Its values never change."""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, empty
from recordmill.transforms.kernels.intrinsics import load8, load32, load64, shift_right
from recordmill.transforms.kernels.intrinsics import wrapping_add as add
from recordmill.transforms.kernels.intrinsics import wrapping_multiply as times
from recordmill.transforms.kernels.jit import Bytes, OutInts, Strided, inline, kernel, outline
from recordmill.transforms.kernels.spans import Spans

# The algorithm's three primes, as signed integers.
_K0, _K1, _K2 = 0xC3A5C85C97CB3127 - 2**64, 0xB492B66FBE98F273 - 2**64, 0x9AE16A3B2F90404F - 2**64
_SEED = 81
_BLOCK = 64


def hash_buckets(texts: Spans | pa.Array, buckets: int) -> Indices:
    """Return the bucket of each text, as `tf.strings.to_hash_bucket_fast` computes it."""
    spans = texts if isinstance(texts, Spans) else Spans.of(texts)
    hashes = empty(len(spans))
    _fingerprints(spans.data, spans.starts, spans.ends, hashes)
    return (hashes.view(np.uint64) % np.uint64(buckets)).view(np.int64)


@kernel
def _fingerprints(data: Bytes, starts: Strided, ends: Strided, out: OutInts) -> None:
    for index in range(len(out)):
        start, size = starts[index], ends[index] - starts[index]
        if size <= 16:
            out[index] = _hash_short(data, start, size)
        elif size <= _BLOCK:
            out[index] = _hash_medium(data, start, size)
        else:
            out[index] = _hash_long(data, start, size)


@inline
def _rotate(value: int, bits: int) -> int:
    return shift_right(value, bits) | (value << (64 - bits))


@inline
def _mix(value: int) -> int:
    return value ^ shift_right(value, 47)


@inline
def _sum(first: int, second: int, third: int) -> int:
    return add(add(first, second), third)


@inline
def _hash_pair(first: int, second: int, factor: int) -> int:
    inner = _mix(times(first ^ second, factor))
    return times(_mix(times(second ^ inner, factor)), factor)


@inline
def _hash_short(data: Bytes, start: int, size: int) -> int:
    factor = add(_K2, 2 * size)
    if size >= 8:
        head, tail = add(load64(data, start), _K2), load64(data, start + size - 8)
        first = add(times(_rotate(tail, 37), factor), head)
        return _hash_pair(first, times(add(_rotate(head, 25), tail), factor), factor)
    if size >= 4:
        return _hash_pair(size + (load32(data, start) << 3), load32(data, start + size - 4), factor)
    if size:
        low = load8(data, start) + (load8(data, start + (size >> 1)) << 8)
        high = size + (load8(data, start + size - 1) << 2)
        return times(_mix(times(low, _K2) ^ times(high, _K0)), _K2)
    return _K2


@outline
def _hash_medium(data: Bytes, start: int, size: int) -> int:
    """Hash 17 to 64 bytes. The letters follow the published algorithm."""
    factor, end = add(_K2, 2 * size), start + size
    a, b = times(load64(data, start), _K1 if size <= 32 else _K2), load64(data, start + 8)
    c, d = times(load64(data, end - 8), factor), times(load64(data, end - 16), _K2)
    y = _sum(_rotate(add(a, b), 43), _rotate(c, 30), d)
    z = _hash_pair(y, _sum(a, _rotate(add(b, _K2), 18), c), factor)
    if size <= 32:
        return z
    e, f = times(load64(data, start + 16), factor), load64(data, start + 24)
    g, h = times(add(y, load64(data, end - 32)), factor), times(add(z, load64(data, end - 24)), factor)
    return _hash_pair(_sum(_rotate(add(e, f), 43), _rotate(g, 30), h), _sum(e, _rotate(add(f, a), 18), g), factor)


@inline
def _hash_32_bytes(data: Bytes, at: int, a: int, b: int) -> tuple[int, int]:
    last, first = load64(data, at + 24), add(a, load64(data, at))
    total = _sum(first, load64(data, at + 8), load64(data, at + 16))
    return add(total, last), _sum(_rotate(_sum(b, first, last), 21), _rotate(total, 44), first)


@outline
def _hash_long(data: Bytes, start: int, size: int) -> int:
    """Hash more than 64 bytes: block by block, and then the last 64 with other factors."""
    y = add(times(_SEED, _K1), 113)
    z = times(_mix(add(times(y, _K2), 113)), _K2)
    x = add(times(_SEED, _K2), load64(data, start))
    v0 = v1 = w0 = w1 = 0
    blocks, factor, weight = (size - 1) // _BLOCK, _K1, 1
    for block in range(blocks + 1):
        at = start + block * _BLOCK
        if block == blocks:
            at, factor, weight = start + size - _BLOCK, add(_K1, (z & 0xFF) << 1), 9
            w0 = add(w0, (size - 1) % _BLOCK)
            v0 = add(v0, w0)
            w0 = add(w0, v0)
        x = times(_rotate(_sum(add(x, y), v0, load64(data, at + 8)), 37), factor) ^ times(w1, weight)
        y = times(_rotate(_sum(y, v1, load64(data, at + 48)), 42), factor)
        y = _sum(y, times(v0, weight), load64(data, at + 40))
        z = times(_rotate(add(z, w0), 33), factor)
        v0, v1 = _hash_32_bytes(data, at, times(v1, factor), add(x, w0))
        w0, w1 = _hash_32_bytes(data, at + 32, add(z, w1), add(y, load64(data, at + 16)))
        x, z = z, x
    first = _sum(_hash_pair(v0, w0, factor), times(_mix(y), _K0), z)
    return _hash_pair(first, add(_hash_pair(v1, w1, factor), x), factor)
