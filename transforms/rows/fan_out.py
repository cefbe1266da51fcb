"""Fan-outs, which turn a parent row into several children at a cost that does not grow with the parent's size."""

from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, offsets_from, parents_of
from recordmill.transforms.rows import batch as batches
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.shared import is_shared, share, unshared_sizes

_MAX_COPIED_BYTES = 256
"""A column whose values have at most this many bytes on average is copied, and a larger one is shared."""
_CHILD_BYTES = 96
"""The size of a child besides its columns: its position, its indices and the framing of its record."""


class FanOut:
    """Creates the children of a batch's rows, in batches of bounded size.

    Args:
        parents: The rows.
        counts: The number of children of each.
        inherited: The columns that the children keep, or None for all.
    """

    def __init__(self, parents: Batch, counts: Indices, inherited: Container[str] | None) -> None:
        if parents.originals is None and parents.columns:
            # These rows were merged from others, so a child's reject shows its parent as it is now.
            originals = pa.StructArray.from_arrays(list(parents.columns.values()), list(parents.columns))
            original_index = np.arange(len(parents))
            parents = replace(
                parents, originals=originals, original_index=original_index, original_depth=len(parents.child_indices)
            )
        self._parents, self._counts = parents.select(inherited), counts
        self._shared: list[str] = []
        self._child_sizes = np.full(len(parents), _CHILD_BYTES)
        for name, column in self._parents.columns.items():
            if is_shared(column):
                continue
            sizes = unshared_sizes(column)
            if (sizes * counts).sum() > max(_MAX_COPIED_BYTES * counts.sum(), 2 * sizes.sum()):
                self._shared.append(name)
            else:
                self._child_sizes += sizes

    def pieces(self, added_sizes: Indices | int = 0) -> Iterator[tuple[Indices, Indices]]:
        """Yield each child's parent and its index among that parent's children, for one batch at a time.

        At least one pair of arrays is yielded. Pass each to `children`.

        Args:
            added_sizes: The bytes that the caller will add to each child, for each parent or for all.
        """
        sizes = self._child_sizes + added_sizes
        offsets, totals = offsets_from(self._counts), offsets_from(self._counts * sizes)
        if not offsets[-1]:
            yield np.zeros(0, np.int64), np.zeros(0, np.int64)
            return
        marks = np.arange(0, totals[-1], batches.BATCH_BYTES)
        cut_parents = np.searchsorted(totals, marks, side="right") - 1
        starts = np.unique(offsets[cut_parents] + (marks - totals[cut_parents]) // sizes[cut_parents])
        for start, stop in pairwise([*starts.tolist(), int(offsets[-1])]):
            first, last = np.searchsorted(offsets, [start, stop - 1], side="right") - 1
            parents = first + parents_of(np.clip(offsets[first : last + 2], start, stop))
            yield parents, np.arange(start, stop) - offsets[parents]

    def children(self, parents: Indices, order: Indices) -> Batch:
        """Return a child for each of the ascending `parents`. `order` sorts the children of one parent."""
        source = self._parents
        copied = replace(source.drop(self._shared), hidden={}).take(parents)
        shared = {name: share(source.columns[name], parents) for name in self._shared}
        return replace(
            copied,
            columns={name: shared[name] if name in shared else copied.columns[name] for name in source.columns},
            child_indices=(*copied.child_indices, order),
            hidden={name: share(column, parents) for name, column in source.hidden.items()},
        )
