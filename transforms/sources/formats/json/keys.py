"""The keys of JSON objects: which become columns, and a hash of the entries that do not."""

from collections.abc import Callable, Container

import numpy as np
import pyarrow.compute as pc

from recordmill.transforms.kernels import json_scanner as json
from recordmill.transforms.kernels.arrays import BINARY, Indices, Mask, mask_of, ranges, sums_of
from recordmill.transforms.kernels.hashing import combine, hash_spans
from recordmill.transforms.kernels.json_scanner import Children, Values, scan

ANY_DEPTH = 256
MAX_KEYS = 4096
"""The maximum number of fields of objects that are used whole."""
MAX_CELLS = 1 << 22
"""The approximate maximum of rows times fields in a batch. A field takes room even in the rows that lack it."""


class TooManyKeys(Exception):
    """The objects at `path` have more than `MAX_KEYS` keys. An empty path means the rows themselves."""

    path: tuple[str, ...] = ()


def common_and_rare_keys(children: Children) -> tuple[list[str], list[str]]:
    """Return the objects' common keys and their rare keys. If keys are data, there are too many for a column each."""
    tally = pc.value_counts(children.keys.to_array(BINARY))
    keys = [key.decode(errors="replace") for key in tally.field("values").to_pylist()]
    room = 64 + 8 * len(children.keys) // max(len(children.status), 1)
    order = np.argsort(-tally.field("counts").to_numpy(), kind="stable")
    return [keys[index] for index in np.sort(order[:room])], [keys[index] for index in order[room:]]


def find_keys(
    children: Children, names: list[str], wanted: Callable[[str], bool] | None
) -> tuple[list[str], Indices, Indices]:
    """Return `names` plus the other keys that are `wanted`, and the result of `Children.lookup` for them.

    New keys come in order of appearance. If they do not all fit in a batch, a later call returns the rest.
    """
    table, which = children.lookup([name.encode() for name in names])
    if wanted is None or not len(others := np.flatnonzero(which < 0)):
        return names, table, which
    known = set(names)
    keys = dict.fromkeys(
        key.decode(errors="replace") for key in children.keys[others].to_array(BINARY).unique().to_pylist()
    )
    new_keys = [key for key in keys if key not in known and wanted(key)]
    if not new_keys:
        return names, table, which
    if len(names) + len(new_keys) > MAX_KEYS:
        raise TooManyKeys
    names = names + new_keys[: MAX_CELLS // len(children.status) + 1]
    return names, *children.lookup([name.encode() for name in names])


def merge_spellings(
    children: Children, names: list[str], table: Indices, known: Container[str], may_merge: Callable[[str], bool]
) -> tuple[list[str], Indices]:
    """Merge each new key into an earlier one that differs only in letter case, unless some object has both."""
    firsts: dict[str, int] = {}
    kept, absent = [], len(children.keys)
    for index, name in enumerate(names):
        first = firsts.setdefault(name.casefold(), index)
        if first == index or name in known or not may_merge(name) or (table[[first, index]] < absent).all(axis=0).any():
            kept.append(index)
        else:
            table[first] = np.minimum(table[first], table[index])
    return (names, table) if len(kept) == len(names) else ([names[index] for index in kept], table[kept])


def fill_from_other_case(
    children: Children, names: list[str], table: Indices, which: Indices, required: Container[str]
) -> None:
    """Where an object lacks a `required` key, use the value of a key that differs only in letter case.

    `table` and `which` come from `Children.lookup`, and are changed in place. A required key never fills in for
    another.
    """
    keys, absent = children.keys, len(children.keys)
    lacking = [index for index, name in enumerate(names) if name in required and (table[index] == absent).any()]
    if not lacking:
        return
    by_folded = {names[index].casefold(): index for index in reversed(lacking)}
    is_free = np.array([*(name not in required and name.casefold() in by_folded for name in names), True])
    others = np.flatnonzero(is_free[which])
    others = others[np.isin(keys.ends[others] - keys.starts[others], [len(names[at].encode()) for at in lacking])]
    spellings = keys[others].to_array(BINARY)
    for key in pc.unique(spellings):
        if (index := by_folded.get(key.as_py().decode(errors="replace").casefold())) is not None:
            entries = others[mask_of(pc.equal(spellings, key))]
            rows = np.searchsorted(children.offsets, entries, side="right") - 1
            taken = table[index, rows] == absent
            table[index, rows[taken]], which[entries[taken]] = entries[taken], index


def hash_entries(children: Children, keep: Mask | bool = True) -> Indices:
    """Hash each object's entries, ignoring their order, spacing and escapes, and null values."""
    values = children.values.only(np.broadcast_to(keep, len(children.keys)))
    return sums_of(combine(hash_spans(children.keys), _hash(values)) * (values.kinds != json.NULL), children.offsets)


def _hash(values: Values) -> Indices:
    hashes = hash_spans(values.only(values.kinds < json.ARRAY).texts())
    if len(rows := np.flatnonzero(values.kinds == json.OBJECT)):
        hashes[rows] = hash_entries(scan(values.spans[rows], json.OPEN_OBJECT, ANY_DEPTH))
    if len(rows := np.flatnonzero(values.kinds == json.ARRAY)):
        children = scan(values.spans[rows], json.OPEN_ARRAY, ANY_DEPTH)
        indices = ranges(np.zeros_like(rows), np.diff(children.offsets))
        hashes[rows] = sums_of(combine(indices, _hash(children.values)), children.offsets)
    return hashes
