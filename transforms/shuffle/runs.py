"""The sending side of the exchange makes sorted runs, samples their keys, and chooses bounds from the sample.

Buckets are ranges of an int64 key, which is a hash or a position. Their bounds are chosen after all the data has been
sampled, so they fit in memory whatever its size and skew. No result depends on where they fall.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from recordmill.schemas.errors import InputError
from recordmill.transforms.kernels.arrays import Indices, canonical, is_list, number_array, numbers_of, row_sizes, take
from recordmill.transforms.kernels.hashing import combine
from recordmill.transforms.kernels.sorting import sort_order
from recordmill.transforms.shuffle.spill import Block, Spool

KEY = "key"
RUN_BYTES = 24 << 20
BUCKET_BYTES = (2 << 20, 32 << 20)
"""The least and the most that a bucket aims at. Between them, the data is divided into `_BUCKETS`."""
_BUCKETS = 16
_SAMPLES_PER_RUN = 64
_MOST_SAMPLES = 1 << 21


@dataclass(frozen=True)
class Run:
    """A run holds rows sorted by key. Tables with different columns travel as different `side`s."""

    side: str
    block: Block
    key_sum: int


@dataclass(frozen=True)
class Sample:
    """A sample holds keys, each of which stands for `weights` bytes."""

    keys: Indices
    weights: Indices

    @classmethod
    def merge(cls, samples: Iterable["Sample"]) -> "Sample":
        parts = [Sample(np.zeros(0, np.int64), np.zeros(0, np.int64)), *samples]
        keys, weights = np.concatenate([s.keys for s in parts]), np.concatenate([s.weights for s in parts])
        order = np.argsort(keys)
        if len(order) <= _MOST_SAMPLES:
            return cls(keys[order], weights[order])
        return cls(keys[order[::2]], np.add.reduceat(weights[order], np.arange(0, len(order), 2)))

    def bounds(self) -> Indices:
        """Return the first key of each bucket but the first. A key that fills half a bucket gets one to itself."""
        if not len(self.keys):
            return self.keys
        keys, firsts = np.unique(self.keys, return_index=True)
        weights = np.add.reduceat(self.weights, firsts)
        totals = np.cumsum(weights)
        target = min(max(totals[-1] // _BUCKETS, BUCKET_BYTES[0]), BUCKET_BYTES[1])
        heavy = keys[2 * weights >= target]
        even = keys[1:][np.diff((totals - weights) // target) > 0]
        return np.unique(np.concatenate([even, heavy, heavy[heavy < np.iinfo(np.int64).max] + 1]))


class RunWriter:
    """Gathers tables into runs."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._held: dict[str, list[pa.Table]] = {}
        self._size = 0

    def add(self, side: str, table: pa.Table) -> Iterator[tuple[Run, Sample]]:
        if len(table):
            self._held.setdefault(side, []).append(table)
            self._size += table.nbytes
        if self._size >= RUN_BYTES:
            yield from self.flush()

    def flush(self) -> Iterator[tuple[Run, Sample]]:
        self._size = 0
        while self._held:
            side, tables = self._held.popitem()
            table = concat(tables)
            del tables
            table = take_rows(table, sort_order(keys_of(table)))
            yield Run(side, self._spool.put(table), key_sum(table)), _sample(table)


def keys_of(table: pa.Table) -> Indices:
    return integers_of(table, KEY)


def integers_of(table: pa.Table, name: str) -> Indices:
    return numbers_of(canonical(table[name]), np.int64)


def take_rows(table: pa.Table, rows: Indices) -> pa.Table:
    """Return some rows of a table. Lists of numbers are copied whole, where Arrow would go item by item."""
    indices = number_array(rows)
    columns = [
        take(c.chunk(0), rows) if is_list(c.type) and c.num_chunks == 1 else c.take(indices) for c in table.columns
    ]
    return pa.table(columns, names=table.column_names)


def key_sum(table: pa.Table) -> int:
    """Return the sum of a table's keys, wrapped to 64 bits."""
    return int(keys_of(table).sum())


def concat(tables: list[pa.Table]) -> pa.Table:
    """Return one table of whole columns. Batches may differ in type where a format infers it, as with 1 and 1.5."""
    try:
        with suppress(pa.ArrowInvalid):
            return pa.concat_tables(tables, promote_options="permissive").combine_chunks()
        wide = [table.cast(pa.schema(_with_wide_decimals(pa.struct(table.schema)))) for table in tables]
        return pa.concat_tables(wide, promote_options="permissive").combine_chunks()
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(f"a column's type differs between rows; state it in the source's `types` ({error})") from None


def _with_wide_decimals(kind: pa.DataType) -> pa.DataType:
    """Return a type whose decimals can hold any integer, since Arrow leaves no room for those when it joins the two."""
    if is_list(kind):
        return pa.large_list(_with_wide_decimals(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_with_wide_decimals(field.type)) for field in kind])
    if pa.types.is_decimal128(kind):
        return pa.decimal128(min(max(kind.precision, 20 + kind.scale), 38), kind.scale)
    return kind


def cut(run: Run, bounds: Indices) -> Iterator[tuple[int, Run]]:
    """Yield the run's rows in each bucket that has any, with that bucket's number."""
    keys = keys_of(run.block.load())
    cuts = [0, *np.searchsorted(keys, bounds).tolist(), len(run.block)]
    for index, (start, stop) in enumerate(pairwise(cuts)):
        if start < stop:
            yield index, Run(run.side, run.block.slice(start, stop), int(keys[start:stop].sum()))


def _sample(table: pa.Table) -> Sample:
    keys = keys_of(table)
    sizes = sum(row_sizes(canonical(column)) for column in table.columns)
    totals = np.cumsum(np.broadcast_to(sizes, len(table)))
    # Each run starts its even steps at another phase, or all runs would sample the same few places.
    phase = int(combine(len(keys), keys[:1])[0]) % 1024 / 1024
    picks = np.searchsorted(totals, (np.arange(_SAMPLES_PER_RUN) + phase) * totals[-1] / _SAMPLES_PER_RUN)
    return Sample(keys[picks], np.full(_SAMPLES_PER_RUN, totals[-1] // _SAMPLES_PER_RUN + 1))
