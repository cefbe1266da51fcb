"""`Batch`: Arrow columns plus the source position of each row."""

from collections.abc import Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import SpecError, unknown
from recordmill.transforms.kernels.arrays import Indices, Mask, canonical, number_array, numbers_of, take
from recordmill.transforms.rows.shared import is_shared, unshare, unshared_sizes

LINE_BITS = 37
"""A position packs a file index and a line number into one int64. The line takes this many low bits."""
MAX_FILES = 1 << (63 - LINE_BITS)
BATCH_BYTES = 16 << 20
"""The target size of the batches yielded by a step that multiplies or enlarges rows."""

# The prefixes of the column names in `Batch.to_table`.
POSITION, SPLIT, CHILD_INDEX, _COLUMN, _HIDDEN, _ORIGINAL = (
    "position:",
    "split:",
    "child:",
    "column:",
    "hidden:",
    "original:",
)


def position_of(file: int, line: int = 0) -> int:
    """Pack a file index and a line number into a position."""
    return file << LINE_BITS | line


def file_and_line(position: int) -> tuple[int, int]:
    """Unpack a position."""
    return divmod(position, 1 << LINE_BITS)


@dataclass(frozen=True)
class Batch:
    """Rows as columns of canonical Arrow types. After a fan-out, a column may be shared (see `shared.py`).

    Source order is by `position`, then by each array in `child_indices`. Before any shuffle, batches hold disjoint
    ranges of that order. The children of one source row may lie in several consecutive batches.
    """

    columns: dict[str, pa.Array]
    position: Indices
    """Each row's file and line or, in a format without lines, its number in the file from 1."""
    split: Indices
    """Each row's index into the spec's split names."""
    child_indices: tuple[Indices, ...] = ()
    """One array for each fan-out so far, with each row's index among its parent's children."""
    hidden: dict[str, pa.Array] = field(default_factory=dict)
    """Columns that a stage leaves for a later one and that the spec cannot see (see `hidden_columns.py`)."""
    originals: pa.Array | None = None
    """The source rows to show in rejects, as raw bytes or as a struct. A null one was sent separately."""
    original_index: Indices | None = None
    """Each row's index in `originals`."""
    original_depth: int = 0
    """How many of the fan-outs came before the `originals` were taken, as after a `group`."""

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

    def full_position(self, row: int) -> tuple[int, ...]:
        """Return a row's position followed by its child indices: its sort key in source order."""
        return tuple(int(index[row]) for index in (self.position, *self.child_indices))

    def column(self, name: str) -> pa.Array:
        """Return a column, or raise a `SpecError` that suggests similar names."""
        if name not in self.columns:
            raise SpecError(unknown("column", name, self.columns))
        return self.columns[name]

    def with_columns(self, columns: Mapping[str, pa.Array]) -> "Batch":
        """Return the batch with some columns added or replaced."""
        # This is on the path of a single served row, where `replace` would take several times as long.
        others = (
            self.position,
            self.split,
            self.child_indices,
            self.hidden,
            self.originals,
            self.original_index,
            self.original_depth,
        )
        return Batch({**self.columns, **columns}, *others)

    def with_hidden(self, hidden: Mapping[str, pa.Array]) -> "Batch":
        return replace(self, hidden={**self.hidden, **hidden})

    def select(self, names: Container[str] | None) -> "Batch":
        """Keep only the named columns, where they exist. None keeps all."""
        if names is None:
            return self
        return replace(self, columns={name: column for name, column in self.columns.items() if name in names})

    def drop(self, names: Collection[str]) -> "Batch":
        """Remove the named columns, where they exist."""
        columns = dict(self.columns)
        for name in names:
            columns.pop(name, None)
        return replace(self, columns=columns)

    def take(self, rows: Indices | slice) -> "Batch":
        def pick(columns: dict[str, pa.Array]) -> dict[str, pa.Array]:
            if isinstance(rows, slice):
                return {name: column[rows] for name, column in columns.items()}
            return {name: take(column, rows) for name, column in columns.items()}

        return replace(
            self,
            columns=pick(self.columns),
            position=self.position[rows],
            split=self.split[rows],
            child_indices=tuple(index[rows] for index in self.child_indices),
            hidden=pick(self.hidden),
            original_index=None if self.original_index is None else self.original_index[rows],
        )

    def filter(self, keep: Mask) -> "Batch":
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def row_sizes(self) -> Indices:
        """Estimate the bytes of each row, as if no column were shared."""
        sizes = np.full(len(self), 16)
        for column in self.columns.values():
            sizes += unshared_sizes(column)
        return sizes

    def slices(self, weights: Indices) -> Iterator["Batch"]:
        """Yield consecutive slices whose `weights` add up to about `BATCH_BYTES`. An empty batch yields itself."""
        totals = np.cumsum(weights)
        if not len(self) or totals[-1] <= BATCH_BYTES:
            yield self
            return
        slots = (totals - weights) // BATCH_BYTES
        for start, stop in pairwise([*np.flatnonzero(np.diff(slots, prepend=-1)).tolist(), len(self)]):
            yield self.take(slice(start, stop))

    def unshare_in_slices(self, columns: Collection[str], hidden: Collection[str] = ()) -> Iterator["Batch"]:
        """Yield slices of bounded size in which the named columns and hidden columns are no longer shared."""
        columns = [name for name in columns if name in self.columns and is_shared(self.columns[name])]
        hidden = [name for name in hidden if is_shared(self.hidden[name])]
        if not columns and not hidden:
            yield self
            return
        shared = [*(self.columns[name] for name in columns), *(self.hidden[name] for name in hidden)]
        for chunk in self.slices(np.sum([unshared_sizes(column) for column in shared], axis=0)):
            copied = chunk.with_columns({name: unshare(chunk.columns[name]) for name in columns})
            yield copied.with_hidden({name: unshare(chunk.hidden[name]) for name in hidden})

    def to_table(self, originals: pa.Array | None = None) -> pa.Table:
        """Return the batch as one table, for a shuffle. No column may be shared.

        Args:
            originals: The original of each row, if later rejects need it.
        """
        columns = {
            POSITION: number_array(self.position),
            SPLIT: number_array(self.split),
            **{CHILD_INDEX + str(level): number_array(index) for level, index in enumerate(self.child_indices)},
            **{_COLUMN + name: column for name, column in self.columns.items()},
            **{_HIDDEN + name: column for name, column in self.hidden.items()},
        }
        if originals is not None:
            columns[f"{_ORIGINAL}{self.original_depth}"] = originals
        return pa.table(columns)

    @classmethod
    def from_table(cls, table: pa.Table) -> "Batch":
        """Invert `to_table`. Columns without one of its prefixes, such as a shuffle's key, are ignored."""

        def starting_with(prefix: str) -> dict[str, pa.Array]:
            named = zip(table.column_names, table.columns, strict=True)
            return {name.removeprefix(prefix): canonical(column) for name, column in named if name.startswith(prefix)}

        batch = cls(
            columns=starting_with(_COLUMN),
            position=numbers_of(canonical(table[POSITION]), np.int64),
            split=numbers_of(canonical(table[SPLIT]), np.int64),
            child_indices=tuple(numbers_of(index, np.int64) for index in starting_with(CHILD_INDEX).values()),
            hidden=starting_with(_HIDDEN),
        )
        if found := starting_with(_ORIGINAL):
            depth, originals = found.popitem()
            return replace(batch, originals=originals, original_index=np.arange(len(table)), original_depth=int(depth))
        return batch
