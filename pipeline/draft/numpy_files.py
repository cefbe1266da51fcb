"""Drafting for .npy and .npz files, from their headers alone."""

import zipfile
from contextlib import suppress
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from recordmill.schemas.errors import InputError
from recordmill.transforms.sources.formats.tables import open_seekable
from recordmill.transforms.storage import read_budget, storage

_MAX_ARRAYS = 5000


def array_feature(path: str) -> dict[str, Any]:
    """Return the feature for .npy files like this one, with any length in the first dimension."""
    with storage.open_read(path) as file:
        try:
            shape, dtype = _read_header(file)
        except ValueError:
            raise InputError(f"{path} is not a NumPy array") from None
    kind = {"f": "float32", "U": "string", "S": "bytes"}.get(dtype.kind, "int64")
    stored = {"raw": dtype.name} if dtype.name in ("float64", "uint64") else {"type": kind}
    return {**stored, "shape": [-1, *shape[1:]] if shape else []}


def parallel_arrays(path: str) -> tuple[list[str], list[str]]:
    """Return the names of the largest set of equally long arrays in an npz file, and the names of the others."""
    by_length: dict[int, list[str]] = {}
    # A damaged archive is ignored here, since the reader reports it.
    with open_seekable(path, b"PK") as file, suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(file) as archive:
        if read_budget.current() and len(archive.namelist()) > _MAX_ARRAYS:
            raise read_budget.BudgetExceeded(f"it has more than {_MAX_ARRAYS:,} arrays")
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                shape, dtype = _read_header(member)
            by_length.setdefault(shape[0] if shape and not dtype.hasobject else -1, []).append(name[: -len(".npy")])
    unusable = by_length.pop(-1, [])
    chosen = by_length.pop(max(by_length, key=lambda length: (len(by_length[length]), length), default=0), [])
    return chosen, [*(name for names in by_length.values() for name in names), *unusable]


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype[Any]]:
    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype
