"""CRC32C checksums, by the processor's instruction where it has one and by lookup tables elsewhere."""

import numba
import numpy as np
from llvmlite import binding
from numpy.typing import NDArray

from recordmill.transforms.kernels.intrinsics import load8, load64, shift_right, sse_crc32c
from recordmill.transforms.kernels.jit import Bytes, inline, kernel

_ONES = 0xFFFFFFFF


def _make_tables() -> NDArray[np.int64]:
    """Return eight tables as rows. Row `k` holds the CRC of each byte followed by `k` zero bytes."""
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ (table & 1) * 0x82F63B78
    rows = [table]
    for _ in range(7):
        rows.append((rows[-1] >> 8) ^ table[rows[-1] & 0xFF])
    return np.array(rows)


_TABLES = _make_tables()


@inline
def _table_crc32c(crc: int, word: int) -> int:
    word ^= crc
    crc = 0
    for index in range(8):
        crc ^= _TABLES[7 - index, shift_right(word, 8 * index) & 0xFF]
    return crc


def _cpu_features() -> str:
    """Return the features of the processor that Numba compiles for, such as "+avx2,+sse4.2"."""
    if numba.config.CPU_FEATURES is not None:
        return numba.config.CPU_FEATURES
    try:
        return binding.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot detect them on every platform.
        return ""


_advance = sse_crc32c if "+sse4.2" in _cpu_features() else _table_crc32c


@inline
def _extend(crc: int, data: Bytes, at: int, end: int) -> int:
    crc ^= _ONES
    while at + 8 <= end:
        crc = _advance(crc, load64(data, at))
        at += 8
    if at < end and end >= 8:
        # Zero bytes before the data leave a zero state unchanged, so the tail can take one step at the top of a word.
        spare = 64 - 8 * (end - at)
        tail = shift_right(load64(data, end - 8), spare) ^ crc
        return _advance(0, tail << spare) ^ shift_right(crc, 64 - spare) ^ _ONES
    for rest in range(at, end):
        crc = _TABLES[0, (crc ^ load8(data, rest)) & 0xFF] ^ crc >> 8
    return crc ^ _ONES


@inline
def masked_crc(data: Bytes, start: int, end: int) -> int:
    """Return the checksum of `data[start:end]` as TFRecord framing stores it."""
    crc = _extend(0, data, start, end)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & _ONES


@kernel
def crc32c(data: Bytes, crc: int) -> int:
    """Extend a CRC32C, which starts at 0, by `data`."""
    return _extend(crc, data, 0, len(data))
