"""A join finds the matches of its rows in an index of the second source."""

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import Indices, offsets_from
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.runs import keys_of
from recordmill.transforms.steps.base.keys import run_offsets


class JoinIndex:
    """Holds rows of the second source, by the hash of their key and then in source order."""

    def __init__(self, table: pa.Table) -> None:
        self.batch = Batch.from_table(table)
        self.order = sort_order(keys_of(table), self.batch.position)
        self._totals = offsets_from(self.batch.row_sizes()[self.order])
        """The bytes before each place in `order`."""
        hashes = keys_of(table)[self.order]
        offsets = run_offsets(hashes)
        self._hashes = np.append(hashes[offsets[:-1]], 0)
        """The distinct hashes, and a last entry without rows for those that are not found."""
        self._offsets = np.append(offsets, len(table))

    def candidates(self, hashes: Indices) -> tuple[Indices, Indices]:
        """Return, for each hash, where its rows start in `order` and how many there are."""
        places = np.searchsorted(self._hashes[:-1], hashes)
        places[self._hashes[places] != hashes] = len(self._hashes) - 1
        return self._offsets[places], self._offsets[places + 1] - self._offsets[places]

    def mean_sizes(self, starts: Indices, counts: Indices) -> Indices:
        """Return the mean bytes of the rows in each of these stretches of `order`."""
        return (self._totals[starts + counts] - self._totals[starts]) // np.maximum(counts, 1)
