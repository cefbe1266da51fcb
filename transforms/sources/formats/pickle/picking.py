"""This module follows a source's `at` to the data within a pickle."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from recordmill.schemas.errors import InputError, unknown
from recordmill.transforms.sources.formats.pickle.tables import describe, unwrapped
from recordmill.transforms.sources.formats.pickle.values import name_of

Path = Sequence[int | str]


def path_of(at: int | str | Path | None) -> Path:
    if at is None:
        return ()
    return (at,) if isinstance(at, int | str) else tuple(at)


def has_item(value: Any, index: int) -> bool:
    """Return whether an index can mean a part of a file's only dump, and so does not mean the dump."""
    return _has_items(value) or (isinstance(value, Mapping) and index in value)


def follow(value: Any, path: Path, place: str) -> tuple[Any, str]:
    """Return what a path leads to from an unwrapped value, and how messages call it."""
    for step in path:
        if isinstance(value, Mapping):
            value = _value_of_key(value, step, place)
        elif isinstance(step, str) or not _has_items(value):
            raise InputError(f"{place} is {describe(value)}, so `at` finds no {step!r} in it")
        elif step >= len(value):
            raise InputError(f"{place} has {len(value)} items, which count from 0, so `at` finds no item {step}")
        else:
            value = value[step]
        value, place = unwrapped(value), f"{place}[{step!r}]"
    return value, place


def _has_items(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.dtype == object)


def _value_of_key(mapping: Mapping[Any, Any], step: int | str, place: str) -> Any:
    if step in mapping:
        return mapping[step]
    named = {name_of(key): value for key, value in mapping.items()}
    if str(step) not in named:
        raise InputError(f"{place}: `at` names an {unknown('key', str(step), list(named)[:1000])}")
    return named[str(step)]
