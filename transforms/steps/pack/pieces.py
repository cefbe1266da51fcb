"""A piece is a row, or a part of one, that goes into one sequence and is a segment there."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from recordmill.transforms.kernels.arrays import (
    Indices,
    Mask,
    items_of,
    list_array,
    number_array,
    offsets_from,
    parents_of,
    ranges,
    take,
)
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.shuffle.prefix_sums import OFFSET
from recordmill.transforms.shuffle.runs import integers_of

_OPENS = "opens"


@dataclass(frozen=True)
class Pieces:
    rows: Batch
    """Each piece's items, and the position of its row. Only the piece that opens a row has that row's notes."""
    offsets: Indices
    """Where each piece starts in the stream of its split."""
    opens: Mask
    """Which pieces are the first of their rows."""

    @classmethod
    def cut(cls, rows: Batch, offsets: Indices, first_cuts: Indices, length: int) -> "Pieces":
        """Cut rows that start at `offsets` after their `first_cuts` items, and from there on every `length`."""
        bounds = items_of(next(iter(rows.columns.values())))[0]
        counts = 1 + np.maximum(np.diff(bounds) - first_cuts + length - 1, 0) // length
        parents, numbers = parents_of(offsets_from(counts)), ranges(np.zeros_like(counts), counts)
        opens = numbers == 0
        skipped = np.where(opens, 0, first_cuts[parents] + (numbers - 1) * length)
        cuts = np.append(bounds[parents] + skipped, bounds[-1])
        columns = {name: list_array(cuts, items_of(column)[1]) for name, column in rows.columns.items()}
        hidden = {name: hidden_column.take(number_array(parents, opens)) for name, hidden_column in rows.hidden.items()}
        pieces = Batch(columns, rows.position[parents], rows.split[parents], hidden=hidden)
        return cls(pieces, offsets[parents] + skipped, opens)

    @classmethod
    def from_table(cls, table: pa.Table) -> "Pieces":
        return cls(Batch.from_table(table), integers_of(table, OFFSET), integers_of(table, _OPENS) != 0)

    def to_table(self) -> pa.Table:
        table = self.rows.to_table().append_column(OFFSET, number_array(self.offsets))
        return table.append_column(_OPENS, number_array(self.opens.astype(np.int64)))

    @property
    def sizes(self) -> Indices:
        return np.diff(items_of(next(iter(self.rows.columns.values())))[0])

    def take(self, rows: Indices | slice) -> "Pieces":
        return Pieces(self.rows.take(rows), self.offsets[rows], self.opens[rows])

    def notes_of(self, bounds: Indices) -> dict[str, pa.Array]:
        """Return for the pieces between each two `bounds` a list of the notes of the rows that they open."""
        offsets, opening = offsets_from(self.opens)[bounds], np.flatnonzero(self.opens)
        return {
            name: list_array(offsets, take(hidden_column, opening)) for name, hidden_column in self.rows.hidden.items()
        }
