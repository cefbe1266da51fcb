"""Giving each row its split. The plan puts this step where the key or column is ready."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recordmill.schemas.errors import excerpt
from recordmill.schemas.output import Splits
from recordmill.schemas.reasons import Reason
from recordmill.schemas.spec import Spec
from recordmill.transforms.kernels.arrays import (
    STRING,
    Indices,
    is_list,
    items_of,
    list_array,
    mask_of,
    number_array,
    take,
    valid_of,
)
from recordmill.transforms.kernels.hashing import combine, hash_keys, hash_named, hash_values
from recordmill.transforms.read.columns import ColumnUse
from recordmill.transforms.read.reader import FILE_COLUMN
from recordmill.transforms.rows.batch import Batch
from recordmill.transforms.rows.cells.convert import convert
from recordmill.transforms.rows.faults import faults_at
from recordmill.transforms.steps.step import Context, Step

_SALT = 0x73706C697473
"""Keeps splits independent of the other uses of the seed."""


class AssignSplits(Step):
    """By a hash of the `key` columns or, without any, of all the source's columns; or by `column`."""

    def __init__(self, options: Splits, key: list[str], spec: Spec) -> None:
        super().__init__(options, ("splits",), spec)
        self.key, self.seed = key, spec.seed
        self.ignored = {FILE_COLUMN, "path"} if spec.source.format == "files" else {FILE_COLUMN}
        """The columns that depend on where the input lies."""
        self.wants = [ColumnUse.column(name, "splits", "column" if options.column else "key") for name in key]

    @property
    def reads_whole_row(self) -> bool:
        return not self.key

    def apply(self, batch: Batch, context: Context) -> Iterator[Batch]:
        if self.options.column is None:
            yield replace(batch, split=self._by_hash(batch))
            return
        values, faults = convert(batch.column(self.options.column), "string")
        split = pc.index_in(values, pa.array(self.options.names, STRING)).fill_null(-1).to_numpy().astype(np.int64)
        names = ", ".join(self.options.names)
        faults += faults_at(
            np.flatnonzero(split < 0),
            Reason.UNKNOWN_SPLIT,
            lambda row: f"{self.options.column}: {excerpt(values[row].as_py())} is not among `splits.names`: {names}",
        )
        yield context.counter.reject(self.label, replace(batch, split=split), faults)

    def _by_hash(self, batch: Batch) -> Indices:
        if self.key:
            hashes = hash_keys(_SALT, (_fingerprints(batch.column(name)) for name in self.key))
        else:
            columns = {name: _fingerprints(c) for name, c in batch.columns.items() if name not in self.ignored}
            hashes = hash_named(columns, len(batch))
        draws = (combine(self.seed, hashes).view(np.uint64) >> 11) / 2**53
        shares = np.cumsum(list(self.options.fractions.values()))
        return np.searchsorted(shares[:-1] / shares[-1], draws, side="right")


def _fingerprints(column: pa.Array) -> pa.Array:
    """A hash in place of each value. Text hashes as the number that it spells, so giving it a type moves no row."""
    if is_list(column.type):
        offsets, items = items_of(column)
        return list_array(offsets, _fingerprints(items), valid_of(column))
    hashes = hash_values(column)
    if column.type == STRING:
        integers, faults = convert(column, "int64")
        others = np.sort(np.concatenate([np.zeros(0, np.int64), *(fault.rows for fault in faults)]))
        floats = convert(take(column, others), "float64")[0]
        # A float could not keep long ids apart.
        exact = mask_of(pc.invert(pc.and_(pc.is_finite(floats), pc.greater_equal(pc.abs(floats), 2.0**53))))
        texts, hashes = hashes, hash_values(integers)
        hashes[others] = np.where(exact, hash_values(floats), texts[others])
    return number_array(hashes, hashes != 0)
