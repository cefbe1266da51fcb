"""Numba's cache notices a change only in a kernel's own file, so a kernel's cache gets a name that covers the rest."""

import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np


def dependencies_digest(function: Any) -> str:
    """Return a hash of what Numba compiles into a kernel: its helpers' files, its constants and the bounds checks."""
    digest = hashlib.sha256(f"{numba.config.BOUNDSCHECK}".encode())
    digest.update(_file_digest(str(Path(__file__).with_name("jit.py"))))
    waiting, seen = [function], {function}
    while waiting:
        current = waiting.pop()
        digest.update(_file_digest(current.__code__.co_filename))
        for value in _globals_used(current):
            helper = getattr(value, "__wrapped__", value)
            if isinstance(helper, FunctionType):
                if helper not in seen:
                    seen.add(helper)
                    waiting.append(helper)
            elif isinstance(value, np.ndarray):
                digest.update(value.tobytes())
            elif isinstance(value, int | float | str | bytes | tuple):
                digest.update(repr(value).encode())
    return digest.hexdigest()[:12]


@functools.cache
def _file_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _globals_used(function: Any) -> Iterator[Any]:
    """Yield the global values that a function names, also those that it reaches as `module.name`."""
    names = list(_names_in(function.__code__))
    package = function.__module__.partition(".")[0]
    for name in names:
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] == package:
            yield from (vars(value).get(attribute) for attribute in names)
        else:
            yield value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
