"""The one record type between stages: columns of rows that remember where they came from."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError, unknown
from recordmill.transforms.kernels.arrays import Indices, Mask, canonical, number_array, numbers_of, row_sizes, take

LINE_BITS = 37
"""A position is a file's index above this many bits of line number."""
MAX_FILES = 1 << (63 - LINE_BITS)
BATCH_BYTES = 16 << 20
"""What a step that enlarges its rows aims at for each batch that it gives."""


def position_of(file: int, line: int = 0) -> int:
    return file << LINE_BITS | line


def file_and_line(position: int) -> tuple[int, int]:
    return divmod(position, 1 << LINE_BITS)


@dataclass(frozen=True)
class Batch:
    """Rows as columns of canonical Arrow types.

    Source order is that of `position`, then of each array in `fan`. Until an exchange, batches hold disjoint
    stretches of that order, and all rows that come from one source row lie in one batch.
    """

    columns: dict[str, pa.Array]
    position: Indices
    """Each row's file and line or, in a format without lines, its number in the file from 1."""
    split: Indices
    """An index into the spec's split names."""
    fan: tuple[Indices, ...] = ()
    """For each fan-out so far, the row's index within it."""
    notes: dict[str, pa.Array] = field(default_factory=dict)
    """Columns that stages leave for later stages, hidden from the spec."""
    originals: pa.Array | None = None
    """The source rows, kept for rejects: their text as bytes, or a struct of their columns."""
    origin: Indices | None = None
    """Each row's index in `originals`."""

    def __len__(self) -> int:
        return len(self.position)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def column(self, name: str) -> pa.Array:
        if name not in self.columns:
            raise SpecError(unknown("column", name, self.columns))
        return self.columns[name]

    def with_columns(self, columns: Mapping[str, pa.Array]) -> "Batch":
        return replace(self, columns={**self.columns, **columns})

    def with_notes(self, notes: Mapping[str, pa.Array]) -> "Batch":
        return replace(self, notes={**self.notes, **notes})

    def select(self, names: Collection[str] | None) -> "Batch":
        """Only the named columns, where they exist. None keeps all."""
        if names is None:
            return self
        return replace(self, columns={name: column for name, column in self.columns.items() if name in names})

    def take(self, rows: Indices | slice) -> "Batch":
        def pick(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
            return {name: c[rows] if isinstance(rows, slice) else take(c, rows) for name, c in columns.items()}

        return Batch(
            columns=pick(self.columns),
            position=self.position[rows],
            split=self.split[rows],
            fan=tuple(index[rows] for index in self.fan),
            notes=pick(self.notes),
            originals=self.originals,
            origin=None if self.origin is None else self.origin[rows],
        )

    def filter(self, keep: Mask) -> "Batch":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def fan_out(self, rows: Indices, index: Indices) -> "Batch":
        """Repeat rows. `index` orders the copies of each."""
        batch = self.take(rows)
        return replace(batch, fan=(*batch.fan, index))

    def row_sizes(self) -> Indices:
        """About how many bytes each row's columns take."""
        return np.full(len(self), 16) + sum(row_sizes(column) for column in self.columns.values())

    def cuts(self, weights: Indices, most: int = BATCH_BYTES) -> list[slice]:
        """Slices that weigh about `most` each. Neighbours from one source row stay together."""
        totals = np.cumsum(weights)
        if not len(self) or totals[-1] <= most:
            return [slice(0, len(self))]
        firsts = np.flatnonzero(np.diff(self.position, prepend=-1))
        slots = (totals[firsts] - weights[firsts]) // most
        bounds = [*firsts[np.flatnonzero(np.diff(slots, prepend=-1))].tolist(), len(self)]
        return [slice(start, end) for start, end in pairwise(bounds)]

    def slices(self, weights: Indices, most: int = BATCH_BYTES) -> Iterator["Batch"]:
        return (self.take(cut) for cut in self.cuts(weights, most))

    def to_table(self, *, originals: bool) -> pa.Table:
        """The batch as one table, for the exchange. The first letter of a column's name tells its role."""
        columns = {
            "p": number_array(self.position),
            "s": number_array(self.split),
            **{f"f{level}": number_array(index) for level, index in enumerate(self.fan)},
            **{f"c{name}": column for name, column in self.columns.items()},
            **{f"n{name}": column for name, column in self.notes.items()},
        }
        if originals and self.originals is not None and self.origin is not None:
            columns["o"] = take(self.originals, self.origin)
        return pa.table(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> "Batch":
        roles: dict[str, dict[str, pa.Array]] = {role: {} for role in "psfcno"}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name[0] in roles:
                roles[name[0]][name[1:]] = canonical(column)
        return cls(
            columns=roles["c"],
            position=numbers_of(roles["p"][""], np.int64),
            split=numbers_of(roles["s"][""], np.int64),
            fan=tuple(numbers_of(index, np.int64) for index in roles["f"].values()),
            notes=roles["n"],
            originals=roles["o"].get(""),
            origin=np.arange(len(table)) if roles["o"] else None,
        )
