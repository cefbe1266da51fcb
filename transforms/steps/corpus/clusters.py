"""Links between rows that share a key, and the clusters that links form.

A row is known by its rank, which is one or several integers. A cluster is known by its least.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import Indices, empty, number_array
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.jit import Ints, OutInts, inline, kernel
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.steps.corpus.minhash import differences

MOST_DROPPED = 20_000_000
"""One worker joins the clusters, and every worker holds the rows to drop."""
WINDOW = 32
"""A sketch is compared with this many others of its key on either side, which keeps the time linear."""
_LINKS_AT_ONCE = 1 << 20

Links = list[Indices]
"""An array of two rows for each part of a rank. A column links the row of its first rank with that of its second."""


def sharing_keys(keys: Indices) -> Indices:
    """Return the rows whose key another row has too, in the order of the keys and then of the rows."""
    order = sort_order(keys)
    repeats = keys[order[1:]] == keys[order[:-1]]
    return order[np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))] if len(keys) else order


def likeness(keys: Indices, sketches: Indices, rows: Indices) -> Indices:
    """Return a part of each row's sketch, which its key chooses. Sorting by it brings the most similar together."""
    return sketches[rows, keys[rows] % sketches.shape[1]]


def find_links(keys: Indices, sketches: Indices, most_differences: int) -> Indices:
    """Return pairs of rows, as the columns of an array, that connect all the similar sketches found under each key.

    Which rows they connect follows from each key's set of sketches, whatever their order and however often each occurs.
    """
    rows = sharing_keys(keys)
    names = combine(0, *sketches[rows].T)
    order = sort_order(keys[rows], likeness(keys, sketches, rows), names)
    rows, names = rows[order], names[order]
    firsts, seconds, scratch = empty(len(rows)), empty(len(rows)), (np.arange(len(rows)), empty(len(rows)))
    count = _link(keys[rows], names, sketches[rows].reshape(-1), most_differences, *scratch, firsts, seconds)
    return rows[np.stack([firsts[:count], seconds[:count]])]


def links_table(links: Links) -> pa.Table:
    columns = [number_array(side) for part in links for side in part]
    return pa.table(columns, [str(index) for index in range(len(columns))])


def join_clusters(tables: Iterable[pa.Table], step: str) -> Links:
    """Return a link from each row to drop to the row that its cluster keeps, from any number of `links_table`."""
    held: list[Links] = []
    settled = waiting = 0
    for table in filter(len, tables):
        columns = [column.to_numpy() for column in table.columns]
        held.append([np.stack(columns[at : at + 2]) for at in range(0, len(columns), 2)])
        waiting += len(table)
        if waiting > max(_LINKS_AT_ONCE, settled // 4):
            held = [_to_least(held, step)]
            settled, waiting = held[0][0].shape[1], 0
    return _to_least(held, step) if held else [np.zeros((2, 0), np.int64)] * 2


def too_many(step: str) -> InputError:
    return InputError(
        f"{step} would drop or compare more than its limit of {MOST_DROPPED:,} rows at once; remove exact copies "
        "with a `dedupe` step before it, or build the corpus in parts"
    )


def _to_least(held: Sequence[Links], step: str) -> Links:
    ranks = [np.concatenate(parts, axis=1).reshape(-1) for parts in zip(*held, strict=True)]
    order = sort_order(*(part.astype(np.int64, copy=False) for part in ranks))
    is_new = np.zeros(len(order), np.bool_)
    for part in ranks:
        is_new[1:] |= np.diff(part[order]) != 0
    is_new[0] = True
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(is_new) - 1
    distinct = order[is_new]
    parents = np.arange(len(distinct))
    _unite(numbers[: len(order) // 2], numbers[len(order) // 2 :], parents)
    flatten(parents)
    dropped = np.flatnonzero(parents != np.arange(len(parents)))
    if len(dropped) > MOST_DROPPED:
        raise too_many(step)
    pairs = np.stack([distinct[dropped], distinct[parents[dropped]]])
    return [part[pairs] for part in ranks]


@inline
def root(parents: OutInts, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _unite(firsts: Ints, seconds: Ints, parents: OutInts) -> None:
    """Join the trees of each pair of nodes, under the lesser root."""
    for index in range(len(firsts)):
        first, second = root(parents, firsts[index]), root(parents, seconds[index])
        parents[max(first, second)] = min(first, second)


@kernel
def flatten(parents: OutInts) -> None:
    """Give each node its root as its parent. No parent may be greater than its node."""
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@kernel
def _link(
    keys: Ints,
    names: Ints,
    sketches: Ints,
    most_differences: int,
    parents: OutInts,
    distinct: OutInts,
    firsts: OutInts,
    seconds: OutInts,
) -> int:
    """Fill in the links, and return their number. The rows are in the order of their keys and their sketches' names."""
    links = known = 0
    for row in range(len(keys)):
        if row and keys[row] != keys[row - 1]:
            known = 0
        if known and names[row] == names[row - 1]:
            firsts[links], seconds[links] = row, distinct[known - 1]
            links += 1
            continue
        for index in range(max(known - WINDOW, 0), known):
            other = distinct[index]
            ours, theirs = root(parents, row), root(parents, other)
            if ours != theirs and differences(sketches, row, other) <= most_differences:
                parents[max(ours, theirs)] = min(ours, theirs)
                firsts[links], seconds[links] = row, other
                links += 1
        distinct[known] = row
        known += 1
    return links
