"""A batch is the one kind of element between stages: columns of rows that remember where they came from."""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError, unknown
from recordmill.transforms.kernels.arrays import Indices, Mask, canonical, number_array, numbers_of, take
from recordmill.transforms.rows.shared import is_shared, unshare, unshared_sizes

LINE_BITS = 37
"""A position is a file's index above this many bits of line number."""
MAX_FILES = 1 << (63 - LINE_BITS)
BATCH_BYTES = 16 << 20
"""What a step that enlarges its rows aims at for each batch that it gives."""

# In a table, a column's name starts with what it holds.
POSITION, SPLIT, FAN, _COLUMN, _NOTE, _ORIGINAL = "position:", "split:", "fan:", "column:", "note:", "original:"


def position_of(file: int, line: int = 0) -> int:
    return file << LINE_BITS | line


def file_and_line(position: int) -> tuple[int, int]:
    return divmod(position, 1 << LINE_BITS)


@dataclass(frozen=True)
class Batch:
    """A batch holds rows as columns of canonical Arrow types or, after a fan-out, as shared columns of them.

    Source order is that of `position`, then of each array in `fan`. Until an exchange, batches hold disjoint
    stretches of that order. The rows that come from one source row may lie in several neighbouring batches.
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
    """The rows to show in rejects: their text as bytes, or a struct of their columns. A null one travels apart."""
    origin: Indices | None = None
    """Each row's index in `originals`."""
    origin_depth: int = 0
    """How many of the fan-outs came before the `originals`. Only a `group` makes this more than 0."""

    @classmethod
    def empty(cls, types: Mapping[str, pa.DataType | None]) -> "Batch":
        """Return a batch that has columns of these types and no rows."""
        none = np.zeros(0, np.int64)
        return cls({name: pa.nulls(0, kind) for name, kind in types.items()}, none, none)

    def __len__(self) -> int:
        return len(self.position)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    def place(self, row: int) -> tuple[int, ...]:
        """Return a row's place in source order."""
        return tuple(int(index[row]) for index in (self.position, *self.fan))

    def column(self, name: str) -> pa.Array:
        if name not in self.columns:
            raise SpecError(unknown("column", name, self.columns))
        return self.columns[name]

    def with_columns(self, columns: Mapping[str, pa.Array]) -> "Batch":
        # This is on the path of a single served row, where `replace` would take several times as long.
        others = self.position, self.split, self.fan, self.notes, self.originals, self.origin, self.origin_depth
        return Batch({**self.columns, **columns}, *others)

    def with_notes(self, notes: Mapping[str, pa.Array]) -> "Batch":
        return replace(self, notes={**self.notes, **notes})

    def select(self, names: Container[str] | None) -> "Batch":
        """Keep only the named columns, where they exist. None keeps all."""
        if names is None:
            return self
        return replace(self, columns={name: column for name, column in self.columns.items() if name in names})

    def drop(self, names: Collection[str]) -> "Batch":
        columns = dict(self.columns)
        for name in names:
            columns.pop(name, None)
        return replace(self, columns=columns)

    def take(self, rows: Indices | slice) -> "Batch":
        def pick(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
            return {name: c[rows] if isinstance(rows, slice) else take(c, rows) for name, c in columns.items()}

        return replace(
            self,
            columns=pick(self.columns),
            position=self.position[rows],
            split=self.split[rows],
            fan=tuple(index[rows] for index in self.fan),
            notes=pick(self.notes),
            origin=None if self.origin is None else self.origin[rows],
        )

    def filter(self, keep: Mask) -> "Batch":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def row_sizes(self) -> Indices:
        """Return about how many bytes each row's columns take once none is shared."""
        sizes = np.full(len(self), 16)
        for column in self.columns.values():
            sizes += unshared_sizes(column)
        return sizes

    def slices(self, weights: Indices) -> Iterator["Batch"]:
        """Yield slices whose rows weigh about `BATCH_BYTES` together. A batch without rows gives itself."""
        totals = np.cumsum(weights)
        if not len(self) or totals[-1] <= BATCH_BYTES:
            yield self
            return
        slots = (totals - weights) // BATCH_BYTES
        for start, stop in pairwise([*np.flatnonzero(np.diff(slots, prepend=-1)).tolist(), len(self)]):
            yield self.take(slice(start, stop))

    def unshared(self, columns: Collection[str], notes: Collection[str] = ()) -> Iterator["Batch"]:
        """Yield the rows in slices of a bounded size, in which the named columns and notes are ordinary ones."""
        columns = [name for name in columns if name in self.columns and is_shared(self.columns[name])]
        notes = [name for name in notes if is_shared(self.notes[name])]
        if not columns and not notes:
            yield self
            return
        shared = [*(self.columns[name] for name in columns), *(self.notes[name] for name in notes)]
        for piece in self.slices(np.sum([unshared_sizes(column) for column in shared], axis=0)):
            copied = piece.with_columns({name: unshare(piece.columns[name]) for name in columns})
            yield copied.with_notes({name: unshare(piece.notes[name]) for name in notes})

    def to_table(self, originals: pa.Array | None = None) -> pa.Table:
        """Return an unshared batch as one table, for the exchange. `originals` has a value for each row."""
        columns = {
            POSITION: number_array(self.position),
            SPLIT: number_array(self.split),
            **{f"{FAN}{level}": number_array(index) for level, index in enumerate(self.fan)},
            **{_COLUMN + name: column for name, column in self.columns.items()},
            **{_NOTE + name: column for name, column in self.notes.items()},
        }
        if originals is not None:
            columns[f"{_ORIGINAL}{self.origin_depth}"] = originals
        return pa.table(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> "Batch":
        def starting_with(prefix: str) -> dict[str, pa.Array]:
            named = zip(table.column_names, table.columns, strict=True)
            return {name.removeprefix(prefix): canonical(column) for name, column in named if name.startswith(prefix)}

        batch = cls(
            columns=starting_with(_COLUMN),
            position=numbers_of(canonical(table[POSITION]), np.int64),
            split=numbers_of(canonical(table[SPLIT]), np.int64),
            fan=tuple(numbers_of(index, np.int64) for index in starting_with(FAN).values()),
            notes=starting_with(_NOTE),
        )
        if found := starting_with(_ORIGINAL):
            depth, originals = found.popitem()
            return replace(batch, originals=originals, origin=np.arange(len(table)), origin_depth=int(depth))
        return batch
