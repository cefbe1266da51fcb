"""Link similar rows that share a key, and join the links into clusters by union-find.

A row is identified by its rank, a tuple of integers. A cluster is identified by its least rank.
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

MAX_DROPPED = 20_000_000
"""The most rows to drop. One worker joins the clusters, and every worker holds the result."""
WINDOW = 32
"""A sketch is compared with this many others of its key on either side, which keeps the time linear."""
_LINKS_AT_ONCE = 1 << 20

Links = list[Indices]
"""Pairs of ranks: for each component of a rank, an array of shape (2, links) with the two ends of every link."""


def rows_with_shared_keys(keys: Indices) -> Indices:
    """Return the rows whose key another row has too, in the order of the keys and then of the rows."""
    order = sort_order(keys)
    repeats = keys[order[1:]] == keys[order[:-1]]
    return order[np.flatnonzero(np.append(repeats, False) | np.append(False, repeats))] if len(keys) else order


def similarity_sort_key(keys: Indices, sketches: Indices, rows: Indices) -> Indices:
    """Return one word of each row's sketch, chosen by its key. Sorting by it brings similar sketches together."""
    return sketches[rows, keys[rows] % sketches.shape[1]]


def find_links(keys: Indices, sketches: Indices, max_differences: int) -> Indices:
    """Return pairs of rows, as the columns of an array, that connect the similar sketches under each key.

    The resulting clusters depend only on each key's set of sketches, not on their order or repeats.
    """
    rows = rows_with_shared_keys(keys)
    hashes = combine(0, *sketches[rows].T)
    order = sort_order(keys[rows], similarity_sort_key(keys, sketches, rows), hashes)
    rows, hashes = rows[order], hashes[order]
    firsts, seconds, scratch = empty(len(rows)), empty(len(rows)), (np.arange(len(rows)), empty(len(rows)))
    count = _link(keys[rows], hashes, sketches[rows].reshape(-1), max_differences, *scratch, firsts, seconds)
    return rows[np.stack([firsts[:count], seconds[:count]])]


def links_table(links: Links) -> pa.Table:
    """Return links as a table, with two columns for each component of a rank."""
    columns = [number_array(end) for component in links for end in component]
    return pa.table(columns, [str(index) for index in range(len(columns))])


def join_clusters(tables: Iterable[pa.Table], step: str) -> Links:
    """Return a link from each row to drop to the row that its cluster keeps, from any number of `links_table`."""
    held: list[Links] = []
    joined = pending = 0
    for table in filter(len, tables):
        columns = [column.to_numpy() for column in table.columns]
        held.append([np.stack(columns[at : at + 2]) for at in range(0, len(columns), 2)])
        pending += len(table)
        if pending > max(_LINKS_AT_ONCE, joined // 4):
            held = [_link_to_least(held, step)]
            joined, pending = held[0][0].shape[1], 0
    return _link_to_least(held, step) if held else [np.zeros((2, 0), np.int64)] * 2


def too_many_rows_error(step: str) -> InputError:
    return InputError(
        f"{step} would drop or compare more than its limit of {MAX_DROPPED:,} rows at once; remove exact copies "
        "with a `dedupe` step before it, or build the corpus in parts"
    )


def _link_to_least(held: Sequence[Links], step: str) -> Links:
    """Return a link from every other row of each cluster to its least row."""
    ranks = [np.concatenate(components, axis=1).reshape(-1) for components in zip(*held, strict=True)]
    order = sort_order(*(component.astype(np.int64, copy=False) for component in ranks))
    is_new = np.zeros(len(order), np.bool_)
    for component in ranks:
        is_new[1:] |= np.diff(component[order]) != 0
    is_new[0] = True
    numbers = np.empty_like(order)
    numbers[order] = np.cumsum(is_new) - 1
    distinct = order[is_new]
    parents = np.arange(len(distinct))
    _union(numbers[: len(order) // 2], numbers[len(order) // 2 :], parents)
    compress_paths(parents)
    dropped = np.flatnonzero(parents != np.arange(len(parents)))
    if len(dropped) > MAX_DROPPED:
        raise too_many_rows_error(step)
    pairs = np.stack([distinct[dropped], distinct[parents[dropped]]])
    return [component[pairs] for component in ranks]


@inline
def find_root(parents: OutInts, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _union(firsts: Ints, seconds: Ints, parents: OutInts) -> None:
    """Join the trees of each pair of nodes, under the lesser root."""
    for index in range(len(firsts)):
        first, second = find_root(parents, firsts[index]), find_root(parents, seconds[index])
        parents[max(first, second)] = min(first, second)


@kernel
def compress_paths(parents: OutInts) -> None:
    """Give each node its root as its parent. No parent may be greater than its node."""
    for node in range(len(parents)):
        parents[node] = parents[parents[node]]


@kernel
def _link(
    keys: Ints,
    hashes: Ints,
    sketches: Ints,
    max_differences: int,
    parents: OutInts,
    distinct: OutInts,
    firsts: OutInts,
    seconds: OutInts,
) -> int:
    """Fill in the links, and return their number. The rows are sorted by key, and equal sketches are adjacent."""
    links = known = 0
    for row in range(len(keys)):
        if row and keys[row] != keys[row - 1]:
            known = 0
        if known and hashes[row] == hashes[row - 1]:
            firsts[links], seconds[links] = row, distinct[known - 1]
            links += 1
            continue
        for index in range(max(known - WINDOW, 0), known):
            other = distinct[index]
            ours, theirs = find_root(parents, row), find_root(parents, other)
            if ours != theirs and differences(sketches, row, other) <= max_differences:
                parents[max(ours, theirs)] = min(ours, theirs)
                firsts[links], seconds[links] = row, other
                links += 1
        distinct[known] = row
        known += 1
    return links
