"""This module tells which keys some JSON objects have, and hashes the members that get no column."""

from collections.abc import Callable, Container

import numpy as np
import pyarrow.compute as pc

from recordmill.transforms.kernels.arrays import BINARY, Indices, Mask, mask_of, ranges, sums_of
from recordmill.transforms.kernels.hashing import combine, hash_spans
from recordmill.transforms.sources.formats.json import scanner as json
from recordmill.transforms.sources.formats.json.scanner import Children, Values, scan

ANY_DEPTH = 256
MOST_KEYS = 4096
"""The most fields that objects get by being used whole."""
MOST_CELLS = 1 << 22
"""A field takes room in every row of a batch, however few rows have it. A batch holds about this many at most."""


class TooManyKeys(Exception):
    """The objects at `path` have more than `MOST_KEYS` keys. An empty path stands for the rows themselves."""

    path: tuple[str, ...] = ()


def keys_of(children: Children) -> tuple[list[str], list[str]]:
    """Return the common keys of some objects, and the rest. Where keys are data, a column for each would not fit."""
    tally = pc.value_counts(children.keys.to_array(BINARY))
    keys = [key.decode(errors="replace") for key in tally.field("values").to_pylist()]
    room = 64 + 8 * len(children.keys) // max(len(children.status), 1)
    order = np.argsort(-tally.field("counts").to_numpy(), kind="stable")
    return [keys[index] for index in np.sort(order[:room])], [keys[index] for index in order[room:]]


def find_members(
    children: Children, names: list[str], wanted: Callable[[str], bool] | None
) -> tuple[list[str], Indices, Indices]:
    """Return `names` and then the other keys that are `wanted`, with where `Children.members` finds them all.

    The others come in the order of the rows. If a batch has no room for them all, a later call gives the rest.
    """
    table, which = children.members([name.encode() for name in names])
    if wanted is None or not len(others := np.flatnonzero(which < 0)):
        return names, table, which
    known = set(names)
    keys = dict.fromkeys(
        key.decode(errors="replace") for key in children.keys[others].to_array(BINARY).unique().to_pylist()
    )
    late = [key for key in keys if key not in known and wanted(key)]
    if not late:
        return names, table, which
    if len(names) + len(late) > MOST_KEYS:
        raise TooManyKeys
    names = names + late[: MOST_CELLS // len(children.status) + 1]
    return names, *children.members([name.encode() for name in names])


def merge_spellings(
    children: Children, names: list[str], table: Indices, known: Container[str], may_merge: Callable[[str], bool]
) -> tuple[list[str], Indices]:
    """Give a new key's values to the earlier one that differs only in letter case, unless some object has both."""
    firsts: dict[str, int] = {}
    kept, absent = [], len(children.keys)
    for index, name in enumerate(names):
        first = firsts.setdefault(name.casefold(), index)
        if first == index or name in known or not may_merge(name) or (table[[first, index]] < absent).all(axis=0).any():
            kept.append(index)
        else:
            table[first] = np.minimum(table[first], table[index])
    return (names, table) if len(kept) == len(names) else ([names[index] for index in kept], table[kept])


def take_other_spellings(
    children: Children, names: list[str], table: Indices, which: Indices, takers: Container[str]
) -> None:
    """Where an object lacks one of the `takers`, give it the value of a key that differs only in letter case.

    `table` and `which` are those of `Children.members`, and are changed in place. One taker never takes from another.
    """
    keys, absent = children.keys, len(children.keys)
    lacking = [index for index, name in enumerate(names) if name in takers and (table[index] == absent).any()]
    if not lacking:
        return
    by_folded = {names[index].casefold(): index for index in reversed(lacking)}
    is_free = np.array([*(name not in takers and name.casefold() in by_folded for name in names), True])
    others = np.flatnonzero(is_free[which])
    others = others[np.isin(keys.ends[others] - keys.starts[others], [len(names[at].encode()) for at in lacking])]
    spellings = keys[others].to_array(BINARY)
    for key in pc.unique(spellings):
        if (index := by_folded.get(key.as_py().decode(errors="replace").casefold())) is not None:
            members = others[mask_of(pc.equal(spellings, key))]
            rows = np.searchsorted(children.offsets, members, side="right") - 1
            taken = table[index, rows] == absent
            table[index, rows[taken]], which[members[taken]] = members[taken], index


def hash_members(children: Children, keep: Mask | bool = True) -> Indices:
    """Return a hash of each object's members. It ignores their order, spacing and escapes, and null members."""
    values = children.values.only(np.broadcast_to(keep, len(children.keys)))
    return sums_of(combine(hash_spans(children.keys), _hash(values)) * (values.kinds != json.NULL), children.offsets)


def _hash(values: Values) -> Indices:
    hashes = hash_spans(values.only(values.kinds < json.ARRAY).texts())
    if len(rows := np.flatnonzero(values.kinds == json.OBJECT)):
        hashes[rows] = hash_members(scan(values.spans[rows], json.OPEN_OBJECT, ANY_DEPTH))
    if len(rows := np.flatnonzero(values.kinds == json.ARRAY)):
        children = scan(values.spans[rows], json.OPEN_ARRAY, ANY_DEPTH)
        places = ranges(np.zeros_like(rows), np.diff(children.offsets))
        hashes[rows] = sums_of(combine(places, _hash(children.values)), children.offsets)
    return hashes
